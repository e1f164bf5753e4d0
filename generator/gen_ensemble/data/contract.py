"""How rows become requests and responses become rows. Clients need nothing else."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gen_ensemble.data.columns import OUT, Field

# A JavaScript number holds every integer up to this.
LARGEST_SAFE_INTEGER = 2**53
SCORES = "scores"
ITEM_IDS = "item_ids"
COUNT = "count"
ROW_INDEX = "row_index"
# With `over: candidates`, for monitoring: how many of a result's items are fallbacks, and how many of the user's
# keys a table or a vocabulary lacks.
FALLBACK_COUNT = "count__fallback"
UNKNOWN_KEY_COUNT = "count__unknown_keys"
# The suffix of a response's flat lists of the rows that could win, and the names that only those have.
CONTENDERS = "__contenders"
PRIORITY = "top_k:priority"
CAPPED = "max_per:"
# At the repository's root, with `over: catalog` or `candidates`: every item that can be returned.
CATALOG = "catalog.arrow"
# Ends the message of a refusal that fewer rows would not get.
SPLIT_IT = "; split it"
# A step's output with this prefix is not in the response.
ASIDE = "aside:"
# How many of the request's rows went into the results.
KEPT_ROWS = f"{ASIDE}kept_rows"
# The request row that each row stands for, where some are dropped or grouped.
PLACES = f"{ASIDE}places"
# Added by a client: the number of the release that answered.
RELEASE = f"{ASIDE}release"


@dataclass(frozen=True)
class Output(Field):
    # A column's tensor is NAME__out, because Triton hangs on an output that is named like an input.
    suffix: str = OUT
    # `[results, k]`, of which the first `count` are real. Of lists, there are that many, and the others are empty.
    ranked: bool = False
    # False for a tensor with several values in each row.
    scalar: bool = True


@dataclass(frozen=True)
class BatchingConstraints:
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
    # The most results in a request. 0 is no limit.
    max_results: int = 0

    @property
    def combines_rows(self) -> bool:
        """Tells whether a result may depend on more than one row."""
        return bool(self.grouped_by or self.reach or self.indivisible)


@dataclass(frozen=True)
class Merge:
    """The answers of several requests rank rows of the same groups, and are merged by taking the best again."""

    k: int
    # The column within whose values rows are ranked. None for one ranking of them all.
    within: str | None = None
    # By column: how many rows of one value a result may hold.
    caps: dict[str, int] = field(default_factory=dict)
    # What to merge in place of the ranked outputs, where those do not tell who wins.
    contenders: tuple[Output, ...] = ()


@dataclass(frozen=True)
class Live:
    """A table that is read from a feature store."""

    name: str
    fields: tuple[Field, ...]
    # Whether it is read for the request's rows, which may then bring its columns themselves when scored in process.
    by_row: bool


@dataclass(frozen=True)
class Contract:
    max_rows: int
    inputs: tuple[Field, ...]
    outputs: tuple[Output, ...]
    # How rows may be split into requests, and their answers put together. Without `merge`, they follow each other.
    cohesion: BatchingConstraints = BatchingConstraints()
    merge: Merge | None = None
    top_k: Literal["rows", "catalog", "candidates"] | None = None
    k: int = 0
    item: str | None = None
    # The columns that put a group's rows in order. None if the workflow computes one.
    ordered_by: tuple[str, ...] | None = ()
    live: tuple[Live, ...] = ()
    # By column that the repository holds: the table that it came from. A request cannot override these.
    packaged: dict[str, str] = field(default_factory=dict)
    # The response's counts for monitoring, which are no columns of a result.
    monitored: tuple[Output, ...] = ()
    # Whether an item's id is an integer that JavaScript would round. None where the items are not known.
    has_large_ids: bool | None = None
    # The most characters in a text and elements in a list. None where no input is one, or the build did not say.
    max_text_length: int | None = None
    max_list_length: int | None = None

    @property
    def ranked_within(self) -> str | None:
        return self.merge.within if self.merge else None
