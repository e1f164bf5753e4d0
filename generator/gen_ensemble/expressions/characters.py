"""Taking text apart and joining it again, since ONNX has no substring."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gen_ensemble.columns import BOOL, INT32, INT64, STRING
from gen_ensemble.expressions.errors import Invalid
from gen_ensemble.expressions.terms import Term, column_of
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.column import Column


def text_column(term: Term) -> Column:
    column = column_of(term)
    if column.dtype != STRING:
        raise Invalid(f"text is expected, not {column.type}")
    return column


def quoted(value: object) -> str:
    if not isinstance(value, str):
        raise Invalid("quoted text is expected")
    value.encode()  # a lone surrogate raises
    return value


def from_flat(column: Column, flat: Value) -> Column:
    """One value for each of a column's, and null where that is."""
    return column.computed(flat if column.offsets else flat.unsqueeze(1), column.null)


def _tokenized(text: Value, widest: str, **settings: Any) -> Value:
    flat = text.reshape(-1).append([widest])
    return flat.op("Tokenizer", domain="com.microsoft", mark=0, mincharnum=1, **settings).shaped(-1, -1).slice(0, -1)


def matches(text: Value, pattern: str, widest: str, pad: str) -> Value:
    """`[values, matches]`. `widest` has the most matches, so that the width holds for any request."""
    return _tokenized(text, widest, tokenexp=pattern, pad_value=pad)


def full_match(text: Value, pattern: str) -> Value:
    return text.op("RegexFullMatch", dtype=BOOL, pattern=pattern)


def characters(text: Value) -> Value:
    """`[values, longest]`, padded with empty text."""
    return _tokenized(text, "x", separators=[""], pad_value="")


def filled(cells: Value) -> Value:
    """How many cells of each row are not padding."""
    return (~cells.equals("")).cast(INT32).sum(1).cast(INT64)


def places(cells: Value) -> Value:
    return cells.size(1).arange()


def widened(cells: Value, value: str | int) -> Value:
    """With one more cell at the end of each row."""
    return cells.append(cells.like(value).op("Expand", cells.size().append([1])), axis=1)


def run_starts(mask: Value) -> Value:
    """The cells that are true, and do not follow one that is."""
    before = mask.like(False).op("Expand", mask.size().append([1])).append(mask, axis=1)
    return mask & ~before.slice(0, -1, axis=1)


def joined(cells: Value) -> Value:
    """Each row's cells as one text. Neighbours are joined in pairs, so the rounds are few."""

    def halve(_: Value, parts: Value) -> tuple[Value, list[Value]]:
        padded = widened(parts, "")
        left, right = (padded.op("Slice", [start], [end], [1], [2]) for start, end in ((0, -1), (1, 2**62)))
        return (left.size(1) > 1).op("Squeeze"), [left.op("StringConcat", right)]

    return cells.graph.loop(cells.graph.constant(64, INT64), [cells], halve)[0].shaped(-1, 1).take(0, axis=1)


@functools.cache
def alphabet() -> str:
    """Every character, at its code point."""
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.cache
def those(test: Callable[[str], bool]) -> str:
    return "".join(filter(test, alphabet()))


def literal(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def any_of(members: Iterable[str], negated: bool = False) -> str:
    return f"[{'^' * negated}{literal(''.join(members))}]"
