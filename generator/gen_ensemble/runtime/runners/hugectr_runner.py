"""Stands in for the `hugectr` backend, from `ps.json` and the request tensors alone."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np

from .base import BadRequest, ModelLocation, Runner, Unloadable
from .hugectr_layers import check_layers, forward

if TYPE_CHECKING:
    from pathlib import Path

    from .base import Array, Tensors


_INPUTS = {"DES": ("float32",), "CATCOLUMN": ("int64", "uint32"), "ROWINDEX": ("int32",)}


def _true(value: object) -> bool:
    return str(value).lower() in ("true", "1")


def _defaults(entry: dict[str, Any], embeddings: list[dict[str, Any]]) -> list[float]:
    """Returns what an unknown key gives. Only a cache that holds whole tables never asks the parameter server."""
    listed = [float(value) for value in entry["default_value_for_each_table"]]
    if str(entry.get("embedding_cache_type")).lower() in ("static", "uvm"):
        return listed
    return [layer["sparse_embedding_hparam"].get("default_emb_vec_value", 0.0) for layer in embeddings]


class EmbeddingTable:
    def __init__(self, folder: Path, layer: dict[str, Any], slots: int, default: float) -> None:
        settings = layer["sparse_embedding_hparam"]
        self.top = layer["top"]
        self.slots = slots
        self.default = default
        self.mean = settings["combiner"] == "mean"
        self.keys = np.memmap(folder / "key", "<i8", "r")
        self.vectors = np.memmap(
            folder / "emb_vector", "<f4", "r", shape=(len(self.keys), settings["embedding_vec_size"])
        )
        self._order: Array | None = None
        self._scanned = False

    def _rows(self, keys: Array) -> Array:
        """Returns each key's row, or any row if it is not stored."""
        if self._order is None and self._scanned:
            self._order = np.argsort(self.keys)
        if self._order is not None:
            return self._order[np.searchsorted(self.keys, keys, sorter=self._order) % len(self.keys)]
        # A build sends one request, for which a scan costs far less time and memory than an index.
        self._scanned = True
        step = 1 << 21
        parts = [at + np.flatnonzero(np.isin(self.keys[at : at + step], keys)) for at in range(0, len(self.keys), step)]
        rows = np.concatenate([*parts, [0]])
        rows = rows[np.argsort(self.keys[rows])]
        return rows[np.searchsorted(self.keys[rows], keys) % len(rows)]

    def combine(self, keys: Array, counts: Array) -> Array:
        """`[rows, slots, width]` from each (row, slot)'s number of keys."""
        rows = self._rows(keys)
        vectors = np.where((self.keys[rows] == keys)[:, None], self.vectors[rows], np.float32(self.default))
        total = np.zeros((len(counts), vectors.shape[1]), np.float32)
        np.add.at(total, np.repeat(np.arange(len(counts)), counts), vectors)
        if self.mean:
            total /= np.maximum(counts, 1)[:, None]
        return total.reshape(-1, self.slots, vectors.shape[1])


