"""Shows explanations on a terminal: for each user the funnel, a table of the items, and each item's reason."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gen_ensemble.data.writers import json_text
from gen_ensemble.errors import listing

_BAR_WIDTH = 30
# A file or a pipe has no width of its own.
_FILE_WIDTH = 120
_SHOWN_ELEMENTS = 3
_SHOWN_CHARACTERS = 32


def show(explanations: Sequence[dict[str, Any]]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # A reason stays on one line, where a search can find it.
    with console.capture() as captured:
        _print(explanations, console)
    # Tables pad their last column, which would leave long runs of spaces in a file.
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _print(explanations: Sequence[dict[str, Any]], console: Console) -> None:
    for explanation in explanations:
        identity = {name: value for name, value in explanation.items() if name not in ("stages", "notes", "items")}
        title = ", ".join(f"{name} {_cell(value)}" for name, value in identity.items()) or "All rows"
        console.print(Text(title, "bold"))
        for note in explanation["notes"]:
            console.print(Text(_printable(note), "yellow"))
        console.print(_funnel(explanation["stages"]))
        for table in _item_tables(explanation["items"], console):
            console.print()
            console.print(table)
        console.print()


def _funnel(stages: dict[str, int]) -> Table:
    """The bars are logarithmic, since the catalogue dwarfs every other stage."""
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column()
    table.add_column(justify="right")
    longest = max(stages.values()).bit_length() or 1
    for name, count in stages.items():
        table.add_row(Text(name), f"{count:,}", Text("█" * (count.bit_length() * _BAR_WIDTH // longest), "cyan"))
    return table


def _item_tables(items: Sequence[dict[str, Any]], console: Console) -> list[Table]:
    """Returns the fates, and then the columns, in as many tables as it takes to fit the screen."""
    if not items:
        return []
    fates = [
        [item["position"], item["id"], item["score"], item["fate"], Text(_printable(item["reason"]))] for item in items
    ]
    tables = [_table(["position", "item", "score", "fate", "reason"], fates)]
    reached = [item for item in items if item["columns"]]
    pages: list[list[str]] = [[]]
    used = 0
    room = (console.width if console.is_terminal else _FILE_WIDTH) - max(len(_cell(item["id"])) for item in items) - 6
    for name in dict.fromkeys(name for item in reached for name in item["columns"]):
        width = max(len(name), *(len(_cell(item["columns"].get(name))) for item in reached)) + 3
        if pages[-1] and used + width > room:
            pages.append([])
            used = 0
        pages[-1].append(name)
        used += width
    for names in filter(None, pages):
        tables.append(_table(["item", *names], [[item["id"], *map(item["columns"].get, names)] for item in reached]))
    return tables


def _table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(Text(_printable(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(value if isinstance(value, Text) else Text(_cell(value)) for value in row))
    return table


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return listing(map(_cell, value), _SHOWN_ELEMENTS)
    if isinstance(value, float):
        return f"{value:.5g}"
    text = "" if value is None else _printable(value if isinstance(value, str) else json_text(value).strip('"'))
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 1] + "…"


def _printable(text: str) -> str:
    """A control character in the user's data must not reach the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
