"""Tells a table's key from its data, or else says which columns could be it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Field, TypeHint
from gen_ensemble.data.files import find_files
from gen_ensemble.data.inference import UNNAMED
from gen_ensemble.data.source import stored_chunks
from gen_ensemble.errors import Error, SpecError, listing, suggest
from gen_ensemble.frontends.tables.files import look_at


@dataclass(frozen=True)
class Drafted:
    name: str
    location: str
    key: str | None
    # Why that is the key, or what the user can choose from.
    comment: str = ""
    # Where the key is undecided, the columns that could be it.
    choices: Sequence[str] = ()


def draft_tables(given: Sequence[str], encoded: Collection[str]) -> list[Drafted]:
    """Each table is given as `PATH` or `PATH:KEY`. `encoded` are the columns that the workflow has a vocabulary of."""
    named = list(map(_split, given))
    looks = [look_at(location, [*encoded, *filter(None, [key])]) for location, key in named]
    drafted: list[Drafted] = []
    for (location, key), (shown, head) in zip(named, looks, strict=True):
        name = _name(location, [table.name for table in drafted])
        if key is not None and key not in shown:
            raise SpecError(f"{location} has no column {key}", suggest(key, shown), where="--table")
        if key is not None:
            drafted.append(Drafted(name, location, key))
            continue
        distinct = [column for column, kind in shown.items() if _could_be_key(location, head, column, kind)]
        elsewhere = {column for other, _ in looks if other is not shown for column in other}
        key, comment = _choose(distinct, encoded, elsewhere)
        drafted.append(Drafted(name, location, key, comment, () if key else distinct))
    return drafted


def _split(text: str) -> tuple[str, str | None]:
    """A colon that is part of a URL or of a file's name does not count."""
    path, colon, key = text.rpartition(":")
    keyed = colon and "/" not in key and not Path(text).exists()
    location = path if keyed else text
    if not find_files(location):
        raise SpecError(f"{location} holds or matches no file", "Check the path.", where="--table")
    return location, key if keyed else None


def _name(location: str, taken: Collection[str]) -> str:
    plain = next((part for part in reversed(PurePosixPath(location).parts) if not re.search(r"[*?\[]", part)), "")
    name = re.sub(r"[^A-Za-z0-9]+", "_", plain.partition(".")[0]).strip("_") or "table"
    return next(
        candidate for candidate in (name, *(f"{name}_{n + 2}" for n in range(len(taken)))) if candidate not in taken
    )


def _could_be_key(location: str, head: pa.Table, name: str, kind: TypeHint) -> bool:
    """Measurements and times differ from row to row by chance, so only integers and text count."""
    if kind.is_list or not re.fullmatch(r"u?int\d+|string", kind.type or "") or UNNAMED.fullmatch(name):
        return False
    if name in head.column_names and not _is_distinct(head[name]):
        return False
    try:
        cells = [chunk[name] for chunk in stored_chunks(location, [Field(name, str(kind.type))])]
    except Error:  # the build reports it, if the column is needed
        return False
    return _is_distinct(pa.chunked_array(cells))


def _is_distinct(cells: pa.ChunkedArray) -> bool:
    return not cells.null_count and len(pc.unique(cells)) == len(cells)


def _choose(distinct: list[str], encoded: Collection[str], elsewhere: Collection[str]) -> tuple[str | None, str]:
    if len(distinct) == 1:
        return distinct[0], "the only column of integers or text that tells the rows apart"
    if not distinct:
        return None, "no column of integers or text tells the rows apart: each has a null or a repeat"
    used = [name for name in distinct if name in encoded or name in elsewhere]
    if len(used) == 1:
        user = "the workflow encodes" if used[0] in encoded else "another table has"
        return used[0], f"{listing(distinct)} each tell the rows apart, and {user} only this one"
    return None, f"choose one of {listing(distinct)}, which each tell the rows apart"
