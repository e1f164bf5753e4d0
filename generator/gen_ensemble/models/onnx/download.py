"""Fetches an ONNX file with the data files that it names."""

from __future__ import annotations

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from gen_ensemble.data import storage
from gen_ensemble.models.framework import Download
from gen_ensemble.repository.check.backends import external_files


def download_with_weights(download: Download) -> None:
    source = download.source
    path = download.path
    storage.download(source, download.files, path)
    if download.is_file and (weights := _external_data(path, source.parent)):
        storage.download(source.parent, weights, path.parent)


def _external_data(path: Path, folder: storage.Location) -> dict[str, storage.Entry]:
    """Return the data files that a model names. A damaged model or a missing file is left for its reader to explain."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return {}
    names = {Path(name).as_posix() for name in external_files(model) if ".." not in name.split("/")}
    return {name: entry for name in sorted(names) if (entry := (folder / name).entry())}
