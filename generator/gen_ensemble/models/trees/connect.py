"""Connects an XGBoost or LightGBM model: reads it, converts it to ONNX, and feeds it a matrix of features."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gen_ensemble.codegen.calls import never_empty, onnx_step
from gen_ensemble.codegen.column import common_rows
from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.model_interface import Connected, Context
from gen_ensemble.data.columns import Array
from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error
from gen_ensemble.models.gaps import Gaps
from gen_ensemble.models.other_formats import refuse_other_format
from gen_ensemble.models.trees.convert import FEATURES, PREDICTION, convert
from gen_ensemble.models.trees.features import ForestFeatures
from gen_ensemble.models.trees.forest import Forest

if TYPE_CHECKING:
    from gen_ensemble.models.trees.keys import TreeKeys

Reader = Callable[[Path, bytes, str | None], Forest]
_CHECKED_ROWS = 256


def read_forest(path: Path, read: Reader, save_call: str, iterations: str | None) -> Forest:
    """Read a model's file with its library's reader. `save_call` is the line of Python that writes a good file."""
    path = path / "model.json" if path.is_dir() else path  # as Merlin's XGBoost wrapper saves it
    if not path.is_file():
        raise Error("this folder has no model.json", f"Give the file that `{save_call}` wrote.", where=path.parent)
    refuse_other_format(path, f"Save the model with `{save_call}`.")
    try:
        return read(path, path.read_bytes(), iterations)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(path, save_call) from error


def _damaged(path: Path, save_call: str) -> Error:
    return Error("this file is damaged, or is not such a model", f"Save it again, with `{save_call}`.", where=path)


def connect(context: Context, keys: TreeKeys, read: Reader, save_call: str) -> Connected:
    forest = read_forest(context.path, read, save_call, keys.iterations)
    features = ForestFeatures(context, keys, forest)
    try:
        graph = convert(forest)
    except (ValueError, LookupError) as error:
        raise _damaged(context.path, save_call) from error
    matches_library = _check(forest, graph, context.path)
    rows = common_rows(features.columns)
    first, *others = features.values
    matrix = never_empty(first.append(*others, axis=1).cast(forest.dtype), rows)
    step = onnx_step(context.name, graph.whole(), max_batch_size=context.serving.max_rows)
    # Trees send a missing value the way of some known one, so a value without a code gets no answer instead.
    gaps = Gaps()
    for name, column in features.columns.items():
        if column.may_lack_a_code:
            gaps.without_nulls(name, column)
    return Connected(
        step,
        {FEATURES: matrix},
        rows,
        notes=tuple(features.notes),
        unanswered=gaps.unanswered(),
        matches_library=matches_library,
    )


def _check(forest: Forest, graph: Graph, path: Path) -> bool:
    """Compare the conversion with the library, whose format has changed before. Return whether that was possible."""
    rows = _rows_at_splits(forest)
    try:
        expected = forest.original(rows)
    except Exception:  # an older release of it may not read the file, and is then no judge
        return False
    if expected is not None:
        (converted,) = evaluate([graph.value(PREDICTION)], {FEATURES: rows})
        if differ(expected.reshape(len(rows), -1).astype(converted.dtype), converted):
            cause = "the model does not give the installed library's predictions once it is converted"
            raise Error(cause, "Check that this release of the library saved it. If so, report it.", where=path)
    return expected is not None


def _rows_at_splits(forest: Forest) -> Array:
    """Return rows whose values lie at and just above the trees' thresholds, where a wrong conversion would show."""
    pools: list[list[float]] = [[np.nan, 0] for _ in range(forest.width)]
    for tree in forest.trees[:: len(forest.trees) // 20 + 1]:
        for node in np.flatnonzero((tree.left > 0) & (tree.feature < forest.width)).tolist():
            if node in tree.codes:
                pools[tree.feature[node]] += list(tree.codes[node][:4])
            else:
                threshold = tree.threshold[node]
                pools[tree.feature[node]] += [threshold, np.nextafter(threshold, threshold.dtype.type(np.inf))]
    rng = np.random.default_rng(0)
    return np.stack([rng.choice(pool, _CHECKED_ROWS) for pool in pools], axis=1).astype(forest.dtype)
