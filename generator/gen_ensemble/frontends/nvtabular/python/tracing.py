"""Holds the expression that a translation is building, and the conditions under which the current step is reached."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions.compile import Compiler
from gen_ensemble.codegen.expressions.terms import Duration
from gen_ensemble.frontends.nvtabular.python.objects import Name, Symbol, TranslationError, Unknown
from gen_ensemble.ir.expressions.errors import Invalid, Misused
from gen_ensemble.ir.expressions.tree import Call, Constant, Entries, Items, Reference, Tree

T = TypeVar("T")
MAX_STEPS = 200_000
MAX_ELEMENTS = 1_000_000
# Large constants and new nodes take time too, so they are counted as steps at these rates.
_ELEMENTS_PER_STEP = 50
_STEPS_PER_NODE = 10
# A test is a condition on a row, or its answer if that is the same for all rows.
Test = Tree | bool
# A literal is a condition and whether it holds. Equal trees are the same object, so they are compared by identity.
Literal = tuple[Tree, bool]
# A path lists the branches that were taken to reach an instruction.
Path = tuple[Literal, ...]


def path_key(path: Sequence[Literal]) -> list[tuple[int, bool]]:
    """Return a value by which paths can be compared and hashed."""
    return [(id(tree), holds) for tree, holds in path]


class TracedValue(Symbol):
    """A symbol whose value in each row is an expression."""

    tree: Tree


class Trace:
    """The state that all the steps of one translation share.

    It makes the nodes of the expression, and gives equal nodes the same identity. It also limits the work that a
    function may take, collects the conditions under which the function raises, and guards against side effects.
    """

    def __init__(self, compiler: Compiler, anchor: Tree, call: Callable[..., Any], pandas: str) -> None:
        """Start a translation.

        `anchor` is any column that has the function's rows. `call` calls an object, given this trace, the object and
        its arguments. `pandas` is the version of pandas that the function was fitted with.
        """
        self.on_pandas_2 = compiler.fitted_on_cpu and not pandas.startswith(("0.", "1.")) and bool(pandas)
        self._compile = compiler.compile
        self.on_cpu = compiler.fitted_on_cpu
        self.anchor = anchor
        self.call = functools.partial(call, self)
        # This tells whether the nulls of a column that an earlier operator made are None or NaN, if that is known.
        self.null_of: Callable[[Reference], str | None] = lambda column: None
        self.path: Path = ()
        # The location of the current step is its file, its function and its line.
        self.location = ("", "", 0)
        # This is the operator or function of the current step, as the user spells it.
        self.operation = ""
        self.depth = 0
        # These are the ids of the nodes whose type in pandas depends on the rows in the batch.
        self.type_varies_ids: set[int] = set()
        # These are the ids of the nodes whose type is known not to depend on the rows.
        self.type_fixed_ids: set[int] = set()
        # These are the ids of the nodes whose value is a NumPy scalar in some rows and a Python number in others.
        self.numpy_or_python: set[int] = set()
        self._steps = 0.0
        # This holds the location and the operation that made each node, by the node's id.
        self._origins: dict[int, tuple[tuple[str, str, int], str]] = {}
        # This holds each condition under which the original function would have raised, with a message.
        self._failures: dict[int, tuple[Tree, str]] = {}
        self._nodes: dict[object, Tree] = {}
        # The scope identifies the function of one row that is being interpreted, or the top level.
        self._scope = object()
        # This holds each mutable object that the function made, with the scope and the path in which it was made.
        self._new_objects: dict[int, tuple[object, object, Path]] = {}

    def spend(self, steps: float = 1) -> None:
        """Count some steps of work, and refuse a function that takes too many."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise TranslationError(f"takes more than {MAX_STEPS:,} steps to follow, which is the limit")

    def check_size(self, value: T) -> T:
        """Return a constant that was just made or read, unless it is too large.

        Its elements count as steps, so that a loop over large constants reaches the limit quickly too.
        """
        size = 0
        pending = [value]
        while pending and size <= MAX_ELEMENTS:
            item: Any = pending.pop()
            if isinstance(item, list | tuple | set | frozenset | dict):
                pending.extend(item.values() if isinstance(item, dict) else item)
            size += length_of(item)
        if size > MAX_ELEMENTS:
            raise too_large()
        self.spend(size / _ELEMENTS_PER_STEP)
        return value

    def location_of(self, tree: Tree) -> tuple[str, str, int]:
        return self._origins[id(tree)][0]

    def untranslatable(self, error: Invalid) -> TranslationError:
        """Turn an error of the expression compiler into a refusal that points at the user's own code."""
        location, operation = self._origins.get(id(error.node), (self.location, self.operation))
        # These messages name a function of the expression language, which the user never wrote.
        reason = "" if isinstance(error, Misused) else f": {error}"
        what = f"`{operation}`" if operation else "something"
        refusal = TranslationError(f"uses {what} in a way that is not translated{reason}", harmless=True)
        refusal.location = location
        return refusal

    def tree(self, value: Any) -> Tree:
        """Return the expression for a symbol or a constant."""
        if isinstance(value, Tree):
            return value
        if isinstance(value, TracedValue):
            return value.tree
        if isinstance(value, np.datetime64):
            return self.make("timestamp", str(value))
        if isinstance(value, np.timedelta64):
            return self.make("timedelta", int(value.astype("m8[ns]").astype(np.int64)))
        if isinstance(value, list | tuple | range | np.ndarray | set | frozenset):
            items = tuple(map(self.tree, self.check_size(constant_elements(value))))
            return self._nodes.setdefault((Items, *map(id, items)), Items(items))
        if isinstance(value, dict):
            entries = Entries(
                tuple((_constant(key), _constant(entry)) for key, entry in self.check_size(value).items())
            )
            return self._nodes.setdefault((Entries, str(entries)), entries)
        constant = _constant(value)
        return self._nodes.setdefault(str(constant), constant)

    def make(self, function: str, /, *arguments: Any, **keywords: Any) -> Tree:
        """Return the node that calls a function of the expression language, reusing an equal node if there is one."""
        positional = tuple(map(self.tree, arguments))
        named = tuple((name, self.tree(value)) for name, value in keywords.items())
        call = Call(function, positional, named)
        node = self._nodes.setdefault((function, *keywords, *map(id, call.children)), call)
        if node is call:
            self._origins[id(node)] = self.location, self.operation
            self.spend(_STEPS_PER_NODE)
        return node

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

    def compiled(self, value: Any) -> Any:
        """Compile a value's expression, so that the caller can read its type and whether it has nulls."""
        return self._compile(self.tree(value))

    def kind(self, value: Any) -> str:
        """Return the kind of a value: bool, int, float, text, time, duration, list, none or other."""
        compiled = self.compiled(value)
        if not isinstance(compiled, Column):
            kinds = {bool: "bool", int: "int", float: "float", str: "text", type(None): "none", Duration: "duration"}
            return kinds.get(type(compiled), "other")
        if compiled.offsets or compiled.timestamp:
            return "list" if compiled.offsets else "time"
        return {"b": "bool", "f": "float", "O": "text"}.get(compiled.dtype.kind, "int")

    def all_of(self, path: Sequence[Literal]) -> Tree:
        """Return the condition that holds in exactly the rows that take a path."""
        tests = [tree if holds else self.make("not", tree) for tree, holds in path]
        return functools.reduce(functools.partial(self.make, "and"), tests)

    def fail_where(self, condition: Test, what: str) -> None:
        """Make a request fail if a row on the current path meets the condition.

        This is for rows in which the original function raises, or in which an expression cannot give its answer.
        """
        if condition is False:
            return
        path = self.path if condition is True else (*self.path, (condition, True))
        if not path:
            raise TranslationError(f"always {what}")
        failure = self.all_of(path)
        _, function, line = self.location
        self._failures.setdefault(id(failure), (failure, f"{function} {what}, at line {line}"))

    def with_checks(self, tree: Tree) -> Tree:
        """Wrap the finished expression in a check for each failure that was recorded."""
        for condition, message in self._failures.values():
            tree = self.make("require", tree, self.make("not", condition), message)
        return tree

    @contextlib.contextmanager
    def for_each_row(self, mask: Tree | None) -> Iterator[None]:
        """Interpret the enclosed steps as a function of one row, for the rows in which `mask` holds."""
        outer_scope = self.enter_row()
        path = self.path
        self.path = (*path, (mask, True)) if mask else path
        try:
            yield
        finally:
            self.path = path
            self.leave_row(outer_scope)

    def enter_row(self) -> object:
        """Start a new scope, in which no object that was made earlier may be changed. Return the outer scope."""
        outer_scope = self._scope
        self._scope = object()
        return outer_scope

    def leave_row(self, outer_scope: object) -> None:
        self._scope = outer_scope

    def track_new(self, value: Any) -> Any:
        """Note a new object, which may be changed for as long as no other row and no other branch can see it."""
        self._new_objects[id(value)] = value, self._scope, self.path
        return value

    def branches_since(self, value: Any) -> Path:
        """Return the branches that were taken since an object was made, or refuse if changing it would be an effect."""
        if id(value) not in self._new_objects:
            raise TranslationError("changes a stored value, which is an effect")
        _, scope, path = self._new_objects[id(value)]
        if scope is not self._scope or path_key(self.path[: len(path)]) != path_key(path):
            raise TranslationError(
                "changes a value that other rows share, so the original's answer depended on the batch"
            )
        return self.path[len(path) :]

    def check_mutable(self, value: Any) -> None:
        """Refuse a change to an object that anything but the current row and branch can see."""
        if self.branches_since(value):
            raise TranslationError("changes a list or a dict for only some rows, which is not translated")


