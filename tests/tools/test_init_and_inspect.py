"""`init`, `inspect` and the schema."""

import json
import subprocess
import sys

import jsonschema
import numpy as np
import pandas as pd
import pytest
import yaml

from gen_ensemble.runtime.server import Server
from tests.support import CASES, CRITEO, ROOT, build, cli, copy_case, criteo_spec, predict
from tests.support.fitting import nvt, transform
from tests.support.handwritten_repository import SOUND, write


def init(folder, *flags):
    return cli("init", "-o", folder / "spec.yaml", *flags)


def test_slot_sizes_are_left_to_the_user_and_then_it_builds(tmp_path):
    case = copy_case(CRITEO, tmp_path / "l'été: #1")
    artifacts = ("--workflow", case / "workflow", "--model", case / "model")
    assert "slot_size_array" in init(tmp_path, *artifacts).passes().err
    cli("build", tmp_path / "spec.yaml").fails(2, "slot_size_array")
    init(tmp_path, *artifacts, "--slot-sizes", "workflow").fails(1, "--force")
    assert "Next:" in init(tmp_path, *artifacts, "--slot-sizes", "workflow", "--force").passes().err
    cli("build", tmp_path / "spec.yaml", "--out", tmp_path / "out", "--quiet").passes()
    served = predict(tmp_path / "out/model_repository", CRITEO / "input.parquet")
    np.testing.assert_allclose(served["OUTPUT0"], np.load(CRITEO / "expected_scores.npy"), atol=1e-5)


def draft(tmp_path, folder, model, framework, release):
    init(tmp_path, "--workflow", folder / "workflow", "--model", folder / model).passes()
    spec = yaml.safe_load((tmp_path / "spec.yaml").read_text())
    assert (spec["model"]["framework"], release in spec["target"]["image"]) == (framework, True)
    cli("build", tmp_path / "spec.yaml", "--out", tmp_path / "out").passes()
    return tmp_path / "out/model_repository"


def test_a_pytorch_draft_scores_as_the_eager_model_did(tmp_path):
    folder = CASES / "t4rec"
    served = predict(draft(tmp_path, folder, "model.pt", "pytorch", "26.07"), folder / "input.parquet")
    (scores,) = served.drop_columns("session_id").columns
    np.testing.assert_allclose(scores.to_pylist(), np.load(folder / "expected_scores.npy"), atol=1e-4)


def test_a_tensorflow_draft_scores_as_nvtabular_and_tensorflow_do(tmp_path):
    tf, folder = pytest.importorskip("tensorflow"), ROOT / "examples/ranking"
    served = predict(draft(tmp_path, folder, "model", "tensorflow", "25.02"), folder / "rows.parquet")
    columns = transform(nvt.Workflow.load(str(folder / "workflow")), pd.read_parquet(folder / "rows.parquet"))
    model = tf.saved_model.load(str(folder / "model"))
    inputs = {name: columns[name].to_numpy()[:, None] for name in ("user_id", "item_id", "category", "price")}
    np.testing.assert_allclose(served["click"], model.signatures["serving_default"](**inputs)["click"][:, 0], atol=1e-5)


def test_the_schema_accepts_specs_and_rejects_mistakes(tmp_path):
    init(tmp_path, "--example", "criteo").passes()
    name = (tmp_path / "spec.yaml").read_text().splitlines()[0].partition("$schema=")[2]
    validator = jsonschema.Draft202012Validator(json.loads((tmp_path / name).read_text()))
    inputs = {"a": "b", "c": ["d", "e"], "f": {"column": "g", "pad": 3}}
    validator.validate({"name": "m", "model": {"framework": "onnx", "path": "m.onnx", "inputs": inputs}})
    for path in (tmp_path / "spec.yaml", *ROOT.glob("examples/*/*.yaml")):
        validator.validate(yaml.safe_load(path.read_text()))
    assert not validator.is_valid(criteo_spec(top_k={"k": 3, "over": "row"}))
    assert not validator.is_valid(criteo_spec(kep=[]))


def inspect(path):
    cli("inspect", path).passes()
    assert cli("inspect", path, "--mermaid").out.startswith("flowchart")
    return json.loads(cli("inspect", path, "--json").passes().out)


def test_the_printed_calls_work(tmp_path):
    repository = build(tmp_path / "l'été", criteo_spec())
    found = inspect(repository)
    assert (found["pruned_inputs"], set(found["operators"])) == (
        ["label"],
        {"Categorify", "FillMissing", "Clip", "Normalize"},
    )
    assert inspect(repository.parent.parent / "spec.yaml")["steps"] == found["steps"]
    with Server(repository) as server:
        curled = subprocess.check_output(found["curl"].replace("127.0.0.1:8000", server.http), shell=True)
        printed = subprocess.check_output(
            [sys.executable, "-c", found["python"].replace("127.0.0.1:8001", server.grpc)]
        )
    assert (json.loads(curled)["outputs"][0]["name"], b"OUTPUT0" in printed) == ("OUTPUT0", True)


def test_a_bare_workflow_and_a_foreign_repository(tmp_path):
    found = inspect(CASES / "workflows/23.08-movielens/workflow")
    assert (found["functions"], found["vocabularies"]["genres"]) == (["lambda_rating"], 11)
    found = inspect(write(tmp_path, "", SOUND["as written"]))
    assert found["inputs"] == [{"name": "in", "type": "FP32", "shape": [-1, 2]}]
    assert found["edges"] == [["request", "m"], ["m", "response"]]
