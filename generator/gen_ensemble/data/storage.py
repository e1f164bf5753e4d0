"""Reads and writes files at fsspec URLs. Progress goes to the `gen_ensemble` logger."""

from __future__ import annotations

import base64
import hashlib
import logging
import os
import re
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import fsspec

from gen_ensemble.errors import Error, SpecError, suggest
from gen_ensemble.extras import require

log = logging.getLogger(__name__)

# These have no folders, and a file appears whole or not at all.
OBJECT_STORES = {"gs", "gcs", "s3", "s3a"}
_PACKAGES = {"http": "fsspec[http]", "https": "fsspec[http]", "smb": "smbprotocol"}
_SECONDS_BETWEEN_REPORTS = 5


@dataclass(frozen=True)
class Entry:
    size: int | None
    md5: str | None
    # Whatever the store lists that changes when the file is replaced.
    version: str = ""

    def matches(self, path: Path) -> bool:
        """Tells whether the contents match, as far as the store's listing shows."""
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
        """Returns None unless this is a file."""
        with reaching(self.url):
            try:
                info = self.store.info(self.path)
            except FileNotFoundError:
                return None
        return _entry(info) if info["type"] == "file" else None

    def files(self) -> dict[str, Entry]:
        """Returns everything below this folder, by relative path."""
        with reaching(self.url):
            found = self.store.find(self.path, detail=True)
        prefix = self.path.strip("/") + "/" if self.path.strip("/") else ""
        return {
            path.lstrip("/").removeprefix(prefix): _entry(info)
            for path, info in sorted(found.items())
            # Consoles make folders out of empty objects whose names end in a slash.
            if path.lstrip("/").startswith(prefix) and not path.endswith("/") and info["type"] != "directory"
        }

    def read(self) -> bytes:
        with reaching(self.url):
            return bytes(self.store.cat_file(self.path))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with reaching(self.url), self.store.open(self.path, "rb") as file:
            yield file

    def sha256(self) -> str:
        hashed = hashlib.sha256()
        with self.open() as file:
            while block := file.read(1 << 23):
                hashed.update(block)
        return hashed.hexdigest()

    def write(self, content: bytes | Path) -> None:
        with reaching(self.url):
            make_parent(self)
            if isinstance(content, bytes):
                self.store.pipe_file(self.path, content)
                return
            self.store.put_file(str(content), self.path)
        if not ((entry := self.entry()) and entry.matches(content)):
            raise Error("it was damaged on the way", "Run this again.", where=self.url)

    def create(self, content: bytes) -> bool:
        """Unless it exists, which the store decides in one step."""
        with reaching(self.url):
            try:
                make_parent(self)
                self.store.pipe_file(self.path, content, mode="create")
            except FileExistsError:
                return False
        return self.read() == content

    def remove(self) -> None:
        with reaching(self.url):
            try:
                self.store.rm_file(self.path)
            except FileNotFoundError:
                return  # a retry of a delete that had worked


def is_url(text: str) -> bool:
    return "://" in text


def local_path(location: str) -> Path | None:
    """Returns the path that a plain path or a file:// URL stands for."""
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
        with reaching(shown):
            return Location(shown, _cloud_storage(), rest.strip("/"))
    for part in protocol.split("::"):
        _require_protocol(part, shown)
    with reaching(shown):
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
def reaching(url: str) -> Iterator[None]:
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


class Progress:
    """Whole lines, which read as well in a build log as on a terminal."""

    def __init__(self, verb: str, url: str, sizes: Collection[int]) -> None:
        self._total = sum(sizes)
        self._done = 0
        self._reported = time.monotonic()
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
    progress = Progress("Downloading", source.url, [entry.size or 0 for entry in files.values()])
    for name, entry in files.items():
        remote = source / name if name else source
        path = folder / name
        if name.startswith("/") or ".." in name.split("/"):
            raise Error("this name leads out of its folder", "Rename or remove the object.", where=remote.url)
        with reaching(remote.url), progress.file(entry.size or 0) as callback:
            path.parent.mkdir(parents=True, exist_ok=True)
            remote.store.get_file(remote.path, str(path), callback=callback)
        if not entry.matches(path):
            raise Error("it was damaged on the way, or changed meanwhile", "Run this again.", where=remote.url)


@contextmanager
def scratch(url: str) -> Iterator[Path]:
    """Yields a temporary folder that stands in for `url`. Errors that leave the block name the URL in its place."""
    with tempfile.TemporaryDirectory(prefix="gen-ensemble-") as made:
        folder = os.path.realpath(made)
        try:
            yield Path(folder)
        except Error as error:
            error.problems = [
                replace(
                    problem,
                    **{part: getattr(problem, part).replace(folder, url) for part in ("cause", "remedy", "where")},
                )
                for problem in error.problems
            ]
            raise
        except OSError as error:
            if not str(error.filename).startswith(folder):
                raise
            raise Error(error.strerror or str(error), where=str(error.filename).replace(folder, url)) from error


def make_parent(file: Location) -> None:
    # An object store may take this call as a request for a new bucket.
    if file.url.partition("://")[0] not in OBJECT_STORES:
        file.store.makedirs(file.parent.path, exist_ok=True)
