"""ONNX files as other libraries export them, and files that are no ONNX at all."""

import gzip
import json
import pickle
import zlib

import numpy as np
import onnx
import pyarrow as pa
import pytest
from onnx import helper

from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, cli, predict, save_identity, try_build
from tests.support.retrieval import onnx_model

pytestmark = pytest.mark.graph
CLASSIFIERS = ["sklearn-integers", "sklearn-texts", "catboost-integers", "catboost-texts"]


def classifier(name):
    """A spec, the name of its probabilities, and what the original model answered."""
    features, output = ("X", "output_probability") if name.startswith("sklearn") else ("features", "probabilities")
    path = CASES / "classifiers" / f"{name}.onnx"
    model = {"framework": "onnx", "path": str(path), "inputs": {features: ["price", "age"]}}
    return {"name": "clicks", "model": model}, output, json.loads(path.with_suffix(".json").read_text())


@pytest.mark.parametrize("name", [*CLASSIFIERS, "sklearn-float64", "lightgbm-integers"])
def test_a_classifier_serves_its_probabilities(tmp_path, name):
    spec, output, original = classifier(name)
    results = predict(build(tmp_path, spec), pa.table(original["rows"]))
    np.testing.assert_allclose(results[output].to_pylist(), original["probabilities"], atol=1e-6)
    label = results["output_label" if name.startswith("sklearn") else "label"]
    assert label.to_pylist() == [original["classes"][place] for place in np.argmax(original["probabilities"], axis=1)]


@pytest.mark.newest
@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.ci_cases(1)
def test_a_classifier_ranks_by_the_class_that_is_named(tmp_path, name):
    spec, output, original = classifier(name)
    probabilities = np.array(original["probabilities"])[:, 1]
    rows = pa.table(original["rows"] | {"item": range(len(probabilities))})
    spec |= {"inputs": {"item": {"dtype": "int64"}}, "top_k": {"k": 5, "over": "rows", "item": "item"}}
    by_class = f"{output}_{original['classes'][1]}"
    try_build(tmp_path, spec).fails(2, "top_k.score", by_class)
    for score in (by_class, f"{output}[1]"):
        spec["top_k"]["score"] = score
        (best,) = predict(build(tmp_path, spec), rows).to_pylist()
        np.testing.assert_allclose(best["scores"], np.sort(probabilities)[::-1][:5], atol=1e-6)
        np.testing.assert_allclose(best["scores"], probabilities[best["item_ids"]], atol=1e-6)


@pytest.mark.server
@pytest.mark.parametrize(
    ("name", "fuse"), [("sklearn-texts", False), ("catboost-integers", True), ("lightgbm-integers", False)]
)
@pytest.mark.ci_cases(1)
def test_a_classifier_through_triton(tmp_path, name, fuse):
    spec, output, original = classifier(name)
    repository = build(tmp_path, spec | {"serving": {"fuse": fuse}})
    with Server(repository) as server:
        results = predict(repository, pa.table(original["rows"]), "--url", server.http)
    np.testing.assert_allclose(results[output].to_pylist(), original["probabilities"], atol=1e-6)
    cli("verify", repository).passes()


@pytest.mark.newest
def test_an_output_that_is_no_tensor_is_not_dropped_in_silence(tmp_path):
    spec = {"name": "m", "model": save_identity(tmp_path)}
    model = onnx.load(tmp_path / "m.onnx")
    model.graph.node.append(helper.make_node("SequenceConstruct", ["x"], ["several"]))
    model.graph.output.append(helper.make_tensor_sequence_value_info("several", onnx.TensorProto.FLOAT, None))
    onnx.save(model, tmp_path / "m.onnx")
    try_build(tmp_path, spec).fails(1, "several is a seq(tensor(float))")


@pytest.mark.newest
@pytest.mark.parametrize("framework", ["onnx", "xgboost", "lightgbm"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"CBM1" + bytes(60), "CatBoost model"),
        (pickle.dumps({"weights": [1, 2]}), "joblib"),
        (zlib.compress(pickle.dumps({"weights": [1, 2]}), 3), "joblib"),
        (gzip.compress(pickle.dumps({"weights": [1, 2]}), mtime=0), "joblib"),
    ],
    ids=["cbm", "joblib", "joblib-zlib", "joblib-gzip"],
)
def test_an_intact_file_of_another_kind_is_named(tmp_path, framework, content, cause):
    (tmp_path / "model").write_bytes(content)
    result = try_build(tmp_path, {"name": "m", "model": {"framework": framework, "path": "model"}}).fails(1, cause)
    assert "again" not in result.err


@pytest.mark.newest
def test_a_float16_input_that_pyarrow_cannot_make_is_named(tmp_path):
    spec = {"name": "m", "model": onnx_model(tmp_path, "m", "(float16[n] x) => (float16[n] y)", "y = Identity(x)")}
    try_build(tmp_path, spec).fails(1, "x is float16", "Upgrade PyArrow")
