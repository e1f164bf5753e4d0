"""Defines the symbol for one row's value, inside `apply` or `map`, and the operations on it.

The value is a Python object there, so Python's rules hold and not NumPy's.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.python import nulls, widening
from gen_ensemble.frontends.nvtabular.python.objects import TranslationError
from gen_ensemble.frontends.nvtabular.python.tracing import (
    Test,
    Trace,
    TracedValue,
    constant_elements,
    is_numpy_scalar,
    to_python,
)
from gen_ensemble.frontends.nvtabular.python.widening import EXACT_FLOAT_LIMIT, INT64_LIMIT
from gen_ensemble.ir.expressions.tree import COMPARISONS, HEAD, ITEM, MINUS, Tree

_ANY_INTEGER = 2.0**63
_MAX_SEARCHED_LENGTH = 64


@dataclasses.dataclass(eq=False, repr=False)
class Scalar(TracedValue):
    """The value of any one row, held as the expression that computes it."""

    description = "a row's value"

    trace: Trace
    tree: Tree
    # If the value is an integer, this is an upper bound on its magnitude, which tells when it could overflow.
    bound: float = _ANY_INTEGER
    # This is true if the value is a bool, an int or a float depending on the row, though its expression has one type.
    mixed: bool = False
    # This is the type of a NumPy scalar. Unlike Python's numbers, those wrap around, and their booleans do not add up.
    numpy: np.dtype[Any] | None = None

    @classmethod
    def of_column(cls, trace: Trace, tree: Tree, as_numpy: bool = False) -> Scalar:
        """Return a row's value of a column. Numbers are widened to 64 bits, as Python's are."""
        kind = trace.kind(tree)
        if kind not in ("int", "float"):
            return cls(trace, tree, 1, numpy=np.dtype(bool) if as_numpy and kind == "bool" else None)
        dtype = trace.compiled(tree).dtype
        if dtype == np.uint64:
            raise TranslationError("applies a function to uint64 values, which int64 cannot hold")
        mixed = widening.type_varies(trace, tree)
        bound = 2.0 ** (8 * dtype.itemsize) if kind == "int" or mixed else 0
        wide = tree if dtype.itemsize == 8 else trace.make(f"{kind}64", tree)
        return cls(trace, wide, bound, mixed, dtype if as_numpy else None)

    @property
    def kind(self) -> str:
        return self.trace.kind(self)

    @property
    def narrow(self) -> Tree:
        """The expression in the type that NumPy computes with, which may be narrower than 64 bits."""
        if self.numpy is None or self.trace.compiled(self).dtype == self.numpy:
            return self.tree
        return self.trace.make(self.numpy.name, self)

    def derive(self, function: str, /, *arguments: Any, bound: float = _ANY_INTEGER, **keywords: Any) -> Scalar:
        """Return the value that a function of the expression language gives for these arguments."""
        return Scalar(self.trace, self.trace.make(function, *arguments, **keywords), bound)

    def truth(self) -> Tree:
        """Model `bool(value)`."""
        trace = self.trace
        kind = self.kind
        # A list is true if it has any element. An array of several elements would have no truth at all.
        if kind == "list":
            return trace.make(">", trace.make("len", self), 0)
        if kind not in ("bool", "int", "float", "text"):
            raise TranslationError(f"tests the truth of a {'split text' if kind == 'other' else kind}")
        if kind == "bool" and nulls.is_null(trace, self.tree) is False:
            return self.tree
        # NaN is true.
        test = trace.make("!=", self, "" if kind == "text" else 0)
        is_none = nulls.is_none(trace, self.tree)
        return test if is_none is False else trace.make("and", test, trace.negation(is_none))

    def number(self) -> Scalar:
        """Return the value as an operand of arithmetic, in which a bool is an integer."""
        if self.kind == "list":
            raise TranslationError("computes with a row's whole list")
        if self.kind == "float" and self.mixed and self.bound > EXACT_FLOAT_LIMIT:
            rounded = self.trace.make("between", self.trace.make("abs", self), EXACT_FLOAT_LIMIT, 2.0**64)
            self.trace.fail_where(rounded, "computes with a number beyond 2**53 that may be an integer or a float")
        return self.derive("int64", self, bound=1) if self.kind == "bool" else self

    def integer(self) -> Scalar:
        """Model `int(value)`."""
        if self.kind in ("int", "bool"):
            return Scalar(self.trace, self.number().tree, self.bound)
        if self.kind == "float":
            fits = self.trace.make("<", self.trace.make("abs", self.number()), INT64_LIMIT)
            self.trace.fail_where(
                self.trace.make("not", fits), "makes an integer of NaN, or of something beyond 64 bits"
            )
        return self.derive("int64", self)

    def text(self) -> Scalar:
        """Model `str(value)`."""
        if self.mixed:
            raise TranslationError(
                "makes text of a number that is an integer only in some rows; `int` of it is translated"
            )
        return Scalar(self.trace, nulls.as_text(self.trace, self.tree))

    def item(self, key: Any) -> Any:
        key = to_python(key)
        indexed_tree = indexed(self.trace, self.tree, key)
        if isinstance(key, slice):
            return Scalar(self.trace, indexed_tree)
        length = self.trace.make("len", self)
        self.trace.fail_where(self.trace.make("<", length, key + 1 if key >= 0 else -key), "raises IndexError")
        return Scalar.of_column(self.trace, indexed_tree)


def from_test(trace: Trace, test: Test) -> Any:
    """Return a test as a value that the function can hold: a bool, or a row's value."""
    return test if isinstance(test, bool) else Scalar(trace, test, 1)


