"""`candidates` writes the very rows that the served ranker gets."""

import lightgbm
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml

import gen_ensemble
from gen_ensemble.data.rows import conform
from gen_ensemble.errors import Error
from gen_ensemble.runtime.tensors import Encoded
from gen_ensemble.tools.batch import candidates as tool
from tests.support import build, cli, predict
from tests.support.recommender import Cinema, recommend

SOURCES = {
    "als": {"query": "user_vec", "embeddings": "vectors.parquet", "metric": "l2", "k": 12},
    "popular": {"sort": "views", "k": 6},
}
INPUTS = ["als_similarity", "als_rank", "popular_rank", "shared", "repeats", "change", "closeness", "dear", "price"]


@pytest.fixture
def cinema(tmp_path):
    return Cinema(tmp_path, np.random.default_rng(2), text_ids=True)


def try_candidates(folder, spec, rows, *flags):
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    if rows is not None:
        rows.to_parquet(folder / "rows.parquet", index=False)
    return cli("candidates", folder / "spec.yaml", folder / "rows.parquet", "-o", folder / "candidates.parquet", *flags)


def candidates(folder, spec, rows, *flags):
    try_candidates(folder, spec, rows, *flags).passes()
    return pq.read_table(folder / "candidates.parquet").to_pandas()


@pytest.mark.parametrize("shortlist", [None, {"k": 7, "score": "shared"}])
@pytest.mark.ci_cases(1)
def test_a_ranker_that_is_trained_on_them_is_served_the_same_bits(tmp_path, cinema, shortlist):
    spec = cinema.spec(SOURCES, {"k": 30, "score": "prediction"}, exclude=["history"], shortlist=shortlist)
    spec["features"] |= {"closeness": "cosine(user_vec, item_vec) / (price + 0.1)", "doubled": "prediction * 2"}
    spec |= {"model": {"framework": "lightgbm", "path": "ranker.txt"}, "keep": ["price"], "serving": {"fuse": False}}
    liked = [cinema.items["item"][number::3].tolist() for number in range(len(cinema.sent))]
    rows = candidates(tmp_path, spec, cinema.sent.assign(liked=liked), "--label", "liked").sort_values(
        "row_index", kind="stable"
    )

    assert "doubled" not in rows
    assert rows["label"].tolist() == [
        int(item in liked[row]) for row, item in zip(rows["row_index"], rows["item"], strict=True)
    ]
    unranked = spec | {"model": None, "top_k": {"k": 30, "score": "mood"}}
    for number, own in rows.groupby("row_index"):
        expected = recommend(cinema, unranked, number)[0].sort_index()
        assert own["item"].tolist() == expected["item"].tolist()
        for name in ("als_rank", "als_similarity", "shared", "repeats", "change"):
            np.testing.assert_array_equal(own[name].astype(float), expected[name].astype(float))

    features = rows[INPUTS].astype(float)
    ranker = lightgbm.train({"min_data_in_leaf": 2, "verbose": -1}, lightgbm.Dataset(features, rows["label"]), 5)
    ranker.save_model(tmp_path / "ranker.txt")
    pipeline = gen_ensemble.load(build(tmp_path, spec))
    inputs = pipeline.manifest.contract.inputs
    fed = {}
    pipeline.ensemble.trace(
        Encoded(conform(cinema.sent, inputs), inputs).request(0, len(cinema.sent)),
        lambda step, given, _: fed.update({step: given}),
    )
    (matrix,) = fed["cinema"].values()
    np.testing.assert_array_equal(matrix, features.to_numpy().astype(matrix.dtype), strict=True)
    scores = predict(pipeline.repository, tmp_path / "sent.parquet")["scores"].to_pylist()
    expected = pd.Series(ranker.predict(features)).groupby(rows["row_index"].to_numpy()).max()
    np.testing.assert_allclose([own[0] for own in scores], expected, rtol=1e-5)


def test_a_user_with_a_row_for_each_held_out_item_is_one_user(tmp_path, cinema):
    spec = cinema.spec({"popular": SOURCES["popular"]}, where="popular_rank > 1") | {"features": {}, "top_k": None}
    del spec["tables"]["tastes"]
    best = cinema.items.sort_values("views", ascending=False, kind="stable")["item"].tolist()
    held_out = pd.DataFrame({"user": [3, 4, 3, 5], "next": [best[1], best[2], best[3], None]})
    rows = candidates(tmp_path, spec, held_out, "--label", "next")
    assert rows.groupby("row_index").size().to_dict() == {0: 5, 1: 5, 3: 5}
    assert sorted(map(tuple, rows[rows["label"] == 1][["row_index", "popular_rank"]].to_numpy())) == [
        (0, 2),
        (0, 4),
        (1, 3),
    ]
    try_candidates(tmp_path, spec, held_out, "--label", "user").fails(2, "would see its own target")
    try_candidates(tmp_path, spec, held_out, "--label", "nxt").fails(1, "nxt")
    try_candidates(tmp_path, spec | {"retrieve": None}, held_out).fails(2, "no `retrieve`")


def test_an_interrupted_job_resumes_with_workers(tmp_path, cinema, monkeypatch):
    spec = cinema.spec(SOURCES, {"score": "shared"})
    monkeypatch.setattr(tool, "_USERS_PER_PART", 3)
    whole = candidates(tmp_path, spec, cinema.sent)
    score = tool.Scorer.__call__

    def failing_late(self, part, send=None):
        if part.table[tool.NUMBER][0].as_py() >= 6:
            raise Error("stopped")
        return score(self, part, send)

    with monkeypatch.context() as patch:
        patch.setattr(tool.Scorer, "__call__", failing_late)
        try_candidates(tmp_path, spec, None).fails(1, "stopped")
    assert "2 parts came from an earlier run" in try_candidates(tmp_path, spec, None, "--workers", 2).passes().err
    pd.testing.assert_frame_equal(pq.read_table(tmp_path / "candidates.parquet").to_pandas(), whole)
