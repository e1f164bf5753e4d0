"""Puts an export's files into the user's folder, all or none, and replaces only what an earlier export wrote."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gen_ensemble.errors import Error, listing
from gen_ensemble.repository.manifest import file_hash, files_in
from gen_ensemble.repository.output import locked
from gen_ensemble.tools.export.spec_text import keep_edits

SPEC = "spec.yaml"
_RECORD = ".export.json"
_STAGE = ".exporting-"
# A stage holds the new files, and then this list of the old ones that go. Once it does, the export counts as done.
_FILES = "files"
_OBSOLETE = "obsolete.json"


@dataclass(frozen=True)
class ExportRecord:
    """What the last export into a folder wrote: its spec's text, and the hash of each other file."""

    spec: str = ""
    files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path) -> ExportRecord | None:
        try:
            values = json.loads((folder / _RECORD).read_bytes())
            return cls(str(values["spec"]), dict(values["files"]))
        except (OSError, ValueError, TypeError, LookupError):
            return None


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. What it holds at the end of the block, which includes a spec, moves into `folder`."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, "export"):
            _finish_stages(folder)
            stage = Path(tempfile.mkdtemp(prefix=_STAGE, dir=folder))
            try:
                (stage / _FILES).mkdir()
                yield stage / _FILES
                _seal(stage, folder)
            finally:
                _finish_stages(folder)
    finally:
        for path in created:
            with contextlib.suppress(OSError):  # It goes only if it is empty.
                path.rmdir()


def _seal(stage: Path, folder: Path) -> None:
    """Checks that nothing of the user's would be lost, and marks the stage as complete."""
    new = stage / _FILES
    previous = ExportRecord.of(folder)
    hashes = {name: file_hash(new / name) for name in files_in(new) if name != SPEC}
    record = ExportRecord((new / SPEC).read_text(encoding="utf-8"), hashes)
    foreign = [name for entry in os.listdir(new) if entry != SPEC for name in _foreign(folder, entry, previous)]
    foreign += [name for name in (SPEC, _RECORD) if previous is None and os.path.lexists(folder / name)]
    if foreign:
        raise Error(
            f"export would replace files that it did not write, or that were edited since: {listing(sorted(foreign))}",
            "Move them away, or choose another folder.",
            where=folder,
        )
    if previous and (folder / SPEC).exists():
        (new / SPEC).write_text(keep_edits(folder / SPEC, previous.spec, record.spec), encoding="utf-8")
    (new / _RECORD).write_text(json.dumps(asdict(record), indent=2) + "\n")
    earlier = {name.partition("/")[0] for name in previous.files} if previous else set()
    obsolete = [entry for entry in os.listdir(folder) if entry in earlier and not _foreign(folder, entry, previous)]
    (stage / "list").write_text(json.dumps([entry for entry in obsolete if not (new / entry).exists()]))
    (stage / "list").rename(stage / _OBSOLETE)


def _foreign(folder: Path, entry: str, previous: ExportRecord | None) -> list[str]:
    """Returns the files at or below this entry of the folder that are not as the last export left them."""
    path = folder / entry
    if path.is_symlink():
        return [entry]
    names = [f"{entry}/{name}" for name in files_in(path)] if path.is_dir() else [entry] * path.exists()
    ours = previous.files if previous else {}
    return [
        name
        for name in names
        if name not in ours or not (folder / name).is_file() or file_hash(folder / name) != ours[name]
    ]


def _finish_stages(folder: Path) -> None:
    """Moves a complete stage in and drops any other, so an export that was killed is finished by the next one.

    The spec leaves first and arrives last, so that a build never pairs one export's model with another's vocabulary.
    """
    for stage in folder.glob(f"{_STAGE}*"):
        new = stage / _FILES
        if (stage / _OBSOLETE).exists() and (new / SPEC).exists():
            arriving = sorted(set(os.listdir(new)) - {SPEC})
            for entry in (SPEC, *json.loads((stage / _OBSOLETE).read_text()), *arriving):
                path = folder / entry
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
            for entry in (*arriving, SPEC):
                (new / entry).rename(folder / entry)
        shutil.rmtree(stage)
