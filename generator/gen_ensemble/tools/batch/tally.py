"""The running metrics of all the users, and of each slice of them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.data.grouping import group_rows
from gen_ensemble.errors import SpecError
from gen_ensemble.tools.batch.auc import Auc
from gen_ensemble.tools.batch.bootstrap import Mean, Statistic, buckets_of

_MOST_SLICES = 100


@dataclass
class Tally:
    # How many users it is about, or for clicks how many rows.
    size: int = 0
    means: dict[str, Mean] = field(default_factory=lambda: defaultdict(Mean))
    auc: Auc = field(default_factory=Auc)

    def statistics(self, names: Sequence[str]) -> dict[str, Statistic]:
        """Returns those of the named ones that are defined here."""
        named: dict[str, Statistic] = {name: self.auc if name == "auc" else self.means[name] for name in names}
        return {name: statistic for name, statistic in named.items() if not math.isnan(statistic.value())}


class Tallies:
    def __init__(self, by: Sequence[str] = ()) -> None:
        self.overall = Tally()
        # By column, and then by its value.
        self.slices: dict[str, dict[Any, Tally]] = {column: defaultdict(Tally) for column in by}

    def of(self, rows: pa.Table) -> Iterator[tuple[Tally, Array]]:
        """Yields each tally that any of the rows belong to, with their indices in ascending order."""
        yield self.overall, np.arange(len(rows))
        for column, tallies in self.slices.items():
            order, cuts = group_rows(rows, [column])
            values = rows[column].take(order[cuts[:-1]]).to_pylist()
            for value, indices in zip(values, np.split(order, cuts[1:-1]), strict=False):
                is_nan = value != value
                yield tallies[None if is_nan else value], indices
                if len(tallies) > _MOST_SLICES:
                    cause = f"{column} has more than {_MOST_SLICES} values"
                    raise SpecError(cause, "Add a column that puts them into bands, and name that.", where="--by")

    def count(self, rows: pa.Table) -> None:
        for tally, indices in self.of(rows):
            tally.size += len(indices)

    def add(self, rows: pa.Table, users: Array, sums: Mapping[str, Array], counts: Array | None = None) -> None:
        """`users` has the number of each row's user, and the other arguments are as for `Mean.add`."""
        buckets = buckets_of(users)
        for tally, indices in self.of(rows):
            for name, values in sums.items():
                tally.means[name].add(buckets[indices], values[indices], None if counts is None else counts[indices])


def check_slices(rows: pa.Table, user_keys: Sequence[str], by: Sequence[str]) -> None:
    """A ranking is measured as a whole, so all the rows of a user must lie in one slice."""
    for column in by:
        if len(group_rows(rows, [*user_keys, column])[1]) > len(group_rows(rows, user_keys)[1]):
            raise SpecError(
                f"{column} differs among the rows of one user or group, whose ranking cannot be in two slices",
                "Name a column that describes the user. If these are different users, tell them apart with --group.",
                where="--by",
            )
