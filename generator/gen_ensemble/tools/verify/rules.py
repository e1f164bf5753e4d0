"""The conditions of `retrieve`, and the columns of items and candidates, computed without our compiler."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import numpy as np

from gen_ensemble.codegen.emit.relation import Retrieval
from gen_ensemble.data.columns import Array
from gen_ensemble.repository.stages import CANDIDATES
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.verify.catalog import Listing
from gen_ensemble.tools.verify.features import ReferenceFeatures
from gen_ensemble.tools.verify.formulas.cells import Cells, truth
from gen_ensemble.tools.verify.formulas.formula import Finder, Formula
from gen_ensemble.tools.verify.raw_columns import StoreAnswers, at_rows, first_of, with_tables
from gen_ensemble.tools.verify.tables import Joiner


class Rules:
    def __init__(
        self,
        retrieval: Retrieval,
        listing: Listing,
        store: StoreAnswers,
        features: ReferenceFeatures,
        computed: Collection[str],
    ) -> None:
        """`computed` names the sources' columns, the shortlist's, and the models' outputs."""
        self.features = features
        self.item_column = listing.column
        self._store = store
        self._size = len(retrieval.catalog.keys)
        self._of_items = set(retrieval.catalog.columns)
        self._late_joiners = [Joiner(table) for table in retrieval.candidates.late.used().values()]
        # An item's live columns are read only once it is a candidate.
        late_columns = (name for name in retrieval.candidates.late_columns if name not in features)
        self._of_candidates = {*computed, *late_columns}

    def split(self, condition: str | None) -> tuple[list[Formula], list[Formula]]:
        """Returns the parts of a condition that apply before a source's `k`, and those that apply after it."""
        if condition is None:
            return [], []
        early, late = [], []
        for part in Formula.parse(condition).conjuncts():
            if self.features.reached(part.names) & self._of_candidates:
                late.append(part)
            else:
                early.append(part.with_fixed(self._of_items))
        return early, late

    def eligible(self, conditions: Sequence[Formula], user: Finder) -> Array:
        """Returns whether each row of the catalogue meets the conditions. `user` gives columns of one row."""
        return all_hold(conditions, self._pair_columns(self.item_column, user), self._size)

    def proposal_columns(self, user: Finder, items: Array, own: Finder) -> Finder:
        """`items` are rows of the catalogue, and `own` gives the source's columns for them."""
        return self._pair_columns(at_rows(self.item_column, items), first_of(own, user))

    def candidate_columns(self, users: Finder, items: Array, tensors: Tensors, computed: Finder) -> Finder:
        """`users` and `computed` have a row for each candidate, and `items` are their rows of the catalogue."""
        live = functools.partial(self._store.column, tensors=tensors, rows=len(items), prefix=f"{CANDIDATES}:")
        of_items = at_rows(self.item_column, items)
        return with_tables(first_of(of_items, live, users, computed), self._late_joiners, self.features)

    def _pair_columns(self, items: Finder, others: Finder) -> Finder:
        def find(name: str) -> Cells | None:
            if name in self._of_items:
                return items(name)
            return self.features.compute(name, cached) if name in self.features.formulas else others(name)

        cached = functools.cache(find)
        return cached


def all_hold(conditions: Sequence[Formula], find: Finder, count: int) -> Array:
    holds = np.ones(count, bool)
    for condition in conditions:
        holds &= truth(condition(find))
    return holds
