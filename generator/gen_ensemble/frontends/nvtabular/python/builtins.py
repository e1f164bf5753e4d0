"""Python's own functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gen_ensemble.frontends.nvtabular.python import classes, formatting, operators, scalars
from gen_ensemble.frontends.nvtabular.python.attributes import attribute
from gen_ensemble.frontends.nvtabular.python.frames import Frame
from gen_ensemble.frontends.nvtabular.python.objects import Instance, Refusal, Super, Symbol, across_rows
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import RowList, Rows, Series
from gen_ensemble.frontends.nvtabular.python.streams import Entry, Stream, entries
from gen_ensemble.frontends.nvtabular.python.tracing import Test, Trace, iterated, native

_MOST_DIGITS = 400


def _length(trace: Trace, value: Any) -> Any:
    if isinstance(value, Series | Frame):
        return attribute(trace, value, "shape")[0]
    if isinstance(value, Scalar):
        return value.made("len", value, bound=2**31)
    return len(value if isinstance(value, range | list | dict | str) else iterated(value))


def _converted(python: Callable[..., Any], convert: Callable[[Scalar], Any]) -> Callable[..., Any]:
    def run(trace: Trace, *value: Any) -> Any:
        if value and isinstance(value[0], Symbol):
            return convert(*value) if isinstance(value[0], Scalar) else value[0].refuse()
        return python(*value)

    return run


def _absolute(trace: Trace, value: Any) -> Any:
    if isinstance(value, Series | Frame):
        return value.call("abs")
    return scalars.signed(value, "abs") if isinstance(value, Scalar) else abs(value)


def _round(trace: Trace, value: Any, ndigits: int | None = None) -> Any:
    ndigits = native(ndigits)
    if abs(ndigits or 0) > _MOST_DIGITS:
        raise Refusal(f"rounds to more than {_MOST_DIGITS} digits")
    if isinstance(value, Series | Frame):
        return value.call("round", ndigits or 0)
    if not isinstance(value, Scalar):
        return round(value, ndigits)
    number = value.number()
    if value.kind != "float" and (ndigits or 0) >= 0:
        return number
    if ndigits is None:
        return value.made("rint", number).integer()
    if value.numpy is not None:
        return Scalar.of_column(trace, trace.make("round", value.narrow, ndigits), as_numpy=True)
    return Scalar(trace, trace.make("decimal_round", number, ndigits), mixed=value.mixed)


def _entries(name: str, values: Any) -> list[Entry]:
    if isinstance(values, Series):
        raise across_rows(f"`{name}`")
    return entries(values)


def _extreme(name: str, trace: Trace, /, *values: Any) -> Any:
    if len(values) == 1 and isinstance(values[0], Scalar):
        trace.fails(trace.make("==", trace.make("len", values[0]), 0), f"takes the {name} of an empty list")
        return Scalar.of_column(trace, trace.make(f"list_{name}", values[0]))
    if any(isinstance(one, Series) for one in values):
        raise across_rows(f"`{name}`")
    return scalars.extreme(trace, "<" if name == "min" else ">", iterated(values[0]) if len(values) == 1 else values)


def _sum(trace: Trace, values: Any, start: Any = 0) -> Any:
    if isinstance(values, Scalar):
        values = [Scalar.of_column(trace, trace.make("list_sum", values))]
    for present, value in _entries("sum", values):
        start = operators.binary(trace, "+", start, scalars.chosen(trace, present, value, 0))
    return start


def _any(trace: Trace, values: Any) -> Any:
    found: Test = False
    for present, value in _entries("any", values):
        found = trace.either(found, trace.both(present, operators.truth(value)))
    return scalars.of_test(trace, found)


def _all(trace: Trace, values: Any) -> Any:
    found: Test = True
    for present, value in _entries("all", values):
        found = trace.both(found, trace.either(trace.negation(present), operators.truth(value)))
    return scalars.of_test(trace, found)


def _next(trace: Trace, values: Stream, *default: Any) -> Any:
    found = values.entries()
    if not default:
        exists = functools.reduce(trace.either, [present for present, _ in found])
        trace.fails(trace.negation(exists), "raises StopIteration")
    result = default[0] if default else found[-1][1]
    for present, value in reversed(found):
        result = scalars.chosen(trace, present, value, result)
    return result


def _has_attribute(trace: Trace, owner: Any, name: str) -> bool:
    places = [owner.attributes, *(one.attributes for one in owner.of.lineage())] if isinstance(owner, Instance) else []
    if any(name in attributes for attributes in places):
        return True
    raise Refusal(f"asks whether something has `{name}`, which the pickle does not tell")


def _get_attribute(trace: Trace, owner: Any, name: str, default: Any = None) -> Any:
    """One that is not found is refused, since a base class outside the pickle may have it."""
    return attribute(trace, owner, name)


def _range(trace: Trace, *bounds: Any) -> range:
    for bound in bounds:
        if isinstance(bound, Rows | Scalar):
            bound.refuse()
    return range(*bounds)


def _collected(build: Callable[..., Any]) -> Callable[..., Any]:
    return lambda trace, *values: operators.constant(trace, build(*map(iterated, values)))


def _sorted(trace: Trace, values: Any, *, key: Any = None, reverse: bool = False) -> Any:
    by = None if key is None else functools.partial(trace.call, key)
    return operators.constant(trace, sorted(iterated(values), key=by, reverse=reverse))


def _dict(trace: Trace, pairs: Any = (), /, **named: Any) -> Any:
    return operators.constant(trace, dict(pairs if isinstance(pairs, dict) else iterated(pairs), **named))


def _zip(trace: Trace, *values: Any, strict: bool = False) -> Any:
    if values and all(isinstance(one, Series | RowList) for one in values):
        lists = [one.rows() if isinstance(one, Series) else one for one in values]
        if all(one.rows.mask is None for one in lists):
            return RowList(lists[0].rows, tuple(one.value for one in lists))
    return Stream.of(trace.sized(list(zip(*map(iterated, values), strict=strict))))


def _map(trace: Trace, function: Any, *values: Any) -> Stream:
    return Stream.of(trace.call(function, *arguments) for arguments in _zip(trace, *values).elements())


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": _absolute,
    "all": _all,
    "any": _any,
    "bool": _converted(bool, lambda value: scalars.of_test(value.trace, value.truth())),
    "dict": _dict,
    "divmod": lambda trace, a, b: (operators.binary(trace, "//", a, b), operators.binary(trace, "%", a, b)),
    "enumerate": lambda trace, values, start=0: Stream.of(enumerate(trace.sized(iterated(values)), start)),
    "float": _converted(float, lambda value: value.made("float64", value)),
    "format": formatting.formatted,
    "getattr": _get_attribute,
    "hasattr": _has_attribute,
    "int": _converted(int, Scalar.integer),
    "isinstance": classes.is_instance,
    "len": _length,
    "map": _map,
    "max": functools.partial(_extreme, "max"),
    "min": functools.partial(_extreme, "min"),
    "next": _next,
    "pow": lambda trace, base, exp: operators.binary(trace, "**", base, exp),
    "range": _range,
    "reversed": lambda trace, values: Stream.of(trace.sized(iterated(values))[::-1]),
    "round": _round,
    "sorted": _sorted,
    "str": lambda trace, value="": formatting.as_text(trace, value),
    "sum": _sum,
    "super": lambda trace, after, instance: Super(after, instance),
    "type": classes.type_of,
    "zip": _zip,
    **{build.__name__: _collected(build) for build in (list, tuple, set, frozenset)},
}
