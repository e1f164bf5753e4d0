"""Text whose nulls FillMissing replaced with a number, as it does by default."""

from __future__ import annotations

from dataclasses import dataclass

from gen_ensemble.codegen.column import Column


@dataclass(frozen=True, eq=False)
class FilledText(Column):
    """No tensor mixes text and numbers, so `null` marks the cells that hold `number`."""

    number: object = 0
