"""When two computations count as having given the same answer."""

from __future__ import annotations

import numpy as np

from gen_ensemble.data.columns import Array

# Scores this far from zero are taken for masks, which say nothing of how large the real ones are.
_MASKED = 1e3


def mismatches(first: Array, second: Array) -> Array:
    """The elements that differ beyond the rounding that another batch size or another runtime brings."""
    if "f" not in (first.dtype.kind, second.dtype.kind):
        return first != second
    tolerance = 1e-2 if any(one.dtype == np.float16 for one in (first, second)) else 1e-4
    first, second = first.astype(np.float64), second.astype(np.float64)
    # A sum that cancels keeps the rounding of its terms, so values near zero are judged by the typical size.
    sizes = np.unique(np.abs(first[np.abs(first) < _MASKED]))
    typical = sizes[(len(sizes) - 1) // 2] if len(sizes) else 0
    floor = tolerance / 10 * typical + 2 * float(np.finfo(np.float32).eps)
    return ~np.isclose(first, second, rtol=tolerance, atol=floor, equal_nan=True)


def differ(first: Array, second: Array) -> bool:
    return first.shape != second.shape or bool(mismatches(first, second).any())
