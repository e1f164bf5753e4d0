"""Writes a folder named after the installed XGBoost release: small models, and its own predictions.

Run it once with each release, as in `python tests/cases/xgboost-versions/generate.py`. It needs only XGBoost and pandas.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost

VERSION = tuple(int(number) for number in xgboost.__version__.split("."))
FOLDER = Path(__file__).parent / xgboost.__version__
ROWS = 200
KEPT_ROWS = 24
RANDOM = np.random.default_rng(0)
NUMBERS = pd.DataFrame(RANDOM.normal(size=(ROWS, 2)).round(2), columns=["price", "age"])
TARGET = NUMBERS["price"] * 2 + NUMBERS["age"] + RANDOM.normal(size=ROWS)


def freeze(name, settings, labels, frame=NUMBERS, rounds=2, early_stopping=False, **keys):
    options = {"enable_categorical": True} if VERSION >= (2, 0) else {}
    data = xgboost.DMatrix(frame, labels, **options)
    model = {"framework": "xgboost", "path": f"{name}.ubj" if VERSION >= (1, 6) else f"{name}.json"}
    model.update(keys, inputs={"features": list(frame)})
    settings = {"max_depth": 2, "nthread": 1, "seed": 0, **settings}
    if early_stopping:
        # Against the opposite labels, the first round is the best.
        checks = [(xgboost.DMatrix(frame, -labels), "opposite")]
        booster = xgboost.train(settings, data, rounds, evals=checks, early_stopping_rounds=1, verbose_eval=False)
        predictions = booster.predict(data, iteration_range=(0, booster.best_iteration + 1))
        model["iterations"] = "best"
    else:
        booster = xgboost.train(settings, data, rounds)
        predictions = booster.predict(xgboost.DMatrix(frame, **options))
    booster.save_model(str(FOLDER / model["path"]))
    case = {"model": model, "rows": frame[:KEPT_ROWS].to_dict("list"), "expected": predictions[:KEPT_ROWS].tolist()}
    (FOLDER / f"{name}.case").write_text(json.dumps(case, ensure_ascii=False) + "\n", encoding="utf-8")


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    if VERSION < (1, 4):
        freeze("raw", {"objective": "binary:logitraw", "base_score": 0.3}, TARGET > 0)
    elif VERSION < (2, 0):
        freeze("stopped-forest", {"num_parallel_tree": 3, "subsample": 0.7}, TARGET, early_stopping=True)
    else:
        freeze("classes", {"objective": "multi:softprob", "num_class": 3}, np.digitize(TARGET, [1, 3]), rounds=1)
        # Such long steps make the quantiles cross.
        quantiles = {"objective": "reg:quantileerror", "quantile_alpha": [0.45, 0.5, 0.55], "eta": 1}
        freeze("quantiles", quantiles, TARGET)
    if (2, 0) <= VERSION < (3, 1):
        stores = pd.Categorical(RANDOM.choice([700, 30, 1], ROWS))
        freeze("stores", {}, stores.codes, pd.DataFrame({"store": stores}), categories={"store": [1, 30, 700]})
    if VERSION >= (3, 3):
        freeze("dart", {"booster": "dart", "rate_drop": 0.5, "one_drop": 1}, TARGET, rounds=3)
        freeze("expectiles", {"objective": "reg:expectileerror", "expectile_alpha": [0.2, 0.5, 0.8]}, TARGET, rounds=1)
    if VERSION >= (3, 4):
        cities = pd.Categorical(RANDOM.choice(["zürich", "zz", "東京", "京都"], ROWS))
        stores = pd.Categorical.from_codes(RANDOM.integers(2, size=ROWS), pd.Index([7, 4_000_000_000], dtype="uint32"))
        frame = pd.DataFrame({"city": cities, "store": stores})
        freeze("categories", {"max_depth": 3}, cities.codes + 5 * stores.codes, frame)


if __name__ == "__main__":
    main()
