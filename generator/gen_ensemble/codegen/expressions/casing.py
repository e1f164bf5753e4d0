"""Converts text to lower or upper case, with tables of characters that Python's own methods fill."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions.characters import characters_where, edit_characters, text_column
from gen_ensemble.codegen.expressions.terms import Term
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.lookup import gather, lookup
from gen_ensemble.codegen.kernels.strings import widened
from gen_ensemble.data.columns import INT64, STRING

_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"
_FINAL_SIGMA = "\N{GREEK SMALL LETTER FINAL SIGMA}"


@functools.cache
def _changes(convert: Callable[[str], str]) -> dict[str, str]:
    """Return the characters that `convert` changes, with what each becomes."""
    return {
        character: convert(character)
        for character in characters_where(str.isprintable)
        if convert(character) != character
    }


def _convert_case(cells: Value, convert: Callable[[str], str]) -> Value:
    """Convert a matrix of characters, by replacing only those that change."""
    changes = _changes(convert)
    table_index = lookup(cells, np.array(list(changes), STRING))
    changed = table_index >= 0
    coordinates = changed.op("NonZero", dtype=INT64).op("Transpose")
    converted = gather(np.array(list(changes.values()), STRING), table_index.op("Compress", changed.reshape(-1)), "")
    # The Where operator would be slower, since it copies every cell three times.
    return cells.op("ScatterND", coordinates, converted)


def _continues_word(character: str) -> bool:
    return f"A{character}{_SIGMA}".lower()[-1] == _FINAL_SIGMA


@functools.cache
def _word_characters() -> tuple[list[str], list[str]]:
    """Return the characters that have a case, and those that Python skips inside a word, such as accents."""
    word_characters = characters_where(_continues_word)
    cased = {character for character in word_characters if (character + _SIGMA).lower()[-1] == _FINAL_SIGMA}
    return sorted(cased), [character for character in word_characters if character not in cased]


def _ends_word(cells: Value) -> Value:
    """Test for each character whether a cased letter comes before it and none comes after it."""
    cased, skipped = _word_characters()
    # The padding keeps a row's last character from being a neighbour of the next row's first.
    padded = widened(cells, "")
    table_index = lookup(padded.reshape(-1), np.array(cased + skipped, STRING))
    is_significant = table_index < len(cased)
    is_cased = (table_index >= 0).compress(is_significant)
    padded_is_cased = is_cased.like([False]).append(is_cased, [False, False])
    rank = is_significant.cast(INT64).op("CumSum", 0, exclusive=1)
    ends = padded_is_cased.take(rank) & ~padded_is_cased.take(rank + 2)
    return ends.op("Reshape", padded.op("Shape", dtype=INT64), allowzero=1).slice(0, -1, axis=1)


def _lower_cells(cells: Value) -> Value:
    """Lower the case of a matrix of characters. A capital sigma has a special form at the end of a word."""
    lowered = _convert_case(cells, str.lower)
    sigmas = cells.equals(_SIGMA)
    return cells.graph.choose(
        sigmas.cast(INT64).op("ReduceSum", keepdims=0) > 0,
        lambda: [lowered.replace(sigmas & _ends_word(cells), _FINAL_SIGMA)],
        lambda: [lowered],
    )[0]


def lower(term: Term) -> Column:
    return edit_characters(text_column(term), _lower_cells)


def upper(term: Term) -> Column:
    return edit_characters(text_column(term), lambda cells: _convert_case(cells, str.upper))
