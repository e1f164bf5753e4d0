"""What a saved workflow leaves open is proven or asked for, and never guessed."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gen_ensemble
from tests.support import build, predict, try_build
from tests.support.fitting import events, fit, nvt, transform
from tests.support.parity import assert_same

ops = nvt.ops
ENGINES = ["compiled", "nvtabular"]


def spec(**workflow):
    return {"name": "w", "workflow": {"path": "workflow", **workflow}}


def sampled(folder, rows):
    rows.to_parquet(folder / "sample.parquet")
    return {"sample": "sample.parquet"}


def assert_served(folder, settings, workflow, rows, said=""):
    assert said in try_build(folder, settings).passes().err
    assert_same(predict(folder / "out/model_repository", pa.table(rows)), transform(workflow, rows))


@pytest.mark.parametrize("sent", ["int32", "float64"])
def test_the_samples_type_wins_over_the_vocabularys(tmp_path, sent):
    rows = pd.DataFrame({"a": pd.Series([5, 7, 7, 9], dtype="category")})
    workflow, plain = fit(tmp_path, ["a"] >> ops.Categorify(), rows), rows.astype(sent)
    repository = build(tmp_path, spec() | sampled(tmp_path, plain))
    assert gen_ensemble.load(repository).manifest.contract.inputs[0].type == sent
    assert_same(predict(repository, pa.table(plain)), transform(workflow, rows))


def test_a_sample_that_cannot_match_the_keys_does_not_decide(tmp_path):
    rows = pd.DataFrame({"a": pd.to_timedelta([1, 2, 2], "s")})
    workflow = fit(tmp_path, ["a"] >> ops.Categorify(), rows)
    assert_served(tmp_path, spec() | sampled(tmp_path, rows), workflow, rows)
    seconds = pa.table({"a": pa.array([1, 2, 2], pa.duration("s"))})
    assert_same(gen_ensemble.load(tmp_path / "out/model_repository").predict(seconds), transform(workflow, rows))


def hour():
    return ops.LambdaOp(lambda x: x.dt.hour, dtype=np.int64)


def times(zone):
    return pd.date_range("2024-03-09", periods=12, freq="7h", tz="UTC").tz_convert(zone)


@pytest.mark.parametrize(("zone", "engine"), [("UTC", "compiled"), *(("America/New_York", one) for one in ENGINES)])
def test_a_zone_comes_from_the_sample_or_the_spec(tmp_path, zone, engine):
    rows = pd.DataFrame({"t": times(zone)})
    workflow = fit(tmp_path, ["t"] >> ops.Rename(name="at") >> hour(), rows)
    base = spec(engine=engine) if engine == "nvtabular" else spec(functions={"lambda_at": "x.dt.hour"})
    assert_served(tmp_path, base | sampled(tmp_path, rows), workflow, rows, f"zone {zone}, as in the sample")
    elsewhere = sampled(tmp_path, pd.DataFrame({"t": times("Asia/Tokyo")}))
    assert_served(tmp_path, base | elsewhere | {"inputs": {"t": {"timezone": zone}}}, workflow, rows)
    try_build(tmp_path, base | sampled(tmp_path, pd.DataFrame({"t": times(None)}))).fails(2, "timezone")
    try_build(tmp_path, base | {"inputs": {"t": {"timezone": "Mars/Base"}}}).fails(2, "inputs.t.timezone", "Mars/Base")


def test_a_zone_comes_from_a_joined_table_or_from_the_function_that_made_it(tmp_path):
    rows = pd.DataFrame({"item": np.arange(12), "s": 1_700_000_000 + np.arange(12) * 20_000})
    table = pd.DataFrame({"item": np.arange(12), "added": times("Asia/Tokyo"), "sold": times("-03:30")})
    joined = (["item"] >> ops.JoinExternal(table, on="item"))["added", "sold"] >> hour()
    made = ["s"] >> ops.LambdaOp(lambda x: pd.to_datetime(x, unit="s", utc=True)) >> ops.Rename(name="t")
    workflow = fit(tmp_path, joined + (made >> hour()), rows)
    functions = {"lambda_s": "to_datetime(x, unit='s')", "lambda_t": "x.dt.hour", "lambda_added_sold": "x.dt.hour"}
    assert_served(tmp_path, spec(functions=functions), workflow, rows)
    made = ["s"] >> ops.LambdaOp(lambda x: pd.to_datetime(x, unit="s", utc=True).dt.tz_convert("Asia/Tokyo"))
    fit(tmp_path, made >> ops.Rename(name="t") >> hour(), rows)
    del functions["lambda_added_sold"]
    try_build(tmp_path, spec(functions=functions)).fails(2, "does not record which")


LEVELS = ["low", "medium", "high"]


def tiers(order=LEVELS):
    tier = pd.Categorical(["high", "low", "medium", "medium", "high", "low"], order, ordered=True)
    return pd.DataFrame({"user": [1, 1, 1, 2, 2, 2], "tier": tier, "item": np.arange(6)})


def by_tier(columns):
    return columns >> ops.Groupby("user", ["tier"], {"item": ["list", "last"]})


@pytest.mark.parametrize("engine", ENGINES)
def test_groupby_sorts_a_category_in_its_own_order(tmp_path, engine):
    rows, base = tiers(), spec(engine=engine)
    workflow = fit(tmp_path, by_tier(["user", "tier", "item"]), rows)
    assert_served(tmp_path, base | sampled(tmp_path, rows), workflow, rows, "in the order low, medium, high")
    plain = sampled(tmp_path, rows.astype({"tier": str}))
    try_build(tmp_path, base | plain).fails(2, "sorts by tier", "order: value")
    assert_served(tmp_path, base | plain | {"inputs": {"tier": {"order": LEVELS}}}, workflow, rows)
    assert_served(tmp_path, base | plain | {"inputs": {"tier": {"order": "value"}}}, workflow, tiers(sorted(LEVELS)))


def test_a_joined_category_keeps_its_order(tmp_path):
    rows = tiers().drop(columns="tier")
    joined = ["user", "item"] >> ops.JoinExternal(tiers().drop(columns="user"), on="item")
    assert_served(tmp_path, spec(), fit(tmp_path, by_tier(joined), rows), rows, "low, medium, high")


@pytest.mark.parametrize("ordered", [True, False])
def test_a_vocabulary_never_gives_a_wrong_order(tmp_path, ordered):
    rows = tiers().assign(tier=lambda rows: rows["tier"].cat.set_categories(LEVELS, ordered=ordered))
    encoded = ["tier"] >> ops.Categorify() >> ops.Rename(name="code")
    workflow = fit(tmp_path, by_tier(encoded + ["user", "tier", "item"]), rows)  # noqa: RUF005
    if ordered:
        assert_served(tmp_path, spec(), workflow, rows, "low, medium, high")
    else:
        try_build(tmp_path, spec()).fails(2, "sorts by tier")


def test_x_is_one_column_beyond_doubt_or_must_be_named(tmp_path):
    class Unit(ops.Operator):
        def transform(self, selector, frame):
            return pd.DataFrame({"price_per_quantity": frame.price / frame.quantity, "half_price": frame.price / 2})

        def column_mapping(self, selector):
            return {"price_per_quantity": ["price", "quantity"], "half_price": ["price"]}

    rows = pd.DataFrame({"price": [3.0, 8.0], "quantity": [2.0, 5.0]})
    workflow = fit(tmp_path, ["price", "quantity"] >> Unit(), rows)

    def given(ratio):
        return spec(functions={"Unit_price_quantity": {"price_per_quantity": ratio, "half_price": "x / 2"}})

    try_build(tmp_path, given("x / quantity")).fails(2, "x could be any of price, quantity")
    assert_served(tmp_path, given("price / quantity"), workflow, rows, "for half_price, x is price")


def test_an_unknown_release_is_asked_for_only_where_it_decides(tmp_path):
    def saved_by(version):
        path = tmp_path / "workflow/metadata.json"
        path.write_text(json.dumps({"versions": json.loads(path.read_text())["versions"] | {"nvtabular": version}}))

    rows = events(1)[["shop", "price"]]
    workflow = fit(tmp_path, (["shop"] >> ops.Categorify()) + (["price"] >> ops.Normalize()), rows)
    saved_by("0+unknown")
    assert_served(tmp_path, spec(), workflow, rows)
    workflow = fit(tmp_path, (["price"] >> ops.LogOp()) + (["price"] >> ops.Normalize()), rows)
    for version in ("0+unknown", "0+untagged.1.g23f08"):
        saved_by(version)
        try_build(tmp_path, spec()).fails(1, "metadata.json", "several branches offer price")
    saved_by("23.08.00")
    assert_served(tmp_path, spec(), workflow, rows)
