"""`tables`, against the original libraries on rows that pandas has joined."""

import json

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from nvtabular import ops
from torch import Tensor, nn

from gen_ensemble.codegen.kernels import lookup
from gen_ensemble.codegen.tables import joined as table
from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, cli, contents, predict, seeds, try_build, try_predict
from tests.support.fitting import CITIES, fit, nvt, transform
from tests.support.parity import assert_same, through_triton

SHOP = CASES / "multistage"
SHOP_TABLES = {
    "users": {"path": str(SHOP / "users.parquet"), "key": "user_id"},
    "items": {"path": str(SHOP / "items.parquet"), "key": "item_id"},
}


@pytest.mark.server
@pytest.mark.thorough
def test_a_ranker_behind_two_tables_in_process_and_through_triton(tmp_path):
    model = {"framework": "tensorflow", "path": str(SHOP / "ranker"), "runtime": "onnx"}
    spec = {"name": "shop", "workflow": {"path": str(SHOP / "workflow")}, "tables": SHOP_TABLES, "model": model}
    repository = build(tmp_path, spec)
    manifest = json.loads((repository / "manifest.json").read_text())
    assert {one["name"] for one in manifest["inputs"]} == {"user_id", "device", "item_id"}
    pairs = pq.read_table(SHOP / "expected_pairs.parquet")
    rows = pq.read_table(SHOP / "input.parquet").select(["user_id", "device"]).take(pairs["row"])
    rows = rows.append_column("item_id", pairs["item_id"])
    with Server(repository) as server:
        for served in (predict(repository, rows), predict(repository, rows, "--url", server.http)):
            np.testing.assert_allclose(served["click/binary_output"], pairs["click/binary_output"], atol=1e-5)


def shop(rng, items=30, brands=6):
    """Items with a text key, whose brand is the integer key of another table."""

    def holes(values, null=np.nan):
        return np.where(rng.random(len(values)) < 0.15, null, values)

    item_table = pd.DataFrame(
        {
            "item": [f"sku-é{number}" for number in rng.permutation(items)],
            "brand": pd.array(holes(2**40 * rng.integers(0, brands + 2, items)), "Int64"),
            "price": holes(rng.lognormal(1, 1, items)).astype(np.float32),
            "city": holes(CITIES[rng.integers(0, 8, items)], None),
            "tags": [rng.integers(0, 9, size) for size in rng.integers(1, 5, items)],
            "listed": holes([f"2024-02-{day:02}" for day in rng.integers(1, 29, items)], None),
        }
    )
    brand_table = pd.DataFrame(
        {
            "brand": 2**40 * rng.permutation(brands),
            "rating": rng.normal(size=brands),
            "tier": rng.integers(0, 3, brands),
        }
    )
    return item_table, brand_table


def requests(rng, items, rows=60, unknown=True):
    keys = [*items["item"], *(["never listed", None] * 3 if unknown else [])]
    return pd.DataFrame(
        {
            "item": rng.choice(np.array(keys, object), rows),
            "session": np.sort(rng.integers(0, 9, rows)),
            "paid": rng.random(rows),
        }
    )


def joined(rows, items, brands):
    """A null key finds nothing, whereas pandas would match it with another null."""
    frame = rows.merge(items, "left", "item").merge(brands.astype({"brand": "Int64"}), "left", "brand")
    return frame.assign(tags=[one if isinstance(one, np.ndarray) else np.empty(0, np.int64) for one in frame["tags"]])


def features():
    return (
        (["item", "city", "tags", "tier"] >> ops.Categorify())
        + (["price", "rating"] >> ops.FillMissing(1.5) >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize())
        + (["tags"] >> ops.ListSlice(-2) >> ops.Rename(postfix="_last"))
        + (["paid"] >> ops.LambdaOp(lambda x, df: x * df["price"], dependency=["price"]) >> ops.Rename(name="spent"))
        + (["city"] >> ops.Rename(name="raw_city"))
    )


def lagged():
    return ["session", "price"] >> ops.DifferenceLag(["session"]) >> ops.FillMissing(-1)


def sessions():
    encoded = (["city"] >> ops.Categorify()) + ["session", "paid", "price"] >> ops.Dropna()
    return encoded >> ops.Groupby("session", ["paid"], {"city": ["list"], "price": ["max"]})


def dated():
    return ["listed"] >> ops.LambdaOp(lambda x: pd.to_datetime(x).dt.day.astype("float64"))


WORKFLOWS = {
    features: {"lambda_paid": "x * price"},
    lagged: {},
    sessions: {},
    dated: {"lambda_listed": "to_datetime(x).dt.day"},
}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("fitted")
    items, brands = shop(rng)
    training = joined(requests(rng, items, 200, unknown=False), items, brands).drop(columns="brand")
    return {
        make: (fit(folder / make.__name__, make(), training), folder / make.__name__ / "workflow") for make in WORKFLOWS
    }


