"""Workflows fitted here with the real NVTabular: a case for every operator, and random compositions."""

import functools
import random
import struct

import mmh3
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from merlin.dag.ops.grouping import GroupingOp
from merlin.dag.ops.subgraph import Subgraph

import gen_ensemble.frontends.nvtabular.ops  # noqa: F401
from gen_ensemble.frontends.nvtabular.lower import CUSTOM
from gen_ensemble.frontends.nvtabular.read import read_workflow
from gen_ensemble.frontends.nvtabular.registry import OPERATORS
from gen_ensemble.repository.config import read_config
from tests.support import CASES, build, predict, seeds, try_build, try_predict
from tests.support.fitting import events, fit, nvt, transform
from tests.support.parity import assert_same

pytestmark = pytest.mark.graph
ops = nvt.ops
TRAINING, ROWS = events(1, 200), events(2, 90, spread=1.5)
AGGREGATIONS = [
    "list",
    "first",
    "last",
    "count",
    "size",
    "nunique",
    "sum",
    "mean",
    "median",
    "var",
    "std",
    "min",
    "max",
]
SIDE = pd.DataFrame(
    {
        "shop": np.arange(7, dtype=np.int32),
        "size": [3, 1, 4, 1, 5, 9, 2],
        "rent": [1.5, np.nan, 2, 3, 4, 5, 6],
        "town": ["a", None, "é", "", "b", "c", "d"],
        "opened": pd.date_range("2020-01-01", periods=7),
    }
)


def tagged():
    tags = [ops.AddMetadata(tags=["a"]), ops.AddTags(["b"]), ops.AddProperties({"c": 1}), ops.TagAsUserID()]
    node = ["item", "history"] >> ops.ValueCount()
    for op in [*tags, ops.TagAsItemID(), ops.TagAsUserFeatures(), ops.TagAsItemFeatures()]:
        node = node >> op
    return node + (["price"] >> ops.DataStats())


def subtraction():
    encoded = ["city", "shop", "flag", "item"] >> ops.Categorify()
    return (encoded - encoded["item"]) >> ops.DropLowCardinality(6)


def grouped(columns, keys, **options):
    return [*keys, "order", *columns] >> ops.Groupby(keys, name_sep="-", **{"sort_cols": ["order"], **options})


