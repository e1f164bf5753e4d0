"""keras-rs on the TensorFlow backend. Its models take codes, which training made with dicts."""

import functools
from pathlib import Path
from typing import Any

import keras
import keras_rs
import numpy as np
import pandas as pd

import gen_ensemble
from benchmarks.zoo import data
from benchmarks.zoo.case import Case, Unknown

LIBRARY = "keras-rs"
_WIDTH = 8
# The code 0 is left for padding.
_USERS = {user: code for code, user in enumerate(data.users()["user_id"].tolist(), 1)}
_ITEMS = {item: code for code, item in enumerate(data.items()["item_id"], 1)}
_ENCODERS = {"user_id": _USERS, "item_id": _ITEMS, "history": _ITEMS}
_UNKNOWN = {"user_id": data.UNKNOWN_USER, "item_id": data.UNKNOWN_ITEM, "history": [[data.UNKNOWN_ITEM]]}
_PAIR = ["user_id", "item_id"]


def _codes(rows: pd.DataFrame, column: str) -> Any:
    if column != "history":
        return rows[column].map(_ENCODERS[column]).to_numpy("int32")
    histories = [[_ITEMS[item] for item in history] for history in rows[column]]
    return keras.utils.pad_sequences(histories, data.LONGEST_HISTORY)


def _inputs(rows: pd.DataFrame, columns: list[str]) -> Any:
    return {name: _codes(rows, name) for name in columns} if len(columns) > 1 else _codes(rows, *columns)


def _table(codes: dict[Any, int]) -> Any:
    return keras.layers.Embedding(len(codes) + 1, _WIDTH, keras.initializers.RandomNormal(stddev=0.3))


def _exported(model: Any, columns: list[str], folder: Path) -> Case:
    rows = data.impressions(300)[columns]
    spec = gen_ensemble.export(
        folder / "serving",
        model,
        rows=rows,
        inputs=_inputs(rows, columns),
        encoders={name: _ENCODERS[name] for name in columns},
        truncate="keep_last" if "history" in columns else None,
    )
    unseen = data.unseen()[columns]
    unknown = pd.concat([unseen[:1].assign(**{name: _UNKNOWN[name]}) for name in columns])
    return Case(spec, "export", unseen, np.array(model(_inputs(unseen, columns))), [Unknown(unknown)])


class Retrieval(keras.Model):
    """It returns the codes of the ten items that are nearest to a query's vector."""

    def __init__(self, query_tower: Any) -> None:
        super().__init__()
        self.query_tower = query_tower
        self.item_table = _table(_ITEMS)
        self.item_table.build()
        self.search = keras_rs.layers.BruteForceRetrieval(k=10, return_scores=False)
        self.search.candidate_embeddings = self.item_table.embeddings

    def call(self, query: Any) -> Any:
        return self.search(self.query_tower(query))


def _retrieval(column: str, folder: Path) -> Case:
    keras.utils.set_random_seed(0)
    tower = keras.Sequential([_table(_ITEMS), keras.layers.GRU(_WIDTH)]) if column == "history" else _table(_USERS)
    model = Retrieval(tower)
    model(_codes(data.impressions(10), column))
    return _exported(model, [column], folder)


class Ranker(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.tables = {name: _table(_ENCODERS[name]) for name in _PAIR}
        self.head = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(1, "sigmoid")])

    def call(self, codes: Any) -> Any:
        return self.head(keras.ops.concatenate([self.tables[name](codes[name]) for name in _PAIR], axis=1))


def _interacting(kind: str) -> Any:
    codes = {name: keras.Input((), dtype="int32", name=name) for name in _PAIR}
    vectors = [_table(_ENCODERS[name])(codes[name]) for name in _PAIR]
    joined = keras.layers.Concatenate()(vectors)
    if kind == "DCN":
        crossed = keras_rs.layers.FeatureCross(projection_dim=4)(joined)
    else:
        crossed = keras.layers.Concatenate()([joined, keras_rs.layers.DotInteraction()(vectors)])
    return keras.Model(codes, keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(8, "relu")(crossed)))


def _ranking(kind: str, folder: Path) -> Case:
    keras.utils.set_random_seed(0)
    model = Ranker() if kind == "ranking" else _interacting(kind)
    rows = data.impressions()
    model.compile("adam", "binary_crossentropy")
    model.fit(_inputs(rows, _PAIR), rows["label"].to_numpy(), batch_size=400, verbose=0)
    return _exported(model, _PAIR, folder)


MODELS = {
    "retrieval": functools.partial(_retrieval, "user_id"),
    "GRU4Rec": functools.partial(_retrieval, "history"),
    **{kind: functools.partial(_ranking, kind) for kind in ("ranking", "DCN", "DLRM")},
}
