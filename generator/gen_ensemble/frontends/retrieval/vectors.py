"""The catalogue, and a vector for each of its items: from a file, or from a model that is run over it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.codegen.calls import call_model, without_filler
from gen_ensemble.codegen.column import Encoding
from gen_ensemble.codegen.emit.sources import Sources, View
from gen_ensemble.codegen.evaluate import Computation
from gen_ensemble.codegen.facts import one_at_a_time
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import LARGEST, Metric, Vectors
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.data.columns import FLOAT32, STRING, Array
from gen_ensemble.errors import Error, Key, SpecError, listing, suggest
from gen_ensemble.frontends.models import connect_model
from gen_ensemble.frontends.retrieval.delimited_ids import check_lists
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
from gen_ensemble.repository.stages import ITEM_FEATURES
from gen_ensemble.spec.retrieve import RetrieveSpec, SourceSpec
from gen_ensemble.spec.schema import Spec, TableSpec

_ITEMS_AT_A_TIME = 4096


def refuse_unknown_output(chosen: str | None, models: Sequence[Connected], place: Key) -> None:
    """A source's `output` may be meant for just one of its models, so `vector_of` alone cannot tell a wrong one."""
    floats = [
        model.names.get(tensor.name, tensor.name)
        for model in models
        for tensor in model.step.outputs
        if tensor.dtype.kind == "f"
    ]
    if chosen is not None and chosen not in floats:
        raise SpecError(f"no model of this source gives floats named {chosen}", suggest(chosen, floats), key=place)


def vector_of(model: Connected, results: Mapping[str, Value], chosen: str | None, place: Key) -> Value:
    """The model's output as `[rows, width]` float32."""
    outputs = {model.names.get(own, own): value for own, value in results.items()}
    floats = [name for name, value in outputs.items() if value.dtype.kind == "f"]
    if chosen not in floats and len(floats) != 1:
        cause = f"the model has no output {chosen}" if chosen else f"the vector could be any of: {listing(floats)}"
        remedy = suggest(chosen, floats) if chosen else "Name it with `output`."
        raise SpecError(cause if floats else "the model gives no floats", remedy, key=place)
    name = chosen if chosen in floats else floats[0]
    shape = model.observed.get(name, outputs[name].shape)
    if -1 in shape[1:] or sum(size != 1 for size in shape[1:]) > 1:
        raise SpecError(f"{name} has the shape {list(shape)}, and one vector is needed for each row", key=place)
    width = max(shape[1:], default=1)
    return without_filler(outputs[name], model.rows).cast(FLOAT32).reshape(-1, width).shaped(-1, width)


