"""Lower and upper case, from tables that Python's own methods fill."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions.characters import edited, text_column, those
from gen_ensemble.codegen.expressions.terms import Term
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.lookup import gather, lookup
from gen_ensemble.codegen.kernels.strings import widened
from gen_ensemble.data.columns import INT64, STRING

_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"
_FINAL_SIGMA = "\N{GREEK SMALL LETTER FINAL SIGMA}"


@functools.cache
def _changes(convert: Callable[[str], str]) -> dict[str, str]:
    return {one: convert(one) for one in those(str.isprintable) if convert(one) != one}


def _converted(cells: Value, convert: Callable[[str], str]) -> Value:
    changes = _changes(convert)
    found = lookup(cells, np.array(list(changes), STRING))
    changed = found >= 0
    places = changed.op("NonZero", dtype=INT64).op("Transpose")
    converted = gather(np.array(list(changes.values()), STRING), found.op("Compress", changed.reshape(-1)), "")
    # Where is slower, since it copies every cell three times.
    return cells.op("ScatterND", places, converted)


def _continues_word(character: str) -> bool:
    return f"A{character}{_SIGMA}".lower()[-1] == _FINAL_SIGMA


@functools.cache
def _word_characters() -> tuple[list[str], list[str]]:
    """Those with a case, and those that are passed over, such as accents."""
    inside = those(_continues_word)
    cased = {one for one in inside if (one + _SIGMA).lower()[-1] == _FINAL_SIGMA}
    return sorted(cased), [one for one in inside if one not in cased]


def _ends_word(cells: Value) -> Value:
    """Whether a letter with a case comes before each character, and none after it."""
    cased, skipped = _word_characters()
    padded = widened(cells, "")  # so that a row's last character is no neighbour of the next row's first
    found = lookup(padded.reshape(-1), np.array(cased + skipped, STRING))
    counts = found < len(cased)
    letters = (found >= 0).compress(counts)
    around = letters.like([False]).append(letters, [False, False])
    rank = counts.cast(INT64).op("CumSum", 0, exclusive=1)
    ends = around.take(rank) & ~around.take(rank + 2)
    return ends.op("Reshape", padded.op("Shape", dtype=INT64), allowzero=1).slice(0, -1, axis=1)


def _lowered(cells: Value) -> Value:
    lowered = _converted(cells, str.lower)
    sigmas = cells.equals(_SIGMA)
    return cells.graph.choose(
        sigmas.cast(INT64).op("ReduceSum", keepdims=0) > 0,
        lambda: [lowered.replace(sigmas & _ends_word(cells), _FINAL_SIGMA)],
        lambda: [lowered],
    )[0]


def lower(term: Term) -> Column:
    return edited(text_column(term), _lowered)


def upper(term: Term) -> Column:
    return edited(text_column(term), lambda cells: _converted(cells, str.upper))
