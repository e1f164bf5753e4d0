"""Fetches the part of a dump that serving needs."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gen_ensemble.data import storage
from gen_ensemble.models.framework import Download

_SNAPSHOT = re.compile(r".*?(_opt)?_(?:dense|sparse)_(\d+)\.model(?:\.ntp\.json)?")


def download_dump(download: Download, snapshot: int | None) -> None:
    source = download.source
    path = download.path
    if download.is_file:
        siblings = _dump_files(source.parent.files(), snapshot)
        storage.download(source.parent, {**siblings, source.name: download.files[""]}, path.parent)
    else:
        path.mkdir()
        storage.download(source, _dump_files(download.files, snapshot), path)


def _dump_files(files: Mapping[str, storage.Entry], snapshot: int | None) -> dict[str, storage.Entry]:
    """Return the files to download: the graphs and the weights, of only one snapshot if one is asked for.

    The optimizer's state is left out, since it can be twice the size of the tables.
    """
    graphs = [name for name in files if "/" not in name and name.endswith(".json") and not _SNAPSHOT.fullmatch(name)]
    parts = {name: _SNAPSHOT.fullmatch(name.partition("/")[0]) for name in files}
    iterations = {name: int(match[2]) for name, match in parts.items() if match and not match[1]}
    chosen = [name for name, iteration in iterations.items() if iteration == snapshot]
    return {name: files[name] for name in (*graphs, *(chosen or iterations))}
