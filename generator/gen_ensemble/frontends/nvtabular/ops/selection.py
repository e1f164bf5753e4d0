"""Compiles the operators that choose, name or describe columns without changing a value."""

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.frontends.nvtabular.lower import Site
from gen_ensemble.frontends.nvtabular.registry import operator


@operator("SelectionOp", "GroupingOp", "SubsetColumns", "ConcatColumns", "SubtractionOp", "DropLowCardinality")
def select(op: Site, name: str) -> Column:
    """Passes on the columns of its saved output schema."""
    return op.input(name)


@operator(
    "AddMetadata", "AddTags", "AddProperties", "TagAsUserID", "TagAsItemID", "TagAsUserFeatures", "TagAsItemFeatures",
    "ValueCount", "DataStats", leaks=True,
)  # fmt: skip
def describe(op: Site, name: str) -> Column:
    """Changes only the schema."""
    return op.input(name)


@operator("Rename")
def rename(op: Site, name: str) -> Column:
    """Uses the saved names, so a renaming function is never needed."""
    if len(op.node.outputs) != len(op.node.selected):
        raise op.error("it gives several columns the same name")
    return op.input(dict(zip(op.node.outputs, op.node.selected, strict=True))[name])


def _subgraph_output(op: Site) -> Site:
    if op.get("loop_until") or op.node.subgraph is None:
        raise op.error("`loop_until` cannot be compiled", "Serve only columns that do not need it.")
    return op.at(op.node.subgraph, op)


def _subgraph_rows(op: Site) -> RowSpace | None:
    return _subgraph_output(op).output_rows()


@operator("Subgraph", rows=_subgraph_rows)
def subgraph(op: Site, name: str) -> Column:
    """Compiled in place. `loop_until` is refused."""
    return _subgraph_output(op).output(name)
