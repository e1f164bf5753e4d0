"""Expressions that stand in the spec by themselves: `top_k.score` and `retrieve.where`."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Iterator

from gen_ensemble.errors import Key, SpecError, suggest
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import Reference, Tree


@contextlib.contextmanager
def formula(text: str, key: Key) -> Iterator[None]:
    """Around parsing and compiling one, so that its faults name its place."""
    try:
        yield
    except Invalid as error:
        remedy = (
            "See the manual's page on functions. Put a name that has other characters in backticks.\n"
            "One cell that is no number makes a text file's column text. A `dtype` under `inputs` finds that cell."
        )
        raise SpecError(f"cannot compile {text[:80]!r}: {error}", remedy, key=key) from error


def parse_score(score: str, names: Container[str], key: Key) -> Tree:
    """A score that is just one of the `names` needs no backticks, even if it reads like `click/binary_output`."""
    with formula(score, key):
        return Reference(score) if score in names else parse(score)


def unknown_column(name: str, known: Iterable[str], key: Key, cause: str = "") -> SpecError:
    return SpecError(
        cause or f"no artifact tells of a column {name}",
        f"{suggest(name, known)}\nPut a name that has other characters in backticks. "
        f"To send such a column, add `inputs: {{{name!r}: {{dtype: float32}}}}`, with its type.".strip(),
        key=key,
    )
