"""Real SavedModels and ONNX files, against their own framework."""

import os
import subprocess

import keras
import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
import tf_keras

from gen_ensemble.runtime.server import Server
from tests.support import CASES, COMMAND, build, predict, try_build
from tests.support.parity import through_triton

CASE = CASES / "workflows/main-mixed"
ROWS, FEATURES = (pq.read_table(CASE / f"{name}.parquet") for name in ("input", "expected"))
FED = {"item": FEATURES["item"].to_numpy()[:, None], "price": FEATURES["price"].to_numpy().astype(np.float32)[:, None]}


def spec_for(path, framework="tensorflow", **model):
    return {
        "name": "m",
        "workflow": {"path": str(CASE / "workflow")},
        "model": {"framework": framework, "path": str(path), **model},
    }


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    keras.utils.set_random_seed(0)
    item, price = keras.Input((1,), dtype="int32", name="item"), keras.Input((1,), name="price")
    hidden = keras.layers.Concatenate()([keras.layers.Flatten()(keras.layers.Embedding(30, 3)(item)), price])
    model = keras.Model(
        {"item": item, "price": price}, {"click": keras.layers.Dense(1)(hidden), "buy": keras.layers.Dense(2)(hidden)}
    )
    path = tmp_path_factory.mktemp("keras") / "saved"
    model.export(str(path), verbose=False)
    return path, {name: tensor.numpy() for name, tensor in model(FED).items()}


@pytest.fixture(scope="module")
def converted(exported, tmp_path_factory):
    return build(
        tmp_path_factory.mktemp("converted"), spec_for(exported[0], runtime="onnx"), "--set=serving.fuse=false"
    )


def assert_outputs(served, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(np.reshape(served[name].to_pylist(), array.shape), array, atol=1e-5)


def test_native_through_triton_on_the_last_image_with_the_backend(exported, tmp_path):
    repository = build(tmp_path, spec_for(exported[0]))
    assert "tritonserver:25.02-py3" in (repository.parent / "Dockerfile.triton").read_text()
    with Server(repository) as server:
        assert_outputs(through_triton(server, repository, ROWS), exported[1])
    try_build(tmp_path, spec_for(exported[0]), "--set", "target.image=tritonserver:25.03-py3").fails(
        2, "no tensorflow backend"
    )


def test_converted(exported, converted):
    assert "tritonserver:26.07-py3" in (converted.parent / "Dockerfile.triton").read_text()
    assert_outputs(predict(converted, ROWS), exported[1])


def test_an_onnx_file_with_external_data_through_triton(converted, tmp_path):
    model = onnx.load(converted / "m/1/model.onnx")
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(["click"], FED)[0]
    onnx.save(model, tmp_path / "my.onnx", save_as_external_data=True, location="my.weights", size_threshold=300)
    repository = build(tmp_path, spec_for(tmp_path / "my.onnx", "onnx"))
    with Server(repository) as server:
        assert_outputs(through_triton(server, repository, ROWS), {"click": expected})
    (tmp_path / "my.weights").unlink()
    try_build(tmp_path, spec_for(tmp_path / "my.onnx", "onnx")).fails(1, "my.weights")


def test_a_chosen_signature_with_text_and_ragged_lists(tmp_path):
    @tf.function
    def rank(city, tags__values, tags__offsets):
        totals = tf.reduce_sum(tf.RaggedTensor.from_row_splits(tags__values, tags__offsets), 1)
        return {"total": totals + tf.cast(tf.strings.length(city), tf.float32), "echo": city}

    specs = tf.TensorSpec([None], tf.string), tf.TensorSpec([None]), tf.TensorSpec([None], tf.int64)
    tf.saved_model.save(tf.Module(), str(tmp_path / "saved"), {"rank": rank.get_concrete_function(*specs)})
    spec = {"name": "m", "model": {"framework": "tensorflow", "path": "saved"}}
    try_build(tmp_path, spec).fails(2, "no signature serving_default", "rank")
    repository = build(tmp_path, spec, "--set", "model.signature=rank")
    rows = pa.table({"city": ["東京", ""], "tags": [[0.5, 2.0], []]})
    assert predict(repository, rows).to_pydict() == {"echo": ["東京", ""], "total": [8.5, 0.0]}


def test_keras_2(tmp_path):
    item, price = tf_keras.Input((1,), dtype="int32", name="item"), tf_keras.Input((1,), name="price")
    hidden = tf_keras.layers.Concatenate()([tf_keras.layers.Embedding(30, 3)(item)[:, 0], price])
    model = tf_keras.Model([item, price], tf_keras.layers.Dense(1, name="click")(hidden))
    model.save(tmp_path / "saved")
    assert_outputs(predict(build(tmp_path, spec_for(tmp_path / "saved")), ROWS), {"click": model(FED).numpy()})


def test_a_scalar_that_the_backend_would_feed_wrongly(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([None, 1]), tf.TensorSpec([])])
    def score(price, boost):
        # With `[1]` the stack is a column, and the softmax is over one element.
        return {"score": price + tf.reduce_max(tf.nn.softmax(tf.stack([boost, boost + 1])))}

    tf.saved_model.save(tf.Module(), str(tmp_path / "saved"), score)
    spec = {"name": "m", "model": {"framework": "tensorflow", "path": "saved"}}
    try_build(tmp_path, spec).fails(2, "scalar boost as [1]", "answers differently", "runtime: onnx")


@pytest.mark.thorough
def test_the_mean_of_an_empty_list_converts_whichever_kernels_tensorflow_chooses(tmp_path):
    """Merlin Models pools a multi-hot input so. oneDNN, the default on newer CPUs, gives 0 for the ReLU of its NaN."""
    random = np.random.default_rng(0)
    module = tf.Module()
    module.weights = [tf.Variable(random.normal(size=shape).astype(np.float32)) for shape in ((9, 16), (16, 8), (8,))]
    table, kernel, bias = module.weights

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)] * 2)
    def score(tags__values, tags__offsets):
        pooled = tf.reduce_mean(tf.RaggedTensor.from_row_splits(tf.gather(table, tags__values), tags__offsets), axis=1)
        return {"score": tf.reduce_sum(tf.nn.relu(tf.nn.bias_add(pooled @ kernel, bias)), axis=1)}

    tf.saved_model.save(module, str(tmp_path / "saved"), score)
    (tmp_path / "spec.yaml").write_text("{name: m, model: {framework: tensorflow, path: saved, runtime: onnx}}")
    # TensorFlow reads this once, as it is imported.
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}
    subprocess.run([*COMMAND, "build", tmp_path / "spec.yaml", "--out", tmp_path / "out"], env=environment, check=True)
    served = predict(tmp_path / "out/model_repository", pa.table({"tags": [[1, 5], []]}))
    pooled = table.numpy()[[1, 5]].mean(axis=0)
    expected = np.maximum(pooled @ kernel.numpy() + bias.numpy(), 0).sum()
    np.testing.assert_allclose(served["score"].to_numpy(), [expected, np.nan], atol=1e-5)


def test_an_error_of_tensorflow_s_keeps_its_reason(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([None, 1])])
    def score(price):
        # Squeezing takes the second axis away.
        return {"score": tf.concat([tf.squeeze(price), price], axis=1)}

    tf.saved_model.save(tf.Module(), str(tmp_path / "saved"), score)
    spec = {"name": "m", "model": {"framework": "tensorflow", "path": "saved"}}
    try_build(tmp_path, spec).fails(2, "the model fails on the sample", "Expected concatenating dimensions")
