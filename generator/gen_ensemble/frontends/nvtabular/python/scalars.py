"""One row's value, inside `apply` or `map`. It is a Python object there, so Python's rules hold and not NumPy's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.python import nulls, widening
from gen_ensemble.frontends.nvtabular.python.objects import Refusal
from gen_ensemble.frontends.nvtabular.python.tracing import Test, Trace, Traced, is_numpy_scalar, listed, native
from gen_ensemble.frontends.nvtabular.python.widening import EXACT, INT64_LIMIT
from gen_ensemble.ir.expressions.tree import COMPARISONS, HEAD, ITEM, MINUS, Tree

_ANY_INTEGER = 2.0**63
_LONGEST_SEARCHED = 64


@dataclasses.dataclass(eq=False, repr=False)
class Scalar(Traced):
    described = "a row's value"

    trace: Trace
    tree: Tree
    # On its size, where it is an integer.
    bound: float = _ANY_INTEGER
    # Whether it is a bool, an int or a float by the row, though its expression has one type.
    mixed: bool = False
    # Set for one of NumPy's scalars, which wrap around, and whose booleans do not count.
    numpy: np.dtype[Any] | None = None

    @classmethod
    def of_column(cls, trace: Trace, tree: Tree, as_numpy: bool = False) -> Scalar:
        kind = trace.kind(tree)
        if kind not in ("int", "float"):
            return cls(trace, tree, 1, numpy=np.dtype(bool) if as_numpy and kind == "bool" else None)
        dtype = trace.examined(tree).dtype
        if dtype == np.uint64:
            raise Refusal("applies a function to uint64 values, which int64 cannot hold")
        mixed = widening.type_varies(trace, tree)
        bound = 2.0 ** (8 * dtype.itemsize) if kind == "int" or mixed else 0
        wide = tree if dtype.itemsize == 8 else trace.make(f"{kind}64", tree)
        return cls(trace, wide, bound, mixed, dtype if as_numpy else None)

    @property
    def kind(self) -> str:
        return self.trace.kind(self)

    @property
    def narrow(self) -> Tree:
        """In the type that NumPy computes with."""
        if self.numpy is None or self.trace.examined(self).dtype == self.numpy:
            return self.tree
        return self.trace.make(self.numpy.name, self)

    def made(self, function: str, /, *arguments: Any, bound: float = _ANY_INTEGER, **keywords: Any) -> Scalar:
        return Scalar(self.trace, self.trace.make(function, *arguments, **keywords), bound)

    def truth(self) -> Tree:
        trace = self.trace
        kind = self.kind
        if kind == "list":  # an array of several elements has no truth, and a list is true if it has any
            return trace.make(">", trace.make("len", self), 0)
        if kind not in ("bool", "int", "float", "text"):
            raise Refusal(f"tests the truth of a {'split text' if kind == 'other' else kind}")
        if kind == "bool" and nulls.is_null(trace, self.tree) is False:
            return self.tree
        # NaN is true.
        test = trace.make("!=", self, "" if kind == "text" else 0)
        none = nulls.is_none(trace, self.tree)
        return test if none is False else trace.make("and", test, trace.negation(none))

    def number(self) -> Scalar:
        if self.kind == "list":
            raise Refusal("computes with a row's whole list")
        if self.kind == "float" and self.mixed and self.bound > EXACT:
            rounded = self.trace.make("between", self.trace.make("abs", self), EXACT, 2.0**64)
            self.trace.fails(rounded, "computes with a number beyond 2**53 that may be an integer or a float")
        return self.made("int64", self, bound=1) if self.kind == "bool" else self

    def integer(self) -> Scalar:
        """`int` of it."""
        if self.kind in ("int", "bool"):
            return Scalar(self.trace, self.number().tree, self.bound)
        if self.kind == "float":
            fits = self.trace.make("<", self.trace.make("abs", self.number()), INT64_LIMIT)
            self.trace.fails(self.trace.make("not", fits), "makes an integer of NaN, or of something beyond 64 bits")
        return self.made("int64", self)

    def text(self) -> Scalar:
        """`str` of it."""
        if self.mixed:
            raise Refusal("makes text of a number that is an integer only in some rows; `int` of it is translated")
        return Scalar(self.trace, nulls.as_text(self.trace, self.tree))

    def item(self, key: Any) -> Any:
        key = native(key)
        found = indexed(self.trace, self.tree, key)
        if isinstance(key, slice):
            return Scalar(self.trace, found)
        length = self.trace.make("len", self)
        self.trace.fails(self.trace.make("<", length, key + 1 if key >= 0 else -key), "raises IndexError")
        return Scalar.of_column(self.trace, found)


def of_test(trace: Trace, test: Test) -> Any:
    return test if isinstance(test, bool) else Scalar(trace, test, 1)


def indexed(trace: Trace, tree: Tree, key: Any) -> Tree:
    """Of text, split text or a list."""
    key = slice(*native((key.start, key.stop, key.step))) if isinstance(key, slice) else native(key)
    if type(key) is int:
        if trace.kind(tree) != "text":
            return trace.make(ITEM, tree, key)
        character = trace.make("substring", tree, key, key + 1 or None)
        return trace.make("where", trace.make("==", character, ""), math.nan, character)
    if not isinstance(key, slice) or key.step is not None:
        raise Refusal("indexes a row's value by something other than a constant place or slice")
    if not key.start and type(key.stop) is int and key.stop > 0:
        return trace.make(HEAD, tree, key.stop)
    return trace.make("substring", tree, key.start or 0, key.stop)


def _bound(value: Any) -> float:
    value = native(value)
    if isinstance(value, Scalar):
        return value.bound if value.kind != "float" or value.mixed else 0
    return min(abs(value), _ANY_INTEGER) if isinstance(value, int) else 0


def _is_mixed(*values: Any) -> bool:
    return any(isinstance(value, Scalar) and value.mixed for value in values)


def _is_numpy(value: Any) -> bool:
    return isinstance(value, Scalar) and value.numpy is not None


def numpy_type(value: Any) -> np.dtype[Any] | None:
    """The type of a row's value or a constant, if it is one of NumPy's numbers."""
    if isinstance(value, Scalar):
        return value.numpy
    return value.dtype if is_numpy_scalar(value) and not isinstance(value, str) else None


def _operand(trace: Trace, value: Any, other: Any) -> Any:
    """One of NumPy's constants as a row's value, where its width decides the result's. Else as one of Python's."""
    dtype = numpy_type(value)
    if isinstance(value, Scalar) or dtype is None:
        return native(value)
    if dtype == np.uint64:
        raise Refusal("computes with a uint64 constant, which NumPy mixes with other integers as floats")
    if dtype.itemsize == 8 or not _is_numpy(other):
        return native(value)
    return Scalar.of_column(trace, trace.make("astype", trace.make("full", other, value), dtype.name), as_numpy=True)


def operate(trace: Trace, sign: str, left: Any, right: Any) -> Any:
    """At least one side is a `Scalar`."""
    is_numpy = numpy_type(left) is not None or numpy_type(right) is not None
    left, right = _operand(trace, left, right), _operand(trace, right, left)
    if type(right) is int and right > 0 and trace.kind(left) == "int":  # the bits of an integer, by arithmetic
        if sign == "&" and right & (right + 1) == 0:
            sign = "%"
            right = right + 1
        elif sign in ("<<", ">>") and right < 63:
            sign = "*" if sign == "<<" else "//"
            right = 2**right
    kinds = {trace.kind(left), trace.kind(right)}
    if sign in COMPARISONS:
        result = _compared(trace, sign, left, right)
    elif kinds == {"bool"} and (sign in ("&", "|", "^") or (is_numpy and sign in ("+", "*"))):
        result = Scalar(trace, trace.make("xor" if sign == "^" else sign, left, right), 1)
    elif _is_numpy(left) and _is_numpy(right) and sign in ("+", "-", "*"):
        return Scalar.of_column(trace, trace.make(sign, left.narrow, right.narrow), as_numpy=True)
    else:
        result = _arithmetic(trace, sign, _counted(left), _counted(right))
    if not is_numpy or not isinstance(result, Scalar):
        return result
    dtype = trace.examined(result).dtype
    if _is_numpy(left) and _is_numpy(right) and dtype.kind == np.result_type(left.numpy, right.numpy).kind:
        dtype = np.result_type(left.numpy, right.numpy)
        return Scalar.of_column(trace, dataclasses.replace(result, numpy=dtype).narrow, as_numpy=True)
    return dataclasses.replace(result, numpy=dtype)


def _counted(value: Any) -> Any:
    if isinstance(value, Scalar):
        return value.number()
    return int(value) if isinstance(value, bool) else value


def _compared(trace: Trace, sign: str, left: Any, right: Any) -> Any:
    kinds = {trace.kind(left), trace.kind(right)}
    if "list" in kinds:
        raise Refusal("compares a row's whole list")
    if sign not in ("==", "!="):
        return Scalar(trace, trace.make(sign, left, right), 1)
    trees = trace.tree(left), trace.tree(right)
    # None equals None, and nothing of one kind equals anything of another.
    nones: Test = False
    if all(nulls.is_null(trace, tree) is not False for tree in trees):
        nones = trace.both(*(nulls.is_none(trace, tree) for tree in trees))
    unlike = "none" in kinds or ("text" in kinds and bool(kinds & {"bool", "int", "float"}))
    if nones is False and not unlike:
        return Scalar(trace, trace.make(sign, left, right), 1)
    equal = nones if unlike else trace.either(trace.make("==", left, right), nones)
    return of_test(trace, equal if sign == "==" else trace.negation(equal))


def _arithmetic(trace: Trace, sign: str, left: Any, right: Any) -> Scalar:
    tree = trace.make(sign, left, right)
    sides = (left, right)
    if sign == "/" or any(trace.kind(one) != "int" and not _is_mixed(one) for one in sides):
        return Scalar(trace, tree)
    bound = _bound_of(sign, _bound(left), _bound(right))
    if trace.kind(left) == trace.kind(right) == "int":
        tree = (
            _quotient(trace, tree, right, bound) if sign in ("//", "%") else _unwrapped(trace, tree, sign, sides, bound)
        )
    return Scalar(trace, tree, min(bound, _ANY_INTEGER), _is_mixed(*sides) or trace.kind(tree) == "float")


def _bound_of(sign: str, left: float, right: float) -> float:
    match sign:
        case "+" | "-":
            return left + right
        case "*":
            return left * right
        case "//":
            return left
        case "%":
            return right
    return left**right if right <= 15 else math.inf


def _quotient(trace: Trace, tree: Tree, divisor: Any, bound: float) -> Tree:
    """An expression gives it as a float, unless the divisor is a positive constant."""
    if trace.kind(tree) != "float":
        return tree
    if isinstance(divisor, Scalar):
        trace.fails(trace.make("==", divisor, 0), "divides by zero")
    if bound > EXACT:
        trace.fails(trace.make(">=", trace.make("abs", tree), EXACT), "has a quotient beyond 2**53")
    return trace.make("int64", tree)


def _unwrapped(trace: Trace, tree: Tree, sign: str, sides: Sequence[Any], bound: float) -> Tree:
    """Python's integers never wrap around, so a request in which one would is failed."""
    if bound >= _ANY_INTEGER and trace.kind(tree) == "int":
        widening.fail_if_wrapped(trace, sign, *sides)
    return tree


