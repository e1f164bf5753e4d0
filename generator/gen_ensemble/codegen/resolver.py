"""Where raw columns come from, as their readers see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.data.columns import Array, TypeHint


class Resolver(Protocol):
    """Gives raw columns by name. A reader does not know whether the request carries them."""

    graph: Graph

    def column(self, name: str, wanted: TypeHint) -> Column:
        """In the wanted type, and in the smallest space that holds it."""

    def aligned(self, columns: Sequence[Column], at_build: bool) -> list[Column]:
        """Moves columns that are used together to the smallest row space that holds them all.

        That is a table's or the catalog's only if `at_build`, which says that what follows refuses nothing and reads
        no other row. It can then be computed once, for all the rows of the file.
        """

    def broadcast(self, column: Column) -> Column:
        """From a smaller space to the rows being served."""

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        """In the type that it arrives in, for each of the rows being served."""

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        """Realistic values of a column, for generated rows."""

    def check_keys(self, source: str | None, keys: Array) -> None:
        """Refuse a way of sending `source` under which some known key would be misread."""
