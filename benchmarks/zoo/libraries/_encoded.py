"""The encoding that the examples of deepctr-torch and torch-rechub use: LabelEncoder and MinMaxScaler."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.preprocessing import LabelEncoder, MinMaxScaler

from benchmarks.zoo import data
from benchmarks.zoo.case import Unknown

SPARSE = ["user_id", "item_id", "gender", "job", "genre"]
DENSE = ["age", "price"]
# Some histories are longer, so the rows show how they are cut.
WIDTH = data.LONGEST_HISTORY - 2
EXPORTED_ROWS = 300
TRAINING = data.impressions()
_LABELS = {name: LabelEncoder().fit(TRAINING[name]) for name in SPARSE}
_SCALER = MinMaxScaler().fit(TRAINING[DENSE])
ENCODERS: dict[Any, Any] = {**_LABELS, "history": _LABELS["item_id"], tuple(DENSE): _SCALER}


def cardinality(name: str) -> int:
    return len(_LABELS[name].classes_)


def encoded(rows: pd.DataFrame, first: int) -> dict[str, np.ndarray]:
    """Returns the sparse columns as codes from `first`, and the dense ones scaled."""
    codes = {name: _LABELS[name].transform(rows[name]) + first for name in SPARSE}
    return codes | dict(zip(DENSE, _SCALER.transform(rows[DENSE]).T.astype("float32"), strict=True))


def padded_history(rows: pd.DataFrame, side: str) -> np.ndarray:
    """Returns the codes, from 1, of the latest items."""
    latest = [_LABELS["item_id"].transform(items[-WIDTH:]) + 1 for items in rows["history"]]
    gaps = [(WIDTH - len(codes), 0) if side == "left" else (0, WIDTH - len(codes)) for codes in latest]
    return np.stack([np.pad(codes, gap) for codes, gap in zip(latest, gaps, strict=True)])


def unknown_ids(rows: pd.DataFrame, names: Sequence[str]) -> list[Unknown]:
    """LabelEncoder has no code for these, so each must be refused."""
    strangers = {"user_id": data.UNKNOWN_USER, "item_id": data.UNKNOWN_ITEM, "history": [[data.UNKNOWN_ITEM]]}
    return [Unknown(rows[:1].assign(**{name: value})) for name, value in strangers.items() if name in names]


def enlarge_weights(model: torch.nn.Module) -> None:
    """The libraries start with weights so small that a wrong id would hardly change a score."""
    with torch.no_grad():
        for weights in model.parameters():
            if weights.dim() > 1:
                weights.normal_(std=0.3)
