"""How a build feeds a PyTorch model's inputs. Expected values are PyTorch's own."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import Tensor, nn

from tests.support import build, cli, predict, try_build, try_predict
from tests.support.pytorch_models import FEATURES, ITEM, ROWS, WIDTH, Base, assert_scores, spec_for


class Normalised(Base):
    def forward(self, item: Tensor):
        return torch.softmax(self.table(item), 1).flatten(1)[:, 0]


def test_a_shape_that_changes_the_answer_is_asked_for(tmp_path):
    spec = spec_for(tmp_path, Normalised())
    try_build(tmp_path, spec).fails(2, "model.inputs.item", "[rows] and as", "[rows, 1]")
    repository = build(tmp_path, spec, "--set", "model.inputs.item.shape=[-1]")
    assert_scores(predict(repository, ROWS)["OUTPUT__0"], Normalised()(ITEM).detach())


class Optional(Base):
    def forward(self, Item: Tensor, hist: Tensor, boost: Tensor | None = None):
        return (self.table(Item) + self.table(hist).sum(1)).sum(1) * (1.0 if boost is None else 2.0)


def test_the_build_says_what_it_decided(tmp_path):
    said = try_build(tmp_path, spec_for(tmp_path, torch.jit.script(Optional()))).passes().err
    for phrase in ("Item from item", "like boost", "right with zeros: hist", "Item as int32 [rows]", "eval mode"):
        assert phrase in said


class Averaged(Base):
    def forward(self, seq: Tensor, lengths: Tensor):
        return self.table(seq).sum([1, 2]) / lengths.clamp(min=1)


@pytest.mark.parametrize("lengths", ["hist__lengths", {"column": "hist", "part": "lengths"}])
@pytest.mark.ci_cases(1)
def test_lengths_are_those_after_truncation(tmp_path, lengths):
    inputs = {"seq": {"column": "hist", "pad": 2, "truncate": "keep_last"}, "lengths": lengths}
    kept = [ids[-2:] for ids in FEATURES["hist"].to_pylist()]
    expected = Averaged()(torch.tensor([[*ids, 0, 0][:2] for ids in kept]), torch.tensor(list(map(len, kept))))
    served = predict(build(tmp_path, spec_for(tmp_path, Averaged(), inputs=inputs)), ROWS)
    assert_scores(served["OUTPUT__0"], expected.detach())


class Vector(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(6, 1)

    def forward(self, vector: Tensor):
        return self.head(vector)


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.ci_cases(1)
def test_a_short_vector_is_a_bad_request_unless_the_spec_pads(tmp_path, traced):
    vectors = torch.rand(5, 6)
    pq.write_table(
        rows := pa.table({"vector": pa.array(vectors.tolist(), pa.list_(pa.float32()))}), tmp_path / "s.parquet"
    )
    module = torch.jit.trace(Vector(), vectors) if traced else Vector()
    spec = spec_for(tmp_path, module, workflow=False) | {"inputs": {"vector": {"list": True}}}
    spec |= {} if traced else {"sample": "s.parquet"}
    repository = build(tmp_path, spec)
    assert_scores(predict(repository, rows)["OUTPUT__0"], Vector()(vectors).detach())
    assert json.loads((repository / "manifest.json").read_text())["inputs"][0]["length"] == 6
    assert cli("verify", repository).passes().out.count("refused") == 0
    short = pa.table({"vector": [[1.0] * 6, [1.0, 2.0], []]})
    try_predict(repository, short).fails(1, "row 2", "must hold 6 values")
    padded = predict(build(tmp_path, spec, "--set", "model.inputs.vector.pad=6"), short)
    assert_scores(padded["OUTPUT__0"], Vector()(torch.tensor([[1.0] * 6, [1, 2, 0, 0, 0, 0], [0] * 6])).detach())


class Table(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.table = nn.Embedding(size, 1)

    def forward(self, item: Tensor):
        return self.table(item)


def test_a_table_must_hold_the_vocabulary(tmp_path):
    for size in (WIDTH - 1, 5):
        try_build(tmp_path, spec_for(tmp_path, Table(size))).fails(2, f"with ids up to {WIDTH - 1}", f"from {size} on")
    assert "larger" not in try_build(tmp_path, spec_for(tmp_path, Table(WIDTH))).passes().err
    said = try_build(tmp_path, spec_for(tmp_path, Table(WIDTH + 70))).passes().err
    assert f"item has {WIDTH} ids and {WIDTH + 70} rows" in said
