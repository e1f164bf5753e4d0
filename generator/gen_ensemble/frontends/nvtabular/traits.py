"""The zone of a time and the order of a category. Both change answers, and a saved schema holds neither."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gen_ensemble.codegen.column import Column
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.frontends.nvtabular.proven import external_column, origin, stored_keys
from gen_ensemble.frontends.nvtabular.saved import Traits

if TYPE_CHECKING:
    from gen_ensemble.frontends.nvtabular.lower import Lowering, Site

SPEC = "the spec"
SAMPLE = "the sample"
FITTED = "the fitted tables"


def traits_of(values: pa.ChunkedArray, witness: str) -> Traits:
    kind = values.type
    order = None
    if pa.types.is_dictionary(kind):
        listed = values.combine_chunks().dictionary.to_pylist()
        # Files list the values of an unordered category as they happen to meet them.
        if kind.ordered or (len(listed) > 1 and listed == sorted(listed)):
            order = () if listed == sorted(listed) else tuple(listed)
        kind = kind.value_type
    elif pa.types.is_temporal(kind):
        order = ()
    zone = kind.tz if pa.types.is_timestamp(kind) else None
    # A sample's time may have lost its zone on the way into a file.
    return Traits(witness, zone or ("" if witness == FITTED and pa.types.is_temporal(kind) else None), order)


def _of_request(lowering: Lowering, source: str) -> Iterator[Traits]:
    stated, sampled = lowering.traits(source)
    yield stated
    yield from (traits_of(keys, FITTED) for keys in stored_keys(lowering.workflow, source))
    yield sampled


def _witnesses(op: Site, name: str, column: Column) -> Iterator[Traits]:
    """The most trusted first."""
    if source := _source(column):
        return _of_request(op.lowering, source)
    maker, made = origin(op.node, name)
    return (traits_of(values, FITTED) for values in (external_column(maker, made) if maker else []))


def _source(column: Column) -> str | None:
    return column.filled[0] if column.filled else column.source


def lost_type(op: Site, name: str) -> bool:
    """Merlin saves `unknown` for a category, a duration and a time with a zone."""
    schemas = [op.node.inputs, *(other.outputs for other in op.node.upstream)]
    return any(name in schema and schema[name].type is None for schema in schemas)


def request_zone(lowering: Lowering, source: str) -> str | None:
    return next((one.zone for one in _of_request(lowering, source) if one.zone is not None), None)


def zone_of(op: Site, name: str, column: Column) -> str | None:
    told = next((one for one in _witnesses(op, name, column) if one.zone is not None), Traits())
    if told.zone and told.witness != SPEC:
        op.assumes(f"{name} is a time in the zone {told.zone}, as in {told.witness}")
    return told.zone


def order_of(op: Site, name: str, column: Column) -> tuple[Any, ...]:
    """Empty for a column that sorts by value."""
    if column.timestamp or not lost_type(op, name):
        return ()
    told = next((one for one in _witnesses(op, name, column) if one.order is not None), None)
    source = _source(column)
    if told is None and source is None:  # a function made it, and expressions make no categories
        return ()
    if told is None:
        raise SpecError(
            f"{op} sorts by {name}, which may have been a pandas category, and nothing tells that category's order",
            f"Add `inputs: {{{source!r}: {{order: [LOWEST, ..., HIGHEST]}}}}`, or `order: value` if it had none of its "
            "own.\nOr give a Parquet `sample` in which it is still a category.",
            key=("inputs",),
        )
    if told.witness != SPEC:
        how = f"in the order {listing(told.order, 6)}" if told.order else "by value"
        op.assumes(f"{name} is sorted {how}, as in {told.witness}")
    return told.order or ()
