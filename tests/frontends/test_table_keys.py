"""Tables with several keys, `by`, `prefix` and `rename`, against pandas' merges."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gen_ensemble.runtime.server import Server
from tests.support import build, cli, contents, predict, save_identity, seeds, try_build, try_predict
from tests.support.fitting import nvt
from tests.support.retrieval import onnx_model

GENRES = np.array(["Action", "Comedy", "Drama", "Sci-Fi", "é"], object)
MOVIES = {"path": "movies.csv", "key": "item_id", "rename": {"movieId": "item_id"}}
WATCHED = MOVIES | {"by": "history", "prefix": "watched_"}
TASTES = {"path": "tastes.parquet", "key": ["user_id", "main_genre"]}
INPUTS = {"genres": {"separator": "|"}, "history": {"list": True}}


class Cinema:
    def __init__(self, folder, rng, items=30, users=8):
        genres = [list(rng.permutation(GENRES)[: rng.integers(0, 4)]) for _ in range(items)]
        self.movies = pd.DataFrame(
            {
                "item_id": 7 * rng.permutation(items),
                "genres": genres,
                "main_genre": [own[0] if own else None for own in genres],
                "price": rng.permutation(items) + 0.5,
            }
        )
        stored = self.movies.assign(genres=self.movies["genres"].str.join("|"))
        stored.rename(columns={"item_id": "movieId"}).to_csv(folder / "movies.csv", index=False)
        pairs = pd.MultiIndex.from_product([2**40 + np.arange(users), GENRES], names=TASTES["key"])
        self.tastes = pairs.to_frame(index=False).sample(frac=0.7, random_state=rng).reset_index(drop=True)
        self.tastes["taste"] = 100.0 * rng.integers(1, 9, len(self.tastes))
        self.tastes.to_parquet(folder / "tastes.parquet")
        ids = [*self.movies["item_id"].tolist(), 1, 2, None]
        lengths = [0, 2700, *rng.integers(0, 6, users)]
        self.rows = pa.table(
            {
                "user_id": [*range(2**40, 2**40 + users + 1), None],
                "history": [[ids[at] for at in rng.integers(0, len(ids), length)] for length in lengths],
            }
        )

    def watched(self, history):
        asked = pd.DataFrame({"asked": pd.array(history, "Int64")})
        return asked.merge(self.movies.astype({"item_id": "Int64"}), "left", left_on="asked", right_on="item_id")


def cells(column):
    return [None if pd.isna(cell) else cell for cell in column]


def lookups(folder, **tables):
    """A spec that only returns the columns that its caller lists under `keep`."""
    inputs = {"x": {"dtype": "float32"}}
    return {"name": "m", "inputs": inputs, "tables": tables, "model": save_identity(folder)}


def with_x(rows):
    return rows.append_column("x", [np.zeros(len(rows), np.float32)])


def verify(repository):
    return cli("verify", repository, repository.parent.parent / "rows.parquet")


@pytest.mark.parametrize("seed", seeds(2, [0]))
@pytest.mark.ci_cases(1)
def test_by_a_list_gives_lists_with_nulls_and_flattens(tmp_path, seed):
    cinema = Cinema(tmp_path, np.random.default_rng(seed))
    spec = lookups(tmp_path, watched=WATCHED)
    spec["inputs"] |= INPUTS
    spec["features"] = {"spent": "list_sum(watched_price.fillna(0))"}
    spec["keep"] = ["watched_item_id", "watched_main_genre", "watched_price", "watched_genres", "spent"]
    repository = build(tmp_path, spec)
    served = predict(repository, with_x(cinema.rows)).to_pylist()
    for row, history in zip(served, cinema.rows["history"].to_pylist(), strict=True):
        watched = cinema.watched(history)
        for column in ("item_id", "main_genre", "price"):
            assert cells(row[f"watched_{column}"]) == cells(watched[column])
        assert row["watched_genres"] == watched["genres"].explode().dropna().tolist()
        assert row["spent"] == watched["price"].sum()
    assert "the table watched against a join" in verify(repository).passes().out


@pytest.mark.parametrize("seed", seeds(3, [0]))
@pytest.mark.ci_cases(1)
def test_several_keys_of_any_type_equal_a_merge(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = {
        "shop.id": [-(2**62), 0, 2**53, 2**53 + 1],
        "genre": [*GENRES, ""],
        "day": pd.date_range("2024-01-01", periods=3),
    }
    names = rng.permutation(list(values))[: 2 + seed % 2].tolist()
    asked = pa.table(pd.MultiIndex.from_product([values[name] for name in names], names=names).to_frame(index=False))
    table = asked.to_pandas().sample(frac=0.5, random_state=rng).reset_index(drop=True)
    table["sales"] = rng.random(len(table))
    table.to_parquet(tmp_path / "sales.parquet")
    spec = lookups(tmp_path, sales={"path": "sales.parquet", "key": names}) | {"keep": ["sales"]}
    repository = build(tmp_path, spec)
    expected = cells(asked.to_pandas().merge(table, "left")["sales"])
    with_null = asked.set_column(0, names[0], pa.nulls(len(asked), asked[0].type))
    served = predict(repository, with_x(pa.concat_tables([asked, with_null])))
    assert cells(served["sales"].to_pylist()) == expected + [None] * len(asked)

    verify(repository).passes()
    assert f"the key {' and '.join(names)}: from request" in cli("inspect", repository).passes().out
    compared = cli("compare", repository, repository, tmp_path / "rows.parquet").passes().out
    assert " and ".join(names) in compared
    table.assign(sales=table["sales"] + 1).to_parquet(tmp_path / "sales.parquet")
    assert "DIFFERENT: table sales" in verify(repository).fails(1).out

    spec["tables"]["sales"]["missing"] = "refuse"
    repository = build(tmp_path, spec)
    predict(repository, with_x(pa.table(table[names])))
    try_predict(repository, with_x(asked)).fails(1, "must be a key of the table sales")


def recommender(**more):
    return {
        "name": "m",
        "inputs": INPUTS,
        "tables": {
            "watched": WATCHED,
            "items": MOVIES,
            "tastes": TASTES,
            "each": TASTES | {"by": ["user_id", "genres"], "prefix": "each_"},
        },
        "features": {"shared": "overlap(genres, watched_genres)", "liking": "list_sum(each_taste.fillna(0))"},
        "retrieve": {"item": "item_id", "sources": {"dear": {"sort": "price", "k": 25}}},
        "top_k": {"k": 25, "over": "candidates", "score": "taste.fillna(0) + 1000 * shared + 10000 * liking + price"},
    } | more


def recommended(cinema, user, history):
    tastes = cinema.tastes[cinema.tastes["user_id"] == user]
    items = cinema.movies.nlargest(25, "price").merge(tastes, "left", "main_genre")
    seen = set(cinema.watched(history)["genres"].explode().dropna())
    shared = items["genres"].map(lambda own: len(seen.intersection(own)))
    liking = items["genres"].map(lambda own: tastes.set_index("main_genre")["taste"].reindex(own).sum())
    items["score"] = items["taste"].fillna(0) + 1000 * shared + 10000 * liking + items["price"]
    return items.sort_values("score", ascending=False)


def assert_recommends(served, cinema):
    for row, user in zip(served.to_pylist(), cinema.rows.to_pylist(), strict=True):
        expected = recommended(cinema, user["user_id"], user["history"])
        assert row["item_ids"] == expected["item_id"].tolist()
        np.testing.assert_allclose(row["scores"], expected["score"], rtol=1e-6)


@pytest.mark.server
def test_crosses_of_users_and_items_in_process_and_through_triton(tmp_path):
    cinema = Cinema(tmp_path, np.random.default_rng(0))
    repository = build(tmp_path, recommender())
    assert_recommends(predict(repository, cinema.rows), cinema)
    with Server(repository) as server:
        assert_recommends(predict(repository, cinema.rows, "--url", server.http), cinema)
    assert "the key user_id and main_genre: " in cli("inspect", repository).passes().out
    cli("compare", repository, repository, tmp_path / "rows.parquet").passes()


def test_a_key_may_be_a_feature_and_the_list_a_tables_column(tmp_path):
    cinema = Cinema(tmp_path, np.random.default_rng(1))
    pq.write_table(cinema.rows.slice(0, len(cinema.rows) - 1), tmp_path / "users.parquet")
    cinema.rows = cinema.rows.slice(0, len(cinema.rows) - 1)
    spec = recommender(inputs={"genres": {"separator": "|"}})
    spec["tables"] |= {"users": {"path": "users.parquet", "key": "user_id"}}
    spec["tables"]["tastes"] = TASTES | {"by": ["user_id", "kind"]}
    spec["features"]["kind"] = "main_genre.fillna('none')"
    repository = build(tmp_path, spec)
    assert_recommends(predict(repository, cinema.rows.select(["user_id"])), cinema)


def test_an_items_text_key_is_coded_in_the_build_and_verified(tmp_path):
    cinema = Cinema(tmp_path, np.random.default_rng(2))
    signature = "(double[rows] taste, double[rows] price) => (double[rows] score)"
    spec = recommender(features={}, inputs={}, model=onnx_model(tmp_path, "m", signature, "score = Add(taste, price)"))
    spec["tables"] = {"items": MOVIES, "tastes": TASTES}
    spec["retrieve"]["sources"] = {"again": {"column": "history"}}
    del spec["top_k"]["score"]
    repository = build(tmp_path, spec)
    assert not any(b"Comedy" in content for content in contents(repository).values())
    predict(repository, cinema.rows)
    verify(repository).passes()
    cinema.tastes.assign(taste=cinema.tastes["taste"] + 1).to_parquet(tmp_path / "tastes.parquet")
    assert "DIFFERENT" in verify(repository).fails(1).out


def test_a_by_tables_lists_can_be_excluded_searched_and_proposed(tmp_path):
    cinema = Cinema(tmp_path, np.random.default_rng(3))
    ids = cinema.movies["item_id"]
    pd.DataFrame({"id": ids, "sequel": np.roll(ids, 1)}).to_csv(tmp_path / "sequels.csv", index=False)
    sequels = {"path": "sequels.csv", "key": "id", "by": "history", "prefix": "seen_"}
    retrieve = {"item": "item_id", "sources": {"next": {"column": "seen_sequel"}}, "exclude": ["history"]}
    retrieve["where"] = "main_genre in watched_main_genre"
    spec = {"name": "m", "tables": {"items": MOVIES, "watched": WATCHED, "sequels": sequels}, "retrieve": retrieve}
    repository = build(tmp_path, spec | {"top_k": {"k": 30, "over": "candidates", "score": "price"}})
    served = predict(repository, cinema.rows)["item_ids"].to_pylist()
    for items, history in zip(served, cinema.rows["history"].to_pylist(), strict=True):
        movies = cinema.movies[ids.isin(np.roll(ids, 1)[ids.isin(history)]) & ~ids.isin(history)]
        movies = movies[movies["main_genre"].isin(cinema.watched(history)["main_genre"].dropna())]
        assert items == movies.sort_values("price", ascending=False)["item_id"].tolist()
    assert any(served)


def test_a_workflow_encodes_the_lists_of_a_by_table(tmp_path):
    cinema = Cinema(tmp_path, np.random.default_rng(5))
    ids = cinema.movies.dropna()["item_id"].tolist()
    histories = [ids[:3], ids[2:9], ids[::-1]]
    joined = pd.DataFrame({"watched_main_genre": [cinema.watched(own)["main_genre"].tolist() for own in histories]})
    workflow = nvt.Workflow(["watched_main_genre"] >> nvt.ops.Categorify(out_path=str(tmp_path / "categories")))
    expected = workflow.fit_transform(nvt.Dataset(joined, cpu=True)).to_ddf().compute()["watched_main_genre"]
    workflow.save(str(tmp_path / "workflow"))
    spec = {"name": "m", "workflow": {"path": "workflow"}, "tables": {"watched": WATCHED}}
    repository = build(tmp_path, spec | {"inputs": {"history": {"list": True}}})
    served = predict(repository, pa.table({"history": histories}))
    assert served["watched_main_genre"].to_pylist() == [list(codes) for codes in expected]


def test_by_a_single_value_and_a_rule_for_the_prefixed_name(tmp_path):
    cinema = Cinema(tmp_path, np.random.default_rng(4))
    last = MOVIES | {"by": "last", "prefix": "last_", "rename": {"movieId": "item_id", "genres": "tags"}}
    spec = lookups(tmp_path, last=last) | {"keep": ["last_tags", "last_item_id"]}
    spec["inputs"]["last_tags"] = {"separator": "|"}
    served = predict(build(tmp_path, spec), with_x(pa.table({"last": [*cinema.movies["item_id"], 1]})))
    assert served["last_tags"].to_pylist() == [*cinema.movies["genres"], []]
    assert served["last_item_id"].to_pylist() == [*cinema.movies["item_id"], None]


@pytest.mark.parametrize(
    ("table", "kept", "phrase"),
    [
        (MOVIES | {"rename": {"movie": "item_id"}}, "price", "has no column movie"),
        (MOVIES | {"key": "movieId"}, "price", "Write its new name, item_id"),
        (MOVIES | {"rename": {"movieId": "price"}}, "price", "movieId and price would both be named price"),
        (MOVIES | {"rename": {"movieId": "item_id", "price": "id"}, "prefix": "item_"}, "x", "named like the key"),
        (MOVIES | {"prefix": "a_", "columns": ["a_price"]}, "x", "Write it without the prefix"),
        (TASTES | {"by": "user_id"}, "taste", "it names 1 column, and `key` 2"),
        (TASTES | {"key": ["user_id", "user_id"]}, "taste", "listed twice"),
        (TASTES | {"key": ["user_id", "taste"]}, "main_genre", "the key user_id 10995116277"),
        (TASTES | {"by": ["history", "wanted"]}, "taste", "history, wanted are all lists"),
        (MOVIES | {"key": "history", "rename": {"movieId": "history"}}, "price", "name the list under `by`"),
    ],
)
def test_a_wrong_table_is_refused(tmp_path, table, kept, phrase):
    Cinema(tmp_path, np.random.default_rng(0))
    spec = lookups(tmp_path, table=table) | {"keep": [kept]}
    spec["inputs"] |= {"history": {"list": True}, "wanted": {"list": True}}
    try_build(tmp_path, spec).fails(1 if "1099" in phrase else 2, phrase)


def test_a_table_with_by_is_never_the_catalogue(tmp_path):
    Cinema(tmp_path, np.random.default_rng(0))
    spec = recommender(features={}, inputs={}, tables={"items": MOVIES | {"by": "item_id"}})
    try_build(tmp_path, spec).fails(2, "no table has the key item_id", "no `by`")
