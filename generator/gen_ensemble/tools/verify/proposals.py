"""What a source should propose to one user, in plain NumPy. It shares no code with the graphs that propose."""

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
    # For every row: whether the filters leave it to this user, and its id.
    eligible: Array
    ids: Array
    # Whether anything reads the source's ranks, so that the order of the items counts.
    is_ordered: bool = False

    def named(self, rows: Array) -> str:
        return str(self.ids[rows[:10]].tolist())


def from_list(served: Proposed, listed: Array, k: int | None) -> Wrong | None:
    """`listed` are distinct rows, in the order in which they are proposed."""
    expected = listed[served.eligible[listed]][:k]
    # In a repository of format 2, a list's repeats may last until the sources are united.
    if not np.array_equal(np.unique(served.items), np.sort(expected)):
        return "item", served.named(served.items), served.named(expected)
    if served.is_ordered and not np.array_equal(served.items, expected):
        return "rank", served.named(served.items), served.named(expected)
    return None


def wrong_similarity(served: Proposed, true: Array, slack: Array) -> Wrong | None:
    """`true` has each row's similarity, and `slack` how far rounding may move that."""
    if served.similarities is None:
        return None
    items = served.items
    is_close = (served.similarities == true[items]) | (np.abs(served.similarities - true[items]) <= slack[items])
    for at in np.flatnonzero(~is_close)[:1]:
        return "similarity", f"{served.similarities[at]} for {served.named(items[[at]])}", str(true[items[at]])
    return None


def from_similarities(
    served: Proposed, true: Array, slack: Array, k: int, exact: bool = True
) -> tuple[Wrong | None, float | None]:
    """Returns any fault, and the share of the best `k` that were proposed. `true` is NaN for an item without one."""
    items = served.items
    left = served.eligible & ~np.isnan(true)
    if not left[items].all():
        return (
            "item",
            served.named(items[~left[items]]),
            "only items that have a similarity and pass the filters",
        ), None
    if len(items) > min(k, len(np.unique(items))):
        return ("item", f"{len(items)} items", f"at most {k}, each once"), None
    best = np.flatnonzero(left)
    if (wrong := wrong_similarity(served, true, slack)) or not len(best):
        return wrong, None
    if len(best) > k:
        best = best[np.argpartition(-true[best], k)[:k]]
    lowest = true - slack
    highest = true + slack
    # A near tie at the cut-off may go either way.
    earned = highest[items] >= lowest[best].min()
    recall = earned.sum() / len(best)
    missed = np.setdiff1d(best, items)
    beaten = lowest[missed] > highest[items].min(initial=np.inf)
    if exact and (len(items) < len(best) or beaten.any() or not earned.all()):
        ours, theirs = (rows[np.argsort(-true[rows])] for rows in (np.setdiff1d(items, best), missed))
        served_text = f"{served.named(ours)}, with the similarities {true[ours[:10]].tolist()}"
        return ("item", served_text, f"{served.named(theirs)}, with {true[theirs[:10]].tolist()}"), recall
    # An approximate search may miss the nearest items, but it probes on until it has enough.
    if len(items) < len(best):
        return ("item", f"{len(items)} items", f"{len(best)}, since at least so many pass the filters"), recall
    if served.is_ordered and (lowest[items[1:]] > highest[items[:-1]]).any():
        return ("rank", served.named(items), served.named(items[np.argsort(-true[items], kind="stable")])), recall
    return None, recall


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

    def mean_of(self, liked: Array) -> Array:
        """Returns the mean of those of the items that have a vector, or an empty query if none has."""
        vectors = self.vectors[np.isin(self.rows, liked)]
        return vectors.mean(axis=0, dtype=np.float64).astype(np.float32) if len(vectors) else np.empty(0)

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

    def _unusable(self, query: Array) -> str | None:
        if len(query) != self.vectors.shape[1]:
            return f"holds {len(query)} numbers"
        if not (np.abs(query) <= LARGEST).all():
            return "is not finite"
        return "is all zeros" if self.metric != "l2" and not query.any() else None

    def judge(self, served: Proposed, query: Array) -> Wrong | None:
        if reason := self._unusable(query):
            return (
                ("item", served.named(served.items), f"none, since the query {reason}") if len(served.items) else None
            )
        true = np.full(len(served.ids), np.nan)
        slack = np.zeros(len(served.ids))
        true[self.rows], slack[self.rows] = self._similarities(query)
        wrong, recall = from_similarities(served, true, slack, self.k, self.exact)
        if recall is not None:
            self.recalls.append(recall)
        return wrong


@dataclass(frozen=True)
class NeighborJudge:
    """It has a value for each pair of the file."""

    items: Array
    neighbors: Array
    scores: Array
    k: int
    # Rounding, as a share of the sum of the scores' sizes.
    tolerance: float

    def judge(self, served: Proposed, liked: Array) -> Wrong | None:
        own = np.isin(self.items, liked)
        counts, sums, sizes = (
            np.bincount(self.neighbors[own], weights, len(served.ids))
            for weights in (None, self.scores[own], np.abs(self.scores[own]))
        )
        return from_similarities(served, np.where(counts > 0, sums, np.nan), sizes * self.tolerance, self.k)[0]


class SortJudge:
    def __init__(self, values: Array, is_null: Array, k: int, tolerance: float) -> None:
        """The values are the catalogue's. Without a tolerance, even a tie must go to the earlier row."""
        self._k = k
        self._is_exact = not tolerance
        self._true = np.where(is_null, np.nan, values.astype(np.float64))
        self._slack = np.nan_to_num(np.abs(self._true), posinf=0) * tolerance
        rows = np.flatnonzero(~is_null)
        levels = np.unique(values[rows], return_inverse=True)[1]
        self._order = rows[np.argsort(-levels, kind="stable")]

    def judge(self, served: Proposed) -> Wrong | None:
        if self._is_exact:
            return from_list(served, self._order, self._k) or wrong_similarity(served, self._true, self._slack)
        return from_similarities(served, self._true, self._slack, self._k)[0]
