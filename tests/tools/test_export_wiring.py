"""`export` finds how rows become a neural model's inputs. Each result is held to PyTorch on rows that it never saw."""

import collections
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import preprocessing
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from torch import nn

import gen_ensemble
from tests.support.exporting import ITEMS, JOBS, USERS, Weighing, assert_serves, clicks, matrix, padded, served

ROWS = clicks()
UNSEEN = clicks(40, seed=1, longest=14)
CODES = {item: code for code, item in enumerate(ITEMS, 1)}


def codes(lists):
    return [[CODES[item] for item in one] for one in lists]


def exported(folder, batch, encoders=None, rows=ROWS, unseen=UNSEEN, model=None, **options):
    model = model or Weighing()
    pipeline = served(gen_ensemble.export(folder, model, rows=rows, inputs=batch(rows), encoders=encoders, **options))
    assert_serves(pipeline, unseen, model(batch(unseen)))
    return pipeline


def refusal(folder, inputs, encoders=None, rows=ROWS, **options):
    with pytest.raises(gen_ensemble.Error) as raised:
        gen_ensemble.export(folder / "serving", Weighing(), rows=rows, inputs=inputs, encoders=encoders, **options)
    assert not list(folder.iterdir())
    return str(raised.value)


def assert_refuses(pipeline, message, **cells):
    with pytest.raises(gen_ensemble.Error, match=message):
        pipeline.predict([UNSEEN.to_dict("records")[0] | cells])


def test_one_matrix_of_ids_numbers_lists_and_a_length(tmp_path):
    users, items = (preprocessing.LabelEncoder().fit(values) for values in (USERS, ITEMS))
    scaler = preprocessing.MinMaxScaler().fit(ROWS[["age", "price"]])

    def batch(rows):
        age, price = scaler.transform(rows[["age", "price"]]).T
        history = [items.transform(one) + 1 for one in rows.history]
        lengths = [min(len(one), 6) for one in history]
        ids = items.transform(rows.item_id) + 1, users.transform(rows.user_id) + 31
        return matrix(price, *ids, padded(history, 6), lengths, age, price)

    pipeline = exported(tmp_path, batch, {"user_id": users, ("item_id", "history"): items, ("price", "age"): scaler})
    assert_refuses(pipeline, "user_id", user_id=1001)
    assert_refuses(pipeline, "item_id", item_id=None)
    assert_refuses(pipeline, "history", history=[ITEMS[0], "new"])


def test_every_layout_of_a_list(tmp_path):
    def batch(rows):
        history = codes(rows.history)
        layouts = zip(itertools.product(("left", "right"), ("first", "last")), (3, 4, 5, 6), strict=True)
        tensors = {f"{side}_{keep}": padded(history, width, side, keep, -1) for (side, keep), width in layouts}
        return tensors | {
            "mask": tensors["left_last"] > 0,
            "holes": (tensors["right_first"] < 0).float(),
            "kept": (tensors["right_last"] > 0).sum(1),
            "total": torch.tensor(list(map(len, history))),
            "label": torch.rand(len(rows)),
        }

    exported(tmp_path, batch, {"history": CODES})


def test_lists_that_share_a_length_must_agree(tmp_path):
    def with_prices(rows):
        return rows.assign(paid=[[CODES[item] ** 0.5 for item in one] for one in rows.history])

    def batch(rows):
        history = padded(codes(rows.history), 5, "left")
        return matrix((history > 0).sum(1), history, padded(rows.paid, 5, "left"), history > 0)

    pipeline = exported(tmp_path, batch, {"history": CODES}, with_prices(ROWS), with_prices(UNSEEN))
    assert_refuses(pipeline, "must be as long as", history=ITEMS[:2], paid=[1.5])


def test_flat_lists_and_vectors(tmp_path):
    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = nn.EmbeddingBag(33, 2)

        def forward(self, batch):
            return (self.bag(batch["ids"], batch["starts"]) * batch["taste"]).sum(1)

    def with_taste(rows):
        return rows.assign(vector=list(rows[["age", "price"]].to_numpy() / 70))

    def batch(rows):
        return {
            "ids": torch.tensor(np.concatenate(codes(rows.history)) + 2),
            "starts": torch.tensor(np.cumsum([0, *map(len, rows.history)])[:-1]),
            "taste": matrix(np.stack(rows.vector)),
        }

    pipeline = exported(tmp_path, batch, {"history": CODES}, with_taste(ROWS), with_taste(UNSEEN), Bags())
    assert_refuses(pipeline, "must hold 2 values", vector=[1.5])


