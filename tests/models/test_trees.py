"""XGBoost and LightGBM, against their own predictions."""

import json
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
import yaml
from nvtabular import ops

import gen_ensemble
from gen_ensemble.models.trees import connect, copies
from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, cli, predict, try_build
from tests.support.fitting import fit, transform
from tests.support.retrieval import Shop

pytestmark = pytest.mark.graph
TREES = CASES / "trees"


def served(repository, rows, *flags):
    return np.array(predict(repository, pa.table(rows), *flags)["prediction"].to_pylist())


def case(name):
    model = json.loads((TREES / name / "model-spec.json").read_text())
    if name == "xgboost-categories":  # its file lacks the last of these
        model["categories"] = {"category": ["books", "toys", "tools", "garden", "音楽", "café"]}
    rows, expected = (pq.read_table(TREES / name / f"{file}.parquet") for file in ("input", "expected"))
    return (
        {"name": "trees", "model": model | {"path": str(TREES / name / model["path"])}},
        rows,
        expected["prediction"].to_pylist(),
    )


@pytest.mark.server
@pytest.mark.parametrize("name", sorted(path.name for path in TREES.iterdir()))
@pytest.mark.ci_cases(3)
def test_cases_in_process_and_through_triton(tmp_path, name):
    spec, rows, expected = case(name)
    repository = build(tmp_path, spec | {"serving": {"fuse": name == "lightgbm-ranker"}})
    np.testing.assert_allclose(served(repository, rows), expected, atol=1e-5, rtol=0)
    assert not list(repository.rglob("*.py"))
    with Server(repository) as server:
        np.testing.assert_allclose(served(repository, rows, "--url", server.http), expected, atol=1e-5, rtol=0)
        cli("verify", repository, "--url", server.http, "--spec", tmp_path / "spec.yaml").passes()


def training(rng, rows=600):
    def holes(values):
        return np.where(rng.random(rows) < 0.1, np.nan, values)

    frame = pd.DataFrame(
        {
            "wide": holes(rng.normal(size=rows) * 10.0 ** rng.integers(-3, 9, rows)),
            "close": 1.7e9 + rng.integers(0, 900, rows) / 3,
            "sparse": holes(rng.integers(-2, 3, rows) * rng.random(rows)),
            "code": holes(rng.integers(0, 40, rows)),
        }
    )
    signal = (
        np.sign(frame["wide"].fillna(3))
        + (frame["close"] % 100) / 50
        + frame["sparse"].fillna(-2)
        + frame["code"].fillna(1) % 3
    )
    return frame, (signal + rng.normal(size=rows) / 3).to_numpy()


def labels(objective, signal):
    if objective.startswith(("multi", "rank", "lambda")):
        return np.digitize(signal, [1, 2.5])
    if objective.startswith(("binary", "cross", "reg:logistic")):
        return signal > 2
    return np.exp(signal / 3) if objective.split(":")[-1] in ("poisson", "gamma", "tweedie", "cox") else signal * 1000


def around(rng, frame, thresholds, dtype):
    """Each threshold and its neighbours, in both precisions, among what is missing, tiny, infinite or no code."""
    odd = [np.nan, 0.0, -0.0, 1e-35, -1e-35, 1.0000000180025095e-35, -1.0000000180025095e-35, 2e-35, np.inf, -np.inf]
    pools = {"code": [*range(45), -1, -0.5, 2.5, 1e6, 2.0**24, 1e12, np.nan, np.inf, -np.inf]}
    for name in frame.columns.drop("code"):
        at = np.array(thresholds.get(name, [0]), dtype)
        pools[name] = [
            *odd,
            *at,
            *(
                one
                for way in (-np.inf, np.inf)
                for kind in (dtype, float)
                for one in np.nextafter(at.astype(kind), kind(way))
            ),
        ]
    rows = 3 * max(map(len, pools.values()))
    return pd.DataFrame({name: rng.permutation(np.resize(np.array(pools[name], float), rows)) for name in frame})


