"""A model is served the columns that it was trained on, or the build says why it would not be."""

import collections

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
import yaml
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, LabelEncoder, OneHotEncoder

import gen_ensemble
from tests.support import build, cli, try_build

_RANDOM = np.random.default_rng(0)
ITEMS = pd.DataFrame(
    {"item": np.arange(60) + 100, "price": _RANDOM.uniform(3, 200, 60).round(2), "views": _RANDOM.permutation(60)}
)
USERS = pd.DataFrame(
    {
        "user": range(12),
        "city": ["oslo", "lima", "bern"] * 4,
        "history": [list(_RANDOM.choice(ITEMS["item"], 4, replace=False)) for _ in range(12)],
    }
)
RECOMMENDER = {
    "name": "shop",
    "tables": {"users": {"path": "users.parquet", "key": "user"}, "items": {"path": "items.parquet", "key": "item"}},
    "retrieve": {"item": "item", "sources": {"popular": {"sort": "views", "k": 60}}},
    "top_k": {"k": 60, "over": "candidates"},
}


@pytest.fixture
def folder(tmp_path):
    ITEMS.to_parquet(tmp_path / "items.parquet")
    USERS.to_parquet(tmp_path / "users.parquet")
    return tmp_path


def candidates(folder, spec):
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    result = cli("candidates", folder / "spec.yaml", folder / "users.parquet", "-o", folder / "train.parquet").passes()
    return pd.read_parquet(folder / "train.parquet"), result.err


def fit_trees(framework, folder, features, labels):
    """Returns the model and its section of a spec."""
    if framework == "lightgbm":
        model = lightgbm.LGBMRegressor(n_estimators=10, min_child_samples=2, verbose=-1).fit(features, labels)
        model.booster_.save_model(folder / "ranker.json")
    else:
        quiet = {"verbose": 0, "allow_writing_files": False} if framework == "catboost" else {}
        regressor = catboost.CatBoostRegressor if framework == "catboost" else xgboost.XGBRegressor
        model = regressor(n_estimators=10, **quiet).fit(features, labels)
        model.save_model(str(folder / "ranker.json"))
    return model, {"framework": framework, "path": "ranker.json"}


def scores_by_item(folder, spec, user=0):
    (result,) = gen_ensemble.load(build(folder, spec)).predict([{"user": user}]).to_pylist()
    return dict(zip(result["item_ids"], result["scores"], strict=True))


def exported(folder, model, **arguments):
    return yaml.safe_load(gen_ensemble.export(folder, model, **arguments).read_text())


def answers(folder, spec, rows):
    return np.ravel(gen_ensemble.load(build(folder, spec)).predict(rows).column(0).to_pylist())


def network(width):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(width, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))


def scores_of(model, matrix):
    return model(torch.tensor(matrix).float()).detach().numpy().ravel()


@pytest.mark.parametrize("framework", ["lightgbm", "xgboost", "catboost"])
def test_trees_that_were_trained_on_a_raw_column_are_not_served_an_encoded_one(folder, framework):
    spec = RECOMMENDER | {"encoders": {"price": "(x - 100) / 50"}, "keep": ["price", "views"]}
    rows, notes = candidates(folder, spec)
    assert "The file holds price raw" in notes
    raw = rows[["price", "views"]]
    model, section = fit_trees(framework, folder, raw, np.sqrt(rows["price"]))
    try_build(folder, spec | {"model": section}).fails(2, "raw values of price", "[raw_price, views]")
    advised = {"features": {"raw_price": "price"}, "model": section | {"inputs": {"features": ["raw_price", "views"]}}}
    expected = dict(zip(rows["item"], model.predict(raw), strict=True))
    assert scores_by_item(folder, spec | advised) == pytest.approx(expected, rel=1e-5)

    encoded = raw.assign(price=(raw["price"] - 100) / 50)
    model, section = fit_trees(framework, folder, encoded, np.sqrt(rows["price"]))
    expected = dict(zip(rows["item"], model.predict(encoded), strict=True))
    assert scores_by_item(folder, spec | {"model": section}) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("oldest", [0.1, 3, 50])
