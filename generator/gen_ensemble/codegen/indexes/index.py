"""Defines `Index`, the interface that every kind of vector index offers to `search`, and what is passed to one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import Array

Metric = Literal["dot", "cosine", "l2"]
# No sum of products of numbers up to this size overflows float32.
LARGEST = 1e16
# A filter takes the codes of some items, `[1, items]` int32, and says which each query may have, `[queries, items]`.
Allows = Callable[[Value], Value]


@dataclass(frozen=True)
class Vectors:
    """The vectors of the items that can be proposed, in the catalogue's order. There is at least one."""

    # `[items, width]` float32, all finite. For `cosine` they have length 1, or 0.
    values: Array
    # Each one's row in the catalogue.
    rows: Array
    metric: Metric
    # The int32 code by which an `Allows` filter knows each item. It is None if there is no such filter.
    codes: Array | None = None


@dataclass(frozen=True)
class Excluded:
    """The items that some queries must not get."""

    # These are 1-D and of one length. Each pair is a query's number and a row of the catalogue.
    queries: Value
    rows: Value
    # The largest number of items that any one query excludes, as `[1]`.
    longest: Value


class Index(Protocol):
    @property
    def chunk(self) -> int:
        """Return how many queries to search for at once, which bounds the memory."""

    def nearest(self, queries: Value, k: int, allows: Allows | None, excluded: Excluded | None) -> tuple[Value, Value]:
        """Return similarities and catalogue rows, each `[queries, at most k]`, best first and ties to the earlier row.

        There is at least one query. Their shape says 1 if there is certainly just one.
        A similarity is -inf only where no item that passes the filters is left.
        """

    def all_similarities(self, query: Value) -> tuple[Value, Value]:
        """Return every vector's catalogue row, and its similarity to one query as `[1, vectors]`, for `explain`."""
