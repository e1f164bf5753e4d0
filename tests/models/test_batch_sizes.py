"""A model that takes only some sizes of batch is served for any number of rows. Expected values are the framework's."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from gen_ensemble.runtime.server import Server
from tests.support import build, predict, try_build
from tests.support.parity import through_triton

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
IDS = torch.arange(45) * 7 % 50


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(50, 3)

    def forward(self, ids):
        return self.table(ids)


class FixedView(Lookup):
    def forward(self, ids):
        return self.table(ids).view(len(ids), 3)


class RowByRow(Lookup):
    def forward(self, ids):
        return torch.stack([self.table(ids[row]) for row in range(len(ids))])


class WritesEachRow(Lookup):
    """Its trace runs with more rows than its example had, and leaves those wrong."""

    def forward(self, ids):
        vectors = torch.zeros(ids.shape[0], 3)
        for row in range(len(ids)):
            vectors[row] = self.table(ids[row])
        return vectors


class FailsOnOneRow(Lookup):
    def forward(self, ids):
        vectors = self.table(ids)
        return torch.cat([vectors.squeeze(), vectors], 1)[:, :3]


class WrongOnOneRow(Lookup):
    def forward(self, ids):
        vectors = self.table(ids)
        first_alone = vectors.squeeze().transpose(0, -1).unsqueeze(-1)[0]
        return vectors + first_alone * (vectors.squeeze().dim() - 2)


class Centred(Lookup):
    def forward(self, ids):
        vectors = self.table(ids)
        return vectors - vectors.mean(0)


def spec_for(folder, model, form, rows, **keys):
    example = (torch.arange(rows),)
    if form == "onnx":
        torch.onnx.export(model, example, folder / "model.onnx", input_names=["ids"], dynamo=False)
        section = {"framework": "onnx", "path": "model.onnx"}
    elif form == "export":
        torch.export.save(torch.export.export(model, example), folder / "model.pt2")
        section = {"framework": "pytorch", "path": "model.pt2"}
    else:
        saved = torch.jit.script(model) if form == "script" else torch.jit.trace(model, example, check_trace=False)
        saved.save(folder / "model.pt")
        section = {"framework": "pytorch", "path": "model.pt"}
    return {"name": "m", "model": section | keys, "inputs": {"ids": {"dtype": "int64"}}}


def assert_serves_any_rows(repository, expected):
    for rows in (1, 4, len(IDS)):
        served = predict(repository, pa.table({"ids": IDS[:rows].numpy()})).columns[-1].to_pylist()
        np.testing.assert_allclose(served, expected[:rows], atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "form", "rows", "runtime"),
    [
        (Lookup, "onnx", 1, "onnx"),
        (Lookup, "onnx", 4, "onnx"),
        (Lookup, "export", 4, "onnx"),
        (FixedView, "trace", 23, "native"),
        (RowByRow, "trace", 1, "onnx"),
        (RowByRow, "trace", 4, "native"),
        (WritesEachRow, "trace", 1, "native"),
        (WritesEachRow, "trace", 32, "onnx"),
        (FailsOnOneRow, "trace", 4, "native"),
        (FailsOnOneRow, "trace", 4, "onnx"),
        (WrongOnOneRow, "script", 4, "native"),
    ],
)
@pytest.mark.ci_cases(4)
def test_any_number_of_rows_is_served(tmp_path, kind, form, rows, runtime):
    repository = build(tmp_path, spec_for(tmp_path, kind().eval(), form, rows, runtime=runtime))
    assert_serves_any_rows(repository, kind()(IDS).detach().numpy())


@pytest.mark.server
def test_through_triton(tmp_path):
    repository = build(tmp_path, spec_for(tmp_path, Lookup(), "onnx", 4))
    with Server(repository) as server:
        for rows in (1, len(IDS)):
            served = through_triton(server, repository, pa.table({"ids": IDS[:rows].numpy()})).columns[-1]
            np.testing.assert_allclose(served.to_pylist(), Lookup()(IDS[:rows]).detach(), atol=1e-6)


class Squeezed(Lookup):
    def forward(self, ids):
        return self.table(ids).squeeze(0)


@pytest.mark.graph
def test_a_model_of_one_row_need_not_give_it_an_axis(tmp_path):
    repository = build(tmp_path, spec_for(tmp_path, Squeezed(), "onnx", 1))
    assert_serves_any_rows(repository, Lookup()(IDS).detach().numpy())


@pytest.mark.parametrize(("form", "rows"), [("onnx", 4), ("trace", 1), ("trace", 4)])
def test_rows_that_affect_each_other_are_refused(tmp_path, form, rows):
    try_build(tmp_path, spec_for(tmp_path, Centred(), form, rows)).fails(2, "depends on the other rows")


def test_rows_that_are_meant_to_interact_are_never_filled_up(tmp_path):
    spec = spec_for(tmp_path, Centred(), "onnx", 4, rows_interact=True)
    try_build(tmp_path, spec).fails(2, "only a batch of 4", "would change their answers")


@pytest.mark.parametrize("rows", [None, 4])
@pytest.mark.ci_cases(-1)
def test_a_saved_model_is_served_natively(tmp_path, rows):
    import tensorflow as tf

    table = Lookup().table.weight.detach().numpy()
    module = tf.Module()
    module.table = tf.Variable(table)

    @tf.function(input_signature=[tf.TensorSpec([rows], tf.int64)])
    def score(ids):
        vectors = tf.gather(module.table, ids)
        return {"vector": tf.concat([tf.squeeze(vectors), vectors], axis=1)[:, :3]}

    tf.saved_model.save(module, str(tmp_path / "saved"), score)
    repository = build(tmp_path, {"name": "m", "model": {"framework": "tensorflow", "path": "saved"}})
    assert_serves_any_rows(repository, table[IDS])
