"""The repository that a server watches: a folder or a bucket. The server may look at it between any two writes."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

from gen_ensemble.deploy import storage
from gen_ensemble.errors import Error
from gen_ensemble.repository.config import CONFIG

log = logging.getLogger(__name__)
# A bucket's lock is renewed so often, and one that stays the same for three times as long is a killed publisher's.
RENEWAL_SECONDS = 5.0


class Place(Protocol):
    """Names are relative paths."""

    location: str
    # Whether a model appears in one step.
    shows_whole: bool

    def read(self, name: str) -> bytes | None: ...

    def children(self, name: str) -> list[str]:
        """Of a folder. The empty name is the top."""

    def write(self, name: str, content: bytes | Path) -> None:
        """The file appears whole or not at all."""

    def copy(self, source: str, target: str) -> None: ...

    def remove(self, name: str) -> None:
        """A file or a folder, if it is there."""

    def show(self, model: str, files: Mapping[str, str], config: bytes, scratch: str) -> None:
        """Make a model of copies of files. Its config is there only once it is whole. `scratch` is a free name."""

    def hide(self, model: str, scratch: str) -> None:
        """Remove a model, its config first."""

    def locked(self, name: str) -> contextlib.AbstractContextManager[None]: ...


def open_place(location: str) -> Place:
    path = storage.local_path(location)
    return Bucket(storage.locate(location)) if path is None else Folder(path)


def _busy(location: str) -> Error:
    return Error(
        "another publish or rollback of this pipeline is running", "Run this again once it has ended.", where=location
    )


class Folder:
    shows_whole = True

    def __init__(self, path: Path) -> None:
        self._path, self.location = path, str(path)

    def read(self, name: str) -> bytes | None:
        return (self._path / name).read_bytes() if (self._path / name).is_file() else None

    def children(self, name: str) -> list[str]:
        return sorted(os.listdir(self._path / name)) if (self._path / name).is_dir() else []

    def write(self, name: str, content: bytes | Path) -> None:
        path = self._path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        draft.write_bytes(content) if isinstance(content, bytes) else shutil.copyfile(content, draft)
        with draft.open("rb") as file:  # or a crash of the machine could leave the name without the content
            os.fsync(file.fileno())
        draft.replace(path)

    def copy(self, source: str, target: str) -> None:
        self.write(target, self._path / source)

    def remove(self, name: str) -> None:
        path = self._path / name
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    def show(self, model: str, files: Mapping[str, str], config: bytes, scratch: str) -> None:
        # Triton takes every folder at the top for a model, hidden ones too. So it is put together further down.
        self.remove(scratch)
        for name, source in files.items():
            self.copy(source, f"{scratch}/{name}")
        self.write(f"{scratch}/{CONFIG}", config)
        (self._path / scratch).rename(self._path / model)

    def hide(self, model: str, scratch: str) -> None:
        self.remove(scratch)
        if (self._path / model).exists():
            (self._path / model).rename(self._path / scratch)
            self.remove(scratch)

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        self._path.mkdir(parents=True, exist_ok=True)
        with (self._path / name).open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise _busy(self.location) from error
            yield


class Bucket:
    shows_whole = False

    def __init__(self, top: storage.Location) -> None:
        self._top, self.location = top, top.url
        self._lost = threading.Event()
        self._renewed: float | None = None

    def read(self, name: str) -> bytes | None:
        return (self._top / name).read() if (self._top / name).entry() else None

    def children(self, name: str) -> list[str]:
        return sorted({one.partition("/")[0] for one in (self._top / name if name else self._top).files()})

    def _writing(self, name: str) -> storage.Location:
        """A publisher that was held up for long may have lost the lock without knowing."""
        if self._lost.is_set() or (self._renewed and time.time() - self._renewed > 2 * RENEWAL_SECONDS):
            raise _busy(self.location)
        return self._top / name

    def write(self, name: str, content: bytes | Path) -> None:
        self._writing(name).write(content)

    def copy(self, source: str, target: str) -> None:
        self._writing(target).copy_from(self._top / source)

    def remove(self, name: str) -> None:
        for one in (self._top / name).files():
            self._writing(f"{name}/{one}").remove()
        if (self._top / name).entry():
            self._writing(name).remove()

    def show(self, model: str, files: Mapping[str, str], config: bytes, scratch: str) -> None:
        for name, source in files.items():
            self.copy(source, f"{model}/{name}")
        self.write(f"{model}/{CONFIG}", config)

    def hide(self, model: str, scratch: str) -> None:
        self.remove(f"{model}/{CONFIG}")
        self.remove(model)

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        lock, done = self._top / name, threading.Event()
        if (held := self.read(name)) is not None:
            log.info("%s is locked. Waiting to see whether its holder is alive", lock.url)
            time.sleep(3 * RENEWAL_SECONDS)
            if self.read(name) not in (held, None):
                raise _busy(self.location)
            lock.remove()
        self._token = uuid.uuid4().hex.encode()
        if not lock.create(self._token):
            raise _busy(self.location)
        self._renewed, renewing = time.time(), threading.Thread(target=self._renew, args=(name, done), daemon=True)
        renewing.start()
        try:
            yield
        finally:
            done.set()
            renewing.join()
            with contextlib.suppress(Error):  # it then runs out
                if self.read(name) == self._token:
                    lock.remove()

    def _renew(self, name: str, done: threading.Event) -> None:
        while not done.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Error):
                if self.read(name) != self._token:
                    self._lost.set()
                    return
                token, now = uuid.uuid4().hex.encode(), time.time()
                (self._top / name).write(token)
                self._token, self._renewed = token, now
