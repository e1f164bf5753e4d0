"""Limits on metrics, as `--threshold` states them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

from gen_ensemble.errors import SpecError, listing, suggest


def direction(metric: str) -> int:
    """Returns 1 if higher is better, and -1 if lower is."""
    return -1 if metric.partition("@")[0] in ("log_loss", "empty", "fallback") else 1


def find_metric(name: str, known: Sequence[str], flag: str) -> str | None:
    """A name may leave out its cut-off if there is only one. A source's name may have capitals."""
    for spelling in (name, name.lower()):
        matches = [metric for metric in known if spelling in (metric, metric.partition("@")[0])]
        if len(matches) > 1:
            raise SpecError(f"{name} has several cut-offs", f"Name one of {listing(matches)}.", where=flag)
        if matches:
            return matches[0]
    return None


def parse_thresholds(texts: Sequence[str], known: Sequence[str]) -> dict[str, float]:
    limits = dict(_limit(text, known) for text in texts)
    if len(limits) < len(texts):
        raise SpecError("a metric has two thresholds", "Keep one.", where="--threshold")
    return limits


def _limit(text: str, known: Sequence[str]) -> tuple[str, float]:
    match = re.fullmatch(r"\s*([\w@-]+)\s*([<>]?)=\s*(\d*\.?\d+)\s*", text)
    name = match and find_metric(match[1], known, "--threshold")
    if match is None or name is None:
        remedy = suggest(text.partition("=")[0], known)
        raise SpecError(f"expected METRIC=VALUE, not {text!r}", remedy, where="--threshold")
    if match[2] == ("<" if direction(name) > 0 else ">"):
        raise SpecError(f"{text!r} would pass only a worse model", f"Write {name}={match[3]}.", where="--threshold")
    return name, float(match[3])


def failed(limits: Mapping[str, float], values: Mapping[str, float], counts: Mapping[str, int]) -> list[str]:
    """A metric fails if it is missing, or if it leaves out rows that scored NaN."""
    if counts.get("nan_scores"):
        values = {**values, "auc": math.nan, "log_loss": math.nan}
    return [name for name, limit in limits.items() if not direction(name) * (values.get(name, math.nan) - limit) >= 0]
