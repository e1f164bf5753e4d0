"""Prints a plan as an indented tree, with each node above those that it reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from gen_ensemble.errors import listing
from gen_ensemble.ir import plan as nodes
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.ir.plan import Plan, PlanNode
from gen_ensemble.ir.suppliers import Feature, Supplier


def plan_text(plan: Plan) -> str:
    """A node that has several parents is printed once with a number, which later lines refer to."""
    parents = Counter(child for node in plan.root.walk() for child in node.children)
    numbers: dict[PlanNode, int] = {}

    def lines(node: PlanNode, depth: int) -> Iterator[str]:
        indent = "  " * depth
        if node in numbers:
            yield f"{indent}(#{numbers[node]})"
            return
        tag = ""
        if parents[node] > 1:
            numbers[node] = len(numbers) + 1
            tag = f"#{numbers[node]} "
        yield f"{indent}{tag}{type(node).__name__} {', '.join(filter(None, _details(node)))}".rstrip()
        for child in node.children:
            yield from lines(child, depth + 1)

    return "\n".join(lines(plan.root, 0))


def _details(node: PlanNode) -> list[str]:
    match node:
        case nodes.Input():
            return [f"at most {node.max_rows} rows"]
        case nodes.Scan():
            return [_table(node.table), "precomputed" * node.precomputed]
        case nodes.Join():
            return [*map(_supplier, node.suppliers), "precomputed" * node.precomputed]
        case nodes.Project():
            return [listing(node.encoder.outputs, 8)]
        case nodes.Predict():
            return [node.model.framework]
        case nodes.Tower():
            return [f"{node.side} of {node.source}", node.model.framework]
        case nodes.Filter():
            return [" and ".join(map(str, node.conditions))]
        case nodes.Exclude():
            return list(node.columns)
        case nodes.Search():
            query = [_setting("query", node.query), _setting("like", node.like)]
            return [node.name, *query, f"k={node.k}", "ivf" if node.index else "exact", _kept_if(node)]
        case nodes.Neighbors():
            return [node.name, f"like={node.like}", f"k={node.k}", _kept_if(node)]
        case nodes.Sort():
            return [node.name, f"by={node.by}", f"k={node.k}", _kept_if(node)]
        case nodes.CatalogVectors():
            return [node.column]
        case nodes.Unnest():
            return [node.name, f"column={node.column}", _setting("k", node.k), _kept_if(node)]
        case nodes.Union():
            return [_setting("max_users", node.max_users), _setting("max_candidates", node.max_candidates)]
        case nodes.Unpivot():
            tables = map(_supplier, node.suppliers)
            return [node.item, *tables, "exclude_seen" * node.exclude_seen, _setting("limit", node.limit)]
        case nodes.TopK():
            caps = (f"at most {most} per {column}" for column, most in node.caps.items())
            explore = f"explore by {node.explore.seed}" if node.explore else ""
            pins = (f"pin {source} at {list(positions)}" for source, positions in node.pins.items())
            ranking = [f"k={node.k}", _setting("score", node.score), _setting("group", node.group), *caps, explore]
            return ["shortlist" * node.is_shortlist, *ranking, *pins, _setting("fallback", listing(node.fallbacks))]
        case nodes.Select():
            return [listing(node.features, 8), _setting("keep", listing(node.keep))]
    return []


def _kept_if(source: nodes.CandidateSource) -> str:
    return f"then only if {' and '.join(map(str, source.kept_if))}" if source.kept_if else ""


def _supplier(supplier: Supplier) -> str:
    if isinstance(supplier, TableSource):
        return _table(supplier)
    return f"{supplier.name} = {supplier.tree}" if isinstance(supplier, Feature) else supplier.name


def _table(table: TableSource) -> str:
    return f"{'live ' if table.store else ''}{table.name or 'the embedded ids'} by {' and '.join(table.reads)}"


def _setting(name: str, value: object) -> str:
    return f"{name}={value}" if value else ""
