"""`evaluate` on grouped rows behind a table, against scikit-learn and pandas."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from tests.support import build, cli, save_identity

RNG = np.random.default_rng(0)
ITEMS = pd.DataFrame(
    {
        "item": np.arange(60),
        "x": RNG.permutation(60).astype(np.float32) / 64 + 1 / 64,
        "brand": RNG.choice(list("abc"), 60),
    }
)
ROWS = pd.DataFrame(
    [(user, item) for user in range(40) for item in RNG.choice(60, RNG.integers(2, 12), replace=False)],
    columns=["user", "item"],
).sample(frac=1, random_state=0)
ROWS = ROWS.assign(label=RNG.binomial(1, 0.3, len(ROWS)), grade=RNG.integers(0, 4, len(ROWS)))
JOINED = ROWS.merge(ITEMS, "left")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that groups straddle pieces."""
    monkeypatch.setattr("gen_ensemble.data.formats.ROWS", 50)
    monkeypatch.setattr("gen_ensemble.data.formats.BYTES", 600)


def built(folder, **top_k):
    ITEMS.to_parquet(folder / "items.parquet")
    spec = {"name": "m", "model": save_identity(folder), "tables": {"items": {"path": "items.parquet", "key": "item"}}}
    spec |= {"inputs": {"user": {"dtype": "int64"}}} if top_k.get("group") == "user" else {}
    return build(folder, spec | ({"top_k": {"k": 3, "over": "rows", **top_k}} if top_k else {}))


def evaluate(repository, *flags, rows=ROWS, name="rows.parquet"):
    path = repository.parent.parent / name
    rows.to_csv(path, index=False) if name.endswith(".csv") else rows.to_parquet(path, index=False)
    return cli("evaluate", repository, path, "--json", *flags)


def expected(by, k, label="label", rows=JOINED, served=lambda ranked: ranked):
    ndcg, mrr = [], []
    for _, group in rows.groupby(by):
        if group[label].any():
            best = served(group.dropna(subset="x").sort_values("x", ascending=False, kind="stable"))[:k]
            # Rows of no gain fill the places that are left, so that what was not served lies beyond k.
            gains = [*best[label], *[0] * k, *group.drop(best.index)[label]]
            ndcg.append(metrics.ndcg_score([gains], [-np.arange(len(gains))], k=k))
            mrr.append(next((1 / rank for rank, gain in enumerate(best[label], 1) if gain), 0))
    return {f"ndcg@{k}": np.mean(ndcg), f"mrr@{k}": np.mean(mrr)}


CLICKS = {
    "auc": metrics.roc_auc_score(JOINED["label"], JOINED["x"]),
    "log_loss": metrics.log_loss(JOINED["label"], JOINED["x"]),
}


def found(result):
    return pytest.approx(json.loads(result.passes().out)["metrics"], abs=1e-6)


@pytest.mark.slow
def test_a_group_that_the_pipeline_does_not_read(tmp_path):
    repository = built(tmp_path)
    assert found(evaluate(repository)) == CLICKS
    assert found(evaluate(repository, "--group", "user", name="rows.csv")) == CLICKS | expected("user", 10)
    assert found(evaluate(repository, "--group", "user", "--label", "grade", "-k", 2)) == expected("user", 2, "grade")
    # An unknown item has no score.
    rows = ROWS.assign(item=ROWS["item"].replace([1, 2, 3, 4], 99), user=ROWS["user"].mask(ROWS["user"] < 2))
    report = json.loads(evaluate(repository, "--group", "user", "--threshold", "ndcg=0.99", rows=rows).fails(1).out)
    wanted = expected("user", 10, rows=rows.merge(ITEMS, "left"))
    assert ({name: report["metrics"][name] for name in wanted}, report["failed"]) == (
        pytest.approx(wanted),
        ["ndcg@10"],
    )
    clicked = rows.groupby("user")["label"].any()
    counts = [report["counts"][name] for name in ("groups", "without_positive", "ungrouped_rows")]
    assert counts == [clicked.sum(), (~clicked).sum(), rows["user"].isna().sum()]
    evaluate(repository, "--group", "usr").fails(1, "lacks the column usr", "Did you mean 'user'")
    evaluate(repository, "-k", 3).fails(2, "--group")
    evaluate(repository, "--group", "user", rows=ROWS.assign(label=-1)).fails(1, "negative")
    evaluate(repository, "--group", "user", rows=ROWS.assign(label=0)).fails(1, "no group of user has a label")


@pytest.mark.parametrize("group", ["user", "brand"])
@pytest.mark.ci_cases(1)
def test_the_groups_of_top_k_even_from_a_table(tmp_path, group):
    assert found(evaluate(built(tmp_path, group=group))) == CLICKS | expected(group, 3)


@pytest.mark.slow
@pytest.mark.parametrize("group", ["user", None])
@pytest.mark.ci_cases(1)
def test_caps_change_the_ranking_and_hide_no_row_from_auc(tmp_path, group):
    repository = built(tmp_path, group=group, max_per={"brand": 1})
    capped = expected("user", 3, served=lambda ranked: ranked.drop_duplicates("brand"))
    assert capped != expected("user", 3)
    assert found(evaluate(repository, "--group", "user")) == CLICKS | capped
    evaluate(repository, "--group", "user", "-k", 4).fails(2, "only 3 rows")


@pytest.mark.parametrize("top_k", [{}, {"group": "user"}])
@pytest.mark.ci_cases(1)
def test_auc_of_only_some_rows_meets_no_threshold(tmp_path, top_k):
    repository = built(tmp_path, **top_k)
    evaluate(repository, "--threshold", "auc=0.01").passes()
    rows = ROWS.assign(item=ROWS["item"].mask(ROWS["item"] < 40, 99))
    result = evaluate(repository, "--threshold", "auc=0.01", rows=rows).fails(1, "scored NaN")
    assert json.loads(result.out)["counts"]["nan_scores"] == (ROWS["item"] < 40).sum()