def save(folder, items, brands, suffix="parquet"):
    folder.mkdir(exist_ok=True)
    for name, frame in (("items", items), ("brands", brands)):
        if suffix == "parquet":
            frame.to_parquet(folder / f"{name}.parquet")
        elif suffix == "jsonl":
            frame.to_json(folder / f"{name}.jsonl", orient="records", lines=True, double_precision=15)
        else:
            frame.assign(**{one: frame[one].map(np.ndarray.tolist) for one in {"tags"} & set(frame)}).to_csv(
                folder / f"{name}.csv", index=False
            )
    return {"items": {"path": f"items.{suffix}", "key": "item"}, "brands": {"path": f"brands.{suffix}", "key": "brand"}}


def spec_of(fitted, make=features, **extra):
    return {"name": "w", "workflow": {"path": str(fitted[make][1]), "functions": WORKFLOWS[make]}, **extra}


@pytest.mark.graph
@pytest.mark.parametrize("seed", seeds(12, older=range(6)))
@pytest.mark.ci_cases(6)
def test_a_spec_with_tables_equals_one_without_on_the_joined_rows(tmp_path, monkeypatch, fitted, seed):
    rng, make = np.random.default_rng(seed), [features, features, lagged, sessions, features, dated][seed % 6]
    if seed % 2:  # as large tables are stored
        monkeypatch.setattr(lookup, "_fits_inline", lambda *given: False)
        monkeypatch.setattr("gen_ensemble.data.formats.ROWS", 7)
    items, brands = shop(rng, int(rng.integers(1, 50)))
    rows, tables = requests(rng, items), save(tmp_path / "with", items, brands, "jsonl" if seed % 3 == 1 else "parquet")
    spec = spec_of(fitted, make, serving={"max_rows": int(rng.choice([20, 1024]))})
    flat = pa.Table.from_pandas(joined(rows, items, brands))
    expected = predict(build(tmp_path / "without", spec), flat)
    repository = build(tmp_path / "with", spec | {"tables": tables})
    served = predict(repository, pa.Table.from_pandas(rows))
    assert sorted(served.column_names) == sorted(expected.column_names)
    assert_same(served, expected, tolerance=1e-9)
    assert len(predict(repository, pa.Table.from_pandas(rows)[:0])) == 0


@pytest.fixture
def shopped(tmp_path, fitted):
    rng = np.random.default_rng(1)
    items, brands = shop(rng)
    return items, brands, requests(rng, items), spec_of(fitted, tables=save(tmp_path, items, brands))


@pytest.mark.parametrize("engine", ["compiled", "nvtabular"])
@pytest.mark.ci_cases(1)
def test_both_engines_match_nvtabular_through_triton(tmp_path, fitted, shopped, engine):
    items, brands, rows, spec = shopped
    repository = build(tmp_path, spec, "--set", f"workflow.engine={engine}")
    expected = transform(fitted[features][0], joined(rows, items, brands))
    with Server(repository) as server:
        assert_same(through_triton(server, repository, pa.Table.from_pandas(rows)), expected)


def test_the_server_holds_ready_features(tmp_path, shopped):
    first = build(tmp_path, shopped[3])
    kinds = {node.op_type for node in onnx.load(first / "w_nvt/1/model.onnx").graph.node}
    assert "Log" not in kinds
    before = contents(first)
    assert contents(build(tmp_path, shopped[3])) == before


def test_a_csv_table_and_a_kept_column(tmp_path, fitted, shopped):
    items, brands, rows, spec = shopped
    items = items.assign(city=items["city"].replace("", None), stock=np.arange(len(items)), code="007")
    spec |= {"tables": save(tmp_path, items, brands, "csv"), "keep": ["stock", "code", "brand"]}
    served, flat = predict(build(tmp_path, spec), pa.Table.from_pandas(rows)), joined(rows, items, brands)
    assert_same(served, transform(fitted[features][0], flat))
    assert_same(served, pa.Table.from_pandas(flat[["stock", "code", "brand"]], preserve_index=False))


def test_an_unknown_key_can_fail_the_request(tmp_path, shopped):
    items, _, rows, spec = shopped
    repository = build(tmp_path, spec, "--set", "tables.items.missing=refuse")
    known = rows[rows["item"].isin(items["item"])]
    assert len(predict(repository, pa.Table.from_pandas(known))) == len(known)
    try_predict(repository, pa.Table.from_pandas(rows)).fails(1, "item must be a key of the table items")