XGBOOST = [
    {"objective": "binary:logistic"},
    {"objective": "binary:logitraw", "base_score": 0.3},
    {"objective": "binary:hinge"},
    {"objective": "reg:squarederror", "booster": "dart", "rate_drop": 0.4},
    {"objective": "reg:absoluteerror", "num_parallel_tree": 3, "subsample": 0.7},
    {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.8]},
    {"objective": "reg:logistic", "max_cat_to_onehot": 99},
    {"objective": "count:poisson"},
    {"objective": "reg:gamma", "grow_policy": "lossguide", "max_depth": 0, "max_leaves": 30},
    {"objective": "reg:tweedie", "tree_method": "approx", "gamma": 3},
    {"objective": "survival:cox"},
    {"objective": "multi:softprob", "num_class": 3},
    {"objective": "multi:softmax", "num_class": 3, "num_parallel_tree": 2},
    {"objective": "rank:ndcg"},
]
LIGHTGBM = [
    {"objective": "binary", "sigmoid": 0.7},
    {"objective": "binary", "zero_as_missing": True},
    {"objective": "regression", "use_missing": False},
    {"objective": "regression", "reg_sqrt": True, "boosting": "dart"},
    {"objective": "regression_l1", "boosting": "rf", "bagging_fraction": 0.6, "bagging_freq": 1},
    {"objective": "multiclass", "num_class": 3, "boosting": "rf", "bagging_fraction": 0.6, "bagging_freq": 1},
    {"objective": "multiclassova", "num_class": 3, "max_cat_to_onehot": 99},
    {"objective": "poisson"},
    {"objective": "tweedie", "min_gain_to_split": 1e9},
    {"objective": "cross_entropy"},
    {"objective": "cross_entropy_lambda"},
    {"objective": "lambdarank"},
]


@pytest.fixture
def unaided(monkeypatch):
    """So that the build's own check against the library cannot be what passes or fails."""
    monkeypatch.setattr(connect, "_check", lambda *_: None)
    monkeypatch.setattr(copies, "_MOST_SETS", 8)  # and the others are searched


@pytest.mark.parametrize("seed", range(len(XGBOOST)), ids=lambda seed: XGBOOST[seed]["objective"])
def test_xgboost_at_and_beside_each_threshold(tmp_path, unaided, seed):
    rng, settings = np.random.default_rng(seed), XGBOOST[seed]
    frame, signal = training(rng)
    data = xgboost.DMatrix(
        frame.to_numpy(),
        labels(settings["objective"], signal),
        feature_names=list(frame),
        feature_types=list("qqqc"),
        enable_categorical=True,
    )
    if "rank" in settings["objective"]:
        data.set_group([60] * 10)
    booster = xgboost.train({"max_depth": 5, "seed": seed, "nthread": 1, **settings}, data, 8)
    booster.save_model(path := tmp_path / ["model.json", "model.ubj"][seed % 2])
    thresholds = {}
    for tree in (model := json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]).get("gbtree", model)[
        "model"
    ]["trees"]:
        for left, feature, value in zip(
            tree["left_children"], tree["split_indices"], tree["split_conditions"], strict=True
        ):
            thresholds.setdefault(frame.columns[feature] if left > 0 else None, []).append(value)
    rows = around(rng, frame, thresholds, np.float32)
    repository = build(tmp_path, {"name": "trees", "model": {"framework": "xgboost", "path": path.name}})
    np.testing.assert_allclose(
        served(repository, rows),
        booster.inplace_predict(rows.to_numpy()),
        rtol=2e-6,
        atol=1e-6 * abs(data.get_label()).max(),
    )


@pytest.mark.parametrize("seed", range(len(LIGHTGBM)), ids=lambda seed: LIGHTGBM[seed]["objective"])
def test_lightgbm_at_and_beside_each_threshold(tmp_path, unaided, seed):
    rng, settings = np.random.default_rng(seed), LIGHTGBM[seed]
    frame, signal = training(rng)
    data = lightgbm.Dataset(frame, labels(settings["objective"], signal), group=[60] * 10, categorical_feature=["code"])
    booster = lightgbm.train(
        {"min_data_in_leaf": 5, "min_data_per_group": 5, "cat_smooth": 1, "verbose": -1, "num_threads": 1, **settings},
        data,
        8,
    )
    booster.save_model(tmp_path / "model.txt")
    splits = booster.trees_to_dataframe().query("decision_type == '<='")
    rows = around(rng, frame, splits.groupby("split_feature")["threshold"].agg(list).to_dict(), float)
    repository = build(tmp_path, {"name": "trees", "model": {"framework": "lightgbm", "path": "model.txt"}})
    np.testing.assert_allclose(served(repository, rows), booster.predict(rows), rtol=1e-6, atol=1e-6)
    if settings["objective"].startswith("regression"):
        np.testing.assert_allclose(served(repository, rows), booster.predict(rows), rtol=0, atol=1e-6)


