"""The MovieLens example, on a small synthetic folder in GroupLens's format."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.docs.movielens_reference import Reference
from tests.support import ROOT, cli, predict

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/movielens"
SPECS = ["popular", "factors", "similar", "ranker"]
GENRES = ["Action", "Comedy", "Drama", "Film-Noir", "Sci-Fi", "(no genres listed)"]
USERS, MOVIES, UNRATED = 60, 260, 5


def write_movielens(folder):
    """Each user favours one genre. As in the real data, ids have gaps, and some movies lack a year or a rating."""
    rng = np.random.default_rng(0)
    movies = pd.DataFrame({"movieId": np.arange(MOVIES) * 3 + 1})
    years = [f" ({year})" if year > 1952 else "" for year in rng.integers(1950, 2018, MOVIES)]
    movies["title"] = [f'Movie {number}, "The"{year}' for number, year in enumerate(years)]
    movies["genres"] = ["|".join(rng.choice(GENRES, rng.integers(1, 4), replace=False)) for _ in range(MOVIES)]
    movies.to_csv(folder / "movies.csv", index=False)

    rated = movies[:-UNRATED]
    ratings = []
    for user in range(1, USERS + 1):
        weights = 1 + 5 * rated["genres"].str.startswith(rng.choice(GENRES))
        # The first user has rated so much that the searches run out of movies.
        count = 250 if user == 1 else rng.integers(20, 80)
        own = rated[["movieId"]].sample(count, weights=weights, random_state=user)
        ratings.append(own.assign(userId=user, rating=rng.integers(1, 11, count) / 2, timestamp=rng.permutation(count)))
    pd.concat(ratings)[["userId", "movieId", "rating", "timestamp"]].to_csv(folder / "ratings.csv", index=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The script is run as `init` writes it."""
    folder = tmp_path_factory.mktemp("movielens")
    write_movielens(folder)
    assert "train.py" in cli("init", "--example", "movielens", "-o", folder).passes().err
    subprocess.run([sys.executable, "train.py", "."], cwd=folder, check=True)
    return folder / "build/movielens"


@pytest.mark.parametrize("spec", SPECS)
def test_each_spec_answers_and_is_evaluated_as_in_pandas(trained, spec):
    reference, repository = Reference(trained), trained / spec / "model_repository"
    test = pd.read_parquet(trained / "test.parquet")
    requests = test[["user_id", "watching"]].to_dict("records")
    unrated = int(reference.movies.index[-1])
    requests += [{"user_id": user, "watching": movie} for user in (2, 9999) for movie in (1, unrated, 9999)]
    expected = [reference.top_ten(spec, request) for request in requests]
    assert predict(repository, pa.Table.from_pylist(requests))["item_ids"].to_pylist() == expected

    report = cli("evaluate", repository, trained / "test.parquet", "--label", "next_movies", "--json").passes()
    recalls = [np.isin(wanted, shown).mean() for wanted, shown in zip(test["next_movies"], expected, strict=False)]
    assert json.loads(report.out)["metrics"]["recall@10"] == pytest.approx(np.mean(recalls))


def test_the_ranker_is_trained_on_the_columns_that_it_is_served(trained):
    script, reference = runpy.run_path(str(EXAMPLE / "train.py")), Reference(trained)
    movies = reference.movies.assign(genres=reference.movies["genres"].map(list))
    labels = pd.DataFrame({"user_id": [2], "movie_id": reference.factors({"user_id": 2}).index[:1]})
    rows = script["training_rows"](reference.users, movies, labels)
    assert rows.loc[rows["label"], ["user_id", "movie_id"]].to_numpy().tolist() == labels.to_numpy().tolist()
    for user in (1, 2, 3):
        own = rows[rows["user_id"] == user].set_index("movie_id").sort_index()[script["FEATURES"]]
        served = reference.candidates({"user_id": user})[script["FEATURES"]]
        pd.testing.assert_frame_equal(own, served, check_dtype=False, atol=1e-5)


def test_each_user_s_latest_ratings_are_held_out(trained):
    ratings = pd.read_csv(trained.parent.parent / "ratings.csv").sort_values("timestamp")
    histories = ratings.groupby("userId")["movieId"].agg(list)
    users, test = (pd.read_parquet(trained / f"{name}.parquet") for name in ("users", "test"))
    assert users["seen"].map(list).tolist() == histories.str[:-5].tolist()
    assert test["next_movies"].map(list).tolist() == histories.str[-5:].tolist()
    assert pd.read_parquet(trained / "movies.parquet")["views"].sum() == len(ratings) - 5 * USERS
