"""`compare` and `publish` stop a build whose scores are NaN or infinite."""

import math
import shutil

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import helper

from gen_ensemble.deploy.releases import vetting
from gen_ensemble.runtime.server import Server
from tests.support import build, cli, contents, post

RANKINGS = {
    "scores": {},
    "rows": {"top_k": {"k": 2, "over": "rows"}},
    "catalog": {"top_k": {"k": 2, "over": "catalog", "item": "item"}},
    "candidates": {"top_k": {"k": 2, "over": "candidates"}},
}


def built(folder, kind, weights, width=1, **keys):
    """The model looks up the weights of the user, 0 or 1, in each of its outputs."""
    folder.mkdir()
    width = {"catalog": 3, "candidates": 2}.get(kind, width)
    table = np.repeat(np.float32(weights)[:, None], width, axis=1)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["weights", "user"], ["y"])],
        "model",
        [helper.make_tensor_value_info("user", onnx.TensorProto.INT64, ["rows"])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", width])],
        [onnx.numpy_helper.from_array(table, "weights")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "m.onnx")
    model = {"model": {"framework": "onnx", "path": "m.onnx"}}
    if kind == "candidates":
        items = pd.DataFrame({"item": [7, 8, 9], "vector": list(np.float32([[1, 0], [0, 2], [3, 3]]))})
        items.to_parquet(folder / "vectors.parquet")
        items[["item"]].assign(price=[1.0, 2, 3]).to_parquet(folder / "items.parquet")
        source = model | {"embeddings": "vectors.parquet", "k": 3}
        model = {
            "tables": {"items": {"path": "items.parquet", "key": "item"}},
            "retrieve": {"item": "item", "sources": {"near": source}, **keys.pop("retrieve", {})},
        }
    return build(folder, {"name": "m", **model, **RANKINGS[kind], **keys})


@pytest.fixture
def rows(tmp_path):
    pd.DataFrame({"user": [0, 1, 1, 1], "budget": 0.0}).to_parquet(tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


@pytest.mark.slow
@pytest.mark.parametrize("kind", RANKINGS)
@pytest.mark.ci_cases(2)
def test_scores_that_are_not_finite_stop_a_release(tmp_path, rows, kind):
    published = tmp_path / "published"
    cli("publish", built(tmp_path / "old", kind, [1, 2]), published).passes()
    before = contents(published)
    for weight in (math.nan, math.inf, -math.inf):
        new = built(tmp_path / str(weight), kind, [weight, weight])
        cli("compare", published, new, rows, "--max-lost-scores", 1).fails(1, "always NaN or infinite")
        cli("publish", new, published, "--force").fails(1, "NaN or infinite throughout")
    partly = built(tmp_path / "partly", kind, [math.nan, 2])
    cli("compare", published, partly, rows).fails(1, "--max-lost-scores 0:", "0.25")
    cli("compare", published, partly, rows, "--max-lost-scores", 0.25).passes()
    cli("publish", partly, published).fails(1, "0% in the present release", "--force")
    assert contents(published) == before
    cli("publish", partly, published, "--force").passes()
    no_worse = built(tmp_path / "no_worse", kind, [math.nan, 3])
    cli("compare", published, no_worse, rows).passes()
    cli("publish", no_worse, published).passes()


def test_a_filter_that_leaves_nothing_fails_real_rows_but_not_generated_ones(tmp_path, rows):
    keys = {"retrieve": {"where": "price * 100 < budget"}, "inputs": {"budget": {"dtype": "float64"}}}
    repository = built(tmp_path / "strict", "candidates", [1, 2], **keys)
    cli("publish", repository, tmp_path / "published").passes()
    cli("compare", repository, repository, rows).fails(1, "no item for any")


def test_an_output_of_another_width_breaks_clients(tmp_path, rows):
    old, new = (built(tmp_path / str(width), "scores", [1, 2], width) for width in (2, 3))
    cli("compare", old, old, rows).passes()
    cli("compare", old, new, rows).fails(1, "y has another width", "would break")


@pytest.mark.server
def test_a_server_keeps_its_release_when_the_new_one_scores_nan(tmp_path, monkeypatch):
    old, new = built(tmp_path / "old", "scores", [1, 2]), built(tmp_path / "new", "scores", [math.nan] * 2)
    folder = shutil.copytree(old, tmp_path / "models")
    with Server(folder, control="explicit") as server:
        url = f"http://{server.http}"
        cli("publish", new, folder, "--url", url).fails(1, "NaN or infinite")
        # Where the model's framework is not installed, only the server can tell.
        monkeypatch.setattr(vetting, "EXTRAS", {"onnxruntime": "not_installed"})
        cli("publish", new, folder, "--url", url).fails(1, "is still served")
        answer = post(f"{url}/v2/models/m_ens/infer", (old / "request.json").read_bytes())[1]
    assert set(answer["outputs"][0]["data"]) == {1, 2}
