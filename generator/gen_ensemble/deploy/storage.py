"""Moves files between local folders and fsspec URLs. Progress goes to the `gen_ensemble` logger.

An object store cannot swap a folder in. So the manifest marks a repository as complete: it is removed before anything
else changes, and written last.
"""

from __future__ import annotations

import base64
import hashlib
import json
import logging
import os
import re
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import fsspec

from gen_ensemble.errors import Error, SpecError, listing, suggest
from gen_ensemble.extras import require
from gen_ensemble.repository.manifest import MANIFEST, REPOSITORY, digest, file_hash, files_in, read_manifest
from gen_ensemble.repository.output import written

log = logging.getLogger(__name__)

# Stands in for the manifest during an upload, so that the next build still knows which files are its own.
JOURNAL = ".gen-ensemble-upload.json"
_ANY_CONTENT = "*"
# These have no folders, and a file appears whole or not at all.
_OBJECT_STORES = {"gs", "gcs", "s3", "s3a"}
_PACKAGES = {"http": "fsspec[http]", "https": "fsspec[http]", "smb": "smbprotocol"}
_SECONDS_BETWEEN_REPORTS = 5


@dataclass(frozen=True)
class Entry:
    size: int | None
    md5: str | None
    # Whatever the store lists that changes when the file is replaced.
    version: str = ""

    def matches(self, path: Path) -> bool:
        """As far as the store's listing can tell."""
        return self.size in (None, path.stat().st_size) and (self.md5 is None or self.md5 == _md5(path))


@dataclass(frozen=True)
class Location:
    """A file or folder in a store. `url` is for messages, and holds no password or signature."""

    url: str
    store: Any
    path: str

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.url}/{name}", self.store, f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return Location(self.url.rpartition("/")[0], self.store, self.path.rpartition("/")[0])

    def entry(self) -> Entry | None:
        """None unless this is a file."""
        with _reaching(self.url):
            try:
                info = self.store.info(self.path)
            except FileNotFoundError:
                return None
        return _entry(info) if info["type"] == "file" else None

    def files(self) -> dict[str, Entry]:
        """Everything below this folder, by relative path."""
        with _reaching(self.url):
            found = self.store.find(self.path, detail=True)
        prefix = self.path.strip("/") + "/" if self.path.strip("/") else ""
        return {
            path.lstrip("/").removeprefix(prefix): _entry(info)
            for path, info in sorted(found.items())
            # Consoles make folders out of empty objects whose names end in a slash.
            if path.lstrip("/").startswith(prefix) and not path.endswith("/") and info["type"] != "directory"
        }

    def read(self) -> bytes:
        with _reaching(self.url):
            return bytes(self.store.cat_file(self.path))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with _reaching(self.url), self.store.open(self.path, "rb") as file:
            yield file

    def sha256(self) -> str:
        hashed = hashlib.sha256()
        with self.open() as file:
            while block := file.read(1 << 23):
                hashed.update(block)
        return hashed.hexdigest()

    def write(self, content: bytes | Path) -> None:
        with _reaching(self.url):
            _make_parent(self)
            if isinstance(content, bytes):
                self.store.pipe_file(self.path, content)
                return
            self.store.put_file(str(content), self.path)
        if not ((entry := self.entry()) and entry.matches(content)):
            raise Error("it was damaged on the way", "Run this again.", where=self.url)

    def create(self, content: bytes) -> bool:
        """Unless it exists, which the store decides in one step."""
        with _reaching(self.url):
            try:
                _make_parent(self)
                self.store.pipe_file(self.path, content, mode="create")
            except FileExistsError:
                return False
        return self.read() == content

    def remove(self) -> None:
        with _reaching(self.url):
            try:
                self.store.rm_file(self.path)
            except FileNotFoundError:
                return  # a retry of a delete that had worked


def is_url(text: str) -> bool:
    return "://" in text


def local_path(location: str) -> Path | None:
    """The path that a plain path or a file:// URL stands for."""
    if location.startswith(("file://", "local://")):
        return Path(fsspec.core.url_to_fs(location)[1])
    return None if is_url(location) else Path(location)


def locate(url: str) -> Location:
    protocol, _, rest = url.partition("://")
    shown = re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url).rstrip("/")
    if protocol in ("http", "https"):
        shown = shown.partition("?")[0]
    if not rest.strip("/"):
        raise SpecError("this URL names no folder", f"Write it as {protocol}://BUCKET/FOLDER.", where=url)
    if protocol in ("gs", "gcs"):
        with _reaching(shown):
            return Location(shown, _cloud_storage(), rest.strip("/"))
    for part in protocol.split("::"):
        _require_protocol(part, shown)
    with _reaching(shown):
        store, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    return Location(shown, store, path.rstrip("/"))


