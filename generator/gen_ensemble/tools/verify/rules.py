"""`retrieve.where` and the columns of candidates, computed without our compiler."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from gen_ensemble.codegen.emit.relation import Retrieval
from gen_ensemble.data.columns import Array
from gen_ensemble.repository.stages import CANDIDATES
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.verify.catalog import Listing
from gen_ensemble.tools.verify.formulas.cells import Cells, truth
from gen_ensemble.tools.verify.formulas.formula import Finder, Formula
from gen_ensemble.tools.verify.raw_columns import StoreAnswers, at_rows, first_of, stored_cells, with_tables
from gen_ensemble.tools.verify.tables import Joiner


class Rules:
    def __init__(self, where: str | None, retrieval: Retrieval, listing: Listing, store: StoreAnswers) -> None:
        self._listing = listing
        self._store = store
        self._size = len(retrieval.catalog.keys)
        self._item_column = functools.cache(self._read_item_column)
        self._late_joiners = [Joiner(table) for table in retrieval.candidates.late.used().values()]
        conditions = list(Formula.parse(where, fixed=listing.names).conjuncts()) if where else []
        # An item's live columns are read only once it is a candidate.
        self._late = [part for part in conditions if part.names & set(retrieval.candidates.late_columns)]
        self._early = [part for part in conditions if part not in self._late]

    def _read_item_column(self, name: str) -> Cells | None:
        if name not in self._listing.names:
            return None
        return stored_cells(self._listing.at(name, np.arange(self._size)), self._listing.field(name))

    def eligible(self, user: Finder) -> Array:
        """By row of the catalogue: whether a source may propose it. `user` gives columns of one row."""
        return _all_hold(self._early, first_of(self._item_column, user), self._size)

    def may_rank(self, candidates: Finder, count: int) -> Array:
        return _all_hold(self._late, candidates, count)

    def candidate_columns(self, users: Finder, items: Array, tensors: Tensors) -> Finder:
        """`users` has a row for each candidate, and `items` are their rows of the catalogue."""

        def live(name: str) -> Cells | None:
            return self._store.column(name, tensors, len(items), f"{CANDIDATES}:")

        return with_tables(first_of(at_rows(self._item_column, items), live, users), self._late_joiners)


def _all_hold(conditions: Sequence[Formula], find: Finder, count: int) -> Array:
    holds = np.ones(count, bool)
    for condition in conditions:
        holds &= truth(condition(find))
    return holds
