"""Where a repository looks keys up, so that `compare` can count those that it does not find."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

VOCABULARY = "vocabulary"
# A value's name while the graph is built, and a `Probe` in the manifest.
Place = TypeVar("Place")


@dataclass(frozen=True)
class Lookup(Generic[Place]):
    column: str
    # VOCABULARY, or the stage of a table.
    within: str
    # The results. Those from `first` up to `end` are of keys that were found.
    ids: Place
    first: int
    end: int
    # The result that nulls alone get. Without one, `null` tells them, or else `values` that are NaN or a marker.
    null_id: int | None = None
    null: Place | None = None
    values: Place | None = None
    # The stage of the table that supplies the column, if the build looked it up.
    supplier: str = ""
