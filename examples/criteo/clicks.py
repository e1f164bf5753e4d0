"""Synthetic clicks in the Criteo layout, with a planted signal."""

import numpy as np
import pyarrow as pa

DENSE = [f"I{number}" for number in range(1, 14)]
SPARSE = [f"C{number}" for number in range(1, 27)]
LABEL = "label"

NULL_RATE = 0.1
# Small, because every key costs 52 bytes in the committed model.
KEY_COUNTS = [4, 12, 30, 60, 120, 250, 2000]


def generate(rows: int, seed: int) -> pa.Table:
    """The label depends on every key, on the dense counts, and on the pair (C2, C3)."""
    rng = np.random.default_rng(seed)
    columns: dict[str, pa.Array] = {}
    logits = np.full(rows, -1.5)

    for name in DENSE:
        size = rng.normal(size=rows)
        missing = rng.random(rows) < NULL_RATE
        # Real Criteo counts go slightly below zero, which is why its workflow clips.
        counts = np.exp(2.5 + 0.7 * size).astype(np.int32) - 3
        columns[name] = pa.array(counts, mask=missing)
        logits += rng.normal(scale=0.25) * np.where(missing, 0, size)

    ranks: dict[str, np.ndarray] = {}
    for position, name in enumerate(SPARSE):
        count = KEY_COUNTS[position % len(KEY_COUNTS)]
        keys = rng.choice(2**31 - 1, size=count, replace=False).astype(np.int32)
        # A long tail, so that held-out rows hold keys that training never met.
        weights = np.arange(1, count + 1) ** -1.6
        ranks[name] = rng.choice(count, size=rows, p=weights / weights.sum())
        columns[name] = pa.array(keys[ranks[name]])
        effects = rng.normal(scale=0.3, size=count)[ranks[name]]
        logits += effects - effects.mean()

    logits += np.where(ranks["C2"] % 2 == ranks["C3"] % 2, 0.6, -0.6)
    columns[LABEL] = pa.array((rng.random(rows) < 1 / (1 + np.exp(-logits))).astype(np.int32))
    return pa.table(columns)
