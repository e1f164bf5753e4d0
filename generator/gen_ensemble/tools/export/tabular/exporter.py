"""Follows a model's steps to its estimator, and writes the result as an ONNX file and the sections of a spec."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, INT64, STRING, Array
from gen_ensemble.errors import Error, suggest
from gen_ensemble.tools.export.draft import Draft, Trained
from gen_ensemble.tools.export.tabular import boosters, catboost, forests, linear
from gen_ensemble.tools.export.tabular.answers import Answers
from gen_ensemble.tools.export.tabular.features import Matrix, Raw
from gen_ensemble.tools.export.tabular.inputs import GraphInputs
from gen_ensemble.tools.export.tabular.proof import prove
from gen_ensemble.tools.export.tabular.rows import fed_rows, sections_of
from gen_ensemble.tools.export.tabular.steps import library_of, name_of, run, transformed

_FILE = "model.onnx"
_ESTIMATORS: dict[str, Callable[[Any, Matrix, GraphInputs], Answers]] = {
    **dict.fromkeys(linear.REGRESSORS, linear.regressor),
    **dict.fromkeys(linear.CLASSIFIERS, linear.classifier),
    **dict.fromkeys(forests.AVERAGED, forests.averaged),
    **dict.fromkeys(("GradientBoostingClassifier", "GradientBoostingRegressor"), forests.gradient_boosting),
    **dict.fromkeys(("HistGradientBoostingClassifier", "HistGradientBoostingRegressor"), forests.histogram_boosting),
}
# Every model of these libraries is read in one way.
_LIBRARIES = {"xgboost": boosters.xgboost, "lightgbm": boosters.lightgbm, "catboost": catboost.catboost}


def draft(trained: Trained) -> Draft:
    if importlib.util.find_spec("pandas") is None:
        raise Error("pandas is needed to give the model its rows", "Install it: `pip install pandas`.")
    with warnings.catch_warnings():
        # The libraries warn of the unusual rows that they are asked about.
        warnings.simplefilter("ignore")
        return _draft(trained)


def _draft(trained: Trained) -> Draft:
    *transformers, estimator = _steps_of(trained.model)
    emit = _LIBRARIES.get(library_of(estimator)) or _ESTIMATORS.get(name_of(estimator))
    if emit is None:
        raise Error(
            f"the estimator {name_of(estimator)} cannot be exported",
            "Linear models, trees, forests and boosting can. For another, give an ONNX file to `framework: onnx`.",
        )
    method = trained.method or _default_method(estimator)
    rows, inputs = fed_rows(trained, [*transformers, estimator][0])
    matrix = Matrix([Raw(name) for name in rows.columns], rows)
    for step in transformers:
        matrix = transformed(step, matrix, inputs)

    def original(frame: Any) -> Array:
        if library_of(estimator) == "xgboost" and name_of(estimator) == "Booster":
            return _as_matrix(run(estimator, "inplace_predict", frame))
        return _as_matrix(run(trained.model, method, frame))

    answers = emit(estimator, matrix, inputs)
    if method not in answers:
        raise Error(f"{name_of(estimator)}.{method} cannot be exported", suggest(method, answers))
    prove(answers[method], inputs, rows, original)
    expected = original(rows)
    sections, stacks = sections_of(trained, rows, inputs)
    output = "probabilities" if method == "predict_proba" else "prediction"
    classes = estimator.classes_ if method == "predict_proba" else None
    _save(answers[method], output, expected.shape[1], classes, trained.folder / _FILE)
    model = {"framework": "onnx", "path": _FILE, "inputs": stacks}
    return Draft({**sections, "model": model}, {output: expected})


def _steps_of(model: Any) -> list[Any]:
    """Returns the transformers and then the estimator, from inside any Pipelines and searches of parameters."""
    if name_of(model) == "Pipeline":
        *transformers, last = (step for _, step in model.steps)
        return [*(step for step in transformers if step not in (None, "passthrough")), *_steps_of(last)]
    if not _is_fitted(model):
        raise Error(f"this {name_of(model)} is not fitted", "Call its `fit` first.")
    return _steps_of(model.best_estimator_) if name_of(model).endswith("SearchCV") and model.refit else [model]


def _is_fitted(model: Any) -> bool:
    for check in ("is_fitted", "__sklearn_is_fitted__"):
        if hasattr(model, check):
            return bool(getattr(model, check)())
    return not hasattr(model, "fit") or any(attribute.endswith("_") for attribute in vars(model))


def _default_method(estimator: Any) -> str:
    return next(method for method in ("predict_proba", "decision_function", "predict") if hasattr(estimator, method))


def _as_matrix(answers: Any) -> Array:
    matrix = np.asarray(answers).reshape(len(answers), -1)
    return matrix.astype({"U": STRING, "b": INT64}.get(matrix.dtype.kind, matrix.dtype))


def _save(answer: Value, output: str, width: int, classes: Array | None, path: Path) -> None:
    """Probabilities are labelled with their classes by a ZipMap, so that a formula can name one."""
    graph = answer.graph
    if classes is None or len(classes) != width:
        graph.output(output, answer, [-1, width])
        graph.whole().save(path)
        return
    is_whole = classes.dtype.kind in "iub" or (classes.dtype.kind == "f" and (classes % 1 == 0).all())
    labels = {"classlabels_int64s": list(map(int, classes))} if is_whole else {"classlabels_strings": classes.tolist()}
    graph.output(output, answer.cast(FLOAT32).op("ZipMap", domain="ai.onnx.ml", **labels), [-1, width])
    model = graph.whole().model_in(path.parent)
    probability = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    by_class = helper.make_map_type_proto(TensorProto.INT64 if is_whole else TensorProto.STRING, probability)
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(by_class))
    path.write_bytes(model.SerializeToString())
