"""What the libraries of tabular models share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.zoo import data
from benchmarks.zoo.case import Case, Unknown, write_spec

CATEGORIES = ["item_id", "gender", "job", "genre"]
NUMBERS = ["age", "price"]
FEATURES = CATEGORIES + NUMBERS


def training_rows() -> pd.DataFrame:
    """A ranker needs each user's rows together."""
    return data.impressions().sort_values("user_id", kind="stable")


def categorized(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the features with training's categories, among which an unknown value becomes a missing one."""
    types = data.impressions()[CATEGORIES].astype("category").dtypes
    return rows[FEATURES].astype(types.to_dict())


def with_unknown_item(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[:5].assign(item_id=data.UNKNOWN_ITEM)


def tree_case(path: Path, framework: str, predict: Callable[[pd.DataFrame], Any]) -> Case:
    rows = data.unseen()[FEATURES]
    rows.loc[::7, "price"] = None
    rows.loc[::9, "job"] = None
    strangers = with_unknown_item(rows)
    spec = write_spec(path.parent, model={"framework": framework, "path": path.name})
    return Case(spec, "own file", rows, predict(rows), [Unknown(strangers, predict(strangers))])
