"""Reads a folder or a Cloud Storage bucket, as a server does to get its models.

This module also runs in the serving image, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import contextlib
import fnmatch
import http.client
import io
import json
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import IO, Any, Callable, ContextManager, Iterator, Protocol, TypeVar

from gen_ensemble.errors import Error

T = TypeVar("T")
_ATTEMPTS = 6
_TOKEN_URL = "http://metadata.google.internal/computeMetadata/v1/instance/service-accounts/default/token"


class Missing(Error):
    """There is no such file."""

    def __init__(self, where: str) -> None:
        super().__init__("there is no such file", where=where)


class ReadInterrupted(Error):
    """A read failed in a way that another try may mend."""


class ReadableStore(Protocol):
    """Names are paths relative to `location`."""

    location: str

    def open(self, name: str) -> ContextManager[IO[bytes]]:
        """Raises `Missing` if there is no such file."""

    def find(self, pattern: str) -> dict[str, str]:
        """Returns the files that match a glob, each with a text that changes whenever the file does."""


def open_store(location: str) -> ReadableStore:
    return CloudStorage(location) if location.startswith("gs://") else FolderStore(Path(location))


def read(store: ReadableStore, name: str) -> bytes | None:
    """Returns None if there is no such file."""

    def attempt() -> bytes:
        with store.open(name) as file:
            return file.read()

    try:
        return retried(attempt)
    except Missing:
        return None


def retried(action: Callable[[], T]) -> T:
    for attempt in range(_ATTEMPTS - 1):
        with contextlib.suppress(ReadInterrupted):
            return action()
        time.sleep(0.2 * 2**attempt)
    return action()


def matches(name: str, pattern: str) -> bool:
    """Matches as a glob does, where `*` does not cross a slash."""
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)


class FolderStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.location = str(path)

    def open(self, name: str) -> ContextManager[IO[bytes]]:
        try:
            return (self.path / name).open("rb")
        except (FileNotFoundError, NotADirectoryError) as error:
            raise Missing(f"{self.location}/{name}") from error

    def find(self, pattern: str) -> dict[str, str]:
        # A glob takes a folder that it may not read for an empty one.
        if self.path.is_dir() and not os.access(self.path, os.R_OK | os.X_OK):
            raise Error(f"user {os.getuid()} may not read this folder", "Grant it that right.", where=self.location)
        found = {}
        for path in self.path.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found[path.relative_to(self.path).as_posix()] = f"{status.st_ino} {status.st_mtime_ns} {status.st_size}"
        return found


class _WholeBody(io.RawIOBase):
    """Python takes a connection that closes early for the end of the body, which would look like a damaged file."""

    def __init__(self, response: http.client.HTTPResponse) -> None:
        self._response = response

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._response.readinto(buffer)
        if not count and self._response.length:
            raise http.client.IncompleteRead(b"", self._response.length)
        return count


class CloudStorage:
    """Lists and gets objects, which needs fewer permissions than Triton's own gs:// reader."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        bucket, _, folder = self.location[len("gs://") :].partition("/")
        self._prefix = f"{folder}/" if folder else ""
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
        host = emulator or "https://storage.googleapis.com"
        self._url = f"{host if '://' in host else 'http://' + host}/storage/v1/b/{bucket}/o"
        self._token = os.environ.get("GOOGLE_OAUTH_ACCESS_TOKEN", "")
        self._asks_for_tokens = not emulator and not self._token

    def open(self, name: str) -> ContextManager[IO[bytes]]:
        url = f"{self._url}/{urllib.parse.quote(self._prefix + name, safe='')}?alt=media"
        return self._get(url, f"{self.location}/{name}")

    def find(self, pattern: str) -> dict[str, str]:
        found = {}
        query = {"prefix": self._prefix}
        while True:
            page = retried(lambda: self._list(query))
            for item in page.get("items", []):
                name = item["name"][len(self._prefix) :]
                if matches(name, pattern):
                    found[name] = f"{item.get('generation')} {item.get('md5Hash')}"
            if "nextPageToken" not in page:
                return found
            query["pageToken"] = page["nextPageToken"]

    def _list(self, query: dict[str, str]) -> Any:
        with self._get(f"{self._url}?{urllib.parse.urlencode(query)}", self.location) as answer:
            return json.load(answer)

    @contextlib.contextmanager
    def _get(self, url: str, where: str) -> Iterator[IO[bytes]]:
        remedy = (
            "Check that the service account may list and read it.\nOutside Google Cloud, set GOOGLE_OAUTH_ACCESS_TOKEN."
        )
        try:
            with urllib.request.urlopen(urllib.request.Request(url, headers=self._authorization()), timeout=60) as body:
                yield io.BufferedReader(_WholeBody(body))
        except urllib.error.HTTPError as error:
            if error.code == 404 and error.url != _TOKEN_URL:
                raise Missing(where) from error
            kind = ReadInterrupted if error.code >= 500 or error.code in (408, 429) else Error
            raise kind(f"reading failed: {error}", remedy, where=where) from error
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise ReadInterrupted(f"reading failed: {error}", remedy, where=where) from error

    def _authorization(self) -> dict[str, str]:
        token = self._token
        if self._asks_for_tokens:  # It asks each time, since a long download outlives a token.
            request = urllib.request.Request(_TOKEN_URL, headers={"Metadata-Flavor": "Google"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as answer:
                token = json.load(answer)["access_token"]
        return {"Authorization": f"Bearer {token}"} if token else {}
