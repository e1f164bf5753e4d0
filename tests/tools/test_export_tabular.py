"""`export` of scikit-learn, XGBoost, LightGBM and CatBoost, against their own answers for rows that it never saw."""

import json

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
import yaml
from sklearn import ensemble, linear_model, preprocessing, tree
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import gen_ensemble
from gen_ensemble.runtime.server import Server
from tests.support import cli, predict, try_predict

pytestmark = pytest.mark.filterwarnings("ignore")
CATEGORIES = ["city", "plan name", "shop"]
NUMBERS = ["price", "age", "is_member"]
CITIES = ["Oslo", "Zürich", "東京", "Lima", "Quito", "Bern"]


def shoppers(count, seed, nulls=True):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "city": rng.choice(CITIES, count, p=[0.3, 0.3, 0.2, 0.14, 0.03, 0.03]).astype(object),
            "plan name": rng.choice(["free", "paid"], count).astype(object),
            "shop": rng.choice([7, 30, 700, 2**40], count),
            "price": rng.gamma(2, 10, count).round(1),
            "age": rng.integers(0, 5, count) * 10,
            "is_member": rng.random(count) < 0.5,
        }
    )
    signal = rows["city"].str.len() - 4 + (rows["shop"] == 30) * 2 - rows["price"] / 20 + (rows["age"] == 0) * 2
    signal += (rows["plan name"] == "paid") * 1.0 - rows["is_member"] + rng.normal(size=count) / 2
    if nulls:
        rows.loc[rng.random(count) < 0.1, "city"] = np.nan
        rows.loc[rng.random(count) < 0.1, "price"] = np.nan
        signal += rows["city"].isna() * 2.0 - rows["price"].isna() * 2.0
    return rows, signal


def targets(signal, kind):
    return {
        "number": signal,
        "count": np.exp(signal.clip(-2, 2)).round(),
        "two": (signal > signal.median()).astype(int),
        "three": np.digitize(signal, signal.quantile([0.3, 0.7])),
        "words": np.array(["skip", "click", "buy"])[np.digitize(signal, signal.quantile([0.3, 0.7]))],
    }[kind]


def with_strangers(rows):
    rows = rows.copy()
    rows.loc[::5, "city"] = "Atlantis"
    rows.loc[::7, "shop"] = 8
    return rows


def exported(folder, model, rows, **arguments):
    spec = gen_ensemble.export(folder / "serving", model, rows=rows, **arguments)
    cli("build", spec, "--out", folder / "out").passes()
    return folder / "out" / "model_repository"


def served(repository, rows, *flags):
    (answers,) = predict(repository, pa.Table.from_pandas(rows, preserve_index=False), *flags).columns
    return np.array(answers.to_pylist())


def assert_serves(repository, rows, expected, *flags):
    answers = served(repository, rows, *flags)
    if answers.dtype.kind == "U":
        assert answers.tolist() == np.ravel(expected).tolist()
    else:
        np.testing.assert_allclose(answers, expected, atol=1e-5, rtol=0)


def check(folder, model, target="two", method=None, nulls=True, prepare=lambda rows: rows, strangers=with_strangers):
    rows, signal = shoppers(500, 0, nulls)
    model.fit(prepare(rows), targets(signal, target))
    repository = exported(folder, model, prepare(rows[:60]), method=method)
    unseen = prepare(strangers(shoppers(300, 1, nulls)[0]))
    default = "predict" if target in ("number", "count") else "predict_proba"
    assert_serves(repository, unseen, getattr(model, method or default)(unseen))
    return repository


def columns(encoder=None, scaler=None, **options):
    return make_column_transformer(
        (encoder or OneHotEncoder(handle_unknown="ignore"), CATEGORIES),
        (make_pipeline(SimpleImputer(), scaler or StandardScaler()), NUMBERS),
        **options,
    )


def ordinal(**options):
    return OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2, **options)