class HugeCtrRunner(Runner):
    concatenates = False

    def __init__(self, config: Mapping[str, Any], location: ModelLocation) -> None:
        super().__init__(config)
        try:
            self._load(config, location)
        except KeyError as error:
            raise Unloadable(f"the setting {error} is missing from ps.json or the config") from error
        except (OSError, ValueError) as error:
            raise Unloadable(str(error)) from error

    def _load(self, config: Mapping[str, Any], location: ModelLocation) -> None:
        server = json.loads((location.repository / "ps.json").read_bytes())
        entry = {model["model"]: model for model in server["models"]}[config["name"]]
        self._check_tensors()
        self._check_cache(config, entry)
        self._max_rows = int(entry["max_batch_size"])
        if self._max_rows != int(config.get("max_batch_size", 0)):
            raise Unloadable("max_batch_size differs between ps.json and the config")
        self._dense_width, self._most_keys = (int(self.parameters[n]) for n in ("des_feature_num", "cat_feature_num"))
        if not location.local(self.parameters["config"]).is_file():
            raise Unloadable(f"the parameter `config` names {self.parameters['config']}, which does not exist")
        self._data, *layers = json.loads(location.local(entry["network_file"]).read_bytes())["layers"]
        self._weights = np.fromfile(location.local(entry["dense_file"]), "<f4")
        count = len(self._data["sparse"])
        embeddings = layers[:count]
        self._layers = layers[count:]
        check_layers(self._layers, _true(self.parameters.get("mixed_precision", entry.get("use_mixed_precision"))))
        self._tables = [
            EmbeddingTable(location.local(folder), layer, sparse["slot_num"], default)
            for folder, layer, sparse, default in zip(
                entry["sparse_files"], embeddings, self._data["sparse"], _defaults(entry, embeddings)
            )
        ]
        self._slots = int(self.parameters["slots"])
        if self._slots != sum(table.slots for table in self._tables):
            raise Unloadable("the parameter `slots` differs from the slots of the tables in ps.json")

    def _check_tensors(self) -> None:
        if set(self.inputs) != set(_INPUTS) or len(self.outputs) != 1:
            raise Unloadable("the config must have the inputs DES, CATCOLUMN and ROWINDEX, and one output")
        for name, tensor in (*self.inputs.items(), *self.outputs.items()):
            types = _INPUTS.get(name, ("float32",))
            if tensor.dtype.name not in types or tensor.shape != (-1, -1):
                raise Unloadable(f"{name} must be {' or '.join(types)}, with `dims: [-1]`")

    def _check_cache(self, config: Mapping[str, Any], entry: dict[str, Any]) -> None:
        cached = _true(entry.get("gpucache", True))
        if _true(self.parameters.get("gpucache", cached)) != cached:
            raise Unloadable("gpucache differs between ps.json and the config")
        for name in ("gpucacheper", "hit_rate_threshold"):
            if cached and float(self.parameters.get(name, 0)) > float(entry[name]):
                raise Unloadable(f"{name} is higher in the config than in ps.json")
        buffers = int(entry.get("num_of_worker_buffer_in_pool", 1))
        if any(int(group.get("count", 1)) > buffers for group in config.get("instance_group", [])):
            raise Unloadable("the config has more instances than num_of_worker_buffer_in_pool")

    def run(self, inputs: Tensors) -> Tensors:
        dense, keys, index = (inputs[name].reshape(-1) for name in ("DES", "CATCOLUMN", "ROWINDEX"))
        rows, rest = divmod(len(index) - len(self._tables), self._slots)
        if rest or not 0 < rows <= self._max_rows or len(dense) != rows * self._dense_width:
            raise BadRequest(f"DES and ROWINDEX must describe the same 1 to {self._max_rows} rows")
        ends = np.cumsum([rows * table.slots + 1 for table in self._tables])
        counts = [np.diff(part) for part in np.split(index, ends[:-1])]
        per_row = np.stack([count.reshape(rows, -1).sum(axis=1) for count in counts], axis=1)
        if len(keys) > self._max_rows * self._most_keys or len(keys) != per_row.sum():
            raise BadRequest("CATCOLUMN disagrees with ROWINDEX, or would overrun the backend's buffer")
        owner = np.repeat(np.tile(np.arange(len(self._tables)), rows), per_row.reshape(-1))
        tensors = {self._data["dense"]["top"]: dense.reshape(rows, self._dense_width)}
        for number, table in enumerate(self._tables):
            tensors[table.top] = table.combine(keys[owner == number], counts[number])
        # Like the backend, this returns the first `rows` floats, whatever the model's width.
        return {next(iter(self.outputs)): forward(self._layers, tensors, self._weights).reshape(-1)[:rows]}


load = HugeCtrRunner