def shoppers(cities, rows=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "unit price": rng.random(rows),
            "city": pd.Categorical(rng.choice(cities, rows)),
            "store": pd.Categorical(rng.choice([700, 30, 2**40], rows)),
            "member": rng.random(rows) < 0.5,
        }
    )
    return frame, frame["unit price"] + frame["city"].cat.codes % 3 + (frame["store"] == 30) + frame["member"]


def as_sent(frame):
    return frame.astype({"city": object, "store": "int64"})


def save(folder, estimator):
    library = type(estimator).__module__.partition(".")[0]
    path = folder / {"xgboost": "model.json", "lightgbm": "model.txt"}[library]
    getattr(estimator, "booster_", estimator).save_model(path)
    return {"name": "trees", "model": {"framework": library, "path": path.name}}


ESTIMATORS = {
    "xgboost": lambda **more: xgboost.XGBRegressor(n_estimators=6, enable_categorical=True, n_jobs=1, **more),
    "lightgbm": lambda **more: lightgbm.LGBMRegressor(
        n_estimators=6, verbose=-1, min_data_per_group=5, n_jobs=1, **more
    ),
}


@pytest.mark.parametrize("library", ESTIMATORS)
def test_scikit_learn_estimators_on_categories_are_drafted_and_take_raw_columns(tmp_path, monkeypatch, library):
    frame, target = shoppers(["oslo", "lima", "", "kyiv"])
    estimator = ESTIMATORS[library]().fit(frame, target)
    save(tmp_path, estimator)
    pq.write_table(pa.table(as_sent(frame)), tmp_path / "rows.parquet")
    monkeypatch.chdir(tmp_path)
    cli("init", ".").passes()
    spec = yaml.safe_load((tmp_path / "spec.yaml").read_text()) | {"sample": "rows.parquet"}
    assert spec["model"]["framework"] == library
    np.testing.assert_allclose(served(build(tmp_path, spec), as_sent(frame)), estimator.predict(frame), atol=1e-5)


def test_an_ordered_category_is_found_among_lightgbm_s_numbers(tmp_path):
    frame, target = shoppers(["s", "m", "l"])
    frame["city"] = frame["city"].cat.reorder_categories(["s", "m", "l"], ordered=True)
    estimator = ESTIMATORS["lightgbm"]().fit(frame := frame.rename(columns={"unit price": "price"}), target)
    spec = save(tmp_path, estimator)
    try_build(tmp_path, spec).fails(2, "model.categories", "not their columns", "city, store or store, member")
    repository = build(tmp_path, spec | {"inputs": {"city": {"dtype": "string"}}})
    np.testing.assert_allclose(served(repository, as_sent(frame)), estimator.predict(frame), atol=1e-6)


@pytest.mark.newest
def test_categories_that_xgboost_cut_off_are_asked_for_and_checked(tmp_path):
    frame, target = shoppers(["oslo", "東京", "京都", "大阪", "奈良"])
    estimator = ESTIMATORS["xgboost"]().fit(frame, target)
    spec, cities = save(tmp_path, estimator), frame["city"].cat.categories.tolist()
    try_build(tmp_path, spec).fails(2, "model.categories", "the file lacks", "city")
    spec["model"]["categories"] = {"city": cities[::-1]}
    try_build(tmp_path, spec).fails(2, "model.categories.city", "'oslo'")
    spec["model"]["categories"] = {"city": cities}
    np.testing.assert_allclose(served(build(tmp_path, spec), as_sent(frame)), estimator.predict(frame), atol=1e-5)


