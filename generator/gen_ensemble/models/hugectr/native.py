"""Builds the step for Triton's `hugectr` backend, with its tensors, its parameters and its `ps.json` entry."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.model_interface import Context
from gen_ensemble.data.columns import FLOAT32, INT32, INT64
from gen_ensemble.errors import Problems, SpecError, listing, suggest
from gen_ensemble.models.hugectr.convert import NO_KEY, OUTPUT
from gen_ensemble.models.hugectr.dump import Dump
from gen_ensemble.models.hugectr.network import Network, read_json
from gen_ensemble.repository.check.parameter_server import NEVER_MIXED, ONLY_MIXED
from gen_ensemble.repository.steps import Content, Step, Tensor

# What `model.parameter_server` may set, with the type of each. The first three lie at the file's top level.
_SETTINGS: dict[str, type] = {
    "volatile_db": dict, "persistent_db": dict, "update_source": dict,
    "gpucache": bool, "gpucacheper": float, "hit_rate_threshold": float, "deployed_device_list": list,
    "num_of_worker_buffer_in_pool": int, "num_of_refresher_buffer_in_pool": int,
    "cache_refresh_percentage_per_iteration": float, "refresh_delay": float, "refresh_interval": float,
    "default_value_for_each_table": list, "embedding_table_names": list, "embedding_cache_type": str,
    "use_mixed_precision": bool, "use_algorithm_search": bool, "use_cuda_graph": bool, "init_ec": bool,
    "scaler": float,
}  # fmt: skip
_FRACTIONS = ("gpucacheper", "hit_rate_threshold", "cache_refresh_percentage_per_iteration")
_DEFAULTS = "default_value_for_each_table"
_MIXED = "use_mixed_precision"


def refuse_misserved(context: Context, dump: Dump, outputs: int) -> None:
    """Refuse a model or a device that the backend would serve wrongly or not at all."""
    reasons = {
        f"it returns one score per row, and this model has {outputs}": outputs > 1,
        "it does not load BatchNorm's trained statistics": dump.network.has("BatchNorm"),
    }
    for reason, applies in reasons.items():
        if applies:
            raise SpecError(
                f"the hugectr backend would serve this model wrongly: {reason}",
                "Use `runtime: onnx`.",
                key=("model", "runtime"),
            )
    if context.serving.device == "cpu":
        raise SpecError(
            "the hugectr backend has no CPU mode", "Use `runtime: onnx`.", key=("serving", "model", "device")
        )


def request_tensors(dump: Dump, dense: Value | None, keys: Value, counts: Sequence[Value] | None) -> dict[str, Value]:
    """Return the backend's three inputs: the dense features, the keys, and each slot's offset among the keys.

    `keys` is `[rows, cells]`. `counts` has each slot's number of keys, `[rows, 1]`, and is None if all have one.
    """
    flat_keys = keys.reshape(-1)
    rows = keys.size()
    offsets_by_table = []
    for table in dump.tables:
        slots = table.embedding.slots
        if counts is None:
            offsets_by_table.append((rows * len(slots) + 1).arange())
        else:
            table_counts = counts[slots.start].append(*counts[slots.start + 1 : slots.stop], axis=1)
            offsets_by_table.append(ragged.offsets_of(table_counts.reshape(-1)))
    # A config cannot say that a size is 0, so the length is computed, where ONNX Runtime does not infer it.
    features = dense.reshape(-1) if dense else flat_keys.slice(0, rows * 0).cast(FLOAT32)
    return {
        "DES": features.unsqueeze(0),
        "CATCOLUMN": (flat_keys if counts is None else flat_keys.compress(~flat_keys.equals(NO_KEY))).unsqueeze(0),
        "ROWINDEX": offsets_by_table[0].append(*offsets_by_table[1:]).cast(INT32).unsqueeze(0),
    }


def settings(network: Network, stated: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return `model.parameter_server` with the precision that the layers need, and notes for the user."""
    chosen = _checked(stated, len(network.embeddings))
    kinds = {layer["type"] for layer in network.layers}
    only_mixed = listing(sorted(kinds & ONLY_MIXED))
    never_mixed = listing(sorted(kinds & NEVER_MIXED))
    if only_mixed and never_mixed:
        cause = f"the hugectr backend has {only_mixed} only with mixed precision, and {never_mixed} only without"
        raise SpecError(cause, "Use `runtime: onnx`.", key=("model", "runtime"))
    mixed = chosen.get(_MIXED, bool(only_mixed))
    absent = never_mixed if mixed else only_mixed
    if absent:
        cause = f"the hugectr backend has no {absent} layer {'with' if mixed else 'without'} mixed precision"
        raise SpecError(cause, "Remove this key.", key=("model", "parameter_server", _MIXED))
    if not only_mixed:
        return chosen, ()
    note = (
        f"The hugectr backend has {only_mixed} only with mixed precision, so that is on. "
        "`predict` and `serve` compute in float32, and differ from it by float16's rounding."
    )
    return chosen | {_MIXED: True}, (note,)


