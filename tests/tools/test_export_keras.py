"""`export` saves a live Keras model. Expected values are Keras's own, on other rows."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import yaml

import gen_ensemble

USERS = {1000 + 7 * code: code for code in range(20)}
GENRES = ["crime", "family", "music"]


def impressions(count, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"user-id": rng.choice(list(USERS), count), "genre": rng.choice(GENRES, count)})


def tensors(rows):
    return {
        "user-id": rows["user-id"].map(USERS).to_numpy(),
        "genre": rows["genre"].to_numpy(),
        "label": np.arange(len(rows)) % 7,
    }


class Ranker(keras.Model):
    def __init__(self, always_drops=False):
        super().__init__()
        self.always_drops = always_drops
        self.users = keras.layers.Embedding(len(USERS), 4, "random_normal")
        self.lookup = keras.layers.StringLookup(vocabulary=GENRES, output_mode="one_hot")
        self.dropout = keras.layers.Dropout(0.5)
        self.head = keras.layers.Dense(1)

    def call(self, batch, training=True):
        joined = self.users(batch["user-id"]) + keras.ops.cast(self.lookup(batch["genre"]), "float32")
        return {"click": self.head(self.dropout(joined, training=training or self.always_drops))}


def export(folder, model):
    rows = impressions(60, 0)
    return gen_ensemble.export(folder / "serving", model, rows=rows, inputs=tensors(rows), encoders={"user-id": USERS})


def trained(**options):
    model = Ranker(**options)
    model({name: tf.constant(array) for name, array in tensors(impressions(4, 0)).items()})
    return model


def test_a_subclass_with_a_dict_and_a_lookup_is_served_and_left_as_it_was(tmp_path):
    model = trained()
    variables = [variable.numpy() for variable in model.variables]
    spec = export(tmp_path, model)
    np.testing.assert_equal([variable.numpy() for variable in model.variables], variables)
    assert yaml.safe_load(spec.read_text())["model"]["runtime"] == "onnx"

    unseen = impressions(25, 1)
    unseen.loc[3, "genre"] = "new"
    expected = model({name: tf.constant(array) for name, array in tensors(unseen).items()}, training=False)["click"]
    served = gen_ensemble.load(gen_ensemble.build(spec, tmp_path / "out")).predict(unseen)
    np.testing.assert_allclose(served["click"].to_numpy(), np.ravel(expected), atol=1e-5)


def test_a_model_that_draws_random_numbers_is_refused_before_it_draws(tmp_path):
    model = trained(always_drops=True)
    variables = [variable.numpy() for variable in model.variables]
    with pytest.raises(gen_ensemble.Error, match="draws random numbers"):
        export(tmp_path, model)
    np.testing.assert_equal([variable.numpy() for variable in model.variables], variables)


def test_a_model_without_weights_is_refused(tmp_path):
    with pytest.raises(gen_ensemble.Error, match="no weights yet"):
        export(tmp_path, Ranker())