@pytest.mark.newest
def test_an_unknown_text_is_never_taken_for_a_cut_off_category(tmp_path):
    cities = ["lima", "oslo", "東京"]
    frame = pd.DataFrame({"city": pd.Categorical([*cities, None] * 50, cities)})
    estimator = ESTIMATORS["xgboost"]().fit(frame, [0, 1, 2, 9] * 50)
    spec = save(tmp_path, estimator)
    try_build(tmp_path, spec).fails(2, "model.categories", "lacks 1 of the 3 values of city")
    spec["model"]["categories"] = {"city": cities}
    repository = build(tmp_path, spec)
    tokyo, missing = estimator.predict(frame[2:4])
    np.testing.assert_allclose(served(repository, {"city": ["東京", "NY"]}), [tokyo, missing], atol=1e-6)


@pytest.mark.parametrize(
    "path", sorted(CASES.glob("xgboost-versions/*/*.case")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_file_means_what_it_did_to_the_xgboost_that_saved_it(tmp_path, path):
    frozen = json.loads(path.read_bytes())
    model = frozen["model"] | {"path": str(path.with_name(frozen["model"]["path"]))}
    repository = build(tmp_path, {"name": "trees", "model": model})
    np.testing.assert_allclose(served(repository, frozen["rows"]), frozen["expected"], atol=2e-6)


@pytest.mark.newest
def test_numbers_are_not_taken_for_codes_where_an_old_file_cannot_tell(tmp_path):
    folder = CASES / "xgboost-versions" / "2.1.4"
    frozen = json.loads((folder / "stores.case").read_bytes())
    spec = {"name": "trees", "model": {"framework": "xgboost", "path": str(folder / "stores.ubj")}}
    try_build(tmp_path, spec).fails(2, "model.categories", "the codes of store are unknown")
    spec["model"]["categories"] = {"store": "codes"}
    codes = pd.Categorical(frozen["rows"]["store"]).codes
    np.testing.assert_allclose(served(build(tmp_path, spec), {"store": codes}), frozen["expected"], atol=1e-6)


@pytest.mark.newest
def test_lightgbm_takes_the_columns_whose_spaces_it_saved_as_underscores(tmp_path):
    frame, target = shoppers(["oslo", "lima", "kyiv"])
    names = {"city": "home city"}
    estimator = ESTIMATORS["lightgbm"]().fit(frame.rename(columns=names), target)
    spec = save(tmp_path, estimator)
    spec["model"]["categories"] = {"home city": ["kyiv", "lima", "oslo"]}
    repository = build(tmp_path, spec)
    expected = estimator.predict(frame.rename(columns=names))
    rows = as_sent(frame).rename(columns=names)
    np.testing.assert_allclose(served(repository, rows), expected, atol=1e-6)
    np.testing.assert_allclose(gen_ensemble.load(repository).predict(rows)["prediction"], expected, atol=1e-6)


@pytest.mark.newest
@pytest.mark.parametrize("label", [0, 1])
def test_a_logistic_model_that_met_one_label(tmp_path, unaided, label):
    frame = shoppers(["oslo"])[0][["unit price"]]
    booster = xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(frame, [label] * len(frame)), 2)
    repository = build(tmp_path, save(tmp_path, booster))
    np.testing.assert_allclose(served(repository, frame), booster.inplace_predict(frame), rtol=5e-7, atol=0)


def test_a_merlin_folder_behind_a_workflow(tmp_path):
    frame, target = shoppers(["oslo", "lima", "kyiv"])
    frame = as_sent(frame).drop(columns="member")
    workflow = fit(tmp_path, (["city", "store"] >> ops.Categorify()) + (["unit price"] >> ops.Normalize()), frame)
    features = transform(workflow, frame).to_pandas()
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(features, target), 5)
    (tmp_path / "ranker").mkdir()
    booster.save_model(tmp_path / "ranker" / "model.json")
    repository = build(
        tmp_path,
        {"name": "trees", "workflow": {"path": "workflow"}, "model": {"framework": "xgboost", "path": "ranker"}},
    )
    np.testing.assert_allclose(served(repository, frame), booster.inplace_predict(features), atol=1e-5)
    report = cli("verify", repository).passes().out
    assert "against xgboost itself" in report
    assert "in xgboost itself" not in report