def signed(value: Scalar, function: str) -> Scalar:
    """Its negative or its absolute value."""
    if value.numpy is not None:
        return Scalar.of_column(value.trace, value.trace.make(function, value.narrow), as_numpy=True)
    number = value.number()
    return Scalar(value.trace, value.trace.make(function, number), number.bound, number.mixed)


def inverted(value: Scalar) -> Any:
    if value.kind == "bool" and value.numpy is not None:
        return dataclasses.replace(value, tree=value.trace.make("not", value))
    if value.kind not in ("bool", "int") or value.mixed:
        raise Refusal("uses `~` on something that is not an integer")
    return operate(value.trace, "-", signed(value, MINUS), 1)


def _differ_in_type(trace: Trace, values: Sequence[Any]) -> bool:
    kinds = {trace.kind(value) for value in values if value is not None}
    # At 64 bits, NumPy's numbers and Python's compute and print alike.
    types = [value.numpy if isinstance(value, Scalar) else None for value in values if value is not None]
    narrow = {dtype if dtype is not None and dtype.itemsize < 8 else None for dtype in types}
    return _is_mixed(*values) or ("text" not in kinds and len(kinds) > 1) or len(narrow) > 1


def _one_of(trace: Trace, tree: Tree, values: Sequence[Any]) -> Scalar:
    """The value of an expression that chooses among these."""
    mixed = _differ_in_type(trace, values)
    types = {numpy_type(value) for value in values if value is not None}
    shared = types.pop() if len(types) == 1 and not mixed else None
    if shared is not None and (shared.name in ("uint64", "float16")):  # no expression casts to these
        shared = None
    if shared is None and any(numpy_type(value) is not None for value in values):
        trace.of_either_library.add(id(tree))
    return Scalar(trace, tree, max(map(_bound, values)), mixed, shared)


