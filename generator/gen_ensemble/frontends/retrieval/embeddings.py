"""Reads the items' vectors from a table, a NumPy array or a Faiss index."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.indexes.index import Metric
from gen_ensemble.data.columns import Array
from gen_ensemble.data.files import fetched, find_files
from gen_ensemble.errors import Error
from gen_ensemble.frontends.retrieval.faiss_files import read_faiss
from gen_ensemble.frontends.retrieval.vector_tables import read_vector_table

_TABLE = "table"
_FAISS = "Faiss index"
_NUMPY = "NumPy array"


@dataclass(frozen=True)
class Embeddings:
    """The vectors that a file holds, with their ids."""

    # There is one id for each vector, as the file has them. They may repeat, or be null.
    ids: pa.Array
    # This is `[items, width]` float32, with NaN for null.
    values: Array
    # This is set if the file states a metric, as a Faiss index does.
    metric: Metric | None = None
    # Whether the file has no ids, so that these are positions.
    numbered: bool = False


def read_embeddings(location: str, item: str, needs_ids: bool = True) -> Embeddings:
    """Read the vectors at a path or URL.

    `item` names the column of ids. A table must have it if `needs_ids`, since a misnamed column looks like none.
    """
    names = list(find_files(location))
    if not names:
        raise Error("there is no such file, or it matches none", "Check the path.", where=location)
    with fetched(names[0]) as path:
        kind = _format(names[0], path)
        if kind == _TABLE:
            ids, values = read_vector_table(location, item, needs_ids)
            embeddings = _numbered(values) if ids is None else Embeddings(ids, values)
        elif len(names) > 1:
            raise Error(f"the {kind} {names[0]} is one of {len(names)} files", "Name one file.", where=location)
        elif kind == _FAISS:
            embeddings = Embeddings(*read_faiss(names[0], path))
        else:
            embeddings = _numbered(_read_array(names[0], path))
    if not embeddings.values.size:
        raise Error("it holds no vectors", "Export the items' vectors again.", where=location)
    return embeddings


def _numbered(values: Array) -> Embeddings:
    return Embeddings(pa.array(np.arange(len(values))), values, numbered=True)


def _read_array(name: str, path: Path) -> Array:
    remedy = "Save one array of numbers with numpy.save, with a row for each item."
    try:
        values = np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise Error(f"NumPy cannot read it: {error}", remedy, where=name) from error
    if values.ndim != 2 or values.dtype.kind not in "fiu":
        raise Error(f"it holds {values.dtype} in the shape {list(values.shape)}", remedy, where=name)
    with np.errstate(over="ignore"):  # the build names the items whose vectors are infinite
        return np.ascontiguousarray(values, np.float32)


def _format(name: str, path: Path) -> str:
    """Tell a file's format by its content, since Faiss files have no usual suffix."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise Error(f"cannot read it: {error.strerror}", "Check its permissions.", where=name) from error
    if start.startswith(b"\x93NUMPY"):
        return _NUMPY
    # A Faiss file starts with four letters for the kind of index, and then has its width as an int32.
    if start.startswith(b"I") and start.endswith(b"\0"):
        return _FAISS
    return _TABLE
