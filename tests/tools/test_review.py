"""Cut-offs, slices, intervals, `compare --label` and the pages, against scikit-learn, SciPy and pandas."""

import base64
import json
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

from tests.support import build, cli, save_identity

RNG = np.random.default_rng(0)
USERS, ITEMS, K = 300, 40, 5
TASTES = RNG.normal(size=(USERS, 4)).astype("f4")
VECTORS = RNG.normal(size=(ITEMS, 4)).astype("f4")
SCORES = {"good": TASTES @ VECTORS.T, "poor": (TASTES * [1, 1, 0, 0]) @ VECTORS.T}
RIGHT = np.argsort(np.argsort(-SCORES["good"] - RNG.normal(size=(USERS, ITEMS)))) < 3
TEXTS = ["$x^2$ and $\\frac$", "</td><script>alert(1)</script>", "東京 القاهرة", "bell\a"]
ROWS = pd.DataFrame({"user": range(USERS), "bought": list(map(np.flatnonzero, RIGHT))})
ROWS["city"] = RNG.choice([*TEXTS, None], USERS)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that users and tied scores straddle pieces."""
    monkeypatch.setattr("gen_ensemble.data.formats.ROWS", 128)
    monkeypatch.setattr("gen_ensemble.data.formats.BYTES", 4000)


def recommender(folder, tastes, sources, **top_k):
    pd.DataFrame({"user": range(USERS), "taste": list(tastes.astype("f4"))}).to_parquet(folder / "users.parquet")
    pd.DataFrame({"item": np.arange(ITEMS), "vector": list(VECTORS), "views": -np.arange(ITEMS)}).to_parquet(
        folder / "items.parquet"
    )
    tables = {"users": {"path": "users.parquet", "key": "user"}, "items": {"path": "items.parquet", "key": "item"}}
    top_k = {"k": K, "over": "candidates", **top_k}
    return build(
        folder, {"name": "m", "tables": tables, "retrieve": {"item": "item", "sources": sources}, "top_k": top_k}
    )


def near(k):
    return {"near": {"query": "taste", "embeddings": {"column": "vector"}, "k": k}}


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    tastes = {"good": TASTES, "poor": TASTES * [1, 1, 0, 0]}
    return {name: recommender(tmp_path_factory.mktemp(name), tastes[name], near(K)) for name in tastes}


def saved(folder, rows=ROWS):
    rows.to_parquet(folder / "rows.parquet")
    return folder / "rows.parquet"


def evaluated(repository, path, *flags):
    return json.loads(cli("evaluate", repository, path, "--json", *flags).passes().out)


def ndcgs(name, k=K):
    return np.array(
        [metrics.ndcg_score([right], [scores], k=k) for right, scores in zip(RIGHT, SCORES[name], strict=True)]
    )


def close_to_scipy(interval, *samples, statistic=np.mean, **options):
    """Two bootstraps differ by their draws, so the ends must agree to an eighth of the width."""
    low, high = stats.bootstrap(samples, statistic, method="percentile", random_state=0, **options).confidence_interval
    return interval == pytest.approx([low, high], abs=(high - low) / 8)


@pytest.mark.slow
def test_cut_offs_slices_coverage_and_intervals(builds, tmp_path):
    path = saved(tmp_path, ROWS.explode("bought").astype({"bought": int}).sample(frac=1, random_state=0))
    flags = ["--label", "bought", "-k", K, "-k", 1, "--by", "city"]
    report = evaluated(builds["good"], path, *flags)
    assert report == evaluated(builds["good"], path, *flags)
    for k in (1, K):
        values = ndcgs("good", k)
        assert report["metrics"][f"ndcg@{k}"] == pytest.approx(values.mean())
        assert close_to_scipy(report["intervals"][f"ndcg@{k}"], values)
        assert report["results"][f"coverage@{k}"] == len(np.unique(np.argsort(-SCORES["good"])[:, :k])) / ITEMS
        found = {part["value"]: part["metrics"][f"ndcg@{k}"] for part in report["slices"]["city"]}
        assert found == pytest.approx(
            {city: values[ROWS["city"].to_numpy(na_value=None) == city].mean() for city in [*TEXTS, None]}
        )
    cli("evaluate", builds["good"], path, *flags, "--threshold", "ndcg=0.1").fails(2, "several cut-offs")


def test_columns_that_cannot_slice(builds, tmp_path):
    rows = ROWS.assign(tags=ROWS["bought"]).explode("bought").astype({"bought": int})
    path = saved(tmp_path, rows.assign(parity=rows["bought"] % 2))
    for column, cause in {
        "parity": "differs among",
        "user": "more than 100",
        "tags": "holds lists",
        "bought": "is the label",
    }.items():
        cli("evaluate", builds["good"], path, "--label", "bought", "--by", column).fails(2, cause)


def test_an_item_is_a_fallback_only_if_it_does_not_rank_and_is_not_pinned(builds, tmp_path):
    sources = near(2) | {"popular": {"sort": "views", "k": 8}, "first": {"sort": "views", "k": 1}}
    repository = recommender(
        tmp_path, TASTES, sources, fallback=["popular"], pin={"first": [1]}, score="near_similarity"
    )
    path = saved(tmp_path, pd.concat([ROWS, ROWS[:20].assign(user=range(1000, 1020))]))
    ranked = [len(set(best) - {0}) for best in np.argsort(-SCORES["good"])[:, :2]] + [0] * 20
    results = evaluated(repository, path, "--label", "bought", "-k", 2, "-k", K)["results"]
    assert results["fallback@5"] == pytest.approx((K - 1 - np.mean(ranked)) / K)
    assert (results["fallback@2"], results["empty"]) == (pytest.approx(10 / 320), 0)
    assert (
        evaluated(builds["good"], path, "--label", "bought", "--threshold", "empty=0.07")["results"]["empty"]
        == 20 / 320
    )
    assert (
        "FAILED: empty"
        in cli("evaluate", builds["good"], path, "--label", "bought", "--threshold", "empty=0.06").fails(1).out
    )


def test_a_new_fallback_loses_no_scores(builds, tmp_path):
    repository = recommender(tmp_path, TASTES, near(K) | {"popular": {"sort": "views", "k": 8}}, fallback=["popular"])
    cli("compare", builds["good"], repository, saved(tmp_path), "--label", "bought").passes()


@pytest.mark.slow
def test_auc_with_ties_by_slice_and_with_whole_users_resampled(tmp_path):
    repository = build(tmp_path, {"name": "m", "model": save_identity(tmp_path)})
    random = np.random.default_rng(1)
    rows = pd.DataFrame(
        {"user": range(400), "x": random.integers(1, 8, 400).astype("f4") / 8, "side": np.arange(400) % 2}
    )
    rows["label"] = random.binomial(1, rows["x"])
    # Copies of a user's row tell nothing new, so they must not narrow the interval.
    report = evaluated(repository, saved(tmp_path, pd.concat([rows] * 4)), "--by", "side", "--group", "user")
    assert close_to_scipy(
        report["intervals"]["auc"],
        rows["label"],
        rows["x"],
        statistic=metrics.roc_auc_score,
        paired=True,
        n_resamples=600,
    )
    for part, (side, own) in zip(report["slices"]["side"], rows.groupby("side"), strict=True):
        assert (part["value"], part["size"]) == (side, 800)
        assert part["metrics"]["auc"] == pytest.approx(metrics.roc_auc_score(own["label"], own["x"]))
        assert part["metrics"]["log_loss"] == pytest.approx(metrics.log_loss(own["label"], own["x"]))
    same = json.loads(
        cli("compare", repository, repository, tmp_path / "rows.parquet", "--label", "label", "--json").passes().out
    )
    assert (same["quality"]["metric"], same["quality"]["metrics"]["auc"]["interval"]) == ("auc", [0, 0])


@pytest.mark.slow
def test_compare_says_which_ranks_better_and_gates_on_it(builds, tmp_path):
    def compare(old, new, *flags, rows=ROWS):
        return cli("compare", builds[old], builds[new], saved(tmp_path, rows), "--label", "bought", *flags)

    quality = json.loads(compare("poor", "good", "--json").passes().out)["quality"]
    ndcg = quality["metrics"]["ndcg@5"]
    assert (quality["metric"], quality["verdict"]) == ("ndcg@5", "better")
    assert [ndcg["old"], ndcg["new"]] == pytest.approx([ndcgs("poor").mean(), ndcgs("good").mean()])
    assert close_to_scipy(ndcg["interval"], ndcgs("good") - ndcgs("poor"))
    compare("good", "poor").fails(1, "NEW ranks worse")
    compare("good", "poor", "--min-gain", -0.9).passes()
    compare("poor", "good", "--min-gain", ndcg["change"]).fails(1, "may be as low as")
    assert "equally well" in compare("good", "good", "--metric", "mrr").passes().out
    compare("poor", "good", rows=ROWS[:5]).fails(1, "Too few users")
    compare("poor", "good", "--metric", "auc").fails(2, "not a mean that both")
    cli("compare", builds["poor"], builds["good"], saved(tmp_path), "--min-gain", 0).fails(2, "needs labels")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.plotted = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for address in (value for name, value in attributes if name in ("src", "href")):
            assert address.startswith("data:image/svg+xml;base64,")
            self.plotted += ElementTree.fromstring(base64.b64decode(address.partition(",")[2])).itertext()

    def handle_data(self, data):
        self.texts.append(data)


def test_the_pages_stand_alone_and_keep_text_as_text(builds, tmp_path, monkeypatch):
    path, html = saved(tmp_path), tmp_path / "new/page.html"
    evaluated(builds["good"], path, "--label", "bought", "--by", "city", "--html", html)
    page = Page(html)
    assert "script" not in page.tags
    assert {*TEXTS, f"{ndcgs('good').mean():.4f}"} <= set(page.texts)
    assert {*TEXTS[:3], "bell\\x07"} <= set(page.plotted)

    cli("compare", builds["good"], builds["poor"], path, "--label", "bought", "--html", html).fails(1)
    page = Page(html)
    assert "The release fails. NEW ranks worse than OLD, by ndcg@5." in page.texts
    assert f"{(ndcgs('poor') - ndcgs('good')).mean():+.4f}" in page.plotted

    cli("compare", builds["good"], builds["poor"], path, "--html", path).fails(2, "would replace the input")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    cli("evaluate", builds["good"], path, "--label", "bought", "--html", html).fails(1, "pip install '.[html]'")
