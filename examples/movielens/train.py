"""Train four recommenders on MovieLens, and build a Triton repository for each."""

import argparse
import io
import shutil
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd

import gen_ensemble

HERE = Path(__file__).parent
URL = "https://files.grouplens.org/datasets/movielens/ml-latest-small.zip"
SPECS = ["popular", "factors", "similar", "ranker"]
HELD_OUT = 5  # ratings of each user, for the test and for each round of the ranker's labels
ROUNDS = 3
RECENT = 5  # movies in a user's list `recent`
FACTORS = 32
CONFIDENCE = 5
PENALTY = 20
TABLE_COLUMNS = ["views", "stars", "year", "activity"]
FEATURES = [
    *["als_similarity", "als_rank", "similar_similarity", "similar_rank"],
    *["affinity", "shared_genres", "genre_repeats", "year_gap"],
    *TABLE_COLUMNS,
]


def download(folder: Path) -> Path:
    with urllib.request.urlopen(URL, timeout=60) as response:
        zipfile.ZipFile(io.BytesIO(response.read())).extractall(folder)
    return folder / "ml-latest-small"


def read(folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the ratings, oldest first, and the catalogue."""
    names = {"userId": "user_id", "movieId": "movie_id"}
    ratings = pd.read_csv(folder / "ratings.csv").rename(columns=names)
    # Many ratings share a second. Without a shuffle, the movie's id would tell which of those comes last.
    ratings = ratings.sample(frac=1, random_state=0).sort_values("timestamp", kind="stable")

    catalogue = pd.read_csv(folder / "movies.csv").rename(columns=names)
    catalogue["genres"] = catalogue["genres"].str.split("|")
    catalogue["first_genre"] = catalogue["genres"].str[0]
    catalogue["year"] = catalogue["title"].str.extract(r"\((\d{4})\)\s*$", expand=False).astype(float)
    return ratings, catalogue


def split(ratings: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns each user's earlier ratings, and their latest."""
    is_latest = ratings.groupby("user_id").cumcount(ascending=False) < HELD_OUT
    return ratings[~is_latest], ratings[is_latest]


def least_squares(others: np.ndarray, rated: pd.Series) -> np.ndarray:
    """Half a step of ALS for implicit feedback. `rated` has, for each new vector, the rows of `others` that it met."""
    shared = others.T @ others + PENALTY * np.eye(FACTORS)
    met = [others[rows] for rows in rated]
    return np.array([np.linalg.solve(shared + CONFIDENCE * own.T @ own, (1 + CONFIDENCE) * own.sum(0)) for own in met])


def factorize(ratings: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Returns the users' vectors and the movies', by id."""
    user_rows, user_ids = pd.factorize(ratings["user_id"])
    movie_rows, movie_ids = pd.factorize(ratings["movie_id"])
    movies_of_user = pd.Series(movie_rows).groupby(user_rows).agg(list)
    users_of_movie = pd.Series(user_rows).groupby(movie_rows).agg(list)

    movies = np.random.default_rng(0).normal(scale=0.1, size=(len(movie_ids), FACTORS))
    for _ in range(10):
        users = least_squares(movies, movies_of_user)
        movies = least_squares(users, users_of_movie)
    return pd.Series(list(users.astype("float32")), user_ids), pd.Series(list(movies.astype("float32")), movie_ids)


def make_tables(ratings: pd.DataFrame, catalogue: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns what these ratings say of each user and each movie. A movie that nobody rated has no vector."""
    user_vectors, movie_vectors = factorize(ratings)

    users = ratings.groupby("user_id")["movie_id"].agg(seen=list, activity="size")
    users["recent"] = users["seen"].str[-RECENT:]
    latest = ratings.groupby("user_id").tail(RECENT).merge(catalogue, on="movie_id")
    users["usual_year"] = latest.groupby("user_id")["year"].mean()
    users["user_vector"] = user_vectors

    movies = catalogue.set_index("movie_id")
    movies["views"] = ratings["movie_id"].value_counts().reindex(movies.index, fill_value=0)
    movies["stars"] = ratings.groupby("movie_id")["rating"].mean()
    movies["vector"] = movie_vectors
    return users, movies


def write_tables(ratings: pd.DataFrame, later: pd.DataFrame, catalogue: pd.DataFrame, folder: Path) -> None:
    """Writes the tables that `ratings` give, and a request for each user, labelled with the `later` ratings."""
    users, movies = make_tables(ratings, catalogue)
    requests = pd.DataFrame({"watching": users["seen"].str[-1]})
    requests["next_movies"] = later.groupby("user_id")["movie_id"].agg(list)

    folder.mkdir(parents=True, exist_ok=True)
    users.reset_index().to_parquet(folder / "users.parquet")
    movies.reset_index().to_parquet(folder / "movies.parquet")
    requests.reset_index().to_parquet(folder / "test.parquet")


def candidates(folder: Path) -> pd.DataFrame:
    """Returns a row for each user and candidate, with what ranker.yaml would serve its model from these tables."""
    shutil.copy(HERE / "ranker.yaml", folder)
    command = [sys.executable, "-m", "gen_ensemble", "candidates", "ranker.yaml", "test.parquet"]
    command += ["--label", "next_movies", "--set", f"keep=[{', '.join(TABLE_COLUMNS)}]", "-o", "candidates.parquet"]
    subprocess.run(command, cwd=folder, check=True)
    return pd.read_parquet(folder / "candidates.parquet")


def train_ranker(ratings: pd.DataFrame, catalogue: pd.DataFrame, out: Path) -> lightgbm.Booster:
    """Each round steps back in time. Its tables come from earlier ratings only, so no feature has seen its label."""
    rounds = []
    for number in range(1, ROUNDS + 1):
        ratings, labels = split(ratings)
        folder = out / f"round-{number}"
        write_tables(ratings, labels, catalogue, folder)
        rounds.append(candidates(folder))
    rows = pd.concat(rounds)
    settings = {"objective": "binary", "learning_rate": 0.03, "num_leaves": 8, "min_data_in_leaf": 200}
    settings |= {"num_threads": 1, "verbose": -1}
    return lightgbm.train(settings, lightgbm.Dataset(rows[FEATURES], rows["label"]), num_boost_round=200)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="the folder ml-latest-small. Default: download it.")
    parser.add_argument("--out", type=Path, default=Path("build/movielens"), help="default: %(default)s")
    arguments = parser.parse_args()
    out = arguments.out
    try:
        ratings, catalogue = read(arguments.data or download(out))
    except OSError as error:
        parser.error(f"{error}. Unpack {URL}, and name the folder that holds ratings.csv and movies.csv.")

    ratings, test = split(ratings)
    write_tables(ratings, test, catalogue, out)
    train_ranker(ratings, catalogue, out).save_model(out / "ranker.txt")

    for name in SPECS:
        spec = shutil.copy(HERE / f"{name}.yaml", out)
        print(gen_ensemble.build(spec, out / name).repository)


if __name__ == "__main__":
    main()
