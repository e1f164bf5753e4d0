"""What a search needs of the items' vectors, however they are arranged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from gen_ensemble.columns import Array
from gen_ensemble.graph.builder import Value

Metric = Literal["dot", "cosine", "l2"]
# No sum of products of numbers up to this size overflows float32.
LARGEST = 1e16
# Takes the codes of some items, `[1 or queries, items]` int32, and says which each query may have, `[queries, items]`.
Allows = Callable[[Value], Value]


@dataclass(frozen=True)
class Vectors:
    """Those of the items that can be proposed, in the catalogue's order. There is at least one."""

    # `[items, width]` float32, all finite. For `cosine` they have length 1, or 0.
    values: Array
    # Each one's row in the catalogue.
    rows: Array
    metric: Metric
    # What a filter that reads the request knows each one by, as int32. None if there is no such filter.
    codes: Array | None = None


class Index(Protocol):
    @property
    def chunk(self) -> int:
        """How many queries to search for at once, which bounds the memory."""

    def nearest(self, queries: Value, count: Value, allows: Allows | None) -> tuple[Value, Value]:
        """Similarities and catalogue rows, each `[queries, at most count]`, best first and ties to the earlier row.

        There is at least one query. `count` has the shape `[1]`. A place that no allowed item fills has -inf.
        """
