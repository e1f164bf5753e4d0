"""`compare`, against what pandas and NVTabular say of the same rows."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gen_ensemble.data import formats
from gen_ensemble.data.columns import Field
from gen_ensemble.data.contract import BatchingConstraints, Contract, Output
from gen_ensemble.repository.changes import breaking_changes, harmless_changes
from gen_ensemble.tools.compare.matching import match
from tests.support import CASES, CRITEO, ROOT, build, cli, save_identity
from tests.support.fitting import events, fit, nvt, transform

ROWS = events(3, 200, spread=1.5)


def compared(*arguments, status=0):
    result = cli("compare", *arguments, "--json")
    assert result.status == status, result.err
    return json.loads(result.out)


def keys_of(report):
    return {(one["column"], one["in"]): one for one in report["keys"]}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.parquet"
    ROWS.to_parquet(path)
    return path


def test_preprocessing_with_other_vocabularies_and_tables(tmp_path, rows):
    sides, expected = [], []
    for seed, spread in ((1, 1.4), (2, 1.0)):
        folder = tmp_path / str(seed)
        zones = pd.DataFrame({"shop": np.arange(12 - 3 * seed, dtype=np.int32)})
        zones["dest"] = np.resize(["oslo", "mars", None, "lima"], len(zones))
        graph = (["item", "city", "history", "dest"] >> nvt.ops.Categorify()) + (["price"] >> nvt.ops.Normalize())
        workflow = fit(folder, graph, events(seed, spread=spread))
        zones.to_parquet(folder / "shops.parquet")
        tables = {"shops": {"path": "shops.parquet", "key": "shop"}}
        spec = {"name": "prep", "workflow": {"path": "workflow"}, "tables": tables, "serving": {"max_rows": 64}}
        sides.append(build(folder, spec))
        joined = ROWS.drop(columns="dest").merge(zones, how="left", on="shop")
        expected.append((transform(workflow, joined).to_pandas(), zones))
    report = compared(*sides, rows)
    assert (report["breaking"], report["notes"], report["results"]["matched"]) == ([], [], 200)
    keys = keys_of(report)
    for side, (frame, zones) in zip(("old", "new"), expected, strict=True):
        for label in ("item", "city", "history", "dest (table shops)"):
            ids = frame[label.split()[0]].explode()
            wanted = {"keys": len(ids), "unknown": (ids == 2).mean(), "null": (ids == 1).mean()}
            assert keys[label, "vocabulary"][side] == pytest.approx(wanted)
        assert keys["shop", "table shops"][side]["unknown"] == (~ROWS["shop"].isin(zones["shop"])).mean()
    (old, _), (new, _) = expected
    drift = (old["price"] - new["price"]).abs()
    assert report["outputs"]["price"]["mean_drift"] == pytest.approx(drift.mean(), rel=1e-4)
    assert report["outputs"]["item"]["changed"] == (old["item"] != new["item"]).mean()
    cli("compare", *sides, rows, "--max-drift", drift.max() * 1.01, "--max-unknown", 0.9).passes()
    limits = ("--max-drift", drift.max() * 0.99, "--max-unknown-rise", 0.01, "--min-overlap", 0.5)
    result = cli("compare", *sides, rows, *limits).fails(
        1, "largest drift of price", "shop in its table", "no such figure"
    )
    assert f"{(new['item'] == 2).mean():.2%}" in result.out


def scored_by_table(folder, values, table=None, **keys):
    """The score is what a table says of a row's `clicks`."""
    folder.mkdir()
    values.rename_axis("clicks").rename("x").reset_index().to_parquet(folder / "t.parquet")
    tables = {"t": {"path": "t.parquet", "key": "clicks", **(table or {})}}
    return build(
        folder, {"name": "m", "model": save_identity(folder), "tables": tables, "serving": {"max_rows": 32}} | keys
    )


VALUES = [pd.Series(np.random.default_rng(seed).random(60, np.float32), np.arange(-3, 57)) for seed in (1, 2)]


@pytest.mark.parametrize("group", ["shop", None])
def test_rankings_of_rows(tmp_path, rows, group):
    top_k = {"k": 5, "over": "rows"} | ({"group": group} if group else {})
    values = [VALUES[0], VALUES[0] + VALUES[1] / 20]
    inputs = {"inputs": {group: {"dtype": "int32"}}} if group else {}
    sides = [scored_by_table(tmp_path / str(at), one, top_k=top_k, **inputs) for at, one in enumerate(values)]
    scores = [ROWS["clicks"].map(one) for one in values]
    old, new = (
        [list(part.nlargest(5).index) for _, part in one.groupby(ROWS[group] if group else np.zeros(200))]
        for one in scores
    )
    shared = [list(set(one) & set(other)) for one, other in zip(old, new, strict=True)]
    report = compared(*sides, rows)
    assert report["top_k"]["overlap"] == pytest.approx(np.mean([len(one) / 5 for one in shared]))
    assert report["top_k"]["identical"] == np.mean([one == other for one, other in zip(old, new, strict=True)])
    drift = (scores[0] - scores[1]).abs()[np.concatenate(shared)]
    assert report["outputs"]["scores"]["mean_drift"] == pytest.approx(drift.mean(), rel=1e-4)
    assert report["top_k"]["overlap"] < 1 or not group


