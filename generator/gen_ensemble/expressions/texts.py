"""Functions on text. ONNX has no substring, so they are made of splitting and matching."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gen_ensemble.columns import BOOL, INT64, STRING
from gen_ensemble.expressions.errors import Invalid
from gen_ensemble.expressions.terms import Term, as_value, column_of, common_type, either_null
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.column import Column


@dataclass(frozen=True)
class Split:
    text: Column
    separator: str
    # How many of the first tokens are kept.
    limit: int | None = None


def _text(term: Term) -> Column:
    column = column_of(term)
    if column.dtype != STRING:
        raise Invalid(f"text is expected, not {column.type}")
    return column


def _constant(value: object, kind: type) -> None:
    if type(value) is not kind or value == "" or (isinstance(value, int) and not 0 <= value <= 1000):
        raise Invalid("a whole number from 0 to 1000 is expected" if kind is int else "quoted text is expected")


def matches(text: Value, pattern: str, widest: str, pad: str) -> Value:
    """`[values, matches]`. `widest` has the most matches, so that the width holds for any request."""
    settings: dict[str, Any] = {"tokenexp": pattern, "mark": 0, "mincharnum": 1, "pad_value": pad}
    tokens = text.reshape(-1).append([widest]).op("Tokenizer", domain="com.microsoft", **settings)
    return tokens.shaped(-1, -1).slice(0, -1)


def _like(column: Column, flat: Value) -> Value:
    return flat if column.offsets else flat.unsqueeze(1)


def prefix(term: Term, length: int) -> Column:
    column = _text(term)
    _constant(length, int)
    if not length:
        raise Invalid("a prefix needs at least one character")
    return column.computed(
        _like(column, matches(column.values, f"(?s)^.{{1,{length}}}", "x", "").take(0, axis=1)), column.null
    )


def concatenate(left: Term, right: Term) -> Column:
    column, dtype = column_of(left, right), common_type(left, right)
    joined = as_value(left, dtype, column).op("StringConcat", as_value(right, dtype, column))
    return column.computed(joined, either_null(left, right))


def split(term: Term, separator: str) -> Split:
    _constant(separator, str)
    return Split(_text(term), separator)


def _tokens(pieces: Split, most: int | None) -> tuple[Value, Value]:
    flat = pieces.text.values.reshape(-1).append([pieces.separator.join("x" * (most or 1))])
    limit: dict[str, Any] = {"maxsplit": most} if most else {}
    tokens, count = flat.graph.ops("StringSplit", flat, dtypes=[STRING, INT64], delimiter=pieces.separator, **limit)
    # In Python, empty text is one empty token.
    count = count.slice(0, -1).at_least(1)
    return tokens.slice(0, -1), count if pieces.limit is None else count.at_most(pieces.limit)


def token(pieces: Split, place: int) -> Column:
    _constant(place, int)
    (tokens, count), column = _tokens(pieces, place + 1), pieces.text
    missing = _like(column, count <= place)
    return column.computed(_like(column, tokens.take(place, axis=1)), missing | column.null if column.null else missing)


def first_tokens(pieces: Split, limit: int) -> Split:
    _constant(limit, int)
    return replace(pieces, limit=limit)


def join(first: object, second: object) -> Column:
    pieces, separator = (second, first) if isinstance(first, str) else (first, second)
    if not isinstance(pieces, Split) or not pieces.limit or not isinstance(separator, str):
        raise Invalid("join takes the first few tokens, as in '_'.join(x.split(' ')[:2])")
    tokens, count = _tokens(pieces, pieces.limit)
    joined = tokens.take(0, axis=1)
    for place in range(1, pieces.limit):
        longer = joined.op("StringConcat", joined.like(separator)).op("StringConcat", tokens.take(place, axis=1))
        joined = joined.replace(count > place, longer)
    return pieces.text.computed(_like(pieces.text, joined), pieces.text.null)


def length(value: object) -> Column:
    if isinstance(value, Split):
        return value.text.computed(_like(value.text, _tokens(value, None)[1]), value.text.null)
    if isinstance(value, Column) and value.offsets:
        return Column((value.offsets.slice(1) - value.offsets.slice(0, -1)).unsqueeze(1), value.rows)
    raise Invalid("len takes a list, or split text")


def _count(term: Term, part: str) -> Column:
    tokens = length(split(term, part))
    return tokens.computed(tokens.values - 1, tokens.null)


def _test(before: str, after: str) -> Callable[[Term, str], Column]:
    def test(term: Term, part: str) -> Column:
        column = _text(term)
        _constant(part, str)
        literal = "".join(f"\\x{{{ord(character):x}}}" for character in part)
        return column.computed(
            column.values.op("RegexFullMatch", dtype=BOOL, pattern=f"(?s){before}{literal}{after}"), column.null
        )

    return test


TEXT_FUNCTIONS: dict[str, Callable[..., object]] = {
    "prefix": prefix,
    "split": split,
    "join": join,
    "len": length,
    "count": _count,
    "startswith": _test("", ".*"),
    "endswith": _test(".*", ""),
}
