"""Takes text apart into characters and joins it again, because ONNX has no substring operator.

In this package, `cells` is a matrix with one row for each text and one character in each cell, padded with "".
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions.terms import Term, column_of
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import strings
from gen_ensemble.data.columns import BOOL, INT32, INT64, STRING
from gen_ensemble.ir.expressions.errors import Invalid


def text_column(term: Term) -> Column:
    column = column_of(term)
    if column.dtype != STRING:
        raise Invalid(f"text is expected, not {column.type}")
    return column


def constant_text(value: object) -> str:
    """Return an argument that must be a constant string."""
    if not isinstance(value, str):
        raise Invalid("quoted text is expected")
    # This raises for a lone surrogate, which UTF-8 cannot hold.
    value.encode()
    return value


def from_flat(column: Column, flat: Value) -> Column:
    """Make a column from a 1-D value that has an element for each of the column's values, keeping its nulls."""
    return column.computed(flat if column.offsets else flat.unsqueeze(1), column.null)


def _tokenize(text: Value, widest: str, **settings: Any) -> Value:
    """Run the Tokenizer with `widest` as an extra row, so that the result is never narrower than that row's tokens."""
    flat = text.reshape(-1).append([widest])
    return flat.op("Tokenizer", domain="com.microsoft", mark=0, mincharnum=1, **settings).shaped(-1, -1).slice(0, -1)


def matches(text: Value, pattern: str, widest: str, pad: str) -> Value:
    """Return the matches of a pattern in each text, with the shape `[values, matches]`.

    `widest` is a text with the most matches, so that the width is the same for any request. If a text can have more
    matches than that, call this function within `strings.by_length`.
    """
    return _tokenize(text, widest, tokenexp=pattern, pad_value=pad)


def full_match(text: Value, pattern: str) -> Value:
    return text.op("RegexFullMatch", dtype=BOOL, pattern=pattern)


def characters(text: Value) -> Value:
    """Split each text into its characters, with the shape `[values, longest]` and empty text as padding.

    Call this function within `strings.by_length`, which bounds the padding.
    """
    return _tokenize(text, "x", separators=[""], pad_value="")


def count_filled(cells: Value) -> Value:
    """Count the cells of each row that are not padding."""
    return (~cells.equals("")).cast(INT32).sum(1).cast(INT64)


def cell_positions(cells: Value) -> Value:
    """Return the index of each cell within its row."""
    return cells.size(1).arange()


def run_starts(mask: Value) -> Value:
    """Mark the cells that are true and do not follow another true cell."""
    before = mask.like(False).op("Expand", mask.size().append([1])).append(mask, axis=1)
    return mask & ~before.slice(0, -1, axis=1)


def edit_characters(column: Column, edit: Callable[[Value], Value]) -> Column:
    """Split a column's text into characters, apply `edit` to them, and join the result."""
    return from_flat(column, strings.rewritten(column.values, lambda text: strings.joined(edit(characters(text)))))


@functools.cache
def alphabet() -> str:
    """Return a string that has every character at the index of its code point."""
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.cache
def characters_where(test: Callable[[str], bool]) -> str:
    """Return all the characters that pass a test."""
    return "".join(filter(test, alphabet()))


def literal(text: str) -> str:
    """Return an RE2 pattern that matches exactly this text."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def any_of(members: Iterable[str], negated: bool = False) -> str:
    """Return an RE2 character class of these characters or, if `negated`, of all others."""
    return f"[{'^' * negated}{literal(''.join(members))}]"