def test_a_bad_cell_fails_only_the_requests_that_meet_it(tmp_path, fitted, shopped):
    items, brands, _, _ = shopped
    items.loc[3, "listed"] = "soon"
    repository = build(
        tmp_path, spec_of(fitted, dated, tables=save(tmp_path, pd.concat([items[4:], items[:4]]), brands))
    )
    assert len(predict(repository, pa.table({"item": items["item"][:3]}))) == 3
    try_predict(repository, pa.table({"item": items["item"]})).fails(1, "row 4", "must be written like")


def test_mistakes_fail_the_build(tmp_path, shopped):
    items, brands, _, spec = shopped

    def fails(status, *phrases, items=items, brands=brands, flags=()):
        save(tmp_path, items, brands)
        try_build(tmp_path, spec, *flags).fails(status, *phrases)

    fails(1, "items.parquet", "is repeated, in rows 3, 31", items=pd.concat([items, items[2:3]], ignore_index=True))
    fails(1, "items.parquet, row 2", "item is null", items=items.assign(item=items["item"].mask(items.index == 1)))
    fails(2, "price is needed", "items, brands", "`columns`", brands=brands.assign(price=1.0))
    fails(2, "tables.items.key", "Did you mean 'item'", flags=["--set", "tables.items.key=iten"])
    fails(2, "tables.items.key", "none would match", items=items.assign(item=np.arange(len(items))))
    fails(2, "get their key from another", brands=brands.assign(item="a"))
    fails(2, "tables.items.path", "no file", flags=["--set", "tables.items.path=gone.parquet"])
    fails(1, "items.parquet, row 1", "price must hold float32", items=items.assign(price="dear"))
    save(tmp_path, items, brands.assign(price=1.0))
    build(tmp_path, spec, "--set", "tables.brands.columns=[rating, tier]")


def test_verify_finds_a_changed_table_and_a_wrong_lookup(tmp_path, monkeypatch, shopped):
    items, brands, _, spec = shopped
    repository = build(tmp_path, spec)
    assert "the table brands against a join" in cli("verify", repository, "--against", "nvtabular").passes().out
    save(tmp_path, items, brands.assign(rating=brands["rating"] + 1))
    assert "DIFFERENT: workflow: rating" in cli("verify", repository).fails(1).out
    find_keys = table.find_keys
    monkeypatch.setattr(table, "find_keys", lambda column, keys, *rest: find_keys(column, np.roll(keys, 1), *rest))
    assert "DIFFERENT: table" in cli("verify", build(tmp_path, spec)).fails(1).out


class OneUser(nn.Module):
    """Its user inputs have no axis for the candidates."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.countries, self.brands = nn.Embedding(64, 4), nn.Embedding(256, 4)

    def forward(self, country: Tensor, age: Tensor, brand: Tensor, price: Tensor):
        return self.brands(brand) @ (self.countries(country)[0] * age) + price


@pytest.mark.thorough
def test_a_model_that_takes_one_user_works_behind_a_workflow_and_tables(tmp_path):
    example = (torch.ones(1).long(), torch.ones(1), torch.ones(5).long(), torch.ones(5))
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(OneUser().eval(), example, dynamic_shapes=(None, None, rows, rows))
    torch.export.save(program, tmp_path / "model.pt2")
    spec = {"name": "m", "workflow": {"path": str(SHOP / "workflow")}, "tables": SHOP_TABLES}
    users, items = (pd.read_parquet(SHOP / f"{name}.parquet") for name in ("users", "items"))
    rng = np.random.default_rng(0)
    pairs = pd.DataFrame(
        {"user_id": rng.choice([*users["user_id"][:4], 1], 50), "item_id": rng.choice(items["item_id"], 50)}
    )
    flat = pairs.merge(users, "left").merge(items, "left").assign(device="tv", click=0, buy=0)
    fed = transform(nvt.Workflow.load(str(SHOP / "workflow")), flat).to_pylist()
    expected = [
        OneUser()(*(torch.tensor([row[name]]) for name in ("country", "age", "brand", "price"))).item() for row in fed
    ]
    spec["model"] = {"framework": "pytorch", "path": "model.pt2"}
    repository = build(tmp_path, spec)
    assert json.loads((repository / "manifest.json").read_text())["cohesion"]["shared"] == ["user_id"]
    np.testing.assert_allclose(predict(repository, pa.Table.from_pandas(pairs))["OUTPUT__0"], expected, atol=1e-5)
    pairs.to_parquet(tmp_path / "sample.parquet")
    np.save(tmp_path / "scores.npy", expected)
    cli("verify", build(tmp_path, spec | {"sample": "sample.parquet", "expected": "scores.npy"})).passes()
