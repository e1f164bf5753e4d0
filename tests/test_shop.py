"""The shop example, its tutorial, and `init` on recommenders with two stages."""

import shutil

import pandas as pd
import yaml

from tests.support import CASES, ROOT, build, cli, predict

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
