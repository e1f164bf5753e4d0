"""Finds the files of one snapshot in a HugeCTR dump, and checks their sizes."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Error, Problems, SpecError, listing
from gen_ensemble.models.hugectr.network import Embedding, Network, read_json, read_network

COPY_AGAIN = "Copy the dump again, and check that all its files come from one training run."
_DENSE = re.compile(r"(.*?)(_opt)?_dense_(\d+)\.model")


@dataclass(frozen=True)
class EmbeddingFolder:
    """The folder that holds one embedding layer's keys and vectors."""

    folder: Path
    embedding: Embedding

    @property
    def vectors(self) -> Path:
        return self.folder / "emb_vector"

    @property
    def keys(self) -> Array:
        return np.memmap(self.folder / "key", "<i8", "r")

    @property
    def slot_ids(self) -> Array | None:
        path = self.folder / "slot_id"
        return np.memmap(path, "<i8", "r") if path.exists() else None


@dataclass(frozen=True)
class Dump:
    """The files of one snapshot: the graph, the dense layers' weights and the embedding tables."""

    network: Network
    dense: Path
    tables: tuple[EmbeddingFolder, ...]
    notes: tuple[str, ...] = ()

    @property
    def statistics(self) -> Path:
        """Return the file that holds BatchNorm's trained means and variances."""
        return self.dense.with_name(self.dense.name + ".ntp.json")


def find_dump(path: Path, snapshot: int | None) -> Dump:
    """Return the snapshot that is asked for, or else the newest complete one.

    `path` is the dump's folder, or the graph file in it if there are several.
    """
    folder = path if path.is_dir() else path.parent
    matches = (_DENSE.fullmatch(file.name) for file in folder.iterdir())
    found = [(int(match[3]), match[1]) for match in matches if match and not match[2]]
    if not found:
        raise Error("there is no PREFIX_dense_ITERATION.model file here", COPY_AGAIN, where=folder)
    prefixes = sorted({prefix for _, prefix in found})
    prefix = path.stem if path.is_file() and path.stem in prefixes else prefixes[0]
    if len(prefixes) > 1 and path.name != f"{prefix}.json":
        raise SpecError(
            f"{folder} holds several models: {listing(prefixes)}",
            "Point to the PREFIX.json graph of one of them.",
            key=("model", "path"),
        )
    network = read_network(path if path.is_file() else _graph_file(folder, prefix))
    iterations = sorted((iteration for iteration, owner in found if owner == prefix), reverse=True)
    if snapshot is not None and snapshot not in iterations:
        raise SpecError(
            f"there is no snapshot {snapshot}",
            f"Choose from: {listing(iterations)}.",
            key=("model", "snapshot"),
        )
    return _newest_complete(network, folder, prefix, iterations if snapshot is None else [snapshot])


def _graph_file(folder: Path, prefix: str) -> Path:
    if (folder / f"{prefix}.json").is_file():
        return folder / f"{prefix}.json"
    graphs = []
    unreadable = Problems()
    for path in sorted(folder.glob("[!.]*.json")):
        with unreadable.gather():
            if not path.name.endswith(".ntp.json") and isinstance(data := read_json(path), dict) and "layers" in data:
                graphs.append(path)
    if not graphs:  # otherwise they are something else, such as a log with a record on each line
        unreadable.raise_any()
    if len(graphs) != 1:
        raise Error(
            f"expected one graph file here, found {listing(path.name for path in graphs) or 'none'}",
            f"Write it with `model.graph_to_json('{prefix}.json')`, or point `model.path` to the right one.",
            where=folder,
        )
    return graphs[0]


def _newest_complete(network: Network, folder: Path, prefix: str, iterations: list[int]) -> Dump:
    dumps = {iteration: _snapshot(network, folder, prefix, iteration) for iteration in iterations}
    missing = {iteration: path for iteration, dump in dumps.items() if (path := _first_missing(dump))}
    complete = [iteration for iteration in iterations if iteration not in missing]
    if not complete:
        raise Error("the model needs this file, but it is missing", COPY_AGAIN, where=missing[iterations[0]])
    chosen = complete[0]
    if chosen and 0 in complete:
        raise SpecError(
            f"snapshot 0 may be newer than snapshot {chosen}, since `save_params_to_files` writes 0 even after `fit`",
            f"Set this to 0 for what `save_params_to_files` wrote, or to {chosen} for the last that `fit` wrote.",
            key=("model", "snapshot"),
        )
    for table in dumps[chosen].tables:
        _check_sizes(table)
    notes = [
        f"Snapshot {iteration} lacks {path.relative_to(folder)}, so {chosen} is served."
        for iteration, path in missing.items()
        if iteration > chosen
    ]
    if len(complete) > 1:
        notes.append(f"Snapshot {chosen} is served, the newest of {len(complete)}. `model.snapshot` chooses another.")
    return replace(dumps[chosen], notes=tuple(notes))


def _snapshot(network: Network, folder: Path, prefix: str, iteration: int) -> Dump:
    tables = tuple(
        EmbeddingFolder(folder / f"{prefix}{number}_sparse_{iteration}.model", embedding)
        for number, embedding in enumerate(network.embeddings)
    )
    return Dump(network, folder / f"{prefix}_dense_{iteration}.model", tables)


def _first_missing(dump: Dump) -> Path | None:
    needed = [table.folder / name for table in dump.tables for name in ("key", "emb_vector")]
    if dump.network.has("BatchNorm"):
        needed.append(dump.statistics)
    return next((path for path in needed if not path.is_file()), None)


def _check_sizes(table: EmbeddingFolder) -> None:
    count, rest = divmod((table.folder / "key").stat().st_size, 8)
    if rest or not count:
        raise Error("this file is empty or truncated: each key takes 8 bytes", COPY_AGAIN, where=table.folder / "key")
    for path, row_bytes in ((table.vectors, 4 * table.embedding.width), (table.folder / "slot_id", 8)):
        if path.exists() and path.stat().st_size != count * row_bytes:
            raise Error(
                f"it has {path.stat().st_size:,} bytes, but the {count:,} keys in the file `key` need "
                f"{count * row_bytes:,}; one of the two is truncated",
                COPY_AGAIN,
                where=path,
            )