def test_rows_that_one_side_refuses_leave_the_others_matched(tmp_path, rows):
    old = scored_by_table(tmp_path / "old", VALUES[0])
    new = scored_by_table(tmp_path / "new", VALUES[1].iloc[3:], {"missing": "refuse"})
    report, kept = compared(old, new, rows, status=1), ROWS["clicks"][ROWS["clicks"] >= 0]
    assert report["failures"] == [f"NEW refuses {200 - len(kept)} of the rows that OLD takes."]
    assert report["outputs"]["y"]["mean_drift"] == pytest.approx(kept.map(VALUES[0] - VALUES[1]).abs().mean())
    assert keys_of(report)["clicks", "table t"]["new"]["keys"] == len(kept)
    lacking = scored_by_table(tmp_path / "lacking", VALUES[0].iloc[3:])
    cli("compare", old, lacking, rows, "--max-drift", 1).fails(
        1, f"{200 - len(kept)} values with no finite counterpart"
    )
    wider = scored_by_table(tmp_path / "wider", VALUES[0], keep=["absent"], inputs={"absent": {"dtype": "int32"}})
    assert "The input absent is new" in cli("compare", old, wider, rows).fails(1, "would break", "not compared").out


def test_format_1_beside_a_new_build(tmp_path):
    shutil.unpack_archive(CASES / "format-1/repositories.tar.xz", tmp_path)
    cli("build", CASES / "format-1/criteo-onnx.yaml", "--out", tmp_path / "criteo").passes()
    report = compared(tmp_path / "criteo-onnx", tmp_path / "criteo", CRITEO / "input.parquet", "--max-drift", 1e-5)
    frame = pd.read_parquet(CRITEO / "input.parquet")
    for number in range(1, 27):
        name = f"C{number}"
        known = pd.read_parquet(CRITEO / f"workflow/categories/unique.{name}.parquet")[name]
        null = frame[name].isna()
        wanted = {"keys": len(frame), "unknown": (~frame[name].isin(known) & ~null).mean(), "null": null.mean()}
        found = keys_of(report)[name, "vocabulary"]
        assert found["old"] == found["new"] == pytest.approx(wanted)


def test_sessions_ranked_over_the_catalogue(tmp_path):
    shutil.unpack_archive(CASES / "format-1/repositories.tar.xz", tmp_path)
    cli("build", CASES / "format-1/t4rec.yaml", "--out", tmp_path / "new", "--set", "top_k.k=4").passes()
    report = compared(tmp_path / "t4rec", tmp_path / "new", CASES / "t4rec/input.parquet", status=1)
    assert "A ranking holds 4 items, where it held 10." in report["breaking"]
    sessions = len(json.loads((CASES / "t4rec/expected_top10.json").read_text()))
    assert (report["top_k"]["rankings"], report["top_k"]["identical"]) == (sessions, 1)
    assert "OLD does not show which keys are unknown" in report["notes"][0]


def test_retrieved_candidates(tmp_path):
    shop, served = ROOT / "examples/shop", []
    for name, flags in (("old", []), ("new", ["--set", "retrieve.where=stock > 5"])):
        cli("build", shop / "spec.yaml", "--out", tmp_path / name, *flags).passes()
        lines = cli("predict", tmp_path / name, shop / "rows.parquet").passes().out.splitlines()
        served.append([set(json.loads(line)["item_ids"]) for line in lines])
    report = compared(tmp_path / "old", tmp_path / "new", shop / "rows.parquet")
    overlap = np.mean([len(one & other) / max(len(one), len(other)) for one, other in zip(*served, strict=True)])
    assert 0 < overlap < 1
    assert report["top_k"]["overlap"] == pytest.approx(overlap)
    asked, known = (pd.read_parquet(shop / name)["user_id"] for name in ("rows.parquet", "users.parquet"))
    assert keys_of(report)["user_id", "table users"]["new"]["unknown"] == (~asked.isin(known) & asked.notna()).mean()


