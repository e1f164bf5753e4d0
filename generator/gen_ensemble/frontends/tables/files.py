"""Opens the spec's `tables` that are files."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from gen_ensemble.data import storage
from gen_ensemble.data.files import find_files
from gen_ensemble.data.inference import UNNAMED, Contents, Inferred, infer_types
from gen_ensemble.errors import SpecError, suggest
from gen_ensemble.frontends.tables.supplied import renamed, table_source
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

    def stored_separator(self, name: str, prefix: str) -> str | None:
        """A column with a prefix also follows the rule of its name without that."""
        rules = (self.rules[key] for key in (prefix + name, name) if key in self.rules)
        return next((rule.separator for rule in rules if rule.separator), None)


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
    contents = _stored_contents(location, spec, reading)
    stored_names = renamed(name, spec, location, contents.types)
    for key in spec.keys:
        if key not in stored_names and any(map(UNNAMED.fullmatch, stored_names)):
            raise SpecError(
                f"{location} has no column {key}, and an index without a name",
                f"If that is the key, save the table with `rename_axis({key!r})`. "
                + suggest(key, [column for column in stored_names if not UNNAMED.fullmatch(column)]),
                key=("tables", name, "key"),
            )
    shown = {column: _nullable(contents.types[stored]) for column, stored in stored_names.items()}
    source = table_source(name, spec, location, stored_names, shown)
    head = contents.head
    first_rows = {column: head[stored] for column, stored in source.stored_names.items() if stored in head.column_names}
    return source, pa.table(first_rows)


def _stored_contents(location: str, spec: TableSpec, reading: Reading) -> Contents:
    """Reads the file under its own names for the columns."""
    before_rename = {new: old for old, new in spec.rename.items()}

    def stored(names: Iterable[str]) -> set[str]:
        return {before_rename.get(name, name) for name in names}

    def unprefixed(names: Iterable[str]) -> list[str]:
        return [name.removeprefix(spec.prefix) for name in names if name.startswith(spec.prefix)]

    def separator(name: str) -> str | None:
        column = spec.rename.get(name, name)
        return None if column in spec.keys else reading.stored_separator(column, spec.prefix)

    asked = stored([*spec.keys, *unprefixed(reading.asked)]) | spec.rename.keys()
    only = None if spec.columns is None else stored([*spec.keys, *spec.columns])
    # A key is computed with if the column that looks it up is, since they must have one type.
    keys = zip(spec.keys, spec.by_columns or spec.keys, strict=True)
    computed = stored([*unprefixed(reading.computed), *(key for key, read in keys if read in reading.computed)])
    return replace(reading, computed=computed).settled(infer_types(location, asked, only, separator))


def _nullable(kind: Inferred) -> Inferred:
    # A column of nothing but nulls is float64, as pandas reads it.
    return replace(kind, type=_WIDER.get(kind.type, kind.type) if kind.type else "float64")
