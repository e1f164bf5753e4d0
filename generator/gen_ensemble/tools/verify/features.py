"""The spec's `features` and `known()`, computed in NumPy, and the compiled features held against that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.data.columns import INT64, Array
from gen_ensemble.frontends.retrieval.matching import positions
from gen_ensemble.ir.suppliers import Known
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.verify.formulas.cells import Cells
from gen_ensemble.tools.verify.formulas.formula import Finder, Formula, Unchecked
from gen_ensemble.tools.verify.report import Report
from gen_ensemble.tools.verify.stages import Columns, stage_columns
from gen_ensemble.tools.verify.watching import Watching

# What the report calls the stage.
FEATURE_STAGE = "features"


class ReferenceFeatures:
    def __init__(self, texts: Mapping[str, str], lookups: Sequence[JoinedTables]) -> None:
        """`lookups` are the tables of the request's rows, and then those of any other rows."""
        self.formulas = {name: Formula.parse(text) for name, text in texts.items()}
        self._lookups = lookups
        self._known = {name: test for name, test in lookups[0].features.items() if isinstance(test, Known)}
        self._keys = functools.cache(self._key_sets)

    def __contains__(self, name: str) -> bool:
        return name in self.formulas or name in self._known

    def compute(self, name: str, find: Finder) -> Cells | None:
        """Returns None if these rows lack a column that the feature reads."""
        reads = self._lookups[0].features[name].reads
        if any(find(column) is None for column in reads):
            return None
        return self.formulas[name](find) if name in self.formulas else self._is_known(name, find)

    def reached(self, names: Iterable[str]) -> set[str]:
        """Returns these columns, and all that they are computed from."""
        found = set(names)
        for name in found & self.formulas.keys():
            found |= self.reached(self.formulas[name].names)
        return found

    def _key_sets(self, name: str) -> list[Array]:
        test = self._known[name]
        tables = [
            table.keys
            for lookups in self._lookups
            for table_name, table in lookups.used().items()
            if lookups.sources[table_name].is_keyed_by(test.column)
        ]
        return [*tables, *test.vocabularies()]

    def _is_known(self, name: str, find: Finder) -> Cells:
        column = self._known[name].column
        cells = find(column)
        assert cells
        values = cells.values.astype(INT64) if cells.kind == "M" else cells.values
        is_known = ~cells.null
        for keys in self._keys(name):
            if (keys.dtype == object) == (values.dtype == object):
                is_known = is_known & (positions(values, keys) >= 0)
        for source in self._lookups[0].sources.values():
            if source.store and source.is_keyed_by(column):  # A store gives only nulls for a key that it lacks.
                is_known = is_known & np.any([_is_present(own) for own in map(find, source.columns) if own], axis=0)
        return Cells.of(is_known)


def _is_present(cells: Cells) -> Array:
    return ~cells.null if cells.offsets is None else np.diff(cells.offsets) > 0


def parts_of_cells(cells: Cells) -> Tensors:
    """Returns a column in the form of a stage's."""
    values = cells.values.astype(INT64) if cells.kind in "mM" else cells.values
    if cells.offsets is None:
        return {"values": values.reshape(-1, 1), "null": cells.null.reshape(-1, 1)}
    return {"values": values, "null": cells.null, "offsets": cells.offsets}


def comparable(columns: Mapping[str, Tensors]) -> Columns:
    """A null float is NaN, whether or not its column has a mask too."""

    def unmasked(parts: Tensors) -> Tensors:
        if parts["values"].dtype.kind != "f" or "null" not in parts:
            return parts
        values = np.where(parts["null"], np.nan, parts["values"])
        return {name: array for name, array in parts.items() if name != "null"} | {"values": values}

    return stage_columns({name: unmasked(parts) for name, parts in columns.items()})


class FeatureCheck:
    """Computes the features both ways. One that nothing reads is compiled by no build, and so is left out."""

    def __init__(self, compiled: Callable[[str], Column], given: Collection[str] = ()) -> None:
        """`compiled` gives a column of the new compilation, and `given` are values that stand in for some of that."""
        self._compiled = compiled
        self._given = given
        self._watching = functools.cache(self._watch)

    def _watch(self, names: tuple[str, ...]) -> Watching:
        columns = {name: self._compiled(name) for name in names}
        graph = columns[names[0]].values.graph
        return Watching(graph, {FEATURE_STAGE: {name: column.parts() for name, column in columns.items()}}, self._given)

    def __call__(self, tensors: Tensors, find: Finder, names: Iterable[str], report: Report) -> tuple[Columns, Columns]:
        """Returns what the compiler makes of these features, and what NumPy does."""
        expected = {}
        for name in names:
            try:
                if cells := find(name):
                    expected[name] = parts_of_cells(cells)
            except Unchecked as reason:
                report.skipped.append(f"The feature {name}, which is held only against a new compilation: {reason}")
        if not expected:
            return {}, {}
        report.checked += [f"the feature {name} against NumPy, on the raw columns" for name in expected]
        return comparable(self._watching(tuple(expected))(tensors)[FEATURE_STAGE]), comparable(expected)
