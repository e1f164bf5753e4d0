"""A framework is one module and one line of the registry."""

import json
import subprocess
import sys
from dataclasses import replace

import pyarrow as pa
import pytest
import yaml

from gen_ensemble import SpecError
from gen_ensemble.codegen.generate import CodegenOptions, generate
from gen_ensemble.codegen.limits import Lengths
from gen_ensemble.frontends.artifacts import open_artifacts
from gen_ensemble.frontends.models import SpecModel
from gen_ensemble.frontends.planner import plan_pipeline
from gen_ensemble.ir.plan import Predict
from gen_ensemble.spec.schema import Spec
from tests.support import CRITEO, ROOT, Result, cli, criteo_spec, predict, try_build


def with_toy(folder, *arguments):
    """In a process of its own, since the spec's keys are derived on import."""
    command = [sys.executable, ROOT / "tests/support/toy_framework.py", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


@pytest.mark.slow
def test_a_new_framework_is_drafted_built_and_served(tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/sum.json").write_text(json.dumps({"toy": {"a": 2, "b": -1}}))
    (tmp_path / "saved/log.json").write_text("{}")
    with_toy(tmp_path, "init", "saved").passes()
    drafted = yaml.safe_load((tmp_path / "spec.yaml").read_text())["model"]
    assert drafted == {"framework": "toy", "path": "saved/sum.json", "gain": 3}
    assert "Toy: what the sum is multiplied by." in (tmp_path / "gen-ensemble.schema.json").read_text()

    with_toy(tmp_path, "build", "spec.yaml", "--out", "out").passes()
    assert "[gcp,dask]" in (tmp_path / "out/cloudbuild.yaml").read_text()
    scores = predict(tmp_path / "out/model_repository", pa.table({"a": [1.0, 4.0], "b": [0.5, 10.0]}))["score"]
    assert scores.to_pylist() == [4.5, -6.0]

    with_toy(tmp_path, "build", "spec.yaml", "--set", "model.gain=0", "--set", "model.snapshot=1").fails(
        2, "model.gain: every score would be 0", "model.snapshot: toy models do not take this key"
    )


def test_a_key_of_another_framework_is_refused_unless_it_names_the_default(tmp_path):
    spec = criteo_spec()
    spec["model"] |= {"signature": "serving_default", "rows_interact": True}
    result = try_build(tmp_path, spec).fails(2, "model.rows_interact: hugectr models do not take this key")
    assert "model.signature" not in result.err


def test_init_lists_what_it_recognises(tmp_path):
    cli("init", "--model", tmp_path / "absent.pt", "-o", tmp_path).fails(
        2,
        "it does not exist",
        "Give a HugeCTR dump, a SavedModel folder, or a .keras, .pt, .pt2, .onnx, .json, .ubj, .model, .bst, .xgb, .txt,",
        ".cbm",
    )


def test_a_model_can_have_another_name_and_place(tmp_path):
    spec = Spec.model_validate(criteo_spec(runtime="native"))
    artifacts = open_artifacts(spec, CRITEO)
    plan = plan_pipeline(artifacts, tmp_path)
    (predict_node,) = plan.nodes(Predict)

    def connect(section):
        model = SpecModel(section, "tower", ("sources", "taste", "model"), artifacts)
        moved = plan.replacing(predict_node, replace(predict_node, model=model))
        return generate(moved, CodegenOptions(lambda step: False, Lengths(1000, 1000), 1), tmp_path).model

    step = connect(spec.model).step
    assert step.name == "tower"
    assert step.parameter_server["network_file"] == "/models/tower/1/deepfm.json"
    with pytest.raises(SpecError, match=r"^sources\.taste\.model\.snapshot: there is no snapshot 7"):
        connect(spec.model.model_copy(update={"snapshot": 7}))


def test_reading_a_spec_imports_no_numerical_library():
    code = "import sys, gen_ensemble.spec.load; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "gen_ensemble.models.pytorch.framework" in imported
    assert not imported & {"numpy", "pyarrow", "onnx", "onnxruntime", "torch", "tensorflow"}