def test_a_narrow_slice_of_the_training_rows_does_not_make_trees_look_wrong(folder, oldest):
    ages = np.linspace(0, 1000, 2000)
    model, section = fit_trees("lightgbm", folder, pd.DataFrame({"age": ages / 1000}), np.sqrt(ages))
    newest = pd.DataFrame({"age": np.linspace(0, oldest, 200)})
    newest.to_parquet(folder / "newest.parquet")
    spec = {"name": "m", "sample": "newest.parquet", "encoders": {"age": "x / 1000"}, "model": section}
    assert answers(folder, spec, newest) == pytest.approx(model.predict(newest / 1000))


def test_trees_that_split_a_raw_column_in_one_place_only_are_refused_too(folder):
    prices = pd.DataFrame({"unit price": np.linspace(0, 1000, 500)})
    prices.to_parquet(folder / "prices.parquet")
    model, section = fit_trees("xgboost", folder, prices, prices["unit price"].clip(500, 550))
    spec = {"name": "m", "sample": "prices.parquet", "encoders": {"unit price": "x / 1000"}, "model": section}
    try_build(folder, spec).fails(2, "raw_unit price: df['unit price']")
    section["inputs"] = {"features": ["raw_unit price"]}
    advised = spec | {"features": {"raw_unit price": "df['unit price']"}}
    assert answers(folder, advised, prices) == pytest.approx(model.predict(prices))


def test_trees_are_not_judged_by_made_up_values_and_their_training_file_may_be_the_sample(folder):
    spec = RECOMMENDER | {"features": {"reciprocal_rank": "1 / popular_rank"}, "keep": ["user"]}
    rows, _ = candidates(folder, spec)
    encoded = rows[["reciprocal_rank"]].assign(popular_similarity=rows["popular_similarity"] / 15)
    model, section = fit_trees("lightgbm", folder, encoded, np.sin(encoded["popular_similarity"]))
    spec |= {"encoders": {"popular_similarity": "x / 15"}, "model": section, "sample": "train.parquet"}
    expected = dict(zip(rows["item"], model.predict(encoded), strict=True))
    assert scores_by_item(folder, spec) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("formula", ["price * 2", "price * (user + 2)"])
def test_a_feature_that_was_trained_on_raw_is_noticed_too(folder, formula):
    USERS[["user"]].to_parquet(folder / "sample.parquet")
    spec = RECOMMENDER | {"features": {"cost": formula}, "encoders": {"cost": "x / 5000"}, "sample": "sample.parquet"}
    rows, _ = candidates(folder, spec)
    _, section = fit_trees("lightgbm", folder, rows[["cost"]], np.log(rows["cost"]))
    try_build(folder, spec | {"model": section}).fails(2, "raw values of cost")


def test_adding_the_ranker_does_not_change_its_candidates(folder):
    sources = {"popular": {"sort": "views", "k": 20}, "again": {"column": "history"}}
    retrieve = {"item": "item", "sources": sources, "shortlist": {"score": "price", "k": 5}}
    spec = RECOMMENDER | {"retrieve": retrieve}
    before, _ = candidates(folder, spec)
    _, section = fit_trees("lightgbm", folder, before[["shortlist_rank"]], before["shortlist_rank"])
    assert before.groupby("row_index").size().tolist() == [5] * len(USERS)
    assert scores_by_item(folder, spec | {"model": section}).keys() == set(before["item"][before["row_index"] == 0])


def test_a_feature_may_not_read_an_output_that_two_models_give(folder):
    _, section = fit_trees("lightgbm", folder, ITEMS[["price"]], ITEMS["price"])
    retrieve = RECOMMENDER["retrieve"] | {"shortlist": {"model": section, "k": 5}}
    spec = RECOMMENDER | {"retrieve": retrieve, "model": section, "features": {"worth": "prediction * price"}}
    try_build(folder, spec | {"keep": ["worth"]}).fails(2, "features.worth", "both give prediction")


def test_categories_of_float32_match_a_text_files_decimals(folder):
    rows = pd.DataFrame({"item": range(30), "size": np.float32([0.1, 0.2, 1.7] * 10)})
    rows.to_csv(folder / "sizes.csv", index=False)
    one_hot = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["size"]))
    model = make_pipeline(one_hot, Ridge()).fit(rows[["size"]], [1, 5, 20] * 10)
    spec = exported(folder / "served", model, rows=rows)
    spec |= {"tables": {"sizes": {"path": "../sizes.csv", "key": "item"}}, "keep": ["size"]}
    assert answers(folder / "served", spec, rows[["item"]]) == pytest.approx(model.predict(rows[["size"]]))


