"""The MovieLens example and its tutorial, on a small synthetic folder in GroupLens's format."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.docs.movielens_reference import Reference
from tests.docs.pages import run_steps, shows, steps_of
from tests.support import ROOT, cli, predict

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/movielens"
TUTORIAL = (ROOT / "docs/tutorials/movielens.md").read_text()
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
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("movielens") / "work"
    (folder / "ml-latest-small").mkdir(parents=True)
    write_movielens(folder / "ml-latest-small")
    return folder


@pytest.fixture(scope="module")
def outputs(folder):
    """What the tutorial's commands print. They also train and build what the other tests read."""
    # Each round of labels costs a build, and all the rounds run the same code.
    one_round = "sed -i 's/^ROUNDS = .*/ROUNDS = 1/' train.py\npython train.py"
    return run_steps(steps_of(TUTORIAL.replace("python train.py", one_round)), folder)


@pytest.fixture(scope="module")
def trained(folder, outputs):
    return folder / "build/movielens"


def test_the_tutorial_s_commands_print_what_it_shows(outputs):
    for step, output in zip(steps_of(TUTORIAL), outputs, strict=True):
        if step.shown_output:
            assert shows(step.shown_output, output), f"{step.script}\nprinted:\n{output}"


def test_the_tutorial_quotes_the_real_specs():
    specs = [(EXAMPLE / f"{name}.yaml").read_text() for name in SPECS]
    excerpts = re.findall(r"```yaml\n(.*?)```", TUTORIAL, re.DOTALL)
    assert excerpts
    for excerpt in excerpts:
        assert any(excerpt in spec for spec in specs), excerpt


@pytest.mark.parametrize("spec", SPECS)
def test_each_spec_answers_as_in_pandas(trained, spec):
    reference = Reference(trained)
    requests = pd.read_parquet(trained / "test.parquet")[["user_id", "watching"]].to_dict("records")
    unrated = int(reference.movies.index[-1])
    requests += [{"user_id": user, "watching": movie} for user in (2, 9999) for movie in (1, unrated, 9999)]
    expected = [reference.top_ten(spec, request) for request in requests]
    answers = predict(trained / spec / "model_repository", pa.Table.from_pylist(requests))
    assert answers["item_ids"].to_pylist() == expected


def test_the_tutorial_s_recalls_are_those_of_pandas(trained, outputs):
    reference = Reference(trained)
    users = pd.read_parquet(trained / "test.parquet").to_dict("records")
    recalls = {}
    for spec in ("popular", "factors", "ranker"):
        found = [np.isin(user["next_movies"], reference.top_ten(spec, user)).mean() for user in users]
        recalls[spec] = f"{np.mean(found):.4f}"

    printed = " ".join("".join(outputs).split())
    assert f"recall_source_popular {recalls['popular']} 95%" in printed
    assert f"recall@10 {recalls['ranker']} 95%" in printed
    assert f"recall@10 {recalls['factors']} {recalls['ranker']}" in printed


def test_the_ranker_is_trained_on_what_pandas_gives_for_the_round_s_tables(trained):
    reference = Reference(trained / "round-1", trained / "ranker.txt")
    features = reference.booster.feature_name()
    rows = pd.read_parquet(trained / "round-1/candidates.parquet").set_index("movie_id").sort_index()
    users = pd.read_parquet(trained / "round-1/test.parquet").to_dict("records")
    assert rows["label"].any()
    for number, user in enumerate(users[:3]):
        own = rows[rows["row_index"] == number]
        assert own["label"].tolist() == own.index.isin(user["next_movies"]).tolist()
        searched = own.dropna(subset=["als_rank", "similar_rank"], how="all")
        expected = reference.candidates(user)
        pd.testing.assert_frame_equal(searched[features], expected[features], check_dtype=False, atol=1e-5)


@pytest.mark.parametrize("command", [["predict"], ["evaluate", "--label", "next_movies"]], ids=lambda words: words[0])
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_one_id_in_place_of_a_list_is_refused_with_the_remedy(undeclared, tmp_path, command, suffix):
    texts = {"jsonl": '{"user_id": 2, "watching": 1, "next_movies": 4}', "csv": "user_id,watching,next_movies\n2,1,4"}
    rows = tmp_path / f"rows.{suffix}"
    rows.write_text(texts[suffix] + "\n")
    cli(*command, undeclared, rows).fails(1, "watching must hold lists of int64", "list: false}` under `inputs`")


@pytest.fixture(scope="module")
def undeclared(trained):
    """similar.yaml, without saying that `watching` is one id."""
    cli("build", trained / "similar.yaml", "--set", "inputs={}", "--out", trained / "undeclared").passes()
    return trained / "undeclared"


def test_each_user_s_latest_ratings_are_held_out(folder, trained):
    ratings = pd.read_csv(folder / "ml-latest-small/ratings.csv").sort_values("timestamp")
    histories = ratings.groupby("userId")["movieId"].agg(list)
    users, test = (pd.read_parquet(trained / f"{name}.parquet") for name in ("users", "test"))
    assert users["seen"].map(list).tolist() == histories.str[:-5].tolist()
    assert test["next_movies"].map(list).tolist() == histories.str[-5:].tolist()
    assert pd.read_parquet(trained / "movies.parquet")["views"].sum() == len(ratings) - 5 * USERS

    users, labels = (pd.read_parquet(trained / f"round-1/{name}.parquet") for name in ("users", "test"))
    assert users["seen"].map(list).tolist() == histories.str[:-10].tolist()
    assert labels["next_movies"].map(list).tolist() == histories.str[-10:-5].tolist()
