"""Defines the column that results when FillMissing puts a number among text, as it does by default."""

from __future__ import annotations

from dataclasses import dataclass

from gen_ensemble.codegen.column import Column


@dataclass(frozen=True, eq=False)
class FilledText(Column):
    """A text column whose nulls were filled with a number.

    No tensor mixes text and numbers, so `null` marks the cells that hold `number`.
    """

    number: object = 0
