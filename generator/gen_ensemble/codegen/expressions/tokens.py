"""Implements `split`, and the functions that use its tokens: indexing, `join`, `len` and `count`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import characters, lists
from gen_ensemble.codegen.expressions.characters import (
    any_of,
    cell_positions,
    characters_where,
    constant_text,
    count_filled,
    from_flat,
    text_column,
)
from gen_ensemble.codegen.expressions.terms import Term, with_nulls
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.strings import by_length, joined
from gen_ensemble.data.columns import BOOL, INT64, STRING, DType
from gen_ensemble.ir.expressions.errors import Invalid

_FEW_CUTS = 32


@dataclass(frozen=True)
class SplitText:
    """Text that is to be split. The splitting waits until it is known which tokens are needed."""

    text: Column
    # A separator of None splits at runs of whitespace.
    separator: str | None
    # This is the most cuts that are made, like `maxsplit` in Python.
    cuts: int | None = None
    # This is how many of the first tokens are kept.
    limit: int | None = None


def small_integer(value: object, least: int = 0) -> int:
    """Return an argument that must be a whole number from `least` to 1000."""
    if type(value) is not int or not least <= value <= 1000:
        raise Invalid(f"a whole number from {least} to 1000 is expected")
    return value


def split(term: Term, separator: str | None = None, n: int = -1) -> SplitText:
    if separator is not None and not constant_text(separator):
        raise Invalid("quoted text is expected")
    if n == 0:
        raise Invalid("0 cuts means none to Python and all to pandas; leave it out")
    return SplitText(text_column(term), separator, None if n == -1 else small_integer(n, 1))


def _words(text: Value, pieces: SplitText, width: int) -> tuple[Value, Value]:
    """Split text at whitespace, and return the tokens and how many each text has."""
    spaces = characters_where(str.isspace)
    words = characters.matches(text, any_of(spaces, negated=True) + "+", "x " * width, "")
    if pieces.cuts is None:
        return words, count_filled(words)
    # The last token is all the rest of the text, with its spaces.
    cells = characters.characters(text)
    is_in_word = characters.full_match(cells, any_of(spaces, negated=True))
    words_begun = characters.run_starts(is_in_word).cast(INT64).op("CumSum", 1)
    rest = joined(cells.replace(words_begun <= pieces.cuts, "")).unsqueeze(1)
    return words.replace(cell_positions(words).equals(pieces.cuts), rest), count_filled(words).at_most(pieces.cuts + 1)


def _tokenize(text: Value, pieces: SplitText, needed: int | None) -> tuple[Value, Value]:
    """Return the tokens of each text, with the shape `[values, tokens]`, and how many each text has.

    If `needed` is given, the result is at least that wide, and only that many tokens are sure to be right.
    """
    if pieces.separator is None:
        tokens, count = _words(text, pieces, needed or 1)
    else:
        flat = text.reshape(-1).append([pieces.separator.join("x" * (needed or 1))])
        cuts = min(filter(None, (needed, pieces.cuts)), default=None)
        limit: dict[str, Any] = {"maxsplit": cuts} if cuts else {}
        tokens, count = flat.graph.ops("StringSplit", flat, dtypes=[STRING, INT64], delimiter=pieces.separator, **limit)
        # In Python, empty text is one empty token.
        tokens = tokens.slice(0, -1)
        count = count.slice(0, -1).at_least(1)
    return tokens, count if pieces.limit is None else count.at_most(pieces.limit)


def _from_tokens(
    pieces: SplitText, needed: int | None, compute: Callable[[Value, Value], list[Value]], dtypes: Sequence[DType]
) -> list[Column]:
    """Return a column for each 1-D value that `compute` makes of the tokens and their counts."""

    def compute_from_text(text: Value) -> list[Value]:
        return compute(*_tokenize(text, pieces, needed))

    text = pieces.text.values
    # With so few cuts, even the longest text has few tokens, so the texts need not be grouped by length.
    cuts = min(filter(None, (needed, pieces.cuts)), default=None)
    has_few_tokens = pieces.separator is not None and cuts is not None and cuts <= _FEW_CUTS
    results = compute_from_text(text) if has_few_tokens else by_length(text, compute_from_text, dtypes)
    return [from_flat(pieces.text, flat) for flat in results]


def token(pieces: SplitText, position: int) -> Column:
    """Return the token at a position, which counts from the end if negative. A text with too few gives a null."""

    def from_start(tokens: Value, count: Value) -> list[Value]:
        return [tokens.take(min(position, pieces.cuts or position), axis=1), count <= position]

    def from_end(tokens: Value, count: Value) -> list[Value]:
        index = count.size().arange() * tokens.size(1) + (count + position).at_least(0)
        return [tokens.reshape(-1).take(index), count < -position]

    if small_integer(position, -1000) >= 0:
        chosen, missing = _from_tokens(pieces, position + 1, from_start, [STRING, BOOL])
    else:
        chosen, missing = _from_tokens(pieces, None, from_end, [STRING, BOOL])
    return with_nulls(chosen, missing.values)


def first_tokens(pieces: SplitText, limit: int) -> SplitText:
    return replace(pieces, limit=min(small_integer(limit), limit if pieces.limit is None else pieces.limit))


def join(first: object, second: object) -> Column:
    """Join split text. The separator may come first, as in Python, or second, as in pandas."""
    pieces, separator = (second, first) if isinstance(first, str) else (first, second)
    if not isinstance(pieces, SplitText) or pieces.limit == 0 or not isinstance(separator, str):
        raise Invalid("join takes split text, as in '_'.join(x.split(' ')[:2])")
    limit = pieces.limit

    def rejoin(tokens: Value, count: Value) -> list[Value]:
        if limit is None:
            between = tokens.like("").replace(cell_positions(tokens) + 1 < count.unsqueeze(1), separator)
            kept = tokens.replace(cell_positions(tokens) >= count.unsqueeze(1), "")
            return [joined(kept.op("StringConcat", between))]
        result = tokens.take(0, axis=1)
        for position in range(1, min(limit, (pieces.cuts or limit) + 1)):
            longer = result.op("StringConcat", result.like(separator)).op("StringConcat", tokens.take(position, axis=1))
            result = result.replace(count > position, longer)
        return [result]

    return _from_tokens(pieces, limit, rejoin, [STRING])[0]


def length(value: object) -> Column:
    if isinstance(value, SplitText):
        return _from_tokens(value, None, lambda _, count: [count], [INT64])[0]
    if isinstance(value, Column) and value.offsets:
        return lists.lengths(value)
    if isinstance(value, Column) and value.dtype == STRING:
        (counts,) = by_length(value.values, lambda text: [count_filled(characters.characters(text))], [INT64])
        return from_flat(value, counts)
    raise Invalid("len takes a list, text, or split text")


def _count(term: Term, part: str) -> Column:
    tokens = length(split(term, constant_text(part)))
    return tokens.computed(tokens.values - 1, tokens.null)


TOKEN_FUNCTIONS: dict[str, Callable[..., object]] = {"split": split, "join": join, "len": length, "count": _count}
