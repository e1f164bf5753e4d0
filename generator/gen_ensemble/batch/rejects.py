"""Lists the rows that a job set aside."""

from __future__ import annotations

from pathlib import Path

from gen_ensemble.batch.writers import json_text, writing
from gen_ensemble.data.source import Source


def write_rejects(source: Source, path: Path) -> None:
    with writing(path), path.open("w", encoding="utf-8") as file:
        for bad in sorted(source.rejects or (), key=lambda bad: bad.number):
            name, row = source.place(bad.number)
            print(json_text({"file": name, "row": row, "column": bad.column, "error": bad.cause}), file=file)
