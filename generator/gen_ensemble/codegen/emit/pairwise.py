"""Expressions over pairs of a user and an item, which copy no list or text for each pair.

A part that reads one side is computed on that side. Where text meets `==`, or a list meets `in`, both operands become
integer codes on their own sides, and only those reach the pairs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar, cast

import pyarrow as pa

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.compile import Compiler, Finder, compile_tree
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.lookup import find_keys
from gen_ensemble.codegen.kernels.membership import StoredLists, asked_lists, in_lists
from gen_ensemble.codegen.kernels.segments import Groups
from gen_ensemble.codegen.tables.candidates import UserItemResolver
from gen_ensemble.codegen.typecheck import TypeCheck
from gen_ensemble.data.columns import FLOAT64, INT32, INT64, STRING, Array, DType, TypeHint
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.tree import Call, Items, Tree

T = TypeVar("T")


@dataclass(frozen=True)
class PairRows:
    # 1-D: each pair's user, by a number that never decreases.
    users: Value
    # Each pair's row of the catalogue.
    items: Column
    # Gives, for these pairs, a column that no part holds.
    find: Finder
    # Subtrees that the caller has computed for these pairs.
    computed: Mapping[Tree, Column] = field(default_factory=dict)

    @property
    def rows(self) -> RowSpace:
        return self.items.rows


class Pairwise:
    """It keeps what it computes on one side, so a tree must first be compiled outside any loop."""

    def __init__(self, sides: UserItemResolver, users: RowSpace, names: Collection[str], moves_numbers: bool) -> None:
        """`names` are the raw columns that the user or the item decides before there are candidates.

        Without `moves_numbers`, a part is moved to its side only if it reads text or a list, and can refuse nothing.
        """
        self._sides, self._catalogue, self._users = sides, sides.catalog, users
        self._names, self._moves_numbers = names, moves_numbers
        self._parts: dict[Tree, Column | None] = {}
        self._kept: dict[tuple[object, ...], object] = {}
        # Whether some text is still copied for each pair, as to join a user's to an item's.
        self.copies_text = False

    def part(self, tree: Tree) -> Column | None:
        """Its column over the users or the catalogue, if it reads just one of them."""
        if tree not in self._parts:
            self._parts[tree] = self._on_one_side(tree)
        return self._parts[tree]

    def parts(self, tree: Tree) -> Iterator[Column]:
        """The largest in a tree."""
        if column := self.part(tree):
            yield column
        else:
            for child in tree.children:
                yield from self.parts(child)

    def _on_one_side(self, tree: Tree) -> Column | None:
        names = tree.columns(self._names)
        if not all(name in self._names for name in names) or len(set(map(self._sides.of, names))) != 1:
            return None
        read = {name: self._sides.of(name).as_sent(name, TypeHint()) for name in names}
        if not self._moves_numbers and not any(raw.offsets or raw.dtype == STRING for raw in read.values()):
            return None
        types = TypeCheck()
        placeholders = {name: types.like(column) for name, column in read.items()}
        checked = Compiler(lambda reference: placeholders.get(reference.name), True, {}).compile(tree)
        # It may be only a step on the way to a column, as split text is.
        if not isinstance(checked, Column):
            return None
        is_item = any(map(self._sides.is_item, read.values()))
        if is_item and not self._moves_numbers and types.may_refuse(checked):
            return None
        column = compile_tree(tree, lambda reference: read.get(reference.name))
        return column if is_item else column.within(self._users)

    def compile(self, tree: Tree, pairs: PairRows) -> Column:
        return compile_tree(tree, pairs.find, given={**pairs.computed, **dict(self._given(tree, pairs))})

    def _given(self, tree: Tree, pairs: PairRows) -> Iterator[tuple[Tree, Column]]:
        """The subtrees that are computed here, each for the pairs."""
        if part := self.part(tree):
            if not part.offsets:
                self.copies_text |= part.dtype == STRING
                yield tree, self._spread(part, pairs)
        elif isinstance(tree, Call) and (matched := self._matched(tree, pairs)):
            yield tree, matched
        else:
            for child in tree.children:
                yield from self._given(child, pairs)

    def _spread(self, column: Column, pairs: PairRows) -> Column:
        if self._sides.is_item(column):
            return self._catalogue.at(column, pairs.items)
        return column if column.rows.count is pairs.rows.count else column.take(pairs.users, pairs.rows)

    def _matched(self, call: Call, pairs: PairRows) -> Column | None:
        """The result of comparing text, or of looking into a list. None for any other call."""
        if call.function not in ("==", "!=", "isin") or len(call.arguments) < 2:
            return None
        if simpler := self._simplified(call):
            return self.compile(simpler, pairs)
        operands = call.arguments[:2]
        if isinstance(operands[1], Items) or not all(operand.columns(self._names) for operand in operands):
            return None
        right_part = self.part(operands[1])
        looks_into_part = call.function == "isin" and right_part and right_part.offsets
        if not looks_into_part and not any(map(self._is_text, operands)):
            return None
        left, right = (self.part(operand) or self.compile(operand, pairs) for operand in operands)
        if left.offsets or bool(right.offsets) != (call.function == "isin"):
            return None  # the function itself says what is wrong
        dtype = terms.common_type(left, right)
        if left.timestamp != right.timestamp:
            raise Invalid("a time compares only with a time")
        found = (self._is_in if right.offsets else self._equals)(left, right, dtype, pairs)
        return Column((~found if call.function == "!=" else found).unsqueeze(1), pairs.rows)

    def _is_text(self, tree: Tree) -> bool:
        part = self.part(tree)
        return part is not None and part.dtype == STRING and not part.offsets

    def _simplified(self, call: Call) -> Tree | None:
        """The same in comparisons of single parts, as `brand == first or brand == second` for a list of columns."""
        left, right = call.arguments[:2]
        if isinstance(right, Items) and call.function == "isin" and left.columns(self._names):
            columns = [choice for choice in right.items if choice.columns(self._names)]
            if not any(map(self._is_text, columns)):
                return None
            constants = Items(tuple(choice for choice in right.items if choice not in columns))
            tests: list[Tree] = [Call("==", (left, choice)) for choice in columns]
            among_constants = call.with_children([left, constants, *call.children[2:]])
            return functools.reduce(lambda so_far, test: Call("or", (so_far, test)), tests, among_constants)
        for place, operand in enumerate((left, right)):
            if choice := self._choice_of_text(operand):
                condition, *branches = choice
                before, after = call.children[:place], call.children[place + 1 :]
                return Call("where", (condition, *(call.with_children([*before, text, *after]) for text in branches)))
        return None

    def _choice_of_text(self, tree: Tree) -> tuple[Tree, Tree, Tree] | None:
        """A condition and two texts, if the tree chooses between those for each pair."""
        if self.part(tree):
            return None
        match tree:
            case Call("fillna", (text, filler), ()) if self._is_text(text) and self._is_text(filler):
                return Call("isna", (text,)), filler, text
            case Call("where", (condition, then, otherwise), ()) if self._is_text(then) and self._is_text(otherwise):
                return condition, then, otherwise
        return None

    def _equals(self, left: Column, right: Column, dtype: DType, pairs: PairRows) -> Value:
        coded = self._coded(left, right, dtype, pairs)[:2]
        left_codes, right_codes = (self._flat_codes(codes, pairs) for codes in coded)
        return left_codes.equals(right_codes) & (left_codes >= 0)

    def _is_in(self, value: Column, lists: Column, dtype: DType, pairs: PairRows) -> Value:
        if self._sides.is_item(lists):
            dictionary = self._dictionary(lists, dtype)
            codes = self._flat_codes(self._codes_in(value, dictionary, dtype, pairs), pairs)
            stored = self._keep(("lists", lists, dtype), lambda: self._stored_lists(lists, dictionary, dtype))
            owners = pairs.items.values.reshape(-1)
            self._catalogue.note_reading(lists, stored.starts(owners), pairs.items)
            return stored.hold(codes, owners)
        owners = pairs.rows.count.arange() if lists.rows.count is pairs.rows.count else pairs.users
        value, lists, code_count = self._coded(value, lists, dtype, pairs)
        lists, owners = asked_lists(lists, owners)
        assert lists.offsets
        return in_lists(self._flat_codes(value, pairs), owners, lists.values.cast(INT64), lists.offsets, code_count)

    def _flat_codes(self, codes: Column, pairs: PairRows) -> Value:
        return self._spread(codes, pairs).values.reshape(-1).cast(INT64)

    def _coded(self, left: Column, right: Column, dtype: DType, pairs: PairRows) -> tuple[Column, Column, Value]:
        """Both as codes that are equal where their values are, with -1 for what equals nothing. Also a bound, `[1]`."""
        if stored := next(filter(self._sides.is_item, (left, right)), None):
            dictionary = self._dictionary(stored, dtype)
            # The request's side goes first, since the earlier lookups of a graph get the quicker tables.
            coded = {
                column: self._codes_in(column, dictionary, dtype, pairs)
                for column in sorted((left, right), key=self._sides.is_item)
            }
            return coded[left], coded[right], self._sides.graph.constant([len(dictionary)])
        left, right = _comparable(left, dtype), _comparable(right, dtype)
        left_values, right_values = (_without_nan(column.values).reshape(-1) for column in (left, right))
        groups = Groups.of(left_values.append(right_values))
        left_codes = groups.index.slice(0, left_values.size()).unsqueeze(1)
        right_codes = groups.index.slice(left_values.size())
        right_codes = right_codes if right.offsets else right_codes.unsqueeze(1)
        return _as_codes(left, left_codes), _as_codes(right, right_codes), groups.count

    def _dictionary(self, column: Column, dtype: DType) -> Array:
        """The distinct values of a column of the catalogue."""

        def distinct() -> Array:
            cells = _comparable(column, dtype)
            values, *nulls = self._catalogue.arrays([cells.values, *filter(None, [cells.nulls])])
            values = values[~nulls[0]] if nulls else values.ravel()
            # Adding zero makes one value of 0.0 and -0.0.
            values = values + 0.0 if dtype.kind == "f" else values
            return pa.array(values).unique().to_numpy(zero_copy_only=False).astype(values.dtype)

        return self._keep(("dictionary", column, dtype), distinct)

    def _codes_in(self, column: Column, dictionary: Array, dtype: DType, pairs: PairRows) -> Column:
        def codes() -> Column:
            return column.computed(find_keys(_comparable(column, dtype), dictionary, 0, -1, -1).cast(INT32))

        if column.rows.count is pairs.rows.count:
            return codes()
        return self._keep(("codes", column, id(dictionary)), codes)

    def _stored_lists(self, lists: Column, dictionary: Array, dtype: DType) -> StoredLists:
        assert lists.offsets
        codes = find_keys(_comparable(lists, dtype), dictionary, 0, -1, -1)
        elements, lengths = self._catalogue.arrays([codes, ragged.lengths(lists.offsets)])
        return StoredLists(elements, lengths, len(dictionary))

    def _keep(self, key: tuple[object, ...], compute: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = compute()
        return cast(T, self._kept[key])


def _comparable(column: Column, dtype: DType) -> Column:
    """As `==` would compare it in that type, in one of the three types that can be looked up."""
    wide = {"O": STRING, "f": FLOAT64}.get(dtype.kind, INT64)
    return terms.result(column, terms.as_value(column, dtype, column).cast(wide), column.null)


def _without_nan(values: Value) -> Value:
    """NaN has no place in a sort."""
    return values.replace(values.is_nan(), 0) if values.dtype.kind == "f" else values


def _as_codes(column: Column, codes: Value) -> Column:
    return column.computed(codes.replace(column.nulls, -1) if column.nulls else codes)
