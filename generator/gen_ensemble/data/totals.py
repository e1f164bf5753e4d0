"""Recognises the row of totals that a spreadsheet puts above or below its data."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

_LABEL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|totaux|sum|summe|gesamt\w*|average|mean|all)( \w+)?:?", re.IGNORECASE
)
_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")


def has_label(cells: Iterable[str | None]) -> bool:
    return any(cell and _LABEL.fullmatch(cell.strip()) for cell in cells)


def is_total(row: Sequence[str], others: Iterable[Sequence[str]], decimal: str) -> bool:
    """A brand may be called Total too, so the other rows must bear the label out.

    They do if the row holds a column's sum or mean, or if it lacks what all of them have.
    """
    texts = [column for column, cell in enumerate(row) if cell.strip() and _number(cell, decimal) is None]
    if not texts or not has_label([row[texts[0]]]):
        return False
    label = texts[0]
    sums = [0.0] * len(row)
    numbers = [0] * len(row)
    filled = [0] * len(row)
    rows = 0
    for other in others:
        if len(other) != len(row):
            continue
        if other[label] == row[label]:
            return False
        if has_label([other[label]]):  # a subtotal
            continue
        rows += 1
        for column, cell in enumerate(other):
            filled[column] += bool(cell.strip())
            if (number := _number(cell, decimal)) is not None:
                sums[column] += number
                numbers[column] += 1
    if rows < 2:
        return False
    for column, cell in enumerate(row):
        if (number := _number(cell, decimal)) is None:
            # The label stands in a column of numbers, or a cell is empty that no other row leaves empty.
            if (numbers if cell.strip() else filled)[column] == rows:
                return True
        elif number and numbers[column]:
            is_mean = row[label].strip().casefold() in ("average", "mean")
            if math.isclose(number, sums[column] / (numbers[column] if is_mean else 1), rel_tol=0.005):
                return True
    return False


def _number(cell: str, decimal: str) -> float | None:
    if not _NUMBER.fullmatch(cell.strip()):
        return None
    try:
        return float(cell.replace("." if decimal == "," else ",", "").replace(",", "."))
    except ValueError:
        return None
