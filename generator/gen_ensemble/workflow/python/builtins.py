"""Python's own functions, and the attributes of everything that is not a column."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.expressions.tree import Tree
from gen_ensemble.workflow.python import operators, scalars
from gen_ensemble.workflow.python.frames import Frame
from gen_ensemble.workflow.python.library import CONSTANTS, dict_get
from gen_ensemble.workflow.python.objects import (
    Builtin,
    Class,
    Function,
    Instance,
    Name,
    Partial,
    Refusal,
    Symbol,
    Wrapped,
    across_rows,
)
from gen_ensemble.workflow.python.scalars import Scalar
from gen_ensemble.workflow.python.series import Rows, Series
from gen_ensemble.workflow.python.tracing import Trace, listed

_READING: dict[type, str] = {
    str: "lower upper title strip lstrip rstrip split rsplit startswith endswith replace isdigit",
    list: "index count copy",
    tuple: "index count",
    dict: "keys values items copy",
    np.ndarray: "tolist",
}
_CHANGING: dict[type, str] = {list: "append extend insert pop remove", dict: "update setdefault pop", set: "add"}
_CLASSES = {"bool": {"bool", "int"}, "int": {"int"}, "float": {"float"}, "text": {"str"}}


def attribute(trace: Trace, owner: Any, name: str) -> Any:
    if isinstance(owner, Symbol):
        return owner.attribute(name)
    if isinstance(owner, Name):
        return CONSTANTS.get(f"{owner.path}.{name}", Name(f"{owner.path}.{name}"))
    if isinstance(owner, Instance | Class):
        return _member(trace, owner, name)
    if isinstance(owner, dict) and name == "get":
        return Builtin(name, functools.partial(dict_get, owner))
    if isinstance(owner, str) and name in ("join", "format"):
        return Builtin(name, functools.partial(_join if name == "join" else _format, trace, owner))
    changes = name in _CHANGING.get(type(owner), "").split()
    if not changes and name not in _READING.get(type(owner), "").split():
        raise Refusal(f"uses `{name}` of a {type(owner).__name__}, which is not translated")

    def run(*arguments: Any) -> Any:
        if changes:
            trace.changing(owner)
            return getattr(owner, name)(*arguments)
        result = getattr(owner, name)(*arguments)
        return operators.constant(trace, list(result) if name in ("keys", "values", "items") else result)

    return Builtin(name, run)


def _member(trace: Trace, owner: Instance | Class, name: str) -> Any:
    of = owner if isinstance(owner, Class) else owner.of
    found = next((one.attributes[name] for one in of.lineage() if name in one.attributes), KeyError)
    if isinstance(owner, Instance):
        if isinstance(found, Wrapped) and found.kind == "property":
            return trace.call(found.function, owner)
        if name in owner.attributes:
            return owner.attributes[name]
        if isinstance(found, Function):
            return Partial(found, (owner,))
    if found is KeyError:
        raise Refusal(f"uses `{name}` of {of.name}, which is not in the pickle")
    if isinstance(found, Wrapped):
        return Partial(found.function, (of,) if found.kind == "classmethod" else ())
    return found


def item(trace: Trace, owner: Any, key: Any) -> Any:
    if isinstance(owner, Symbol):
        return owner.item(key)
    if not isinstance(key, Scalar):
        if isinstance(key, Symbol):
            key.refuse()
        return (
            operators.constant(trace, owner[key])
            if isinstance(key, slice) or isinstance(owner, np.ndarray)
            else owner[key]
        )
    if isinstance(owner, dict):
        return scalars.looked_up(key, owner)
    values = listed(owner)
    return scalars.looked_up(key, dict(enumerate(values * 2, -len(values))))


def concatenated(trace: Trace, parts: list[Any]) -> Any:
    return functools.reduce(
        functools.partial(operators.binary, trace, "+"),
        [one for one in parts if not (type(one) is str and not one)] or [""],
    )


def formatted(value: Any, spec: Any = "") -> Any:
    if isinstance(value, Scalar) and spec == "":
        return value.text()
    if re.search(r"\d{4}", spec) or not isinstance(value, Symbol | int | float | str | None):
        raise Refusal("formats something in a way that is not translated")
    return format(value, spec)


def _join(trace: Trace, separator: str, parts: Any) -> Any:
    if isinstance(parts, Scalar):
        return parts.made("join", parts, separator)
    return concatenated(trace, [one for part in listed(parts) for one in (separator, part)][1:])


def _format(trace: Trace, template: str, /, *values: Any) -> Any:
    texts = template.split("{}")
    if len(texts) != len(values) + 1 or set("{}") & set("".join(texts)):
        raise Refusal("uses `format` with other fields than `{}`")
    return concatenated(
        trace, [texts[0], *(one for pair in zip(map(formatted, values), texts[1:], strict=True) for one in pair)]
    )


def _length(trace: Trace, value: Any) -> Any:
    if isinstance(value, Series | Frame):
        return value.attribute("shape")[0]
    return (
        value.made("len", value, bound=2**31)
        if isinstance(value, Scalar)
        else len(value if isinstance(value, range) else listed(value))
    )


def _converted(python: Callable[..., Any], convert: Callable[[Scalar], Any]) -> Callable[..., Any]:
    def run(trace: Trace, *value: Any) -> Any:
        if value and isinstance(value[0], Symbol):
            return convert(*value) if isinstance(value[0], Scalar) else value[0].refuse()
        return python(*value)

    return run


def _absolute(trace: Trace, value: Any) -> Any:
    if isinstance(value, Series | Frame):
        return value.attribute("abs").run()
    return value.made("abs", value.number(), bound=value.bound) if isinstance(value, Scalar) else abs(value)


def _round(trace: Trace, value: Any, ndigits: int | None = None) -> Any:
    if isinstance(value, Series | Frame):
        return value.attribute("round").run(ndigits or 0)
    if not isinstance(value, Scalar):
        return round(value, ndigits)
    if value.kind != "float" and (ndigits or 0) >= 0:
        return value.number()
    return value.made("rint", value).integer() if ndigits is None else value.made("decimal_round", value, ndigits)


def _extreme(trace: Trace, name: str, /, *values: Any) -> Any:
    if len(values) == 1 and isinstance(values[0], Scalar):
        trace.fails(trace.make("==", trace.make("len", values[0]), 0), f"takes the {name} of an empty list")
        return Scalar.of_column(trace, trace.make(f"list_{name}", values[0]))
    return scalars.extreme(
        trace, "<" if name == "min" else ">", _elements(name, values[0]) if len(values) == 1 else values
    )


def _elements(name: str, values: Any) -> list[Any]:
    if isinstance(values, Series):
        raise across_rows(f"`{name}`")
    return listed(values)


def _sum(trace: Trace, values: Any, start: Any = 0) -> Any:
    terms = (
        [Scalar.of_column(trace, trace.make("list_sum", values))]
        if isinstance(values, Scalar)
        else _elements("sum", values)
    )
    return functools.reduce(functools.partial(operators.binary, trace, "+"), terms, start)


def _quantified(trace: Trace, name: str, values: Any) -> Any:
    tests = list(map(operators.truth, _elements(name, values)))
    if any(test is (name == "any") for test in tests):
        return name == "any"
    trees = [test for test in tests if isinstance(test, Tree)]
    sign = "or" if name == "any" else "and"
    return Scalar(trace, functools.reduce(functools.partial(trace.make, sign), trees), 1) if trees else name == "all"


def _isinstance(trace: Trace, value: Any, classes: Any) -> Any:
    paths = {one.path for one in (classes if isinstance(classes, tuple) else [classes])}
    if isinstance(value, Series | Frame):
        return _type(trace, value).path in paths
    names = {path.removeprefix("builtins.") for path in paths}
    if not isinstance(value, Symbol):
        return type(value).__name__ in names or (type(value) is bool and "int" in names)
    if not isinstance(value, Scalar):
        value.refuse()
    kind = value.kind
    # A list is an array when it comes from Parquet, and a null in text is None there but NaN from a CSV.
    if kind == "list" and {"list", "numpy.ndarray"} <= names:
        return True
    if kind not in _CLASSES or (kind == "text" and names - {"str"}) or any("." in name for name in names):
        raise Refusal("tests a type that depends on how the rows were read")
    present = value.is_not_none()
    return bool(_CLASSES[kind] & names) and (present is True or Scalar(trace, present, 1))


def _type(trace: Trace, value: Any) -> Name:
    if isinstance(value, Series):
        return Name("numpy.ndarray" if value.is_array else "pandas.Series")
    if isinstance(value, Frame):
        return Name("pandas.DataFrame")
    return value.refuse() if isinstance(value, Symbol) else Name(f"builtins.{type(value).__name__}")


def _range(trace: Trace, *bounds: Any) -> range:
    for bound in bounds:
        if isinstance(bound, Rows | Scalar):
            bound.refuse()
    return range(*bounds)


def _collected(build: Callable[..., Any]) -> Callable[..., Any]:
    return lambda trace, *values, **keywords: operators.constant(trace, build(*map(listed, values), **keywords))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": _length,
    "abs": _absolute,
    "round": _round,
    "sum": _sum,
    "isinstance": _isinstance,
    "type": _type,
    "range": _range,
    "getattr": attribute,
    "format": lambda trace, *arguments: formatted(*arguments),
    "int": _converted(int, Scalar.integer),
    "float": _converted(float, lambda value: value.made("float64", value.number())),
    "str": _converted(lambda value="": formatted(value), Scalar.text),
    "bool": _converted(bool, lambda value: Scalar(value.trace, value.truth(), 1)),
    "pow": lambda trace, base, exp: operators.binary(trace, "**", base, exp),
    "divmod": lambda trace, a, b: (operators.binary(trace, "//", a, b), operators.binary(trace, "%", a, b)),
    **{name: lambda trace, *values, name=name: _extreme(trace, name, *values) for name in ("min", "max")},
    **{name: lambda trace, values, name=name: _quantified(trace, name, values) for name in ("any", "all")},
    **{build.__name__: _collected(build) for build in (list, tuple, set, frozenset)},
    "sorted": lambda trace, values, *, reverse=False: trace.born(sorted(listed(values), reverse=reverse)),
    "reversed": lambda trace, values: listed(values)[::-1],
    "zip": lambda trace, *values: list(zip(*map(listed, values), strict=False)),
    "enumerate": lambda trace, values, start=0: list(enumerate(listed(values), start)),
    "dict": lambda trace, pairs=(), **named: trace.born(
        dict(pairs if isinstance(pairs, dict) else listed(pairs), **named)
    ),
}
