"""`retrieve.where`, and a source's `when` and `where`: which items a user may get."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.pairwise import PairRows, Pairwise
from gen_ensemble.codegen.expressions.terms import truth
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.codegen.tables.candidates import UserItemResolver
from gen_ensemble.data.columns import BOOL, INT32, INT64, Array
from gen_ensemble.errors import Key, SpecError, located_at
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.formulas import formula, unknown_column
from gen_ensemble.ir.expressions.tree import BUILT_IN, Reference, Tree
from gen_ensemble.ir.plan import Filter

# Up to so many kinds of item, the condition is computed for each kind and then looked up.
_FEW_KINDS = 4096
# How many pairs the condition is computed for at once, which bounds the memory. Each may hold a long text.
_PAIRS_AT_A_TIME = 1 << 17
_TEXTS_AT_A_TIME = 1 << 9


class Eligibility:
    """What the catalogue alone decides is settled in the build. The rest is computed for each user and item."""

    def __init__(
        self, filters: Sequence[Filter], sides: UserItemResolver, users: RowSpace, known: Collection[str]
    ) -> None:
        self._sides = sides
        self._catalogue = sides.catalog
        self._known = known
        self._pairwise = Pairwise(sides, users, known, moves_numbers=True)
        # It has a value for each row of the catalog.
        self.eligible_mask: Array = np.ones(len(sides.catalog.keys), BOOL)
        # The conditions that the build could not settle.
        self._rest: list[Tree] = []
        # Whether each user meets the conditions that read no item, as a 1-D mask.
        self.users_served: Value | None = None
        # By the key and the text of each condition: a function like `holds`, for that condition alone.
        self._verdicts: dict[tuple[Key, str], Callable[[Value, Value], Value]] = {}
        for node in filters:
            self._key = node.key
            with formula(node.text, node.key), located_at(node.key):
                self._add(node)
            if not self.eligible_mask.any():
                remedy = "Check it against the catalogue's values."
                raise SpecError("no item of the catalogue meets this", remedy, key=node.key)

    def _add(self, node: Filter) -> None:
        for condition in node.conditions:
            column = self._pairwise.part(condition)
            if column is None or column.offsets:
                self._rest.append(condition)
                self._verdicts[node.key, str(condition)] = functools.partial(self._meets, [condition])
            elif self._sides.is_item(column):
                mask = self._catalogue.arrays([truth(column)])[0].ravel()
                self.eligible_mask &= mask
                self._verdicts[node.key, str(condition)] = functools.partial(_of_item, mask)
            else:
                served = truth(column).reshape(-1)
                self.users_served = self.users_served & served if self.users_served else served
                self._verdicts[node.key, str(condition)] = functools.partial(_of_user, served)
        # Its faults come now, and what one side decides is computed outside the search's loops.
        nothing = self._sides.graph.constant([], INT64)
        self.holds(nothing, nothing)

    def _find(self, reference: Reference) -> Column | None:
        """`Pairwise` gives every known column, but for a list in a place where it can mean nothing."""
        name = reference.name
        if name in self._known:
            raise Invalid(f"{name} is a list, and a single value is needed; to look into it, write VALUE in {name}")
        if name in BUILT_IN:
            return None
        raise unknown_column(name, self._known, self._key)

    @property
    def reads_the_request(self) -> bool:
        return bool(self._rest)

    def holds_after(self, conditions: Sequence[Tree], pairs: Pairs, columns: Mapping[str, Column], key: Key) -> Value:
        """Returns whether each of a source's proposals meets conditions that read that source's `columns`."""
        self._key = key
        rows = next(iter(columns.values())).rows
        items = Column(pairs.items.unsqueeze(1), rows)
        pair_rows = PairRows(pairs.users, items, lambda name: columns.get(name.name) or self._find(name))
        with formula(" and ".join(map(str, conditions)), key):
            truths = [truth(self._pairwise.compile(condition, pair_rows)) for condition in conditions]
        return functools.reduce(Value.__and__, truths).reshape(-1)

    def holds(self, users: Value, items: Value) -> Value | None:
        """For pairs of a user's number, which never decreases, and an eligible item's row. None if it always does."""
        return self._meets(self._rest, users, items) if self._rest else None

    def _meets(self, conditions: Sequence[Tree], users: Value, items: Value) -> Value:
        pairs = PairRows(users, Column(items.unsqueeze(1), RowSpace(users.size())), self._find)
        truths = [truth(self._pairwise.compile(tree, pairs)) for tree in conditions]
        return functools.reduce(Value.__and__, truths).reshape(-1)

    def verdicts(self, user: Value, items: Value) -> dict[tuple[Key, str], Value]:
        """Returns, by the key and the text of each condition, whether one user meets it with each of these items."""
        users = user.op("Expand", items.size())
        return {condition: meets(users, items) for condition, meets in self._verdicts.items()}

    def for_every_item(self, user: Value) -> Value:
        """Returns whether one user may get each row of the catalog."""
        mask = user.graph.constant(self.eligible_mask)
        if self._rest:
            mask &= self.allows(user, user.graph.constant(self.codes[None])).reshape(-1)
        return mask & self.users_served.take(user) if self.users_served else mask

    @functools.cached_property
    def _kinds(self) -> tuple[Array, Array] | None:
        """A row of each kind of item that the condition tells apart, and each row's kind. None if there are many."""
        columns = [part for tree in self._rest for part in self._pairwise.parts(tree) if self._sides.is_item(part)]
        if any(column.offsets for column in columns):
            return None
        kinds, parts = (
            np.zeros(len(self.eligible_mask), INT64),
            [part for c in columns for part in (c.values, c.null) if part],
        )
        for array in self._catalogue.arrays(parts) if parts else ():
            numbered = pa.array(array.ravel()).dictionary_encode()
            kinds = np.unique(kinds * len(numbered.dictionary) + numbered.indices.to_numpy(), return_inverse=True)[1]
        firsts = np.unique(kinds, return_index=True)[1]
        return (firsts, kinds) if len(firsts) <= _FEW_KINDS else None

    @property
    def codes(self) -> Array:
        """By row of the catalogue: what `allows` knows an item by."""
        return (self._kinds[1] if self._kinds else np.arange(len(self.eligible_mask))).astype(INT32)

    def allows(self, users: Value, codes: Value) -> Value:
        """`[users, items]`, for `codes` of the shape `[1, items]`. There is at least one of each."""
        if self._kinds is None:
            return self._grid(users, codes.reshape(-1).cast(INT64))
        verdicts = self._grid(users, users.graph.constant(self._kinds[0]))
        return verdicts.op("GatherElements", codes.op("Expand", users.size().append(codes.size(1))), axis=1)

    def _grid(self, users: Value, items: Value) -> Value:
        """The verdict on every user with every item, for a slice of the items at a time."""
        most_pairs = _TEXTS_AT_A_TIME if self._pairwise.copies_text else _PAIRS_AT_A_TIME
        rounds = (users.size() * items.size() + (most_pairs - 1)).op("Div", most_pairs).at_most(items.size())
        width = (items.size() + rounds - 1).op("Div", rounds)
        # Every round must give the same shape, so the first item fills up the last ones.
        filler = items.slice(0, 1).op("Expand", rounds * width - items.size())
        slices = items.append(filler).op("Reshape", rounds.append(width))
        shape = users.size().append(width)
        pair_users = users.unsqueeze(1).op("Expand", shape).reshape(-1)

        def judge(number: Value) -> tuple[None, list[Value]]:
            verdicts = self.holds(pair_users, slices.take(number).op("Expand", shape).reshape(-1))
            assert verdicts
            return None, [verdicts.op("Reshape", shape)]

        (verdicts,) = users.graph.loop(rounds.op("Squeeze"), [], judge)
        by_user = verdicts.op("Transpose", perm=[1, 0, 2]).op("Reshape", users.size().append([-1]))
        return by_user.slice(0, items.size(), axis=1)


def _of_item(mask: Array, users: Value, items: Value) -> Value:
    return items.graph.constant(mask).take(items)


def _of_user(mask: Value, users: Value, items: Value) -> Value:
    return mask.take(users)
