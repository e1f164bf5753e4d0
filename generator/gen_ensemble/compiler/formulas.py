"""Expressions that stand in the spec by themselves: `top_k.score` and `retrieve.where`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gen_ensemble.errors import Key, SpecError
from gen_ensemble.expressions.errors import Invalid


@contextlib.contextmanager
def formula(text: str, key: Key) -> Iterator[None]:
    """Around parsing and compiling one, so that its faults name its place."""
    try:
        yield
    except Invalid as error:
        remedy = "See the manual's page on functions. Put a name that has other characters in backticks."
        raise SpecError(f"cannot compile {text[:80]!r}: {error}", remedy, key=key) from error