def test_results_are_paired_across_the_blocks_of_a_sort(monkeypatch):
    monkeypatch.setattr(formats, "BYTES", 4000)
    rng = np.random.default_rng(0)
    frames = [pd.DataFrame({"id": rng.integers(0, 900, 1000), "value": rng.random(1000)}) for _ in range(2)]
    streams = (iter([pa.table(frame[at : at + 100]) for at in range(0, 1000, 100)]) for frame in frames)
    found = list(match(*streams, ["id"]))
    wanted = pd.merge(*(frame.assign(nth=frame.groupby("id").cumcount()) for frame in frames), on=["id", "nth"])
    pairs = [
        pair for one in found for pair in zip(one.old["value"].to_pylist(), one.new["value"].to_pylist(), strict=True)
    ]
    assert len(found) > 2
    assert sorted(pairs) == sorted(zip(wanted["value_x"], wanted["value_y"], strict=True))
    assert sum(one.only_old for one in found) == 1000 - len(wanted)


X, Y = Field("x", "float32", null=float("nan")), Output("y", "float32", suffix="")
BASE = Contract(8, (X,), (Y,))


@pytest.mark.parametrize(
    ("change", "said", "reverse_breaks"),
    [
        ({"inputs": (X, Field("z", "int32"))}, "input z is new", True),
        ({"inputs": (replace(X, type="float64"),)}, "is float64", True),
        ({"inputs": (replace(X, null=-1.0),)}, "null marker -1.0", True),
        ({"inputs": (replace(X, null=None),)}, "no null marker", False),
        ({"inputs": (replace(X, shape=(-1, 4)),)}, "shape [-1, 4]", True),
        ({"max_rows": 4}, "at most 4 rows", False),
        ({"cohesion": BatchingConstraints(shared=("x",))}, "same x", False),
        ({"cohesion": BatchingConstraints(reach=1)}, "up to 1 away", False),
        ({"cohesion": BatchingConstraints(max_results=2)}, "at most 2 results", False),
        ({"cohesion": BatchingConstraints(grouped_by=("x",))}, "for each x", True),
        ({"outputs": ()}, "output y is gone", False),
        ({"outputs": (Y, Output("row_index", "int64", suffix=""))}, "one for one", True),
    ],
)
def test_changes_to_a_contract(change, said, reverse_breaks):
    changed = replace(BASE, **change)
    (sentence,) = breaking_changes(BASE, changed)
    assert said in sentence
    assert len((breaking_changes if reverse_breaks else harmless_changes)(changed, BASE)) == 1
    assert breaking_changes(changed, changed) == harmless_changes(changed, changed) == []


def test_a_changed_separator_breaks_rows_that_were_written_with_the_old_one():
    plain, bars, commas = (
        replace(BASE, inputs=(Field("genres", "string", is_list=True, separator=separator),))
        for separator in (None, "|", ",")
    )
    assert breaking_changes(bars, commas) == ["The input genres has the separator ',', where it had the separator '|'."]
    assert breaking_changes(bars, plain) == ["The input genres has no separator, where it had the separator '|'."]
    assert breaking_changes(plain, bars) == []
    assert harmless_changes(plain, bars) == ["The input genres has the separator '|', where it had no separator."]


def test_kept_columns_of_ranked_rows_are_compared(tmp_path, rows):
    sides = []
    for name, brands in (("old", np.arange(60) % 5), ("new", np.arange(60) % 10)):
        (tmp_path / name).mkdir()
        table = pd.DataFrame({"clicks": VALUES[0].index, "x": VALUES[0].to_numpy(), "brand": brands})
        table.assign(tags=[[brand, 7] for brand in brands]).to_parquet(tmp_path / name / "t.parquet")
        spec = {
            "name": "m",
            "model": save_identity(tmp_path / name),
            "tables": {"t": {"path": "t.parquet", "key": "clicks"}},
            "top_k": {"k": 40, "over": "rows"},
            "keep": ["brand", "tags"],
        }
        sides.append(build(tmp_path / name, spec))
    winners = ROWS["clicks"][ROWS["clicks"].map(VALUES[0]).nlargest(40).index]
    changed = ((winners + 3) % 10 >= 5).mean()
    outputs = compared(*sides, rows)["outputs"]
    assert 0 < changed < 1
    assert (outputs["scores"]["changed"], outputs["brand"]["changed"]) == (0, changed)
    assert outputs["tags"]["changed"] == changed / 2


@pytest.mark.parametrize(("limit", "said"), [("max_text_length", "9 characters"), ("max_list_length", "9 elements")])
def test_a_lower_limit_on_lengths_breaks_clients(tmp_path, rows, limit, said):
    inputs = {"dest": {"dtype": "string"}, "history": {"dtype": "int64", "list": True}}
    old, new = (
        scored_by_table(tmp_path / str(most), VALUES[0], keep=list(inputs), inputs=inputs, serving={limit: most})
        for most in (20, 9)
    )
    (sentence,) = compared(old, new, rows, status=1)["breaking"]
    assert said in sentence
    assert compared(new, old, rows)["breaking"] == []