WORKFLOWS = {
    "categorify every type": lambda: ["item", "tiny", "zone", "city", "flag", "day", "price", "history"] >> ops.Categorify(),
    "categorify limits": lambda: (["item"] >> ops.Categorify(max_size=9)) + (["city"] >> ops.Categorify(freq_threshold=30)),
    "categorify in parts": lambda: ["item", "city"] >> ops.Categorify(split_out=3),
    "categorify joint": lambda: [["city", "dest"], "shop"] >> ops.Categorify(dtype="int16"),
    "categorify combo": lambda: [["city", "zone"], ["shop", "flag", "dest"], "item"] >> ops.Categorify(encode_type="combo"),
    "the same categorify twice": lambda: (["city"] >> ops.Categorify()) + (["city"] >> ops.Categorify() >> ops.Rename(name="x")),
    "a combo's raw input flows on": lambda: (["shop"] >> ops.Categorify()) + ([["shop", "dest"]] >> ops.Categorify(encode_type="combo")),
    "fill": lambda: (["price", "clicks"] >> ops.FillMissing(-1, True)) + (["city"] >> ops.FillMissing("?")) + (["score"] >> ops.FillMedian(True)),
    "clip": lambda: (["price", "tiny", "order"] >> ops.Clip(0, 100)) + (["item"] >> ops.Clip(3_000_000_000)) + (["clicks"] >> ops.Clip(0.5)),
    "log and normalize": lambda: (["clicks", "dwell", "score"] >> ops.LogOp()) + (["price", "tiny", "history"] >> ops.Normalize()),
    "min-max": lambda: ["price", "clicks", "order"] >> ops.NormalizeMinMax(np.float32),
    "bucketize": lambda: ["price", "item", "score"] >> ops.Bucketize({"price": (1, 2.5), "item": [2**62 - 7, 2**62 - 6], "score": [2, 0, -2]}),
    "reduce": lambda: ["clicks", "score", "order", "tiny"] >> ops.ReduceDtypeSize(),
    "target encoding": lambda: ["city", "zone", ["shop", "flag"]] >> ops.TargetEncoding(["label", "price"], kfold=1),
    "join groupby": lambda: ["city", ["shop", "dest"]] >> ops.JoinGroupby(["price", "clicks"], ["sum", "mean", "var", "min"]),
    "left join": lambda: ["shop", "item"] >> ops.JoinExternal(SIDE, "shop"),
    "inner join": lambda: ["shop", "history"] >> ops.JoinExternal(SIDE.rename(columns={"shop": "id"}), "shop", "inner", "id"),
    "aggregations": lambda: grouped(["price", "clicks", "score"], ["session"], aggs=dict.fromkeys(("price", "clicks", "score"), AGGREGATIONS)),
    "product": lambda: grouped(["clicks", "price"], ["order"], sort_cols=[], aggs=["prod"]),
    "descending": lambda: grouped(["dest", "when"], ["city", "zone"], ascending=False, sort_cols=["when"], aggs=["list", "first", "last", "min", "max", "nunique"]),
    "several sort columns": lambda: grouped(["score", "city", "history"], ["flag"], sort_cols=["city", "score", "order"], aggs={"order": "list", "history": "last"}),
    "grouped by an encoded key": lambda: (["shop", "item"] >> ops.Categorify()) >> ops.Groupby("shop", aggs="list"),
    "slices": lambda: sum((["history"] >> ops.ListSlice(*bounds) >> ops.Rename(name=str(bounds)) for bounds in [(2,), (-2,), (1, 3), (-4, -1), (-3, 2)]), start=nvt.ColumnSelector(["item"])),
    "padded groups": lambda: grouped(["clicks"], ["session"], aggs="list")["clicks-list"] >> ops.ListSlice(-4, pad=True, pad_value=-7),
    "lag": lambda: ["price", "order"] >> ops.DifferenceLag(["flag", "city"], shift=[1, -2]),
    "dropna": lambda: ["city", "price", "history", "item"] >> ops.Dropna() >> ops.Rename(f=str.upper),
    "grouping": lambda: (["city", "dest"] >> ops.AddTags([])) >> GroupingOp() >> ops.Categorify(),
    "tags": tagged,
    "subtraction": subtraction,
    "subgraph of a computed column": lambda: ["price"] >> ops.FillMissing(2) >> Subgraph("inner", ["price"] >> ops.LogOp()),
    "subgraph": lambda: Subgraph("inner", ["city"] >> ops.Categorify()) + (["price"] >> ops.LogOp()),
}  # fmt: skip


def serve(folder, **workflow):
    return build(folder, {"name": "w", "workflow": {"path": str(folder / "workflow"), **workflow}})


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    @functools.cache
    def fit_once(name):
        folder = tmp_path_factory.mktemp("fit")
        return folder, fit(folder, WORKFLOWS[name](), TRAINING)

    return fit_once


@pytest.mark.parametrize("name", WORKFLOWS)
def test_parity(fitted, name):
    folder, workflow = fitted(name)
    repository = serve(folder)
    assert_same(predict(repository, pa.table(ROWS)), transform(workflow, ROWS))
    assert len(predict(repository, pa.table(ROWS)[:0])) == 0


def test_every_registered_operator_has_a_parity_case(fitted):
    folders = [*(fitted(name)[0] / "workflow" for name in WORKFLOWS), *CASES.glob("workflows/*/workflow")]
    covered = {
        CUSTOM if "." in node.operator else node.operator for folder in folders for node in read_workflow(folder).nodes
    }
    # Before 23.08, UDF was called LambdaOp.
    assert set(OPERATORS) - covered == {"LambdaOp"}
    assert OPERATORS["LambdaOp"] == OPERATORS["UDF"]


