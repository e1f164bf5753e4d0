"""Functions on text, by Python's rules."""

from __future__ import annotations

import functools
from collections.abc import Callable

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import casing, patterns, terms, tokens
from gen_ensemble.codegen.expressions.characters import (
    alphabet,
    any_of,
    edited,
    filled,
    from_flat,
    full_match,
    literal,
    matches,
    places,
    quoted,
    run_starts,
    text_column,
    those,
)
from gen_ensemble.codegen.expressions.terms import Term, as_value, column_of, common_type, either_null
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64, INT64, DType
from gen_ensemble.ir.expressions.errors import Invalid


def _first_match(column: Column, pattern: str, example: str) -> Column:
    return from_flat(column, matches(column.values, f"(?s){pattern}", example, "").take(0, axis=1))


def prefix(term: Term, length: int) -> Column:
    column = text_column(term)
    if not tokens.small(length):
        raise Invalid("a prefix needs at least one character")
    return _first_match(column, f"^.{{1,{length}}}", "x")


def substring(term: Term, start: int | None, stop: int | None = None) -> Column:
    column = text_column(term)
    if not all(one is None or (type(one) is int and abs(one) < 2**62) for one in (start, stop)):
        raise Invalid("the ends of a slice must be whole numbers")
    if not start and stop and 0 < stop <= 1000:
        return prefix(column, stop)

    def cut(cells: Value) -> Value:
        def reached(end: int) -> Value:
            return places(cells) >= (filled(cells).unsqueeze(1) + end if end < 0 else end)

        outside = ~reached(start or 0) if stop is None else ~reached(start or 0) | reached(stop)
        return cells.replace(outside, "")

    return edited(column, cut)


def concatenate(left: Term, right: Term) -> Column:
    column = column_of(left, right)
    dtype = common_type(left, right)
    whole = as_value(left, dtype, column).op("StringConcat", as_value(right, dtype, column))
    return column.computed(whole, either_null(left, right))


def _strip(form: str, term: Term, chars: str | None = None) -> Column:
    column = text_column(term)
    dropped = those(str.isspace) if chars is None else quoted(chars)
    if not dropped:
        return column
    example = next(one for one in alphabet()[ord("a") :] if one not in dropped)
    return _first_match(column, form.format(kept=any_of(dropped, negated=True)), example)


def _tested(column: Column, pattern: str, na: object = None) -> Column:
    found = full_match(column.values, pattern)
    if terms.is_missing(na):
        return column.computed(found, column.null)
    if na not in (True, False):
        raise Invalid("na must be True, False or None")
    return column.computed((found | column.null if na else found & ~column.null) if column.null else found)


def _at_end(form: str, term: Term, part: str | list[str], na: object = None) -> Column:
    column = text_column(term)
    parts = part if isinstance(part, list) else [part]
    if not parts:
        return _tested(column, r"[^\x00-\x{10ffff}]", na)
    return _tested(column, form.format("|".join(literal(quoted(one)) for one in parts)), na)


def _contains(term: Term, pattern: str, case: bool = True, regex: bool = True, na: object = None) -> Column:
    if regex:
        return _tested(text_column(term), patterns.searching(pattern, case), na)
    if not case:  # as pandas does it
        term = casing.upper(term)
        pattern = quoted(pattern).upper()
    return _at_end("(?s).*{}.*", term, quoted(pattern), na)


def _replace_text(term: Term, old: str, new: str, regex: bool = False) -> Column:
    column = text_column(term)
    new = quoted(new)
    if regex and "\\" in new:
        raise Invalid("beside a pattern, the new text cannot have a backslash")
    text = patterns.plain(old) if regex else quoted(old)
    if text:
        return tokens.join(new, tokens.split(column, text))
    if text == "":
        spaced = edited(column, lambda cells: cells.op("StringConcat", cells.like(new).replace(cells.equals(""), "")))
        return concatenate(new, spaced)
    members, runs = patterns.one_class(old)

    def substitute(cells: Value) -> Value:
        hits = full_match(cells, members)
        return cells.replace(hits, "").replace(run_starts(hits) if runs else hits, new)

    return edited(column, substitute)


def _zfill(term: Term, width: int) -> Column:
    column = text_column(term)
    width = tokens.small(width)

    def fill(cells: Value) -> Value:
        zeros = cells.like(["0" * count for count in range(width + 1)]).take((filled(cells) * -1 + width).at_least(0))
        first = cells.take(0, axis=1)
        start = zeros.op("StringConcat", first).replace(full_match(first, "[+-]"), first.op("StringConcat", zeros))
        return start.unsqueeze(1).append(cells.slice(1, axis=1), axis=1)

    return edited(column, fill)


def to_number(term: Term, dtype: DType) -> Column:
    column = text_column(term)
    real = dtype.kind == "f"
    message = f"{column.source or 'text'} must be a plain {'number' if real else f'whole number within {dtype.name}'}"
    form = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?" if real else r"[+-]?0*\d{1,19}"
    text = column.values.replace(column.null, "0") if column.null else column.values
    text = text.unless(~full_match(text, form), message)
    if real:
        numbers = column.computed(text.cast(FLOAT64).cast(dtype))
        return terms.nulled(numbers, column.null) if column.null else numbers
    values = text.cast(INT64)
    lost = values < 0 if dtype.name == "uint64" else ~values.cast(dtype).cast(INT64).equals(values)
    return column.computed(values.unless(lost, message).cast(dtype), column.null)


TEXT_FUNCTIONS: dict[str, Callable[..., object]] = {
    "prefix": prefix,
    "substring": substring,
    "lower": casing.lower,
    "upper": casing.upper,
    "strip": functools.partial(_strip, "{kept}(?:.*{kept})?"),
    "lstrip": functools.partial(_strip, "{kept}.*"),
    "rstrip": functools.partial(_strip, "^.*{kept}"),
    "zfill": _zfill,
    "replace_text": _replace_text,
    "startswith": functools.partial(_at_end, "(?s)(?:{}).*"),
    "endswith": functools.partial(_at_end, "(?s).*(?:{})"),
    "contains": _contains,
    "isdigit": lambda term: _tested(text_column(term), any_of(those(str.isdigit)) + "+"),
}
