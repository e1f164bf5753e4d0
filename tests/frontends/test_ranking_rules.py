"""`score`, `max_per` and `explore`, against a plain walk down what PyTorch scores."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import Tensor, nn

from gen_ensemble.data import formats
from gen_ensemble.runtime.server import Server
from tests.support import build, cli, predict, seeds, try_build
from tests.support.ranking import walk

pytestmark = pytest.mark.graph


class Heads(nn.Module):
    def forward(self, appeal: Tensor) -> dict[str, Tensor]:
        return {"click/p": appeal * 0.5, "classes": torch.stack([appeal, 4 - appeal], 1)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("heads") / "model.pt"
    torch.jit.script(Heads()).save(path)
    return {"framework": "pytorch", "path": str(path), "inputs": {"appeal": {"dtype": "float32", "shape": [-1]}}}


def shop(folder, rng, rows=90):
    def holes(values):
        return pd.Series(values).mask(rng.random(len(values)) < 0.1)

    items = pd.DataFrame(
        {
            "item": np.arange(40),
            "brand": holes(rng.choice(list("abcdé"), 40)),
            "price": holes(rng.integers(1, 4, 40).astype(float)),
            "size": holes(rng.integers(0, 5, 40)).astype("Int8"),
        }
    )
    items.to_parquet(folder / "items.parquet")
    sent = pd.DataFrame(
        {
            "item": rng.integers(0, 44, rows),
            "user": rng.integers(0, 3, rows),
            "seller": rng.integers(0, 6, rows),
            "appeal": rng.integers(0, 5, rows).astype(np.float32),
        }
    )
    return sent, sent.merge(items, "left")


def spec_of(model, max_rows=1024, **top_k):
    inputs = {name: {"dtype": "int64"} for name in ("user", "seller") if name in str(top_k)}
    return {
        "name": "rules",
        "tables": {"items": {"path": "items.parquet", "key": "item"}},
        "inputs": inputs,
        "model": model,
        "top_k": {"over": "rows", "item": "item", **top_k},
        "keep": ["price"],
        "serving": {"max_rows": max_rows},
    }


SCORES = {
    "click/p": lambda rows: rows["appeal"] / 2,
    "`click/p` * price": lambda rows: rows["appeal"] / 2 * rows["price"],
    "classes[1] + (brand == 'a')": lambda rows: 4 - rows["appeal"] + (rows["brand"] == "a"),
}


@pytest.mark.parametrize("seed", seeds(12, older=(0, 3, 5, 6, 11)))
@pytest.mark.ci_cases(4, older=1)
def test_random_rules_give_the_plain_walk_however_the_rows_are_split(tmp_path, monkeypatch, model, seed):
    rng = np.random.default_rng(seed)
    sent, rows = shop(tmp_path, rng)
    caps = {str(name): int(rng.integers(1, 4)) for name in rng.permutation(["brand", "size", "seller"])[: seed % 4]}
    score, group, k = list(SCORES)[seed % 3], [None, "user", "brand"][seed // 4], int(rng.integers(2, 12))
    rows["score"] = SCORES[score](rows)
    groups = [one for _, one in rows.groupby(group, dropna=False)] if group else [rows]
    expected = [walk(one, k, caps) for one in groups]
    for max_rows in (1024, int(rng.integers(1, 12))):
        repository = build(tmp_path, spec_of(model, max_rows, k=k, score=score, max_per=caps, group=group))
        results = predict(repository, pa.table(sent))
        assert results["row_index"].to_pylist() == expected
        assert results["scores"].to_pylist() == [rows["score"][one].tolist() for one in expected]
        assert results["item_ids"].to_pylist() == [rows["item"][one].tolist() for one in expected]
        assert set(results.column_names) == {"scores", "count", "item_ids", "row_index", "price", group or "count"}
        if max_rows == 1024:
            cli("verify", repository, tmp_path / "rows.parquet").passes()
        monkeypatch.setattr(formats, "ROWS", 16)


def test_a_chain_of_caps_that_free_each_other_is_followed_to_its_end(tmp_path, model):
    """Each row clashes with the one before it, so whether the last wins depends on the first."""
    shop(tmp_path, np.random.default_rng(0))
    place = np.arange(60)
    sent = pa.table({"item": place, "user": place // 2, "seller": (place + 1) // 2, "appeal": -place.astype("f4")})
    spec = spec_of(model, k=25, score="click/p", max_per={"user": 1, "seller": 1})
    assert predict(build(tmp_path, spec), sent)["row_index"].to_pylist() == [list(range(0, 50, 2))]


@pytest.mark.server
def test_triton_gives_the_same_ranking_in_small_requests(tmp_path, model):
    sent, rows = shop(tmp_path, np.random.default_rng(1))
    rows["score"], caps = SCORES["`click/p` * price"](rows), {"brand": 2, "size": 1}
    repository = build(tmp_path, spec_of(model, 7, k=6, score="`click/p` * price", max_per=caps))
    with Server(repository) as server:
        assert predict(repository, pa.table(sent), "--url", server.http)["row_index"].to_pylist() == [
            walk(rows, 6, caps)
        ]
        assert len(predict(repository, pa.table(sent)[:0], "--url", server.http)) == 0


def test_exploring_draws_from_the_softmax_and_a_seed_repeats(tmp_path, model):
    shop(tmp_path, np.random.default_rng(0))
    draws, appeal = 4000, np.array([0, 1, 2, 4], np.float32)
    sent = pd.DataFrame(
        {"user": np.repeat(np.arange(draws), 4), "item": [*range(4)] * draws, "appeal": [*appeal] * draws}
    )
    spec = spec_of(model, 999, k=2, group="user", score="click/p", explore={"temperature": 2.0, "seed": "user"})
    repository = build(tmp_path, spec)
    results = predict(repository, pa.table(sent))
    drawn = np.array(results["item_ids"].to_pylist())
    assert (results["scores"].to_pylist() == appeal[drawn] / 2).all()
    chance = torch.softmax(torch.tensor(appeal) / 2 / 2, 0).numpy()
    pairs = chance[:, None] * chance / (1 - chance[:, None]) * (1 - np.eye(4))
    np.testing.assert_allclose(np.bincount(drawn @ [4, 1], minlength=16) / draws, pairs.ravel(), atol=0.02)
    again = predict(repository, pa.Table.from_pandas(sent[:400].sample(frac=1, random_state=0)))
    assert again["item_ids"].to_pylist() == drawn[:100].tolist()
    cli("verify", repository).passes()


@pytest.mark.newest
@pytest.mark.parametrize(
    ("top_k", "phrases"),
    [
        ({"score": "`click/p` * prize"}, ["top_k.score", "Did you mean 'price'"]),
        ({"score": "click/p * price"}, ["top_k.score", "backticks"]),
        ({"score": "brand"}, ["top_k.score", "is text"]),
        ({"score": "classes[2]"}, ["top_k.score", "no place 2"]),
        ({"score": "classes * 2"}, ["OUTPUT[1]"]),
        ({"score": "click/p", "max_per": {"brnd": 1}}, ["top_k.max_per.brnd", "Did you mean 'brand'"]),
        ({"score": "click/p", "max_per": {"brand": 0}}, ["top_k.max_per.brand"]),
    ],
)
@pytest.mark.ci_cases(4)
def test_mistakes_are_named(tmp_path, model, top_k, phrases):
    shop(tmp_path, np.random.default_rng(0))
    try_build(tmp_path, spec_of(model, k=3, **top_k)).fails(2, *phrases)
