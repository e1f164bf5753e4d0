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

_SIDE = "side"
_POSITION = "position"
_OLD = 0
_NEW = 1


@dataclass(frozen=True)
class Matched:
    # Each row of `old` is paired with the same row of `new`.
    old: pa.Table
    new: pa.Table
    only_old: int
    only_new: int


def match(old: Iterator[pa.Table], new: Iterator[pa.Table], identity: Sequence[str]) -> Iterator[Matched]:
    """Each stream must have at least one table. Results of one identity, as a join may make, pair up in their order."""
    first_old = next(old)
    first_new = next(new)
    schemas = [first_old.schema, first_new.schema]
    key_types = {name: common_type(*(schema.field(name).type for schema in schemas)) for name in identity}
    keys = [f"key {name}" for name in identity]

    def in_joint_schema(side: int, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """Gives each row the columns of both sides, with nulls in the other side's, so that all sort together."""
        start = 0
        for table in tables:
            columns = {f"key {name}": table[name].cast(key_type) for name, key_type in key_types.items()}
            columns[_SIDE] = np.full(len(table), side, np.int8)
            columns[_POSITION] = np.arange(start, start + len(table))
            for owner, schema in enumerate(schemas):
                for field in schema:
                    values = table[field.name] if owner == side else pa.nulls(len(table), field.type)
                    columns[f"{owner} {field.name}"] = values
            start += len(table)
            yield pa.table(columns)

    def own_columns(table: pa.Table, side: int) -> pa.Table:
        names = schemas[side].names
        return table.select([f"{side} {name}" for name in names]).rename_columns(names)

    def pair_up(table: pa.Table) -> Matched:
        """Within an identity the old rows come first, so a row's partner is as many rows on as there are old ones."""
        offsets = _identity_offsets(table, keys)
        groups = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        is_old = table[_SIDE].to_numpy() == _OLD
        old_counts = np.bincount(groups[is_old], minlength=len(offsets) - 1)
        partners = np.arange(len(table)) + old_counts[groups]
        old_rows = np.flatnonzero(is_old & (partners < offsets[1:][groups]))
        return Matched(
            old=own_columns(table, _OLD).take(old_rows),
            new=own_columns(table, _NEW).take(partners[old_rows]),
            only_old=int(is_old.sum()) - len(old_rows),
            only_new=int((~is_old).sum()) - len(old_rows),
        )

    both = itertools.chain(
        in_joint_schema(_OLD, itertools.chain([first_old], old)),
        in_joint_schema(_NEW, itertools.chain([first_new], new)),
    )
    # A table's last identity may go on in the next table.
    last_identity = None
    for chunk in filter(len, sort_on_disk(both, [*keys, _SIDE, _POSITION])):
        table = chunk if last_identity is None else pa.concat_tables([last_identity, chunk])
        last_start = int(_identity_offsets(table, keys)[-2])
        if last_start:
            yield pair_up(table.slice(0, last_start))
        last_identity = table.slice(last_start)
    if last_identity is not None:
        yield pair_up(last_identity)


def _identity_offsets(table: pa.Table, keys: Sequence[str]) -> Array:
    return group_rows(table, keys)[1] if keys else np.array([0, len(table)])


def common_type(first: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Returns a type in which the values of a retyped column can still be told equal."""
    if first == other:
        return first
    if all(map(pa.types.is_signed_integer, (first, other))):
        return pa.int64()
    numbers = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in (first, other))
    return pa.float64() if numbers and any(map(pa.types.is_floating, (first, other))) else pa.string()
