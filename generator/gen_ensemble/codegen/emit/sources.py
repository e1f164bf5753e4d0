"""Emits the sources that need no vectors, and holds what all sources share. Each proposes only eligible pairs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.eligibility import Eligibility
from gen_ensemble.codegen.emit.id_lists import IdLists
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.compile import compile_tree
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.exact import Exact
from gen_ensemble.codegen.indexes.index import Vectors
from gen_ensemble.codegen.indexes.pairs import Pairs, union
from gen_ensemble.codegen.indexes.search import search
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.membership import is_among
from gen_ensemble.codegen.kernels.segments import sort_order
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT32, INT64, STRING, Array, TypeHint
from gen_ensemble.errors import Key, SpecError, suggest
from gen_ensemble.ir import plan
from gen_ensemble.ir.artifacts import Metric
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.formulas import formula
from gen_ensemble.ir.expressions.tree import BUILT_IN, Reference


@dataclass(frozen=True)
class EligiblePairs:
    """The pairs that a source may pick from. They are never listed."""

    users: RowSpace
    max_users: int
    catalog: Catalog
    lists: IdLists
    eligibility: Eligibility
    excluded: Pairs | None
    # The same, by the list column that names them.
    excluded_by: Mapping[str, Pairs]

    def listed(self, column: str, key: Key) -> Pairs:
        return self.lists.pairs(self.lists.read(column, key), self.users)

    def without_liked(self, column: str, source_key: Key) -> tuple[Pairs, EligiblePairs]:
        """Returns each user's distinct items in a `like` column, and the pairs that are eligible beside those."""
        liked = union([self.listed(column, (*source_key, "like"))])[0]
        return liked, replace(self, excluded=union([self.excluded, liked])[0] if self.excluded else liked)


@dataclass(frozen=True)
class Proposals:
    # Each user's are distinct, and the best come first.
    pairs: Pairs
    # Whether `k` may leave eligible items out.
    is_cut_short: bool
    # For `explain`: every item that it could propose to the asked user, and a value that is larger for a better one.
    preference: tuple[Value, Value]
    # A list has none of these, and only a search has vectors.
    similarity: Value | None = None
    searched_items: int | None = None
    original_vectors: Callable[[], tuple[Array, Array, Metric]] | None = None
    liked: Pairs | None = None


@dataclass(frozen=True)
class SourceTrace:
    """What `explain` needs of a source. `proposed` is from before any condition that applies after `k`."""

    node: plan.CandidateSource
    eligible: EligiblePairs
    proposed: Proposals
    # By the text of each such condition, whether each proposal meets it.
    verdicts: Mapping[str, Value]


def emit_unnest(context: EmitContext, node: plan.Unnest, eligible: EligiblePairs) -> Proposals:
    mask = eligible.eligibility.eligible_mask
    pairs = eligible.listed(node.column, (*node.key, "column"))
    listed = pairs.where(pairs.users.equals(context.asked_user)).distinct()
    preference = listed.items, listed.ranks * -1
    if not mask.all():
        pairs = pairs.where(pairs.items.graph.constant(mask).take(pairs.items))
    if holds := eligible.eligibility.holds(pairs.users, pairs.items):
        pairs = pairs.where(holds)
    pairs = pairs.without(eligible.excluded) if eligible.excluded else pairs.distinct()
    if node.k is None:
        return Proposals(pairs, False, preference)
    return Proposals(pairs.where(pairs.ranks <= node.k), bool(node.k < mask.sum()), preference)


