"""TensorFlow Recommenders, whose models look their ids up themselves. Each is served from `tf.saved_model.save`."""

import functools
import os
from pathlib import Path
from typing import Any

# The library is built on Keras 2, and TensorFlow reads this as it is imported.
os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_recommenders as tfrs

from benchmarks.zoo import data
from benchmarks.zoo.case import Case, Unknown, write_spec

LIBRARY = "TensorFlow Recommenders"
_WIDTH = 8
_PADDING = "-"
layers = tf.keras.layers


def _text_ids(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.astype({"user_id": str})


_TRAINING = _text_ids(data.impressions())
_UNSEEN = _text_ids(data.unseen())
_UNKNOWN = _UNSEEN[:2].assign(
    user_id=str(data.UNKNOWN_USER), item_id=data.UNKNOWN_ITEM, history=[[data.UNKNOWN_ITEM]] * 2
)


def _tensors(rows: pd.DataFrame, columns: list[str]) -> dict[str, Any]:
    padded = [history + [_PADDING] * (data.LONGEST_HISTORY - len(history)) for history in rows["history"]]
    rows = rows.assign(history=padded)
    return {name: tf.constant(rows[name].tolist(), tf.int64 if name == "timestamp" else None) for name in columns}


def _table(size: int, **options: Any) -> Any:
    return layers.Embedding(size, _WIDTH, tf.keras.initializers.RandomNormal(stddev=0.3), **options)


def _embedded(column: str) -> Any:
    values = sorted(set(_TRAINING[column]))
    return tf.keras.Sequential([layers.StringLookup(vocabulary=values), _table(len(values) + 1)])


def _fit(model: Any, columns: list[str]) -> None:
    model.compile(optimizer=tf.keras.optimizers.Adagrad(0.01))
    model.fit(tf.data.Dataset.from_tensor_slices(_tensors(_TRAINING, columns)).batch(400), verbose=0)


def _save(model: Any, folder: Path, runtime: str, **keys: Any) -> Path:
    tf.saved_model.save(model, str(folder / "saved"))
    return write_spec(folder, model={"framework": "tensorflow", "path": "saved", "runtime": runtime, **keys})


class _TwoTowers(tfrs.Model):
    def __init__(self, query_column: str, query_tower: Any) -> None:
        super().__init__()
        self.query_column = query_column
        self.query_tower = query_tower
        self.item_tower = _embedded("item_id")
        self.task = tfrs.tasks.Retrieval()

    def compute_loss(self, features: Any, training: bool = False) -> Any:
        return self.task(self.query_tower(features[self.query_column]), self.item_tower(features["item_id"]))


def _retrieval(column: str, folder: Path) -> Case:
    tf.keras.utils.set_random_seed(0)
    is_sequence = column == "history"
    tower = tf.keras.Sequential([_embedded("item_id"), layers.GRU(_WIDTH)]) if is_sequence else _embedded(column)
    model = _TwoTowers(column, tower)
    _fit(model, [column, "item_id"])
    items = tf.constant(data.items()["item_id"].tolist())
    index = tfrs.layers.factorized_top_k.BruteForce(model.query_tower).index(model.item_tower(items), items)

    def answers(rows: pd.DataFrame) -> list[Any]:
        scores, ids = index(_tensors(rows, [column])[column])
        return list(zip(scores.numpy(), ids.numpy(), strict=True))

    expected = answers(_UNSEEN)
    fed = {"column": column, "pad": data.LONGEST_HISTORY, "pad_value": _PADDING} if is_sequence else column
    spec = _save(index, folder, "onnx", inputs={"input_1": fed})
    return Case(spec, "own file", _UNSEEN[[column]], expected, [Unknown(_UNKNOWN[[column]], answers(_UNKNOWN))])


class _Ranker(tfrs.Model):
    def __init__(self, columns: list[str], branches: list[Any], head: list[Any]) -> None:
        super().__init__()
        self.columns = columns
        self.branches = branches
        self.head = tf.keras.Sequential([*head, layers.Dense(16, "relu"), layers.Dense(1)])
        self.task = tfrs.tasks.Ranking(tf.keras.losses.MeanSquaredError())

    def call(self, features: Any) -> Any:
        parts = [branch(features[name]) for name, branch in zip(self.columns, self.branches, strict=True)]
        return self.head(tf.concat(parts, axis=1))

    def compute_loss(self, features: Any, training: bool = False) -> Any:
        return self.task(features["rating"], self({name: features[name] for name in self.columns}))


def _side_features() -> list[tuple[str, Any]]:
    times = _TRAINING["timestamp"].to_numpy()
    buckets = layers.Discretization(np.linspace(times.min(), times.max(), 40).tolist())
    scaled = layers.Normalization(axis=None)
    scaled.adapt(times)
    words = layers.TextVectorization(max_tokens=50)
    words.adapt(_TRAINING["title"].to_numpy())
    return [
        ("timestamp", tf.keras.Sequential([buckets, _table(41)])),
        ("timestamp", tf.keras.Sequential([scaled, layers.Reshape([1])])),
        ("title", tf.keras.Sequential([words, _table(50, mask_zero=True), layers.GlobalAveragePooling1D()])),
    ]


def _ranking(kind: str, folder: Path) -> Case:
    tf.keras.utils.set_random_seed(0)
    hashed = tf.keras.Sequential([layers.Hashing(200), _table(200)])
    branches = [("user_id", _embedded("user_id")), ("item_id", hashed if kind == "hashing" else _embedded("item_id"))]
    if kind == "DCN":
        branches += [(name, _embedded(name)) for name in ("gender", "job")]
    if kind == "featurization":
        branches += _side_features()
    head = [tfrs.layers.dcn.Cross(projection_dim=4)] if kind == "DCN" else []
    model = _Ranker([name for name, _ in branches], [branch for _, branch in branches], head)
    columns = list(dict.fromkeys(model.columns))
    _fit(model, [*columns, "rating"])
    # ONNX can neither hash text nor split it as TensorFlow does.
    spec = _save(model, folder, "native" if kind in ("hashing", "featurization") else "onnx")
    unknown = Unknown(_UNKNOWN[columns], model(_tensors(_UNKNOWN, columns)).numpy())
    return Case(spec, "own file", _UNSEEN[columns], model(_tensors(_UNSEEN, columns)).numpy(), [unknown])


def _dlrm(folder: Path) -> Case:
    """It takes codes, not raw ids, and fails on a lone row."""
    tf.keras.utils.set_random_seed(0)
    embedding = tf.tpu.experimental.embedding
    sizes = {"user": data.USERS, "item": data.ITEMS}
    start = tf.keras.initializers.RandomNormal(stddev=0.3)
    features = {
        name: embedding.FeatureConfig(embedding.TableConfig(size, _WIDTH, start, name=name))
        for name, size in sizes.items()
    }
    model = tfrs.experimental.models.Ranking(
        embedding_layer=tfrs.layers.embedding.TPUEmbedding(features, tf.keras.optimizers.legacy.Adam()),
        bottom_stack=tfrs.layers.blocks.MLP([16, _WIDTH], final_activation="relu"),
        feature_interaction=tfrs.layers.feature_interaction.DotInteraction(),
        top_stack=tfrs.layers.blocks.MLP([16, 1], final_activation="sigmoid"),
    )
    rng = np.random.default_rng(0)
    rows = (_UNSEEN[["age", "price"]] / 50).assign(
        **{name: rng.integers(size, size=100) for name, size in sizes.items()}
    )
    dense = tf.constant(rows[["age", "price"]].to_numpy(), tf.float32)
    answers = model({"dense_features": dense, "sparse_features": {name: tf.constant(rows[name]) for name in sizes}})
    inputs = {"dense_features": ["age", "price"], "sparse_features_user": "user", "sparse_features_item": "item"}
    unknown = pd.concat([rows[:1].assign(user=data.USERS), rows[:1].assign(item=-1)])
    return Case(_save(model, folder, "onnx", inputs=inputs), "own file", rows, answers.numpy(), [Unknown(unknown)])


MODELS = {
    "retrieval": functools.partial(_retrieval, "user_id"),
    "sequential retrieval": functools.partial(_retrieval, "history"),
    **{kind: functools.partial(_ranking, kind) for kind in ("ranking", "DCN", "featurization", "hashing")},
    "DLRM": _dlrm,
}
