"""The expression that is being built, and the conditions under which the present step is reached."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions.compile import Compiler
from gen_ensemble.codegen.expressions.terms import Duration
from gen_ensemble.frontends.nvtabular.python.objects import Name, Refusal, Symbol, Unknown
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.tree import Call, Constant, Entries, Items, Reference, Tree

T = TypeVar("T")
MOST_STEPS = 200_000
MOST_ELEMENTS = 1_000_000
_ELEMENTS_IN_A_STEP = 50
_STEPS_FOR_A_NODE = 10
# A condition on a row, or its answer where that is the same for all.
Test = Tree | bool
# A condition, and whether it holds. Equal trees are one object, so they are told apart by identity.
Literal = tuple[Tree, bool]
Path = tuple[Literal, ...]


def key_of(path: Sequence[Literal]) -> list[tuple[int, bool]]:
    return [(id(tree), holds) for tree, holds in path]


class Traced(Symbol):
    """Something whose value for a row is an expression."""

    tree: Tree


class Trace:
    def __init__(self, compiler: Compiler, anchor: Tree, call: Callable[..., Any], pandas: str) -> None:
        """`anchor` is any column of the function's rows. `call` takes this trace, any object, and its arguments.

        `pandas` is the version that the function was fitted with.
        """
        self.on_pandas_2 = compiler.fitted_on_cpu and not pandas.startswith(("0.", "1.")) and bool(pandas)
        self._examine = compiler.compile
        self.on_cpu = compiler.fitted_on_cpu
        self.anchor = anchor
        self.call = functools.partial(call, self)
        # Which null a column has that an earlier operator made, where that is known.
        self.null_of: Callable[[Reference], str | None] = lambda column: None
        self.path: Path = ()
        self.place = ("", "", 0)
        # The sign or function that the present step is in, as the user spells it.
        self.operation = ""
        self.depth = 0
        # By identity, the nodes whose type in pandas depends on the rows.
        self.varying: set[int] = set()
        # Those of which it is known that it does not.
        self.steady: set[int] = set()
        # Those whose value is one of NumPy's scalars in some rows, and one of Python's in others.
        self.of_either_library: set[int] = set()
        self._steps = 0.0
        # By node: the place and the operation that made it.
        self._origins: dict[int, tuple[tuple[str, str, int], str]] = {}
        # Each condition under which the original would have raised, with a message.
        self._failures: dict[int, tuple[Tree, str]] = {}
        self._made: dict[object, Tree] = {}
        self._scope = object()
        self._births: dict[int, tuple[object, object, Path]] = {}

    def spend(self, steps: float = 1) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise Refusal(f"takes more than {MOST_STEPS:,} steps to follow, which is the limit")

    def sized(self, value: T) -> T:
        """A constant that was just made or read. Its elements count as steps, so that no loop is slow for its size."""
        size = 0
        waiting = [value]
        while waiting and size <= MOST_ELEMENTS:
            one: Any = waiting.pop()
            if isinstance(one, list | tuple | set | frozenset | dict):
                waiting.extend(one.values() if isinstance(one, dict) else one)
            size += length_of(one)
        if size > MOST_ELEMENTS:
            raise too_large()
        self.spend(size / _ELEMENTS_IN_A_STEP)
        return value

    def place_of(self, tree: Tree) -> tuple[str, str, int]:
        return self._origins[id(tree)][0]

    def untranslatable(self, error: Invalid) -> Refusal:
        place, operation = self._origins.get(id(error.node), (self.place, self.operation))
        # Those name the expression's function, which the user never wrote.
        reason = (
            ""
            if str(error).startswith(("wrong arguments", "its operands", "`", "there is no function"))
            else f": {error}"
        )
        what = f"`{operation}`" if operation else "something"
        refusal = Refusal(f"uses {what} in a way that is not translated{reason}", True)
        refusal.place = place
        return refusal

    def tree(self, value: Any) -> Tree:
        if isinstance(value, Tree):
            return value
        if isinstance(value, Traced):
            return value.tree
        if isinstance(value, np.datetime64):
            return self.make("timestamp", str(value))
        if isinstance(value, np.timedelta64):
            return self.make("timedelta", int(value.astype("m8[ns]").astype(np.int64)))
        if isinstance(value, list | tuple | range | np.ndarray | set | frozenset):
            items = tuple(map(self.tree, self.sized(listed(value))))
            return self._made.setdefault((Items, *map(id, items)), Items(items))
        if isinstance(value, dict):
            entries = Entries(tuple((_constant(key), _constant(one)) for key, one in self.sized(value).items()))
            return self._made.setdefault((Entries, str(entries)), entries)
        constant = _constant(value)
        return self._made.setdefault(str(constant), constant)

    def make(self, function: str, /, *arguments: Any, **keywords: Any) -> Tree:
        call = Call(function, tuple(map(self.tree, arguments)), tuple((k, self.tree(v)) for k, v in keywords.items()))
        made = self._made.setdefault((function, *keywords, *map(id, call.children)), call)
        if made is call:
            self._origins[id(made)] = self.place, self.operation
            self.spend(_STEPS_FOR_A_NODE)
        return made

    def both(self, first: Test, second: Test) -> Test:
        if isinstance(first, bool):
            return first and second
        if isinstance(second, bool):
            return second and first
        return first if first is second else self.make("and", first, second)

    def either(self, first: Test, second: Test) -> Test:
        if isinstance(first, bool):
            return first or second
        if isinstance(second, bool):
            return second or first
        return first if first is second else self.make("or", first, second)

    def negation(self, test: Test) -> Test:
        return not test if isinstance(test, bool) else self.make("not", test)

    def examined(self, value: Any) -> Any:
        return self._examine(self.tree(value))

    def kind(self, value: Any) -> str:
        """One of bool, int, float, text, time, duration, list, none and other."""
        found = self.examined(value)
        if not isinstance(found, Column):
            kinds = {bool: "bool", int: "int", float: "float", str: "text", type(None): "none", Duration: "duration"}
            return kinds.get(type(found), "other")
        if found.offsets or found.timestamp:
            return "list" if found.offsets else "time"
        return {"b": "bool", "f": "float", "O": "text"}.get(found.dtype.kind, "int")

    def all_of(self, path: Sequence[Literal]) -> Tree:
        tests = [tree if holds else self.make("not", tree) for tree, holds in path]
        return functools.reduce(functools.partial(self.make, "and"), tests)

    def fails(self, condition: Test, what: str) -> None:
        """Where the original raises or an expression could not follow it, the request fails."""
        if condition is False:
            return
        path = self.path if condition is True else (*self.path, (condition, True))
        if not path:
            raise Refusal(f"always {what}")
        failure = self.all_of(path)
        self._failures.setdefault(id(failure), (failure, f"{self.place[1]} {what}, at line {self.place[2]}"))

    def checked(self, tree: Tree) -> Tree:
        for condition, message in self._failures.values():
            tree = self.make("require", tree, self.make("not", condition), message)
        return tree

    @contextlib.contextmanager
    def for_each_row(self, mask: Tree | None) -> Iterator[None]:
        outer = self.enter_row()
        path = self.path
        self.path = (*path, (mask, True)) if mask else path
        try:
            yield
        finally:
            self.path = path
            self.leave_row(outer)

    def enter_row(self) -> object:
        """Until it is left, nothing that was made before may be changed."""
        outer = self._scope
        self._scope = object()
        return outer

    def leave_row(self, outer: object) -> None:
        self._scope = outer

    def born(self, value: Any) -> Any:
        """Note a new object, which may be changed for as long as no other row and no other branch can see it."""
        self._births[id(value)] = value, self._scope, self.path
        return value

    def branches_since(self, value: Any) -> Path:
        """The conditions that were met since a new object was made."""
        if id(value) not in self._births:
            raise Refusal("changes a stored value, which is an effect")
        _, scope, path = self._births[id(value)]
        if scope is not self._scope or key_of(self.path[: len(path)]) != key_of(path):
            raise Refusal("changes a value that other rows share, so the original's answer depended on the batch")
        return self.path[len(path) :]

    def changing(self, value: Any) -> None:
        if self.branches_since(value):
            raise Refusal("changes a list or a dict for only some rows, which is not translated")


def too_large() -> Refusal:
    return Refusal(f"makes a constant of more than {MOST_ELEMENTS:,} elements, which is the limit")


def length_of(value: Any) -> int:
    """Its own elements, characters or bytes."""
    if isinstance(value, int):
        return value.bit_length() // 64
    if isinstance(value, np.ndarray):
        return value.size
    return len(value) if isinstance(value, str | bytes | list | tuple | dict | set | frozenset) else 0


def is_numpy_scalar(value: Any) -> bool:
    """Times are left out, since NumPy's stand for those of every library."""
    return isinstance(value, np.generic) and value.dtype.kind in "biufU"


