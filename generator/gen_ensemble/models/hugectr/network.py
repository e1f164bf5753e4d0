"""Reads the layer graph that HugeCTR's `graph_to_json` writes.

HugeCTR calls a layer's inputs its `bottom`, and its outputs its `top`.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gen_ensemble.errors import Error

Layer = dict[str, Any]


@dataclass(frozen=True)
class Embedding:
    """One embedding layer."""

    # The name of its output.
    top: str
    # Slots are numbered across all tables.
    slots: range
    # The most keys that each of its slots takes in one row.
    most_keys: tuple[int, ...]
    fixed_length: bool
    width: int
    combiner: str
    slot_sizes: tuple[int, ...]
    # Whether the layer itself adds the running sums of `slot_sizes` to the ids.
    adds_offsets: bool
    # The vector of a key that training never met holds this value.
    default: float


@dataclass(frozen=True)
class Network:
    path: Path
    dense_name: str
    dense_width: int
    embeddings: tuple[Embedding, ...]
    layers: tuple[Layer, ...]

    @property
    def slots(self) -> int:
        return self.embeddings[-1].slots.stop

    def has(self, kind: str) -> bool:
        return any(layer["type"] == kind for layer in self.layers)


def names(value: str | list[str]) -> list[str]:
    """Return a layer's `top` or `bottom` as a list, since the file writes a single name without one."""
    return [value] if isinstance(value, str) else list(value)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Error(f"this JSON file is truncated or damaged: {error}", "Copy it again.", where=path) from error


def read_network(path: Path) -> Network:
    try:
        data, *layers = read_json(path)["layers"]
        inputs = {sparse["top"]: sparse for sparse in data["sparse"]}
        embeddings: list[Embedding] = []
        for layer in layers:
            if "sparse_embedding_hparam" in layer:
                first_slot = embeddings[-1].slots.stop if embeddings else 0
                embeddings.append(_embedding(layer, inputs[layer["bottom"]], first_slot))
        if [layer["bottom"] for layer in layers[: len(embeddings)]] != list(inputs) or not inputs:
            raise Error(
                "each sparse input must feed one embedding layer, in the same order",
                "EmbeddingCollection models keep their tables outside this file and cannot be served.",
                where=path,
            )
        dense = data["dense"]
        dense_layers = tuple({**layer, "type": str(layer["type"])} for layer in layers[len(embeddings) :])
        return Network(path, dense["top"], int(dense["dense_dim"]), tuple(embeddings), dense_layers)
    except (LookupError, TypeError, ValueError) as error:
        raise Error(f"not a HugeCTR graph: {error!r}", "Write it with `model.graph_to_json`.", where=path) from error


def _embedding(layer: Layer, sparse: Layer, first_slot: int) -> Embedding:
    settings = layer["sparse_embedding_hparam"]
    count = int(sparse["slot_num"])
    most = sparse["nnz_per_slot"]
    most_keys = tuple(map(int, most if isinstance(most, list) else [most] * count))
    if len(most_keys) != count or settings["combiner"] not in ("sum", "mean"):
        raise ValueError(f"{layer['top']} has a wrong nnz_per_slot or combiner")
    sizes = tuple(map(int, settings.get("slot_size_array") or ()))
    adds_offsets = layer["type"] == "LocalizedSlotSparseEmbeddingOneHot"
    if adds_offsets and len(sizes) != count:
        raise ValueError(f"{layer['top']} needs a slot_size_array of {count} sizes")
    return Embedding(
        top=layer["top"],
        slots=range(first_slot, first_slot + count),
        most_keys=most_keys,
        fixed_length=bool(sparse.get("is_fixed_length")),
        width=int(settings["embedding_vec_size"]),
        combiner=settings["combiner"],
        slot_sizes=sizes,
        adds_offsets=adds_offsets,
        default=float(settings.get("default_emb_vec_value", 0)),
    )
