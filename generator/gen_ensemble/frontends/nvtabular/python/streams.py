"""Generators, and the likes of `zip`, which give their elements once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from gen_ensemble.frontends.nvtabular.python.objects import Refusal, Symbol
from gen_ensemble.frontends.nvtabular.python.tracing import Test, iterated

# An element, after the rows that it is there for.
Entry = tuple[Test, Any]


class Stream(Symbol):
    described = "a generator"

    def __init__(self, produce: Callable[[], list[Entry]]) -> None:
        self._produce: Callable[[], list[Entry]] | None = produce

    @classmethod
    def of(cls, values: Iterable[Any]) -> Stream:
        return cls(lambda: [(True, value) for value in values])

    def entries(self) -> list[Entry]:
        produce = self._produce
        self._produce = None
        if produce is None:
            raise Refusal("reads one generator, `zip` or `enumerate` twice; a list is translated")
        return produce()

    def elements(self) -> list[Any]:
        found = self.entries()
        if any(present is not True for present, _ in found):
            raise Refusal("collects elements that only some rows have; `sum`, `any`, `all` and `next` are translated")
        return [value for _, value in found]


def entries(values: Any) -> list[Entry]:
    return values.entries() if isinstance(values, Stream) else [(True, value) for value in iterated(values)]
