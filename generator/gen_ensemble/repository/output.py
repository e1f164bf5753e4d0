"""Replaces a build's output as a whole, and only where it is still what a build wrote."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from gen_ensemble.errors import Error, listing
from gen_ensemble.repository.manifest import MANIFEST, REPOSITORY, digest, file_hash, files_in

_RECORD = ".gen-ensemble.json"
_STAGE = ".gen-ensemble-"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextlib.contextmanager
def staged(out: Path, force: bool) -> Iterator[Path]:
    """Yields an empty folder to build in. What it holds at the end of the block is moved into `out`."""
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    out.mkdir(parents=True, exist_ok=True)
    with locked(out, "build"):
        _recover(out)
        if not force:
            _refuse_foreign(out, [])
        stage = Path(tempfile.mkdtemp(prefix=_STAGE, dir=out))
        try:
            yield stage
            if not force:
                _refuse_foreign(out, _companions(stage))
            (stage / "complete").touch()
        finally:
            _recover(out)
            for folder in created:
                with contextlib.suppress(OSError):  # it goes only if it is empty
                    folder.rmdir()


@contextlib.contextmanager
def locked(out: Path, work: str) -> Iterator[None]:
    descriptor = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise Error(f"another {work} is writing here", "Wait for it to end.", where=out) from error
        yield
    finally:
        os.close(descriptor)


def _recover(out: Path) -> None:
    """Moves a complete stage in and drops any other. A build that was killed is finished by the next one."""
    for stage in out.glob(f"{_STAGE}*"):
        if (stage / "complete").exists():
            _remove_dropped(stage, out)
            for name in _companions(stage):
                (out / name).parent.mkdir(exist_ok=True)
                (stage / name).replace(out / name)
            _swap(stage, out)
        shutil.rmtree(stage)


def _remove_dropped(stage: Path, out: Path) -> None:
    """Removes the last build's unedited companions that this one lacks. The next build would take them for foreign."""
    if not (stage / _RECORD).exists():  # a killed build has already moved it in
        return
    for name, hashed in written(lambda name: (out / name).read_bytes()).items():
        path = out / name
        if name.split("/")[0] == REPOSITORY or (stage / name).exists() or not path.is_file():
            continue
        if path.resolve().is_relative_to(out.resolve()) and file_hash(path) == hashed:
            path.unlink()


def _companions(stage: Path) -> list[str]:
    return [name for name in files_in(stage) if name.split("/")[0] not in (REPOSITORY, "complete", "previous")]


def _swap(stage: Path, out: Path) -> None:
    new = stage / REPOSITORY
    current = out / REPOSITORY
    marker = stage / "complete"
    # After an exchange the old repository lies where the new one did. The inode tells them apart.
    if not new.exists() or marker.read_text() not in ("", str(new.stat().st_ino)):
        return
    marker.write_text(str(new.stat().st_ino))
    if os.path.lexists(current):
        exchange = getattr(ctypes.CDLL(None), "renameat2", None)
        if exchange and exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(current), _RENAME_EXCHANGE) == 0:
            return
        current.rename(stage / "previous")
    new.rename(current)


def _refuse_foreign(out: Path, companions: list[str]) -> None:
    repository = out / REPOSITORY
    ours = written(lambda name: (out / name).read_bytes())
    present = [f"{REPOSITORY}/{name}" for name in files_in(repository)]
    if repository.is_symlink() or repository.is_file():
        present = [REPOSITORY]
    present += [name for name in sorted(companions) if os.path.lexists(out / name)]
    foreign = [
        name
        for name in present
        if name not in ours or not (out / name).is_file() or file_hash(out / name) != ours[name]
    ]
    if foreign:
        raise Error(
            f"the build would replace files that it did not write, or that were edited since: {listing(foreign, 6)}",
            "Move them away, choose another folder with --out, or pass --force to lose them.",
            where=out,
        )


def record_companions(stage: Path) -> None:
    """The companions are kept out of the manifest, so that a repository does not depend on where its spec lay."""
    hashes = {name: file_hash(stage / name) for name in _companions(stage)}
    (stage / _RECORD).write_text(json.dumps(hashes, indent=2) + "\n")


def written(read: Callable[[str], bytes]) -> dict[str, str]:
    """Returns the hash of each file of the last build, by its path in the output folder."""
    hashes: dict[str, str] = {}
    unreadable = (OSError, ValueError, LookupError, TypeError, AttributeError)
    with contextlib.suppress(*unreadable):
        values = json.loads(data := read(f"{REPOSITORY}/{MANIFEST}"))
        hashes |= {f"{REPOSITORY}/{name}": hashed for name, hashed in values["files"].items()}
        if values["digest"] == digest(values):
            hashes[f"{REPOSITORY}/{MANIFEST}"] = hashlib.sha256(data).hexdigest()
    with contextlib.suppress(*unreadable):
        hashes |= json.loads(data := read(_RECORD)) | {_RECORD: hashlib.sha256(data).hexdigest()}
    return hashes
