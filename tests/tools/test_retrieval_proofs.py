"""`verify`, `expected`, `evaluate` and `inspect` with `retrieve`."""

import json

import numpy as np
import pandas as pd
import pytest
from nvtabular import ops

from gen_ensemble.tools.verify.proposals import Proposed, SearchJudge
from tests.support import build, cli, try_build
from tests.support.fitting import fit
from tests.support.ranking import walk
from tests.support.retrieval import CONDITIONS, WIDTH, Shop, onnx_model, proposed, ranker, tower
from tests.support.retrieval_events import EVENTS, ITEMS, TRAINING, best, of, spec_of

WHERE = "rating >= 2 and price <= budget"
VECTOR = f"(float[rows, {WIDTH}] {{}}) => (float[rows, {WIDTH}] vector)"


def whole_spec(shop):
    sources = {
        "near": {"model": tower(shop.folder), "embeddings": "embedded.parquet", "k": 5, "metric": "dot"},
        "Look-alike": {
            "model": tower(shop.folder),
            "item_model": tower(shop.folder, "item_tower", "look"),
            "k": 4,
            "metric": "l2",
        },
        "offered": {"column": "offers", "k": 3},
    }
    spec = shop.spec(sources, {"max_per": {"brand": 2}}, exclude=["seen", "owned"], where=WHERE)
    return spec | {"model": ranker(shop.folder), "keep": ["rating", "shelf"]}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"), np.random.default_rng(0))
    shop.sent.to_parquet(shop.folder / "sent.parquet")
    return shop, build(shop.folder, whole_spec(shop))


@pytest.fixture
def shop(tmp_path):
    """The same artifacts again, to be changed."""
    return Shop(tmp_path, np.random.default_rng(0))


def verify(repository, *flags):
    result = cli("verify", repository, "--json", *flags)
    assert result.out, result.err
    report = json.loads(result.out)
    assert result.status == bool(report["differences"])
    return [(one["stage"], one["column"]) for one in report["differences"]], "\n".join(report["checked"])


def test_unchanged_artifacts_pass_on_generated_rows(built):
    differences, checked = verify(built[1])
    assert not differences
    assert "near against a NumPy search" in checked
    assert "offered against the lists in offers" in checked


def resave(name, **columns):
    return lambda shop: getattr(shop, name).assign(**columns).to_parquet(shop.folder / f"{name}.parquet")


def negate(name, column):
    return lambda shop: onnx_model(shop.folder, name, VECTOR.format(column), f"vector = Neg({column})")


def add_in_the_ranker(shop):
    signature = "(float[rows] mood, float[rows] price) => (float[rows] appeal)"
    onnx_model(shop.folder, "ranker", signature, "appeal = Add(mood, price)")


CHANGES = {
    "vectors": (
        [resave("embedded", vector=lambda frame: -frame["vector"]), negate("item_tower", "look")],
        {"source near: similarity", "source Look-alike: similarity"},
    ),
    "columns": (
        [
            resave("items", price=lambda frame: frame["price"] + 0.5, shelf="q"),
            resave("brands", rating=lambda frame: frame["rating"] + 0.5),
        ],
        {"catalogue: price", "catalogue: shelf", "catalogue: rating"},
    ),
    "ids": ([resave("items", item=lambda frame: frame["item"].to_numpy()[::-1])], {"catalogue: item"}),
    "tower": ([negate("tower", "taste")], {"query near: query"}),
    "ranker": ([add_in_the_ranker], {"model: appeal"}),
    "rules": (
        ["retrieve.exclude=[owned]", "top_k.max_per.brand=1"],
        {"source near: item", "source Look-alike: item", "source offered: item", "ranking: item_ids"},
    ),
}


@pytest.mark.parametrize(("changes", "named"), CHANGES.values(), ids=CHANGES)
@pytest.mark.ci_cases(3)
def test_a_change_is_named_where_it_starts(built, shop, changes, named):
    (shop.folder / "spec.yaml").write_text(json.dumps(whole_spec(shop)))
    for change in filter(callable, changes):
        change(shop)
    flags = [f"--set={change}" for change in changes if not callable(change)]
    differences, _ = verify(built[1], built[0].folder / "sent.parquet", "--spec", shop.folder / "spec.yaml", *flags)
    assert set(map(": ".join, differences)) == named


def test_an_approximate_index_may_miss_items_but_not_misjudge_them(shop):
    spec = shop.spec() | {"model": ranker(shop.folder)}
    repository = build(shop.folder, spec, "--set", "retrieve.sources.near.index={ivf: {lists: 12, probes: 1}}")
    flags = "--set", "retrieve.sources.near.index={ivf: {lists: 12, probes: 1}}"
    differences, checked = verify(repository, *flags)
    assert not differences
    assert "a recall of 0." in checked
    resave("embedded", vector=lambda frame: frame["vector"] * np.float32(1.01))(shop)
    assert verify(repository, *flags)[0] == [("source near", "similarity")]


