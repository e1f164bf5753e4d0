"""Plans that no spec can state, and the plan that `inspect` shows."""

import numpy as np
import pyarrow as pa
import pytest

from gen_ensemble.compiler import compile as compiler
from gen_ensemble.frontends.planner import plan_pipeline
from gen_ensemble.ir.plan import Predict, TopK
from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, cli
from tests.support.parity import through_triton
from tests.support.ranking import walk
from tests.support.retrieval import Shop, proposed, ranker, tower


@pytest.mark.parametrize("model_between", [False, True])
def test_a_second_ranking_reads_the_score_of_the_first(tmp_path, monkeypatch, model_between):
    shop = Shop(tmp_path, np.random.default_rng(3))
    source = {"model": tower(tmp_path), "embeddings": "embedded.parquet", "k": 20, "metric": "dot"}
    spec = shop.spec({"near": source}, {"k": 3, "score": "short_score * 2 + appeal", "max_per": {"shelf": 1}})
    spec["model"] = ranker(tmp_path)

    def with_a_short_list(artifacts, scratch):
        plan = plan_pipeline(artifacts, scratch)
        (model,) = plan.nodes(Predict)
        below = model.input if model_between else model
        short_list = TopK(below, 8, "near_similarity - rating", "item", name="short", label="short list")
        return plan.replacing(below, short_list)

    monkeypatch.setattr(compiler, "plan_pipeline", with_a_short_list)
    repository = build(tmp_path, spec)
    with Server(repository) as server:
        served = through_triton(server, repository, pa.Table.from_pandas(shop.sent)).to_pylist()

    assert len(served) == len(shop.sent)
    assert sum(len(result["item_ids"]) for result in served) > len(served)
    for number, result in enumerate(served):
        pairs, lists = shop.pairs(number)
        similarity = proposed(pairs, lists, source)
        candidates = pairs.loc[similarity.index].assign(score=similarity - pairs["rating"]).sort_index()
        short = candidates.loc[walk(candidates, 8, {})]
        short["score"] = short["score"] * 2 + short["mood"] * short["price"]
        winners = short.loc[walk(short, 3, {"shelf": 1})]
        assert result["item_ids"] == winners["item"].tolist()
        np.testing.assert_allclose(result["scores"], winners["score"].to_numpy(float))


def test_inspect_prints_the_plan_before_and_after_the_passes(tmp_path):
    shop = Shop(tmp_path, np.random.default_rng(0))
    repository = build(tmp_path, shop.spec(where="rating > 2 and price < budget"))
    planned, optimized = cli("inspect", repository, "--plan").passes().out.split("As optimized")
    assert "Filter rating > 2 and price < budget\n" in planned
    assert [line.strip() for line in optimized.splitlines() if "Filter" in line] == [
        "Filter price < budget",
        "Filter rating > 2",
    ]
    cli("inspect", CASES / "t4rec/workflow", "--plan").fails(2, "no logical plan")
