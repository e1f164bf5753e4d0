"""A workflow shares its raw columns with the spec's features and rules, and neither changes what the other sees."""

import pandas as pd
import pyarrow as pa
import pytest

import gen_ensemble
from tests.support import build, cli, predict
from tests.support.fitting import events, fit, nvt, transform
from tests.support.retrieval import save_sum

PRICES = pd.DataFrame({"item": [1, 2, 3, 4], "price": [19.99, 0.1, 5.0, 20.1]})


@pytest.mark.parametrize("engine", ["compiled", "nvtabular"])
def test_a_workflow_reads_features(tmp_path, engine):
    def with_features(rows):
        return rows.assign(doubled=rows["clicks"] * 2.0, visits=rows["history"].map(len))

    output = (["doubled"] >> nvt.ops.Normalize()) + (["visits", "dest"] >> nvt.ops.Categorify())
    workflow = fit(tmp_path, output, with_features(events(1)))
    spec = {
        "name": "features",
        "workflow": {"path": "workflow", "engine": engine},
        "features": {"doubled": "clicks * 2.0", "visits": "len(history)"},
        "inputs": {"clicks": {"dtype": "int64"}, "history": {"dtype": "int64", "list": True}},
    }
    rows = events(2)
    repository = build(tmp_path, spec)
    served = predict(repository, pa.Table.from_pandas(rows)).to_pandas()
    expected = transform(workflow, with_features(rows)).to_pandas()
    pd.testing.assert_frame_equal(served[list(expected)], expected, check_dtype=False, atol=1e-6)
    cli("verify", repository, "--against", "nvtabular").passes()


@pytest.mark.parametrize(
    "keys",
    [{"where": "price <= budget"}, {"where": "affordable", "features": {"affordable": "price <= budget"}}],
)
def test_a_workflow_of_float32_does_not_round_what_a_rule_compares(tmp_path, keys):
    PRICES.to_parquet(tmp_path / "items.parquet")
    training = PRICES.assign(budget=PRICES["price"]).astype("float32")
    workflow = fit(tmp_path, (["price"] >> nvt.ops.Categorify()) + (["budget"] >> nvt.ops.Normalize()), training)
    spec = {
        "name": "shop",
        "workflow": {"path": "workflow"},
        "model": save_sum(tmp_path, "price", "budget"),
        "tables": {"items": {"path": "items.parquet", "key": "item"}},
        "features": keys.get("features", {}),
        "retrieve": {"item": "item", "sources": {"all": {"sort": "item", "k": 4}}, "where": keys["where"]},
        "top_k": {"k": 4, "over": "candidates"},
        "keep": ["price"],
    }
    results = gen_ensemble.load(build(tmp_path, spec)).predict([{"budget": budget} for budget in PRICES["price"]])
    for budget, result in zip(PRICES["price"], results.to_pylist(), strict=True):
        affordable = PRICES[PRICES["price"] <= budget]
        encoded = transform(workflow, affordable.assign(budget=budget).astype("float32")).to_pandas()
        expected = dict(zip(affordable["price"], encoded["price"] + encoded["budget"], strict=True))
        assert dict(zip(result["price"], result["scores"], strict=True)) == pytest.approx(expected)