@pytest.mark.parametrize(("served", "passes"), [([0, 1], True), ([0, 2], True), ([1, 2], False), ([0], False)])
def test_only_a_near_tie_at_the_cut_off_may_go_either_way(served, passes):
    search = SearchJudge(np.arange(4), np.array([[2], [1], [1.000001], [0]], "f4"), "dot", 2, True, 1e-5)
    wrong = search.judge(Proposed(np.array(served), None, np.ones(4, bool), np.arange(4)), np.ones(1, "f4"))
    assert (wrong is None) == passes


@pytest.mark.parametrize(
    ("served", "eligible", "passes"),
    [([2, 3], [1, 1, 1, 1], True), ([0], [1, 1, 1, 1], False), ([], [0, 0, 0, 1], False), ([3], [0, 0, 0, 1], True)],
)
def test_an_approximate_search_gives_fewer_than_k_only_if_no_more_are_eligible(served, eligible, passes):
    search = SearchJudge(np.arange(4), np.array([[3], [2], [1], [0]], "f4"), "dot", 2, False, 1e-5)
    proposed = Proposed(np.array(served, int), None, np.array(eligible, bool), np.arange(4))
    assert (search.judge(proposed, np.ones(1, "f4")) is None) == passes


def test_every_model_s_features_are_held_against_nvtabular(tmp_path):
    mixed = [["user", "item"]] >> ops.TargetEncoding("click", kfold=1, out_dtype="float32") >> ops.Rename(name="liked")
    doubled = ["price", "age"] >> ops.LambdaOp(lambda column: column * 2)
    fit(tmp_path, doubled + mixed, TRAINING)
    towers = {
        "model": of(tmp_path, "user", ["age"], "out = Identity(age)"),
        "item_model": of(tmp_path, "item", ["price"], "out = Identity(price)"),
    }
    model = of(tmp_path, "ranker", ["age", "price", "liked"], "both = Add(age, price) out = Mul(both, liked)")
    spec = spec_of(tmp_path, tmp_path / "workflow", towers, model=model)
    spec["workflow"]["functions"] = {"lambda_price_age": "x * 2"}
    differences, checked = verify(build(tmp_path, spec), "--against", "nvtabular")
    assert not differences
    assert all(f"features of the {one} against NVTabular" in checked for one in ("towers", "item models", "ranker"))
    try_build(tmp_path, spec, "--set", "workflow.engine=nvtabular").fails(2, "verify --against nvtabular")
    spec["workflow"]["functions"] = {"lambda_price_age": "x * 3"}
    differences, _ = verify(build(tmp_path, spec), "--against", "nvtabular")
    assert {("workflow", "age"), ("item features", "price"), ("candidates' features", "price")} <= set(differences)


def test_expected_is_the_ranker_s_score_for_each_row_s_item(shop):
    spec = shop.spec(where="price > 1") | {
        "model": ranker(shop.folder),
        "sample": "sample.parquet",
        "expected": "scores.npy",
    }
    sample = shop.sent.assign(item=shop.items["item"][:14])
    scores = (sample["mood"] * shop.items["price"][:14]).to_numpy()

    def attempt(sample, scores):
        sample.to_parquet(shop.folder / "sample.parquet")
        np.save(shop.folder / "scores.npy", scores)
        return try_build(shop.folder, spec)

    assert "Proven: appeal equals `expected` on all 14 rows" in attempt(sample, scores).passes().err
    assert not verify(shop.folder / "out", shop.folder / "sample.parquet")[0]
    attempt(sample, np.where(np.arange(14) == 5, 77, scores)).fails(2, "in row 6, but 77.0 is expected")
    attempt(shop.sent, scores).fails(2, "the sample has no column item")
    attempt(sample.assign(item="gone"), scores).fails(2, "'gone' in row 1", "the catalogue lacks it")


def measured(targets, stages, k):
    """`stages` has each user's items by stage, and under `best` their ranking."""
    rows = []
    for wanted, items in zip(targets, stages, strict=True):
        if wanted := set(wanted):
            hits = pd.Series(items.pop("best")[:k], dtype=object).isin(wanted)
            ranks, ideal = hits.index[hits].to_numpy() + 1, np.arange(min(k, len(wanted))) + 1
            rows.append(
                {f"recall_{name}": len(wanted & set(found)) / len(wanted) for name, found in items.items()}
                | {f"recall@{k}": len(ranks) / len(wanted), f"mrr@{k}": (1 / ranks).max(initial=0)}
                | {f"ndcg@{k}": (1 / np.log2(ranks + 1)).sum() / (1 / np.log2(ideal + 1)).sum()}
            )
    return pd.DataFrame(rows).mean().to_dict()


