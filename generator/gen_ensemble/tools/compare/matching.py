"""Pairs two streams of results by what they are about, through a sort on disk."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.data.grouping import group_rows
from gen_ensemble.data.sorting import sort_on_disk

_SIDE, _PLACE = "side", "place"


@dataclass(frozen=True)
class Matched:
    # Row for row.
    old: pa.Table
    new: pa.Table
    only_old: int
    only_new: int


def match(old: Iterator[pa.Table], new: Iterator[pa.Table], identity: Sequence[str]) -> Iterator[Matched]:
    """Each stream has at least one table. Results of one identity, as a join may make, pair up in their order."""
    heads = next(old), next(new)
    schemas = [head.schema for head in heads]
    types = {name: common_type(*(schema.field(name).type for schema in schemas)) for name in identity}
    keys = [f"key {name}" for name in identity]

    def tagged(side: int, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        start = 0
        for table in tables:
            columns = {f"key {name}": table[name].cast(kind) for name, kind in types.items()}
            columns |= {_SIDE: np.full(len(table), side, np.int8), _PLACE: np.arange(start, start + len(table))}
            for owner, schema in enumerate(schemas):
                for one in schema:
                    columns[f"{owner} {one.name}"] = (
                        table[one.name] if owner == side else pa.nulls(len(table), one.type)
                    )
            start += len(table)
            yield pa.table(columns)

    def paired(table: pa.Table) -> Matched:
        groups = np.repeat(np.arange(len(cuts := _cuts(table, keys)) - 1), np.diff(cuts))
        is_old = table[_SIDE].to_numpy() == 0
        olds = np.bincount(groups[is_old], minlength=len(cuts) - 1)
        partners = np.arange(len(table)) + olds[groups]
        left = np.flatnonzero(is_old & (partners < cuts[1:][groups]))
        halves = (
            table.select([f"{owner} {name}" for name in schema.names]).rename_columns(schema.names).take(rows)
            for owner, (schema, rows) in enumerate(zip(schemas, (left, partners[left]), strict=True))
        )
        return Matched(next(halves), next(halves), int(is_old.sum()) - len(left), int((~is_old).sum()) - len(left))

    streams = itertools.chain(tagged(0, itertools.chain(heads[:1], old)), tagged(1, itertools.chain(heads[1:], new)))
    held = None
    for table in filter(len, sort_on_disk(streams, [*keys, _SIDE, _PLACE])):
        table = table if held is None else pa.concat_tables([held, table])
        # The last identity may go on in the next table.
        if last := int(_cuts(table, keys)[-2]):
            yield paired(table.slice(0, last))
        held = table.slice(last)
    if held is not None:
        yield paired(held)


def _cuts(table: pa.Table, keys: Sequence[str]) -> Array:
    return group_rows(table, keys)[1] if keys else np.array([0, len(table)])


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """In which the values of a retyped column can still be told equal."""
    if one == other:
        return one
    if all(map(pa.types.is_signed_integer, (one, other))):
        return pa.int64()
    numbers = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in (one, other))
    return pa.float64() if numbers and any(map(pa.types.is_floating, (one, other))) else pa.string()
