"""Keras models as its structured-data tutorials write them, against Keras itself."""

import keras
import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.tools.saved_model_utils import get_meta_graph_def

from tests.support import build, contents, predict, try_build, try_predict

MILLION = 1_000_000
COLUMNS = {
    "I2": np.array([0, -7, 3, 2**40, 3 * 10**9, 12, 5, 1 - 2**63]),
    "C3": np.array([1, 2, 3, 0, 1, 2, 3, 0]),
    "age": np.array([-1, 20, 35.5, 40, 41, 63, 1e3, 0], np.float32),
    "thal": np.array(["fixed", "normal", "", "東京", "fixed", "other", "normal", "normal"], object),
}
ROWS, FED = pa.table(COLUMNS), {name: tf.constant(column[:, None]) for name, column in COLUMNS.items()}


@pytest.fixture(autouse=True)
def _saving_with_numpy_1(monkeypatch):
    """Keras 3.16 cannot write its weights under NumPy 1, which Triton's wheel needs."""
    monkeypatch.setattr(keras.Variable, "__array__", lambda self, dtype=None: np.asarray(self.numpy(), dtype))


def spec_for(path, runtime="onnx"):
    return {
        "name": "m",
        "sample": "sample.parquet",
        "model": {"framework": "tensorflow", "path": str(path), "runtime": runtime},
    }


def built(folder, path, runtime="onnx"):
    sample(folder, COLUMNS)
    return build(folder, spec_for(path, runtime))


def assert_outputs(served, expected):
    for name, tensor in expected.items():
        np.testing.assert_allclose(np.reshape(served[name].to_pylist(), tensor.shape), tensor, atol=1e-5, err_msg=name)


def wide_and_deep(library):
    library.utils.set_random_seed(0)
    layers = library.layers
    inputs = {name: library.Input((1,), dtype=tensor.dtype.name, name=name) for name, tensor in FED.items()}
    number, code, age, text = inputs.values()
    both, scale = layers.Concatenate()([number, code]), layers.Normalization(mean=40.0, variance=900.0)
    narrow = [
        layers.CategoryEncoding(4, output_mode="one_hot")(code),
        layers.CategoryEncoding(4, output_mode="count")(layers.Concatenate()([code, code])),
        layers.IntegerLookup(vocabulary=[3, 12, 2**40], num_oov_indices=3, mask_token=0, output_mode="multi_hot")(both),
        layers.IntegerLookup(vocabulary=[0, 1, 2, 3], num_oov_indices=0, output_mode="one_hot", name="strict")(code),
        layers.IntegerLookup(vocabulary=[3, 1], output_mode="tf_idf", idf_weights=[0.5, 2.0])(both),
        layers.StringLookup(vocabulary=["fixed", "東京"], mask_token="", output_mode="multi_hot")(text),
        layers.Hashing(7, salt=3, mask_value=0, output_mode="one_hot")(number),
        layers.Discretization([0.0, 35.5, 50.0], output_mode="one_hot")(age),
        layers.Discretization([0.0, 4.0], output_mode="one_hot")(number),
        layers.Flatten()(layers.Embedding(9, 3)(layers.Hashing(9)(number))),
    ]
    wide = [
        layers.HashedCrossing(MILLION, output_mode="one_hot")((number, code)),
        layers.Hashing(5000, output_mode="multi_hot")(both),
    ]
    hidden = layers.Dense(4, activation="tanh", name="hidden")(layers.Concatenate()([*narrow, scale(age)]))
    joined = layers.BatchNormalization(gamma_initializer="random_uniform")(layers.Concatenate()(wide))
    output = layers.Dense(1, kernel_initializer=library.initializers.RandomNormal(0, 0.1), name="click")
    return library.Model(inputs, {"click": output(layers.Concatenate()([joined, hidden])), "hidden": hidden})


def widest_tensor(repository):
    """The most elements that any node gives, for all the rows."""
    model = onnx.load(repository / "m/1/model.onnx")
    assert {node.domain for node in model.graph.node} <= {"", "ai.onnx.ml"}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return max(array.size for array in session.run(None, {name: tensor.numpy() for name, tensor in FED.items()}))


@pytest.mark.graph
@pytest.mark.parametrize(
    "library", [keras, pytest.param(tf_keras, marks=pytest.mark.thorough)], ids=["keras 3", "keras 2"]
)
@pytest.mark.thorough
def test_preprocessing_layers_with_a_million_bins(library, tmp_path):
    model = wide_and_deep(library)
    (model.export if library is keras else model.save)(str(tmp_path / "saved"))
    repository = built(tmp_path, tmp_path / "saved")
    assert_outputs(predict(repository, ROWS), model(FED))
    assert widest_tensor(repository) < 1000
    # Keras raises for a value outside a vocabulary that has no place for one.
    try_predict(repository, ROWS.set_column(1, "C3", pa.array([9] * len(ROWS)))).fails(1, "does not accept")