def emit_neighbors(context: EmitContext, node: plan.Neighbors, eligible: EligiblePairs) -> Proposals:
    graph = context.graph
    mask = eligible.eligibility.eligible_mask
    stored = node.file.load(eligible.catalog.keys)
    context.notes += stored.notes
    is_kept = mask[stored.neighbors] & (stored.neighbors != stored.items)
    if not is_kept.any():
        raise SpecError("`where` leaves none of its items", "Remove the source, or change `where`.", key=node.key)
    offsets = graph.constant(np.searchsorted(stored.items[is_kept], np.arange(len(mask) + 1)), INT64)

    liked, eligible = eligible.without_liked(node.like, node.key)
    starts = offsets.take(liked.items)
    cells, cell_offsets = ragged.spans(starts, offsets.take(liked.items + 1) - starts)
    neighbors = graph.constant(stored.neighbors[is_kept], INT32).op("GatherElements", cells).cast(INT64)
    pairs, (positions,) = union([Pairs(liked.users.take(ragged.owners(cell_offsets)), neighbors)])
    scores = graph.constant(stored.scores[is_kept]).op("GatherElements", cells)
    sums = ragged.scatter(pairs.users.size(), positions, scores, "add")

    assert eligible.excluded
    passes = ~is_among(pairs.codes, eligible.excluded.codes)
    if holds := eligible.eligibility.holds(pairs.users, pairs.items):
        passes &= holds
    # The pairs are in the catalog's order, and both sorts are stable, so ties go to the earlier row.
    order = sort_order(sums, descending=True)
    order = order.compress(passes.take(order))
    order = order.take(sort_order(pairs.users.take(order)))
    order = order.compress(pairs.take(order).ranks <= node.k)
    item_count = len(np.unique(stored.neighbors[is_kept]))
    is_asked = pairs.users.equals(context.asked_user)
    preference = pairs.items.compress(is_asked), sums.compress(is_asked)
    similarity = sums.take(order).shaped(-1)
    return Proposals(pairs.take(order), node.k < item_count, preference, similarity, item_count, liked=liked)


def emit_sort(context: EmitContext, node: plan.Sort, eligible: EligiblePairs) -> Proposals:
    graph = context.graph
    values, is_null = _sort_values(node, eligible.catalog)
    rows = np.flatnonzero(eligible.eligibility.eligible_mask & ~is_null)
    if not len(rows):
        cause = "it is null for every item that `where` leaves"
        raise SpecError(cause, "Remove the source, or change that.", key=(*node.key, "sort"))
    # Reversing a stable ascending sort of the reversed rows gives a descending one, for integers too.
    order = rows[::-1][np.argsort(values[rows[::-1]], kind="stable")][::-1]
    if eligible.eligibility.reads_the_request:
        pairs = _first_that_pass(order, node.k, eligible)
    else:
        pairs = _first_not_excluded(order, node.k, eligible)
    similarity = graph.constant(values, FLOAT64).op("GatherElements", pairs.items)
    preference = graph.constant(order, INT64), graph.constant([len(order)]).arange() * -1
    return Proposals(pairs, node.k < len(rows), preference, similarity.shaped(-1), len(rows))


def _sort_values(node: plan.Sort, catalog: Catalog) -> tuple[Array, Array]:
    """Returns the expression's value for each row of the catalog, and whether that is null."""
    key = (*node.key, "sort")

    def find(reference: Reference) -> Column | None:
        if reference.name in catalog.columns:
            return catalog.lookups.as_sent(reference.name, TypeHint())
        if reference.name in BUILT_IN:
            return None
        cause = f"the catalogue has no column {reference.name}, and the build sorts the items once for all users"
        raise SpecError(cause, suggest(reference.name, catalog.columns), key=key)

    with formula(str(node.by), key):
        column = compile_tree(node.by, find)
        if column.offsets or column.dtype == STRING:
            raise Invalid(f"it gives {'a list' if column.offsets else 'text'}, and a number or a time is needed")
    values, is_null = catalog.arrays([column.values, terms.is_null(column).values])
    return values.ravel(), is_null.ravel()


def _first_not_excluded(order: Array, k: int, eligible: EligiblePairs) -> Pairs:
    """Reads only as far down the order as each user's exclusions can make it necessary."""
    user_count = eligible.users.count
    lengths = user_count.like([k]).op("Expand", user_count)
    if excluded := eligible.excluded:
        lengths = lengths.op("ScatterElements", excluded.users, excluded.users * 0 + 1, reduction="add")
    cells, offsets = ragged.spans(lengths * 0, lengths.at_most(len(order)))
    pairs = Pairs(ragged.owners(offsets).shaped(-1), user_count.like(order).op("GatherElements", cells).shaped(-1))
    if excluded is None:
        return pairs
    pairs = pairs.without(excluded)
    return pairs.where(pairs.ranks <= k)


def _first_that_pass(order: Array, k: int, eligible: EligiblePairs) -> Pairs:
    """Any item may fail a user's filter. So this is a search, in which an item's vector is just its negated rank."""
    ranks = np.argsort(order)
    rows = order[ranks]
    vectors = Vectors(-ranks.astype(FLOAT32)[:, None], rows, "dot", eligible.eligibility.codes[rows])
    user_count = eligible.users.count
    queries = user_count.graph.constant([1], FLOAT32).op("Expand", user_count.append([1])).shaped(-1, 1)
    return search(Exact(vectors), "dot", queries, k, eligible.excluded, eligible.eligibility.allows)[0]
