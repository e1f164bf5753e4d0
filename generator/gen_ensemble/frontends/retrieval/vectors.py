"""The `embeddings` files of a spec's sources, and which item each of their vectors belongs to."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.codegen.column import Encoding
from gen_ensemble.data.columns import STRING, Array
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.frontends.artifacts import Artifacts
from gen_ensemble.frontends.retrieval.embeddings import Embeddings, read_embeddings
from gen_ensemble.frontends.retrieval.matching import (
    VectorIds,
    by_catalogue_row,
    catalogue_rows,
    check_positions_are_ids,
    check_reading,
    may_hold_row_numbers,
    raw_ids,
)
from gen_ensemble.frontends.tables.files import located, open_table
from gen_ensemble.ir.artifacts import ItemVectors, Metric, TableSource
from gen_ensemble.spec.retrieve import RetrieveSpec
from gen_ensemble.spec.schema import TableSpec


class EmbeddingFiles:
    """The files are read together, since one's ids can show how another's are meant."""

    def __init__(self, retrieve: RetrieveSpec, artifacts: Artifacts, has_item_table: bool) -> None:
        self._retrieve = retrieve
        self._artifacts = artifacts
        self._files = {name: self._read(name) for name, source in retrieve.sources.items() if source.embeddings_path}
        # With a table of the items, a file's ids are held against that table's once it has been read.
        self._keyed = {} if has_item_table else {name: self._ids(name, None) for name in self._files}

    def of(self, name: str) -> SourceVectors:
        return SourceVectors(self, name)

    def ids_as_table(self, scratch: Path) -> TableSource:
        """Writes a catalog of the files' ids, in the order in which they first appear."""
        item = self._retrieve.item
        ids = [keyed.ids for keyed in self._keyed.values()]
        if not ids:
            keys = listing(dict.fromkeys(" and ".join(table.reads) for table in self._artifacts.tables.values()))
            raise SpecError(
                f"no table has the key {item}, and no `embeddings` list the items",
                "Add the catalogue under `tables`."
                + (f" Their keys are: {keys}. A catalogue has one key, and no `by`." if keys else ""),
                key=("retrieve", "item"),
            )
        if len({array.dtype == STRING for array in ids}) > 1:
            cause = "some embeddings are keyed by text and others by numbers"
            raise SpecError(cause, "Set `ids: encoded` for those that hold codes.", key=("retrieve", "sources"))
        path = scratch / "ids.parquet"
        pq.write_table(pa.table({item: pa.array(np.concatenate(ids)).unique()}), path)
        return open_table("", TableSpec(path=str(path), key=item), self._artifacts.folder)[0]

    def load(self, name: str, catalog_ids: Array) -> ItemVectors:
        if name not in self._keyed:
            self._keyed[name] = self._ids(name, catalog_ids)
        keyed = self._keyed[name]
        file = self._files.pop(name)
        rows = catalogue_rows(keyed, catalog_ids, file.numbered, ("retrieve", "sources", name))
        matched = rows >= 0
        notes = []
        if without_item := len(keyed.ids) - matched.sum():
            notes.append(f"The source {name} has {without_item:,} vectors of items that the catalogue lacks.")
        if without_vector := len(catalog_ids) - matched.sum():
            notes.append(f"The source {name} has no vector for {without_vector:,} items, and never proposes them.")
        return ItemVectors(file.values, rows[matched], keyed.places[matched], self._metric(name, file), notes)

    def original(self, name: str) -> tuple[Array, Array, Metric]:
        file = self._read(name)
        keyed = self._keyed[name]
        return keyed.ids, file.values[keyed.places], self._metric(name, file)

    def _read(self, name: str) -> Embeddings:
        source = self._retrieve.sources[name]
        assert source.embeddings_path
        location = located(self._artifacts.folder, source.embeddings_path)
        return read_embeddings(location, self._retrieve.item, needs_ids=source.ids != "rows")

    @functools.cached_property
    def _encoding(self) -> Encoding | None:
        encoder = self._artifacts.encoder
        return encoder.item_encoding(self._retrieve.item, ("retrieve", "item")) if encoder else None

    def _ids(self, name: str, catalog_ids: Array | None) -> VectorIds:
        """Decides whether a file's ids are raw ids, codes or row numbers, and refuses where that is in doubt."""
        source = self._retrieve.sources[name]
        file = self._files[name]
        key = ("retrieve", "sources", name)
        if source.ids == "rows":
            return by_catalogue_row(file, catalog_ids, key)
        encoding = self._encoding if source.ids == "encoded" else None
        if source.ids == "encoded" and encoding is None:
            raise SpecError(
                f"no workflow or encoder makes codes of {self._retrieve.item}",
                "Give its vocabulary under `encoders`, or remove this key.",
                key=(*key, "ids"),
            )
        if encoding is None and pa.types.is_primitive(file.ids.type):
            with contextlib.suppress(Error):  # The item then has no codes that its ids could be mistaken for.
                encoding = self._encoding
        stated = source.ids if "ids" in source.model_fields_set else None
        if not stated and (file.numbered or (catalog_ids is not None and may_hold_row_numbers(file, catalog_ids))):
            for known in [catalog_ids] if catalog_ids is not None else self._ids_named_elsewhere(encoding):
                check_positions_are_ids(len(file.values), known, catalog_ids is not None, key)
        if encoding:
            check_reading(file, stated, encoding, catalog_ids, key)
        return raw_ids(file, encoding if source.ids == "encoded" else None, key)

    def _ids_named_elsewhere(self, encoding: Encoding | None) -> list[Array]:
        """Without a table of the items, these are the workflow's vocabulary or the ids of the files that have some."""
        if encoding:
            return [encoding.keys]
        return [file.ids.to_numpy(zero_copy_only=False) for file in self._files.values() if not file.numbered]

    def _metric(self, name: str, file: Embeddings) -> Metric:
        source = self._retrieve.sources[name]
        if file.metric is None or "metric" not in source.model_fields_set:
            return file.metric or source.metric
        # Faiss has no cosine: its users store vectors of length 1.
        if source.metric not in (file.metric, "cosine"):
            remedy = "Remove this key, or build the file for that metric."
            key = ("retrieve", "sources", name, "metric")
            raise SpecError(f"the Faiss file was built for {file.metric}", remedy, key=key)
        return source.metric


@dataclass(frozen=True)
class SourceVectors:
    files: EmbeddingFiles
    name: str

    def load(self, catalog_ids: Array) -> ItemVectors:
        return self.files.load(self.name, catalog_ids)

    def original(self) -> tuple[Array, Array, Metric]:
        return self.files.original(self.name)