def test_numeric_encoders_and_expressions(tmp_path):
    scalers = {
        "standard": preprocessing.StandardScaler(),
        "uncentered": preprocessing.StandardScaler(with_mean=False),
        "robust": preprocessing.RobustScaler(),
        "largest": preprocessing.MaxAbsScaler(),
        "clipped": preprocessing.MinMaxScaler((-1, 2), clip=True),
        "bins": preprocessing.KBinsDiscretizer(4, encode="ordinal", strategy="uniform"),
        "with gaps": make_pipeline(SimpleImputer(), preprocessing.StandardScaler()),
    }

    def with_numbers(rows, spread):
        rng = np.random.default_rng(spread)
        rows = rows.assign(**{name: rng.normal(3, spread, len(rows)) for name in scalers})
        rows.loc[::5, "with gaps"] = np.nan
        return rows

    def batch(rows):
        scaled = [scaler.transform(rows[[name]]) for name, scaler in scalers.items()]
        return matrix(*scaled, np.log1p(rows.price), rows.price / rows.age, rows.user_id - 1000)

    rows = with_numbers(ROWS, 1)
    for name, scaler in scalers.items():
        scaler.fit(rows[[name]])
    exported(tmp_path, batch, {**scalers, "price": "log1p(x)", "ratio": "price / age"}, rows, with_numbers(UNSEEN, 4))


def test_an_unknown_value_gets_only_the_encoders_own_code(tmp_path):
    ordinal = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    ordinal.fit(ROWS[["user_id", "job"]])
    category = pd.CategoricalDtype(ITEMS[::-1])
    listed = ["[PAD]", *ITEMS]
    encoders = {
        ("user_id", "job"): ordinal,
        "category": category,
        "listed": listed,
        "token": {"<unk>": 99, **{item: 2 * code for item, code in CODES.items()}},
        "default": collections.defaultdict(lambda: 0, CODES),
        "taken": collections.defaultdict(lambda: 1, CODES),
    }
    names = ["category", "listed", "token", "default", "taken"]

    def with_items(rows):
        return rows.assign(**{name: np.roll(rows.item_id, step) for step, name in enumerate(names, 1)})

    def batch(rows):
        user, job = ordinal.transform(rows[["user_id", "job"]]).T
        tokens = [encoders["token"].get(item, 99) for item in rows.token]
        looked_up = [[CODES.get(item, 0) for item in rows[name]] for name in ("listed", "default", "taken")]
        return matrix(user + 1, job, rows.category.astype(category).cat.codes + 1, tokens, *looked_up)

    unseen = with_items(UNSEEN)
    unseen.loc[0, ["user_id", "token", "default"]] = [5, "new", "new"]
    unseen.loc[1, ["token", "default"]] = None
    pipeline = exported(tmp_path, batch, encoders, with_items(ROWS), unseen)
    known = dict.fromkeys(names, ITEMS[0])
    for name, value in [("job", "new"), ("category", "new"), ("listed", "[PAD]"), ("taken", "new")]:
        assert_refuses(pipeline, name, **known | {name: value})


def test_one_hot_and_multi_hot_columns_that_the_rows_never_set(tmp_path):
    strict = preprocessing.OneHotEncoder(drop="first", sparse_output=False).fit([[job] for job in [*JOBS, "zoo"]])
    lenient = preprocessing.OneHotEncoder(handle_unknown="ignore").fit(ROWS[["user_id", "item_id"]])
    hot = preprocessing.MultiLabelBinarizer().fit([ITEMS])

    def batch(rows):
        ids = lenient.transform(rows[["user_id", "item_id"]]).toarray()
        return matrix(rows.age, strict.transform(rows[["job"]].to_numpy()), ids, hot.transform(rows.history))

    unseen = UNSEEN.copy()
    unseen.loc[0, ["job", "user_id", "item_id"]] = ["zoo", 5, "new"]
    pipeline = exported(tmp_path, batch, {"job": strict, ("user_id", "item_id"): lenient, "history": hot}, ROWS, unseen)
    assert_refuses(pipeline, "job holds a value that its encoder does not know", job="new")


def test_a_list_that_no_row_overflows(tmp_path):
    def batch(rows):
        history = padded(codes(rows.history), 12, keep="first")
        return matrix(history, (history > 0).sum(1))

    message = refusal(tmp_path, batch(ROWS), {"history": CODES})
    assert "export: rows: no list of history is longer than 12" in message
    assert 'truncate="keep_last"' in message
    exported(tmp_path, batch, {"history": CODES}, truncate={"history": "keep_first"})
    pipeline = exported(tmp_path, batch, {"history": CODES}, unseen=clicks(seed=2), truncate="refuse")
    assert_refuses(pipeline, "at most 12", history=ITEMS[:13])