def _as_whole(value: Any, other: Any) -> Any:
    """A float such as -1.0 as an integer, if the other choice is a row's integer, which then stays exact."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < EXACT
    return int(value) if is_whole and isinstance(other, Scalar) and other.kind == "int" else value


def chosen(trace: Trace, condition: Test, first: Any, second: Any) -> Any:
    """`first if condition else second`, for numbers, texts and None."""
    if isinstance(condition, bool) or first is second:
        return first if condition else second
    if first is True and second is False:
        return Scalar(trace, condition, 1)
    tree = trace.make("where", condition, _as_whole(first, second), _as_whole(second, first))
    return _one_of(trace, tree, (first, second))


def contains(trace: Trace, whole: Any, part: Any) -> Any:
    """`part in whole`."""
    if isinstance(whole, Scalar):
        if whole.kind == "text":
            return whole.made("contains", whole, part, regex=False, bound=1)
        return whole.made("isin", part, whole, bound=1)
    choices = _pieces(whole) if isinstance(whole, str) else listed(whole)
    return of_test(trace, _among(part, choices))


def _pieces(text: str) -> list[str]:
    if len(text) > _LONGEST_SEARCHED:
        raise Refusal(f"looks for a row's value inside a text of more than {_LONGEST_SEARCHED} characters")
    return sorted({text[start:end] for end in range(len(text) + 1) for start in range(end + 1)})


def _among(value: Scalar, choices: list[Any]) -> Test:
    """NaN equals nothing."""
    trace = value.trace
    constants = [one for one in choices if not isinstance(one, Scalar | None) and one == one]
    found: Test = trace.make("isin", value, constants)
    for one in choices:
        if isinstance(one, Scalar | None):
            equal = _compared(trace, "==", value, one)
            found = trace.either(found, equal.tree if isinstance(equal, Scalar) else equal)
    return found


def looked_up(key: Scalar, entries: dict[Any, Any], *default: Any) -> Any:
    """Without a default, a missing key raises."""
    trace = key.trace
    values = [*entries.values(), *default]
    if values and all(isinstance(one, tuple | list) and len(one) == len(values[0]) for one in values):
        return tuple(
            looked_up(key, {name: one[at] for name, one in entries.items()}, *(one[at] for one in default))
            for at in range(len(values[0]))
        )
    if not default:
        trace.fails(trace.negation(_among(key, list(entries))), "raises KeyError")
    plain = {one: value for one, value in entries.items() if one is not None and one == one}
    # With a default, the keys are matched as a dict does it, and not as `Series.map` does.
    otherwise = default[0] if default else values[0]
    tree = trace.make("map", key, plain, otherwise)
    found = _one_of(trace, tree, values)
    return chosen(trace, nulls.is_none(trace, key.tree), entries[None], found) if None in entries else found


def extreme(trace: Trace, sign: str, values: Sequence[Any]) -> Any:
    """`min` and `max` keep the earlier one unless the later beats it, which decides what NaN does."""
    best, *others = values
    for other in others:
        if isinstance(best, Scalar) or isinstance(other, Scalar):
            best = chosen(trace, trace.make(sign, other, best), other, best)
        else:
            best = min(best, other) if sign == "<" else max(best, other)
    return best
