"""Turns a model's sums into what its methods return."""

from __future__ import annotations

from collections.abc import Sized

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64, STRING, Array, default_marker

# By the name of a method, what it returns, as `[rows, values]`.
Answers = dict[str, Value]


def class_probabilities(probabilities: Value, classes: Sized) -> Value:
    """Returns a column for each class. A model of two classes may compute only the second's."""
    if len(classes) != 2:
        return probabilities
    second = probabilities.slice(-1, axis=1)
    return (second * -1 + 1).append(second, axis=1)


def classified(scores: Value, classes: Array, threshold: float) -> Value:
    """Returns the class of the highest score, or a null where the scores are NaN.

    Of two classes, the second wins if its score is above the threshold.
    """
    last = scores.slice(-1, axis=1)
    if len(classes) == 2:
        winner = (last > threshold).cast(INT64)
    else:
        winner = scores.cast(FLOAT32).op("ArgMax", dtype=INT64, axis=1)
    dtype = {"f": FLOAT64, "U": STRING, "O": STRING}.get(classes.dtype.kind, INT64)
    labels = scores.graph.constant([*classes.tolist(), default_marker(dtype)], dtype)
    return labels.take(winner.replace(last.is_nan(), -1))
