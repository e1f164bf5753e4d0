"""Reads the items' vectors from the file that a team has."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from gen_ensemble.columns import Array
from gen_ensemble.data.files import fetched, find_files
from gen_ensemble.errors import Error
from gen_ensemble.retrieval.faiss_files import read_faiss
from gen_ensemble.retrieval.index import Metric
from gen_ensemble.retrieval.parquet_files import read_parts


@dataclass(frozen=True)
class Embeddings:
    # One for each vector, as the file has them. They may repeat, or be null.
    ids: pa.Array
    # `[items, width]` float32, with NaN for null.
    values: Array
    # Where the file states one.
    metric: Metric | None = None
    # Whether the file has no ids, so that these are positions.
    numbered: bool = False


def read_embeddings(location: str, item: str) -> Embeddings:
    """`item` names the column of ids."""
    with ExitStack() as stack:
        paths = {name: stack.enter_context(fetched(name)) for name in find_files(location)}
        if not paths:
            raise Error("there is no such file, or it matches none", "Check the path.", where=location)
        indexes = [name for name, path in paths.items() if _is_faiss(name, path)]
        if not indexes:
            found = Embeddings(*read_parts(paths, item))
        elif len(paths) == 1:
            found = Embeddings(*read_faiss(indexes[0], paths[indexes[0]]))
        else:
            raise Error(f"the Faiss index {indexes[0]} is one of {len(paths)} files", "Name one file.", where=location)
    if not found.values.size:
        raise Error("it holds no vectors", "Export the items' vectors again.", where=location)
    return found


def _is_faiss(name: str, path: Path) -> bool:
    """By content, since Faiss files have no usual suffix. The only other kind is Parquet."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise Error(f"cannot read it: {error.strerror}", "Check its permissions.", where=name) from error
    if start.startswith(b"PAR1"):
        return False
    # Four letters for the kind of index, then its width as int32.
    if start.startswith(b"I") and start.endswith(b"\0"):
        return True
    raise Error(
        "this is neither Parquet nor a Faiss index" if start else "the file is empty",
        "Save the ids and vectors as Parquet, or with faiss.write_index.",
        where=name,
    )
