"""Reads the spec's `features`, and finds each `known(column)` that its expressions use."""

from __future__ import annotations

import contextlib
import functools
import graphlib
from collections.abc import Callable, Collection, Mapping, Sequence

from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Problems, SpecError, listing
from gen_ensemble.frontends.ambiguity import retrieval_columns
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.formulas import formula
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import known_column
from gen_ensemble.ir.suppliers import Feature, Known, Supplier, columns_of
from gen_ensemble.spec.schema import Spec


def read_suppliers(
    spec: Spec,
    tables: Mapping[str, TableSource],
    described: Collection[str],
    vocabularies: Callable[[str], Sequence[Array]],
) -> tuple[Supplier, ...]:
    """Returns the tables and the features. `described` are the request's columns that something tells of."""
    names = {*described, *columns_of(tables.values()), *spec.features}
    problems = Problems()
    features = []
    for name, text in spec.features.items():
        with problems.gather(), formula(text, ("features", name)):
            _refuse_taken_name(name, spec, tables)
            tree = parse(text)
            features.append(Feature(name, tree, tuple(tree.columns(names))))
    problems.raise_any()

    known: dict[str, Known] = {}
    for key, text in spec.formulas().items():
        with contextlib.suppress(Invalid):  # A score may be just an output's name. Compiling it reports a true fault.
            for column in filter(None, map(known_column, parse(text).columns())):
                known.setdefault(column, Known(column, functools.partial(vocabularies, column), key))
    suppliers: tuple[Supplier, ...] = (*tables.values(), *features, *known.values())
    _refuse_circles(suppliers, spec.features)
    return suppliers


def _refuse_taken_name(name: str, spec: Spec, tables: Mapping[str, TableSource]) -> None:
    owners = {column: f"the table {table.name}" for table in tables.values() for column in table.columns}
    if spec.retrieve:
        owners[spec.retrieve.item] = "the catalogue"
        owners |= retrieval_columns(spec)
    if name in owners:
        raise SpecError(f"{owners[name]} has a column of this name", "Rename the feature.", key=("features", name))


def _refuse_circles(suppliers: Sequence[Supplier], features: Collection[str]) -> None:
    """A circle of tables alone is a fault only where one of them is read, and is reported there."""
    reads = {column: supplier.reads for supplier in suppliers for column in supplier.columns}
    while True:
        try:
            return graphlib.TopologicalSorter(reads).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][1:]
        if feature := next((name for name in circle if name in features), None):
            cause = f"it is computed from itself, through {listing(circle)}"
            raise SpecError(
                cause, "Give a feature another name than the columns that it reads.", key=("features", feature)
            )
        del reads[circle[0]]
