"""Reads the vectors out of a Faiss index. Only the flat and IVF-flat kinds keep them without loss."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble import extras
from gen_ensemble.codegen.indexes.index import Metric
from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Error

_MAPS = ("IndexIDMap", "IndexIDMap2")
_FLAT = ("IndexFlat", "IndexFlatIP", "IndexFlatL2")
_REMEDY = "Give a flat or IVF-flat index, with inner product or L2, or the ids and vectors as Parquet."


def read_faiss(name: str, path: Path) -> tuple[pa.Array, Array, Metric, bool]:
    """Return the ids, the vectors, their metric, and whether the ids are only the vectors' positions."""
    faiss = extras.require("faiss", "faiss")
    with path.open("rb") as file:
        if file.read(2) == b"IB":
            raise Error("this is a binary Faiss index (IndexBinary), which holds no floats", _REMEDY, where=name)
    try:
        # The file is memory-mapped where this release of Faiss can do that, so that ours is the only copy.
        outer = faiss.read_index(str(path), getattr(faiss, "IO_FLAG_MMAP_IFC", 0))
    except (RuntimeError, MemoryError) as error:
        cause = str(error).rpartition("failed: ")[2].strip()
        raise Error(f"Faiss cannot read it: {cause}", "Check that the file is whole.", where=name) from error
    index, id_map, normalized = _unwrapped(faiss, outer)
    kind = type(index).__name__
    if kind not in (*_FLAT, "IndexIVFFlat"):
        raise Error(f"a Faiss {kind} is not supported", _REMEDY, where=name)
    metrics: dict[int, Metric] = {faiss.METRIC_INNER_PRODUCT: "dot", faiss.METRIC_L2: "l2"}
    if index.metric_type not in metrics:
        label = next(
            constant
            for constant in dir(faiss)
            if constant.startswith("METRIC_") and getattr(faiss, constant) == index.metric_type
        )
        raise Error(f"the Faiss metric {label} is not supported", _REMEDY, where=name)
    positions = np.arange(index.ntotal)
    ids, values = (
        (positions, index.reconstruct_n(0, index.ntotal)) if kind in _FLAT else _read_inverted_lists(faiss, index)
    )
    numbered = id_map is None and np.array_equal(ids, positions)
    if id_map is not None:
        if not np.array_equal(ids, positions) or len(id_map) != len(ids):
            raise Error("its id map does not match its vectors", "Build the index again.", where=name)
        ids = id_map
    # Between vectors of length 1, both of Faiss's metrics give the order of the cosine.
    return pa.array(ids), values, "cosine" if normalized else metrics[index.metric_type], numbered


def _unwrapped(faiss: Any, index: Any) -> tuple[Any, Array | None, bool]:
    """Return the index inside any id map and `L2norm`, the map's ids, and whether there was an `L2norm`."""
    id_map = None
    normalized = False
    while True:
        if type(index).__name__ in _MAPS and id_map is None:
            id_map = faiss.vector_to_array(index.id_map)
        elif _only_normalizes(faiss, index):
            normalized = True
        else:
            return index, id_map, normalized
        index = faiss.downcast_index(index.index)


def _only_normalizes(faiss: Any, index: Any) -> bool:
    if type(index).__name__ != "IndexPreTransform" or not index.chain.size():
        return False
    transforms = [faiss.downcast_VectorTransform(index.chain.at(position)) for position in range(index.chain.size())]
    return all(type(transform).__name__ == "NormalizationTransform" and transform.norm == 2 for transform in transforms)


def _read_inverted_lists(faiss: Any, index: Any) -> tuple[Array, Array]:
    """Return an IVF index's ids and vectors, sorted by id, so that how its lists were trained makes no difference."""
    lists = index.invlists
    sizes = {number: size for number in range(index.nlist) if (size := lists.list_size(number))}
    parts = (faiss.rev_swig_ptr(lists.get_ids(number), size) for number, size in sizes.items())
    ids = np.concatenate([np.zeros(0, np.int64), *parts])
    order = np.argsort(ids, kind="stable")
    destinations = np.argsort(order)
    values = np.empty((len(ids), index.d), np.float32)
    start = 0
    for number, size in sizes.items():
        codes = faiss.rev_swig_ptr(lists.get_codes(number), size * lists.code_size)
        values[destinations[start : start + size]] = codes.view(np.float32).reshape(size, -1)
        start += size
    return ids[order], values