def random_workflow(rng):
    numeric = [
        lambda: ops.FillMissing(rng.choice([0, -2, 7])),
        ops.FillMedian,
        lambda: ops.Clip(rng.choice([-1, 0, 2]), rng.choice([None, 9, 30])),
        lambda: ops.Normalize(rng.choice([None, np.float32])),
        ops.NormalizeMinMax,
        lambda: ops.Bucketize(sorted(rng.sample([-1.37, 0.013, 0.517, 3.21, 11.9], 3))),
    ]
    categorical = [
        lambda: ops.Categorify(freq_threshold=rng.choice([0, 9])),
        lambda: ops.Categorify(max_size=6, dtype=np.int32),
        lambda: ops.TargetEncoding("label", kfold=1, p_smooth=rng.choice([1, 20])),
    ]
    node = nvt.ColumnSelector(["session", "order"]) >> ops.AddTags([])
    names = []
    for number in range(rng.randint(2, 4)):
        pool = rng.choice([["price", "score", "clicks", "zone"], ["item", "shop", "city", "flag", "zone"]])
        chosen = rng.sample(pool, 2)
        branch = chosen >> ops.Rename(postfix=f"_{number}")
        for make in rng.choices(numeric, k=rng.randint(1, 3)) if "price" in pool else [rng.choice(categorical)]:
            branch = branch >> make()
        node = node + branch
        encoded = isinstance(branch.op, ops.TargetEncoding)
        names += [f"TE_{name}_{number}_label" if encoded else f"{name}_{number}" for name in chosen]
    ending = rng.choice(["none", "dropna", "lists", "numbers"])
    if ending in ("none", "dropna"):
        return node >> ops.Dropna() if ending == "dropna" else node
    aggregations = ["list"] if ending == "lists" else rng.sample(["first", "last", "count", "min", "max", "median"], 3)
    node = node >> ops.Groupby("session", ["order"], aggregations, ascending=rng.random() < 0.5)
    return node[[f"{name}_list" for name in names]] >> ops.ListSlice(rng.choice([-3, 2])) if ending == "lists" else node


@pytest.mark.parametrize("seed", seeds(16, older=range(6)))
@pytest.mark.ci_cases(8, older=3)
def test_random_workflows(tmp_path, seed):
    workflow = fit(tmp_path, random_workflow(random.Random(seed)), TRAINING)
    assert_same(predict(serve(tmp_path), pa.table(ROWS)), transform(workflow, ROWS))


def test_target_encoding_is_served_without_folds(tmp_path):
    unfolded = fit(tmp_path / "one", ["city"] >> ops.TargetEncoding("label", kfold=1), TRAINING)
    fit(tmp_path, ["city"] >> ops.TargetEncoding("label", kfold=5), TRAINING)
    assert_same(predict(serve(tmp_path), pa.table(ROWS[["city"]])), transform(unfolded, ROWS))


def test_narrow_types_and_lists_hash_their_own_bytes(tmp_path):
    fit(tmp_path, ["tiny", "flag", "price", "short"] >> ops.HashBucket(2**31 - 1), TRAINING.assign(short=np.int16(1)))
    rows = ROWS.assign(short=(ROWS["tiny"] * np.int16(301)), price=ROWS["price"].fillna(0))
    served = predict(serve(tmp_path, hash="murmur3"), pa.table(rows))
    for name, code in {"tiny": "b", "flag": "?", "price": "f", "short": "h"}.items():
        wanted = [mmh3.hash(struct.pack(f"<{code}", value), signed=False) % (2**31 - 1) for value in rows[name]]
        assert served[name].to_pylist() == wanted


@pytest.mark.newest
@pytest.mark.parametrize(
    "cached",
    [
        pa.table,  # as a GPU fit leaves it
        lambda side: side.astype({"size": "Int64", "town": "string"}),
        lambda side: side.astype({"town": "category"}),
    ],
)
def test_each_form_of_cached_side_table_is_read(tmp_path, cached):
    side = SIDE.assign(tags=[["a"], ["b", "é"], ["c"], ["a"], ["d"], ["e"], ["f"]])
    join, rows = ops.JoinExternal(side, "shop"), ROWS[ROWS["shop"] < 7].reset_index(drop=True)
    workflow = fit(tmp_path, ["shop"] >> join, TRAINING)
    expected = transform(workflow, rows)
    join._ext_cache = cached(side)
    workflow.save(str(tmp_path / "workflow"))
    assert_same(predict(serve(tmp_path), pa.table(rows)), expected)
    join._ext_cache = None
    workflow.save(str(tmp_path / "workflow"))
    try_build(tmp_path, {"name": "w", "workflow": {"path": "workflow"}}).fails(1, "JoinExternal", "cache='host'")


