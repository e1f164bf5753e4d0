"""Where raw columns come from, as their readers see it."""

from __future__ import annotations

from collections.abc import Sequence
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


class Resolver(Protocol):
    """Gives raw columns by name. A reader does not know whether the request carries them."""

    graph: Graph

    def column(self, name: str, wanted: Wanted) -> Column:
        """In the wanted type."""

    def as_sent(self, name: str, wanted: Wanted) -> Column:
        """In the type that it arrives in."""

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        """Realistic values of a column, for generated rows."""

    def check_keys(self, source: str | None, keys: Array) -> None:
        """Refuse a way of sending `source` under which some known key would be misread."""