def test_top_k_names_the_items_of_a_vocabulary_that_the_model_does_not_read(tmp_path):
    torch.manual_seed(0)
    model = nn.Embedding(len(USERS), len(ITEMS) + 1)
    ids = torch.tensor([USERS.index(user) for user in ROWS.user_id])
    encoders = {"user_id": USERS, "item_id": ["[PAD]", *ITEMS]}
    spec = gen_ensemble.export(tmp_path, model, rows=ROWS[["user_id"]], inputs=ids, encoders=encoders)
    with pytest.raises(gen_ensemble.Error, match="it has 30 codes and the model gives 31 scores"):
        gen_ensemble.export(
            tmp_path, model, rows=ROWS[["user_id"]], inputs=ids, encoders={**encoders, "item_id": ITEMS}
        )
    results = served(spec, "top_k={k: 3, over: catalog, item: item_id}").predict(ROWS[["user_id"]])
    assert results["item_ids"].to_pylist() == np.take(ITEMS, model(ids)[:, 1:].topk(3).indices).tolist()


HISTORY = padded(codes(ROWS.history), 5)
LONG = ROWS.assign(history=[one + ITEMS[:5] for one in ROWS.history])
GAPS = ROWS.assign(price=ROWS.price.mask(ROWS.index == 3))
UNSETTLED = {
    "twins": (
        matrix(ROWS.price, ROWS.age),
        {},
        ROWS.assign(years=ROWS.age),
        "column 1: the rows do not settle whether",
    ),
    "constant": (matrix(ROWS.age, ROWS.age * 0), {}, ROWS.assign(promo=0), "column 1: it is 0.0 in every row"),
    "zeros or padding": (
        matrix(padded(codes(ROWS.history), 9), ROWS.age * 0, ROWS.age),
        {"history": CODES},
        ROWS.assign(promo=0),
        "It could be promo",
    ),
    "no encoder": (matrix(ROWS.job.map(JOBS.index)), {}, ROWS, "It follows job, which has no encoder."),
    "other encoder": (matrix(ROWS.job.map(JOBS.index)), {"job": JOBS[::-1]}, ROWS, "job, but not as its encoder says"),
    "filled": (matrix(GAPS.price.fillna(0)), {}, GAPS, "It is mostly price, but row 4 has 0.0 for None."),
    "shuffled": (matrix(ROWS.price.to_numpy()[::-1]), {}, ROWS, "no column of the rows explains it"),
    "other rows": (matrix(ROWS.price[:20]), {}, ROWS, "its shape is [20, 1], but there are 60 rows"),
    "text list": (HISTORY, {}, ROWS, "history holds lists of text, and has no encoder."),
    "never padded": (padded(codes(LONG.history), 5, keep="first"), {"history": CODES}, LONG, "is shorter than 5"),
    "lacking": (HISTORY, {"item_id": ITEMS[1:]}, ROWS, f"encoders['item_id']: item_id holds '{ITEMS[0]}'"),
    "other type": (HISTORY, {"user_id": list(map(str, USERS))}, ROWS, "it knows no value of user_id"),
    "reversed": (HISTORY, {"item_id": dict(enumerate(ITEMS))}, ROWS, "which is no whole number"),
    "unfitted": (HISTORY, {"age": preprocessing.StandardScaler()}, ROWS, "this StandardScaler is not fitted"),
    "function": (HISTORY, {"age": np.log}, ROWS, "is no encoder that export can read"),
    "typo": (HISTORY, {"ratio": "prise / age"}, ROWS, "Did you mean 'price'?"),
    "no rows": (HISTORY, {}, ROWS[:0], "export: rows: there are none"),
    "no names": (HISTORY, {}, ROWS[["age"]].to_numpy(), "export: rows: this ndarray is no table"),
}


@pytest.mark.parametrize("case", UNSETTLED)
@pytest.mark.ci_cases(9)
def test_what_the_rows_do_not_settle_is_asked_for(tmp_path, case):
    inputs, encoders, rows, message = UNSETTLED[case]
    assert message in refusal(tmp_path, inputs, encoders, rows)


def test_a_counting_defaultdict_is_left_alone(tmp_path):
    counter = collections.defaultdict(itertools.count().__next__)
    inputs = matrix([counter[job] for job in ROWS.job])
    gen_ensemble.export(tmp_path, Weighing(), rows=ROWS, inputs=inputs, encoders={"job": counter})
    assert counter["new"] == len(JOBS)
    assert_refuses(served(tmp_path / "spec.yaml"), "job", job="new")
