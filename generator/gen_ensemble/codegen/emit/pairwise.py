"""Expressions over pairs of a user and an item, which copy no list or text for each pair.

A part that reads one side is computed on that side. Where text meets `==`, or a function searches a list, both operands
become integer codes on their own sides, and only those reach the pairs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit import pair_matching, pair_vectors
from gen_ensemble.codegen.emit.pair_sides import PairRows as PairRows
from gen_ensemble.codegen.emit.pair_sides import PairSides
from gen_ensemble.codegen.expressions.compile import Compiler, compile_tree
from gen_ensemble.codegen.expressions.lists import as_list
from gen_ensemble.codegen.expressions.matching import single_value
from gen_ensemble.codegen.tables.candidates import UserItemResolver
from gen_ensemble.codegen.typecheck import TypeCheck
from gen_ensemble.data.columns import STRING, TypeHint
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.tree import Call, Items, Reference, Tree

# A function of a list and one more operand, each of which stays on its own side.
PairFunction = Callable[[PairSides, Column, Column, PairRows], Column]
_OF_A_LIST_AND_A_VALUE: dict[str, PairFunction] = {
    "list_count": pair_matching.list_count,
    "list_index": pair_matching.list_index,
}
_OF_TWO_LISTS: dict[str, PairFunction] = {
    "dot": pair_vectors.dot,
    "cosine": pair_vectors.cosine,
    "overlap": pair_matching.overlap,
    "jaccard": pair_matching.jaccard,
}


class Pairwise:
    """It keeps what it computes on one side, so a tree must first be compiled outside any loop."""

    def __init__(self, sides: UserItemResolver, users: RowSpace, names: Collection[str], moves_numbers: bool) -> None:
        """`names` are the raw columns that the user or the item decides before there are candidates.

        Without `moves_numbers`, a part is moved to its side only if it reads text or a list, and can refuse nothing.
        """
        self._sides, self._users = sides, users
        self._pair_sides = PairSides(sides, users)
        self._names, self._moves_numbers = names, moves_numbers
        self._parts: dict[tuple[Tree, bool], Column | None] = {}
        # Whether some text is still copied for each pair, as to join a user's to an item's.
        self.copies_text = False

    def part(self, tree: Tree) -> Column | None:
        """Its column over the users or the catalogue, if it reads just one of them."""
        return self._part(tree, self._moves_numbers)

    def _part(self, tree: Tree, moves_numbers: bool) -> Column | None:
        if (tree, moves_numbers) not in self._parts:
            self._parts[tree, moves_numbers] = self._on_one_side(tree, moves_numbers)
        return self._parts[tree, moves_numbers]

    def _operand(self, tree: Tree, pairs: PairRows) -> Column:
        """What meets a list stays on its side even if it is a number, since the catalogue's are coded in the build."""
        return self.part(tree) or self._part(tree, moves_numbers=True) or self.compile(tree, pairs)

    def parts(self, tree: Tree) -> Iterator[Column]:
        """The largest in a tree."""
        if column := self.part(tree):
            yield column
        else:
            for child in tree.children:
                yield from self.parts(child)

    def _on_one_side(self, tree: Tree, moves_numbers: bool) -> Column | None:
        names = tree.columns(self._names)
        if not all(name in self._names for name in names) or len(set(map(self._sides.of, names))) != 1:
            return None
        read = {name: self._sides.of(name).as_sent(name, TypeHint()) for name in names}
        if not moves_numbers and not any(raw.offsets or raw.dtype == STRING for raw in read.values()):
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
        if is_item:
            return column
        column = column.within(self._users)
        if column.offsets and isinstance(tree, Reference):
            self._pair_sides.note_name(column, tree.name)
        return column

    def compile(self, tree: Tree, pairs: PairRows) -> Column:
        return compile_tree(tree, pairs.find, given={**pairs.computed, **dict(self._given(tree, pairs))})

    def _given(self, tree: Tree, pairs: PairRows) -> Iterator[tuple[Tree, Column]]:
        """The subtrees that are computed here, each for the pairs."""
        if part := self.part(tree):
            if not part.offsets:
                self.copies_text |= part.dtype == STRING
                yield tree, self._pair_sides.spread(part, pairs)
        elif isinstance(tree, Call) and (matched := self._of_lists(tree, pairs) or self._matched(tree, pairs)):
            yield tree, matched
        else:
            for child in tree.children:
                yield from self._given(child, pairs)

    def _of_lists(self, call: Call, pairs: PairRows) -> Column | None:
        """The result of a function that takes a list and another column. None for any other call."""
        match call:
            case Call("list_sum" | "list_mean" | "list_min" | "list_max", (Call("isin", (left, right), ()),), ()):
                if not all(map(self._is_column, (left, right))):
                    return None
                first, second = (as_list(self._operand(operand, pairs)) for operand in (left, right))
                return pair_matching.reduce_matches(self._pair_sides, call.function, first, second, pairs)
            case Call(name, (left, right), ()) if name in _OF_TWO_LISTS or name in _OF_A_LIST_AND_A_VALUE:
                if not all(map(self._is_column, (left, right))):
                    return None
                first = as_list(self._operand(left, pairs))
                second = self._operand(right, pairs)
                if name in _OF_TWO_LISTS:
                    return _OF_TWO_LISTS[name](self._pair_sides, first, as_list(second), pairs)
                return _OF_A_LIST_AND_A_VALUE[name](self._pair_sides, first, single_value(second), pairs)
        return None

    def _is_column(self, tree: Tree) -> bool:
        return not isinstance(tree, Items) and bool(tree.columns(self._names))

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
        left, right = (self._operand(operand, pairs) for operand in operands)
        if left.offsets and right.offsets and call.function == "isin":
            raise Invalid(
                "this would make a list for each user and item; write overlap(a, b), or put it directly in list_sum, "
                "list_mean, list_min or list_max"
            )
        if left.offsets or bool(right.offsets) != (call.function == "isin"):
            return None  # the function itself says what is wrong
        found = (pair_matching.is_in if right.offsets else pair_matching.equals)(self._pair_sides, left, right, pairs)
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
