"""Models Python's built-in functions, on constants, on one row's value and on columns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gen_ensemble.frontends.nvtabular.python import classes, formatting, operators, scalars
from gen_ensemble.frontends.nvtabular.python.attributes import attribute
from gen_ensemble.frontends.nvtabular.python.frames import Frame
from gen_ensemble.frontends.nvtabular.python.objects import Instance, Super, Symbol, TranslationError, across_rows
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import RowIndex, RowList, Series
from gen_ensemble.frontends.nvtabular.python.streams import Entry, Stream, entries
from gen_ensemble.frontends.nvtabular.python.tracing import Test, Trace, loop_elements, to_python

_MAX_DIGITS = 400


def _length(trace: Trace, value: Any) -> Any:
    if isinstance(value, Series | Frame):
        return attribute(trace, value, "shape")[0]
    if isinstance(value, Scalar):
        return value.derive("len", value, bound=2**31)
    return len(value if isinstance(value, range | list | dict | str) else loop_elements(value))


def _conversion(python: Callable[..., Any], convert: Callable[[Scalar], Any]) -> Callable[..., Any]:
    """Return a conversion such as `int`, which uses `python` on a constant and `convert` on a row's value."""

    def run(trace: Trace, *value: Any) -> Any:
        if value and isinstance(value[0], Symbol):
            return convert(*value) if isinstance(value[0], Scalar) else value[0].refuse()
        return python(*value)

    return run


def _absolute(trace: Trace, value: Any) -> Any:
    if isinstance(value, Series | Frame):
        return value.call("abs")
    return scalars.negate_or_abs(value, "abs") if isinstance(value, Scalar) else abs(value)


def _round(trace: Trace, value: Any, ndigits: int | None = None) -> Any:
    ndigits = to_python(ndigits)
    if abs(ndigits or 0) > _MAX_DIGITS:
        raise TranslationError(f"rounds to more than {_MAX_DIGITS} digits")
    if isinstance(value, Series | Frame):
        return value.call("round", ndigits or 0)
    if not isinstance(value, Scalar):
        return round(value, ndigits)
    number = value.number()
    if value.kind != "float" and (ndigits or 0) >= 0:
        return number
    if ndigits is None:
        return value.derive("rint", number).integer()
    if value.numpy is not None:
        return Scalar.of_column(trace, trace.make("round", value.narrow, ndigits), as_numpy=True)
    return Scalar(trace, trace.make("decimal_round", number, ndigits), mixed=value.mixed)


def _entries(name: str, values: Any) -> list[Entry]:
    if isinstance(values, Series):
        raise across_rows(f"`{name}`")
    return entries(values)


def _min_or_max(name: str, trace: Trace, /, *values: Any) -> Any:
    if len(values) == 1 and isinstance(values[0], Scalar):
        trace.fail_where(trace.make("==", trace.make("len", values[0]), 0), f"takes the {name} of an empty list")
        return Scalar.of_column(trace, trace.make(f"list_{name}", values[0]))
    if any(isinstance(value, Series) for value in values):
        raise across_rows(f"`{name}`")
    return scalars.min_or_max(
        trace, "<" if name == "min" else ">", loop_elements(values[0]) if len(values) == 1 else values
    )


def _sum(trace: Trace, values: Any, start: Any = 0) -> Any:
    if isinstance(values, Scalar):
        values = [Scalar.of_column(trace, trace.make("list_sum", values))]
    for is_present, value in _entries("sum", values):
        start = operators.binary(trace, "+", start, scalars.choose(trace, is_present, value, 0))
    return start


def _any(trace: Trace, values: Any) -> Any:
    result: Test = False
    for is_present, value in _entries("any", values):
        result = trace.either(result, trace.both(is_present, operators.truth(value)))
    return scalars.from_test(trace, result)


def _all(trace: Trace, values: Any) -> Any:
    result: Test = True
    for is_present, value in _entries("all", values):
        result = trace.both(result, trace.either(trace.negation(is_present), operators.truth(value)))
    return scalars.from_test(trace, result)


