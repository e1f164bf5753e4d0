"""The shop example, its tutorial, and `init` on recommenders with two stages."""

import re
import shutil

import pandas as pd
import pytest
import yaml

from tests.support import CASES, ROOT, build, cli, predict, try_build
from tests.support.fitting import nvt, transform

SHOP = ROOT / "examples/shop"


def drafted(folder, *arguments):
    said = cli("init", "-o", folder / "spec.yaml", "--force", *arguments).passes().err
    return yaml.safe_load((folder / "spec.yaml").read_text()), said


def test_a_draft_with_the_rules_added_answers_as_nvtabular_and_pytorch_did(tmp_path):
    spec, said = drafted(tmp_path, SHOP)
    assert "Next:" in said
    spec["retrieve"] |= {"exclude": ["bought"], "where": "stock > 0"}
    spec["retrieve"]["sources"]["nearest"]["k"], spec["top_k"]["max_per"] = 50, {"brand": 3}
    rows = pd.read_parquet(SHOP / "rows.parquet")
    assert predict(build(tmp_path, spec), SHOP / "rows.parquet")["item_ids"].to_pylist() == list(
        map(list, rows["expected"])
    )


def test_a_search_tells_tables_from_requests_and_points_out_a_tower_that_takes_the_other_id(tmp_path):
    case = CASES / "multistage"
    spec, said = drafted(tmp_path, case)
    assert {name: one["key"] for name, one in spec["tables"].items()} == {"items": "item_id", "users": "user_id"}
    source = spec["retrieve"]["sources"]["nearest"]
    paths = [source["model"]["path"], source["embeddings"], spec["model"]["path"]]
    assert [path.rpartition("/")[2] for path in paths] == ["query_tower", "item_embeddings.parquet", "ranker"]
    assert (spec["retrieve"]["item"], "also takes item_id" in said) == ("item_id", True)

    assert "also takes user_id" in drafted(tmp_path, case, "--item-tower", case / "item_tower")[1]
    spec = yaml.safe_load((tmp_path / "spec.yaml").read_text().replace("# inputs:", "inputs:"))
    source = spec["retrieve"]["sources"]["nearest"]
    assert [list(source[key]["inputs"]) for key in ("model", "item_model")] == [["item_id"], ["user_id"]]


def test_what_the_artifacts_do_not_prove_is_left_to_the_user(tmp_path):
    folder = shutil.copytree(SHOP, tmp_path / "shop")
    (folder / "ranker.pt").rename(folder / "dlrm.pt")
    cli("init", folder, "-o", tmp_path / "spec.yaml").fails(2, "dlrm.pt", "--model")
    tower = ("--query-tower", folder / "query_tower.pt")
    cli("init", *tower, "-o", tmp_path / "spec.yaml").fails(2, "--embeddings or --item-tower")
    spec, said = drafted(tmp_path, *tower, "--item-tower", folder / "item_tower.pt")
    assert (spec["retrieve"]["item"], "retrieve.item: name the column" in said) == (None, True)


def blocks(page):
    return list(map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)))


def merged(spec, more):
    return spec | {key: merged(spec.get(key, {}), one) if isinstance(one, dict) else one for key, one in more.items()}


def test_the_tutorial_shows_the_example_and_its_rules_hold(tmp_path):
    spec, more = blocks("guides/retrieval.md")[:2]
    assert spec == yaml.safe_load((SHOP / "spec.yaml").read_text())
    rows, items = pd.read_parquet(SHOP / "rows.parquet"), pd.read_parquet(SHOP / "items.parquet").set_index("item_id")
    shown = ", ".join(f'"{one}"' for one in rows["expected"][0][:3])
    assert all(shown in (ROOT / page).read_text() for page in ("README.md", "docs/guides/retrieval.md"))

    folder = shutil.copytree(SHOP, tmp_path / "shop")
    served = predict(build(folder, merged(spec, more)), SHOP / "rows.parquet").to_pandas()
    assert served["count"].min() > 0
    for result, budget in zip(served.itertuples(), rows["budget"], strict=True):
        assert list(result.price) == items["price"][result.item_ids].tolist()
        assert max(result.price) <= budget


def test_the_search_page_finds_the_nearest_of_the_item_tower_s_vectors(tmp_path):
    torch, folder = pytest.importorskip("torch"), shutil.copytree(SHOP, tmp_path / "shop")
    items, user = pd.read_parquet(SHOP / "items.parquet"), pd.read_parquet(SHOP / "users.parquet")[:1]
    encoded = transform(nvt.Workflow.load(str(folder / "workflow")), user.drop(columns="bought").merge(items, "cross"))

    encoded = encoded.to_pandas().astype({"age": "float32"})

    def vectors(tower, *names):
        return (
            torch.jit.load(SHOP / tower)(*(torch.tensor(encoded[name].to_numpy()) for name in names)).detach().numpy()
        )

    embeddings = vectors("item_tower.pt", "item_id", "category", "brand")
    items[["item_id"]].assign(embedding=list(embeddings)).to_parquet(folder / "item_vectors.parquet")
    similarity = embeddings @ vectors("query_tower.pt", "user_id", "country", "age")[0]
    spec = (
        blocks("guides/retrieval.md")[0]
        | blocks("reference/search.md")[0]
        | {"model": None, "top_k": {"k": 5, "over": "candidates"}}
    )
    served = predict(build(folder, spec), SHOP / "rows.parquet")
    assert served["item_ids"][0].as_py() == items["item_id"][(-similarity).argsort()[:5]].tolist()


def test_a_slip_in_a_list_s_name_is_pointed_out(tmp_path):
    tables = {name: {"path": str(SHOP / f"{name}s.parquet"), "key": f"{name}_id"} for name in ("user", "item")}
    retrieve = {"item": "item_id", "sources": {"again": {"column": "bougth"}}}
    spec = {
        "name": "m",
        "tables": tables,
        "retrieve": retrieve,
        "top_k": {"k": 3, "over": "candidates", "score": "price"},
    }
    assert "Did you mean bought?" in try_build(tmp_path, spec).passes().err
