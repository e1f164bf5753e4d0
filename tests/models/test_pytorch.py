"""Real PyTorch models, against their own output."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import Tensor, nn

import gen_ensemble
from gen_ensemble.repository.config import read_config
from gen_ensemble.runtime.server import Server
from tests.support import COMMAND, build, cli, contents, infer, predict, try_build, try_predict
from tests.support.parity import through_triton
from tests.support.pytorch_models import (
    EXPECTED,
    FEATURES,
    ITEM,
    PRICE,
    ROWS,
    Base,
    Positional,
    assert_scores,
    spec_for,
)

HISTORY = torch.tensor([[*ids, 0, 0, 0, 0, 0][:5] for ids in FEATURES["hist"].to_pylist()])


class OneDict(Base):
    def forward(self, batch: dict[str, Tensor]):
        return self.score(batch["item"], batch["price"]).squeeze(1)


class HiddenKeys(Base):
    def forward(self, batch: dict[str, Tensor]):
        picked = [batch[name] for name in self.names]
        return [self.score(picked[0], picked[1])]


class TwoDicts(Base):
    def forward(self, ids: dict[str, Tensor], numbers: dict[str, Tensor], unused: int, scale: float = 1.0):
        score = self.score(ids["item"], numbers["price"]) * scale
        return {'é "score"': score, "loss": score.sum()}


class SameKey(Base):
    def forward(self, query: dict[str, Tensor], candidate: dict[str, Tensor]):
        return (self.table(query["item"]) * self.table(candidate["item"])).sum(1)


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


class Named(Base):
    def forward(self, item: Tensor, price: Tensor):
        return Pair(-self.score(item, price), self.score(item, price))


class Glued(Base):
    def forward(self, numbers: Tensor, history: Tensor):
        return self.head(torch.cat([self.table(history).sum(1), numbers[:, :1] - numbers[:, 1:]], 1))


class Centred(Base):
    def forward(self, item: Tensor, price: Tensor):
        return self.score(item, price - price.mean())


@pytest.mark.parametrize("runtime", ["native", "onnx"])
@pytest.mark.parametrize(
    ("make", "output"),
    [
        (Positional, "OUTPUT__0"),
        (OneDict, "OUTPUT__0"),
        (HiddenKeys, "OUTPUT__0"),
        (TwoDicts, 'é "score"'),
        (Named, "high"),
    ],
)
@pytest.mark.ci_cases(3)
def test_each_way_of_calling(tmp_path, make, output, runtime):
    repository = build(tmp_path, spec_for(tmp_path, make(), runtime=runtime))
    assert_scores(predict(repository, ROWS.select(["item", "price"]))[output])
    assert len(predict(repository, ROWS[:0])) == 0


def test_concurrent_requests_share_batches_but_not_answers(tmp_path):
    serving = {"model": {"threads": 1, "config": {"dynamic_batching": {"max_queue_delay_microseconds": 200_000}}}}
    repository = build(tmp_path, spec_for(tmp_path, OneDict()) | {"serving": serving})
    assert read_config(repository / "m").model_warmup
    with Server(repository) as server, ThreadPoolExecutor(8) as pool:
        parts = pool.map(lambda start: through_triton(server, repository, ROWS[start : start + 5]), range(0, 40, 5))
        assert_scores(pa.concat_tables(parts)["OUTPUT__0"], EXPECTED[:40])
        statistics = json.loads(subprocess.check_output(["curl", "-s", f"http://{server.http}/v2/models/m/stats"]))
    assert statistics["model_stats"][0]["execution_count"] < 8


def test_stacking_and_padding(tmp_path):
    inputs = {"numbers": ["price", "score"], "history": {"column": "hist", "pad": 5}}
    numbers = torch.stack([PRICE, torch.tensor(FEATURES["score"].to_numpy()).float()], 1)
    spec = spec_for(tmp_path, Glued(), inputs=inputs)
    assert_scores(predict(build(tmp_path, spec), ROWS)["OUTPUT__0"], Glued()(numbers, HISTORY).detach())
    try_build(tmp_path, spec, "--set", "model.inputs.history.pad=2").fails(2, "hist has up to 5", "keep_last")
    last = torch.tensor([[*ids[-2:], 0, 0][:2] for ids in FEATURES["hist"].to_pylist()])
    repository = build(tmp_path, spec, "--set", "model.inputs.history={column: hist, pad: 2, truncate: keep_last}")
    assert_scores(predict(repository, ROWS)["OUTPUT__0"], Glued()(numbers, last).detach())


def test_a_stack_of_a_number_a_list_and_its_length(tmp_path):
    model = nn.Linear(4, 1)
    stack = ["price", {"column": "hist", "pad": 2, "truncate": "keep_first"}, {"column": "hist", "part": "lengths"}]
    spec = spec_for(tmp_path, model, inputs={"input": stack})
    lengths = torch.tensor([[min(len(ids), 2)] for ids in FEATURES["hist"].to_pylist()])
    expected = model(torch.cat([PRICE[:, None], HISTORY[:, :2], lengths], 1)).detach()
    assert_scores(predict(build(tmp_path, spec), ROWS)["OUTPUT__0"], expected)
    for entries, message in {
        "[{column: hist, padd: 2}]": "model.inputs.input.stack[0].padd: unknown key\n  Did you mean 'pad'?",
        "[{column: hist, part: offsets}]": "`part: offsets` is flat",
        "[{column: price, part: lengths}]": "price is not a list",
        "[{pad: 2}]": "name the entry's `column`",
        "[price, 7]": "model.inputs.input.stack[1]: expected text",
    }.items():
        try_build(tmp_path, spec, "--set", f"model.inputs.input={entries}").fails(2, message)


def test_a_trace_keeps_its_own_tensors_without_a_workflow(tmp_path):
    numbers = torch.rand(len(HISTORY), 2)
    repository = build(
        tmp_path, spec_for(tmp_path, torch.jit.trace(Glued(), (numbers[:3], HISTORY[:3])), workflow=False)
    )
    assert [list(one.dims) for one in read_config(repository / "m_ens").input] == [[-1, 2], [-1, 5]]
    rows = pa.table({"numbers": numbers.tolist(), "history": HISTORY.tolist()})
    assert_scores(predict(repository, rows)["OUTPUT__0"], Glued()(numbers, HISTORY).detach())
    try_predict(repository, rows.set_column(0, "numbers", rows["history"])).fails(1, "numbers", "takes [2]")


class Ranker(nn.Module):
    def forward(
        self,
        dense: dict[str, Tensor],
        sparse: list[tuple[str, list[list[str]]]],
        embedding: dict[str, Tensor],
        tensors: dict[str, Tensor],
    ) -> dict[str, Tensor]:
        taste = tensors["user.history"].mean(0) * tensors["user.age"]
        return {"click": tensors["candidate.vector"] @ taste, "buy": tensors["candidate.id"].float()}


def test_a_ranking_export_is_wired_by_its_metadata(tmp_path):
    shapes = {"user.age": [1], "user.history": [256, 9], "candidate.vector": [-1, 9], "candidate.id": [-1]}
    features = [
        {
            "name": name,
            "data_type": "tensor",
            "tensor_properties": {
                "shape": shape,
                "dtype": "int64" if "id" in name[-2:] else "float32",
                "embedding_size": 0,
            },
        }
        for name, shape in shapes.items()
    ]
    torch.jit.script(Ranker()).save(
        tmp_path / "ranker.pt", _extra_files={"metadata.json": json.dumps({"feature_info": features})}
    )
    top_k = {"k": 3, "over": "rows", "score": "click", "item": "candidate.id"}
    repository = build(tmp_path, {"name": "m", "model": {"framework": "pytorch", "path": "ranker.pt"}, "top_k": top_k})
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.normal(size=[7 if size < 0 else size for size in shape]).astype(np.float32)
        for name, shape in shapes.items()
    }
    tensors["candidate.id"] = np.arange(7) + 2**40
    clicks = Ranker()({}, [], {}, {name: torch.tensor(array) for name, array in tensors.items()})["click"].numpy()
    best = (np.argsort(-clicks)[:3] + 2**40).tolist()
    with Server(repository) as server:
        assert infer(server.http, "m_ens", tensors)["item_ids"].tolist() == [best]
    rows = [{name: array[row] if "candidate" in name else array for name, array in tensors.items()} for row in range(7)]
    assert gen_ensemble.load(repository).predict(rows)["item_ids"].to_pylist() == [best]
    rows[6] = rows[6] | {"user.age": tensors["user.age"] * 1e3 * np.sign(clicks[6])}
    assert gen_ensemble.load(repository).predict(rows)["row_index"][0][0].as_py() == 6


def test_an_export_archive_is_served_through_onnx(tmp_path):
    rows = torch.export.Dim("rows")
    example, dynamic = ({"item": ITEM[:4].long(), "price": PRICE[:4]},), ({"item": {0: rows}, "price": {0: rows}},)
    spec = spec_for(tmp_path, OneDict(), path="model.pt2")
    torch.export.save(torch.export.export(OneDict().eval(), example, dynamic_shapes=dynamic), tmp_path / "model.pt2")
    repository = build(tmp_path, spec)
    assert_scores(predict(repository, ROWS)["OUTPUT__0"])
    assert __file__.encode() not in (repository / "m/1/model.onnx").read_bytes()


@pytest.mark.thorough
def test_a_wrapped_model_is_reproducible(tmp_path):
    build(tmp_path, spec_for(tmp_path, TwoDicts()))
    builds = [subprocess.Popen([*COMMAND, "build", tmp_path / "spec.yaml", "--out", tmp_path / name]) for name in "ab"]
    assert [one.wait() for one in builds] == [0, 0]
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_unstable_models_are_refused(tmp_path):
    noisy = torch.jit.trace(Positional(), (ITEM, PRICE), check_trace=False)
    try_build(tmp_path, spec_for(tmp_path, noisy)).fails(2, "varies between calls", "model.eval()")
    try_build(tmp_path, spec_for(tmp_path, Centred())).fails(2, "depends on the other rows")
    repository = build(tmp_path, spec_for(tmp_path, Centred(), rows_interact=True))
    assert read_config(repository / "m").max_batch_size == 0
    assert_scores(predict(repository, ROWS)["OUTPUT__0"], Centred().eval()(ITEM, PRICE).detach())


def test_two_dicts_with_one_key_are_refused(tmp_path):
    try_build(tmp_path, spec_for(tmp_path, SameKey())).fails(1, "item from two arguments")
    spec, example = spec_for(tmp_path, SameKey(), path="model.pt2"), ({"item": ITEM[:4]}, {"item": ITEM[4:8]})
    torch.export.save(torch.export.export(SameKey().eval(), example), tmp_path / "model.pt2")
    try_build(tmp_path, spec).fails(1, "item from two arguments")


def test_interacting_rows_are_never_scored_in_part(tmp_path):
    repository = build(tmp_path, spec_for(tmp_path, Centred(), rows_interact=True))
    try_predict(repository, ROWS.take(np.arange(40_000) % len(ROWS))).fails(1, "cannot be split")


def test_a_script_saved_in_training_mode_is_served_in_eval_mode(tmp_path):
    assert_scores(predict(build(tmp_path, spec_for(tmp_path, torch.jit.script(Positional()))), ROWS)["OUTPUT__0"])


def test_mismatches_name_both_sides(tmp_path):
    spec = spec_for(tmp_path, torch.jit.trace(Positional().eval(), (ITEM, PRICE)), inputs={"item": "price"})
    try_build(tmp_path, spec).fails(2, "takes item as int32, but price is float", "lose values")
    try_build(tmp_path, spec_for(tmp_path, Glued())).fails(2, "model takes numbers", "model takes history", "'hist'")
    torch.save(Positional().state_dict(), tmp_path / "model.pt")
    try_build(tmp_path, spec).fails(1, "state_dict", "torch.jit.script")


class Brittle(nn.Module):
    def forward(self, item: Tensor):
        if bool((item == 14).any()):
            raise ValueError("no such row")
        return item.float()


def test_a_crash_fails_verify(tmp_path):
    result = cli("verify", build(tmp_path, spec_for(tmp_path, Brittle()))).fails(1)
    assert ("no such row" in result.out, "skipped" in result.out) == (True, False)


@pytest.mark.parametrize("suffix", [".pt", ".ckpt"])
def test_a_state_dict_gets_advice_under_any_name(tmp_path, suffix):
    torch.save({"state_dict": Base().state_dict()}, tmp_path / f"model{suffix}")
    assert "torch.jit.script" in cli("init", "--model", tmp_path / f"model{suffix}", "-o", tmp_path).err
