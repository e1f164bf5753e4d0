"""What an exporter is given, and what it returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from gen_ensemble.data.columns import Array

# The models of a recommender with two stages. Each is exported into a folder of this name, where `init` finds it.
ROLES = ("ranker", "query_tower", "item_tower")


@dataclass(frozen=True)
class Trained:
    """The arguments of `export`."""

    model: Any
    # The raw rows as the user gave them, and as an Arrow table.
    rows: Any
    table: pa.Table
    inputs: Any
    encoders: Mapping[str | tuple[str, ...], Any]
    method: str | None
    # An empty folder for the files. The spec names them by paths relative to it.
    folder: Path
    truncate: str | Mapping[str, str] | None = None


@dataclass(frozen=True)
class Draft:
    # Top-level keys of the spec, such as `model`, `encoders` and `inputs`.
    sections: dict[str, Any]
    # By the served model's output: the live model's own answers for the rows.
    expected: dict[str, Array] = field(default_factory=dict)
