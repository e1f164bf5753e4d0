"""The expression that is being built, and the conditions under which the present step is reached."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gen_ensemble.expressions.terms import Duration
from gen_ensemble.expressions.tree import Call, Constant, Entries, Items, Tree
from gen_ensemble.graph.column import Column
from gen_ensemble.workflow.python.objects import Refusal, Symbol, Unknown

# A condition, and whether it holds. Equal trees are one object, so they are told apart by identity.
Literal = tuple[Tree, bool]
Path = tuple[Literal, ...]


def key_of(path: Sequence[Literal]) -> list[tuple[int, bool]]:
    return [(id(tree), holds) for tree, holds in path]


class Traced(Symbol):
    """Something whose value for a row is an expression."""

    tree: Tree


class Trace:
    def __init__(self, examine: Callable[[Tree], Any], call: Callable[..., Any]) -> None:
        """`examine` compiles a tree, which tells its type. `call` calls any object, with positional arguments first."""
        self._examine, self.call = examine, call
        self.path: Path = ()
        self.place = ("", "", 0)
        # By node: where the function made it.
        self.places: dict[int, tuple[str, str, int]] = {}
        # Each condition under which the original would have raised, with a message.
        self._failures: list[tuple[Tree, str]] = []
        self._made: dict[object, Tree] = {}
        self._scope = object()
        self._births: dict[int, tuple[object, object]] = {}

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
            items = tuple(map(self.tree, listed(value)))
            return self._made.setdefault((Items, *map(id, items)), Items(items))
        if isinstance(value, dict):
            entries = Entries(tuple((_constant(key), _constant(one)) for key, one in value.items()))
            return self._made.setdefault((Entries, str(entries)), entries)
        constant = _constant(value)
        return self._made.setdefault(str(constant), constant)

    def make(self, function: str, /, *arguments: Any, **keywords: Any) -> Tree:
        call = Call(function, tuple(map(self.tree, arguments)), tuple((k, self.tree(v)) for k, v in keywords.items()))
        made = self._made.setdefault((function, *keywords, *map(id, call.children)), call)
        self.places.setdefault(id(made), self.place)
        return made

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

    def fails(self, condition: Tree | None, what: str) -> None:
        """Where the original raises or an expression could not follow it, the request fails. None is always, here."""
        path = (*self.path, (condition, True)) if condition else self.path
        if not path:
            raise Refusal(f"always {what}")
        self._failures.append((self.all_of(path), f"{self.place[1]} {what}, at line {self.place[2]}"))

    def checked(self, tree: Tree) -> Tree:
        for condition, message in self._failures:
            tree = self.make("require", tree, self.make("not", condition), message)
        return tree

    @contextlib.contextmanager
    def for_each_row(self, mask: Tree | None) -> Iterator[None]:
        outer, self._scope = (self._scope, self.path), object()
        self.path = (*self.path, (mask, True)) if mask else self.path
        try:
            yield
        finally:
            self._scope, self.path = outer

    def born(self, value: Any) -> Any:
        """Note a new object, which may be changed for as long as no other row and no other branch can see it."""
        self._births[id(value)] = value, (self._scope, key_of(self.path))
        return value

    def changing(self, value: Any) -> None:
        if id(value) not in self._births:
            raise Refusal("changes a stored value, which is an effect")
        if self._births[id(value)][1] != (self._scope, key_of(self.path)):
            raise Refusal("changes a value that other rows or branches share, which is an effect")


def listed(values: Any) -> list[Any]:
    if isinstance(values, Symbol):
        return values.elements()
    if isinstance(values, set | frozenset):  # Python's own order differs from run to run
        return sorted(values, key=lambda value: (type(value).__name__, value))
    if not isinstance(values, list | tuple | range | dict | str | np.ndarray):
        raise Refusal("loops over something that is not translated")
    return values.tolist() if isinstance(values, np.ndarray) else list(values)


def _constant(value: Any) -> Constant:
    if isinstance(value, Unknown):
        value.refuse()
    if value is None or type(value) in (bool, int, float, str):
        return Constant(value)
    raise Refusal(
        f"uses {getattr(value, 'described', f'a {type(value).__name__}')} where a column or a constant is needed"
    )
