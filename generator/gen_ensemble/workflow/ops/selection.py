"""Operators that choose, name or describe columns without changing a value."""

from gen_ensemble.graph.column import Column
from gen_ensemble.workflow.lower import Site, operator


@operator("SelectionOp", "SubsetColumns", "ConcatColumns")
def select(op: Site, name: str) -> Column:
    """Passes on the columns of its saved output schema."""
    return op.input(name)