def too_large() -> TranslationError:
    return TranslationError(f"makes a constant of more than {MAX_ELEMENTS:,} elements, which is the limit")


def length_of(value: Any) -> int:
    """Return the number of a value's own elements, characters or 64-bit words."""
    if isinstance(value, int):
        return value.bit_length() // 64
    if isinstance(value, np.ndarray):
        return value.size
    return len(value) if isinstance(value, str | bytes | list | tuple | dict | set | frozenset) else 0


def is_numpy_scalar(value: Any) -> bool:
    """Return whether a value is a NumPy scalar. Times are left out, since NumPy's stand for those of every library."""
    return isinstance(value, np.generic) and value.dtype.kind in "biufU"


def to_python(value: Any) -> Any:
    """Return the value with Python's own numbers in place of NumPy's, also inside containers."""
    if isinstance(value, dict):
        return {to_python(key): to_python(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map(to_python, value))
    return value.item() if is_numpy_scalar(value) else value


def constant_elements(values: Any) -> list[Any]:
    """Return the elements as plain Python constants, for uses in which NumPy's scalars and Python's act alike."""
    if isinstance(values, np.ndarray):
        return list(values.tolist())
    return [value.item() if is_numpy_scalar(value) else value for value in loop_elements(values)]


def loop_elements(values: Any) -> list[Any]:
    """Return the elements as a `for` loop gets them."""
    if isinstance(values, Symbol):
        return values.elements()
    # Python's own order of a set differs from run to run, and a build must be reproducible.
    if isinstance(values, set | frozenset):
        return sorted(values, key=lambda value: (type(to_python(value)).__name__, value))
    if not isinstance(values, list | tuple | range | dict | str | np.ndarray):
        raise TranslationError("loops over something that is not translated")
    if isinstance(values, range) and values[MAX_ELEMENTS:]:
        raise too_large()
    return list(values)


def _constant(value: Any) -> Constant:
    if isinstance(value, Unknown):
        value.refuse()
    if is_numpy_scalar(value):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return Constant(value)
    what = f"`{value}`" if isinstance(value, Name) else getattr(value, "description", f"a {type(value).__name__}")
    raise TranslationError(f"uses {what} where a column or a constant is needed")
