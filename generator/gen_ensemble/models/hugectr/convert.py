"""Converts a HugeCTR dump to one ONNX graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.kernels.lookup import mapped_rows
from gen_ensemble.data.columns import FLOAT32, INT64
from gen_ensemble.errors import Error, suggest
from gen_ensemble.models.hugectr.dump import COPY_AGAIN, Dump, EmbeddingFolder
from gen_ensemble.models.hugectr.layers import LAYERS, LOSSES, Blob, Weights
from gen_ensemble.models.hugectr.network import Layer, names, read_json

OUTPUT = "OUTPUT0"
# This fills the cells of a multi-hot slot that has fewer keys than it may.
NO_KEY = int(np.iinfo(INT64).min)


@dataclass(frozen=True)
class Converted:
    graph: Graph
    # The label that each column of the output predicts.
    labels: tuple[str, ...]


def convert(dump: Dump, widths: Sequence[int], embeddings: bool = True) -> Converted:
    """Return a graph that takes `dense`, and `keys` with `widths[slot]` cells for each slot.

    Without `embeddings` the graph cannot be served. It only proves that the layers and the dense file fit together.
    """
    graph = Graph()
    network = dump.network
    dense = graph.input("dense", FLOAT32, [-1, network.dense_width])
    keys = graph.input("keys", INT64, [-1, sum(widths)])
    blobs = {network.dense_name: Blob(dense, (network.dense_width,))}
    for table in dump.tables:
        vectors = _embed(keys, table, widths) if embeddings else dense
        blobs[table.embedding.top] = Blob(vectors, (len(table.embedding.slots), table.embedding.width))

    statistics = read_json(dump.statistics).get("layers", []) if network.has("BatchNorm") else []
    weights = Weights(np.fromfile(dump.dense, "<f4"), iter(statistics))
    labels_only = _label_tensors(network.layers, set(blobs))
    layers = [layer for layer in network.layers if names(layer.get("top", ""))[0] not in labels_only]
    final_layers = _final_layers(layers, network.path)
    outputs: list[Value] = []
    labels: list[str] = []
    for layer in layers:
        results = _apply(dump, layer, blobs, weights)
        blobs.update(zip(names(layer["top"]), results, strict=False))
        if layer in final_layers:
            label = names(layer["bottom" if layer["type"] in LOSSES else "top"])[-1]
            width = results[0].width
            outputs.append(results[0].value)
            labels += [label] if width == 1 else [f"{label}_{column}" for column in range(width)]
    _check_size(dump, weights.used)
    graph.output(OUTPUT, outputs[0].append(*outputs[1:], axis=1), [-1, len(labels)])
    return Converted(graph, tuple(labels))


def _final_layers(layers: Sequence[Layer], path: Path) -> list[Layer]:
    """Return the layers that give the scores.

    These are the loss layers. A graph for inference has none, and ends in the activation that its loss applied.
    """
    if losses := [layer for layer in layers if layer["type"] in LOSSES]:
        return losses
    read = {name for layer in layers for name in names(layer.get("bottom", []))}
    ends = [layer for layer in layers if read.isdisjoint(names(layer.get("top", [])))]
    if not ends or any(layer["type"] not in ("Sigmoid", "Softmax") for layer in ends):
        cause = "the graph ends in no loss layer, Sigmoid or Softmax, so its output is unknown"
        raise Error(cause, "Write it with `model.graph_to_json` once all layers are added.", where=path)
    return ends


def _label_tensors(layers: Sequence[Layer], known: set[str]) -> set[str]:
    """Return the tensors that hold labels. Older dumps slice those out of a tensor that they never declare."""
    known = known.union(*(names(layer.get("top", "")) for layer in layers))
    cuts = (layer for layer in layers if layer["type"] == "Slice" and names(layer["bottom"])[0] not in known)
    return {top for layer in cuts for top in names(layer["top"])}


def _apply(dump: Dump, layer: Layer, blobs: dict[str, Blob], weights: Weights) -> list[Blob]:
    """Emit one layer, and return its outputs."""
    kind = layer["type"]
    where = f"{dump.network.path}, layer {layer.get('top')}"
    if kind not in LAYERS:
        raise Error(f"{kind} layers are not supported", suggest(kind, LAYERS), where=where)
    try:
        bottoms = names(layer["bottom"])
        if kind in (*LOSSES, "FusedInnerProduct"):
            # The other inputs are labels, or buffers for training.
            bottoms = bottoms[:1]
        results = LAYERS[kind](layer, [blobs[name] for name in bottoms], weights)
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        cause = f"{error} is not defined" if isinstance(error, KeyError) else str(error)
        raise Error(f"cannot read this {kind} layer: {cause}", COPY_AGAIN, where=where) from error
    return results if isinstance(results, list) else [results]


def _check_size(dump: Dump, floats: int) -> None:
    """Refuse a dense file that does not hold exactly the floats that the layers read."""
    size = dump.dense.stat().st_size
    if size == 4 * floats:
        return
    remedy = COPY_AGAIN
    if size > 4 * floats and dump.network.has("MultiCross"):
        remedy += "\nFor DCN v2, add `projection_dim` to `mc_param` in the graph: HugeCTR does not write it."
    raise Error(
        f"it has {size:,} bytes, but the layers in {dump.network.path.name} need {4 * floats:,}; "
        "it is truncated or belongs to another graph",
        remedy,
        where=dump.dense,
    )


def _embed(all_keys: Value, table: EmbeddingFolder, all_widths: Sequence[int]) -> Value:
    """Return one table's embedding of each of its slots, `[rows, slots, width]`.

    A slot's keys are summed or averaged.
    """
    embedding = table.embedding
    slots = table.embedding.slots
    widths = all_widths[slots.start : slots.stop]
    first = sum(all_widths[: slots.start])
    keys = all_keys if len(widths) == len(all_widths) else all_keys.slice(first, first + sum(widths), axis=1)
    unknown = np.full((1, embedding.width), embedding.default, FLOAT32)
    stored = keys.graph.table([table.vectors, unknown], FLOAT32, (len(table.keys) + 1, embedding.width))
    vectors = stored.take(mapped_rows(keys, table.keys))
    if sum(widths) == len(widths) and not embedding.default:
        return vectors
    has_key = (~keys.equals(NO_KEY)).cast(FLOAT32).unsqueeze(2)
    membership = keys.graph.constant(np.repeat(np.eye(len(widths), dtype=FLOAT32), widths, axis=1))
    total = membership.op("MatMul", vectors * has_key)
    return total / membership.op("MatMul", has_key).at_least(1) if embedding.combiner == "mean" else total