def imputing(encoder, **options):
    return make_column_transformer(
        (make_pipeline(SimpleImputer(**options), encoder), ["city", "plan name"]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")), ["shop"]),
        (SimpleImputer(add_indicator=True), make_column_selector("price")),
        (SimpleImputer(missing_values=0, strategy="median"), [4]),
    )


TRANSFORMERS = {
    "infrequent": columns(OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=30, drop="if_binary")),
    "infrequent, ignoring": columns(OneHotEncoder(handle_unknown="ignore", max_categories=3, drop="first")),
    "ordinal": columns(ordinal(min_frequency=30), preprocessing.RobustScaler()),
    "target": columns(preprocessing.TargetEncoder(), preprocessing.MinMaxScaler(clip=True)),
    "most frequent": imputing(OneHotEncoder(handle_unknown="ignore"), strategy="most_frequent"),
    "constant": imputing(ordinal(), strategy="constant", fill_value="none"),
    "text indicator": imputing(OneHotEncoder(handle_unknown="ignore"), strategy="most_frequent", add_indicator=True),
    "scaled one-hot": make_pipeline(columns(sparse_threshold=0), StandardScaler(), SelectKBest(k=9)),
    "sparse": make_pipeline(columns(sparse_threshold=1), preprocessing.MaxAbsScaler()),
    "chained by name": make_pipeline(
        columns(ordinal(), verbose_feature_names_out=False),
        make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["city"]), remainder="passthrough"
        ),
    ).set_output(transform="pandas"),
    "union": make_union(columns(), make_column_transformer((OneHotEncoder(), ["is_member"]), ("passthrough", ["age"]))),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.ci_cases(4)
def test_transformers(tmp_path, name):
    check(tmp_path, make_pipeline(TRANSFORMERS[name], linear_model.LogisticRegression()), "three")


