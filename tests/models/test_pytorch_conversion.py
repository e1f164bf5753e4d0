"""A converted model means what its original does. Expected values are those of eager PyTorch."""

import copy
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import build, predict, try_build, try_predict
from tests.support.fitting import fit, nvt

ROWS = 50
EXAMPLE = torch.tensor([0, 1, 2])


def save(folder, model, form, example=(EXAMPLE,), runtime="onnx"):
    """Return the model's section of a spec. Tracing runs a model, so the weights are put back before it is saved."""
    folder.mkdir(exist_ok=True)
    path = folder / ("model.pt2" if form == "export" else "model.pt")
    saved = copy.deepcopy(model).eval()
    if form == "export":
        shapes = [{0: torch.export.Dim.DYNAMIC}] * len(example)
        torch.export.save(torch.export.export(saved, example, dynamic_shapes=shapes), path)
    else:
        compiled = torch.jit.script(saved) if form == "script" else torch.jit.trace(saved, example, check_trace=False)
        compiled.load_state_dict(model.state_dict())
        compiled.save(path)
    return {"framework": "pytorch", "path": str(path), "runtime": runtime}


def spec_for(folder, model, form, **keys):
    return {"name": "m", "model": save(folder, model, form, **keys), "inputs": {"ids": {"dtype": "int64"}}}


def served(repository, **columns):
    return np.array(predict(repository, pa.table(columns)).columns[-1].to_pylist())


class EveryLookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, 2)
        self.bag = nn.EmbeddingBag(ROWS, 2)

    def forward(self, embedded, bagged, functional, selected, gathered, one_hot, scattered, indexed):
        weight = self.table.weight
        marks = torch.zeros(scattered.shape[0], 50).scatter(1, scattered[:, None], 1.0)
        return (
            self.table(embedded)
            + self.bag(bagged[:, None])
            + F.embedding(functional, weight)
            + weight.index_select(0, selected)
            + weight.gather(0, gathered[:, None].expand(-1, 2))
            + F.one_hot(one_hot, 50).float() @ weight
            + marks @ weight
            + weight[indexed]
        )


STRICT = ["embedded", "bagged", "functional", "selected", "gathered", "one_hot", "scattered"]


@pytest.mark.graph
@pytest.mark.parametrize(("form", "fuse"), [("script", False), ("trace", True), ("export", False)])
@pytest.mark.ci_cases(3, older=1)
def test_an_id_is_refused_just_where_pytorch_fails(tmp_path, form, fuse):
    model = EveryLookup()
    names = [*STRICT, "indexed"]
    spec = {
        "name": "m",
        "model": save(tmp_path, model, form, tuple(EXAMPLE.clone() for _ in names)),
        "inputs": {name: {"dtype": "int64"} for name in names},
        "serving": {"fuse": fuse},
    }
    repository = build(tmp_path, spec)
    valid = {name: [0, 49] for name in STRICT} | {"indexed": [-1, -50]}
    expected = model(*map(torch.tensor, valid.values())).detach()
    np.testing.assert_allclose(served(repository, **valid), expected, atol=1e-5)
    for name in STRICT:
        for bad in (-1, ROWS):
            rows = valid | {name: [0, bad]}
            with pytest.raises((IndexError, RuntimeError)):
                model(*map(torch.tensor, rows.values()))
            try_predict(repository, pa.table(rows)).fails(1, f"an id in {name} is outside the model's table")


