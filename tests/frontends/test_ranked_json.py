"""What a ranked response holds beside its scores: filler, nulls, infinity and group keys. It must be standard JSON."""

import json
import math

import numpy as np
import nvtabular as nvt
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gen_ensemble.runtime.server import Server
from tests.support import build, cli, post, predict
from tests.support.retrieval import onnx_model

pytestmark = pytest.mark.graph
LOWEST = float(np.finfo(np.float64).min)
LARGEST_ID = 2**63 - 1


def strict_reply(repository, **columns):
    """By tensor, from a real Triton. It fails on a number that standard JSON cannot spell."""
    form = {"bid": {"shape": [2], "datatype": "FP64"}}  # the model's own input
    inputs = [
        {"name": name, "data": cells, **form.get(name, {"shape": [len(cells), 1], "datatype": "INT64"})}
        for name, cells in columns.items()
    ]
    with Server(repository, flags=["--exit-timeout-secs=1"]) as server:
        status, reply = post(f"http://{server.http}/v2/models/shop_ens/infer", json.dumps({"inputs": inputs}).encode())
    assert status == 200, reply
    json.dumps(reply, allow_nan=False)
    return {output["name"]: output["data"] for output in reply["outputs"]}


@pytest.fixture
def tables(tmp_path):
    items = {"item": [1.0, 2.0, 3.0], "views": [30.0, 20.0, 10.0], "price": [9.5, None, 4.0]}
    users = {"user": [7], "offers": [[1, 2]], "age": pa.array([None], pa.float32()), "spent": [[1.5, None]]}
    for name, columns in {"items": items, "users": users}.items():
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    return {name: {"path": f"{name}.parquet", "key": name[:-1]} for name in ("items", "users")}


def rows_spec(folder, **top_k):
    model = onnx_model(folder, "same", "(double[rows] bid) => (double[rows] same)", "same = Identity(bid)")
    return {"name": "shop", "model": model, "top_k": {"k": 3, "over": "rows", **top_k}}


@pytest.mark.server
def test_a_short_list_of_candidates_with_nulls_and_infinity_is_standard_json(tmp_path, tables):
    spec = {
        "name": "shop",
        "tables": tables,
        "retrieve": {"item": "item", "sources": {"offered": {"column": "offers"}}},
        "top_k": {"k": 3, "over": "candidates", "score": "views / (30 - views)"},
        "keep": ["price", "age", "spent"],
    }
    repository = build(tmp_path, spec)
    reply = strict_reply(repository, user=[7])
    assert (reply["count"], reply["item_ids"][:2]) == ([2], [1, 2])
    assert reply["scores"] == [-LOWEST, 2, LOWEST]
    assert (reply["price__out"], reply["spent__out__values"]) == ([9.5, LOWEST, LOWEST], [1.5, LOWEST])
    (result,) = predict(repository, pa.table({"user": [7]})).to_pylist()
    assert result["scores"] == [math.inf, 2]
    np.testing.assert_equal([result[name] for name in spec["keep"]], [[9.5, math.nan], math.nan, [1.5, math.nan]])
    pq.write_table(pa.table({"user": [7, 8]}), tmp_path / "sent.parquet")
    cli("verify", repository, tmp_path / "sent.parquet").passes()


@pytest.mark.server
def test_a_short_list_of_rows_with_nulls_and_infinity_is_standard_json(tmp_path, tables):
    spec = rows_spec(tmp_path, item="item", group="price", max_per={"views": 1}, score="same / (2 - same)")
    spec |= {"tables": {"items": tables["items"]}, "inputs": {"item": {"dtype": "int64"}}, "keep": ["bid", "views"]}
    repository = build(tmp_path, spec)
    sent = {"item": [2, 99], "bid": [1.0, 2.0]}
    reply = strict_reply(repository, **sent)
    assert (reply["price__out"], reply["bid__out"]) == ([LOWEST], [2, 1, LOWEST])
    assert reply["views__out"] == [LOWEST, 20, LOWEST]
    (result,) = predict(repository, pa.table(sent)).to_pylist()
    assert result["scores"] == [math.inf, 1]
    np.testing.assert_equal([result["price"], result["views"]], [math.nan, [math.nan, 20]])
    pq.write_table(pa.table(sent), tmp_path / "sent.parquet")
    cli("verify", repository, tmp_path / "sent.parquet").passes()


def test_a_column_that_is_kept_twice_comes_once(tmp_path):
    repository = build(tmp_path, rows_spec(tmp_path) | {"keep": ["bid", "bid"]})
    assert predict(repository, pa.table({"bid": [1.0, 2.0]}))["bid"].to_pylist() == [[2, 1]]


@pytest.mark.parametrize(("marker", "least"), [(None, -LARGEST_ID), (-1, -LARGEST_ID - 1)])
@pytest.mark.parametrize("max_rows", [2, 1024])
def test_null_is_a_group_apart_from_every_key(tmp_path, marker, least, max_rows):
    spec = rows_spec(tmp_path, group="user") | {"serving": {"max_rows": max_rows}}
    spec["inputs"] = {"user": {"dtype": "int64", "null_value": marker}}
    users = [None, LARGEST_ID, least, LARGEST_ID - 1, None, LARGEST_ID]
    results = predict(build(tmp_path, spec), pa.table({"user": users, "bid": np.arange(6.0)}))
    assert results["user"].to_pylist() == [least, LARGEST_ID - 1, LARGEST_ID, None]
    assert results["row_index"].to_pylist() == [[2], [3], [5, 1], [4, 0]]


def test_a_null_sorts_after_the_largest_integer_in_a_groupby(tmp_path):
    events = pd.DataFrame({"session": [1, 1, 1], "time": pd.array([None, LARGEST_ID, 0], "Int64"), "page": [1, 2, 3]})
    grouped = list(events) >> nvt.ops.Groupby(["session"], sort_cols=["time"], aggs={"page": ["list"]})
    nvt.Workflow(grouped).fit(nvt.Dataset(events.fillna(5).astype("int64"), cpu=True)).save(str(tmp_path / "workflow"))
    results = predict(build(tmp_path, {"name": "pages", "workflow": {"path": "workflow"}}), pa.table(events))
    assert results["page_list"].to_pylist() == [events.sort_values("time")["page"].tolist()]
