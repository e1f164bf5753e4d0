"""Models text that is built from constants and a row's values: f-strings, `format`, `%` and `join`."""

from __future__ import annotations

import itertools
import re
import string
from typing import Any

from gen_ensemble.frontends.nvtabular.python.objects import Symbol, TranslationError
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.tracing import Trace, constant_elements, is_numpy_scalar, to_python

_PERCENT_FIELD = re.compile(r"%(\d*\.?\d*)(.)")


def concatenate(trace: Trace, parts: list[Any]) -> Any:
    result: Any = ""
    for part in parts:
        if not isinstance(part, Scalar | str):
            raise part.refuse() if isinstance(part, Symbol) else TypeError
        if isinstance(result, str) and isinstance(part, str):
            result = trace.check_size(result + part)
        elif isinstance(result, str) and not result:
            result = part
        elif isinstance(part, Scalar) or part:
            result = Scalar(trace, trace.make("+", result, part))
    return result


def as_text(trace: Trace, value: Any) -> Any:
    """Model `str(value)`, which gives fewer digits than `format` does for a NumPy float32."""
    return str(value) if is_numpy_scalar(value) else format_value(trace, value)


def format_value(trace: Trace, value: Any, spec: Any = "") -> Any:
    """Model `format(value, spec)`."""
    value = to_python(value)
    if re.search(r"\d{4}", spec) or not isinstance(value, Symbol | int | float | str | None):
        raise TranslationError("formats something in a way that is not translated", harmless=True)
    if not isinstance(value, Scalar):
        return format(value, spec)
    if spec == "" or (spec == "s" and value.kind == "text"):
        return value.text()
    padded = re.fullmatch(r"(?:0(\d+))?d?", spec)
    if not padded or value.kind not in ("int", "bool"):
        raise TranslationError(
            f"formats a row's value as `{spec}`, and only plain text and whole numbers are translated", harmless=True
        )
    text = value.number().text()
    return text.derive("zfill", text, int(padded[1])) if padded[1] else text


def join(trace: Trace, separator: str, parts: Any) -> Any:
    """Model `separator.join(parts)`."""
    if isinstance(parts, Scalar):
        return parts.derive("join", parts, separator)
    separated = [piece for part in constant_elements(parts) for piece in (separator, part)]
    return concatenate(trace, separated[1:])


def format_braces(trace: Trace, template: str, /, *values: Any, **named: Any) -> Any:
    """Model `template.format(...)`."""
    parts = []
    next_position = itertools.count()
    for text, field, spec, conversion in string.Formatter().parse(template):
        parts.append(text)
        if field is None:
            continue
        if conversion or not re.fullmatch(r"\w*", field):
            raise TranslationError(f"formats with `{template}`, and only plain fields are translated")
        value = named[field] if field.isidentifier() else values[int(field) if field else next(next_position)]
        parts.append(format_value(trace, value, spec))
    return concatenate(trace, parts)


def format_percent(trace: Trace, template: str, values: Any) -> Any:
    """Model `template % values`."""
    remaining = list(values) if isinstance(values, tuple) else [values]
    pieces = _PERCENT_FIELD.split(template)
    parts = pieces[:1]
    for width, letter, text in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        parts += ["%" if letter == "%" else _percent_field(trace, remaining.pop(0), width, letter), text]
    return concatenate(trace, parts)


def _percent_field(trace: Trace, value: Any, width: str, letter: str) -> Any:
    if letter == "s" and not width:
        return as_text(trace, value)
    if letter in "di":
        return format_value(trace, value.integer() if isinstance(value, Scalar) else int(value), f"{width}d")
    if letter in "efg":
        return format_value(trace, value, width + letter)
    raise TranslationError(f"formats with `%{width}{letter}`, which is not translated", harmless=True)