@pytest.mark.parametrize("form", ["lists.parquet", "lists.csv", "one.parquet"])
def test_evaluate_tells_the_recall_after_each_stage(built, tmp_path, form):
    (shop, repository), rng, stages = built, np.random.default_rng(1), []
    sent, sources = shop.sent.drop(index=3), whole_spec(shop)["retrieve"]["sources"]
    for number in sent.index:
        pairs, lists = shop.pairs(number)
        pairs = pairs[CONDITIONS[WHERE](pairs) & ~pairs["item"].isin(lists["seen"] + lists["owned"])]
        found = {f"source_{name}": proposed(pairs, lists, one).index for name, one in sources.items()}
        pairs = pairs.loc[sorted({at for one in found.values() for at in one})]
        ranked = walk(pairs.assign(score=pairs["price"] * pairs["mood"]), 4, {"brand": 2})
        found |= {"catalogue": shop.items.index, "candidates": pairs.index, "best": ranked}
        stages.append({name: shop.items["item"][list(rows)].tolist() for name, rows in found.items()})
    pools = [[*one["best"] * 3, *one["candidates"], "gone", *shop.items["item"][:2]] for one in stages]
    targets = [rng.choice(pool, min(at, 1 if "one" in form else 4)).tolist() for at, pool in enumerate(pools)]
    path = tmp_path / form
    if "one" in form:
        sent.assign(item=[next(iter(one), None) for one in targets]).to_parquet(path)
    elif "csv" in form:
        sent.assign(bought=targets, taste=sent["taste"].map(np.ndarray.tolist)).to_csv(path, index=False)
    else:
        sent.assign(bought=targets).to_parquet(path)
    label = [] if "one" in form else ["--label", "bought"]
    limits = ["--threshold", "recall_source_Look-alike=0.99", "--threshold", "recall=0.01"]
    report = json.loads(cli("evaluate", repository, path, *label, "-k", 3, *limits, "--json").fails(1).out)
    assert report["metrics"] == pytest.approx(measured(targets, stages, 3))
    assert (report["counts"]["users"], report["counts"]["unlabelled"]) == (12, 1)
    assert report["failed"] == ["recall_source_Look-alike"]


def test_rows_that_can_show_nothing_are_told_of(shop, tmp_path):
    repository = build(tmp_path, shop.spec(where="budget > 99", exclude=["seen"]) | {"model": ranker(tmp_path)})
    shop.sent.assign(bought=[[]] * 14).to_parquet(path := tmp_path / "rows.parquet")
    cli("evaluate", repository, path, "--label", "seen").fails(2, "would see its own target")
    cli("evaluate", repository, path, "--label", "bought").fails(1, "bought holds no target")
    assert "no row had a candidate" in cli("verify", repository, path).passes().out


def test_a_session_s_last_event_is_held_out(tmp_path):
    fit(tmp_path, ["user", "time", "price"] >> ops.Groupby("user", ["time"], {"price": ["last"]}), TRAINING)
    ITEMS.rename(columns={"price": "vector"}).to_parquet(tmp_path / "vectors.parquet")
    model = of(tmp_path, "user", ["price_last"], "out = Identity(price_last)")
    spec = spec_of(tmp_path, tmp_path / "workflow", {"model": model, "embeddings": "vectors.parquet", "metric": "l2"})
    spec["retrieve"] |= {"exclude": ["item"], "max_candidates": 24}
    del spec["tables"]["users"]
    repository, events = build(tmp_path, spec), EVENTS[:90]
    events.sample(frac=1, random_state=0).to_parquet(tmp_path / "events.parquet")
    targets, stages = [], []
    for _, session in events.merge(ITEMS, "left").groupby("user"):
        items = ITEMS[~ITEMS["item"].isin(session["item"][:-1])]
        near = items["item"].iloc[best(-((items["price"] - session["price"].iloc[-2]) ** 2), 8)].tolist()
        targets.append(session["item"][-1:])
        stages.append({"catalogue": ITEMS["item"], "source_near": near, "candidates": near, "best": near})
    metrics = json.loads(cli("evaluate", repository, tmp_path / "events.parquet", "--json").passes().out)["metrics"]
    assert metrics == pytest.approx(measured(targets, stages, 5))
    assert metrics["recall_candidates"] > 0
    assert not verify(repository, "--against", "nvtabular")[0]


def test_inspect_lists_each_part_once_in_running_order(built):
    found = json.loads(cli("inspect", built[1], "--json").passes().out)
    assert [part["name"] for part in found["lineage"]] == [
        *("table users", "catalogue", "query_near", "source near", "query_Look-alike"),
        *("source Look-alike", "source offered", "candidates", "model", "response"),
    ]
    assert not [edge for edge in found["edges"] if edge[1] == "catalogue"]
    assert {name: one["rows"] for name, one in found["tables"].items()} == {"users": 9, "items": 60, "brands": 6}
