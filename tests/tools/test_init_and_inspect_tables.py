"""`inspect` and `init` with tables."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import yaml
from nvtabular import ops

from tests.support import build, cli, predict
from tests.support.fitting import fit, transform
from tests.support.parity import assert_same

ITEMS = pd.DataFrame(
    {
        "item": ["a", "b", "c", "d"],
        "brand": [7, 8, 7, 9],
        "price": np.float32([1, 2, 3, 4]),
        "stock": [5, 5, 0, 1],
        **{f"x{n}": np.float32([n, 1, 2, 3]) for n in range(2)},
    }
)
BRANDS = pd.DataFrame({"brand": [7, 8, 9], "rating": np.float32([0.5, 0.25, 1])})
# So many alike are computed as one matrix, which must not mix their origins.
SENT = [f"r{n}" for n in range(4)]
TABLES = {"items": {"path": "items.parquet", "key": "item"}, "brands": {"path": "brands.csv", "key": "brand"}}


class Sum(torch.nn.Module):
    def forward(self, price, rating, spent, stock, r0, r1, r2, r3):
        return price + rating + spent + stock + r0 + r1 + r2 + r3


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    ITEMS.to_parquet(folder / "items.parquet")
    BRANDS.to_csv(folder / "brands.csv", index=False)
    training = ITEMS.merge(BRANDS).assign(**dict.fromkeys(["paid", *SENT], np.float32([1, 2, 4, 8])))
    spent = ["paid"] >> ops.LambdaOp(lambda x, df: x * df["price"], dependency=["price"]) >> ops.Rename(name="spent")
    fit(folder, (["price", "rating", *SENT] >> ops.FillMissing() >> ops.LogOp()) + spent, training)
    names = ["price", "rating", "spent", "stock", *SENT]
    axes = {name: {0: "rows"} for name in [*names, "score"]}
    given = tuple(torch.ones(2, 1) for _ in names)
    torch.onnx.export(
        Sum(), given, folder / "model.onnx", input_names=names, output_names=["score"], dynamic_axes=axes, dynamo=False
    )
    return folder


@pytest.mark.parametrize("fuse", [False, True])
def test_inspect_tells_where_each_column_comes_from(shop, fuse):
    spec = {
        "name": "m",
        "workflow": {"path": "workflow", "functions": {"lambda_paid": "x * price"}},
        "tables": TABLES,
        "model": {"framework": "onnx", "path": "model.onnx"},
        "keep": ["x0"],
        "serving": {"fuse": fuse},
    }
    repository, first = build(shop, spec), "m" if fuse else "m_nvt"
    found = json.loads(cli("inspect", repository, "--json").passes().out)
    parts = {part["name"]: part for part in found["lineage"]}
    told = {
        (name, column): (one["origins"], one["computed"])
        for name, part in parts.items()
        for column, one in part["columns"].items()
    }
    assert told == {
        ("table items", "item"): ({"request": ["item"]}, None),
        ("table brands", "brand"): ({"table items": ["brand"]}, None),
        ("workflow", "price"): ({"table items": ["price"]}, "build"),
        ("workflow", "rating"): ({"table brands": ["rating"]}, "build"),
        ("workflow", "spent"): ({"request": ["paid"], "table items": ["price"]}, "request"),
        **{("workflow", name): ({"request": [name]}, "request") for name in SENT},
        **{("model", name): ({"workflow": [name]}, None) for name in ("price", "rating", "spent", *SENT)},
        ("model", "stock"): ({"table items": ["stock"]}, None),
        ("response", "score"): ({"model": ["score"]}, None),
        ("response", "x0"): ({"table items": ["x0"]}, None),
    }
    assert (parts["model"]["steps"], sorted(parts["table items"]["gives"][first])) == (
        ["m"],
        ["brand", "price", "stock", "x0"],
    )
    for edge in (["table items", "table brands"], ["table brands", first], ["request", first]):
        assert edge in found["edges"]
    text = cli("inspect", repository).passes().out
    assert "spent: computed per request from request (paid) and table items (price)" in text
    assert "rating: computed at build time from table brands" in text
    drawn = cli("inspect", repository, "--mermaid").passes().out
    assert ('[("table brands")]' in drawn, '"m (onnxruntime): workflow, model"' in drawn) == (True, fuse)


def drafted(folder, *flags):
    said = cli("init", "-o", folder / "spec.yaml", "--force", *flags).passes().err
    return yaml.safe_load((folder / "spec.yaml").read_text())["tables"], said


def test_a_draft_with_tables_answers_as_nvtabular_does(tmp_path):
    items = ITEMS.assign(title=list("wxyz"))
    workflow = fit(tmp_path, (["item", "brand"] >> ops.Categorify()) + (["rating"] >> ops.LogOp()), items.merge(BRANDS))
    items.set_index("item").to_parquet(tmp_path / "items.parquet")
    BRANDS.to_csv(tmp_path / "l'été: #1.csv")
    flags = ("--table", tmp_path / "items.parquet", "--table", tmp_path / "l'été: #1.csv")
    tables, said = drafted(tmp_path, "--workflow", tmp_path / "workflow", *flags)
    assert ([one["key"] for one in tables.values()], "Next:" in said) == (["item", "brand"], True)
    cli("build", tmp_path / "spec.yaml", "--out", tmp_path / "out").passes()
    served = predict(tmp_path / "out/model_repository", pa.table({"item": items["item"]}))
    assert_same(served, transform(workflow, items.merge(BRANDS, "left")))


def test_a_key_that_the_data_does_not_prove_is_left_to_the_user(tmp_path, shop):
    def draft(frame, key=""):
        frame.to_parquet(tmp_path / "t.parquet")
        tables, said = drafted(tmp_path, "--model", shop / "model.onnx", "--table", f"{tmp_path}/t.parquet{key}")
        return tables["t"]["key"], said

    both = pd.DataFrame({"sku": np.arange(40_000), "ean": np.arange(40_000), "price": np.arange(40_000.0)})
    key, said = draft(both)
    assert (key, "choose one of sku, ean," in said) == (None, True)
    cli("build", tmp_path / "spec.yaml").fails(2, "tables.t.key")
    assert draft(both, ":ean")[0] == "ean"
    assert draft(both.assign(sku=both["sku"] % 39_999))[0] == "ean"  # only the last row repeats
    key, said = draft(both % 39_999)
    assert (key, "a null or a repeat" in said) == (None, True)
    for table, phrase in (("t.parquet:skuu", "Did you mean 'sku'"), ("gone.csv", "no file")):
        cli("init", "--model", shop / "model.onnx", "--table", tmp_path / table).fails(2, "--table", phrase)
