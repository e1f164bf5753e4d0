"""`export` of the factors of `implicit`, against its own `recommend`."""

import implicit
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import gen_ensemble
from tests.support import cli, predict

pytestmark = pytest.mark.filterwarnings("ignore")
USERS = [900 - 7 * number for number in range(30)]
ITEMS = [f"song {number * 7 % 40}" for number in range(40)]
ENCODERS = {"song": {item: code for code, item in enumerate(ITEMS)}, "user": USERS}
PLAYS = scipy.sparse.random(len(USERS), len(ITEMS), 0.3, "csr", "float32", random_state=0)


def fitted(kind=implicit.als.AlternatingLeastSquares, plays=PLAYS):
    model = kind(factors=4, iterations=5, random_state=0, num_threads=1)
    model.fit(plays, show_progress=False)
    return model


def recommended(folder, model, users, **arguments):
    spec = gen_ensemble.export(folder / "serving", model, **{"encoders": ENCODERS, **arguments})
    cli("build", spec, "--out", folder / "out").passes()
    return predict(folder / "out" / "model_repository", pa.table({"user": users})).to_pydict()


@pytest.mark.parametrize("kind", [implicit.als.AlternatingLeastSquares, implicit.bpr.BayesianPersonalizedRanking])
@pytest.mark.ci_cases(1)
def test_a_known_user_gets_new_items_and_a_stranger_the_popular_ones(tmp_path, kind):
    model = fitted(kind)
    served = recommended(tmp_path, model, [*USERS, 1], rows={"user": USERS[:3]}, inputs=PLAYS)
    best, scores = model.recommend(np.arange(len(USERS)), PLAYS)
    assert served["item_ids"][:-1] == np.array(ITEMS)[best].tolist()
    np.testing.assert_allclose(served["scores"][:-1], scores, atol=1e-5)
    listeners = pd.Series(PLAYS.getnnz(axis=0), ITEMS)
    assert listeners[served["item_ids"][-1]].tolist() == listeners.nlargest(10).tolist()


def test_without_the_matrix_nothing_is_excluded_and_the_rows_tell_what_is_popular(tmp_path):
    model = fitted()
    rows = {"user": USERS[:3], "song": [ITEMS[9], ITEMS[5], ITEMS[9]]}
    known, stranger = recommended(tmp_path, model, [USERS[4], 1], rows=rows)["item_ids"]
    best, _ = model.recommend(4, None, filter_already_liked_items=False)
    assert known == [ITEMS[code] for code in best]
    assert stranger[:2] == [ITEMS[9], ITEMS[5]]


def test_a_stranger_gets_nothing_if_nothing_tells_what_is_popular(tmp_path):
    assert recommended(tmp_path, fitted(), [USERS[0], 1], rows={"user": USERS[:3]})["count"] == [10, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"encoders": {}}, "the factors have no ids"),
        ({"encoders": {"user": USERS[1:], "song": ITEMS}}, "the model has 30 users and 40 items"),
        ({"inputs": PLAYS.T}, "not a sparse matrix of 30 users by 40 items"),
        ({"rows": {"song": ITEMS}}, "there is no column user"),
        ({"method": "similar_items"}, "similar_items cannot be exported"),
    ],
)
def test_refusals(tmp_path, arguments, message):
    with pytest.raises(gen_ensemble.Error, match=message):
        gen_ensemble.export(tmp_path, fitted(), **{"rows": {"user": USERS}, "encoders": ENCODERS, **arguments})


def test_a_square_matrix_does_not_tell_users_from_items(tmp_path):
    columns = {"user": USERS, "song": ITEMS[:30]}
    with pytest.raises(gen_ensemble.Error, match="as many users as items"):
        gen_ensemble.export(tmp_path, fitted(plays=PLAYS[:, :30]), rows=columns, encoders=columns)


def test_nearest_neighbours_are_refused(tmp_path):
    with pytest.raises(gen_ensemble.Error, match="CosineRecommender has no factors"):
        gen_ensemble.export(tmp_path, implicit.nearest_neighbours.CosineRecommender(), rows={"user": USERS})
