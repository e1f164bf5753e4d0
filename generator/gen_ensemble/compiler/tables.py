"""The spec's `tables`, as offers of columns."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.batch import formats
from gen_ensemble.batch.files import find_files
from gen_ensemble.batch.source import peek
from gen_ensemble.compiler.sample import sample_types
from gen_ensemble.deploy import storage
from gen_ensemble.errors import SpecError
from gen_ensemble.graph.resolver import Wanted
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import TableSpec
from gen_ensemble.tables.lookups import Offer

# No leading zeros, which would show that the digits are a code.
_WHOLE = r"^\s*(-?(0|[1-9]\d{0,17}))?\s*$"
_NUMBER = r"^\s*(-?(0|[1-9]\d{0,14})([.,]\d+)?([eE][+-]?\d+)?)?\s*$"


def open_table(name: str, spec: TableSpec, folder: Path) -> tuple[Offer, pa.Table]:
    """Also returns its first rows."""
    location = spec.path if storage.is_url(spec.path) else str(resolve(folder, spec.path))
    if not find_files(location):
        raise SpecError(f"{location} holds or matches no file", "Check the path.", key=("tables", name, "path"))
    shown, head = look_at(location)
    return Offer(location, spec.key, spec.columns, spec.missing == "refuse", shown), head


def look_at(location: str) -> tuple[dict[str, Wanted], pa.Table]:
    """The types that a table's columns show, and its first rows."""
    files = list(find_files(location))
    head = peek(files[0])
    shown = sample_types(head)
    if formats.KINDS.get(formats.suffix(files[0])) == "text":
        shown = {column: _written(head[column]) for column in head.column_names}
    return shown, head


def _written(cells: pa.ChunkedArray) -> Wanted:
    """What a text file's column looks like. A later cell that does not fit is an error, never another value."""
    is_list = bool(pc.all(pc.starts_with(cells, "[")).as_py())
    for kind, pattern in (("int64", _WHOLE), ("float64", _NUMBER)):
        if pc.all(pc.match_substring_regex(cells, pattern)).as_py():
            return Wanted(kind, False, guessed=True)
    return Wanted(None if is_list else "string", is_list, guessed=True)
