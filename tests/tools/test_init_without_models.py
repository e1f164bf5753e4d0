"""`init` on a folder of tables, with no workflow and no model."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml

from tests.support import cli, predict

RNG = np.random.default_rng(0)
IDS = np.arange(100, 130)
ITEMS = pd.DataFrame({"item_id": IDS, "price": RNG.integers(1, 5, 30), "viewCount": RNG.integers(0, 20, 30)})
ITEM_VECTORS = pd.DataFrame({"item_id": IDS, "factors": list(RNG.normal(size=(30, 4)).astype("f4"))})
USER_VECTORS = pd.DataFrame({"user_id": [1, 2], "factors": list(RNG.normal(size=(2, 4)).astype("f4"))})
NEIGHBORS = pd.DataFrame({"item_id": [100, 100, 101], "neighbor": [105, 106, 100], "score": [0.5, 0.75, 1]})
EVENTS = pd.DataFrame({"user_id": [1, 1, 2], "item_id": [100, 101, 100]})
POPULAR = ITEMS.sort_values("viewCount", ascending=False, kind="stable")["item_id"].tolist()


def init(folder, *flags, **frames):
    for name, frame in frames.items():
        frame.to_parquet(folder / f"{name}.parquet")
    result = cli("init", folder, "-o", folder / "spec.yaml", *flags).passes()
    text = (folder / "spec.yaml").read_text()
    return yaml.safe_load(text), text, result.err


def recommended(folder, **columns):
    cli("build", folder / "spec.yaml", "--out", folder / "out").passes()
    return predict(folder / "out" / "model_repository", pa.table(columns))["item_ids"].to_pylist()


def nearest(vector):
    return IDS[np.argsort(-np.stack(ITEM_VECTORS["factors"]) @ vector)].tolist()


def test_vectors_of_users_and_items_rank_and_popularity_is_the_fallback(tmp_path):
    frames = {"user_factors": USER_VECTORS, "item_factors": ITEM_VECTORS, "items": ITEMS, "events": EVENTS}
    spec, text, _ = init(tmp_path, **frames, pairs=NEIGHBORS)
    assert list(spec["tables"]) == ["items", "user_factors"]
    assert '#   neighbors: "pairs.parquet"' in text or "#   neighbors: pairs.parquet" in text
    assert recommended(tmp_path, user_id=[2, 99]) == [nearest(USER_VECTORS["factors"][1])[:10], POPULAR[:10]]


def test_vectors_in_the_catalogue_give_similar_items(tmp_path):
    spec, text, _ = init(tmp_path, items=ITEMS.drop(columns="viewCount").merge(ITEM_VECTORS))
    assert "fallback" not in spec["top_k"]
    assert "# fallback: [popular]" in text
    expected = [item for item in nearest(ITEM_VECTORS["factors"][3]) if item != 103]
    assert recommended(tmp_path, item_id=[103]) == [expected[:10]]


def test_neighbours(tmp_path):
    init(tmp_path, items=ITEMS, pairs=NEIGHBORS)
    assert recommended(tmp_path, item_id=[100]) == [list(dict.fromkeys([106, 105, *POPULAR]))[:10]]


def test_a_catalogue_alone(tmp_path):
    ITEMS.rename(columns={"viewCount": "total views"}).to_csv(tmp_path / "shelf.csv", index=False)
    init(tmp_path)
    assert recommended(tmp_path, user_id=[7]) == [POPULAR[:10]]


@pytest.mark.parametrize(
    ("frames", "undecided", "comment"),
    [
        ({"items": ITEMS.assign(sales=1)}, "retrieve.sources", "one of viewCount, sales"),
        ({"items": ITEMS.rename(columns={"viewCount": "sales_rank"})}, "retrieve.sources", "one of price, sales_rank"),
        ({"a": ITEM_VECTORS, "b": USER_VECTORS.rename(columns={"user_id": "who"})}, "retrieve.item", "item_id, who"),
    ],
)
def test_what_the_files_do_not_prove_is_left_to_the_user(tmp_path, frames, undecided, comment):
    spec, text, said = init(tmp_path, **frames)
    assert spec["retrieve"]["sources"] is None
    assert comment in text
    assert f"{undecided}: " in said


def test_a_folder_without_a_table_is_refused(tmp_path):
    EVENTS.to_parquet(tmp_path / "events.parquet")
    cli("init", tmp_path, "-o", tmp_path / "spec.yaml").fails(2, "no table of items")
