"""CatBoost's classifier and ranker, served from the file that `save_model` writes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import catboost
import pandas as pd

from benchmarks.zoo import data
from benchmarks.zoo.case import Case, Unknown, write_spec
from benchmarks.zoo.libraries._tabular import CATEGORIES, FEATURES, NUMBERS, training_rows, with_unknown_item

_SETTINGS = {"iterations": 20, "depth": 4, "verbose": 0, "thread_count": 1, "allow_writing_files": False}


def _saved(folder: Path, model: catboost.CatBoost, predict: Callable[[pd.DataFrame], Any]) -> Case:
    model.save_model(str(folder / "model.cbm"))
    spec = write_spec(folder, model={"framework": "catboost", "path": "model.cbm"})
    rows = data.unseen()[model.feature_names_]
    rows.loc[::7, "price"] = None
    strangers = with_unknown_item(rows)
    unknown = [Unknown(strangers, predict(strangers))] if "item_id" in rows else []
    return Case(spec, "own file", rows, predict(rows), unknown)


def _classifier(folder: Path, categories: list[str]) -> Case:
    rows = training_rows()
    model = catboost.CatBoostClassifier(**_SETTINGS)
    model.fit(rows[categories + NUMBERS], rows["label"], cat_features=categories)
    return _saved(folder, model, lambda rows: model.predict_proba(rows)[:, 1])


def ranker(folder: Path) -> Case:
    rows = training_rows()
    model = catboost.CatBoostRanker(**_SETTINGS)
    model.fit(rows[FEATURES], rows["label"], cat_features=CATEGORIES, group_id=rows["user_id"])
    return _saved(folder, model, model.predict)


LIBRARY = "CatBoost"
MODELS = {
    "CatBoostClassifier": lambda folder: _classifier(folder, CATEGORIES),
    "CatBoostClassifier on numbers": lambda folder: _classifier(folder, []),
    "CatBoostRanker": ranker,
}
