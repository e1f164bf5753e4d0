"""XGBoost's ranker on pandas categories, served from the file that `save_model` writes."""

from pathlib import Path

import xgboost

from benchmarks.zoo.case import Case
from benchmarks.zoo.libraries._tabular import categorized, training_rows, tree_case


def ranker(folder: Path) -> Case:
    rows = training_rows()
    model = xgboost.XGBRanker(n_estimators=20, n_jobs=1, enable_categorical=True)
    model.fit(categorized(rows), rows["rating"].astype(int), qid=rows["user_id"])
    model.save_model(folder / "model.json")
    return tree_case(folder / "model.json", "xgboost", lambda rows: model.predict(categorized(rows)))


LIBRARY = "XGBoost"
MODELS = {"XGBRanker": ranker}
