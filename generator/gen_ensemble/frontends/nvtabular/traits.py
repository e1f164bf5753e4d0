"""Works out the zone of a time column and the order of a categorical column.

Both change answers, and a saved schema holds neither. They are taken from the spec, the fitted tables or the sample, in
that order.
"""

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
    """Read the zone and the category order from Arrow values. `witness` says where the values come from."""
    value_type = values.type
    order = None
    if pa.types.is_dictionary(value_type):
        categories = values.combine_chunks().dictionary.to_pylist()
        # A file lists the values of an unordered category in the order in which it happened to meet them.
        if value_type.ordered or (len(categories) > 1 and categories == sorted(categories)):
            order = () if categories == sorted(categories) else tuple(categories)
        value_type = value_type.value_type
    elif pa.types.is_temporal(value_type):
        order = ()
    zone = value_type.tz if pa.types.is_timestamp(value_type) else None
    # A sample's time may have lost its zone on the way into a file.
    return Traits(witness, zone or ("" if witness == FITTED and pa.types.is_temporal(value_type) else None), order)


def _request_traits(lowering: Lowering, source: str) -> Iterator[Traits]:
    stated, sampled = lowering.traits(source)
    yield stated
    yield from (traits_of(keys, FITTED) for keys in stored_keys(lowering.workflow, source))
    yield sampled


def _column_traits(op: Site, name: str, column: Column) -> Iterator[Traits]:
    """Yield what each source of evidence says about a column, starting with the most trusted."""
    if source := _request_column(column):
        return _request_traits(op.lowering, source)
    producer, produced_name = origin(op.node, name)
    return (traits_of(values, FITTED) for values in (external_column(producer, produced_name) if producer else []))


def _request_column(column: Column) -> str | None:
    return column.filled[0] if column.filled else column.source


def lost_type(op: Site, name: str) -> bool:
    """Return whether the schema lost a column's type.

    Merlin saves `unknown` for a category, a duration and a time with a zone.
    """
    schemas = [op.node.inputs, *(other.outputs for other in op.node.upstream)]
    return any(name in schema and schema[name].type is None for schema in schemas)


def request_zone(lowering: Lowering, source: str) -> str | None:
    return next((traits.zone for traits in _request_traits(lowering, source) if traits.zone is not None), None)


def zone_of(op: Site, name: str, column: Column) -> str | None:
    """Return the zone of a time column. It is empty if the column had none, and None if that is not known."""
    evidence = next((traits for traits in _column_traits(op, name, column) if traits.zone is not None), Traits())
    if evidence.zone and evidence.witness != SPEC:
        op.assumes(f"{name} is a time in the zone {evidence.zone}, as in {evidence.witness}")
    return evidence.zone


def order_of(op: Site, name: str, column: Column) -> tuple[Any, ...]:
    """Return a category's values from lowest to highest, or an empty tuple for a column that sorts by value."""
    if column.timestamp or not lost_type(op, name):
        return ()
    evidence = next((traits for traits in _column_traits(op, name, column) if traits.order is not None), None)
    source = _request_column(column)
    if evidence is None and source is None:
        # A function made this column, and expressions never make categories.
        return ()
    if evidence is None:
        raise SpecError(
            f"{op} sorts by {name}, which may have been a pandas category, and nothing tells that category's order",
            f"Add `inputs: {{{source!r}: {{order: [LOWEST, ..., HIGHEST]}}}}`, or `order: value` if it had none of its "
            "own.\nOr give a Parquet `sample` in which it is still a category.",
            key=("inputs",),
        )
    if evidence.witness != SPEC:
        how = f"in the order {listing(evidence.order, 6)}" if evidence.order else "by value"
        op.assumes(f"{name} is sorted {how}, as in {evidence.witness}")
    return evidence.order or ()
