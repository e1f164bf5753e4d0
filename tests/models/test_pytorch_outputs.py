"""How a build reads a PyTorch model's outputs. Expected values are PyTorch's own."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import Tensor, nn

from gen_ensemble.runtime.server import Server
from tests.support import build, post, predict, try_build
from tests.support.parity import through_triton
from tests.support.pytorch_models import EXPECTED, ITEM, ITEMS, PRICE, ROWS, WIDTH, Base, spec_for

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
@pytest.mark.ci_cases(1)
def test_an_integer_output_counts_as_ids_only_if_the_sample_shows_it(tmp_path, kind, said):
    assert said in try_build(tmp_path, spec_for(tmp_path, Scorer(kind)) | CATALOG).passes().err
    assert predict(tmp_path / "out/model_repository", ROWS)["item_ids"].to_pylist() == best_items()


def test_doubtful_ids_are_asked_for(tmp_path):
    spec = spec_for(tmp_path, Scorer("ranks")) | CATALOG
    try_build(tmp_path, spec).fails(2, "top_k.ids", "does not show whether OUTPUT__1")
    assert predict(build(tmp_path, spec, "--set", "top_k.ids=none"), ROWS)["item_ids"].to_pylist() == best_items()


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
