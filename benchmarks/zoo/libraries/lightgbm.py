"""LightGBM's ranker on pandas categories, served from the file that `save_model` writes."""

from pathlib import Path

import lightgbm

from benchmarks.zoo.case import Case
from benchmarks.zoo.libraries._tabular import categorized, training_rows, tree_case


def ranker(folder: Path) -> Case:
    rows = training_rows()
    model = lightgbm.LGBMRanker(n_estimators=20, n_jobs=1, verbose=-1)
    model.fit(categorized(rows), rows["rating"].astype(int), group=rows.groupby("user_id").size())
    model.booster_.save_model(folder / "model.txt")
    return tree_case(folder / "model.txt", "lightgbm", lambda rows: model.predict(categorized(rows)))


LIBRARY = "LightGBM"
MODELS = {"LGBMRanker": ranker}
