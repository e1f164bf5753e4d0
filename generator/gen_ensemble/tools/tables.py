"""A table of a report, which is shown as text or on a page."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    # The first column names the rows, and the others hold figures.
    head: list[str]
    rows: list[list[str]]


def printable(text: str) -> str:
    """Writes out control characters, which a terminal would obey and SVG cannot hold."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def text_lines(table: Table) -> Iterator[str]:
    """Yields a blank line and then the table, or nothing if it has no rows."""
    if not table.rows:
        return
    lines = [table.head, *([f"  {printable(name)}", *rest] for name, *rest in table.rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    yield ""
    for name, *rest in lines:
        yield "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip()
