"""Shows the logical plan that a build recorded."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gen_ensemble.errors import SpecError


def before_and_after(overview: Mapping[str, Any], target: Path) -> str:
    plans = overview.get("plans")
    if not plans:
        remedy = "Give a spec, or a repository that this release has built."
        raise SpecError("no logical plan is recorded here", remedy, where=target)
    return f"As planned\n{plans['planned']}\n\nAs optimized\n{plans['optimized']}"
