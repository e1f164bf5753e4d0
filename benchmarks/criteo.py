"""The workload: Criteo preprocessing with about a million keys, and rows to send through it."""

from pathlib import Path
from typing import Any

import numpy as np
import nvtabular as nvt
import pandas as pd
from numpy.typing import NDArray

DENSE = [f"I{number}" for number in range(1, 14)]
SPARSE = [f"C{number}" for number in range(1, 27)]
LABEL = "label"
SERVED = [*SPARSE, *DENSE]

KEYS_PER_COLUMN = 40_000
NULL_RATE = 0.1
UNSEEN_RATE = 0.05

Columns = dict[str, NDArray[Any]]


class Workload:
    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        self._keys = {
            name: self._rng.choice(2**31 - 1, KEYS_PER_COLUMN, replace=False).astype(np.int32) for name in SPARSE
        }

    @property
    def key_count(self) -> int:
        return sum(map(len, self._keys.values()))

    def fit(self, scratch: Path) -> nvt.Workflow:
        sparse = SPARSE >> nvt.ops.Categorify(out_path=str(scratch / "fitting"))
        dense = DENSE >> nvt.ops.FillMissing() >> nvt.ops.Clip(min_value=0) >> nvt.ops.Normalize()
        workflow = nvt.Workflow(sparse + dense + [LABEL])
        labels = self._rng.integers(2, size=KEYS_PER_COLUMN, dtype=np.int32)
        frame = pd.DataFrame({**self._dense(KEYS_PER_COLUMN), **self._keys, LABEL: labels})
        workflow.fit(nvt.Dataset(frame, cpu=True))
        workflow.save(str(scratch / "workflow"))
        return workflow

    def sample(self, rows: int) -> Columns:
        """Keys are drawn uniformly, which is harder on CPU caches than real, skewed traffic."""
        columns = self._dense(rows)
        for name, keys in self._keys.items():
            known = self._rng.choice(keys, rows)
            # Every known key is non-negative.
            columns[name] = np.where(self._rng.random(rows) < UNSEEN_RATE, -1 - known // 2, known)
        return columns

    def _dense(self, rows: int) -> Columns:
        """Float32, because NaN is the only null that merlin-systems can be sent."""
        counts = np.floor(self._rng.lognormal(2, 1, (len(DENSE), rows))).astype(np.float32) - 3
        counts[self._rng.random(counts.shape) < NULL_RATE] = np.nan
        return dict(zip(DENSE, counts, strict=True))
