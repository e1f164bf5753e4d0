"""Users, items and clicks, on which to fit one workflow for the towers and the ranker."""

import numpy as np
import pandas as pd

from tests.support.retrieval import onnx_model

ITEMS = pd.DataFrame({"item": np.arange(1, 31), "price": np.random.default_rng(0).lognormal(size=30).astype("f4")})
USERS = pd.DataFrame({"user": np.arange(100, 110), "age": np.arange(20, 60, 4, dtype="f4")})
_RNG = np.random.default_rng(1)
EVENTS = pd.DataFrame(
    {
        "user": _RNG.choice(USERS["user"], 400),
        "item": _RNG.choice(ITEMS["item"], 400),
        "time": np.arange(400),
        "click": _RNG.integers(0, 2, 400),
    }
)
TRAINING = EVENTS.merge(USERS).merge(ITEMS)


def of(folder, name, inputs, body):
    """A model with one number for each row. Its inputs are float32 columns."""
    signature = ", ".join(f"float[rows, 1] {one}" for one in inputs)
    return onnx_model(folder, name, f"({signature}) => (float[rows, 1] out)", body)


def spec_of(folder, workflow, source, **extra):
    ITEMS.to_parquet(folder / "items.parquet")
    USERS.to_parquet(folder / "users.parquet")
    return {
        "name": "shop",
        "workflow": {"path": str(workflow)},
        "tables": {
            "users": {"path": "users.parquet", "key": "user"},
            "items": {"path": "items.parquet", "key": "item"},
        },
        "retrieve": {"item": "item", "sources": {"near": {"k": 8, **source}}},
        "top_k": {"k": 5, "over": "candidates"},
        **extra,
    }


def best(scores, k):
    return np.argsort(-np.asarray(scores), kind="stable")[:k]
