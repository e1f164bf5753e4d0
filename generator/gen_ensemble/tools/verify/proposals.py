"""What a source should propose to one user, in plain NumPy. It shares no code with the graphs that search."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from gen_ensemble.codegen.indexes.index import LARGEST, Metric
from gen_ensemble.data.columns import Array

# A column, and what was served and expected.
Wrong = tuple[str, str, str]


@dataclass(frozen=True)
class Proposed:
    """Items go by their rows of the catalogue."""

    items: Array
    # Unless nothing in the repository reads them.
    similarities: Array | None
    # For every row: whether `exclude` and `where` leave it to this user, and its id.
    eligible: Array
    ids: Array

    def named(self, rows: Array) -> str:
        return str(self.ids[rows[:10]].tolist())


def from_list(served: Proposed, listed: list[int], k: int | None) -> Wrong | None:
    expected = np.array([row for row in dict.fromkeys(listed) if served.eligible[row]][:k], int)
    if np.array_equal(np.unique(served.items), np.sort(expected)):
        return None
    return "item", served.named(served.items), served.named(expected)


@dataclass
class SearchJudge:
    rows: Array
    vectors: Array
    metric: Metric
    k: int
    exact: bool
    # Rounding, as a share of the largest that a similarity of such vectors could be.
    tolerance: float
    # For each user so far: the share of the true nearest that were proposed.
    recalls: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._lengths = np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors, dtype=np.float64))

    def _similarities(self, query: Array) -> tuple[Array, Array]:
        """Returns the similarities, and how far each may be off."""
        query = query.astype(np.float64)
        dots = np.einsum("ij,j->i", self.vectors, query)
        length = np.linalg.norm(query)
        if self.metric == "l2":
            return 2 * dots - self._lengths**2 - length**2, self.tolerance * (self._lengths + length) ** 2
        scales = self._lengths * length
        if self.metric == "cosine":
            return dots / np.where(scales > 0, scales, 1), np.full(len(dots), self.tolerance)
        return dots, self.tolerance * scales

    def judge(self, served: Proposed, query: Array) -> Wrong | None:
        items = served.items
        if not (np.abs(query) <= LARGEST).all():
            return ("item", served.named(items), "none, since the query is not finite") if len(items) else None
        true = np.full(len(served.ids), np.nan)
        slack = np.zeros(len(served.ids))
        true[self.rows], slack[self.rows] = self._similarities(query)
        left = served.eligible & ~np.isnan(true)
        if not left[items].all():
            return "item", served.named(items[~left[items]]), "only items that have a vector and pass the filters"
        if len(items) > min(self.k, len(np.unique(items))):
            return "item", f"{len(items)} items", f"at most {self.k}, each once"
        if served.similarities is not None:
            for at in np.flatnonzero(~(np.abs(served.similarities - true[items]) <= slack[items]))[:1]:
                return "similarity", f"{served.similarities[at]} for {served.named(items[[at]])}", str(true[items[at]])
        best = np.flatnonzero(left)
        if not len(best):
            return None
        if len(best) > self.k:
            best = best[np.argpartition(-true[best], self.k)[: self.k]]
        # A near tie at the cut-off may go either way.
        earned = true[items] + slack[items] >= (true - slack)[best].min()
        self.recalls.append(earned.sum() / len(best))
        missed = np.setdiff1d(best, items)
        beaten = (true - slack)[missed] > (true + slack)[items].min(initial=np.inf)
        if self.exact and (len(items) < len(best) or beaten.any() or not earned.all()):
            ours, theirs = (rows[np.argsort(-true[rows])] for rows in (np.setdiff1d(items, best), missed))
            return (
                "item",
                f"{served.named(ours)}, with the similarities {true[ours[:10]].tolist()}",
                f"{served.named(theirs)}, with {true[theirs[:10]].tolist()}",
            )
        # An approximate search may miss the nearest items, but it probes on until it has enough.
        if len(items) < len(best):
            return "item", f"{len(items)} items", f"{len(best)}, since at least so many pass the filters"
        return None
