"""Says what became of each item of a catalogue for one user, with `over: candidates` or `over: catalog`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.repository import explanation as names
from gen_ensemble.repository.stages import RANKED, SHORTLIST, SOURCE
from gen_ensemble.runtime.explain.sections import Sections
from gen_ensemble.runtime.explain.walk import Verdict, Walk


class _Ranking:
    def __init__(self, sections: Sections, stage: str, excluded: Array) -> None:
        self.order = sections(stage, names.ORDER)
        self.columns = sections(stage, names.COLUMNS)
        self.conditions = sections(stage, names.LATE_CONDITIONS)
        self._items = self.order["item"]
        self.count = len(self._items)
        self._barred = np.isin(self._items, excluded)
        self.passing = int(
            np.all([~self._barred, *map(self.conditions.__getitem__, self.conditions.names)], axis=0).sum()
        )

    def walk(self, by_score_alone: bool = False) -> Walk:
        order = self.order.without("tier", "alive") if by_score_alone else self.order
        return Walk([(order, np.arange(self.count))], self._barred)

    def row_of(self, item: int) -> int | None:
        return next(map(int, np.flatnonzero(self._items == item)), None)


class _Source:
    def __init__(self, sections: Sections, name: str, excluded: Array) -> None:
        self.name = name
        stage = f"{SOURCE} {name}"
        self._order = order = sections(stage, names.ORDER)
        self._conditions = sections(stage, names.CONDITIONS)
        self._late = sections(stage, names.LATE_CONDITIONS)
        self._liked = order["liked"] if "liked" in order else excluded[:0]
        items = order["item"]
        is_left = order["eligible"][items] & ~np.isin(items, np.append(excluded, self._liked))
        self._items = items[is_left]
        self._values = order["value"][is_left]
        proposed = order["proposed"]
        self.count = int(
            np.all([order["eligible"][proposed], *map(self._late.__getitem__, self._late.names)], axis=0).sum()
        )

    def why_not(self, item: int, asked: int) -> str:
        """`asked` is the item's number among those that were asked about."""
        if failed := self._conditions.failures(asked):
            return f"{self.name} needs {_quoted(failed)}"
        if item in self._liked:
            return f"{self.name} looks for items like this very one"
        for row in np.flatnonzero(self._order["proposed"] == item):
            return f"{self.name} found it at rank {row + 1}, but then needs {_quoted(self._late.failures(row))}"
        for value in self._values[self._items == item]:
            rank = int(((self._values > value) | ((self._values == value) & (self._items < item))).sum()) + 1
            k = int(self._order["k"][0])
            if rank > k:
                return f"{self.name} has it at rank {rank:,}, and stops at {k:,}"
            return f"{self.name} has it at rank {rank:,}, but its approximate index missed it"
        if not len(self._order["item"]):
            return f"{self.name} has nothing to go on for this user"
        return f"{self.name} does not have it"


class ItemFates:
    def __init__(self, sections: Sections, catalog_size: int | None) -> None:
        self._catalog_size = catalog_size
        self._excluded = sections(names.EXCLUDED)
        self._conditions = sections(names.CONDITIONS)
        self._all_excluded = np.unique(
            np.concatenate([np.zeros(0, int), *map(self._excluded.__getitem__, self._excluded.names)])
        )
        self._eligible = sections(names.ELIGIBLE)
        stages = dict.fromkeys(name.rpartition(":")[0] for name in sections.names)
        sources = [stage.removeprefix(f"{SOURCE} ") for stage in stages if stage.startswith(f"{SOURCE} ")]
        self._sources = [_Source(sections, name, self._all_excluded) for name in sources]
        self._shortlist = _Ranking(sections, SHORTLIST, self._all_excluded) if SHORTLIST in stages else None
        self._short_walk = self._shortlist.walk(by_score_alone=True) if self._shortlist else None
        self._last = _Ranking(sections, RANKED, self._all_excluded)
        self._walk = self._last.walk()

    def stages(self) -> dict[str, int]:
        """Returns how many items each stage kept."""
        counts = {"catalogue": self._catalog_size or self._last.count}
        if self._sources:
            eligible = self._eligible[names.ELIGIBLE]
            counts["eligible"] = int(eligible.sum() - eligible[self._all_excluded].sum())
            counts |= {f"{SOURCE} {source.name}": source.count for source in self._sources}
            counts["candidates"] = (self._shortlist or self._last).count
        if self._shortlist:
            counts["shortlisted"] = self._last.count
        if self._last.passing < self._last.count:
            counts["allowed"] = self._last.passing
        return counts | {"ranked": self._walk.ranked_count}

    def details(self, item: int) -> tuple[float | None, dict[str, Any]]:
        """Returns its score, and the columns that it had in the last ranking that it reached."""
        for ranking in filter(None, (self._last, self._shortlist)):
            if (row := ranking.row_of(item)) is not None:
                score = self._walk.score(row) if ranking is self._last else None
                return score, {name: ranking.columns.cell(name, row) for name in ranking.columns.names}
        return None, {}

    def verdict(self, item: int, asked: int) -> Verdict:
        """`asked` is the item's number among those that were asked about."""
        if lists := [name for name in self._excluded.names if item in self._excluded[name]]:
            return Verdict("excluded", f"It is in {' and '.join(lists)}.")
        if failed := self._conditions.failures(asked):
            return _filtered(failed)
        row = self._last.row_of(item)
        if row is not None:
            failed = self._last.conditions.failures(row)
            if not failed and self._shortlist and (short_row := self._shortlist.row_of(item)) is not None:
                failed = self._shortlist.conditions.failures(short_row)
            return _filtered(failed) if failed else self._walk.verdict(row)
        if self._shortlist and self._short_walk and (row := self._shortlist.row_of(item)) is not None:
            if failed := self._shortlist.conditions.failures(row):
                return _filtered(failed)
            rank = self._short_walk.rank(row)
            reason = (
                f"It is number {rank:,} by the shortlist's score, which keeps {self._short_walk.k:,}." if rank else ""
            )
            return Verdict("not_shortlisted", reason or "It has no score for the shortlist.")
        if self._sources:
            reasons = "; ".join(source.why_not(item, asked) for source in self._sources)
            return Verdict("not_retrieved", f"No source proposes it: {reasons}.")
        if "ranked by the model" in self._eligible:
            return Verdict("not_retrieved", f"It is not among the {self._last.count:,} items that the model returns.")
        return Verdict("unknown", "The model has no score for such an item.")


def _filtered(conditions: list[str]) -> Verdict:
    return Verdict("filtered", f"It does not meet {_quoted(conditions)}.")


def _quoted(conditions: list[str]) -> str:
    return " and ".join(f"`{condition}`" for condition in conditions)
