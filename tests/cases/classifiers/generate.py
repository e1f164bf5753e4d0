"""Writes this folder: ONNX files as their converters write them by default, and the models' answers.

Run it as `python tests/cases/classifiers/generate.py`, with scikit-learn, skl2onnx, catboost, lightgbm and onnxmltools installed.
"""

import json
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import onnxmltools
import skl2onnx
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.linear_model import LogisticRegression

FOLDER = Path(__file__).parent
RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(200, 2)).round(2).astype(np.float32)
SIGNAL = FEATURES @ [2, 1] + RANDOM.normal(size=len(FEATURES))
LABELS = {"integers": (SIGNAL > 0).astype(int), "texts": np.array(["skip", "buy", "look"])[np.digitize(SIGNAL, [0, 2])]}


def save_answers(name, model):
    rows = FEATURES[:12]
    answers = {
        "rows": {"price": rows[:, 0].tolist(), "age": rows[:, 1].tolist()},
        "classes": model.classes_.tolist(),
        "probabilities": model.predict_proba(rows).tolist(),
    }
    (FOLDER / f"{name}.json").write_text(json.dumps(answers) + "\n")


def main():
    for kind, labels in LABELS.items():
        linear = LogisticRegression().fit(FEATURES, labels)
        (FOLDER / f"sklearn-{kind}.onnx").write_bytes(skl2onnx.to_onnx(linear, FEATURES[:1]).SerializeToString())
        save_answers(f"sklearn-{kind}", linear)

        boosted = catboost.CatBoostClassifier(iterations=6, depth=3, verbose=0, allow_writing_files=False)
        boosted.fit(FEATURES, labels)
        boosted.save_model(str(FOLDER / f"catboost-{kind}.onnx"), format="onnx")
        save_answers(f"catboost-{kind}", boosted)

    doubles = FEATURES.astype(np.float64)
    linear = LogisticRegression().fit(doubles, LABELS["integers"])
    (FOLDER / "sklearn-float64.onnx").write_bytes(skl2onnx.to_onnx(linear, doubles[:1]).SerializeToString())
    save_answers("sklearn-float64", linear)

    boosted = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1).fit(FEATURES, LABELS["integers"])
    converted = onnxmltools.convert_lightgbm(boosted, initial_types=[("features", FloatTensorType([None, 2]))])
    (FOLDER / "lightgbm-integers.onnx").write_bytes(converted.SerializeToString())
    save_answers("lightgbm-integers", boosted)


if __name__ == "__main__":
    main()
