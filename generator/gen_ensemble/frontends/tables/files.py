"""Opens the spec's `tables` that are files."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from gen_ensemble.data import storage
from gen_ensemble.data.files import find_files
from gen_ensemble.data.inference import UNNAMED, Contents, Inferred, infer_types
from gen_ensemble.errors import SpecError, suggest
from gen_ensemble.frontends.tables.supplied import supplied_columns
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import InputSpec, TableSpec

# An unknown key gives a null, for which the narrow integers have no marker.
_WIDER = {"int8": "int32", "int16": "int32", "uint8": "int32", "uint16": "int32", "uint32": "int64"}


@dataclass(frozen=True)
class Reading:
    """What a spec tells about how to read its sample and its tables."""

    # The columns that something asks for.
    asked: Collection[str] = ()
    # The columns that a formula computes with.
    computed: Collection[str] = ()
    rules: Mapping[str, InputSpec] = field(default_factory=dict)

    def settled(self, contents: Contents) -> Contents:
        """A column that could as well be text stays text, unless a formula computes with it."""
        types = {
            name: replace(column, type="string") if column.doubtful and name not in self.computed else column
            for name, column in contents.types.items()
        }
        return replace(contents, types=types)

    def stored_separator(self, name: str) -> str | None:
        return self.rules[name].separator if name in self.rules else None


def located(folder: Path, path: str) -> str:
    return path if storage.is_url(path) else str(resolve(folder, path))


def look_at(location: str, names: Collection[str] = ()) -> tuple[dict[str, Inferred], pa.Table]:
    """Returns the types and the first rows of a table that no spec names yet."""
    contents = Reading().settled(infer_types(location, names))
    return contents.types, contents.head


def open_table(
    name: str, spec: TableSpec, folder: Path, reading: Reading | None = None
) -> tuple[TableSource, pa.Table]:
    """Also returns its first rows."""
    assert spec.path
    location, reading = located(folder, spec.path), reading or Reading()
    if not find_files(location):
        raise SpecError(f"{location} holds or matches no file", "Check the path.", key=("tables", name, "path"))
    only = None if spec.columns is None else [spec.key, *spec.columns]
    contents = reading.settled(infer_types(location, {spec.key, *reading.asked}, only, reading.stored_separator))
    if spec.key not in contents.types and any(map(UNNAMED.fullmatch, contents.types)):
        raise SpecError(
            f"{location} has no column {spec.key}, and an index without a name",
            f"If that is the key, save the table with `rename_axis({spec.key!r})`. "
            + suggest(spec.key, [column for column in contents.types if not UNNAMED.fullmatch(column)]),
            key=("tables", name, "key"),
        )
    # A column of nothing but nulls is float64, as pandas reads it.
    shown = {
        column: replace(kind, type=_WIDER.get(kind.type, kind.type) if kind.type else "float64")
        for column, kind in contents.types.items()
    }
    columns = supplied_columns(name, spec, location, shown)
    return TableSource(name, location, spec.key, columns, shown, spec.missing == "refuse"), contents.head
