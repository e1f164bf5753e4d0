"""Where raw columns come from, as their readers see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gen_ensemble.columns import Array
from gen_ensemble.graph.builder import Graph
from gen_ensemble.graph.column import Column, Rows


@dataclass(frozen=True)
class Wanted:
    """What a column's reader would like it to be. None leaves the choice to others."""

    type: str | None = None
    is_list: bool | None = None
    shape: tuple[int, ...] | None = None
    # The type to take if nothing else tells one.
    fallback: str | None = None
    # Whether `type` was only read off the look of some text.
    guessed: bool = False


class Resolver(Protocol):
    """Gives raw columns by name. A reader does not know whether the request carries them."""

    graph: Graph
    # The row spaces, other than the request's, in which columns may be computed at build time.
    spaces: Sequence[Rows]

    def column(self, name: str, wanted: Wanted) -> Column:
        """In the wanted type, and in the smallest space that holds it. `Column.joined` moves it to the request's."""

    def as_sent(self, name: str, wanted: Wanted) -> Column:
        """In the type that it arrives in, for each of the request's rows."""

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        """Realistic values of a column, for generated rows."""

    def check_keys(self, source: str | None, keys: Array) -> None:
        """Refuse a way of sending `source` under which some known key would be misread."""
