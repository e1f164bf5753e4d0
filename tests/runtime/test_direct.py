"""`Pipeline.predict` sends columns that need no conversion as they are. Expected values are NVTabular's."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gen_ensemble
from gen_ensemble.errors import Error
from gen_ensemble.runtime import pipeline as api
from tests.support import build
from tests.support.fitting import events, fit, nvt, transform
from tests.support.parity import assert_same

NAMES = ["item", "shop", "tiny", "price"]
ROWS = events(1, 40, spread=1.5)[NAMES]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, ops = tmp_path_factory.mktemp("direct"), nvt.ops
    graph = (["item", "shop"] >> ops.Categorify()) + (["tiny", "price"] >> ops.FillMissing(3) >> ops.Normalize())
    workflow = fit(folder, graph, events(0)[NAMES])
    spec = {"name": "direct", "workflow": {"path": "workflow"}, "serving": {"max_rows": len(ROWS)}}
    return gen_ensemble.load(build(folder, spec)), workflow


def arrays(frame):
    return {name: frame[name].to_numpy() for name in frame}


@pytest.mark.parametrize("form", [pd.DataFrame, arrays, pa.Table.from_pandas])
def test_ready_columns_are_not_converted(fitted, monkeypatch, form):
    pipeline, workflow = fitted
    rows = ROWS.assign(unused="x").iloc[::-2, ::-1]
    converted = pipeline.predict(rows.to_dict("records"))
    monkeypatch.delattr(api, "conform")
    served = pipeline.predict(form(rows))
    assert_same(served, transform(workflow, rows[NAMES].reset_index(drop=True)))
    assert served.equals(converted)


@pytest.mark.parametrize("rows", [ROWS[:0], pd.concat([ROWS, ROWS[:1]], ignore_index=True), ROWS.astype({"shop": int})])
def test_other_sizes_and_types_still_answer(fitted, rows):
    pipeline, workflow = fitted
    expected = pa.concat_tables([transform(workflow, ROWS)] * 2)[: len(rows)]
    assert_same(pipeline.predict(rows), expected)


def test_every_spelling_of_null_is_one(fitted):
    pipeline, workflow = fitted
    null, shops = np.arange(len(ROWS)) % 3 == 0, ROWS["shop"].to_numpy()
    # On a CPU, NVTabular raises on a null among integers.
    codes = np.where(null, nvt.ops.categorify.NULL_OFFSET, transform(workflow, ROWS)["shop"])
    for rows in (
        ROWS.assign(shop=np.where(null, np.int32(-(2**31)), shops)),
        ROWS.assign(shop=pd.arrays.IntegerArray(shops, null)),
        arrays(ROWS) | {"shop": np.ma.array(shops, mask=null)},
        pa.table(arrays(ROWS) | {"shop": pa.array(shops, mask=null)}),
    ):
        assert_same(pipeline.predict(rows), pa.table({"shop": codes}))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS.drop(columns="shop"), "lacks the column shop"),
        (ROWS[[*NAMES, "shop"]], "several columns named shop"),
        (arrays(ROWS) | {"shop": ROWS["shop"].to_numpy()[:1]}, "differ in length"),
    ],
)
def test_faults_are_still_named(fitted, rows, message):
    with pytest.raises(Error, match=message):
        fitted[0].predict(rows)
