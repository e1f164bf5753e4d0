"""Pipelines of scikit-learn, which encode their own columns."""

from pathlib import Path
from typing import Any

from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import gen_ensemble
from benchmarks.zoo import data
from benchmarks.zoo.case import Case, Unknown
from benchmarks.zoo.libraries._tabular import CATEGORIES, FEATURES, NUMBERS, with_unknown_item


def _exported(folder: Path, encoder: Any, classifier: Any) -> Case:
    training = data.impressions()
    columns = ColumnTransformer([("categories", encoder, CATEGORIES), ("numbers", StandardScaler(), NUMBERS)])
    model = make_pipeline(columns, classifier).fit(training[FEATURES], training["label"])
    spec = gen_ensemble.export(folder / "serving", model, rows=training[FEATURES][:200])
    rows = data.unseen()[FEATURES]
    strangers = with_unknown_item(rows)
    unknown = Unknown(strangers, None if encoder.handle_unknown == "error" else model.predict_proba(strangers))
    return Case(spec, "export", rows, model.predict_proba(rows), [unknown])


def logistic_regression(folder: Path) -> Case:
    return _exported(folder, OneHotEncoder(handle_unknown="ignore"), LogisticRegression())


def boosting(folder: Path) -> Case:
    return _exported(folder, OrdinalEncoder(), HistGradientBoostingClassifier(max_iter=20))


def categorical_boosting(folder: Path) -> Case:
    classifier = HistGradientBoostingClassifier(max_iter=20, categorical_features=list(range(len(CATEGORIES))))
    return _exported(folder, OrdinalEncoder(), classifier)


LIBRARY = "scikit-learn"
MODELS = {
    "LogisticRegression": logistic_regression,
    "HistGradientBoosting": boosting,
    "HistGradientBoosting on categories": categorical_boosting,
}
