"""Reads a source's `neighbors`: a table with a row for each item and neighbour, and their score."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import STRING, Array, Field
from gen_ensemble.data.inference import infer_types
from gen_ensemble.data.source import stored_chunks
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.frontends.retrieval.matching import positions
from gen_ensemble.ir.artifacts import NeighborPairs

_NEIGHBOR = "neighbor"
_SCORE = "score"


@dataclass(frozen=True)
class NeighborTable:
    location: str
    item: str
    source: str

    def load(self, catalog_ids: Array) -> NeighborPairs:
        """Pairs that name an item outside the catalogue are left out."""
        columns = self._read("string" if catalog_ids.dtype == STRING else catalog_ids.dtype.name)
        scores = columns[_SCORE]
        for row in np.flatnonzero(~np.isfinite(scores))[:1]:
            raise self._error(f"the score in row {row + 1} is null or not finite", "Drop that row.")
        items = positions(columns[self.item], catalog_ids)
        neighbors = positions(columns[_NEIGHBOR], catalog_ids)
        matched = (items >= 0) & (neighbors >= 0)
        if not matched.any():
            examples = listing(map(repr, catalog_ids[:3].tolist()))
            cause = (
                f"none of its {len(scores):,} pairs is of two items of the catalogue, which has ids such as {examples}"
            )
            raise self._error(cause, "Save the items' own ids in it.")
        rows = np.flatnonzero(matched)
        order = rows[np.lexsort((neighbors[rows], items[rows]))]
        is_repeat = (np.diff(items[order]) == 0) & (np.diff(neighbors[order]) == 0)
        for index in np.flatnonzero(is_repeat)[:1]:
            cause = f"rows {listing(order[index : index + 2] + 1)} have the same item and neighbor"
            raise self._error(cause, "Keep one row for each pair.")
        notes = []
        if unmatched := len(scores) - len(rows):
            notes.append(f"The source {self.source} has {unmatched:,} pairs with an item that the catalogue lacks.")
        return NeighborPairs(items[order], neighbors[order], scores[order], notes)

    def _read(self, id_type: str) -> dict[str, Array]:
        fields = [Field(self.item, id_type), Field(_NEIGHBOR, id_type), Field(_SCORE, "float64")]
        names = [field.name for field in fields]
        present = infer_types(self.location, names, only=(), most_rows=1).types
        if lacking := [name for name in names if name not in present]:
            remedy = f"It needs {listing(names)}, and has {listing(present)}."
            raise self._error(f"{self.location} has no column {listing(lacking)}", remedy)
        chunks = list(stored_chunks(self.location, fields))
        if not chunks:
            raise self._error(f"{self.location} has no rows", "Check that this is the right file.")
        columns = {name: pa.chunked_array([chunk[name] for chunk in chunks]) for name in names}
        for name in (self.item, _NEIGHBOR):
            if columns[name].null_count:
                raise self._error(f"{name} is null in {columns[name].null_count:,} rows", "Drop those rows.")
        return {name: column.to_numpy() for name, column in columns.items()}

    def _error(self, cause: str, remedy: str) -> SpecError:
        return SpecError(cause, remedy, key=("retrieve", "sources", self.source, "neighbors"))