def _next(trace: Trace, values: Stream, *default: Any) -> Any:
    candidates = values.entries()
    if not default:
        exists = functools.reduce(trace.either, [is_present for is_present, _ in candidates])
        trace.fail_where(trace.negation(exists), "raises StopIteration")
    result = default[0] if default else candidates[-1][1]
    for is_present, value in reversed(candidates):
        result = scalars.choose(trace, is_present, value, result)
    return result


def _has_attribute(trace: Trace, owner: Any, name: str) -> bool:
    if isinstance(owner, Instance):
        namespaces = [owner.attributes, *(base.attributes for base in owner.of.resolution_order())]
    else:
        namespaces = []
    if any(name in attributes for attributes in namespaces):
        return True
    raise TranslationError(f"asks whether something has `{name}`, which the pickle does not tell")


def _get_attribute(trace: Trace, owner: Any, name: str, default: Any = None) -> Any:
    """Refuse an attribute that is not found, despite the default: a base class outside the pickle may have it."""
    return attribute(trace, owner, name)


def _range(trace: Trace, *bounds: Any) -> range:
    for bound in bounds:
        if isinstance(bound, RowIndex | Scalar):
            bound.refuse()
    return range(*bounds)


def _collector(build: Callable[..., Any]) -> Callable[..., Any]:
    return lambda trace, *values: operators.constant(trace, build(*map(loop_elements, values)))


def _sorted(trace: Trace, values: Any, *, key: Any = None, reverse: bool = False) -> Any:
    sort_key = None if key is None else functools.partial(trace.call, key)
    return operators.constant(trace, sorted(loop_elements(values), key=sort_key, reverse=reverse))


def _dict(trace: Trace, pairs: Any = (), /, **named: Any) -> Any:
    return operators.constant(trace, dict(pairs if isinstance(pairs, dict) else loop_elements(pairs), **named))


def _zip(trace: Trace, *values: Any, strict: bool = False) -> Any:
    if values and all(isinstance(value, Series | RowList) for value in values):
        lists = [value.rows() if isinstance(value, Series) else value for value in values]
        if all(row_list.rows.mask is None for row_list in lists):
            return RowList(lists[0].rows, tuple(row_list.value for row_list in lists))
    return Stream.of(trace.check_size(list(zip(*map(loop_elements, values), strict=strict))))


def _map(trace: Trace, function: Any, *values: Any) -> Stream:
    return Stream.of(trace.call(function, *arguments) for arguments in _zip(trace, *values).elements())


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": _absolute,
    "all": _all,
    "any": _any,
    "bool": _conversion(bool, lambda value: scalars.from_test(value.trace, value.truth())),
    "dict": _dict,
    "divmod": lambda trace, a, b: (operators.binary(trace, "//", a, b), operators.binary(trace, "%", a, b)),
    "enumerate": lambda trace, values, start=0: Stream.of(enumerate(trace.check_size(loop_elements(values)), start)),
    "float": _conversion(float, lambda value: value.derive("float64", value)),
    "format": formatting.format_value,
    "getattr": _get_attribute,
    "hasattr": _has_attribute,
    "int": _conversion(int, Scalar.integer),
    "isinstance": classes.is_instance,
    "len": _length,
    "map": _map,
    "max": functools.partial(_min_or_max, "max"),
    "min": functools.partial(_min_or_max, "min"),
    "next": _next,
    "pow": lambda trace, base, exp: operators.binary(trace, "**", base, exp),
    "range": _range,
    "reversed": lambda trace, values: Stream.of(trace.check_size(loop_elements(values))[::-1]),
    "round": _round,
    "sorted": _sorted,
    "str": lambda trace, value="": formatting.as_text(trace, value),
    "sum": _sum,
    "super": lambda trace, after, instance: Super(after, instance),
    "type": classes.type_of,
    "zip": _zip,
    **{build.__name__: _collector(build) for build in (list, tuple, set, frozenset)},
}
