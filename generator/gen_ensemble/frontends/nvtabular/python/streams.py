"""Models generators and iterators such as `zip`, which give their elements only once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from gen_ensemble.frontends.nvtabular.python.objects import Symbol, TranslationError
from gen_ensemble.frontends.nvtabular.python.tracing import Test, loop_elements

# An entry is a test of which rows have the element, followed by the element.
Entry = tuple[Test, Any]


class Stream(Symbol):
    """An iterator. Its elements are produced when they are first read, and some may exist only in some rows."""

    description = "a generator"

    def __init__(self, produce: Callable[[], list[Entry]]) -> None:
        self._produce: Callable[[], list[Entry]] | None = produce

    @classmethod
    def of(cls, values: Iterable[Any]) -> Stream:
        return cls(lambda: [(True, value) for value in values])

    def entries(self) -> list[Entry]:
        produce = self._produce
        self._produce = None
        if produce is None:
            raise TranslationError("reads one generator, `zip` or `enumerate` twice; a list is translated")
        return produce()

    def elements(self) -> list[Any]:
        produced = self.entries()
        if any(is_present is not True for is_present, _ in produced):
            raise TranslationError(
                "collects elements that only some rows have; `sum`, `any`, `all` and `next` are translated"
            )
        return [value for _, value in produced]


def entries(values: Any) -> list[Entry]:
    return values.entries() if isinstance(values, Stream) else [(True, value) for value in loop_elements(values)]
