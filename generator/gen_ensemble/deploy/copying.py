"""Copies a build out of a store, and checks each file against the manifest's hash.

A build is stored either as a folder or as one tar file whose first member is its manifest.
This module also runs in the serving image, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Iterable, Iterator

from gen_ensemble.deploy.stores import Missing, ReadableStore, read, retried
from gen_ensemble.errors import Error
from gen_ensemble.repository.relocation import digest

MANIFEST = "manifest.json"
ARCHIVE_SUFFIX = ".tar"
_BLOCK_BYTES = 1 << 20
_REMEDY = "Upload or publish that build again."


class DamagedBuild(Error):
    """A stored build lacks a file, or holds one that its build did not write."""


def write_archive(repository: Path, names: Iterable[str], target: Path) -> None:
    """Packs the manifest and the named files. The same build always gives the same bytes."""
    with tarfile.open(target, "w", format=tarfile.PAX_FORMAT) as archive:
        for name in (MANIFEST, *sorted(names)):
            member = tarfile.TarInfo(name)
            member.size = (repository / name).stat().st_size
            with (repository / name).open("rb") as file:
                archive.addfile(member, file)


def stored_manifest(store: ReadableStore, path: str) -> bytes:
    """Reads only the manifest of the build at `path`, which is an archive, or a folder with its final slash."""

    def first_member() -> bytes:
        with _members(store, path) as members:
            return _manifest_member(members)

    manifest = retried(first_member) if path.endswith(ARCHIVE_SUFFIX) else read(store, path + MANIFEST)
    where = f"{store.location}/{path}".rstrip("/")
    if not manifest:
        raise DamagedBuild(f"it has no {MANIFEST}, so it is not a complete repository", _REMEDY, where=where)
    try:
        values = json.loads(manifest)
        is_intact = values["digest"] == digest(values) and not any(map(_leads_out, values["files"]))
    except (ValueError, LookupError, TypeError):
        is_intact = False
    if not is_intact:
        raise DamagedBuild(f"its {MANIFEST} is damaged", _REMEDY, where=where)
    return manifest


def build_id(manifest: dict[str, Any]) -> str:
    """The first format records no name for a build, so its files stand in."""
    return manifest.get("build") or digest(manifest["files"])


def copy_build(store: ReadableStore, path: str, target: Path) -> dict[str, Any]:
    """Copies the build at `path` into a new folder, and returns its manifest's values."""
    manifest = stored_manifest(store, path)
    values = json.loads(manifest)
    hashes = values["files"]
    where = f"{store.location}/{path}".rstrip("/")

    def unpack() -> None:
        wanted = dict(hashes)
        with _members(store, path) as members:
            for name, file in members:
                if name in wanted and _copy_file(file, target / name) != wanted.pop(name):
                    raise _differs(name, where)
        if wanted:
            raise _lacks(min(wanted), where)

    def download(name: str) -> None:
        try:
            with store.open(path + name) as file:
                copied = _copy_file(file, target / name)
        except Missing as error:
            raise _lacks(name, where) from error
        if copied != hashes[name]:
            raise _differs(name, where)

    if path.endswith(ARCHIVE_SUFFIX):
        retried(unpack)
    else:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: retried(lambda: download(name)), hashes))
    (target / MANIFEST).write_bytes(manifest)
    return values


@contextlib.contextmanager
def _members(store: ReadableStore, path: str) -> Iterator[Iterator[tuple[str, IO[bytes]]]]:
    """Streams an archive's files. No name in it is trusted: only those that the manifest lists are written."""
    with store.open(path) as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r|", bufsize=_BLOCK_BYTES) as archive:
                files = ((member.name, archive.extractfile(member)) for member in archive if member.isfile())
                yield ((name, file) for name, file in files if file)
        except tarfile.TarError as error:
            raise DamagedBuild(
                f"this archive is damaged: {error}", _REMEDY, where=f"{store.location}/{path}"
            ) from error


def _manifest_member(members: Iterator[tuple[str, IO[bytes]]]) -> bytes:
    name, file = next(members, ("", None))
    return file.read() if file and name == MANIFEST else b""


def _copy_file(source: IO[bytes], target: Path) -> str:
    """Returns the SHA-256 of what was copied."""
    target.parent.mkdir(parents=True, exist_ok=True)
    hashed = hashlib.sha256()
    with target.open("wb") as file:
        for block in iter(lambda: source.read(_BLOCK_BYTES), b""):
            hashed.update(block)
            file.write(block)
    return hashed.hexdigest()


def _leads_out(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/")


def _lacks(name: str, where: str) -> DamagedBuild:
    return DamagedBuild(f"it lacks {name}, which its manifest lists", _REMEDY, where=where)


def _differs(name: str, where: str) -> DamagedBuild:
    return DamagedBuild(f"{name} is damaged: its hash differs from the manifest's", _REMEDY, where=where)