def indexed(trace: Trace, tree: Tree, key: Any) -> Tree:
    """Model `value[key]` for text, split text or a list."""
    key = slice(*to_python((key.start, key.stop, key.step))) if isinstance(key, slice) else to_python(key)
    if type(key) is int:
        if trace.kind(tree) != "text":
            return trace.make(ITEM, tree, key)
        character = trace.make("substring", tree, key, key + 1 or None)
        return trace.make("where", trace.make("==", character, ""), math.nan, character)
    if not isinstance(key, slice) or key.step is not None:
        raise TranslationError("indexes a row's value by something other than a constant place or slice")
    if not key.start and type(key.stop) is int and key.stop > 0:
        return trace.make(HEAD, tree, key.stop)
    return trace.make("substring", tree, key.start or 0, key.stop)


def _bound(value: Any) -> float:
    value = to_python(value)
    if isinstance(value, Scalar):
        return value.bound if value.kind != "float" or value.mixed else 0
    return min(abs(value), _ANY_INTEGER) if isinstance(value, int) else 0


def _is_mixed(*values: Any) -> bool:
    return any(isinstance(value, Scalar) and value.mixed for value in values)


def _is_numpy(value: Any) -> bool:
    return isinstance(value, Scalar) and value.numpy is not None


def numpy_type(value: Any) -> np.dtype[Any] | None:
    """Return the type of a row's value or a constant if it is a NumPy number, and otherwise None."""
    if isinstance(value, Scalar):
        return value.numpy
    return value.dtype if is_numpy_scalar(value) and not isinstance(value, str) else None


def _operand(trace: Trace, value: Any, other: Any) -> Any:
    """Prepare an operand of `operate`.

    A NumPy constant becomes a row's value if its width decides the result's width, and a Python number otherwise.
    """
    dtype = numpy_type(value)
    if isinstance(value, Scalar) or dtype is None:
        return to_python(value)
    if dtype == np.uint64:
        raise TranslationError("computes with a uint64 constant, which NumPy mixes with other integers as floats")
    if dtype.itemsize == 8 or not _is_numpy(other):
        return to_python(value)
    return Scalar.of_column(trace, trace.make("astype", trace.make("full", other, value), dtype.name), as_numpy=True)


def operate(trace: Trace, op: str, left: Any, right: Any) -> Any:
    """Model `left op right`, where at least one side is a `Scalar`."""
    is_numpy = numpy_type(left) is not None or numpy_type(right) is not None
    operands = [_operand(trace, left, right), _operand(trace, right, left)]
    left, right = operands
    # Masks and shifts of an integer's bits are rewritten as arithmetic.
    if type(right) is int and right > 0 and trace.kind(left) == "int":
        if op == "&" and right & (right + 1) == 0:
            op = "%"
            right = right + 1
        elif op in ("<<", ">>") and right < 63:
            op = "*" if op == "<<" else "//"
            right = 2**right
    kinds = {trace.kind(left), trace.kind(right)}
    if op in COMPARISONS:
        result = _compare(trace, op, left, right)
    elif kinds == {"bool"} and (op in ("&", "|", "^") or (is_numpy and op in ("+", "*"))):
        result = Scalar(trace, trace.make("xor" if op == "^" else op, left, right), 1)
    elif _is_numpy(left) and _is_numpy(right) and op in ("+", "-", "*"):
        return Scalar.of_column(trace, trace.make(op, left.narrow, right.narrow), as_numpy=True)
    else:
        result = _arithmetic(trace, op, _as_number(left), _as_number(right))
    if not is_numpy or not isinstance(result, Scalar):
        return result
    dtype = trace.compiled(result).dtype
    if _is_numpy(left) and _is_numpy(right) and dtype.kind == np.result_type(left.numpy, right.numpy).kind:
        dtype = np.result_type(left.numpy, right.numpy)
        return Scalar.of_column(trace, dataclasses.replace(result, numpy=dtype).narrow, as_numpy=True)
    return dataclasses.replace(result, numpy=dtype)


