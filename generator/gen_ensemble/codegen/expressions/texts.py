"""Implements the functions on text, which follow Python's rules."""

from __future__ import annotations

import functools
from collections.abc import Callable

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import casing, patterns, terms, tokens
from gen_ensemble.codegen.expressions.characters import (
    alphabet,
    any_of,
    cell_positions,
    characters_where,
    constant_text,
    count_filled,
    edit_characters,
    from_flat,
    full_match,
    literal,
    matches,
    run_starts,
    text_column,
)
from gen_ensemble.codegen.expressions.terms import Term, as_value, column_of, common_type, either_null
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64, INT64, DType
from gen_ensemble.ir.expressions.errors import Invalid


def _first_match(column: Column, pattern: str, example: str) -> Column:
    """Return the first match of a pattern in each text, or empty text. `example` is a text that has a match."""
    return from_flat(column, matches(column.values, f"(?s){pattern}", example, "").take(0, axis=1))


def prefix(term: Term, length: int) -> Column:
    column = text_column(term)
    if not tokens.small_integer(length):
        raise Invalid("a prefix needs at least one character")
    return _first_match(column, f"^.{{1,{length}}}", "x")


def substring(term: Term, start: int | None, stop: int | None = None) -> Column:
    column = text_column(term)
    if not all(bound is None or (type(bound) is int and abs(bound) < 2**62) for bound in (start, stop)):
        raise Invalid("the ends of a slice must be whole numbers")
    if not start and stop and 0 < stop <= 1000:
        return prefix(column, stop)

    def cut(cells: Value) -> Value:
        def at_or_after(end: int) -> Value:
            return cell_positions(cells) >= (count_filled(cells).unsqueeze(1) + end if end < 0 else end)

        outside = ~at_or_after(start or 0) if stop is None else ~at_or_after(start or 0) | at_or_after(stop)
        return cells.replace(outside, "")

    return edit_characters(column, cut)


def concatenate(left: Term, right: Term) -> Column:
    column = column_of(left, right)
    dtype = common_type(left, right)
    whole = as_value(left, dtype, column).op("StringConcat", as_value(right, dtype, column))
    return column.computed(whole, either_null(left, right))


def _strip(form: str, term: Term, chars: str | None = None) -> Column:
    """Strip characters from text.

    `form` is the pattern of the part that remains, in which `{kept}` matches a character that is not stripped.
    """
    column = text_column(term)
    dropped = characters_where(str.isspace) if chars is None else constant_text(chars)
    if not dropped:
        return column
    example = next(character for character in alphabet()[ord("a") :] if character not in dropped)
    return _first_match(column, form.format(kept=any_of(dropped, negated=True)), example)


def _test_pattern(column: Column, pattern: str, na: object = None) -> Column:
    """Test whether each text fully matches a pattern. A null gives `na`, or stays null if that is not given."""
    found = full_match(column.values, pattern)
    if terms.is_missing(na):
        return column.computed(found, column.null)
    if na not in (True, False):
        raise Invalid("na must be True, False or None")
    if column.null:
        found = found | column.null if na else found & ~column.null
    return column.computed(found)


def _test_literals(form: str, term: Term, part: str | list[str], na: object = None) -> Column:
    """Test each text against the pattern `form`, in which `{}` stands for any of the literal parts."""
    column = text_column(term)
    parts = part if isinstance(part, list) else [part]
    if not parts:
        # No part was given, so this pattern matches nothing.
        return _test_pattern(column, r"[^\x00-\x{10ffff}]", na)
    return _test_pattern(column, form.format("|".join(literal(constant_text(text)) for text in parts)), na)


def _contains(term: Term, pattern: str, case: bool = True, regex: bool = True, na: object = None) -> Column:
    if regex:
        return _test_pattern(text_column(term), patterns.search_pattern(pattern, case), na)
    # pandas ignores case by converting both sides to upper case.
    if not case:
        term = casing.upper(term)
        pattern = constant_text(pattern).upper()
    return _test_literals("(?s).*{}.*", term, constant_text(pattern), na)


def _replace_text(term: Term, old: str, new: str, regex: bool = False) -> Column:
    column = text_column(term)
    new = constant_text(new)
    if regex and "\\" in new:
        raise Invalid("beside a pattern, the new text cannot have a backslash")
    text = patterns.plain_text(old) if regex else constant_text(old)
    if text:
        return tokens.join(new, tokens.split(column, text))
    if text == "":
        # Python matches empty text before and after every character.
        spaced = edit_characters(
            column, lambda cells: cells.op("StringConcat", cells.like(new).replace(cells.equals(""), ""))
        )
        return concatenate(new, spaced)
    character_class, matches_runs = patterns.single_class(old)

    def substitute(cells: Value) -> Value:
        hits = full_match(cells, character_class)
        return cells.replace(hits, "").replace(run_starts(hits) if matches_runs else hits, new)

    return edit_characters(column, substitute)


def _zfill(term: Term, width: int) -> Column:
    column = text_column(term)
    width = tokens.small_integer(width)

    def fill(cells: Value) -> Value:
        zeros = cells.like(["0" * count for count in range(width + 1)]).take(
            (count_filled(cells) * -1 + width).at_least(0)
        )
        first = cells.take(0, axis=1)
        # The zeros go after a leading sign.
        start = zeros.op("StringConcat", first).replace(full_match(first, "[+-]"), first.op("StringConcat", zeros))
        return start.unsqueeze(1).append(cells.slice(1, axis=1), axis=1)

    return edit_characters(column, fill)


def to_number(term: Term, dtype: DType) -> Column:
    """Parse text as numbers of this type. A request fails if it has text that is not such a number."""
    column = text_column(term)
    is_float = dtype.kind == "f"
    message = (
        f"{column.source or 'text'} must be a plain {'number' if is_float else f'whole number within {dtype.name}'}"
    )
    form = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?" if is_float else r"[+-]?0*\d{1,19}"
    text = column.values.replace(column.null, "0") if column.null else column.values
    text = text.unless(~full_match(text, form), message)
    if is_float:
        numbers = column.computed(text.cast(FLOAT64).cast(dtype))
        return terms.with_nulls(numbers, column.null) if column.null else numbers
    values = text.cast(INT64)
    out_of_range = values < 0 if dtype.name == "uint64" else ~values.cast(dtype).cast(INT64).equals(values)
    return column.computed(values.unless(out_of_range, message).cast(dtype), column.null)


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
    "startswith": functools.partial(_test_literals, "(?s)(?:{}).*"),
    "endswith": functools.partial(_test_literals, "(?s).*(?:{})"),
    "contains": _contains,
    "isdigit": lambda term: _test_pattern(text_column(term), any_of(characters_where(str.isdigit)) + "+"),
}
