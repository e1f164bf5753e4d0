"""The columns that a formula reads, taken from the request, the tables' files and the feature store's answers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from gen_ensemble.data.columns import INT64, Array, Field
from gen_ensemble.data.contract import Contract
from gen_ensemble.repository.config import as_json, read_config
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.runners import LIVE, runner_name
from gen_ensemble.tools.verify.features import ReferenceFeatures
from gen_ensemble.tools.verify.formulas.cells import Cells
from gen_ensemble.tools.verify.formulas.formula import Finder, Unchecked
from gen_ensemble.tools.verify.tables import Joiner


def stored_cells(parts: Mapping[str, Array], field: Field) -> Cells:
    """Builds the cells from a column's `values`, `null` and `offsets`."""
    values = parts["values"].ravel()
    values = values.astype("M8[ns]") if field.type == "timestamp" else values
    return Cells.of(values, np.ravel(parts.get("null", False)), parts.get("offsets"))


def sent_cells(tensors: Tensors, field: Field, rows: int) -> Cells:
    """Builds the cells from the tensors in which a column travels, with a marker for null."""
    values, *offsets = (tensors[name] for name in field.tensors())
    if not field.per_row:
        values = np.tile(values.ravel(), rows)
    if not offsets and values.size != rows:
        raise Unchecked(f"{field.name} is a tensor with several values in each row")
    parts = {"values": values} | ({"offsets": offsets[0].astype(INT64)} if offsets else {})
    return stored_cells(parts if field.null is None else parts | {"null": values == field.null}, field)


def _parts(cells: Cells) -> Tensors:
    parts = {"values": cells.values.astype(INT64) if cells.kind == "M" else cells.values, "null": cells.null}
    return parts if cells.offsets is None else parts | {"offsets": cells.offsets}


def with_tables(find: Finder, joiners: Iterable[Joiner], features: ReferenceFeatures) -> Finder:
    """Adds the features and the columns of tables, which read what `find` gives, and each other."""
    suppliers = {name: joiner for joiner in joiners for name in joiner.fields}
    found: dict[str, Cells | None] = {}

    def joined(name: str) -> Cells | None:
        joiner = suppliers[name]
        keys = [_parts(key) for key in map(column, joiner.reads) if key is not None]
        if len(keys) < len(joiner.reads):
            return None
        return stored_cells(joiner.join(keys, [name])[name], joiner.fields[name])

    def column(name: str) -> Cells | None:
        if name in features and name not in found:
            found[name] = features.compute(name, column)
        elif name not in found:
            found[name] = joined(name) if name in suppliers else find(name)
        return found[name]

    return column


class StoreAnswers:
    """Finds what a repository's live steps gave among its ensemble's tensors."""

    def __init__(self, repository: Path, entry: str, contract: Contract) -> None:
        self._fields = {field.name: field for table in contract.live for field in table.fields}
        self._tensor_names: dict[str, str] = {}
        for step in read_config(repository / entry).ensemble_scheduling.step:
            if runner_name(as_json(read_config(repository / step.model_name))) == LIVE:
                self._tensor_names |= step.output_map

    def column(self, name: str, tensors: Tensors, rows: int, prefix: str = "") -> Cells | None:
        """The tensors of a table that is not read for the request's rows have a `prefix`."""
        field = self._fields.get(name)
        if field is None or prefix + field.tensors()[0] not in self._tensor_names:
            return None
        return sent_cells({own: tensors[self._tensor_names[prefix + own]] for own in field.tensors()}, field, rows)


class RequestColumns:
    """Raw columns for the rows of a request."""

    def __init__(
        self, inputs: Iterable[Field], joiners: Iterable[Joiner], store: StoreAnswers, features: ReferenceFeatures
    ) -> None:
        self._features = features
        self._inputs = {field.name: field for field in inputs}
        self._joiners = list(joiners)
        self.store = store

    def of(self, tensors: Tensors, rows: int) -> Finder:
        """`tensors` are the request's, and all that the ensemble made of it."""

        def sent(name: str) -> Cells | None:
            if name in self._inputs:
                return sent_cells(tensors, self._inputs[name], rows)
            return self.store.column(name, tensors, rows)

        return with_tables(sent, self._joiners, self._features)


def at_rows(find: Finder, rows: Array) -> Finder:
    return lambda name: (column := find(name)) and column.take(rows)


def first_of(*finders: Finder) -> Finder:
    return lambda name: next(filter(None, (find(name) for find in finders)), None)
