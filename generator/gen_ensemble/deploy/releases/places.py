"""Writes to the folder or bucket where releases are published. A server may look at it between any two writes."""

from __future__ import annotations

import contextlib
import fcntl
import filecmp
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Protocol

from gen_ensemble.data import storage
from gen_ensemble.deploy.stores import FolderStore, Missing, ReadableStore, matches, read
from gen_ensemble.errors import Error
from gen_ensemble.repository.config import CONFIG
from gen_ensemble.repository.manifest import file_hash, files_in

log = logging.getLogger(__name__)
# A bucket's lock is renewed so often, and one that stays the same for three times as long is a killed publisher's.
RENEWAL_SECONDS = 5.0
# Triton passes over a model whose config it cannot parse. If there were no config, it would make one up and load it.
INCOMPLETE = b"This model is being copied or removed by gen-ensemble.\n"


class WritableStore(ReadableStore, Protocol):
    """A store that can also be written."""

    def children(self, name: str) -> list[str]:
        """Lists a folder. The empty name is the top."""

    def holds(self, name: str, file: Path) -> bool:
        """Tells whether `name` has the same content as a local file."""

    def write(self, name: str, content: bytes | Path) -> None:
        """The file appears whole or not at all."""

    def remove(self, name: str) -> None:
        """Removes a file or a folder, if it is there."""

    def add_model(self, model: Path, scratch: str) -> None:
        """Copies a model's folder to the top. Triton cannot load it until it is whole. `scratch` is a free name."""

    def remove_model(self, name: str, scratch: str) -> None:
        """Removes a model, if it is there, so that Triton cannot load a part of it."""

    def locked(self, name: str) -> contextlib.AbstractContextManager[None]: ...


def open_place(location: str) -> WritableStore:
    path = storage.local_path(location)
    return Bucket(storage.locate(location)) if path is None else Folder(path)


def _busy(location: str) -> Error:
    return Error(
        "another publish or rollback of this pipeline is running", "Run this again once it has ended.", where=location
    )


class Folder(FolderStore):
    def children(self, name: str) -> list[str]:
        return sorted(os.listdir(self.path / name)) if (self.path / name).is_dir() else []

    def holds(self, name: str, file: Path) -> bool:
        return (self.path / name).is_file() and filecmp.cmp(self.path / name, file, shallow=False)

    def write(self, name: str, content: bytes | Path) -> None:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        if isinstance(content, bytes):
            draft.write_bytes(content)
        else:
            shutil.copyfile(content, draft)
        with draft.open("rb") as file:  # Otherwise a crash of the machine could leave the name without the content.
            os.fsync(file.fileno())
        draft.replace(path)

    def remove(self, name: str) -> None:
        path = self.path / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def add_model(self, model: Path, scratch: str) -> None:
        # Triton takes every folder at the top for a model, hidden ones too. So it is put together further down.
        self.remove_model(model.name, scratch)
        for name in files_in(model):
            self.write(f"{scratch}/{name}", model / name)
        (self.path / scratch).rename(self.path / model.name)

    def remove_model(self, name: str, scratch: str) -> None:
        self.remove(scratch)
        if (self.path / name).exists():
            (self.path / scratch).parent.mkdir(exist_ok=True)
            (self.path / name).rename(self.path / scratch)
            self.remove(scratch)

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / name).open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise _busy(self.location) from error
            yield


class Bucket:
    def __init__(self, top: storage.Location) -> None:
        self._top = top
        self.location = top.url
        self._lost = threading.Event()
        self._renewed: float | None = None

    def open(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        if not (self._top / name).entry():
            raise Missing((self._top / name).url)
        return (self._top / name).open()

    def find(self, pattern: str) -> dict[str, str]:
        return {name: entry.version for name, entry in self._top.files().items() if matches(name, pattern)}

    def children(self, name: str) -> list[str]:
        folder = self._top / name if name else self._top
        return sorted({path.partition("/")[0] for path in folder.files()})

    def holds(self, name: str, file: Path) -> bool:
        entry = (self._top / name).entry()
        if entry is None or not entry.matches(file):
            return False
        return entry.md5 is not None or (self._top / name).sha256() == file_hash(file)

    def _writing(self, name: str) -> storage.Location:
        """A publisher that was held up for long may have lost the lock without knowing."""
        if self._lost.is_set() or (self._renewed and time.time() - self._renewed > 2 * RENEWAL_SECONDS):
            raise _busy(self.location)
        return self._top / name

    def write(self, name: str, content: bytes | Path) -> None:
        self._writing(name).write(content)

    def remove(self, name: str) -> None:
        for path in (self._top / name).files():
            self._writing(f"{name}/{path}").remove()
        if (self._top / name).entry():
            self._writing(name).remove()

    def add_model(self, model: Path, scratch: str) -> None:
        self._empty(model.name)
        for name in sorted(files_in(model), key=lambda name: name == CONFIG):
            self.write(f"{model.name}/{name}", model / name)

    def remove_model(self, name: str, scratch: str) -> None:
        if self.children(name):
            self._empty(name)
            self._writing(f"{name}/{CONFIG}").remove()

    def _empty(self, model: str) -> None:
        self.write(f"{model}/{CONFIG}", INCOMPLETE)
        for name in (self._top / model).files():
            if name != CONFIG:
                self._writing(f"{model}/{name}").remove()

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        lock, done = self._top / name, threading.Event()
        if (held := read(self, name)) is not None:
            log.info("%s is locked. Waiting to see whether its holder is alive", lock.url)
            time.sleep(3 * RENEWAL_SECONDS)
            if read(self, name) not in (held, None):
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
                if read(self, name) == self._token:
                    lock.remove()

    def _renew(self, name: str, done: threading.Event) -> None:
        while not done.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Error):
                if read(self, name) != self._token:
                    self._lost.set()
                    return
                token, now = uuid.uuid4().hex.encode(), time.time()
                (self._top / name).write(token)
                self._token, self._renewed = token, now
