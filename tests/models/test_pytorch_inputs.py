"""Models that once gave a wrong score, or a false pass, with no error. Expected values are PyTorch's own."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import Tensor, nn

from gen_ensemble.runtime.server import Server
from tests.parity import through_triton
from tests.support import build, cli, post, predict, try_build, try_predict
from tests.test_pytorch import CASE, EXPECTED, FEATURES, ITEM, PRICE, ROWS, Base, assert_scores, spec_for

ITEMS = pq.read_table(next(CASE.glob("workflow/**/unique.item.parquet")))["item"].to_pylist()
WIDTH = 3 + len(ITEMS)
CATALOG = {"top_k": {"k": 3, "over": "catalog", "item": "item"}}


class Masked(Base):
    def forward(self, item: Tensor, price: Tensor):
        return torch.cat([self.score(item, price), torch.full_like(price[:, None], -1e9)], 1)


class MaskedCentred(Base):
    def forward(self, item: Tensor, price: Tensor):
        return torch.cat([self.score(item, price - price.mean()), torch.full_like(price[:, None], -1e9)], 1)


def test_a_masked_logit_hides_neither_dropout_nor_company(tmp_path):
    noisy = torch.jit.trace(Masked(), (ITEM, PRICE), check_trace=False)
    try_build(tmp_path, spec_for(tmp_path, noisy)).fails(2, "varies between calls")
    try_build(tmp_path, spec_for(tmp_path, MaskedCentred())).fails(2, "depends on the other rows")
    served = predict(build(tmp_path, spec_for(tmp_path, Masked(), runtime="onnx")), ROWS)
    np.testing.assert_allclose(np.array(served["OUTPUT__0"].to_pylist())[:, 0], EXPECTED, atol=1e-5)


class Scorer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.kind = nn.Embedding(WIDTH, WIDTH), kind

    def forward(self, item: Tensor):
        scores = self.table(item)
        if self.kind == "argsort":
            return scores, scores.argsort(1, descending=True)
        if self.kind == "mask":
            return scores, (scores > 0).long()
        if self.kind == "ranks":
            return scores, scores.argsort(1).argsort(1)
        best = scores.topk(8) if self.kind == "topk" else scores.sort(1, descending=True)
        return best[0], best[1]


def best_items():
    return [[ITEMS[at] for at in row] for row in Scorer("").table(ITEM)[:, 3:].topk(3).indices.tolist()]


@pytest.mark.parametrize(
    ("kind", "said"),
    [("argsort", "is not used"), ("mask", "is not used"), ("topk", "ranked already"), ("sort", "ranked already")],
)
def test_an_integer_output_counts_as_ids_only_if_the_sample_shows_it(tmp_path, kind, said):
    assert said in try_build(tmp_path, spec_for(tmp_path, Scorer(kind)) | CATALOG).passes().err
    assert predict(tmp_path / "out/model_repository", ROWS)["item_ids"].to_pylist() == best_items()


def test_doubtful_ids_are_asked_for(tmp_path):
    spec = spec_for(tmp_path, Scorer("ranks")) | CATALOG
    try_build(tmp_path, spec).fails(2, "top_k.ids", "does not show whether OUTPUT__1")
    assert predict(build(tmp_path, spec, "--set", "top_k.ids=none"), ROWS)["item_ids"].to_pylist() == best_items()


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


class Labeller(nn.Module):
    def forward(self, price: Tensor):
        return ["dear" if bool(one > 0) else "cheap" for one in price]


def test_text_outputs_stay_with_their_request(tmp_path):
    serving = {"model": {"dynamic_batching": True}}
    repository = build(
        tmp_path, spec_for(tmp_path, Labeller(), inputs={"price": {"shape": [-1]}}) | {"serving": serving}
    )
    assert "dynamic_batching" not in (repository / "m/config.pbtxt").read_text()
    with Server(repository) as server, ThreadPoolExecutor(8) as pool:
        parts = pool.map(lambda start: through_triton(server, repository, ROWS[start : start + 5]), range(0, 40, 5))
        assert pa.concat_tables(parts)["OUTPUT__0"].to_pylist() == Labeller()(PRICE[:40])


class Averaged(Base):
    def forward(self, seq: Tensor, lengths: Tensor):
        return self.table(seq).sum([1, 2]) / lengths.clamp(min=1)


@pytest.mark.parametrize("lengths", ["hist__lengths", {"column": "hist", "part": "lengths"}])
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
        try_build(tmp_path, spec_for(tmp_path, Table(size))).fails(2, f"item ids up to {WIDTH - 1}", f"from {size} on")
    assert "larger" not in try_build(tmp_path, spec_for(tmp_path, Table(WIDTH))).passes().err
    said = try_build(tmp_path, spec_for(tmp_path, Table(WIDTH + 70))).passes().err
    assert f"item has {WIDTH} ids and {WIDTH + 70} rows" in said


class Brittle(nn.Module):
    def forward(self, item: Tensor):
        if bool((item == 14).any()):
            raise ValueError("no such row")
        return item.float()


def test_a_crash_fails_verify(tmp_path):
    result = cli("verify", build(tmp_path, spec_for(tmp_path, Brittle()))).fails(1)
    assert ("no such row" in result.out, "skipped" in result.out) == (True, False)


class Logarithm(nn.Module):
    def forward(self, x: Tensor):
        return x.log()


@pytest.mark.server
def test_a_ranking_never_answers_with_nan(tmp_path):
    spec = spec_for(tmp_path, torch.jit.trace(Logarithm(), torch.ones(2)), workflow=False)
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [-1, 1]}]}).encode()
    with Server(build(tmp_path, spec | {"top_k": {"k": 2, "over": "rows"}})) as server:
        answer = post(f"http://{server.http}/v2/models/m_ens/infer", body)[1]
    outputs = {one["name"]: one["data"] for one in json.loads(json.dumps(answer, allow_nan=False))["outputs"]}
    assert (outputs["count"], outputs["row_index"][0]) == ([1], 1)


@pytest.mark.parametrize("suffix", [".pt", ".ckpt"])
def test_a_state_dict_gets_advice_under_any_name(tmp_path, suffix):
    torch.save({"state_dict": Base().state_dict()}, tmp_path / f"model{suffix}")
    assert "torch.jit.script" in cli("init", "--model", tmp_path / f"model{suffix}", "-o", tmp_path).err
