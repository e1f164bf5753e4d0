"""When two computations count as having given the same answer."""

from __future__ import annotations

import numpy as np

from gen_ensemble.data.columns import Array

# Each tolerance is relative. A model sums many terms, so its scores are rounded more than features are.
FEATURE_TOLERANCE = 1e-5
SCORE_TOLERANCE = 1e-4
_FLOAT16_TOLERANCE = 1e-2
# Scores this far from zero are taken for masks, which say nothing of how large the real ones are.
_MASKED = 1e3
# From here on, float64 cannot hold every integer.
_INEXACT_INTEGERS = 2**53


def mismatches(first: Array, second: Array) -> Array:
    """Returns a mask of the scores that differ beyond the rounding that another batch size or runtime brings."""
    if not _has_floats(first, second):
        return first != second
    is_float16 = first.dtype == np.float16 or second.dtype == np.float16
    tolerance = _FLOAT16_TOLERANCE if is_float16 else SCORE_TOLERANCE
    # A model may score millions of items, and most scores are the same bit for bit.
    differs = np.asarray(first != second)
    if differs.any():
        first, second = np.broadcast_arrays(first, second)
        least_floor = 2 * float(np.finfo(np.float32).eps)
        differs[differs] = ~_close(first[differs], second[differs], tolerance, _typical_size(first), least_floor)
    return differs


def differ(first: Array, second: Array) -> bool:
    return first.shape != second.shape or bool(mismatches(first, second).any())


def same_values(first: Array, second: Array, tolerance: float) -> bool:
    """Tells whether the arrays agree. Unlike in `differ`, no value's verdict depends on the other values."""
    if first.shape != second.shape:
        return False
    if not _has_floats(first, second):
        return bool(np.array_equal(first, second))
    if _rounds_an_integer(first, second) or _rounds_an_integer(second, first):
        return False
    return bool(_close(first, second, tolerance).all())


def _close(first: Array, second: Array, tolerance: float, typical_size: float = 1, least_floor: float = 0) -> Array:
    """A sum that cancels keeps the rounding of its terms, so values near zero are judged by the typical size."""
    floor = tolerance / 10 * typical_size + least_floor
    return np.isclose(first.astype(np.float64), second.astype(np.float64), rtol=tolerance, atol=floor, equal_nan=True)


def _typical_size(scores: Array) -> float:
    sizes = np.abs(scores.astype(np.float64) if scores.dtype.kind != "f" else scores)
    sizes = np.unique(sizes[sizes < _MASKED])
    return float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 0


def _has_floats(first: Array, second: Array) -> bool:
    return "f" in (first.dtype.kind, second.dtype.kind)


def _rounds_an_integer(floats: Array, integers: Array) -> bool:
    """A float that rounds an id is close to it, and yet is another id."""
    if floats.dtype.kind != "f" or integers.dtype.kind == "f":
        return False
    large = np.abs(floats) >= _INEXACT_INTEGERS
    return bool(floats[large].tolist() != integers[large].tolist())
