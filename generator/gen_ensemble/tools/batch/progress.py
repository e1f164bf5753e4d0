"""Completed parts, kept beside the output so that a killed run can resume."""

from __future__ import annotations

import contextlib
import json
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from gen_ensemble.data.source import NUMBER, BadRow
from gen_ensemble.data.writers import writing
from gen_ensemble.repository.output import locked
from gen_ensemble.runtime.splitting.parts import InputPart
from gen_ensemble.tools.batch.scorer import ScoredPart


@contextlib.contextmanager
def checkpointed(output: Path, job: str) -> Iterator[Checkpoints]:
    """Parts of any other job are dropped, and this one's once it has ended well."""
    checkpoints = Checkpoints(output.with_name(f".{output.name}.parts"))
    folder = checkpoints.folder
    mark = checkpoints.folder / "job"
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, "run"):
        if not (mark.is_file() and mark.read_bytes() == job.encode()):
            for path in folder.iterdir():
                path.unlink()
            with writing(mark):
                mark.write_text(job)
        try:
            yield checkpoints
        except BaseException:
            checkpoints.draft.unlink(missing_ok=True)
            if not checkpoints.path(0).is_file():
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.draft = folder / "output"
        self.resumed = 0

    def path(self, number: int) -> Path:
        return self.folder / f"{number}.arrow"

    def load(self, number: int, part: InputPart) -> ScoredPart | None:
        """Returns None unless the file is whole, and about these very rows."""
        if not self.path(number).is_file():
            return None
        stored = memoryview(self.path(number).read_bytes())
        if stored[-4:] != zlib.crc32(stored[:-4], _seed(part)).to_bytes(4, "little"):
            return None
        self.resumed += 1
        table = pa.ipc.open_stream(pa.py_buffer(stored[:-4])).read_all()
        dropped, bad, narrowed, *releases = json.loads(table.schema.metadata[b"outcome"])
        columns = [
            column.cast(pa.int64()) if index in narrowed else column for index, column in enumerate(table.columns)
        ]
        return ScoredPart(pa.table(columns, table.column_names), dropped, [BadRow(**row) for row in bad], (*releases,))

    def save(self, number: int, part: InputPart, scored: ScoredPart) -> None:
        columns = scored.results.columns
        narrowed = []
        # Encoded ids rarely need 64 bits, and narrowing them takes less time than writing them.
        for index, column in enumerate(columns):
            if column.type == pa.int64():
                with contextlib.suppress(pa.ArrowInvalid):
                    columns[index] = column.cast(pa.int32())
                    narrowed.append(index)
        notes = {"outcome": json.dumps([scored.dropped, list(map(vars, scored.bad)), narrowed, *scored.releases])}
        table = pa.table(columns, names=scored.results.column_names, metadata=notes)
        with writing(self.path(number)):
            with (self.folder / "writing").open("wb") as file:
                summed = _Summed(file, _seed(part))
                with pa.ipc.new_stream(pa.PythonFile(summed, "w"), table.schema) as writer:
                    writer.write_table(table)
                file.write(summed.checksum.to_bytes(4, "little"))
            (self.folder / "writing").replace(self.path(number))


class _Summed:
    """A file that sums what passes through it, which spares a copy of the whole part."""

    closed = False

    def __init__(self, file: BinaryIO, checksum: int) -> None:
        self._file = file
        self.checksum = checksum

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self._file.write(data)


def _seed(part: InputPart) -> int:
    """A checksum starts from the numbers of the rows, so it fails for any others."""
    return zlib.crc32(part.table[NUMBER].to_numpy()[part.own.start : part.own.stop].tobytes())