class Lookup(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(ROWS, 3, **options)

    def forward(self, ids):
        return self.table(ids)


def test_a_tower_takes_a_negative_id_for_an_unknown_user(tmp_path):
    vectors = pa.table({"item": [1, 2, 3], "vector": np.eye(3, dtype=np.float32).tolist()})
    pq.write_table(vectors, tmp_path / "vectors.parquet")
    source = {"model": save(tmp_path, Lookup(), "trace"), "embeddings": "vectors.parquet", "k": 2}
    spec = {
        "name": "m",
        "retrieve": {"item": "item", "sources": {"near": source}},
        "top_k": {"k": 2, "over": "candidates"},
    }
    repository = build(tmp_path, spec)
    assert predict(repository, pa.table({"ids": [49, -1]}))["count"].to_pylist() == [2, 0]


@pytest.mark.parametrize("form", ["trace", "export"])
@pytest.mark.ci_cases(1)
def test_encoded_ids_pay_for_no_guard(tmp_path, form):
    fit(tmp_path, ["ids"] >> nvt.ops.Categorify(), pd.DataFrame({"ids": range(ROWS - 3)}))
    spec = {"name": "m", "workflow": {"path": "workflow"}, "model": save(tmp_path, Lookup(), form)}
    nodes = onnx.load(build(tmp_path, spec) / "m/1/model.onnx").graph.node
    assert "Gather" in [node.op_type for node in nodes]
    assert not [node for node in nodes if node.op_type in ("Less", "Where")]


class Limited(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, 3, max_norm=0.5)
        self.cubic = nn.Embedding(ROWS, 3, max_norm=1.0, norm_type=3.0)
        self.bag = nn.EmbeddingBag(ROWS, 3, max_norm=0.7, norm_type=1.0)

    def forward(self, ids):
        return torch.cat([self.table(ids), self.cubic(ids), self.bag(ids[:, None])], 1)


@pytest.mark.parametrize(
    ("form", "runtime"), [("script", "onnx"), ("trace", "onnx"), ("export", "onnx"), ("script", "native")]
)
@pytest.mark.ci_cases(1)
def test_max_norm_limits_every_row(tmp_path, form, runtime):
    model = Limited()
    repository = build(tmp_path, spec_for(tmp_path, model, form, runtime=runtime))
    np.testing.assert_allclose(served(repository, ids=range(ROWS)), model(torch.arange(ROWS)).detach(), atol=1e-5)


class Tied(Lookup):
    def forward(self, ids):
        return self.table(ids) @ self.table.weight.T


def test_max_norm_on_a_tied_table_is_refused_until_its_rows_are_within_it(tmp_path):
    model = Tied(max_norm=0.5)
    try_build(tmp_path, spec_for(tmp_path, model, "trace")).fails(2, "table.weight", "earlier requests")
    model.table(torch.arange(model.table.num_embeddings))
    repository = build(tmp_path, spec_for(tmp_path, model, "trace"))
    np.testing.assert_allclose(served(repository, ids=[40]), model(torch.tensor([40])).detach(), atol=1e-5)


class CentredOnFirstBatch(Lookup):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.started = False

    def forward(self, ids):
        if not self.started:
            self.mean.copy_(self.table(ids).mean(0).detach())
            self.started = True
        return self.table(ids) - self.mean


class Counting(Lookup):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))
        self.weight = weight

    def forward(self, ids):
        self.calls.add_(1)
        return self.table(ids) + self.weight * self.calls


@pytest.mark.parametrize("model", [CentredOnFirstBatch(), Counting(1.0)], ids=["first batch", "counter"])
def test_a_model_that_remembers_its_calls_is_refused(tmp_path, model):
    try_build(tmp_path, spec_for(tmp_path, model, "script", runtime="native")).fails(2, "changes its own state")


class CountingInDict(Counting):
    def forward(self, ids):
        self.calls.add_(1)
        return {"vector": self.table(ids)}


def test_the_checks_leave_no_mark_on_the_served_model(tmp_path):
    repository = build(tmp_path, spec_for(tmp_path, CountingInDict(0.0), "script", runtime="native"))
    assert torch.jit.load(repository / "m/1/model.pt").model.calls.item() == 0


class Noisy(Lookup):
    def forward(self, ids):
        vectors = self.table(ids)
        return vectors + torch.randn_like(vectors)


@pytest.mark.parametrize("form", ["trace", "export"])
def test_random_numbers_are_not_blamed_on_training_mode(tmp_path, form):
    result = try_build(tmp_path, spec_for(tmp_path, Noisy(), form)).fails(2, "draws random numbers (randn_like)")
    assert "model.eval()" not in result.err


MAKE_WITH_OWN_OPERATOR = """
import torch
library = torch.library.Library("fbgemm", "DEF")
library.define("double_it(Tensor ids) -> Tensor")
library.impl("double_it", lambda ids: ids * 2, "CPU")
library.impl("double_it", torch.empty_like, "Meta")
class Model(torch.nn.Module):
    def forward(self, ids):
        return torch.ops.fbgemm.double_it(ids)
torch.jit.trace(Model(), torch.arange(3)).save("model.pt")
torch.export.save(torch.export.export(Model(), (torch.arange(3),)), "model.pt2")
"""


def test_a_file_that_needs_another_library_is_not_called_damaged(tmp_path):
    subprocess.run([sys.executable, "-c", MAKE_WITH_OWN_OPERATOR], cwd=tmp_path, check=True)
    for path in ("model.pt", "model.pt2"):
        spec = {"name": "m", "model": {"framework": "pytorch", "path": path, "runtime": "onnx"}}
        assert "again" not in try_build(tmp_path, spec).fails(1, "fbgemm::double_it", "intact").err
