"""An expression as plain values. `str(tree)` is text that parses to an equal tree.

All but columns, constants, lists and dicts are calls. Methods and accessors call the function of their name, `in` is
`isin`, and a conditional is `where`. Operators are named by their signs, so that no function can clash with one.
"""

from __future__ import annotations

import keyword
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gen_ensemble.data.columns import Scalar
from gen_ensemble.ir.expressions.typenames import TYPES

NUMBERS = {"pi": math.pi, "e": math.e, "nan": math.nan, "inf": math.inf}
# What a name means where no column has it.
BUILT_IN: dict[str, Scalar] = {**NUMBERS, **{name: name for name in TYPES}}
# `-a`, `a[b]` and `a[:b]`.
MINUS, ITEM, HEAD = "-a", "a[b]", "a[:b]"
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
COMPARING_FUNCTIONS = (*COMPARISONS, "isin", "between")
# From the loosest to the tightest, as in Python.
_LEVELS = [
    ("or",),
    ("and",),
    ("not",),
    COMPARISONS,
    ("|",),
    ("&",),
    ("+", "-"),
    ("*", "/", "//", "%"),
    (MINUS,),
    ("**",),
]
_BINDING = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs}
_ATOM = len(_LEVELS)


class Tree:
    @property
    def children(self) -> tuple[Tree, ...]:
        return ()

    def with_children(self, children: Sequence[Tree]) -> Tree:
        return self

    def bottom_up(self, skip: Callable[[Tree], bool] = lambda node: False) -> Iterator[Tree]:
        """Every node once, after its children. It takes no recursion, so a tree may be of any depth."""
        waiting, seen = [(self, False)], set()
        while waiting:
            node, ready = waiting.pop()
            if ready:
                yield node
            elif id(node) not in seen and not skip(node):
                seen.add(id(node))
                waiting += [(node, True), *((child, False) for child in reversed(node.children))]

    def walk(self) -> Iterator[Tree]:
        """Every node, from left to right. One that is shared comes once."""
        waiting, seen = [self], set()
        while waiting:
            node = waiting.pop()
            if id(node) not in seen:
                seen.add(id(node))
                yield node
                waiting.extend(reversed(node.children))

    def columns(self, known: Container[str] = ()) -> list[str]:
        """The columns that it reads. A built-in name, such as `pi`, is one only if it is `known` to be."""
        names = dict.fromkeys(node.name for node in self.walk() if isinstance(node, Reference))
        return [name for name in names if name in known or name not in BUILT_IN]

    def calls(self, function: str) -> list[Call]:
        return [node for node in self.walk() if isinstance(node, Call) and node.function == function]

    def casts(self) -> set[str]:
        """The types that it casts to, as they are spelled."""
        types = {name for name in TYPES if self.calls(name)}
        for call in self.calls("astype"):
            for argument in call.children:
                if isinstance(argument, Constant) and isinstance(argument.value, str):
                    types.add(argument.value)
                elif isinstance(argument, Reference) and argument.name in TYPES:
                    types.add(argument.name)
        return types


@dataclass(frozen=True)
class Reference(Tree):
    """A column, by name."""

    name: str
    # Set only for a bare `x`, which in an operator is its own column. `df["x"]` is always the column named x.
    own: bool = False

    def __str__(self) -> str:
        plain = self.name.isascii() and self.name.isidentifier() and not keyword.iskeyword(self.name)
        if (column := known_column(self.name)) is not None:
            return known_name(str(Reference(column)))
        if self.own or (plain and self.name not in ("x", "df")):
            return self.name
        return f"df[{Constant(self.name)}]"


OWN = Reference("x", own=True)


def known_name(column: str) -> str:
    """`known(column)` needs tables and vocabularies rather than values, so it is a column of this name, not a call."""
    return f"known({column})"


def known_column(name: str) -> str | None:
    return name[len("known(") : -1] if name.startswith("known(") and name.endswith(")") else None


@dataclass(frozen=True, eq=False)
class Constant(Tree):
    """Equal if spelled alike: 1, 1.0 and True give different types, and NaN is itself."""

    value: Scalar | None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        if isinstance(self.value, float):
            # A column may be named nan or inf.
            return repr(float(self.value)).replace("nan", "np.nan").replace("inf", "np.inf")
        # Backticks would quote a column's name.
        return repr(self.value).replace("`", r"\x60")


@dataclass(frozen=True)
class Items(Tree):
    """A list, as in `x in [1, 2]`."""

    items: tuple[Tree, ...]

    @property
    def children(self) -> tuple[Tree, ...]:
        return self.items

    def with_children(self, children: Sequence[Tree]) -> Tree:
        return Items(tuple(children))

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.items))}]"


@dataclass(frozen=True)
class Entries(Tree):
    """A dict of constants, as in `map(x, {"a": 1})`."""

    entries: tuple[tuple[Constant, Constant], ...]

    def __str__(self) -> str:
        return f"{{{', '.join(f'{key}: {value}' for key, value in self.entries)}}}"


@dataclass(frozen=True)
class Call(Tree):
    function: str
    arguments: tuple[Tree, ...]
    keywords: tuple[tuple[str, Tree], ...] = ()
    # The user's own spelling, where a message may have to quote it.
    written: str | None = field(default=None, compare=False, repr=False)

    @property
    def children(self) -> tuple[Tree, ...]:
        return (*self.arguments, *(value for _, value in self.keywords))

    def with_children(self, children: Sequence[Tree]) -> Tree:
        count = len(self.arguments)
        keywords = tuple(zip((name for name, _ in self.keywords), children[count:], strict=True))
        return replace(self, arguments=tuple(children[:count]), keywords=keywords)

    def __str__(self) -> str:
        level = _binding(self)
        match self.arguments:
            case (owner, place) if self.function == ITEM:
                return f"{_operand(owner, _ATOM)}[{place}]"
            case (owner, end) if self.function == HEAD:
                return f"{_operand(owner, _ATOM)}[:{end}]"
            case (Constant(value=int() | float()) as number,) if self.function == MINUS:
                return f"-({number})"  # without the brackets it is one constant
            case (operand,) if self.function == MINUS:
                return f"-{_operand(operand, level + 1)}"
            case (operand,) if self.function == "not":
                return f"not {_operand(operand, level)}"
            case (left, right) if self.function in ("**", *COMPARISONS):  # these do not group from the left
                return f"{_operand(left, level + 1)} {self.function} {_operand(right, level + 1)}"
            case (left, right) if self.function in _BINDING:
                return f"{_operand(left, level)} {self.function} {_operand(right, level + 1)}"
        named = [f"{name}={value}" for name, value in self.keywords]
        return f"{self.function}({', '.join([*map(str, self.arguments), *named])})"


def _binding(tree: Tree) -> int:
    if isinstance(tree, Call):
        return _BINDING.get(tree.function, _ATOM)
    if isinstance(tree, Constant) and str(tree).startswith("-"):
        return _BINDING[MINUS]
    return _ATOM


def _operand(tree: Tree, level: int) -> str:
    return str(tree) if _binding(tree) >= level else f"({tree})"