@pytest.mark.parametrize("library", ESTIMATORS)
def test_trees_rank_what_is_retrieved(tmp_path, library):
    shop = Shop(tmp_path, np.random.default_rng(0))
    pairs = pd.concat([shop.pairs(number)[0].assign(row=number) for number in range(len(shop.sent))], ignore_index=True)
    features = pairs[["shelf", "price", "rating", "budget", "mood"]].astype({"shelf": "category"})
    estimator = ESTIMATORS[library]().fit(features, np.random.default_rng(0).normal(size=len(pairs)))
    spec = shop.spec({"offered": {"column": "offers"}}) | {
        "model": save(tmp_path, estimator)["model"],
        "serving": {"fuse": library == "xgboost"},
    }
    pairs["score"] = estimator.predict(features)
    for number, result in enumerate(predict(build(tmp_path, spec), pa.table(shop.sent)).to_pylist()):
        own = pairs[(pairs["row"] == number) & pairs["item"].isin(shop.sent["offers"][number])]
        np.testing.assert_allclose(result["scores"], own["score"].nlargest(4), atol=1e-6)
        np.testing.assert_allclose(result["scores"], own.set_index("item")["score"][result["item_ids"]], atol=1e-6)


@pytest.mark.newest
def test_early_stopping_asks_which_rounds(tmp_path):
    spec, rows, best = case("xgboost-early-stopping")
    try_build(tmp_path, spec, "--set", "model.iterations=").fails(2, "model.iterations", "`best`", "`all`")
    everything = xgboost.Booster(model_file=spec["model"]["path"]).inplace_predict(rows.to_pandas().to_numpy())
    assert not np.allclose(everything, best, atol=1e-4)
    np.testing.assert_allclose(
        served(build(tmp_path, spec, "--set", "model.iterations=all"), rows), everything, atol=1e-5
    )
    try_build(tmp_path, spec, "--set", "model.inputs={}").fails(2, "no names for its 5 features")
    try_build(
        tmp_path, case("xgboost-classes")[0], "--set", "model.inputs.features=[price, age, stock, brand, since]"
    ).fails(2, "other places")


@pytest.mark.newest
def test_what_cannot_be_served_is_named(tmp_path):
    frame, target = shoppers(["oslo", "lima"])
    numbers = frame[["unit price"]]
    spec = save(tmp_path, ESTIMATORS["lightgbm"](linear_tree=True).fit(numbers, target))
    try_build(tmp_path, spec).fails(1, "linear leaves")
    try_build(
        tmp_path, save(tmp_path, xgboost.XGBRegressor(n_estimators=2, booster="gblinear").fit(numbers, target))
    ).fails(1, "gblinear")
    vectors = ESTIMATORS["xgboost"](multi_strategy="multi_output_tree").fit(numbers, np.c_[target, -target])
    try_build(tmp_path, save(tmp_path, vectors)).fails(1, "multi_output_tree")
    codes = ESTIMATORS["xgboost"]().fit(frame.assign(city=frame["city"].cat.codes), target)
    try_build(tmp_path, save(tmp_path, codes) | {"inputs": {"city": {"dtype": "string"}}}).fails(
        2, "lacks its categories"
    )
    for name, line in (("model.json", "save_model"), ("model.txt", "booster.save_model")):
        model = {"framework": "xgboost" if name.endswith("json") else "lightgbm", "path": name}
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:900])
        try_build(tmp_path, {"name": "trees", "model": model}).fails(1, name, line)
        (tmp_path / name).write_bytes(pickle.dumps(codes))
        try_build(tmp_path, {"name": "trees", "model": model}).fails(1, "pickle", "XGBoost", "save_model")


@pytest.mark.newest
def test_the_build_holds_the_conversion_against_the_library(tmp_path, monkeypatch):
    monkeypatch.setattr("gen_ensemble.models.trees.xgboost_file._base", lambda score, *_: score)
    try_build(tmp_path, case("xgboost-categories")[0]).fails(1, "does not give the installed library's predictions")
