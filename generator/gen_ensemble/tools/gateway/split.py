"""Divides a route's users between pipelines, for an A/B test."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from gen_ensemble.errors import SpecError
from gen_ensemble.spec.schema import PIPELINE_NAME

_ARM = rf"({PIPELINE_NAME}):([0-9]{{1,6}})"


@dataclass(frozen=True)
class Split:
    name: str
    # By pipeline, in the order given.
    weights: dict[str, int]
    column: str

    def choose(self, value: object) -> str:
        """Each value has a fixed point on a line that the pipelines share, so moving a border moves few users.

        The split's name is hashed too, so that two tests do not pick the same users.
        """
        digest = hashlib.sha256(f"{self.name}:{value}".encode()).digest()
        ends = list(itertools.accumulate(self.weights.values()))
        point = int.from_bytes(digest[:8], "big") * ends[-1] >> 64
        return list(self.weights)[bisect.bisect_right(ends, point)]


def parse_splits(texts: Sequence[str], column: str | None) -> dict[str, Split]:
    if bool(texts) != bool(column):
        raise SpecError("--split and --by go together", "Write `--split NAME=A:90,B:10 --by COLUMN`.")
    splits: dict[str, Split] = {}
    for text in texts:
        name, _, arms = text.replace(" ", "").partition("=")
        if not (re.fullmatch(PIPELINE_NAME, name) and re.fullmatch(rf"{_ARM}(,{_ARM})*", arms)):
            raise SpecError(f"{text!r} is no split", "Write NAME=A:90,B:10, with whole numbers.", where="--split")
        pairs = re.findall(_ARM, arms)
        weights = {pipeline: int(weight) for pipeline, weight in pairs}
        if len(weights) < len(pairs) or name in splits:
            raise SpecError(f"{text!r} repeats a name", "Give each pipeline and each split once.", where="--split")
        if not any(weights.values()):
            raise SpecError(f"{text!r} gives no pipeline any users", "Make a weight larger than 0.", where="--split")
        splits[name] = Split(name, weights, str(column))
    return splits
