"""Puts one build in place as the container starts."""

from __future__ import annotations

import json
import logging
import shutil
from pathlib import Path

from gen_ensemble.deploy.copying import MANIFEST, copy_build
from gen_ensemble.deploy.stores import open_store, read
from gen_ensemble.errors import Error
from gen_ensemble.repository import relocation

log = logging.getLogger(__name__)


def prepare(root: Path, baked: Path, location: str) -> None:
    """Fills `root` from `location`, or else from the baked build if it is empty, and points the paths at it."""
    if not location and not any(root.glob("*/config.pbtxt")):
        if not (baked / MANIFEST).exists():
            raise Error(f"{root} holds no repository", "Mount one there, or set AIP_STORAGE_URI.")
        location = str(baked)
    try:
        if location and Path(location).resolve() != root.resolve():
            _fetch(location, root)
        if relocation.relocate(root, str(root), dry_run=True):
            relocation.relocate(root, str(root))
    except relocation.Unmovable as error:
        raise Error(str(error)) from error
    except OSError as error:
        raise Error(str(error), "The root must be writable, unless the repository was built for it.") from error


def manifest_of(root: Path) -> dict[str, object]:
    """Returns the values of the manifest in `root`, which are empty if it has none."""
    try:
        return dict(json.loads((root / MANIFEST).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise Error(f"{MANIFEST} is damaged: {error}", "Build again.", where=root) from error


def _fetch(location: str, root: Path) -> None:
    store = open_store(location)
    # The location may be a build's output folder.
    path = "model_repository/" if read(store, MANIFEST) is None and read(store, f"model_repository/{MANIFEST}") else ""
    incoming = root / ".incoming"
    shutil.rmtree(incoming, ignore_errors=True)
    _refuse_foreign_files(root)
    log.info("Fetching the repository from %s", location)
    try:
        copy_build(store, path, incoming)
        # At every moment the manifest in the root lists what lies there, so a restart can clear it.
        for old in set(root.iterdir()) - {incoming, root / MANIFEST}:
            if old.is_dir():
                shutil.rmtree(old)
            else:
                old.unlink()
        (incoming / MANIFEST).replace(root / MANIFEST)
        for new in incoming.iterdir():
            new.rename(root / new.name)
    finally:
        shutil.rmtree(incoming, ignore_errors=True)


def _refuse_foreign_files(root: Path) -> None:
    listed = manifest_of(root).get("files")
    ours = {MANIFEST, *(listed if isinstance(listed, dict) else ())}
    for path in root.rglob("*"):
        if not path.is_dir() and "__pycache__" not in path.parts and path.relative_to(root).as_posix() not in ours:
            raise Error(f"fetching would delete {path}", "Pass an empty folder as the first argument.")
