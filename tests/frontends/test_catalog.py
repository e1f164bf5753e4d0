"""`top_k` with `over: catalog`, against a plain sort."""

import json

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import helper, numpy_helper

from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, predict, try_build
from tests.support.parity import assert_same, through_triton
from tests.support.t4rec import T4REC, t4rec_spec

KEYS = CASES / "workflows/23.08-categorify-keys"
EVENTS = pq.read_table(T4REC / "input.parquet")


def vocabulary(case, name):
    return pq.read_table(case / f"workflow/categories/unique.{name}.parquet")[name].to_pylist()


def test_transformers4rec_alone_in_company_and_through_triton(tmp_path):
    repository = build(tmp_path, t4rec_spec())
    expected = json.loads((T4REC / "expected_top10.json").read_text())
    served = predict(repository, EVENTS)
    assert served.select(["session_id", "item_ids"]).to_pylist() == expected
    with Server(repository) as server:
        assert_same(through_triton(server, repository, EVENTS), served)
        assert len(through_triton(server, repository, EVENTS[:0])) == 0
        for one in expected:
            alone = through_triton(
                server, repository, EVENTS.filter(pa.compute.field("session_id") == one["session_id"])
            )
            assert alone["item_ids"].to_pylist() == [one["item_ids"]]


def test_seen_items_are_excluded_beyond_the_models_window(tmp_path):
    served = predict(build(tmp_path, t4rec_spec(k=119, exclude_seen=True)), EVENTS).to_pylist()
    items, events = vocabulary(T4REC, "item_id"), EVENTS.to_pandas()
    for result, scores in zip(served, np.load(T4REC / "expected_scores.npy"), strict=True):
        seen = set(events["item_id"][events["session_id"] == result["session_id"]])
        ranked = [items[position] for position in np.argsort(-scores[3:]) if items[position] not in seen]
        assert (result["item_ids"][:10], set(result["item_ids"]), result["count"]) == (
            ranked[:10],
            set(ranked),
            len(ranked),
        )


def table_model(path, tables):
    """Each output is the row of its table that the encoded `store` picks."""
    nodes = [helper.make_node("Gather", [f"{name}_table", "store"], [name]) for name in tables]
    outputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(one.dtype), [None, one.shape[1]])
        for name, one in tables.items()
    ]
    inputs = [helper.make_tensor_value_info("store", onnx.TensorProto.INT64, [None])]
    constants = [numpy_helper.from_array(one, f"{name}_table") for name, one in tables.items()]
    onnx.save(
        helper.make_model(
            helper.make_graph(nodes, "g", inputs, outputs, constants), opset_imports=[helper.make_opsetid("", 17)]
        ),
        path,
    )


def table_spec(folder, item, **top_k):
    return {
        "name": "table",
        "workflow": {"path": str(KEYS / "workflow")},
        "model": {"framework": "onnx", "path": str(folder / "model.onnx")},
        "top_k": {"k": 6, "over": "catalog", "item": item, **top_k},
    }


@pytest.mark.slow
@pytest.mark.graph
@pytest.mark.parametrize("item", ["city", "item", "hist"])
@pytest.mark.parametrize("extra", [0, 2, 500])
@pytest.mark.parametrize("ranked", [False, True])
def test_only_real_unseen_items_with_real_scores_rank(tmp_path, item, extra, ranked):
    items, rows = vocabulary(KEYS, item), pq.read_table(KEYS / "input.parquet")
    rng, width = np.random.default_rng(extra), 3 + len(items) + extra
    scores = rng.integers(0, 5, (10, width)).astype(np.float32)
    scores[:, :3] = scores[:, 3 + len(items) :] = 9
    scores[rng.random(scores.shape) < 0.2] = np.nan
    scores[2, 5:], scores[3] = -np.inf, np.nan
    table_model(
        tmp_path / "model.onnx", {"logits": scores} | ({"ids": np.tile(np.arange(width), (10, 1))} if ranked else {})
    )
    result = try_build(tmp_path, table_spec(tmp_path, item, exclude_seen=True)).passes()
    assert ("the rest are never returned" in result.err) == (extra > 0 and not ranked)

    served = predict(tmp_path / "out/model_repository", rows).to_pylist()
    stores = pq.read_table(KEYS / "expected.parquet")["store"].to_pylist()
    for answer, store, sent in zip(served, stores, rows[item].to_pylist(), strict=True):
        seen = sent if isinstance(sent, list) else [sent]
        scored = [
            (one, score)
            for one, score in zip(items, scores[store, 3:], strict=False)
            if score > -np.inf and one not in seen
        ]
        best = sorted(scored, key=lambda pair: -pair[1])[:6]
        assert list(zip(answer["item_ids"], answer["scores"], strict=True)) == best
    assert len(predict(tmp_path / "out/model_repository", rows[:0])) == 0


def test_too_few_scores_and_a_wrong_item_are_errors(tmp_path):
    table_model(tmp_path / "model.onnx", {"logits": np.zeros((10, 2 + len(vocabulary(KEYS, "city"))), np.float32)})
    try_build(tmp_path, table_spec(tmp_path, "city")).fails(2, "the model scores", "vocabulary of city")
    try_build(tmp_path, table_spec(tmp_path, "City")).fails(2, "Did you mean 'city'")
