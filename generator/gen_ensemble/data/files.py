"""Finds the files that a path, folder, glob or URL stands for."""

from __future__ import annotations

import contextlib
import glob
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gen_ensemble.deploy import storage
from gen_ensemble.errors import Error


def _natural(name: object) -> list[str]:
    """part.2 comes before part.10, as Dask reads them."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name)), str(name)]


def find_files(location: str) -> dict[str, str]:
    """The files, in order, each with something that changes when it does."""
    local = storage.local_path(location)
    if local is None:
        source = storage.locate(location)
        store, protocol = source.store, location.partition("://")[0]
        if not glob.has_magic(source.path) or protocol.startswith("http"):
            return (
                {location: str(entry)}
                if (entry := source.entry())
                else {
                    f"{location.rstrip('/')}/{name}": str(entry)
                    for name, entry in sorted(source.files().items(), key=lambda pair: _natural(pair[0]))
                    if _is_data(name)
                }
            )
        return {
            f"{protocol}://{name}": str(store.size(name)) for name in _matches(source.path, store.glob(source.path))
        }
    if local.is_dir():
        paths = [
            path
            for path in sorted(local.rglob("*"), key=_natural)
            if path.is_file() and _is_data(path.relative_to(local).as_posix())
        ]
    elif local.is_file():
        paths = [local]
    elif local.exists():
        raise Error("a pipe cannot be read twice", "Save it to a file, or send JSON lines to INPUT -.", where=location)
    else:
        paths = list(map(Path, _matches(str(local), glob.glob(str(local), recursive=True))))
    return {str(path): f"{path.stat().st_size} {path.stat().st_mtime_ns}" for path in paths if not path.is_dir()}


def _matches(pattern: str, names: Iterable[str]) -> list[str]:
    """A glob that takes a whole folder takes only its data."""
    whole = not Path(pattern).name.strip("*")
    return sorted((name for name in names if not whole or _is_data(Path(name).name)), key=_natural)


def _is_data(name: str) -> bool:
    """Spark, Dask and NVTabular leave their bookkeeping beside the data."""
    return not any(part.startswith((".", "_")) for part in name.split("/")) and not name.endswith(
        (".crc", ".pbtxt", ".md")
    )


@contextlib.contextmanager
def fetched(name: str) -> Iterator[Path]:
    """The file itself, or a temporary copy of a remote one."""
    if path := storage.local_path(name):
        yield path
        return
    source = storage.locate(name)
    with storage.scratch(source.parent.url) as folder:
        storage.download(source, {"": entry} if (entry := source.entry()) else {}, folder / source.name)
        yield folder / source.name
