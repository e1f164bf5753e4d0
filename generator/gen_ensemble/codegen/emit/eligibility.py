"""`retrieve.where`: which items a user may get."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.pairwise import PairRows, Pairwise
from gen_ensemble.codegen.expressions.terms import truth
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.tables.candidates import UserItemResolver
from gen_ensemble.data.columns import BOOL, INT32, INT64, Array
from gen_ensemble.errors import SpecError
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.formulas import formula, unknown_column
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import BUILT_IN, Call, Reference, Tree

_KEY = ("retrieve", "where")
# Up to so many kinds of item, the condition is computed for each kind and then looked up.
_FEW_KINDS = 4096
# How many pairs the condition is computed for at once, which bounds the memory. Each may hold a long text.
_PAIRS_AT_A_TIME = 1 << 17
_TEXTS_AT_A_TIME = 1 << 9


class Eligibility:
    """What the catalogue alone decides is settled in the build. The rest is computed for each user and item."""

    def __init__(self, text: str | None, sides: UserItemResolver, users: RowSpace, known: Collection[str]) -> None:
        self._sides, self._catalogue, self._known = sides, sides.catalog, known
        self._pairwise = Pairwise(sides, users, known, moves_numbers=True)
        # By row of the catalogue.
        self.listed: Array = np.ones(len(sides.catalog.keys), BOOL)
        # What is left of the condition.
        self._rest: list[Tree] = []
        # What reads a live table of the items, and so must wait for the candidates.
        self.late: list[Tree] = []
        if text is None:
            return
        with formula(text, _KEY):
            for tree in _conjuncts(parse(text)):
                if set(tree.columns(known)) & set(self._catalogue.late_columns):
                    self.late.append(tree)
                elif (part := self._pairwise.part(tree)) and sides.is_item(part) and not part.offsets:
                    self.listed &= self._catalogue.arrays([truth(part)])[0].ravel()
                else:
                    self._rest.append(tree)
            # Its faults come now, and what one side decides is computed outside the search's loops.
            nothing = sides.graph.constant([], INT64)
            self.holds(nothing, nothing)
        if not self.listed.any():
            raise SpecError("no item of the catalogue meets this", "Check it against the catalogue's values.", key=_KEY)

    def _find(self, reference: Reference) -> Column | None:
        """`Pairwise` gives every known column, but for a list in a place where it can mean nothing."""
        name = reference.name
        if name in self._known:
            raise Invalid(f"{name} is a list, and a single value is needed; to look into it, write VALUE in {name}")
        if name in BUILT_IN:
            return None
        raise unknown_column(name, self._known, _KEY)

    @property
    def reads_the_request(self) -> bool:
        return bool(self._rest)

    def holds(self, users: Value, items: Value) -> Value | None:
        """For pairs of a user's number, which never decreases, and a listed item's row. None if it always does."""
        pairs = PairRows(users, Column(items.unsqueeze(1), RowSpace(users.size())), self._find)
        truths = [truth(self._pairwise.compile(tree, pairs)) for tree in self._rest]
        return functools.reduce(Value.__and__, truths).reshape(-1) if truths else None

    @functools.cached_property
    def _kinds(self) -> tuple[Array, Array] | None:
        """A row of each kind of item that the condition tells apart, and each row's kind. None if there are many."""
        columns = [part for tree in self._rest for part in self._pairwise.parts(tree) if self._sides.is_item(part)]
        if any(column.offsets for column in columns):
            return None
        kinds, parts = np.zeros(len(self.listed), INT64), [one for c in columns for one in (c.values, c.null) if one]
        for array in self._catalogue.arrays(parts) if parts else ():
            numbered = pa.array(array.ravel()).dictionary_encode()
            kinds = np.unique(kinds * len(numbered.dictionary) + numbered.indices.to_numpy(), return_inverse=True)[1]
        firsts = np.unique(kinds, return_index=True)[1]
        return (firsts, kinds) if len(firsts) <= _FEW_KINDS else None

    @property
    def codes(self) -> Array:
        """By row of the catalogue: what `allows` knows an item by."""
        return (self._kinds[1] if self._kinds else np.arange(len(self.listed))).astype(INT32)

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


def _conjuncts(tree: Tree) -> Iterator[Tree]:
    if isinstance(tree, Call) and tree.function in ("and", "&") and all(one.columns() for one in tree.arguments):
        for argument in tree.arguments:
            yield from _conjuncts(argument)
    else:
        yield tree
