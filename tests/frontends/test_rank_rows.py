"""`top_k` with `over: rows`, against a plain sort of the model's own scores."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.kernels.topk import Order
from gen_ensemble.runtime.server import Server
from tests.support import CRITEO, build, criteo_spec, infer, predict, try_build

pytestmark = pytest.mark.graph
ROWS = pq.read_table(CRITEO / "input.parquet")
USERS = [["zoë", "al", None, "東京"][row % 4] if row else "solo" for row in range(100)]
ROWS = ROWS.append_column("user", pa.array(USERS)).append_column("sku", pa.array(2**60 + np.arange(100)))
EXPECTED = np.load(CRITEO / "expected_scores.npy")
INPUTS = {"user": {"dtype": "string"}, "sku": {"dtype": "int64"}}
GROUPED = {"k": 3, "over": "rows", "group": "user", "item": "sku"}


def best(rows, k):
    return sorted(rows, key=lambda row: -EXPECTED[row])[:k]


@pytest.mark.parametrize("runtime", ["onnx", "native"])
@pytest.mark.parametrize("max_rows", [9, 1024])
def test_the_whole_input_is_ranked_and_ties_keep_their_order(tmp_path, runtime, max_rows):
    spec = criteo_spec(runtime=runtime, top_k={"k": 12, "over": "rows"}, serving={"max_rows": max_rows})
    (result,) = predict(build(tmp_path, spec), ROWS).to_pylist()
    assert result["row_index"] == best(range(100), 12)
    assert result["count"] == 12
    np.testing.assert_allclose(result["scores"], EXPECTED[result["row_index"]], atol=1e-5)


@pytest.mark.parametrize("k", [1, 10, 200])
@pytest.mark.parametrize("rows", [0, 1, 64, 5000])
def test_a_whole_request_is_ranked_like_a_stable_sort(k, rows):
    scores = np.random.default_rng(rows).choice([np.nan, -np.inf, np.inf, 0, -0.0, 1, 2], rows).astype(np.float32)
    sent = Graph().input("scores", scores.dtype, [-1])
    ranked = Order(sent, None, [], k).best(sent)
    positions, count = evaluate([ranked.positions, ranked.count], {"scores": scores})
    winners = [row for row in np.argsort(-scores, kind="stable") if scores[row] > -np.inf][:k]
    assert positions.tolist() == ([winners + [-1] * (k - len(winners))] if rows else [])
    assert count.tolist() == ([len(winners)] if rows else [])


@pytest.mark.parametrize("max_rows", [9, 1024])
def test_groups_items_and_kept_columns(tmp_path, max_rows):
    spec = criteo_spec(inputs=INPUTS, top_k=GROUPED, keep=["label", "I1"], serving={"max_rows": max_rows})
    results = predict(build(tmp_path, spec), ROWS).to_pylist()
    assert [result["user"] for result in results] == ["al", "solo", "zoë", "東京", None]
    for result in results:
        rows = best([row for row in range(100) if USERS[row] == result["user"]], 3)
        assert (result["row_index"], result["count"]) == (rows, len(rows))
        assert result["item_ids"] == [2**60 + row for row in rows]
        assert result["label"] == ROWS["label"].take(rows).to_pylist()


@pytest.mark.server
def test_triton_fills_short_groups_with_markers(tmp_path):
    repository = build(tmp_path, criteo_spec(inputs={"[IC]*": {"dtype": "float64"}, **INPUTS}, top_k=GROUPED))
    rows = ROWS.drop_columns("label")[:2]
    tensors = {name: rows[name].to_numpy()[:, None] for name in rows.column_names}
    tensors = {name: array if name in INPUTS else array.astype(float) for name, array in tensors.items()}
    with Server(repository) as server:
        answer = infer(server.http, "deepfm_ens", tensors)
        empty = infer(server.http, "deepfm_ens", {name: array[:0] for name, array in tensors.items()})
    assert answer["user__out"].tolist() == [["al"], ["solo"]]
    assert answer["item_ids"].tolist() == [[2**60 + 1, -(2**63), -(2**63)], [2**60, -(2**63), -(2**63)]]
    assert answer["count"].dtype == np.int32
    assert answer["count"].tolist() == [[1], [1]]
    assert (answer["scores"][:, 1:] == np.finfo(np.float32).min).all()
    assert empty["scores"].shape == (0, 3)


def test_keep_without_ranking_repeats_each_row(tmp_path):
    results = predict(build(tmp_path, criteo_spec(inputs=INPUTS, keep=["user", "sku"])), ROWS)
    assert results.select(["user", "sku"]).equals(ROWS.select(["user", "sku"]))


def test_a_sample_tells_the_type_of_an_extra_column(tmp_path):
    pq.write_table(ROWS, tmp_path / "sample.parquet")
    results = predict(build(tmp_path, criteo_spec(sample="sample.parquet", keep=["user"])), ROWS)
    assert results["user"].to_pylist() == USERS


@pytest.mark.newest
def test_unknown_columns_are_all_named(tmp_path):
    spec = criteo_spec(top_k={"k": 3, "over": "rows", "item": "c1"}, keep=["lable"])
    try_build(tmp_path, spec).fails(2, "top_k.item", "Did you mean 'C1'", "keep", "Did you mean 'label'")


@pytest.mark.newest
def test_an_input_named_like_an_output_is_refused(tmp_path):
    spec = criteo_spec(inputs={"count": {"dtype": "int64"}}, top_k={"k": 3, "over": "rows", "item": "count"})
    try_build(tmp_path, spec).fails(2, "named like an output")
