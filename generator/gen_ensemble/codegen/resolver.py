"""Where raw columns come from, as their readers see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.data.columns import Array, TypeHint


@dataclass(frozen=True, eq=False)
class Space:
    """Rows that are fewer than those being served, in which an operator is computed if its inputs all fit there."""

    # The column over these rows. None if it depends on more than they tell.
    admit: Callable[[Column], Column | None]
    # Whether that happens in the build, where an operator may refuse nothing and read no other row.
    precomputed: bool


class Resolver(Protocol):
    """Gives raw columns by name. A reader does not know whether the request carries them."""

    graph: Graph
    # Smallest first.
    spaces: Sequence[Space]

    def column(self, name: str, wanted: TypeHint) -> Column:
        """In the wanted type, and in the smallest space that holds it."""

    def broadcast(self, column: Column) -> Column:
        """From such a space to the rows being served."""

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        """In the type that it arrives in, for each of the rows being served."""

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        """Realistic values of a column, for generated rows."""

    def check_keys(self, source: str | None, keys: Array) -> None:
        """Refuse a way of sending `source` under which some known key would be misread."""
