"""How rows become requests and responses become rows. Clients need nothing else."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gen_ensemble.columns import OUT, Field

SCORES, ITEM_IDS, COUNT, ROW_INDEX = "scores", "item_ids", "count", "row_index"


@dataclass(frozen=True)
class Output(Field):
    # A column's tensor is NAME__out, because Triton hangs on an output that is named like an input.
    suffix: str = OUT
    # `[results, k]`, of which the first `count` are real.
    ranked: bool = False
    # False for a tensor with several values in each row.
    scalar: bool = True


@dataclass(frozen=True)
class Contract:
    max_rows: int
    inputs: tuple[Field, ...]
    outputs: tuple[Output, ...]
    # Rows that agree in these columns make one result, so they must travel in one request.
    grouped_by: tuple[str, ...] = ()
    top_k: Literal["rows", "catalog"] | None = None
    k: int = 0
    # With `top_k: rows`, the column within whose values rows are ranked.
    ranked_within: str | None = None
