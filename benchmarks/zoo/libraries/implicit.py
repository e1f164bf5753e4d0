"""The factor models of `implicit`, which recommend ten items that the user has not liked yet."""

from pathlib import Path
from typing import Any

import implicit
import numpy as np
import pandas as pd
import scipy.sparse

import gen_ensemble
from benchmarks.zoo import data
from benchmarks.zoo.case import Case, Unknown

_SETTINGS = {"factors": 8, "iterations": 20, "random_state": 0, "num_threads": 1, "use_gpu": False}
_EXPORTED_USERS = 10


def _exported(folder: Path, model: Any) -> Case:
    impressions = data.impressions()
    users = pd.Categorical(impressions["user_id"])
    items = pd.Categorical(impressions["item_id"])
    liked = scipy.sparse.csr_matrix((impressions["label"].astype("float32"), (users.codes, items.codes)))
    liked.eliminate_zeros()
    model.fit(liked, show_progress=False)
    rows = pd.DataFrame({"user_id": users.categories})
    encoders = {"user_id": users, "item_id": items}
    spec = gen_ensemble.export(folder / "serving", model, rows=rows[:_EXPORTED_USERS], inputs=liked, encoders=encoders)
    others = np.arange(_EXPORTED_USERS, len(rows))
    best, scores = model.recommend(others, liked[others])
    item_ids = items.categories.to_numpy()
    answers = list(zip(item_ids[best], scores, strict=True))
    # The library has no answer for a stranger. It must get the items that most users like, and no scores.
    popular = item_ids[np.argsort(-liked.getnnz(axis=0), kind="stable")[: best.shape[1]]]
    no_scores = np.full(len(popular), np.finfo("float32").min)
    stranger = Unknown(pd.DataFrame({"user_id": [data.UNKNOWN_USER]}), [(popular, no_scores)], "the popular items")
    return Case(spec, "export", rows.iloc[others], answers, [stranger], outputs=["item_ids", "scores"])


LIBRARY = "implicit"
MODELS = {
    "ALS": lambda folder: _exported(folder, implicit.als.AlternatingLeastSquares(**_SETTINGS)),
    "BPR": lambda folder: _exported(folder, implicit.bpr.BayesianPersonalizedRanking(**_SETTINGS)),
}
