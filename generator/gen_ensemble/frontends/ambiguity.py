"""Refuses a spec in which one name would stand for two columns, of which a rule would silently read the wrong one."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set

from gen_ensemble.data.contract import ROW_INDEX
from gen_ensemble.errors import Problems, SpecError
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.spec.schema import Spec


def refuse_ambiguous_names(spec: Spec, tables: Mapping[str, TableSource], asked: Collection[str]) -> None:
    """`asked` are the columns that the spec or a model reads."""
    problems = Problems()
    computed = retrieval_columns(spec)
    for name, table in tables.items():
        for column in (column for column in table.columns if column in computed and column in asked):
            cause = f"this table has a column {column}, and so has {computed[column]}"
            remedy = "Give the source another name, or `rename` the table's column."
            problems.add(SpecError(cause, remedy, key=("tables", name)))
    problems.raise_any()


def refuse_sent_retrieval_columns(spec: Spec, sampled: Collection[str], read: Set[str]) -> None:
    """`read` are the columns that the spec's formulas read."""
    # A sample that has `expected`, or that `candidates` wrote, holds the sources' columns as the ranker got them.
    holds_candidates = spec.expected or ROW_INDEX in sampled
    in_sample = () if holds_candidates else read & set(sampled)
    for column, owner in retrieval_columns(spec).items():
        if column in spec.inputs or column in in_sample:
            key = ("inputs", column) if column in spec.inputs else ("sample",)
            raise SpecError(
                f"this has a column {column}, and so has {owner}",
                "If clients send that column, give the source another name. Otherwise remove the column here.",
                key=key,
            )


def retrieval_columns(spec: Spec) -> dict[str, str]:
    """Returns the columns that retrieval adds to the candidates, each with what adds it."""
    if not spec.retrieve:
        return {}
    sources = spec.retrieve.sources
    columns = {f"{source}_{part}": f"the source {source}" for source in sources for part in ("rank", "similarity")}
    if spec.retrieve.shortlist:
        columns |= dict.fromkeys(["shortlist_rank", "shortlist_score"], "the shortlist")
    return columns


def refuse_lookups_by_either_item(spec: Spec, sent: Collection[str]) -> None:
    """In "more like this", the request has an item too. A rule that ranks items gets each ranked one's row.

    `sent` are the request's columns, which only the finished graph tells.
    """
    if spec.retrieve:
        item = spec.retrieve.item
    elif spec.top_k and spec.top_k.over == "catalog" and spec.top_k.item:
        item = spec.top_k.item
    else:
        return
    for name, table in spec.tables.items():
        # A second copy of the items' own table can only be meant for the request's item.
        is_copy = any(table.path and other.path == table.path and not other.by for other in spec.tables.values())
        if item in table.by_columns and (item in sent or is_copy):
            raise SpecError(
                f"{item} is both the request's item and each item that is ranked, so `by` could mean either",
                f"For the request's, have clients send it under another name, such as current_{item}, and use that "
                f"here. For the ranked ones, leave `by` out, and `rename` the table's key to {item}.",
                key=("tables", name, "by"),
            )