def _cloud_storage() -> Any:
    # An emulator needs no credentials, and should not be sent any.
    emulated = os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default")
    # The class that gcsfs registers also asks a gRPC service about each bucket, which needs a further permission.
    plain = require("gcsfs", "gcp").core.GCSFileSystem
    return plain(use_listings_cache=False, **({"token": "anon"} if emulated else {}))


def _require_protocol(protocol: str, url: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError as error:
        known = fsspec.available_protocols()
        raise SpecError(f"there is no protocol {protocol!r}", suggest(protocol, known), where=url) from error
    except ImportError as error:
        module = getattr(error.__cause__, "name", None) or f"fsspec[{protocol}]"
        package = _PACKAGES.get(protocol, module.partition(".")[0])
        raise Error(f"{protocol}:// needs a package that is not installed. Run: pip install '{package}'") from error


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except FileNotFoundError as error:
        raise Error("this file or its bucket does not exist", "Check the URL.", where=url) from error
    # Each protocol's package has exceptions of its own.
    except Exception as error:
        remedy = "Check the URL, the network, your credentials and free disk space, then run this again."
        raise Error(" ".join(str(error).split()) or type(error).__name__, remedy, where=url) from error


def _entry(info: Mapping[str, Any]) -> Entry:
    # A compressed object is listed as stored, but arrives unpacked.
    if info.get("contentEncoding"):
        return Entry(None, None)
    version = " ".join(str(info.get(key)) for key in ("generation", "md5Hash", "ETag", "mtime", "size"))
    return Entry(info.get("size"), info.get("md5Hash"), version)


def _md5(path: Path) -> str:
    hashed = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return base64.b64encode(hashed.digest()).decode()


class _Progress:
    """Whole lines, which read as well in a build log as on a terminal."""

    def __init__(self, verb: str, url: str, sizes: Collection[int]) -> None:
        self._total, self._done, self._reported = sum(sizes), 0, time.monotonic()
        log.info("%s %s: %d file%s, %.1f MB", verb, url, len(sizes), "" if len(sizes) == 1 else "s", self._total / 1e6)

    @contextmanager
    def file(self, size: int) -> Iterator[Any]:
        yield fsspec.callbacks.Callback(hooks={"report": lambda _, value, **__: self._report(value)})
        self._done += size
        self._report(0)

    def _report(self, current: int) -> None:
        if time.monotonic() - self._reported >= _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            log.info("  %.1f of %.1f MB", (self._done + current) / 1e6, self._total / 1e6)


def download(source: Location, files: Mapping[str, Entry], folder: Path) -> None:
    """`files` are below `source`. The empty name stands for `source` itself, and `folder` is then a file's path."""
    progress = _Progress("Downloading", source.url, [entry.size or 0 for entry in files.values()])
    for name, entry in files.items():
        remote, path = source / name if name else source, folder / name
        if name.startswith("/") or ".." in name.split("/"):
            raise Error("this name leads out of its folder", "Rename or remove the object.", where=remote.url)
        with _reaching(remote.url), progress.file(entry.size or 0) as callback:
            path.parent.mkdir(parents=True, exist_ok=True)
            remote.store.get_file(remote.path, str(path), callback=callback)
        if not entry.matches(path):
            raise Error("it was damaged on the way, or changed meanwhile", "Run this again.", where=remote.url)


@contextmanager
def scratch(url: str) -> Iterator[Path]:
    """A temporary folder that stands in for `url`. Errors that leave the block name the URL in its place."""
    with tempfile.TemporaryDirectory(prefix="gen-ensemble-") as made:
        folder = os.path.realpath(made)
        try:
            yield Path(folder)
        except Error as error:
            error.problems = [
                replace(one, **{part: getattr(one, part).replace(folder, url) for part in ("cause", "remedy", "where")})
                for one in error.problems
            ]
            raise
        except OSError as error:
            if not str(error.filename).startswith(folder):
                raise
            raise Error(error.strerror or str(error), where=str(error.filename).replace(folder, url)) from error


@contextmanager
def local_copy(location: str, *, need_manifest: bool = True) -> Iterator[Path]:
    """A local path as it is, or else a verified download of the repository at a URL, or in a build's output there."""
    if (path := local_path(location)) is not None:
        yield path
        return
    source = locate(location)
    if files := (source / REPOSITORY).files():
        source /= REPOSITORY
    elif not (files := source.files()):
        raise Error("there is no such folder", f"Give a built {REPOSITORY} folder.", where=source.url)
    if need_manifest and MANIFEST not in files:
        raise Error(
            f"there is no {MANIFEST}, so this is not a complete repository from gen-ensemble",
            "If its upload was interrupted, build again.",
            where=source.url,
        )
    with scratch(source.url) as folder:
        download(source, files, folder)
        if need_manifest:
            verify(folder)
        yield folder


def verify(repository: Path) -> str:
    """Check the manifest and each file that it lists. Returns the build's digest."""
    files = read_manifest(repository).files
    values = json.loads((repository / MANIFEST).read_bytes())
    present = set(files_in(repository))
    wrong = [name for name in files if name not in present or file_hash(repository / name) != files[name]]
    if values.get("digest") != digest(values):
        wrong.insert(0, MANIFEST)
    if wrong:
        raise Error(
            f"these files are missing, or differ from what the build wrote: {listing(wrong, 6)}",
            "Make any change in the spec, and build again with --force.",
            where=repository,
        )
    return str(values["digest"])


def upload_repository(repository: Path, target: Location) -> None:
    """Make `target`, a folder that holds nothing else, a copy of a repository."""
    files = {name: repository / name for name in files_in(repository)}
    present = target.files()
    same = {name for name in files if name in present and present[name].md5 and present[name].matches(files[name])}
    _replace(target, files, present, same, MANIFEST)


def upload_output(out: Path, target: Location, force: bool) -> None:
    """Replace a build's output, and only where it is still what a build wrote."""
    manifest = f"{REPOSITORY}/{MANIFEST}"
    files = {name: out / name for name in files_in(out)}
    hashes = {name: file_hash(path) for name, path in files.items()}
    present = {f"{REPOSITORY}/{name}": entry for name, entry in (target / REPOSITORY).files().items()}
    for name in files:
        if not name.startswith(f"{REPOSITORY}/") and (entry := (target / name).entry()):
            present[name] = entry

    found = {}
    for name, entry in present.items():
        if name in files and entry.md5 and entry.matches(files[name]):
            found[name] = hashes[name]  # which saves reading it back
    ours = _written(target)
    if not force:
        unread = [name for name in present if name in ours and name not in found]
        if unread:
            log.info("Checking the previous build at %s for edits", target.url)
        found |= {name: (target / name).sha256() for name in unread}
        if foreign := [name for name in present if not {found.get(name), _ANY_CONTENT} & set(ours.get(name, ()))]:
            raise Error(
                "the build would replace files that it did not write, or that were edited since: "
                + listing(foreign, 6),
                "Move them away, choose another folder with --out, or pass --force to lose them.",
                where=target.url,
            )

    whole = target.url.partition("://")[0] in _OBJECT_STORES
    journal = {name: [found.get(name, _ANY_CONTENT)] for name in present}
    for name, hashed in hashes.items():
        journal.setdefault(name, []).append(hashed if whole else _ANY_CONTENT)
    with _reaching(target.url):
        _make_parent(target / JOURNAL)
        target.store.pipe_file((target / JOURNAL).path, json.dumps(journal).encode())
    _replace(target, files, present, {name for name in files if found.get(name) == hashes[name]}, manifest)
    (target / JOURNAL).remove()


def _written(target: Location) -> dict[str, list[str]]:
    """The hashes that earlier builds may have left, by path in the output folder."""
    recorded = written(lambda name: (target / name).read() if (target / name).entry() else b"")
    ours, journal = {name: [hashed] for name, hashed in recorded.items()}, target / JOURNAL
    with suppress(ValueError, TypeError, AttributeError):
        if journal.entry():
            for name, hashes in json.loads(journal.read()).items():
                ours.setdefault(name, []).extend(map(str, hashes))
    return ours


def _make_parent(file: Location) -> None:
    # An object store may take this call as a request for a new bucket.
    if file.url.partition("://")[0] not in _OBJECT_STORES:
        file.store.makedirs(file.parent.path, exist_ok=True)


def _replace(
    target: Location, files: Mapping[str, Path], present: Collection[str], same: Collection[str], manifest: str
) -> None:
    stale = [name for name in present if name not in files and name != manifest]
    if not stale and len(same) == len(files):
        log.info("%s is up to date", target.url)
        return
    changed = [name for name in files if name not in same and name != manifest]
    sizes = {name: files[name].stat().st_size for name in (*changed, manifest)}
    progress = _Progress("Uploading to", target.url, sizes.values())
    try:
        if manifest in present:
            (target / manifest).remove()
        for name in stale:
            (target / name).remove()
        _remove_empty_folders(target, stale, files)
        for name, size in sizes.items():
            remote = target / name
            with _reaching(remote.url), progress.file(size) as callback:
                _make_parent(remote)
                remote.store.put_file(str(files[name]), remote.path, callback=callback)
            if not ((entry := remote.entry()) and entry.matches(files[name])):
                remote.remove()
                raise Error("it was damaged on the way", where=remote.url)
    except Error as error:
        raise error.with_remedy("The upload is unfinished. Run the same command again to finish it.") from error


def _remove_empty_folders(target: Location, stale: Collection[str], kept: Collection[str]) -> None:
    """Where folders are real, Triton would take one that a dropped step left behind for a broken model."""
    if target.url.partition("://")[0] in _OBJECT_STORES:
        return
    before, after = ({folder.as_posix() for name in names for folder in Path(name).parents} for names in (stale, kept))
    for name in sorted(before - after, reverse=True):
        with _reaching(target.url), suppress(OSError):
            target.store.rmdir((target / name).path)