def test_a_side_table_that_repeats_keys_repeats_rows(tmp_path):
    workflow = fit(
        tmp_path, ["shop", "order"] >> ops.JoinExternal(pd.concat([SIDE, SIDE[:2].assign(size=0)]), "shop"), TRAINING
    )
    served, by = predict(serve(tmp_path), pa.table(ROWS)), [("order", "ascending"), ("size", "ascending")]
    assert_same(served.sort_by(by), transform(workflow, ROWS).sort_by(by))
    assert served["order"].to_pylist() == list(ROWS["order"][served["row_index"].to_numpy()])


def test_rows_without_a_group_key_count_as_dropped(tmp_path):
    fit(tmp_path, grouped(["price"], ["city"], aggs="count"), TRAINING)
    assert f", {ROWS['city'].isna().sum()} dropped" in try_predict(serve(tmp_path), pa.table(ROWS)).passes().err


@pytest.mark.newest
@pytest.mark.parametrize(
    ("make", "phrases"),
    [
        (
            lambda: (["city"] >> ops.Categorify(out_path="first")) + (["city"] >> ops.Categorify(max_size=5, out_path="second") >> ops.Rename(name="x")),
            ["another Categorify also encodes city", "Rename"],
        ),
        (lambda: (["price"] >> ops.Dropna()) + ["item"], ["do not line up"]),
        (lambda: grouped(["price"], ["shop"], aggs="skew"), ["Groupby(", "skew"]),
        (lambda: ["price"] >> ops.Bucketize(lambda name: [1, 2]), ["Bucketize(price)", "from a function"]),
    ],
)  # fmt: skip
def test_what_has_no_right_answer_is_refused(tmp_path, make, phrases):
    fit(tmp_path, make(), TRAINING)
    try_build(tmp_path, {"name": "w", "workflow": {"path": "workflow"}}).fails(1, *phrases)


@pytest.mark.parametrize("rows", [1, 90])
def test_many_columns_treated_alike_keep_their_own_constants(tmp_path, rows):
    def widened(frame):
        shops = {f"shop{n}": frame["shop"] * np.int32(n - 2) for n in range(5)}
        return frame.assign(**shops, **{f"price{n}": frame["price"] * np.float32(n + 1) for n in range(5)})

    prices = [f"price{n}" for n in range(5)] >> ops.Clip(2, 9) >> ops.LogOp() >> ops.Normalize()
    workflow = fit(tmp_path, prices + ([f"shop{n}" for n in range(5)] >> ops.Categorify()), widened(TRAINING))
    sent = widened(ROWS.sort_values("price", na_position="first", ignore_index=True))[:rows]
    assert_same(predict(serve(tmp_path), pa.table(sent)), transform(workflow, sent), tolerance=1e-5)


@pytest.mark.server
@pytest.mark.parametrize("name", WORKFLOWS)
@pytest.mark.ci_cases(16)
def test_the_nvtabular_engine_gives_the_same_tensors_and_rows(fitted, name):
    folder, rows = fitted(name)[0], pa.table(ROWS)
    nulls = pa.table(
        {
            one.name: pa.nulls(1, one.type) if one.name in ("city", "zone", "price") else rows[one.name][:1]
            for one in rows.schema
        }
    )
    results = []
    for engine in ("compiled", "nvtabular"):
        repository = serve(folder, engine=engine)
        config = read_config(repository / "w_ens")
        results.append(
            (list(config.input), list(config.output), [predict(repository, part) for part in (rows, rows[:0], nulls)])
        )
    assert results[0][:2] == results[1][:2]
    for compiled, real in zip(results[0][2], results[1][2], strict=True):
        assert_same(real, compiled)
