"""`top_k` with `over: catalog`, against a plain sort."""

import json

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import helper, numpy_helper

from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, cli, predict, try_build
from tests.support.parity import assert_same, through_triton
from tests.support.ranking import walk
from tests.support.t4rec import T4REC, t4rec_spec

KEYS = CASES / "workflows/23.08-categorify-keys"
EVENTS = pq.read_table(T4REC / "input.parquet")


def vocabulary(case, name):
    return pq.read_table(case / f"workflow/categories/unique.{name}.parquet")[name].to_pylist()


@pytest.mark.thorough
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
@pytest.mark.ci_cases(18, older=6)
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


def shop_with_tables(folder, ranked):
    """Returns the items with their table's columns, and each store's score for each of them."""
    ids = vocabulary(KEYS, "item")
    rng = np.random.default_rng(5)
    scores = rng.random((10, 3 + len(ids))).astype(np.float32)
    scores[rng.random(scores.shape) < 0.1] = np.nan
    codes = {"ids": np.tile(np.arange(scores.shape[1]), (10, 1))} if ranked else {}
    table_model(folder / "model.onnx", {"logits": scores} | codes)
    # The table lacks the first item, and is in another order than the vocabulary.
    listed = pd.DataFrame({"item": ids[:0:-1]})
    listed["margin"] = rng.random(len(listed))
    listed["maker"] = rng.choice(list("abc"), len(listed))
    listed.to_parquet(folder / "items.parquet")
    return pd.DataFrame({"item": ids}).merge(listed, "left"), scores[:, 3:]


@pytest.mark.graph
@pytest.mark.parametrize("ranked", [False, True])
@pytest.mark.parametrize(
    ("score", "caps"), [("logits * margin", {}), (None, {"maker": 1}), ("logits + margin", {"maker": 2})]
)
@pytest.mark.ci_cases(3, older=1)
@pytest.mark.slow
def test_formulas_and_caps_apply_to_every_item(tmp_path, ranked, score, caps):
    items, scores = shop_with_tables(tmp_path, ranked)
    spec = table_spec(tmp_path, "item", k=4, score=score, max_per=caps, exclude_seen=True)
    repository = build(tmp_path, spec | {"tables": {"items": {"path": "items.parquet", "key": "item"}}})
    rows = pq.read_table(KEYS / "input.parquet")
    served = predict(repository, rows).to_pylist()
    stores = pq.read_table(KEYS / "expected.parquet")["store"].to_pylist()
    for answer, store, seen in zip(served, stores, rows["item"].to_pylist(), strict=True):
        scored = items.assign(logits=scores[store])[items["item"] != seen]
        scored = scored.assign(score=scored.eval(score or "logits"))
        winners = scored.loc[walk(scored, 4, caps)]
        assert answer["item_ids"] == winners["item"].tolist()
        np.testing.assert_allclose(answer["scores"], winners["score"], rtol=1e-6)
    assert "No differences" in cli("verify", repository).passes().out


def test_a_kept_column_is_that_of_the_item_that_was_sent(tmp_path):
    items, _ = shop_with_tables(tmp_path, ranked=False)
    spec = table_spec(tmp_path, "item", score="logits * margin")
    spec |= {"tables": {"items": {"path": "items.parquet", "key": "item"}}, "keep": ["margin"]}
    assert "`keep` gives margin for the request's own item" in try_build(tmp_path, spec).passes().err
    rows = pq.read_table(KEYS / "input.parquet")
    margins = dict(zip(items["item"], items["margin"], strict=True))
    served = predict(tmp_path / "out/model_repository", rows)
    np.testing.assert_allclose(served["margin"], [margins.get(item, np.nan) for item in rows["item"].to_pylist()])


def test_exploration_over_the_catalog_depends_on_its_seed_alone(tmp_path):
    spec = t4rec_spec(explore={"seed": "session_id", "temperature": 5})
    repository = build(tmp_path, spec)
    served = predict(repository, EVENTS)
    plain = json.loads((T4REC / "expected_top10.json").read_text())
    assert all(ours != theirs["item_ids"] for ours, theirs in zip(served["item_ids"].to_pylist(), plain, strict=True))
    items = vocabulary(T4REC, "item_id")
    for result, scores in zip(served.to_pylist(), np.load(T4REC / "expected_scores.npy"), strict=True):
        own_scores = [scores[3 + items.index(item)] for item in result["item_ids"]]
        np.testing.assert_allclose(result["scores"], own_scores, rtol=1e-4, atol=1e-5)
    with Server(repository) as server:
        assert_same(through_triton(server, repository, EVENTS), served)
        last = EVENTS.filter(pa.compute.field("session_id") == plain[-1]["session_id"])
        assert through_triton(server, repository, last)["item_ids"].to_pylist() == served["item_ids"].to_pylist()[-1:]


@pytest.mark.parametrize("ranked", [False, True])
def test_a_formula_does_not_bring_back_what_the_model_masked(tmp_path, ranked):
    items = vocabulary(KEYS, "item")
    scores = np.full((10, 3 + len(items)), -np.inf, np.float32)
    scores[:, 4] = 1
    padded_ids = np.where(np.isinf(scores), 3, 4)
    table_model(tmp_path / "model.onnx", {"logits": scores} | ({"ids": padded_ids} if ranked else {}))
    spec = table_spec(tmp_path, "item", score="exp(logits)", ids="ids" if ranked else None)
    served = predict(build(tmp_path, spec), pq.read_table(KEYS / "input.parquet"))
    assert served["item_ids"].to_pylist() == [[items[1]]] * len(served)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"max_per": {"city": 1}}, "no table gives city for each item"),
        ({"score": "logits - logits[0]"}, "has no positions"),
        ({"explore": {"seed": "item", "temperature": 1}}, "every user would get the same noise"),
    ],
)
def test_a_rule_that_would_be_misread_is_refused(tmp_path, rules, cause):
    shop_with_tables(tmp_path, ranked=False)
    try_build(tmp_path, table_spec(tmp_path, "item", **rules)).fails(2, cause)


def test_a_formula_cannot_take_an_events_column_for_the_items(tmp_path):
    try_build(tmp_path, t4rec_spec(score="OUTPUT__0 * price")).fails(2, "price is a column of the session's events")
