"""Text made of constants and a row's values: f-strings, `format`, `%` and `join`."""

from __future__ import annotations

import itertools
import re
import string
from typing import Any

from gen_ensemble.frontends.nvtabular.python.objects import Refusal, Symbol
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.tracing import Trace, is_numpy_scalar, listed, native

_PERCENT_FIELD = re.compile(r"%(\d*\.?\d*)(.)")


def concatenated(trace: Trace, parts: list[Any]) -> Any:
    whole: Any = ""
    for part in parts:
        if not isinstance(part, Scalar | str):
            raise part.refuse() if isinstance(part, Symbol) else TypeError
        if isinstance(whole, str) and isinstance(part, str):
            whole = trace.sized(whole + part)
        elif isinstance(whole, str) and not whole:
            whole = part
        elif isinstance(part, Scalar) or part:
            whole = Scalar(trace, trace.make("+", whole, part))
    return whole


def as_text(trace: Trace, value: Any) -> Any:
    """`str` of it, which for NumPy's float32 has fewer digits than `format` gives."""
    return str(value) if is_numpy_scalar(value) else formatted(trace, value)


def formatted(trace: Trace, value: Any, spec: Any = "") -> Any:
    value = native(value)
    if re.search(r"\d{4}", spec) or not isinstance(value, Symbol | int | float | str | None):
        raise Refusal("formats something in a way that is not translated", True)
    if not isinstance(value, Scalar):
        return format(value, spec)
    if spec == "" or (spec == "s" and value.kind == "text"):
        return value.text()
    padded = re.fullmatch(r"(?:0(\d+))?d?", spec)
    if not padded or value.kind not in ("int", "bool"):
        raise Refusal(f"formats a row's value as `{spec}`, and only plain text and whole numbers are translated", True)
    text = value.number().text()
    return text.made("zfill", text, int(padded[1])) if padded[1] else text


def joined(trace: Trace, separator: str, parts: Any) -> Any:
    if isinstance(parts, Scalar):
        return parts.made("join", parts, separator)
    separated = [one for part in listed(parts) for one in (separator, part)]
    return concatenated(trace, separated[1:])


def with_braces(trace: Trace, template: str, /, *values: Any, **named: Any) -> Any:
    parts = []
    places = itertools.count()
    for text, field, spec, conversion in string.Formatter().parse(template):
        parts.append(text)
        if field is None:
            continue
        if conversion or not re.fullmatch(r"\w*", field):
            raise Refusal(f"formats with `{template}`, and only plain fields are translated")
        value = named[field] if field.isidentifier() else values[int(field) if field else next(places)]
        parts.append(formatted(trace, value, spec))
    return concatenated(trace, parts)


def with_percent(trace: Trace, template: str, values: Any) -> Any:
    waiting = list(values) if isinstance(values, tuple) else [values]
    pieces = _PERCENT_FIELD.split(template)
    parts = pieces[:1]
    for width, letter, text in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        parts += ["%" if letter == "%" else _percent_field(trace, waiting.pop(0), width, letter), text]
    return concatenated(trace, parts)


def _percent_field(trace: Trace, value: Any, width: str, letter: str) -> Any:
    if letter == "s" and not width:
        return as_text(trace, value)
    if letter in "di":
        return formatted(trace, value.integer() if isinstance(value, Scalar) else int(value), f"{width}d")
    if letter in "efg":
        return formatted(trace, value, width + letter)
    raise Refusal(f"formats with `%{width}{letter}`, which is not translated", True)