def test_a_null_is_in_no_bin(tmp_path):
    rows = pd.DataFrame({"age": np.arange(20.0, 60)})
    bins = KBinsDiscretizer(4, encode="ordinal").fit(rows)
    model = network(1)
    spec = exported(
        tmp_path, model, rows=rows, inputs=torch.tensor(bins.transform(rows)).float(), encoders={"age": bins}
    )
    served = answers(tmp_path, spec, [{"age": None}, {"age": 99.0}])
    assert served == pytest.approx([np.nan, *scores_of(model, [[3]])], nan_ok=True)


def test_a_stranger_to_a_one_hot_encoder_gets_the_fallback(folder):
    pairs = USERS[["user", "city"]].merge(ITEMS[["item", "price"]], how="cross")[::7]
    one_hot = OneHotEncoder(sparse_output=False).fit(pairs[["city"]])
    inputs = torch.tensor(np.c_[one_hot.transform(pairs[["city"]]), pairs["price"]]).float()
    spec = exported(folder / "served", network(4), rows=pairs, inputs=inputs, encoders={"city": one_hot})
    with pytest.raises(gen_ensemble.Error, match="does not know"):
        answers(folder / "served", spec, [{"city": "rome", "price": 1.0}])

    sources = {"dear": {"sort": "price", "k": 3}, "popular": {"sort": "views", "k": 3}}
    spec |= {
        "tables": {name: table | {"path": f"../{table['path']}"} for name, table in RECOMMENDER["tables"].items()},
        "retrieve": {"item": "item", "sources": sources},
        "top_k": {"k": 3, "over": "candidates", "fallback": ["popular"]},
    }
    assert set(scores_by_item(folder / "served", spec)) == set(ITEMS.nlargest(3, "price")["item"])
    assert list(scores_by_item(folder / "served", spec, user=99)) == ITEMS.nlargest(3, "views")["item"].tolist()


def test_a_defaultdict_keeps_its_default_after_it_has_been_asked_for_a_stranger(tmp_path):
    rows = pd.DataFrame({"brand": list("abcabcz")})
    codes = collections.defaultdict(int, a=1, b=2, c=3)
    model = network(1)
    inputs = torch.tensor([[codes[brand]] for brand in rows["brand"]]).float()
    spec = exported(tmp_path, model, rows=rows, inputs=inputs, encoders={"brand": codes})
    assert answers(tmp_path, spec, [{"brand": "q"}, {"brand": "z"}]) == pytest.approx(scores_of(model, [[0], [0]]))


class NextItem(torch.nn.Module):
    """Its inputs leave 0 for padding, and its outputs do not."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(len(ITEMS) + 1, 4)
        self.score = torch.nn.Linear(4, len(ITEMS))

    def forward(self, history):
        return self.score(self.embed(history).sum(1))


def test_scores_need_not_be_shifted_like_the_inputs(tmp_path):
    torch.manual_seed(0)
    model = NextItem()
    encoder = LabelEncoder().fit(ITEMS["item"])
    inputs = torch.tensor([[0, *(encoder.transform(history) + 1)] for history in USERS["history"]])
    arguments = {"inputs": inputs, "encoders": {("item", "history"): encoder}, "truncate": "keep_last"}
    spec = exported(tmp_path, model, rows=USERS[["history"]], **arguments)
    spec["top_k"] = {"k": 1, "over": "catalog", "item": "item"}
    served = gen_ensemble.load(build(tmp_path, spec)).predict(USERS[["history"]])["item_ids"].to_pylist()
    assert np.ravel(served).tolist() == encoder.inverse_transform(model(inputs).argmax(1)).tolist()


def test_trees_take_the_negative_code_of_a_null_category(tmp_path):
    rows = pd.DataFrame({"brand": ["a", "b", None, "c"] * 5, "price": np.arange(20.0)})
    category = rows["brand"].astype("category")
    matrix = np.c_[category.cat.codes, rows["price"]]
    model, _ = fit_trees("lightgbm", tmp_path, matrix, matrix[:, 0])
    spec = exported(tmp_path / "served", model, rows=rows, inputs=matrix, encoders={"brand": category})
    served = answers(tmp_path / "served", spec, [{"brand": None, "price": 1.0}, {"brand": "new", "price": 1.0}])
    assert served == pytest.approx(model.predict([[-1, 1.0]] * 2))
