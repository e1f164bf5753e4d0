"""`init` on what Merlin Models and merlin-systems export."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from merlin.schema import ColumnSchema, Schema
from merlin.systems.dag import Ensemble
from merlin.systems.dag.ops.softmax_sampling import SoftmaxSampling
from merlin.systems.dag.ops.workflow import TransformWorkflow

from tests.support import CASES, cli, predict
from tests.support.fitting import events, fit, nvt, transform
from tests.support.parity import assert_same

ROWS = events(2, 20, 1.5)


def drafted(folder, *arguments):
    assert "Next:" in cli("init", "-o", folder / "spec.yaml", *arguments).passes().err
    cli("build", folder / "spec.yaml", "--out", folder / "out").passes()
    return folder / "out/model_repository"


@pytest.mark.thorough
def test_a_merlin_models_export(tmp_path):
    case = CASES / "merlin-models/dlrm-lists"
    served = predict(drafted(tmp_path, case), case / "input.parquet")
    assert_same(served, pq.read_table(case / "expected.parquet"), tolerance=1e-5)


@pytest.fixture
def workflow(tmp_path):
    ids = ["shop", "dest"] >> nvt.ops.Categorify()
    return fit(tmp_path / "fit", ids + (["score"] >> nvt.ops.FillMissing() >> nvt.ops.Normalize()), events(1))


def export(folder, workflow, *steps):
    node = workflow.input_schema.column_names >> TransformWorkflow(workflow)
    for step in steps:
        node = node >> step
    Ensemble(node, workflow.input_schema).export(str(folder))
    return folder


def test_a_merlin_systems_export_of_tensorflow(tmp_path, workflow):
    import tensorflow as tf
    from merlin.systems.dag.ops.tensorflow import PredictTensorflow

    class Ranker(tf.Module):
        table = None

        def __call__(self, shop, dest, score):
            return {"click": tf.sigmoid(tf.gather(self.table, shop) * tf.gather(self.table, dest) + score)[:, None]}

    model, columns = Ranker(), transform(workflow, ROWS)
    model.table = tf.Variable(np.linspace(-1, 1, 20))
    kinds = [tf.TensorSpec([None], columns[name].to_numpy().dtype, name) for name in ("shop", "dest", "score")]
    tf.saved_model.save(model, str(tmp_path / "saved"), tf.function(model.__call__, input_signature=kinds))
    folder = export(tmp_path / "export", workflow, PredictTensorflow(str(tmp_path / "saved")))
    expected = model(**{name: columns[name].to_numpy() for name in columns.column_names})["click"][:, 0]
    np.testing.assert_allclose(predict(drafted(tmp_path, "--model", folder), pa.table(ROWS))["click"], expected, 1e-6)


def torch_ranker(workflow):
    import torch
    from merlin.systems.dag.ops.pytorch import PredictPyTorch

    class Ranker(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(20, 4)

        def forward(self, batch):
            return (self.table(batch["shop"]) * self.table(batch["dest"])).sum(1) + batch["score"].float()

    torch.manual_seed(0)
    columns = transform(workflow, ROWS)
    model, batch = Ranker(), {name: torch.tensor(columns[name].to_numpy()) for name in columns.column_names}
    output = Schema([ColumnSchema("click", dtype=np.float32)])
    return PredictPyTorch(torch.jit.trace(model, batch), workflow.output_schema, output), model(batch).detach().numpy()


def test_a_merlin_systems_export_of_pytorch(tmp_path, workflow):
    step, expected = torch_ranker(workflow)
    folder = export(tmp_path / "shop", workflow, step)
    versions = folder / "1_predictpytorchtriton"
    shutil.copytree(versions / "1", versions / "10")
    shutil.copytree(versions / "1", versions / "9")
    (scores,) = predict(drafted(tmp_path, folder), pa.table(ROWS)).columns
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    spec = yaml.safe_load((tmp_path / "spec.yaml").read_text())
    assert (spec["name"], spec["model"]["path"]) == ("shop", "shop/1_predictpytorchtriton/10/model.pt")


def test_an_ensemble_that_does_more_is_not_drafted_in_part(tmp_path, workflow):
    prepared = workflow.input_schema.column_names >> TransformWorkflow(workflow)
    sampling = prepared["shop"] >> SoftmaxSampling(relevance_col=prepared["score"])
    Ensemble(sampling, workflow.input_schema).export(str(tmp_path / "export"))
    cli("init", tmp_path / "export", "-o", tmp_path / "spec.yaml").fails(1, "also runs SoftmaxSampling", "--workflow")
    assert not (tmp_path / "spec.yaml").exists()


def test_a_folder_with_no_artifact_or_with_several(tmp_path):
    def init(*arguments):
        return cli("init", tmp_path, "-o", tmp_path / "spec.yaml", *arguments)

    init().fails(2, "no saved workflow and no model")
    for name in ("a", "b"):
        shutil.copytree(CASES / "t4rec/workflow", tmp_path / name)
    init().fails(2, "several workflows: a, b", "--workflow")
    init("--workflow", tmp_path / "b").passes()
    assert yaml.safe_load((tmp_path / "spec.yaml").read_text())["workflow"]["path"] == "b"
