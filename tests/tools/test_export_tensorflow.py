"""`export` of a `tf.Module` and of Keras 2, with text and ragged lists. Expected values are TensorFlow's own."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras

import gen_ensemble

ITEMS = [f"sku-{number}" for number in range(20)]


def visits(count, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "item": rng.choice(ITEMS, count).astype(object),
            "history": [rng.choice(ITEMS, size).tolist() for size in rng.integers(1, 6, count)],
            "price": rng.uniform(1, 4, count),
            "label": rng.integers(0, 2, count),
        }
    )


ROWS = visits(40, 0)
UNSEEN = visits(6, 1)
UNSEEN.at[0, "item"] = "東京"
UNSEEN.at[1, "history"] = []
UNSEEN.at[2, "history"] = ["new", *ITEMS * 50]


def ragged(lists):
    return tf.ragged.constant(list(lists), tf.string, ragged_rank=1)


def assert_serves(spec, rows, expected):
    """The rows are sent all at once, and then one at a time."""
    pipeline = gen_ensemble.load(gen_ensemble.build(spec, spec.parent / "built"))
    together = pipeline.predict(rows).column(0).to_pylist()
    alone = [pipeline.predict(rows[row : row + 1]).column(0).to_pylist() for row in range(len(rows))]
    for answers in (together, alone):
        np.testing.assert_allclose(np.ravel(answers), np.ravel(expected), atol=1e-5)


class Prices(tf.Module):
    def __init__(self):
        super().__init__()
        # The empty text has a weight of its own, which is not that of an unknown item.
        initializer = tf.lookup.KeyValueTensorInitializer(["", *ITEMS], tf.range(1, 22, dtype=tf.int64))
        self.codes = tf.lookup.StaticHashTable(initializer, 0)
        self.weights = tf.Variable(np.linspace(-1, 1, 22))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.float64)])
    def score(self, item, price):
        return tf.gather(self.weights, self.codes.lookup(item)) * price


@pytest.mark.thorough
def test_a_module_is_given_the_columns_that_it_names_and_the_others_do_no_harm(tmp_path):
    model = Prices()
    spec = gen_ensemble.export(tmp_path, model, rows=ROWS.assign(day=pd.Timestamp("2024-01-01")), method="score")
    assert_serves(spec, UNSEEN, model.score(UNSEEN["item"], UNSEEN["price"]))


def test_a_loaded_signature_is_served_with_null_text_filled_as_in_training(tmp_path):
    def batch(rows):
        return {"item": tf.constant(rows["item"].fillna("")), "price": tf.constant(rows["price"])}

    tf.saved_model.save(Prices(), str(tmp_path / "saved"))
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    signature = loaded.signatures["serving_default"]
    rows, unseen = (frame.assign(item=frame["item"].mask(frame.index == 3)) for frame in (ROWS, UNSEEN))
    spec = gen_ensemble.export(tmp_path / "serving", signature, rows=rows, inputs=batch(rows))
    assert_serves(spec, unseen, signature(**batch(unseen))["output_0"])


def test_a_recurrent_keras_2_model_answers_for_an_empty_ragged_list_alone(tmp_path):
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [
            tf_keras.Input((None,), dtype=tf.string, ragged=True),
            layers.StringLookup(vocabulary=ITEMS),
            layers.Embedding(21, 4, "normal"),
            layers.GRU(4),
            layers.Dense(1, bias_initializer="ones"),
        ]
    )
    spec = gen_ensemble.export(tmp_path, model, rows=ROWS, inputs=ragged(ROWS["history"]))
    assert_serves(spec, UNSEEN, model(ragged(UNSEEN["history"])))


def test_a_module_that_cannot_be_called_is_told_its_methods(tmp_path):
    with pytest.raises(gen_ensemble.Error, match=r"as `method`\. It has score\."):
        gen_ensemble.export(tmp_path, Prices(), rows=ROWS)


def test_a_tensor_of_the_wrong_type_is_named_without_its_values(tmp_path):
    inputs = (ROWS["item"].to_numpy(), ROWS["price"].to_numpy("float32"))
    with pytest.raises(gen_ensemble.Error, match=r"float32.*float64") as raised:
        gen_ensemble.export(tmp_path, Prices(), rows=ROWS, inputs=inputs, method="score")
    assert "sku-" not in str(raised.value)


class Counter(tf.Module):
    def __call__(self, batch):
        return tf.strings.length(batch["history"])

    def count(self, history):
        return tf.reduce_sum(tf.strings.length(history), axis=1)


def test_a_list_that_the_model_reads_must_be_given_as_inputs(tmp_path):
    with pytest.raises(gen_ensemble.Error, match="cannot be given history as in the rows"):
        gen_ensemble.export(tmp_path, Counter(), rows=ROWS)


def test_a_ragged_list_that_training_cut_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(gen_ensemble.Error, match="cut it in the model"):
        gen_ensemble.export(tmp_path, Counter(), rows=ROWS, inputs=ragged(ROWS["history"])[:, -2:], method="count")
