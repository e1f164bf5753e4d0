"""The columns that `max_per` counts by."""

from __future__ import annotations

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.emit.pair_sides import PairRows, PairSides
from gen_ensemble.codegen.emit.relation import Relation
from gen_ensemble.codegen.expressions.lists import as_list
from gen_ensemble.data.columns import TypeHint
from gen_ensemble.errors import SpecError


def capped_column(source: Relation, name: str) -> Column:
    """Returns a value or a list for each row. The catalogue's lists come as integer codes, so no text is copied."""
    key = ("top_k", "max_per", name)
    pairs = source.pairs
    if pairs and pairs.candidates and name in pairs.candidates.catalog.columns:
        stored = pairs.candidates.of(name).as_sent(name, TypeHint())
        if stored.offsets:
            rows = source.known_rows
            pair_rows = PairRows(pairs.owners.within(rows).values, pairs.items.within(rows), lambda _: None)
            sides = PairSides(pairs.candidates.sides, pairs.users)
            codes = sides.spread(sides.codes_among(stored, stored, stored.dtype, pair_rows), pair_rows)
            return codes.computed(codes.values, codes.values < 0)
    column = source.raw_column(name, key)
    if not column.offsets and column.inner == (1,):
        return column
    of_pairs = [*source.own_columns, *(pairs.candidates.late_columns if pairs and pairs.candidates else ())]
    if pairs and name not in of_pairs and (name in source.request.fields or name in source.request_tables.suppliers):
        cause = f"{name} is a list of the user's, so all of a user's items would share its values"
        raise SpecError(cause, "Name a column of the items.", key=key)
    return as_list(column)
