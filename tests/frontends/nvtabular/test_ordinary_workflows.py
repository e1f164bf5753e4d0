"""Workflows as NVIDIA's notebooks and their readers write them. None may be refused."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.support import build, predict, try_build
from tests.support.fitting import events, fit, nvt, transform
from tests.support.parity import assert_same

ops = nvt.ops
TRAINING, ROWS = events(1), events(2, 40, 1.5)
SHOPS = pd.DataFrame(
    {
        "shop": np.arange(12, dtype=np.int32),
        "kind": pd.Categorical(list("abc") * 4),
        "floor": pd.Categorical.from_codes([0, 1, 2] * 4, pd.RangeIndex(3)),
        "wait": pd.to_timedelta(np.arange(12), "s"),
        "tags": [["x", "y"][: n % 3] for n in range(12)],
        "name": pd.array(list("abcdefghijkl"), "string"),
    }
)


def spec(**workflow):
    return {"name": "w", "workflow": {"path": "workflow", **workflow}}


def join(table, *wanted, **options):
    return (["shop"] >> ops.JoinExternal(table, on="shop", **options))[list(wanted)]


def bucketize(bounds):
    return ["price"] >> ops.Bucketize({"price": bounds})


CASES = {
    "range": lambda: bucketize(range(0, 20, 2)),
    "quantiles": lambda: bucketize(TRAINING["price"].quantile([0.25, 0.5, 0.75])),
    "index": lambda: bucketize(pd.Index([1.0, 2.5])),
    "join categories": lambda: join(SHOPS, "kind", "floor", "tags", "name") >> ops.Categorify(),
    "join beside odd columns": lambda: join(SHOPS.assign(odd=[1j, "a"] * 6), "name"),
    "join dates": lambda: join(SHOPS.assign(opened=pd.Timestamp(0).date()), "opened") >> ops.Categorify(),
    "join a dataset": lambda: join(nvt.Dataset(SHOPS[["shop", "name"]], cpu=True), "name"),
    "join disk cache": lambda: join(SHOPS[["shop", "name"]], "name", cache="disk"),
    "join without repeats": lambda: join(pd.concat([SHOPS[["shop", "name"]]] * 2), "name", drop_duplicates_ext=True),
    "target mean": lambda: ["shop", ["shop", "dest"]] >> ops.TargetEncoding(["label", "clicks"], kfold=1, out_dtype="float32"),
    "builtin dtype": lambda: ["dest"] >> ops.Categorify(dtype=int),
    "split_out": lambda: ["item"] >> ops.Categorify(split_out=2),
    "any": lambda: ["session", "flag", "zone"] >> ops.Groupby("session", aggs=["any", "all"]),
    "builtin list": lambda: ["shop", "order", "item"] >> ops.Groupby("shop", "order", {"item": [list]}),
    "fill a time": lambda: ["when"] >> ops.FillMissing(pd.Timestamp("2020-01-01")),
    "clip to infinity": lambda: ["clicks"] >> ops.Clip(0, np.inf),
    "one out_path": lambda: (["item"] >> ops.Categorify()) + (["item"] >> ops.Categorify(max_size=9) >> ops.Rename(name="x")),
    "one out_path, chained": lambda: ["item"] >> ops.Categorify() >> ops.Categorify(),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_it_is_served_as_nvtabular_transforms_it(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    workflow = fit(tmp_path, CASES[name](), TRAINING)
    rows = ROWS.assign(when=ROWS["when"].where(ROWS["flag"]))
    assert_same(predict(build(tmp_path, spec()), pa.table(rows)), transform(workflow, rows))


def test_a_joined_column_that_no_tensor_holds_is_named(tmp_path):
    fit(tmp_path, join(SHOPS.assign(odd=[1j, "a"] * 6), "odd"), TRAINING)
    try_build(tmp_path, spec()).fails(1, "column odd has a type that no tensor can hold")


@pytest.mark.parametrize(("left", "gone"), [("whole", "top"), ("top", "whole")])
def test_of_two_vocabularies_on_one_name_only_the_overwritten_one_is_refused(tmp_path, left, gone):
    whole = ["item"] >> ops.Categorify(out_path=str(tmp_path / "whole")) >> ops.Rename(name="whole")
    top = ["item"] >> ops.Categorify(max_size=9, out_path=str(tmp_path / "top")) >> ops.Rename(name="top")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        workflow = nvt.Workflow(whole + top).fit(nvt.Dataset(TRAINING, cpu=True))
    expected = transform(workflow, ROWS)
    workflow.save(str(tmp_path / "workflow"))
    # Which one `save` copies last varies from run to run.
    shutil.copy(tmp_path / left / "categories/unique.item.parquet", tmp_path / "workflow/categories")
    assert_same(predict(build(tmp_path, spec(columns=[left])), pa.table(ROWS)), expected, [left])
    try_build(tmp_path, spec(columns=[gone])).fails(1, "another Categorify also encodes item", "the file has")


def test_two_vocabularies_of_one_size_cannot_be_told_apart(tmp_path):
    plain = ["shop"] >> ops.Categorify(out_path="first") >> ops.Rename(name="plain")
    logged = ["shop"] >> ops.LogOp() >> ops.Categorify(out_path="second") >> ops.Rename(name="logged")
    fit(tmp_path, plain + logged, TRAINING)
    for name in ("plain", "logged"):
        try_build(tmp_path, spec(columns=[name])).fails(1, "nothing tells whose is left")
