"""`retrieve.where`: which items a user may get."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator

import numpy as np
import pyarrow as pa

from gen_ensemble.columns import BOOL, INT32, INT64, Array
from gen_ensemble.compiler.formulas import formula, unknown_column
from gen_ensemble.errors import Key, SpecError
from gen_ensemble.expressions.compile import compile_tree
from gen_ensemble.expressions.errors import Invalid
from gen_ensemble.expressions.parse import parse
from gen_ensemble.expressions.terms import truth
from gen_ensemble.expressions.tree import BUILT_IN, Call, Reference, Tree
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.column import Column, Rows
from gen_ensemble.graph.resolver import Wanted
from gen_ensemble.tables.candidates import Sides

_KEY = ("retrieve", "where")
# Up to so many kinds of item, the condition is computed for each kind and then looked up.
_FEW_KINDS = 4096


class Eligibility:
    """What the catalogue alone decides is settled in the build. The rest is computed for each user and item."""

    def __init__(self, text: str | None, sides: Sides, users: Rows, known: Collection[str]) -> None:
        self._sides, self._catalogue, self._users, self._known = sides, sides.catalogue, users, known
        # By row of the catalogue.
        self.listed: Array = np.ones(len(sides.catalogue.keys), BOOL)
        # What is left of the condition, and its largest parts that read one side.
        self._rest: list[Tree] = []
        self._parts: dict[Tree, Column] = {}
        # What reads a live table of the items, and so must wait for the candidates.
        self._text, self._late = text or "", list[Tree]()
        if text is None:
            return
        with formula(text, _KEY):
            for tree in _conjuncts(parse(text)):
                if set(tree.columns(known)) & set(self._catalogue.late_columns):
                    self._late.append(tree)
                    continue
                parts = dict(self._one_sided(tree))
                if tree in parts and sides.is_item(parts[tree]):
                    self.listed &= self._catalogue.arrays([truth(parts[tree])])[0].ravel()
                else:
                    self._rest.append(tree)
                    self._parts |= parts
            nothing = sides.graph.constant([], INT64)
            self.holds(nothing, nothing)  # so that its faults come now
        if not self.listed.any():
            raise SpecError("no item of the catalogue meets this", "Check it against the catalogue's values.", key=_KEY)

    def _find(self, reference: Reference) -> Column | None:
        if reference.name in self._known:
            return self._sides.of(reference.name).as_sent(reference.name, Wanted())
        if reference.name in BUILT_IN:
            return None
        raise unknown_column(reference.name, self._known, _KEY)

    def _one_sided(self, tree: Tree) -> Iterator[tuple[Tree, Column]]:
        if len({self._sides.of(name) for name in tree.columns(self._known)}) == 1:
            try:
                column = compile_tree(tree, self._find)
            except Invalid:  # it may be only a step, such as split text; a true fault comes again
                pass
            else:
                yield tree, column if self._sides.is_item(column) else column.within(self._users)
                return
        for child in tree.children:
            yield from self._one_sided(child)

    def of_candidates(self, raw: Callable[[str, Key], Column]) -> Value | None:
        """1-D: whether each meets the rest of the condition. None if there is none."""

        def find(reference: Reference) -> Column | None:
            return raw(reference.name, _KEY) if reference.name in self._known else self._find(reference)

        with formula(self._text, _KEY):
            truths = [truth(compile_tree(tree, find)) for tree in self._late]
        return functools.reduce(Value.__and__, truths).reshape(-1) if truths else None

    @property
    def reads_the_request(self) -> bool:
        return bool(self._rest)

    def holds(self, users: Value, items: Value) -> Value | None:
        """For pairs of a user's number and a listed item's row, all 1-D. None if it always does."""
        rows = Rows(users.size())
        index = Column(items.unsqueeze(1), rows)
        given = {
            tree: self._catalogue.at(column, index) if self._sides.is_item(column) else column.take(users, rows)
            for tree, column in self._parts.items()
        }
        truths = [truth(compile_tree(tree, given.get, given=given)) for tree in self._rest]
        return functools.reduce(Value.__and__, truths).reshape(-1) if truths else None

    @functools.cached_property
    def _kinds(self) -> tuple[Array, Array] | None:
        """A row of each kind of item that the condition tells apart, and each row's kind. None if there are many."""
        columns = [column for column in self._parts.values() if self._sides.is_item(column)]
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
        """`[users, items]`, for `codes` of that shape or with one row."""
        shape = users.size().append(codes.size(1))
        if self._kinds is None:
            return self._grid(users, codes.cast(INT64), shape)
        firsts = users.graph.constant(self._kinds[0][None])
        verdicts = self._grid(users, firsts, users.size().append(firsts.size(1)))
        return verdicts.op("GatherElements", codes.op("Expand", shape), axis=1)

    def _grid(self, users: Value, items: Value, shape: Value) -> Value:
        verdicts = self.holds(*(one.op("Expand", shape).reshape(-1) for one in (users.unsqueeze(1), items)))
        assert verdicts
        return verdicts.op("Reshape", shape)


def _conjuncts(tree: Tree) -> Iterator[Tree]:
    if isinstance(tree, Call) and tree.function in ("and", "&") and all(one.columns() for one in tree.arguments):
        for argument in tree.arguments:
            yield from _conjuncts(argument)
    else:
        yield tree
