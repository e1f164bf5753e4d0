"""The vectors in a Faiss index that keeps them whole."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble import extras
from gen_ensemble.columns import Array
from gen_ensemble.errors import Error
from gen_ensemble.retrieval.index import Metric

_MAPS = ("IndexIDMap", "IndexIDMap2")
_FLAT = ("IndexFlat", "IndexFlatIP", "IndexFlatL2")
_REMEDY = "Give a flat or IVF-flat index, with inner product or L2, or the ids and vectors as Parquet."


def read_faiss(name: str, path: Path) -> tuple[pa.Array, Array, Metric, bool]:
    """Ids, vectors, their metric, and whether the ids are only positions."""
    faiss = extras.require("faiss", "faiss")
    with path.open("rb") as file:
        if file.read(2) == b"IB":
            raise Error("this is a binary Faiss index (IndexBinary), which holds no floats", _REMEDY, where=name)
    try:
        # Mapped where this release can, so that ours is the only copy.
        outer = faiss.read_index(str(path), getattr(faiss, "IO_FLAG_MMAP_IFC", 0))
    except (RuntimeError, MemoryError) as error:
        cause = str(error).rpartition("failed: ")[2].strip()
        raise Error(f"Faiss cannot read it: {cause}", "Check that the file is whole.", where=name) from error
    mapped = type(outer).__name__ in _MAPS
    index = faiss.downcast_index(outer.index) if mapped else outer
    kind = type(index).__name__
    if kind not in (*_FLAT, "IndexIVFFlat"):
        raise Error(f"a Faiss {kind} is not supported", _REMEDY, where=name)
    metrics: dict[int, Metric] = {faiss.METRIC_INNER_PRODUCT: "dot", faiss.METRIC_L2: "l2"}
    if index.metric_type not in metrics:
        label = next(
            one for one in dir(faiss) if one.startswith("METRIC_") and getattr(faiss, one) == index.metric_type
        )
        raise Error(f"the Faiss metric {label} is not supported", _REMEDY, where=name)
    positions = np.arange(index.ntotal)
    ids, values = (positions, index.reconstruct_n(0, index.ntotal)) if kind in _FLAT else _listed(faiss, index)
    numbered = not mapped and np.array_equal(ids, positions)
    if mapped:
        if not np.array_equal(ids, positions) or outer.id_map.size() != len(ids):
            raise Error("its id map does not match its vectors", "Build the index again.", where=name)
        ids = faiss.vector_to_array(outer.id_map)
    return pa.array(ids), values, metrics[index.metric_type], numbered


def _listed(faiss: Any, index: Any) -> tuple[Array, Array]:
    """In the order of their ids, so that how the lists were trained makes no difference."""
    lists = index.invlists
    sizes = {number: size for number in range(index.nlist) if (size := lists.list_size(number))}
    parts = (faiss.rev_swig_ptr(lists.get_ids(number), size) for number, size in sizes.items())
    ids = np.concatenate([np.zeros(0, np.int64), *parts])
    order = np.argsort(ids, kind="stable")
    places, values, start = np.argsort(order), np.empty((len(ids), index.d), np.float32), 0
    for number, size in sizes.items():
        codes = faiss.rev_swig_ptr(lists.get_codes(number), size * lists.code_size)
        values[places[start : start + size]] = codes.view(np.float32).reshape(size, -1)
        start += size
    return ids[order], values