def _as_number(value: Any) -> Any:
    if isinstance(value, Scalar):
        return value.number()
    return int(value) if isinstance(value, bool) else value


def _compare(trace: Trace, op: str, left: Any, right: Any) -> Any:
    kinds = {trace.kind(left), trace.kind(right)}
    if "list" in kinds:
        raise TranslationError("compares a row's whole list")
    if op not in ("==", "!="):
        return Scalar(trace, trace.make(op, left, right), 1)
    trees = trace.tree(left), trace.tree(right)
    # None equals None, and text never equals a number.
    both_none: Test = False
    if all(nulls.is_null(trace, tree) is not False for tree in trees):
        both_none = trace.both(*(nulls.is_none(trace, tree) for tree in trees))
    kinds_differ = "none" in kinds or ("text" in kinds and bool(kinds & {"bool", "int", "float"}))
    if both_none is False and not kinds_differ:
        return Scalar(trace, trace.make(op, left, right), 1)
    equal = both_none if kinds_differ else trace.either(trace.make("==", left, right), both_none)
    return from_test(trace, equal if op == "==" else trace.negation(equal))


def _arithmetic(trace: Trace, op: str, left: Any, right: Any) -> Scalar:
    tree = trace.make(op, left, right)
    operands = (left, right)
    if op == "/" or any(trace.kind(operand) != "int" and not _is_mixed(operand) for operand in operands):
        return Scalar(trace, tree)
    bound = _result_bound(op, _bound(left), _bound(right))
    if trace.kind(left) == trace.kind(right) == "int":
        if op in ("//", "%"):
            tree = _quotient(trace, tree, right, bound)
        else:
            tree = _fail_on_overflow(trace, tree, op, operands, bound)
    return Scalar(trace, tree, min(bound, _ANY_INTEGER), _is_mixed(*operands) or trace.kind(tree) == "float")


def _result_bound(op: str, left: float, right: float) -> float:
    """Return an upper bound on the magnitude of an operation's result, given the bounds of its operands."""
    match op:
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
    """Return the result of `//` or `%` on integers as an integer.

    An expression gives it as a float, unless the divisor is a positive constant.
    """
    if trace.kind(tree) != "float":
        return tree
    if isinstance(divisor, Scalar):
        trace.fail_where(trace.make("==", divisor, 0), "divides by zero")
    if bound > EXACT_FLOAT_LIMIT:
        trace.fail_where(trace.make(">=", trace.make("abs", tree), EXACT_FLOAT_LIMIT), "has a quotient beyond 2**53")
    return trace.make("int64", tree)


def _fail_on_overflow(trace: Trace, tree: Tree, op: str, operands: Sequence[Any], bound: float) -> Tree:
    """Fail the rows in which integer arithmetic would wrap around, because Python's integers never do."""
    if bound >= _ANY_INTEGER and trace.kind(tree) == "int":
        widening.fail_if_wrapped(trace, op, *operands)
    return tree


def negate_or_abs(value: Scalar, function: str) -> Scalar:
    """Model the negative or the absolute value of a number, as `function` says."""
    if value.numpy is not None:
        return Scalar.of_column(value.trace, value.trace.make(function, value.narrow), as_numpy=True)
    number = value.number()
    return Scalar(value.trace, value.trace.make(function, number), number.bound, number.mixed)


def invert(value: Scalar) -> Any:
    if value.kind == "bool" and value.numpy is not None:
        return dataclasses.replace(value, tree=value.trace.make("not", value))
    if value.kind not in ("bool", "int") or value.mixed:
        raise TranslationError("uses `~` on something that is not an integer")
    return operate(value.trace, "-", negate_or_abs(value, MINUS), 1)


def _differ_in_type(trace: Trace, values: Sequence[Any]) -> bool:
    kinds = {trace.kind(value) for value in values if value is not None}
    # At 64 bits, NumPy's numbers and Python's compute and print alike.
    types = [value.numpy if isinstance(value, Scalar) else None for value in values if value is not None]
    narrow = {dtype if dtype is not None and dtype.itemsize < 8 else None for dtype in types}
    return _is_mixed(*values) or ("text" not in kinds and len(kinds) > 1) or len(narrow) > 1