def _graph(network: Network, defaults: list[float] | None) -> Content:
    """Return the graph file, with the value for unknown keys written into it.

    The usual cache takes that value from the graph, whatever `ps.json` says.
    """
    if defaults is None:
        return network.path
    graph = read_json(network.path)
    for layer, default in zip(graph["layers"][1:], defaults, strict=False):
        layer["sparse_embedding_hparam"]["default_emb_vec_value"] = float(default)
    return json.dumps(graph, indent=2).encode()


def native_step(context: Context, dump: Dump, widths: Sequence[int], server_settings: dict[str, Any]) -> Step:
    network = dump.network
    folder = f"{context.serving.root}/{context.name}/{context.serving.version}"
    files: dict[str, Content] = {
        network.path.name: _graph(network, server_settings.get(_DEFAULTS)),
        dump.dense.name: dump.dense,
    }
    for table in dump.tables:
        files |= {f"{table.folder.name}/{name}": table.folder / name for name in ("key", "emb_vector")}
    # Backend versions each insist on different keys and ignore the others, so all are written.
    entry = {
        "model": context.name,
        "network_file": f"{folder}/{network.path.name}",
        "dense_file": f"{folder}/{dump.dense.name}",
        "sparse_files": [f"{folder}/{table.folder.name}" for table in dump.tables],
        "max_batch_size": context.serving.max_rows,
        "deployed_device_list": [0],
        "default_value_for_each_table": [embedding.default for embedding in network.embeddings],
        "gpucache": True,
        "gpucacheper": 1.0,
        # Below 1, keys that miss the cache get the default vector, and scores vary between calls.
        "hit_rate_threshold": 1.0,
        "num_of_worker_buffer_in_pool": max(4, 2 * context.serving.instances),
        "num_of_refresher_buffer_in_pool": 1,
        "cache_refresh_percentage_per_iteration": 0.0,
        "maxnum_catfeature_query_per_table_per_sample": [
            sum(widths[slot] for slot in embedding.slots) for embedding in network.embeddings
        ],
        "embedding_vecsize_per_table": [embedding.width for embedding in network.embeddings],
        "maxnum_des_feature_per_sample": network.dense_width,
        "slot_num": network.slots,
        "label_dim": 1,
    } | server_settings
    parameters = {
        "config": entry["network_file"],
        "slots": network.slots,
        "des_feature_num": network.dense_width,
        "cat_feature_num": sum(widths),
        "label_dim": 1,
        "embeddingkey_long_type": True,
        "embedding_vector_size": max(embedding.width for embedding in network.embeddings),
        "max_nnz": max(widths),
        "mixed_precision": entry.get("use_mixed_precision", False),
        **{name: entry[name] for name in ("gpucache", "gpucacheper", "hit_rate_threshold")},
        **{name: entry.get(name, 0.0) for name in ("refresh_delay", "refresh_interval")},
    }
    return Step(
        name=context.name,
        backend="hugectr",
        inputs=(
            Tensor("DES", FLOAT32, (1, -1)),
            Tensor("CATCOLUMN", INT64, (1, -1)),
            Tensor("ROWINDEX", INT32, (1, -1)),
        ),
        outputs=(Tensor(OUTPUT, FLOAT32, (1, -1)),),
        files=files,
        max_batch_size=context.serving.max_rows,
        device="gpu",
        parameters={
            name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in parameters.items()
        },
        parameter_server=entry,
    )


def _checked(overrides: dict[str, Any], tables: int) -> dict[str, Any]:
    """Return the spec's settings, after checking their names, types and ranges."""
    problems = Problems()
    checked = {}
    for name, value in overrides.items():
        key = ("model", "parameter_server", name)
        kind = _SETTINGS.get(name)
        checked[name] = float(value) if kind is float and type(value) is int else value
        if kind is None:
            problems.add(SpecError("not a setting that can be chosen", suggest(name, _SETTINGS), key=key))
        elif type(checked[name]) is not kind:
            problems.add(SpecError(f"expected a value of type {kind.__name__}, found {value!r}", key=key))
        elif name in _FRACTIONS and not 0 <= value <= 1:
            problems.add(SpecError(f"{value} is not between 0 and 1", key=key))
        elif name == _DEFAULTS and not (len(value) == tables and all(map(_is_number, value))):
            problems.add(SpecError(f"expected one number for each of the {tables} tables, found {value!r}", key=key))
    problems.raise_any()
    return checked


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
