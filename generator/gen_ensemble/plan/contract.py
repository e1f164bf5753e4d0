"""How rows become requests and responses become rows. Clients need nothing else."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gen_ensemble.columns import OUT, Field

SCORES, ITEM_IDS, COUNT, ROW_INDEX = "scores", "item_ids", "count", "row_index"
# At the repository's root, with `over: catalog`: every item that can be returned.
CATALOG = "catalog.arrow"
# From the first step, and not in the response: how many of the request's rows went into the results.
KEPT_ROWS = "aside:kept_rows"
# Likewise: the request row that each row stands for, where some are dropped or grouped.
PLACES = "aside:places"


@dataclass(frozen=True)
class Output(Field):
    # A column's tensor is NAME__out, because Triton hangs on an output that is named like an input.
    suffix: str = OUT
    # `[results, k]`, of which the first `count` are real.
    ranked: bool = False
    # False for a tensor with several values in each row.
    scalar: bool = True


@dataclass(frozen=True)
class Cohesion:
    """Which rows must travel in one request."""

    # Rows that agree in these columns make one result.
    grouped_by: tuple[str, ...] = ()
    # A row reads rows up to this far away, if they agree with it in `partitioned_by`.
    reach: int = 0
    partitioned_by: tuple[str, ...] = ()
    # All the rows of a request have the same value in these columns.
    shared: tuple[str, ...] = ()
    # Rows affect each other in a way that the fields above cannot tell.
    indivisible: bool = False


@dataclass(frozen=True)
class Contract:
    max_rows: int
    inputs: tuple[Field, ...]
    outputs: tuple[Output, ...]
    cohesion: Cohesion = Cohesion()
    top_k: Literal["rows", "catalog"] | None = None
    k: int = 0
    # With `top_k: rows`, the column within whose values rows are ranked.
    ranked_within: str | None = None
    item: str | None = None
    # The columns that put a group's rows in order. None if the workflow computes one.
    ordered_by: tuple[str, ...] | None = ()
