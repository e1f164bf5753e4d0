"""Models `isinstance` and `type`, by asking Python itself about every class that a value could have."""

from __future__ import annotations

import collections.abc
import functools
import numbers
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.python import nulls, scalars
from gen_ensemble.frontends.nvtabular.python.frames import Frame
from gen_ensemble.frontends.nvtabular.python.objects import Function, Name, Partial, Symbol, TranslationError
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import Series
from gen_ensemble.frontends.nvtabular.python.tracing import Test, Trace
from gen_ensemble.ir.expressions.tree import Call

_BUILT_IN = (bool, bytes, complex, dict, float, frozenset, int, list, object, range, set, str, tuple, type(None))
_NUMPY_CLASS_NAMES = (
    "bool_", "double", "float16", "float32", "float64", "floating", "generic", "inexact", "int16", "int32",
    "int64", "int8", "int_", "integer", "ndarray", "number", "signedinteger", "single", "str_", "uint16", "uint32",
    "uint64", "uint8", "unsignedinteger",
)  # fmt: skip
# The build does not import pandas, so these empty classes stand in for its classes.
_SERIES = type("Series", (), {})
_DATA_FRAME = type("DataFrame", (), {})
_CLASSES: dict[str, type] = {
    **{f"builtins.{built_in.__name__}": built_in for built_in in _BUILT_IN},
    **{f"numpy.{name}": getattr(np, name) for name in _NUMPY_CLASS_NAMES},
    # A saved function may use this name, which NumPy 2 lacks.
    "numpy.float_": np.float64,
    **{f"numbers.{name}": getattr(numbers, name) for name in ("Number", "Real", "Integral")},
    "collections.abc.Mapping": collections.abc.Mapping,
    "pandas.Series": _SERIES,
    "pandas.DataFrame": _DATA_FRAME,
}
_PYTHON_CLASSES: dict[str, type] = {"bool": bool, "int": int, "float": float, "text": str}
_NUMPY_CLASSES: dict[str, set[type]] = {
    "bool": {np.bool_},
    "int": {np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32},
    "float": {np.float32, np.float64},
    "text": {np.str_},
}


class RowType(Symbol):
    """The `type` of a row's value, which can only be compared with classes."""

    description = "the `type` of a row's value"

    def __init__(self, value: Scalar) -> None:
        self.value = value

    def is_among(self, names: Any) -> Any:
        named_classes = _named_classes(names)
        return _test_row(self.value, lambda candidate: candidate in named_classes)


def is_instance(trace: Trace, value: Any, classes: Any) -> Any:
    named_classes = _named_classes(classes)
    if isinstance(value, Scalar):
        return _test_row(value, lambda candidate: issubclass(candidate, named_classes))
    if isinstance(value, Function | Partial | np.datetime64 | np.timedelta64) and set(named_classes) <= set(_BUILT_IN):
        return object in named_classes
    return issubclass(_class_of(value), named_classes)


def type_of(trace: Trace, value: Any) -> Name | RowType:
    if isinstance(value, Scalar):
        return RowType(value)
    value_class = _class_of(value)
    return next(Name(path) for path, known in _CLASSES.items() if known is value_class)


def are_same(left: Name, right: Name) -> bool:
    """Return whether two names refer to the same class, as `np.double` and `np.float64` do."""
    return _CLASSES.get(left.path, left) == _CLASSES.get(right.path, right)


def _named_classes(names: Any) -> tuple[type, ...]:
    if isinstance(names, tuple | list | set | frozenset):
        return tuple(named_class for name in names for named_class in _named_classes(name))
    if not isinstance(names, Name) or names.path not in _CLASSES:
        raise TranslationError("tests for a type that is not translated")
    return (_CLASSES[names.path],)


def _class_of(value: Any) -> type:
    if isinstance(value, Series):
        return np.ndarray if value.is_array else _SERIES
    if isinstance(value, Frame):
        return _DATA_FRAME
    if isinstance(value, Symbol):
        value.refuse()
    # A time is such a constant: pandas, NumPy and Python each have a class for it.
    if type(value) not in _CLASSES.values():
        raise TranslationError("tests the type of a constant whose class is not translated")
    return type(value)


def _test_row(value: Scalar, accepts: collections.abc.Callable[[type], bool]) -> Any:
    """Test the class of a row's value. The test is refused unless every class that it may have answers alike."""
    trace = value.trace
    answers = set(map(accepts, _possible_classes(value)))
    if len(answers) != 1:
        raise TranslationError("tests a type that depends on the row, or on how the rows were read")
    if value.kind == "list":
        return answers.pop()
    is_null = nulls.is_null(trace, value.tree)
    accepts_nan = accepts(np.float64 if value.numpy is not None else float)
    # In a float column, NaN is a float like any other value.
    if value.kind == "float":
        accepts_nan = True in answers
    if accepts_nan == accepts(type(None)):
        accepted_null: Test = accepts_nan and is_null
    else:
        accepted_null = (nulls.is_nan if accepts_nan else nulls.is_none)(trace, value.tree)
    tests = [accepted_null, answers.pop() and trace.negation(is_null)]
    return scalars.from_test(trace, functools.reduce(trace.either, tests))


def _possible_classes(value: Scalar) -> set[type]:
    # A list is an array when it was read from Parquet.
    if value.kind == "list":
        return {list, np.ndarray}
    if value.kind not in _PYTHON_CLASSES:
        return set()
    kinds = ("bool", "int", "float") if value.mixed else (value.kind,)
    python_classes = {_PYTHON_CLASSES[kind] for kind in kinds}
    if _may_be_numpy_or_python(value) or (value.mixed and value.numpy is not None):
        return python_classes.union(*(_NUMPY_CLASSES[kind] for kind in kinds))
    return python_classes if value.numpy is None else {value.numpy.type}


def _may_be_numpy_or_python(value: Scalar) -> bool:
    """Return whether a value may be a NumPy scalar in some rows and a Python number in others.

    That is so if it comes from a list's element, or from a choice between the two kinds of number.
    """
    trace = value.trace
    nodes = value.tree.bottom_up(lambda node: isinstance(node, Call) and node.function == "len")
    return any(id(node) in trace.numpy_or_python or trace.kind(node) == "list" for node in nodes)