class Items:
    def __init__(self, spec: Spec, retrieve: RetrieveSpec, sources: Sources, folder: Path, scratch: Path) -> None:
        self._spec, self._sources, self._folder, self._scratch = spec, sources, folder, scratch
        self._item, self.notes = retrieve.item, list[str]()
        self._files = {name: self._read(source) for name, source in retrieve.sources.items() if source.embeddings}
        self._made: dict[str, Array] = {}
        # By source, the item models that have been run.
        self.models: dict[str, Connected] = {}
        table = next((name for name, one in spec.tables.items() if one.key == retrieve.item and one.path), None)
        listed = self._catalogue(table) if table else None
        self._keyed = {name: self._ids(name, retrieve.sources[name], listed) for name in self._files}
        self.catalog = listed or self._catalogue(None)
        check_lists(retrieve, sources, self.catalog.keys)

    def _read(self, source: SourceSpec) -> Embeddings:
        assert source.embeddings
        return read_embeddings(located(self._folder, source.embeddings), self._item, needs_ids=source.ids != "rows")

    def _catalogue(self, table: str | None) -> Catalog:
        sources, offers = self._sources, dict(self._sources.offers)
        if table is None:
            offers[""] = open_table("", TableSpec(path=str(self._embedded_ids()), key=self._item), self._folder)[0]
        describe, scratch = sources.inputs.describe_stored, self._scratch / "catalogue"
        return Catalog(table or "", offers, describe, sources.graph, scratch, sources.raw.precomputes)

    def _embedded_ids(self) -> Path:
        """A file of them, in the order in which they first appear."""
        ids = [one.ids for one in self._keyed.values()]
        if not ids:
            keys = listing(dict.fromkeys(one.key for one in self._spec.tables.values()))
            raise SpecError(
                f"no table has the key {self._item}, and no `embeddings` list the items",
                "Add the catalogue under `tables`." + (f" Their keys are: {keys}." if keys else ""),
                key=("retrieve", "item"),
            )
        if len({one.dtype == STRING for one in ids}) > 1:
            cause = "some embeddings are keyed by text and others by numbers"
            raise SpecError(cause, "Set `ids: encoded` for those that hold codes.", key=("retrieve", "sources"))
        path = self._scratch / "ids.parquet"
        pq.write_table(pa.table({self._item: pa.array(np.concatenate(ids)).unique()}), path)
        return path

    @functools.cached_property
    def _encoding(self) -> Encoding | None:
        """From a graph of its own, so that the search for it asks the request for nothing."""
        alone = self._spec.model_copy(update={"tables": {}, "sample": None})
        return Sources(alone, self._folder, self._scratch / "encoding").encoding(self._item, ("retrieve", "item"))

    def _ids(self, name: str, source: SourceSpec, catalog: Catalog | None) -> VectorIds:
        file, place = self._files[name], ("retrieve", "sources", name)
        keys = catalog.keys if catalog else None
        if source.ids == "rows":
            return by_catalogue_row(file, keys, place)
        encoding = self._encoding if source.ids == "encoded" else None
        if source.ids == "encoded" and encoding is None:
            raise SpecError("without a workflow there are no codes", "Remove this key.", key=(*place, "ids"))
        if encoding is None and pa.types.is_primitive(file.ids.type):
            with contextlib.suppress(Error):  # then the item has no codes to be mistaken for
                encoding = self._encoding
        stated = source.ids if "ids" in source.model_fields_set else None
        if not stated and (file.numbered or (keys is not None and may_hold_row_numbers(file, keys))):
            for known in [keys] if keys is not None else self._ids_named_elsewhere(encoding):
                check_positions_are_ids(len(file.values), known, keys is not None, place)
        if encoding:
            check_reading(file, stated, encoding, keys, place)
        return raw_ids(file, encoding if source.ids == "encoded" else None, place)

    def _ids_named_elsewhere(self, encoding: Encoding | None) -> list[Array]:
        """Without a table of the items: the workflow's vocabulary, or else the ids of the files that have some."""
        if encoding:
            return [encoding.keys]
        return [file.ids.to_numpy(zero_copy_only=False) for file in self._files.values() if not file.numbered]

    def vectors(self, name: str, source: SourceSpec, width: int, listed: Array, codes: Array | None) -> Vectors | None:
        """Of the items that are `listed`, unless there is none. `width` is the query's."""
        place, keys = ("retrieve", "sources", name), self.catalog.keys
        key = (*place, "item_model" if source.item_model else "embeddings")
        if name in self._files:
            file, keyed = self._files.pop(name), self._keyed[name]
            rows, places = catalogue_rows(keyed, keys, file.numbered, place), keyed.places
            rows, places, metric = rows[rows >= 0], places[rows >= 0], _metric(source, file, place)
            values = file.values
            self._count(name, len(keyed.ids) - len(rows), len(keys) - len(rows))
        else:
            values, metric = self._run(name, source, key), source.metric
            rows = places = np.arange(len(keys))
            if not self._sources.raw.precomputes:  # a build for `verify`
                self._made[name] = values
        if values.shape[1] != width:
            cause = f"the items' vectors hold {values.shape[1]} numbers, but the model's query {width}"
            raise SpecError(cause, "Use those of the model's own item tower.", key=key)
        # NaN fails both tests.
        usable = ((values.max(axis=1) <= LARGEST) & (values.min(axis=1) >= -LARGEST))[places]
        if not usable.all():
            ids = listing(map(repr, keys[rows[~usable]][:4].tolist()), 3)
            remedy = "Fill the nulls among their features." if source.item_model else "Drop those rows, or mend them."
            raise SpecError(f"{(~usable).sum():,} vectors hold NaN, null or infinity: those of {ids}", remedy, key=key)
        order = np.argsort(rows)
        order = order[listed[rows[order]]]
        rows, places = rows[order], places[order]
        if not np.array_equal(places, np.arange(len(values))):
            values = values[places]
        if metric == "cosine":
            lengths = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))[:, None]
            values = values / np.where(lengths > 0, lengths, 1).astype(FLOAT32)
        return Vectors(values, rows, metric, None if codes is None else codes[rows]) if len(rows) else None

    def original(self, name: str, source: SourceSpec) -> tuple[Array, Array, Metric]:
        """For `verify`: ids and their vectors, just as the file or the item model gives them."""
        if not source.embeddings:
            return self.catalog.keys, self._made[name], source.metric
        file, keyed = self._read(source), self._keyed[name]
        return keyed.ids, file.values[keyed.places], _metric(source, file, ("retrieve", "sources", name))

    def _count(self, name: str, unlisted: int, unembedded: int) -> None:
        if unlisted:
            self.notes.append(f"The source {name} has {unlisted:,} vectors of items that the catalogue lacks.")
        if unembedded:
            self.notes.append(f"The source {name} has no vector for {unembedded:,} items, and never proposes them.")

    def _run(self, name: str, source: SourceSpec, place: Key) -> Array:
        catalog, spec = self.catalog, self._spec
        assert source.item_model

        def sample(generated: bool = False) -> dict[str, Array]:
            self._sources.check_functions()
            return next(catalog.batches(list(catalog.fields.values()), 64))

        view = View(catalog.lookups, catalog.columns, ITEM_FEATURES, sample, _ITEMS_AT_A_TIME)
        step, label = f"{spec.name}_items_{name}", f"items {name}"
        model = connect_model(source.item_model, step, place, spec, self._sources, view, self._folder, self._scratch)
        self.models[name] = model
        if model.rows.count is not catalog.rows.count:
            raise SpecError("the workflow drops or groups the rows that this model takes", key=place)
        vector = vector_of(
            model, call_model(label, model.step, model.inputs, False, model.sent_shapes), source.output, place
        )
        alone = one_at_a_time(vector.graph.facts([vector.name]))
        values, done = np.empty((len(catalog.keys), vector.shape[1]), FLOAT32), 0
        for (part,) in catalog.stream(Computation([vector]), 1 if alone else _ITEMS_AT_A_TIME):
            values[done : done + len(part)] = part
            done += len(part)
        self.notes += [f"The item model of {name}: {note}" for note in model.notes]
        return values


def _metric(source: SourceSpec, file: Embeddings, place: Key) -> Metric:
    if file.metric is None or "metric" not in source.model_fields_set:
        return file.metric or source.metric
    # Faiss has no cosine: its users store vectors of length 1.
    if source.metric not in (file.metric, "cosine"):
        cause = f"the Faiss file was built for {file.metric}"
        raise SpecError(cause, "Remove this key, or build the file for that metric.", key=(*place, "metric"))
    return source.metric