def _one_of(trace: Trace, tree: Tree, values: Sequence[Any]) -> Scalar:
    """Wrap an expression that chooses among these values, with the bound and the type that they share."""
    mixed = _differ_in_type(trace, values)
    types = {numpy_type(value) for value in values if value is not None}
    shared_dtype = types.pop() if len(types) == 1 and not mixed else None
    # No expression can cast to these types.
    if shared_dtype is not None and (shared_dtype.name in ("uint64", "float16")):
        shared_dtype = None
    if shared_dtype is None and any(numpy_type(value) is not None for value in values):
        trace.numpy_or_python.add(id(tree))
    return Scalar(trace, tree, max(map(_bound, values)), mixed, shared_dtype)


def _as_whole(value: Any, other: Any) -> Any:
    """Convert a float such as -1.0 to an integer if the other choice is a row's integer, so that it stays exact."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < EXACT_FLOAT_LIMIT
    return int(value) if is_whole and isinstance(other, Scalar) and other.kind == "int" else value


def choose(trace: Trace, condition: Test, first: Any, second: Any) -> Any:
    """Model `first if condition else second`, for numbers, text and None."""
    if isinstance(condition, bool) or first is second:
        return first if condition else second
    if first is True and second is False:
        return Scalar(trace, condition, 1)
    tree = trace.make("where", condition, _as_whole(first, second), _as_whole(second, first))
    return _one_of(trace, tree, (first, second))


def contains(trace: Trace, container: Any, member: Any) -> Any:
    """Model `member in container`, where at least one of them is a row's value."""
    if isinstance(container, Scalar):
        if container.kind == "text":
            return container.derive("contains", container, member, regex=False, bound=1)
        return container.derive("isin", member, container, bound=1)
    choices = _substrings(container) if isinstance(container, str) else constant_elements(container)
    return from_test(trace, _among(member, choices))


def _substrings(text: str) -> list[str]:
    if len(text) > _MAX_SEARCHED_LENGTH:
        raise TranslationError(f"looks for a row's value inside a text of more than {_MAX_SEARCHED_LENGTH} characters")
    return sorted({text[start:end] for end in range(len(text) + 1) for start in range(end + 1)})


def _among(value: Scalar, choices: list[Any]) -> Test:
    """Test whether the value is among the choices. NaN equals nothing, so it is left out."""
    trace = value.trace
    constants = [choice for choice in choices if not isinstance(choice, Scalar | None) and choice == choice]
    matches: Test = trace.make("isin", value, constants)
    for choice in choices:
        if isinstance(choice, Scalar | None):
            equal = _compare(trace, "==", value, choice)
            matches = trace.either(matches, equal.tree if isinstance(equal, Scalar) else equal)
    return matches


def look_up(key: Scalar, entries: dict[Any, Any], *default: Any) -> Any:
    """Model `entries.get(key, default)`, or `entries[key]` if no default is given."""
    trace = key.trace
    values = [*entries.values(), *default]
    if values and all(isinstance(value, tuple | list) and len(value) == len(values[0]) for value in values):
        # The values are tuples of one length, so each position is looked up on its own.
        results = []
        for index in range(len(values[0])):
            entries_at_index = {name: value[index] for name, value in entries.items()}
            results.append(look_up(key, entries_at_index, *(value[index] for value in default)))
        return tuple(results)
    if not default:
        trace.fail_where(trace.negation(_among(key, list(entries))), "raises KeyError")
    non_null_entries = {
        entry_key: value for entry_key, value in entries.items() if entry_key is not None and entry_key == entry_key
    }
    # With a default, `map` matches the keys as a dict does, and not as `Series.map` does.
    otherwise = default[0] if default else values[0]
    tree = trace.make("map", key, non_null_entries, otherwise)
    result = _one_of(trace, tree, values)
    return choose(trace, nulls.is_none(trace, key.tree), entries[None], result) if None in entries else result


def min_or_max(trace: Trace, comparison: str, values: Sequence[Any]) -> Any:
    """Model `min` or `max`. Python keeps the earlier value unless a later one beats it, which decides what NaN does."""
    best, *others = values
    for other in others:
        if isinstance(best, Scalar) or isinstance(other, Scalar):
            best = choose(trace, trace.make(comparison, other, best), other, best)
        else:
            best = min(best, other) if comparison == "<" else max(best, other)
    return best