FEW = {"n_estimators": 8, "random_state": 0}
QUIET = {"iterations": 8, "depth": 4, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
ESTIMATORS = [
    (linear_model.LogisticRegression(), "words", "predict"),
    (linear_model.SGDClassifier(loss="log_loss", random_state=0), "three", None),
    (linear_model.RidgeClassifier(), "two", "decision_function"),
    (GridSearchCV(linear_model.Ridge(), {"alpha": [1, 99]}, cv=2), "number", None),
    (linear_model.PoissonRegressor(), "count", None),
    (tree.DecisionTreeRegressor(random_state=0), "number", None),
    (ensemble.RandomForestClassifier(**FEW), "two", "predict"),
    (ensemble.ExtraTreesClassifier(**FEW, class_weight="balanced"), "words", None),
    (ensemble.GradientBoostingClassifier(**FEW), "three", None),
    (ensemble.GradientBoostingClassifier(**FEW, loss="exponential"), "two", None),
    (ensemble.HistGradientBoostingRegressor(max_iter=8, loss="poisson"), "count", None),
    (xgboost.XGBClassifier(**FEW, objective="multi:softmax"), "three", None),
    (xgboost.XGBRegressor(**FEW, missing=0), "number", None),
    (lightgbm.LGBMClassifier(**FEW, verbose=-1), "words", "predict"),
    (catboost.CatBoostClassifier(**QUIET), "words", None),
]


@pytest.mark.parametrize(("estimator", "target", "method"), ESTIMATORS, ids=lambda value: type(value).__name__)
@pytest.mark.ci_cases(5)
def test_estimators(tmp_path, estimator, target, method):
    check(tmp_path, make_pipeline(columns(sparse_threshold=0), estimator), target, method)


def test_xgboost_takes_the_zeros_of_a_sparse_matrix_for_missing(tmp_path):
    scaler = preprocessing.MaxAbsScaler()
    check(tmp_path, make_pipeline(columns(scaler=scaler, sparse_threshold=1), xgboost.XGBClassifier(**FEW)))


def categorized(rows):
    return rows.astype(dict.fromkeys(CATEGORIES, "category"))


def test_histogram_boosting_on_categories_and_nulls(tmp_path):
    model = ensemble.HistGradientBoostingClassifier(max_iter=8, categorical_features="from_dtype")
    check(tmp_path, model, "three", prepare=lambda rows: categorized(rows)[NUMBERS + CATEGORIES])


@pytest.mark.graph
def test_histogram_boosting_on_computed_categories(tmp_path):
    encode = make_column_transformer(("passthrough", NUMBERS), (ordinal(), CATEGORIES))
    model = ensemble.HistGradientBoostingClassifier(max_iter=8, categorical_features=[3, 4, 5])
    check(tmp_path, make_pipeline(encode, model))


def test_lightgbm_on_categories_whose_codes_differ_from_those_of_training(tmp_path):
    check(tmp_path, lightgbm.LGBMClassifier(**FEW, min_data_per_group=5, verbose=-1), prepare=categorized)


def test_xgboost_on_categories_that_it_cuts_off(tmp_path):
    rows, signal = shoppers(300, 0)
    rows = categorized(rows)
    model = xgboost.XGBRegressor(**FEW, enable_categorical=True).fit(rows, signal)
    assert_serves(exported(tmp_path, model, rows[:5]), rows, model.predict(rows))
    fewer = rows[:5].assign(city=rows["city"][:5].cat.remove_unused_categories())
    with pytest.raises(gen_ensemble.Error, match="has not kept the categories of city whole"):
        gen_ensemble.export(tmp_path / "other", model, rows=fewer)


@pytest.mark.graph
def test_catboost_on_imputed_categories(tmp_path):
    impute = make_column_transformer((SimpleImputer(strategy="most_frequent"), ["city"]), remainder="passthrough")
    model = catboost.CatBoostRegressor(**QUIET, cat_features=[0, 1, 2])
    check(tmp_path, make_pipeline(impute, model), "number")


@pytest.mark.parametrize(
    "estimator",
    [ensemble.HistGradientBoostingRegressor(max_iter=8), xgboost.XGBRegressor(**FEW), tree.ExtraTreeRegressor()],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.graph
@pytest.mark.ci_cases(3)
def test_values_that_differ_only_in_their_last_bits(tmp_path, estimator, dtype):
    rng = np.random.default_rng(0)
    steps = rng.integers(0, 40, (900, 2))
    rows = pd.DataFrame([1000.1, 0.3] * (1 + steps * 3e-8) * rng.choice([1, 7], (900, 2)), columns=["a", "b"])
    rows = rows.astype(dtype)
    model = make_pipeline(StandardScaler(), estimator).fit(rows[:600], np.sin(steps[:600]).sum(axis=1))
    assert_serves(exported(tmp_path, model, rows[:5]), rows, model.predict(rows))


def test_early_stopping_serves_the_rounds_that_each_object_predicts_with(tmp_path):
    rows, signal = shoppers(400, 0)
    rows = categorized(rows.drop(columns="city").assign(city=rows["plan name"]))
    stopping = {"eval_set": [(rows[300:], signal[300:])]}
    first = xgboost.XGBRegressor(learning_rate=0.9, early_stopping_rounds=4, enable_categorical=True)
    first.fit(rows[:300], signal[:300], **stopping, verbose=False)
    second = lightgbm.LGBMRegressor(learning_rate=0.9, early_stopping_round=4, verbose=-1)
    second.fit(rows[:300], signal[:300], **stopping)
    assert second.best_iteration_ < 90
    all_rounds = first.get_booster().inplace_predict(rows)
    assert not np.allclose(all_rounds, first.predict(rows), atol=0.01)
    cases = [(first, first.predict(rows)), (first.get_booster(), all_rounds), (second.booster_, second.predict(rows))]
    for number, (model, expected) in enumerate(cases):
        assert_serves(exported(tmp_path / str(number), model, rows[:9]), rows, expected)


@pytest.mark.graph
def test_an_unknown_category_is_refused_where_scikit_learn_refuses_it_and_a_null_is_imputed(tmp_path):
    model = make_pipeline(imputing(OneHotEncoder(), strategy="most_frequent"), linear_model.LogisticRegression())
    repository = check(tmp_path, model, strangers=lambda rows: rows)
    unknown = pa.Table.from_pandas(shoppers(3, 2)[0].assign(city="Atlantis"))
    try_predict(repository, unknown).fails(1, "city is null or not in its vocabulary")


def test_none_is_a_category_that_the_imputer_leaves(tmp_path):
    model = make_pipeline(imputing(ordinal(), strategy="constant"), linear_model.LogisticRegression())
    check(tmp_path, model, prepare=lambda rows: rows.assign(city=rows["city"].where(rows["city"].notna(), None)))


def test_a_null_that_the_model_cannot_take_gives_no_score(tmp_path):
    rows, signal = shoppers(200, 0, nulls=False)
    model = ensemble.GradientBoostingRegressor(**FEW).fit(rows[NUMBERS], signal)
    answers = served(exported(tmp_path, model, rows), rows[NUMBERS][:2].assign(price=[np.nan, 3]))
    assert pd.isna(answers).tolist() == [True, False]


def test_a_model_of_columns_that_were_encoded_by_hand(tmp_path):
    rows, signal = shoppers(400, 0, nulls=False)
    cities = preprocessing.LabelEncoder().fit(rows["city"])

    def encode(rows):
        return np.column_stack([rows["price"], cities.transform(rows["city"]) + 1, rows["age"]])

    model = xgboost.XGBRegressor(**FEW).fit(encode(rows), signal)
    repository = exported(tmp_path, model, rows[:50], inputs=encode(rows[:50]), encoders={"city": cities})
    assert_serves(repository, rows[["price", "city", "age"]], model.predict(encode(rows)))


@pytest.mark.server
def test_through_triton_and_ranked_by_one_class(tmp_path):
    model = make_pipeline(columns(), ensemble.RandomForestClassifier(**FEW))
    repository = check(tmp_path, model, "words")
    rows = with_strangers(shoppers(40, 3)[0])
    with Server(repository) as server:
        assert_serves(repository, rows, model.predict_proba(rows), "--url", server.http)
    path = tmp_path / "serving" / "spec.yaml"
    ranking = {"top_k": {"k": 5, "over": "rows", "item": "shop", "score": "probabilities_click"}}
    path.write_text(path.read_text() + yaml.safe_dump(ranking))
    (best,) = gen_ensemble.load(gen_ensemble.build(path, tmp_path / "ranked")).predict(rows)["scores"].to_pylist()
    np.testing.assert_allclose(best[0], model.predict_proba(rows)[:, 1].max(), atol=1e-5)


class Doubled(StandardScaler):
    def transform(self, values):
        return super().transform(values) * 2


@pytest.mark.parametrize(
    ("steps", "arguments", "message"),
    [
        ([PCA(2), linear_model.Ridge()], {}, "the step PCA cannot be exported"),
        ([Doubled(), linear_model.Ridge()], {}, r"the step \S+Doubled cannot"),
        ([preprocessing.FunctionTransformer(np.log1p), linear_model.Ridge()], {}, r"FunctionTransformer\(log1p\)"),
        ([KNeighborsClassifier()], {}, "the estimator KNeighborsClassifier cannot"),
        ([linear_model.Ridge()], {"method": "predict_proba"}, "Ridge.predict_proba cannot"),
        ([StandardScaler(), linear_model.Ridge()], {"rows": {"price": [1.0]}}, "reads age, which `rows` lacks"),
        ([linear_model.Ridge()], {"rows": {"price": ["a"], "age": [1]}}, "reads price as a number"),
    ],
)
def test_refusals(tmp_path, steps, arguments, message):
    rows, signal = shoppers(50, 0, nulls=False)
    model = make_pipeline(*steps).fit(rows[["price", "age"]], targets(signal, "two"))
    with pytest.raises(gen_ensemble.Error, match=message):
        gen_ensemble.export(tmp_path / "serving", model, **{"rows": rows, **arguments})
    assert not (tmp_path / "serving").exists()


def test_a_model_that_is_not_fitted_is_refused(tmp_path):
    for model in (make_pipeline(columns(), linear_model.Ridge()), catboost.CatBoostRanker(), xgboost.XGBRanker()):
        with pytest.raises(gen_ensemble.Error, match="is not fitted"):
            gen_ensemble.export(tmp_path, model, rows=shoppers(5, 0)[0])


def test_a_difference_that_only_nulls_show_is_refused(tmp_path):
    rows, signal = shoppers(200, 0, nulls=False)
    model = make_pipeline(SimpleImputer(), linear_model.Ridge()).fit(rows[NUMBERS], signal)
    model[0].transform = lambda values: values.astype(float).fillna(-1).to_numpy()
    with pytest.raises(gen_ensemble.Error, match="own answers where price is null"):
        gen_ensemble.export(tmp_path, model, rows=rows)


def sent_types(repository):
    request = json.loads(next(repository.parent.rglob("request.json")).read_text())
    return {tensor["name"]: tensor["datatype"] for tensor in request["inputs"]}


@pytest.mark.parametrize("as_matrix", [False, True])
def test_booleans_are_sent_as_booleans_unless_they_may_be_null(tmp_path, as_matrix):
    def prepared(rows):
        has_paid = (rows["plan name"] == "paid").astype("boolean").mask(rows["city"].isna())
        return pd.DataFrame({"member [y/n]": rows["is_member"], "has_paid": has_paid, "price": rows["price"]})

    def fed(rows):
        return rows.to_numpy(float, na_value=np.nan) if as_matrix else rows

    rows, signal = shoppers(200, 0)
    rows = prepared(rows)
    model = make_pipeline(SimpleImputer(), linear_model.Ridge()).fit(fed(rows), signal)
    repository = exported(tmp_path, model, rows, inputs=fed(rows) if as_matrix else None)
    assert sent_types(repository) == {"member [y/n]": "BOOL", "has_paid": "FP64", "price": "FP64"}
    unseen = prepared(shoppers(50, 1)[0])
    assert_serves(repository, unseen, model.predict(fed(unseen)))
