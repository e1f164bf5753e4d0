"""What users are shown, right or wrong: how much of the catalogue, and how often nothing or a fallback."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import ITEM_IDS, PRIORITY
from gen_ensemble.data.source import NUMBER
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.repository.stages import RANKED, Stage
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.batch.ranking_metrics import at_each
from gen_ensemble.tools.batch.tally import Tallies

# In the results: the catalogue's rows of a user's candidates that can be returned only as fallbacks.
FALLBACKS = "__gen_ensemble_fallbacks__"
_PLACEMENT = ("pinned_at", "fallback_order", "competes", PRIORITY)


def fallback_stage(manifest: Manifest) -> dict[str, Stage]:
    """Returns the columns that tell which candidates are fallbacks, if the pipeline has any."""
    for stage in manifest.stages or ():
        if stage.name == RANKED and all(name in stage.columns for name in _PLACEMENT):
            return {FALLBACKS: Stage(RANKED, {name: stage.columns[name] for name in ("user", "item", *_PLACEMENT)})}
    return {}


def is_fallback(ranked: Mapping[str, Tensors]) -> Array:
    """An item of a fallback source is no fallback if it is pinned, or if it ranks on its own score."""
    pinned_at, fallback_order, competes, priority = (ranked[name]["values"].ravel() for name in _PLACEMENT)
    ranks = competes & (priority > -np.inf)
    return (fallback_order > 0) & (pinned_at == 0) & ~ranks


def share_names(manifest: Manifest, cutoffs: Sequence[int]) -> list[str]:
    return ["empty", *at_each(["fallback"] if fallback_stage(manifest) else [], cutoffs)]


class Shown:
    def __init__(self, manifest: Manifest, cutoffs: Sequence[int], catalog: pa.Array | None) -> None:
        self._cutoffs = cutoffs
        self._catalog = catalog
        self._has_fallbacks = bool(fallback_stage(manifest))
        # For each item of the catalogue, the best rank that it got for any user.
        self._best_ranks = np.full(0 if catalog is None else len(catalog), np.inf)

    def add(self, users: pa.Table, results: pa.Table, tallies: Tallies) -> None:
        numbers = users[NUMBER].to_numpy()
        lengths, items = _flattened(results[ITEM_IDS])
        tallies.add(users, numbers, {"empty": lengths == 0})
        if self._catalog is None:
            return
        owners = np.repeat(np.arange(len(users)), lengths)
        ranks = np.arange(len(owners)) - np.searchsorted(owners, owners) + 1
        rows = pc.index_in(items, self._catalog.cast(items.type)).fill_null(-1).to_numpy()
        np.minimum.at(self._best_ranks, rows[rows >= 0], ranks[rows >= 0])
        if not self._has_fallbacks:
            return
        fallback_counts, fallback_rows = _flattened(results[FALLBACKS])
        fallback_owners = np.repeat(np.arange(len(users)), fallback_counts)
        size = len(self._catalog)
        fell_back = np.isin(owners * size + rows, fallback_owners * size + fallback_rows.to_numpy())
        for k in self._cutoffs:
            fallbacks = np.bincount(owners, fell_back & (ranks <= k), len(users))
            tallies.add(users, numbers, {f"fallback@{k}": fallbacks}, np.minimum(lengths, k))

    def coverage(self) -> dict[str, float]:
        if self._catalog is None:
            return {}
        return {f"coverage@{k}": float(np.mean(self._best_ranks <= k)) for k in self._cutoffs}


def _flattened(lists: pa.ChunkedArray) -> tuple[Array, pa.Array]:
    """Returns the length of each list, and all their elements."""
    return pc.list_value_length(lists).fill_null(0).to_numpy(), lists.combine_chunks().flatten()
