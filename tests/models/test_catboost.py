"""CatBoost, against its own predictions."""

import dataclasses
import json
import sys

import catboost
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from gen_ensemble.models.catboost import connect
from gen_ensemble.runtime.server import Server
from tests.support import build, cli, contents, predict, try_build

pytestmark = pytest.mark.graph
CATEGORIES = ["item", "city", "plan", "member"]
CITIES = ["lima", "oslo", "東京", "São Paulo", "", "a city with a name of more than sixteen bytes", "🙂"]
QUIET = {"verbose": 0, "thread_count": 1, "allow_writing_files": False, "random_seed": 0}


def visits(seed, rows=600, items=30, cities=CITIES):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "price": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)),
            "item": (rng.integers(0, items, rows) - 3) * 10**15,
            "city": rng.choice(cities, rows).astype(object),
            "age": rng.integers(18, 70, rows),
            "plan": rng.choice(["free", "paid", "trial"], rows).astype(object),
            "member": rng.random(rows) < 0.5,
        }
    )


TRAINING = visits(0)
_CITY = TRAINING["city"].map(CITIES.index)
SIGNAL = (
    (TRAINING["item"] // 10**15 + _CITY) % 3
    + (TRAINING["price"].fillna(2) > 0) * (_CITY % 2) * 2
    + (TRAINING["member"] ^ (_CITY > 3))
    + (TRAINING["plan"] == "paid")
    + TRAINING["age"] / 50
).to_numpy()
CLICKED = SIGNAL > 3.2
GRADE = np.digitize(SIGNAL, [2.5, 4])


def fitted(kind=catboost.CatBoostClassifier, label=CLICKED, frame=TRAINING, fit=None, **settings):
    categories = [name for name in CATEGORIES if name in frame]
    model = kind(**{"iterations": 25, "depth": 4, "border_count": 16, **QUIET, **settings})
    return model.fit(frame, label, **{"cat_features": categories, **(fit or {})})


def requests(model):
    """Known and unseen categories, with prices that are missing, infinite, or at and beside each border."""
    rows = visits(1, 1500, 36, [*CITIES, "Oslo", "oslo ", "京都"])
    borders = np.array(model.get_borders().get(0) or [0], np.float32)
    beside = [np.nextafter(borders, np.float32(way)) for way in (-np.inf, np.inf)]
    pool = np.concatenate([borders, *beside, borders.astype(float) + 1e-12, [np.nan, np.inf, -np.inf, 1e300]])
    return rows.assign(price=np.resize(pool, len(rows)))


def expected(model, rows):
    if not isinstance(model, catboost.CatBoostClassifier):
        return model.predict(rows).reshape(len(rows), -1)
    probabilities = model.predict_proba(rows)
    return probabilities[:, 1:] if model.predict(rows, "RawFormulaVal").ndim == 1 else probabilities


def spec_of(folder, model, rows=None, form="cbm", **extra):
    folder.mkdir(exist_ok=True)
    model.save_model(folder / f"model.{form}", format=form)
    if rows is not None:
        pq.write_table(pa.table(rows[:20]), folder / "sample.parquet")
        extra["sample"] = "sample.parquet"
    return {"name": "clicks", "model": {"framework": "catboost", "path": f"model.{form}"}, **extra}


def served(repository, rows, *flags):
    results = predict(repository, pa.table(rows), *flags)["prediction"].to_pylist()
    return np.array(results).reshape(len(results), -1)


def assert_agrees(folder, model, rows, form="cbm", tolerance=1e-12):
    repository = build(folder, spec_of(folder, model, rows, form))
    np.testing.assert_allclose(served(repository, rows), expected(model, rows), rtol=tolerance, atol=tolerance)


def ctrs(*descriptions):
    return {"simple_ctr": list(descriptions), "combinations_ctr": list(descriptions)}


def scaled():
    model = fitted(catboost.CatBoostRegressor, SIGNAL)
    model.set_scale_and_bias(-2.5, [40])
    return model


Regressor = catboost.CatBoostRegressor
MODELS = {
    "classifier": lambda: fitted(max_ctr_complexity=4, depth=6, model_size_reg=0),
    "one-hot": lambda: fitted(one_hot_max_size=40, nan_mode="Max"),
    "multiclass": lambda: fitted(label=np.array(["low", "mid", "high"])[GRADE], max_ctr_complexity=3),
    "buckets": lambda: fitted(Regressor, SIGNAL, nan_mode="Max", max_ctr_complexity=3, **ctrs("Buckets:TargetBorderCount=3:Prior=0.3")),
    "means": lambda: fitted(Regressor, SIGNAL, **ctrs("BinarizedTargetMeanValue:TargetBorderCount=7:CtrBorderCount=255")),
    "counters": lambda: fitted(ctr_leaf_count_limit=9, counter_calc_method="Full", fit={"eval_set": (visits(2, items=36), CLICKED), "use_best_model": False}, **ctrs("Counter", "Borders")),
    "scale-and-bias": scaled,
    "ranker": lambda: fitted(catboost.CatBoostRanker, GRADE, fit={"group_id": np.arange(600) // 10}),
    "depthwise": lambda: fitted(Regressor, SIGNAL * 1000, grow_policy="Depthwise", nan_mode="Max"),
    "lossguide": lambda: fitted(label=GRADE, grow_policy="Lossguide", max_leaves=9, depth=8),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.ci_cases(5, older=2)
def test_known_and_unseen_categories_in_both_formats(tmp_path, name):
    model = MODELS[name]()
    # The operator for trees that are not symmetric gives float32.
    tolerance = 1e-6 if name in ("depthwise", "lossguide") else 1e-12
    for form in ("cbm", "json"):
        assert_agrees(tmp_path / form, model, requests(model), form, tolerance)


def test_the_first_model_has_every_kind_of_combination(tmp_path):
    MODELS["classifier"]().save_model(tmp_path / "model.json", format="json")
    found = json.loads((tmp_path / "model.json").read_text())["features_info"]["ctrs"]
    kinds = {element["combination_element"] for ctr in found for element in ctr["elements"]}
    assert kinds == {"cat_feature_value", "float_feature", "cat_feature_exact_value"}


@pytest.mark.newest
def test_the_ctrs_that_only_a_gpu_trains(tmp_path):
    """They are stored as two of the CPU's are, so a model is given their names, and a prior that only a GPU allows."""
    trained = fitted(Regressor, SIGNAL, **ctrs("BinarizedTargetMeanValue", "Counter"))
    trained.save_model(tmp_path / "cpu.json", format="json")
    document = json.loads((tmp_path / "cpu.json").read_text())
    assert {ctr["ctr_type"] for ctr in document["features_info"]["ctrs"]} == {"BinarizedTargetMeanValue", "Counter"}
    for ctr in document["features_info"]["ctrs"]:
        ctr["prior_denomerator"] = 2.5
    text = json.dumps(document | {"model_info": {}})
    (tmp_path / "gpu.json").write_text(text.replace("BinarizedTarget", "FloatTarget").replace("Counter", "FeatureFreq"))
    model = catboost.CatBoost().load_model(tmp_path / "gpu.json", "json")
    assert_agrees(tmp_path, model, visits(1, 300, 36))


FEW = TRAINING[["price", "age"]]
LOSSES = {
    "one-vs-all": lambda: fitted(label=GRADE, frame=FEW, loss_function="MultiClassOneVsAll"),
    "two-of-multiclass": lambda: fitted(frame=FEW, loss_function="MultiClass"),
    "absent-classes": lambda: fitted(label=GRADE * 2, frame=FEW, loss_function="MultiClass", classes_count=6),
    "named-classes": lambda: fitted(label=np.array(["a", "b", "c"])[GRADE], frame=FEW, class_names=["c", "z", "a", "b"]),
    "gaps-in-labels": lambda: fitted(label=GRADE * 5.0 + 2, frame=FEW),
    "multilabel": lambda: fitted(label=np.c_[CLICKED, GRADE == 1].astype(int), frame=FEW, loss_function="MultiLogloss"),
    "cross-entropy": lambda: fitted(label=SIGNAL / 10, frame=FEW, loss_function="CrossEntropy"),
    "tweedie": lambda: fitted(Regressor, SIGNAL, FEW, loss_function="Tweedie:variance_power=1.5"),
    "uncertainty": lambda: fitted(Regressor, SIGNAL, FEW, loss_function="RMSEWithUncertainty"),
    "quantiles": lambda: fitted(Regressor, SIGNAL, FEW, loss_function="MultiQuantile:alpha=0.1,0.9"),
    "only-categories": lambda: fitted(frame=TRAINING[["city", "plan"]]),
    "unused-categories": lambda: fitted(ignored_features=CATEGORIES),
    "no-splits": lambda: fitted(Regressor, SIGNAL, FEW, depth=0),
    "sum-of-depths": lambda: catboost.to_classifier(catboost.sum_models([fitted(depth=1), fitted(depth=5)], [0.3, 0.7])),
    "two-target-borders": lambda: fitted(Regressor, SIGNAL, **ctrs("Borders:TargetBorderCount=1", "Borders:TargetBorderCount=4")),
}  # fmt: skip


@pytest.mark.newest
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.ci_cases(8)
def test_losses_and_unusual_models(tmp_path, name):
    model = LOSSES[name]()
    assert_agrees(tmp_path, model, visits(1, 200, 36)[model.feature_names_])


def test_text_of_every_length_and_script_is_hashed_as_catboost_hashes_it(tmp_path):
    rng = np.random.default_rng(0)
    ascii_only = ["".join(map(chr, rng.integers(1, 128, length))) for length in [*range(200), 256, 257, 1000]]
    ranges = [(1, 0x80), (0x80, 0x800), (0x800, 0xD800), (0xE000, 0x10000), (0x10000, 0x110000)]
    mixed = [
        "".join(chr(rng.integers(*ranges[kind])) for kind in rng.integers(0, 5, length)) for length in range(1, 90)
    ]
    known = pd.DataFrame({"city": [*ascii_only, *mixed]})
    model = fitted(Regressor, np.tile(np.arange(len(known)) % 2, 4), pd.concat([known] * 4))
    unseen = model.predict([["never seen"]])[0]
    assert (np.abs(model.predict(known) - unseen) > 1e-6).all()
    repository = build(tmp_path, spec_of(tmp_path, model))
    many = pd.concat([known, pd.DataFrame({"city": [f"new {number}" for number in range(3000)]})], ignore_index=True)
    for rows in (known[:17], known[:129], known[: len(ascii_only)], many):
        np.testing.assert_allclose(served(repository, rows), expected(model, rows), atol=1e-12)


def test_an_integer_is_the_same_category_as_its_digits(tmp_path):
    ids = np.array([0, 7, -7, 10**8, 10**16, 2**63 - 1, 1 - 2**63])
    model = fitted(Regressor, np.tile(np.arange(7), 9), pd.DataFrame({"item": np.tile(ids, 9)}), one_hot_max_size=9)
    rows = pd.DataFrame({"item": [*ids, 8]})
    repository = build(tmp_path / "integers", spec_of(tmp_path / "integers", model, rows))
    np.testing.assert_allclose(served(repository, rows), expected(model, rows), atol=1e-12)
    repository = build(tmp_path / "text", spec_of(tmp_path / "text", model))
    texts = pd.DataFrame({"item": [*map(str, ids), "07", "7.0", "+7"]})
    np.testing.assert_allclose(served(repository, texts), expected(model, texts), atol=1e-12)


@pytest.mark.newest
def test_nulls_and_booleans_follow_the_texts_that_training_had(tmp_path):
    raw = TRAINING.assign(plan=TRAINING["plan"].where(TRAINING["plan"] != "paid", None))
    model = fitted(frame=raw.fillna({"plan": "None"}).astype({"member": str}))
    rows = raw[:200].assign(city=raw["city"][:200].where(np.arange(200) % 3 > 0, None))
    result = try_build(tmp_path, spec_of(tmp_path, model, rows)).passes()
    assert "'None' in plan" in " ".join((result.out + result.err).split())
    as_trained = rows.fillna({"city": "never seen", "plan": "None"}).astype({"member": str})
    repository = tmp_path / "out" / "model_repository"
    np.testing.assert_allclose(served(repository, rows), expected(model, as_trained), atol=1e-12)


@pytest.mark.newest
def test_a_text_file_is_read_as_pandas_reads_it(tmp_path):
    model = fitted(frame=TRAINING.drop(columns="city"))
    visits(1, 100).drop(columns="city").to_csv(tmp_path / "sample.csv", index=False)
    repository = build(tmp_path, spec_of(tmp_path, model, sample="sample.csv"))
    scores = predict(repository, tmp_path / "sample.csv")["prediction"].to_numpy()
    np.testing.assert_allclose(scores, expected(model, pd.read_csv(tmp_path / "sample.csv"))[:, 0], atol=1e-12)


@pytest.mark.server
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.ci_cases(-1)
def test_it_ranks_candidates_from_tables_through_triton(tmp_path, fuse):
    model = fitted(catboost.CatBoostRanker, GRADE, fit={"group_id": np.arange(600) // 10}, iterations=60)
    items = visits(3, 36)[["price", "plan"]].assign(item=(np.arange(36) - 3) * 10**15)
    users = visits(4, 5)[["city", "age", "member"]].assign(user=np.arange(5))
    items.to_parquet(tmp_path / "items.parquet")
    users.to_parquet(tmp_path / "users.parquet")
    spec = spec_of(
        tmp_path,
        model,
        tables={"items": {"path": "items.parquet", "key": "item"}, "users": {"path": "users.parquet", "key": "user"}},
        retrieve={"item": "item", "sources": {"all": {"sort": "price.fillna(0)", "k": 36}}},
        top_k={"k": 5, "over": "candidates"},
        serving={"fuse": fuse},
    )
    repository = build(tmp_path, spec)
    newcomer = pd.DataFrame({"city": ["never seen"], "age": [np.nan], "member": ["never seen"], "user": [99]})
    pairs = pd.concat([users.astype({"member": int}), newcomer]).merge(items, how="cross")
    best = -np.sort(-model.predict(pairs[TRAINING.columns]).reshape(6, -1))[:, :5]
    with Server(repository) as server:
        results = predict(repository, pa.table({"user": [0, 1, 2, 3, 4, 99]}), "--url", server.http)
        np.testing.assert_allclose(results["scores"].to_pylist(), best, atol=1e-6)
        cli("verify", repository, "--url", server.http, "--spec", tmp_path / "spec.yaml").passes()


@pytest.mark.newest
def test_init_drafts_it_and_the_build_needs_no_library(tmp_path, monkeypatch):
    """With no sample, the hashes show which categories are small integers."""
    frame, rows = (
        one.assign(item=one["item"] // 10**15 + 3).drop(columns="member") for one in (TRAINING, visits(1, 50, 36))
    )
    model = fitted(frame=frame, label=frame["item"] % 2 == (_CITY > 0))
    (tmp_path / "trained").mkdir()
    model.save_model(tmp_path / "trained" / "model.cbm")
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "catboost", None)
        cli("init", "trained").passes()
        spec = yaml.safe_load((tmp_path / "spec.yaml").read_text())
        assert spec["model"]["framework"] == "catboost"
        first = contents(build(tmp_path, spec))
    repository = build(tmp_path, spec)
    assert contents(repository) == first
    np.testing.assert_allclose(served(repository, rows), expected(model, rows), atol=1e-12)


@pytest.mark.newest
def test_a_model_of_an_array_needs_its_columns_listed(tmp_path):
    model = catboost.CatBoostClassifier(iterations=9, **QUIET).fit(TRAINING[["city", "age"]].to_numpy(), CLICKED, [0])
    spec = spec_of(tmp_path, model)
    try_build(tmp_path, spec).fails(2, "no names for its 2 features")
    spec["model"]["inputs"] = {"features": ["city", "age"]}
    rows = visits(1, 50)[["city", "age"]]
    np.testing.assert_allclose(served(build(tmp_path, spec), rows), expected(model, rows.to_numpy()), atol=1e-12)


@pytest.mark.newest
def test_large_tables_are_memory_mapped(tmp_path):
    ids = np.arange(60_000) // 2
    model = fitted(label=ids % 2, frame=pd.DataFrame({"item": ids}), iterations=3)
    assert_agrees(tmp_path, model, pd.DataFrame({"item": np.arange(29_000, 31_000)}))
    sizes = {path.name: path.stat().st_size for path in tmp_path.glob("out/model_repository/clicks/1/**/*.*")}
    assert sizes["model.onnx"] < 100_000
    assert sizes["tables.bin"] > 30_000 * 8


@pytest.mark.newest
def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    words = TRAINING[["age"]].assign(review=np.where(CLICKED, "good fine film", "bad dull film"))
    model = fitted(frame=words, fit={"text_features": ["review"]}, iterations=2)
    try_build(tmp_path, spec_of(tmp_path, model)).fails(1, "text features", "review")
    vectors = TRAINING[["age"]].assign(taste=list(np.c_[SIGNAL, GRADE, _CITY]))
    model = fitted(frame=vectors, fit={"embedding_features": ["taste"]}, iterations=2)
    try_build(tmp_path, spec_of(tmp_path, model)).fails(1, "embedding features", "taste")
    try_build(tmp_path, spec_of(tmp_path, LOSSES["two-target-borders"](), form="json")).fails(1, "keeps only one")
    floats = TRAINING.astype({"item": float})
    try_build(tmp_path, spec_of(tmp_path, fitted(), floats)).fails(2, "item is float64", "dtype: int64")


@pytest.mark.newest
@pytest.mark.parametrize("form", ["cbm", "json"])
def test_a_file_that_is_cut_off_is_refused(tmp_path, form):
    spec = spec_of(tmp_path, fitted(), form=form)
    path = tmp_path / spec["model"]["path"]
    whole = path.read_bytes()
    for length in (0, 6, 200, len(whole) // 2, len(whole) - 9):
        path.write_bytes(whole[:length])
        try_build(tmp_path, spec).fails(1, "damaged")


@pytest.mark.newest
def test_a_wrong_conversion_fails_the_build(tmp_path, monkeypatch):
    spec = spec_of(tmp_path, scaled())
    read = connect.read_cbm
    monkeypatch.setattr(connect, "read_cbm", lambda content: dataclasses.replace(read(content), scale=1.0))
    try_build(tmp_path, spec).fails(1, "does not give the installed library's predictions")
