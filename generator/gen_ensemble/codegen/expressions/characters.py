"""Taking text apart and joining it again, since ONNX has no substring."""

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
    """`[values, matches]`. `widest` has the most matches, so that the width holds for any request.

    If text can have more matches than that, call it within `strings.by_length`.
    """
    return _tokenized(text, widest, tokenexp=pattern, pad_value=pad)


def full_match(text: Value, pattern: str) -> Value:
    return text.op("RegexFullMatch", dtype=BOOL, pattern=pattern)


def characters(text: Value) -> Value:
    """`[values, longest]`, padded with empty text. Call it within `strings.by_length`, which bounds the padding."""
    return _tokenized(text, "x", separators=[""], pad_value="")


def filled(cells: Value) -> Value:
    """How many cells of each row are not padding."""
    return (~cells.equals("")).cast(INT32).sum(1).cast(INT64)


def places(cells: Value) -> Value:
    return cells.size(1).arange()


def run_starts(mask: Value) -> Value:
    """The cells that are true, and do not follow one that is."""
    before = mask.like(False).op("Expand", mask.size().append([1])).append(mask, axis=1)
    return mask & ~before.slice(0, -1, axis=1)


def edited(column: Column, edit: Callable[[Value], Value]) -> Column:
    """A column's text, made of the cells that `edit` gives for its `characters`."""
    return from_flat(column, strings.rewritten(column.values, lambda text: strings.joined(edit(characters(text)))))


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