def native(value: Any) -> Any:
    """Returns the value with Python's own numbers in place of NumPy's, also inside containers."""
    if isinstance(value, dict):
        return {native(key): native(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map(native, value))
    return value.item() if is_numpy_scalar(value) else value


def listed(values: Any) -> list[Any]:
    """The elements as plain constants, for where NumPy's scalars and Python's act alike."""
    if isinstance(values, np.ndarray):
        return list(values.tolist())
    return [value.item() if is_numpy_scalar(value) else value for value in iterated(values)]


def iterated(values: Any) -> list[Any]:
    """The elements as a loop gets them."""
    if isinstance(values, Symbol):
        return values.elements()
    if isinstance(values, set | frozenset):  # Python's own order differs from run to run
        return sorted(values, key=lambda value: (type(native(value)).__name__, value))
    if not isinstance(values, list | tuple | range | dict | str | np.ndarray):
        raise Refusal("loops over something that is not translated")
    if isinstance(values, range) and values[MOST_ELEMENTS:]:
        raise too_large()
    return list(values)


def _constant(value: Any) -> Constant:
    if isinstance(value, Unknown):
        value.refuse()
    if is_numpy_scalar(value):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return Constant(value)
    what = f"`{value}`" if isinstance(value, Name) else getattr(value, "described", f"a {type(value).__name__}")
    raise Refusal(f"uses {what} where a column or a constant is needed")
