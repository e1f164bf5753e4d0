"""What `verify` was asked, and what it found."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.data.tolerance import FEATURE_TOLERANCE, SCORE_TOLERANCE
from gen_ensemble.repository.stages import CATALOG_STAGE, FEATURES, ITEM_FEATURES, WORKFLOW
from gen_ensemble.tools.verify.stages import Columns, Fault, differences


def tolerance_of(stage: str) -> float:
    return FEATURE_TOLERANCE if stage in (WORKFLOW, FEATURES, ITEM_FEATURES, CATALOG_STAGE) else SCORE_TOLERANCE


@dataclass(frozen=True)
class VerifyOptions:
    rows: pa.Table | None = None
    against: Sequence[str] = ()
    spec: Path | None = None
    overrides: Sequence[str] = ()
    url: str | None = None
    save: Path | None = None
    expect: Path | None = None


@dataclass(frozen=True)
class Difference:
    stage: str
    column: str
    row: int | None
    served: str
    expected: str
    rows: str = ""

    def __str__(self) -> str:
        location = "" if self.row is None else f", row {self.row}"
        location += f" of {self.rows}" if self.rows else ""
        return f"{self.stage}: {self.column}{location}: served {self.served}, expected {self.expected}"


@dataclass
class Report:
    checked: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    intended: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def add(self, stage: str, faults: Iterable[Fault], rows: str) -> None:
        """Only a column's first difference is kept."""
        for column, row, served, expected in faults:
            if not any((known.stage, known.column) == (stage, column) for known in self.differences):
                self.differences.append(Difference(stage, column, row, served, expected, rows))

    def compare(self, stage: str, ours: Columns, theirs: Columns, rows: str, numbers: Array | None = None) -> None:
        """`numbers` are what the user calls the request's rows."""
        for column, row, served, expected in differences(ours, theirs, tolerance_of(stage)):
            if row is not None and numbers is not None and len(numbers) == len(ours[column]):
                row = int(numbers[row])
            self.add(stage, [(column, row, served, expected)], rows)

    def differs_in(self, *stages: str) -> bool:
        return any(difference.stage in stages for difference in self.differences)
