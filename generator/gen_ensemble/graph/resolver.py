"""Where raw columns come from, as their readers see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gen_ensemble.columns import Array
from gen_ensemble.graph.builder import Graph
from gen_ensemble.graph.column import Column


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


@dataclass(frozen=True, eq=False)
class Space:
    """Rows that are fewer than those being served, in which an operator is computed if its inputs all fit there."""

    # The column over these rows. None if it depends on more than they tell.
    admit: Callable[[Column], Column | None]
    # Whether that happens in the build, where an operator may refuse nothing and read no other row.
    ahead: bool


class Resolver(Protocol):
    """Gives raw columns by name. A reader does not know whether the request carries them."""

    graph: Graph
    # Smallest first.
    spaces: Sequence[Space]

    def column(self, name: str, wanted: Wanted) -> Column:
        """In the wanted type, and in the smallest space that holds it."""

    def spread(self, column: Column) -> Column:
        """From such a space to the rows being served."""

    def as_sent(self, name: str, wanted: Wanted) -> Column:
        """In the type that it arrives in, for each of the rows being served."""

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        """Realistic values of a column, for generated rows."""

    def check_keys(self, source: str | None, keys: Array) -> None:
        """Refuse a way of sending `source` under which some known key would be misread."""
