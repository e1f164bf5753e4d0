"""Text that is split into tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import characters, lists
from gen_ensemble.codegen.expressions.characters import any_of, filled, from_flat, places, quoted, text_column, those
from gen_ensemble.codegen.expressions.terms import Term, nulled
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.strings import by_length, joined
from gen_ensemble.data.columns import BOOL, INT64, STRING, DType
from gen_ensemble.ir.expressions.errors import Invalid

_FEW_CUTS = 32


@dataclass(frozen=True)
class Split:
    text: Column
    # None for runs of whitespace.
    separator: str | None
    # The most cuts that are made.
    cuts: int | None = None
    # How many of the first tokens are kept.
    limit: int | None = None


def small(value: object, least: int = 0) -> int:
    if type(value) is not int or not least <= value <= 1000:
        raise Invalid(f"a whole number from {least} to 1000 is expected")
    return value


def split(term: Term, separator: str | None = None, n: int = -1) -> Split:
    if separator is not None and not quoted(separator):
        raise Invalid("quoted text is expected")
    if n == 0:
        raise Invalid("0 cuts means none to Python and all to pandas; leave it out")
    return Split(text_column(term), separator, None if n == -1 else small(n, 1))


def _words(text: Value, pieces: Split, width: int) -> tuple[Value, Value]:
    spaces = those(str.isspace)
    words = characters.matches(text, any_of(spaces, negated=True) + "+", "x " * width, "")
    if pieces.cuts is None:
        return words, filled(words)
    # The last token is all the rest, with its spaces.
    cells = characters.characters(text)
    inside = characters.full_match(cells, any_of(spaces, negated=True))
    begun = characters.run_starts(inside).cast(INT64).op("CumSum", 1)
    rest = joined(cells.replace(begun <= pieces.cuts, "")).unsqueeze(1)
    return words.replace(places(words).equals(pieces.cuts), rest), filled(words).at_most(pieces.cuts + 1)


def _cut_up(text: Value, pieces: Split, most: int | None) -> tuple[Value, Value]:
    """`[values, tokens]`, at least `most` wide and right that far, and how many each value has."""
    if pieces.separator is None:
        tokens, count = _words(text, pieces, most or 1)
    else:
        flat = text.reshape(-1).append([pieces.separator.join("x" * (most or 1))])
        cuts = min(filter(None, (most, pieces.cuts)), default=None)
        limit: dict[str, Any] = {"maxsplit": cuts} if cuts else {}
        tokens, count = flat.graph.ops("StringSplit", flat, dtypes=[STRING, INT64], delimiter=pieces.separator, **limit)
        # In Python, empty text is one empty token.
        tokens = tokens.slice(0, -1)
        count = count.slice(0, -1).at_least(1)
    return tokens, count if pieces.limit is None else count.at_most(pieces.limit)


def _from_tokens(
    pieces: Split, most: int | None, compute: Callable[[Value, Value], list[Value]], dtypes: Sequence[DType]
) -> list[Column]:
    """A column for each 1-D value that `compute` makes of the results of `_cut_up`."""

    def of(text: Value) -> list[Value]:
        return compute(*_cut_up(text, pieces, most))

    text = pieces.text.values
    # With so few cuts, even the longest text has few tokens.
    cuts = min(filter(None, (most, pieces.cuts)), default=None)
    few = pieces.separator is not None and cuts is not None and cuts <= _FEW_CUTS
    return [from_flat(pieces.text, flat) for flat in (of(text) if few else by_length(text, of, dtypes))]


def token(pieces: Split, place: int) -> Column:
    def from_start(tokens: Value, count: Value) -> list[Value]:
        return [tokens.take(min(place, pieces.cuts or place), axis=1), count <= place]

    def from_end(tokens: Value, count: Value) -> list[Value]:
        index = count.size().arange() * tokens.size(1) + (count + place).at_least(0)
        return [tokens.reshape(-1).take(index), count < -place]

    if small(place, -1000) >= 0:
        chosen, missing = _from_tokens(pieces, place + 1, from_start, [STRING, BOOL])
    else:
        chosen, missing = _from_tokens(pieces, None, from_end, [STRING, BOOL])
    return nulled(chosen, missing.values)


def first_tokens(pieces: Split, limit: int) -> Split:
    return replace(pieces, limit=min(small(limit), limit if pieces.limit is None else pieces.limit))


def join(first: object, second: object) -> Column:
    pieces, separator = (second, first) if isinstance(first, str) else (first, second)
    if not isinstance(pieces, Split) or pieces.limit == 0 or not isinstance(separator, str):
        raise Invalid("join takes split text, as in '_'.join(x.split(' ')[:2])")
    limit = pieces.limit

    def rejoin(tokens: Value, count: Value) -> list[Value]:
        if limit is None:
            between = tokens.like("").replace(places(tokens) + 1 < count.unsqueeze(1), separator)
            kept = tokens.replace(places(tokens) >= count.unsqueeze(1), "")
            return [joined(kept.op("StringConcat", between))]
        whole = tokens.take(0, axis=1)
        for place in range(1, min(limit, (pieces.cuts or limit) + 1)):
            longer = whole.op("StringConcat", whole.like(separator)).op("StringConcat", tokens.take(place, axis=1))
            whole = whole.replace(count > place, longer)
        return [whole]

    return _from_tokens(pieces, limit, rejoin, [STRING])[0]


def length(value: object) -> Column:
    if isinstance(value, Split):
        return _from_tokens(value, None, lambda _, count: [count], [INT64])[0]
    if isinstance(value, Column) and value.offsets:
        return lists.lengths(value)
    if isinstance(value, Column) and value.dtype == STRING:
        (counts,) = by_length(value.values, lambda text: [filled(characters.characters(text))], [INT64])
        return from_flat(value, counts)
    raise Invalid("len takes a list, text, or split text")


def _count(term: Term, part: str) -> Column:
    tokens = length(split(term, quoted(part)))
    return tokens.computed(tokens.values - 1, tokens.null)


TOKEN_FUNCTIONS: dict[str, Callable[..., object]] = {"split": split, "join": join, "len": length, "count": _count}
