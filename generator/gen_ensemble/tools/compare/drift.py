"""Running sums of how far paired results lie apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import SCORES
from gen_ensemble.tools.compare.matching import common_type


def _is_list(array: pa.Array) -> bool:
    return bool(pa.types.is_list(array.type))


def _lengths(array: pa.Array) -> Array:
    return np.asarray(pc.list_value_length(array).fill_null(0))


def _as_floats(array: pa.Array) -> Array:
    """A pinned or fallback item that has no score is sent with the lowest float, which would swamp a mean."""
    values = array.to_numpy(zero_copy_only=False)
    return np.where(values == np.finfo(values.dtype).min, np.nan, values).astype(np.float64)


@dataclass
class Drift:
    """Of one output. A list counts by its elements."""

    is_float: bool
    values: int = 0
    changed: int = 0
    # Numbers that face a null, NaN or infinity, and lists that face one of another length.
    incomparable: int = 0
    # Of those, the finite numbers of OLD.
    lost: int = 0
    # Of the incomparable values, the lists.
    other_length: int = 0
    finite: int = 0
    old: float = 0
    new: float = 0
    distance: float = 0
    largest: float = 0

    def add(self, old: pa.Array, new: pa.Array) -> None:
        while _is_list(old) and _is_list(new):
            same_length = _lengths(old) == _lengths(new)
            self._add_incomparable_lists(int((~same_length).sum()))
            old, new = (lists.filter(pa.array(same_length)).flatten() for lists in (old, new))
        if _is_list(old) or _is_list(new):
            self._add_incomparable_lists(len(old))
            return
        self.values += len(old)
        if not self.is_float:
            old, new = (values.cast(common_type(old.type, new.type), safe=False) for values in (old, new))
            differs = pc.coalesce(pc.not_equal(old, new), pc.xor(old.is_null(), new.is_null()))
            self.changed += differs.true_count
            return
        before, after = _as_floats(old), _as_floats(new)
        changed = (before != after) & ~(np.isnan(before) & np.isnan(after))
        finite = np.isfinite(before) & np.isfinite(after)
        distances = np.abs(before[finite] - after[finite])
        self.changed += int(changed.sum())
        self.incomparable += int((changed & ~finite).sum())
        self.lost += int((np.isfinite(before) & ~finite).sum())
        self.finite += len(distances)
        self.old += float(before[finite].sum())
        self.new += float(after[finite].sum())
        self.distance += float(distances.sum())
        self.largest = max(self.largest, float(distances.max(initial=0)))

    def _add_incomparable_lists(self, count: int) -> None:
        self.values += count
        self.changed += count
        self.incomparable += count
        self.other_length += count

    def summary(self) -> dict[str, Any]:
        counts = {"values": self.values, "changed": share(self.changed, self.values), "incomparable": self.incomparable}
        if not self.is_float:
            return counts
        return counts | {
            "lost": share(self.lost, self.values),
            "old_mean": share(self.old, self.finite),
            "new_mean": share(self.new, self.finite),
            "mean_drift": share(self.distance, self.finite),
            "max_drift": self.largest if self.finite else None,
        }


@dataclass
class Overlap:
    """Of the first `k` places of rankings, whose entries are named by `column`."""

    column: str
    k: int
    # By ranked output: its drift over the items that both rank.
    drifts: dict[str, Drift]
    rankings: int = 0
    shared: float = 0
    same_first: int = 0
    identical: int = 0
    # How many of NEW's rankings have an item.
    new_filled: int = 0

    def add(self, old: pa.Table, new: pa.Table) -> None:
        item_type = common_type(*(results[self.column].type.value_type for results in (old, new)))
        entries = [self._entries(results, item_type) for results in (old, new)]
        both = entries[0].join(entries[1], ["ranking", "item", "null", "repeat"], join_type="inner", right_suffix="'")
        both = both.sort_by([("ranking", "ascending"), ("position", "ascending")])  # sums then round alike in every run
        rankings = both["ranking"].to_numpy()
        positions = both["position"].to_numpy()
        stays = positions == both["position'"].to_numpy()
        longest = np.maximum(*(np.bincount(side["ranking"].to_numpy(), minlength=len(old)) for side in entries))
        empty = int((longest == 0).sum())  # two empty rankings agree
        self.rankings += len(old)
        self.new_filled += int(np.count_nonzero(_lengths(new[SCORES].combine_chunks())))
        self.shared += float((np.bincount(rankings, minlength=len(old)) / np.maximum(longest, 1)).sum()) + empty
        self.same_first += int((stays & (positions == 0)).sum()) + empty
        self.identical += int((np.bincount(rankings[stays], minlength=len(old)) == longest).sum())
        for name, drift in self.drifts.items():
            before = old[name].combine_chunks().flatten().take(both["entry"].to_numpy())
            after = new[name].combine_chunks().flatten().take(both["entry'"].to_numpy())
            drift.add(before, after)

    def _entries(self, results: pa.Table, item_type: pa.DataType) -> pa.Table:
        items = results[self.column].combine_chunks()
        rankings = np.repeat(np.arange(len(items)), _lengths(items))
        positions = np.arange(len(rankings)) - np.searchsorted(rankings, rankings)
        items = items.flatten().cast(item_type, safe=False)
        # A join matches no null, and an item that is ranked twice would match four times.
        codes = items.dictionary_encode(null_encoding="encode").indices.to_numpy()
        pairs = rankings * (len(codes) + 1) + codes
        order = np.argsort(pairs, kind="stable")
        repeats = np.zeros(len(pairs), np.int64)
        repeats[order] = np.arange(len(pairs)) - np.searchsorted(pairs[order], pairs[order])
        columns = {"ranking": rankings, "position": positions, "repeat": repeats, "entry": np.arange(len(pairs))}
        columns |= {"item": items.fill_null(pa.scalar(0).cast(item_type)), "null": items.is_null()}
        return pa.table(columns).filter(pa.array(positions < self.k))

    def summary(self, unmatched: int) -> dict[str, Any]:
        """A ranking that only one side gives shares nothing."""
        total = self.rankings + unmatched
        shares = {"overlap": self.shared, "same_first": self.same_first, "identical": self.identical}
        return {"k": self.k, "by": self.column, "rankings": total, "new_filled": self.new_filled} | {
            name: share(count, total) for name, count in shares.items()
        }


def share(part: float, whole: int) -> float | None:
    return part / whole if whole else None