@pytest.mark.thorough
def test_a_feature_space_in_a_keras_file_builds_to_the_same_bytes(tmp_path):
    space = keras.utils.FeatureSpace
    features = {
        "I2": space.integer_hashed(16),
        "C3": space.integer_categorical(num_oov_indices=0),
        "age": space.float_discretized(3),
        "thal": space.string_categorical(),
    }
    space = space(features, crosses=[space.cross(("C3", "age"), 64), space.cross(("thal", "I2"), 16)])
    columns = {**COLUMNS, "I2": COLUMNS["I2"].astype(np.int32)}
    # Keras loses an empty text at the end of a vocabulary as it loads the file, so that row is left unknown.
    space.adapt(tf.data.Dataset.from_tensor_slices({name: column[3:] for name, column in columns.items()}))
    encoded = space.get_encoded_features()
    hidden = keras.layers.Dropout(0.5)(keras.layers.Dense(8, "relu")(encoded))
    inputs = {**space.get_inputs(), "shop id:1": keras.Input((1,), name="shop id:1")}
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden) + inputs["shop id:1"])
    columns["shop id:1"] = COLUMNS["age"] / 1000
    model.save(tmp_path / "model.keras")
    expected = {"output_0": model({name: tf.constant(column[:, None]) for name, column in columns.items()})}
    columns["shop_id_1"] = columns.pop("shop id:1")
    repositories = [
        build(tmp_path / name, {**spec_for(tmp_path / "model.keras"), "sample": str(sample(tmp_path, columns))})
        for name in "ab"
    ]
    assert_outputs(predict(repositories[0], pa.table(columns)), expected)
    assert contents(repositories[0] / "m") == contents(repositories[1] / "m")


def sample(folder, columns):
    pq.write_table(pa.table(columns), folder / "sample.parquet")
    return folder / "sample.parquet"


def test_a_keras_2_file_natively(tmp_path):
    age = tf_keras.Input((1,), name="age")
    model = tf_keras.Model({"age": age}, {"click": tf_keras.layers.Dense(1, "sigmoid")(age)})
    model.save(tmp_path / "model.keras")
    assert_outputs(predict(built(tmp_path, "model.keras", "native"), ROWS), model({"age": FED["age"]}))


def test_keras_files_that_are_refused(tmp_path):
    spec = {"name": "m", "model": {"framework": "tensorflow", "path": "model.keras"}}
    keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x * 2, name="twice")]).save(
        tmp_path / "model.keras"
    )
    try_build(tmp_path, spec).fails(1, "Lambda layer twice", "model.export")

    class Mine(keras.layers.Dense):
        pass

    keras.Sequential([keras.Input((1,)), Mine(1)]).save(tmp_path / "model.keras")
    try_build(tmp_path, spec).fails(1, "Mine", "model.export")
    (tmp_path / "model.keras").write_bytes((tmp_path / "model.keras").read_bytes()[:200])
    try_build(tmp_path, spec).fails(1, "not a whole `.keras` file")


@pytest.mark.parametrize("runtime", ["onnx", "native"])
@pytest.mark.ci_cases(1)
def test_names_survive(runtime, tmp_path):
    names = ["I2", "C3", "Zip", "user/id", "a.b", "item-id", "9"]
    outputs = {
        "Click/Out": "I2",
        "click/out": "C3",
        "C3": "Zip",
        "p:1": "user/id",
        "p-1": "a.b",
        "p 1": "item-id",
        "a": "9",
    }

    @tf.function(input_signature=[{name: tf.TensorSpec([None, 1], name=name) for name in names}])
    def score(inputs):
        return {output: inputs[name] + 0.5 for output, name in outputs.items()}

    tf.saved_model.save(tf.Module(), str(tmp_path / "saved"), score)
    repository = build(
        tmp_path, {"name": "m", "model": {"framework": "tensorflow", "path": "saved", "runtime": runtime}}
    )
    served = predict(repository, pa.table({name: [float(number)] for number, name in enumerate(names)}))
    assert_outputs(served, {output: np.array([names.index(name) + 0.5]) for output, name in outputs.items()})
    # The real backend goes by the signature's names, not by Python's spelling of them.
    signature = get_meta_graph_def(str(tmp_path / "saved"), "serve").signature_def["serving_default"]
    assert all(f'name: "{name}"' in (repository / "m/config.pbtxt").read_text() for name in signature.inputs)


def test_all_that_cannot_be_converted_is_named_with_its_layer(tmp_path):
    text = tf_keras.Input((1,), dtype="string", name="thal")
    hashed, crossed = (
        tf_keras.layers.Hashing(5, name="bins")(text),
        tf_keras.layers.HashedCrossing(5, name="pairs")((text, text)),
    )
    tf_keras.Model(text, hashed + crossed, name="mine").save(tmp_path / "saved")
    sample(tmp_path, COLUMNS)
    try_build(tmp_path, spec_for("saved")).fails(
        2, "SparseCross in mine/pairs", "StringToHashBucketFast in mine/bins", "runtime: native"
    )
