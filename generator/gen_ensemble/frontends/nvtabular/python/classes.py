"""`isinstance` and `type`, answered by Python itself for the classes that a value can have."""

from __future__ import annotations

import collections.abc
import functools
import numbers
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.python import nulls, scalars
from gen_ensemble.frontends.nvtabular.python.frames import Frame
from gen_ensemble.frontends.nvtabular.python.objects import Function, Name, Partial, Refusal, Symbol
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import Series
from gen_ensemble.frontends.nvtabular.python.tracing import Test, Trace
from gen_ensemble.ir.expressions.tree import Call

_BUILT_IN = (bool, bytes, complex, dict, float, frozenset, int, list, object, range, set, str, tuple, type(None))
_OF_NUMPY = (
    "bool_", "double", "float16", "float32", "float64", "float_", "floating", "generic", "inexact", "int16", "int32",
    "int64", "int8", "int_", "integer", "ndarray", "number", "signedinteger", "single", "str_", "uint16", "uint32",
    "uint64", "uint8", "unsignedinteger",
)  # fmt: skip
# The build does not import pandas, so these stand for its classes.
_SERIES = type("Series", (), {})
_DATA_FRAME = type("DataFrame", (), {})
_CLASSES: dict[str, type] = {
    **{f"builtins.{built_in.__name__}": built_in for built_in in _BUILT_IN},
    **{f"numpy.{name}": getattr(np, name) for name in _OF_NUMPY},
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

    described = "the `type` of a row's value"

    def __init__(self, value: Scalar) -> None:
        self.value = value

    def is_among(self, names: Any) -> Any:
        wanted = _named_classes(names)
        return _test_row(self.value, lambda found: found in wanted)


def is_instance(trace: Trace, value: Any, classes: Any) -> Any:
    wanted = _named_classes(classes)
    if isinstance(value, Scalar):
        return _test_row(value, lambda found: issubclass(found, wanted))
    if isinstance(value, Function | Partial | np.datetime64 | np.timedelta64) and set(wanted) <= set(_BUILT_IN):
        return object in wanted
    return issubclass(_class_of(value), wanted)


def type_of(trace: Trace, value: Any) -> Name | RowType:
    if isinstance(value, Scalar):
        return RowType(value)
    found = _class_of(value)
    return next(Name(path) for path, known in _CLASSES.items() if known is found)


def are_same(left: Name, right: Name) -> bool:
    """A class can have several names, as `np.double` and `np.float64` do."""
    return _CLASSES.get(left.path, left) == _CLASSES.get(right.path, right)


def _named_classes(names: Any) -> tuple[type, ...]:
    if isinstance(names, tuple | list | set | frozenset):
        return tuple(found for name in names for found in _named_classes(name))
    if not isinstance(names, Name) or names.path not in _CLASSES:
        raise Refusal("tests for a type that is not translated")
    return (_CLASSES[names.path],)


def _class_of(value: Any) -> type:
    if isinstance(value, Series):
        return np.ndarray if value.is_array else _SERIES
    if isinstance(value, Frame):
        return _DATA_FRAME
    if isinstance(value, Symbol):
        value.refuse()
    if type(value) not in _CLASSES.values():  # such as a time, for which pandas, NumPy and Python each have a class
        raise Refusal("tests the type of a constant whose class is not translated")
    return type(value)


def _test_row(value: Scalar, accepts: collections.abc.Callable[[type], bool]) -> Any:
    """The answer for each row. It is refused unless all the classes that the value may have give the same."""
    trace = value.trace
    answers = set(map(accepts, _possible_classes(value)))
    if len(answers) != 1:
        raise Refusal("tests a type that depends on the row, or on how the rows were read")
    if value.kind == "list":
        return answers.pop()
    null = nulls.is_null(trace, value.tree)
    accepts_nan = accepts(np.float64 if value.numpy is not None else float)
    if value.kind == "float":  # NaN is a float like the others
        accepts_nan = True in answers
    if accepts_nan == accepts(type(None)):
        of_null: Test = accepts_nan and null
    else:
        of_null = (nulls.is_nan if accepts_nan else nulls.is_none)(trace, value.tree)
    tests = [of_null, answers.pop() and trace.negation(null)]
    return scalars.of_test(trace, functools.reduce(trace.either, tests))


def _possible_classes(value: Scalar) -> set[type]:
    if value.kind == "list":  # it is an array when it comes from Parquet
        return {list, np.ndarray}
    if value.kind not in _PYTHON_CLASSES:
        return set()
    kinds = ("bool", "int", "float") if value.mixed else (value.kind,)
    of_python = {_PYTHON_CLASSES[kind] for kind in kinds}
    if _may_be_of_either(value) or (value.mixed and value.numpy is not None):
        return of_python.union(*(_NUMPY_CLASSES[kind] for kind in kinds))
    return of_python if value.numpy is None else {value.numpy.type}


def _may_be_of_either(value: Scalar) -> bool:
    """Whether it comes of a list's element, or of a choice between one of NumPy's numbers and one of Python's."""
    trace = value.trace
    nodes = value.tree.bottom_up(lambda node: isinstance(node, Call) and node.function == "len")
    return any(id(node) in trace.of_either_library or trace.kind(node) == "list" for node in nodes)
