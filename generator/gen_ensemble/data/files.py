"""Finds the files that a path, folder, glob or URL stands for."""

from __future__ import annotations

import contextlib
import glob
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path

from gen_ensemble.data import storage
from gen_ensemble.errors import Error


def _natural(name: object) -> list[str]:
    """part.2 comes before part.10, as Dask reads them."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name)), str(name)]


def find_files(location: str) -> dict[str, str]:
    """Returns the files, in order, each with something that changes when it does."""
    local = storage.local_path(location)
    if local is None:
        source = storage.locate(location)
        store = source.store
        protocol = location.partition("://")[0]
        if not is_glob(location):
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
        paths = sorted(_walk(local), key=_natural)
    elif local.is_file():
        paths = [local]
    elif local.exists():
        raise Error("a pipe cannot be read twice", "Save it to a file, or send JSON lines to INPUT -.", where=location)
    else:
        matches = map(Path, _matches(str(local), glob.glob(str(local), recursive=True)))
        # A glob may match the folders of a partitioned table, and `**` matches their files as well.
        found = {path for match in matches for path in (_walk(match) if match.is_dir() else [match])}
        paths = sorted(found, key=_natural)
    return {str(path): _stamp(path) for path in paths}


def is_glob(location: str) -> bool:
    return glob.has_magic(location) and not location.startswith(("http://", "https://"))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, except one that leads back up."""
    if folder.resolve() in above:
        return
    try:
        entries = [path for path in folder.iterdir() if _is_data(path.name)]
    except OSError as error:
        raise Error(f"cannot list it: {error.strerror}", "Check its permissions.", where=folder) from error
    for path in entries:
        if path.is_dir():
            yield from _walk(path, (*above, folder.resolve()))
        elif path.is_file() or not path.exists():
            yield path


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError as error:
        raise Error(f"cannot read it: {error.strerror}", "If it is a link, mend or remove it.", where=path) from error
    return f"{status.st_size} {status.st_mtime_ns}"


def partitions(location: str, file: str) -> dict[str, str | None]:
    """Returns the columns that folders such as `day=1` give to a file. Only the folders below `location` count."""
    if (local := storage.local_path(location)) is not None:
        location = str(local)
    given = location.rstrip("/").split("/")
    fixed = next((index for index, part in enumerate(given) if is_glob(location) and glob.has_magic(part)), len(given))
    found: dict[str, str | None] = {}
    for folder in file.split("/")[fixed:-1]:
        name, equals, cell = map(urllib.parse.unquote, folder.partition("="))
        if name and equals:
            found[name] = None if cell == "__HIVE_DEFAULT_PARTITION__" else cell
    return found


def _matches(pattern: str, names: Iterable[str]) -> list[str]:
    """A glob that takes a whole folder takes only its data."""
    whole = not Path(pattern).name.strip("*")
    return sorted((name for name in names if not whole or _is_data(Path(name).name)), key=_natural)


def _is_data(name: str) -> bool:
    """Spark, Dask and NVTabular leave their bookkeeping beside the data."""
    hidden = any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in name.split("/"))
    return not hidden and not name.endswith((".crc", ".pbtxt", ".md"))


@contextlib.contextmanager
def fetched(name: str) -> Iterator[Path]:
    """Yields the file itself, or a temporary copy of a remote one."""
    if path := storage.local_path(name):
        yield path
        return
    source = storage.locate(name)
    with storage.scratch(source.parent.url) as folder:
        storage.download(source, {"": entry} if (entry := source.entry()) else {}, folder / source.name)
        yield folder / source.name
