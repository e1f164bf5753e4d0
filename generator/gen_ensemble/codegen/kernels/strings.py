"""Emits nodes that measure and join strings, for which ONNX has no operators.

Every string value here is 1-D, unless a function says otherwise.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.batches import in_batches
from gen_ensemble.data.columns import BOOL, INT64, STRING, DType

# RE2 repeats a part at most so often.
_MOST_REPEATS = 1000
# A pattern can count this far. With one four times as long, RE2 runs out of memory and logs that for each string.
MOST_COUNTED_BYTES = 4000
# Longer strings are measured in runs of this many characters.
_RUN = 100
# So many strings of up to so many bytes are padded to the longest, which is faster than sorting them into batches.
_FEW_STRINGS = 2048
_SHORT_BYTES = 128
# A string is taken to be as long as the first of these that it does not pass.
_WIDTHS = (32, _SHORT_BYTES, 512, 2048)


def has_more_bytes(text: Value, most: int) -> Value:
    """Return whether each string has more than `most` bytes. `most` is at most `MOST_COUNTED_BYTES`."""
    thousands, rest = divmod(most, _MOST_REPEATS)
    pattern = rf"\C{{{_MOST_REPEATS}}}" * thousands + rf"\C{{{rest}}}\C+"
    return text.op("RegexFullMatch", dtype=BOOL, pattern=pattern)


def _count_runs(text: Value, chosen: Value, suffix: str = "") -> Value:
    """Return how many whole runs of `_RUN` characters each chosen string has, with `suffix`. The others get 0."""
    # The last string stands for all the others. It also keeps the loop from having no rounds.
    strings = text.compress(chosen).append(["x"])

    def count(number: Value) -> tuple[None, list[Value]]:
        # Strings are measured one at a time, since Tokenizer pads its results to the longest.
        string = strings.take(number.unsqueeze(0)).op("StringConcat", text.like(suffix))
        pattern = f"(?s).{{1,{_RUN}}}"
        runs = string.op("Tokenizer", domain="com.microsoft", tokenexp=pattern, mincharnum=_RUN, mark=0, pad_value="")
        return None, [runs.size(1)]

    (counts,) = text.graph.loop(strings.size().op("Squeeze"), [], count)
    flags = chosen.cast(INT64)
    return counts.reshape(-1).take(flags.op("CumSum", 0, exclusive=1).replace(~chosen, -1)) * flags


def has_more_characters(text: Value, most: int) -> Value:
    """Return whether each string has more than `most` characters. This takes memory in proportion to the text."""
    # With this suffix, the first character too many completes a run.
    suffix = "x" * (-(most + 1) % _RUN)
    runs = _count_runs(text, has_more_bytes(text, min(most, MOST_COUNTED_BYTES)), suffix)
    return runs * _RUN > most + len(suffix)


def _estimate_lengths(text: Value) -> Value:
    """Return a rough length for each string, which is good enough to batch it with strings of a similar one."""
    lengths = text.graph.constant(_WIDTHS[0], INT64)
    for narrower, wider in itertools.pairwise(_WIDTHS):
        lengths = lengths.replace(has_more_bytes(text, narrower), wider)
    return lengths.at_least(_count_runs(text, has_more_bytes(text, _WIDTHS[-1])) * _RUN)


def by_length(text: Value, compute: Callable[[Value], list[Value]], dtypes: Sequence[DType]) -> list[Value]:
    """Return `compute(text)`, where `compute` pads every string to the longest that it is given.

    If that padding could be large, the strings are computed in batches of similar lengths. `compute` gives a 1-D value
    of each of `dtypes`, with one element for each string.
    """
    flat = text.reshape(-1)
    # The longest string pads the others. One that is not short weighs as much as too many of them.
    others = flat.size() - 1
    weight = has_more_bytes(flat, _SHORT_BYTES).cast(INT64).sum(0, keep=True) * _FEW_STRINGS + 1
    results = flat.graph.choose(
        (others * weight < _FEW_STRINGS).op("Squeeze"),
        lambda: compute(flat),
        lambda: in_batches(_estimate_lengths(flat), lambda rows: compute(flat.take(rows)), dtypes),
    )
    return [result.shaped(-1) for result in results]


def rewritten(text: Value, compute: Callable[[Value], Value]) -> Value:
    """Apply a function from strings to strings through `by_length`."""
    return by_length(text, lambda batch: [compute(batch)], [STRING])[0]


def widened(cells: Value, value: str | int) -> Value:
    """Return a matrix with one more cell, which holds `value`, at the end of each row."""
    return cells.append(cells.like(value).op("Expand", cells.size().append([1])), axis=1)


def joined(cells: Value) -> Value:
    """Join each row of a matrix into one string. Neighbours are joined in pairs, so the rounds are few."""

    def halve(_: Value, parts: Value) -> tuple[Value, list[Value]]:
        padded = widened(parts, "")
        left, right = (padded.op("Slice", [start], [end], [1], [2]) for start, end in ((0, -1), (1, 2**62)))
        return (left.size(1) > 1).op("Squeeze"), [left.op("StringConcat", right)]

    return cells.graph.loop(cells.graph.constant(64, INT64), [cells], halve)[0].shaped(-1, 1).take(0, axis=1)
