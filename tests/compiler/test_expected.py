"""`expected`: scores from PyTorch itself, fed by hand in the way that training would have."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from torch import Tensor, nn

from tests.support import CASES, CRITEO, build, cli, criteo_spec, try_build
from tests.support.pytorch_models import FEATURES, ITEM, PRICE, ROWS, spec_for
from tests.support.t4rec import t4rec_spec

HISTORIES = FEATURES["hist"].to_pylist()
SCORE = torch.tensor(FEATURES["score"].to_numpy()).float()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.gru, self.head = nn.Embedding(40, 4), nn.GRU(4, 4, batch_first=True), nn.Linear(6, 1)

    def forward(self, seq: Tensor, numbers: Tensor):
        return self.head(torch.cat([self.gru(self.table(seq))[0][:, -1], numbers], 1)).squeeze(1)


def trained(left=False, last=True, swapped=False):
    kept = [ids[-3:] if last else ids[:3] for ids in HISTORIES]
    seq = torch.tensor([[0] * (3 - len(ids)) * left + ids + [0] * (3 - len(ids)) * (not left) for ids in kept])
    return Recurrent()(seq, torch.stack([SCORE, PRICE] if swapped else [PRICE, SCORE], 1)).detach().numpy()


def spec_with(folder, scores, name="scores.parquet"):
    inputs = {"seq": {"column": "hist", "pad": 3, "truncate": "keep_last"}, "numbers": {"stack": ["price", "score"]}}
    spec = spec_for(folder, Recurrent(), inputs=inputs)
    pq.write_table(ROWS, folder / "sample.parquet")
    frame = pd.DataFrame({"p": scores})
    save = {"parquet": frame.to_parquet, "csv": frame.to_csv, "npy": lambda path: np.save(path, scores)}
    save[name.partition(".")[2]](folder / name)
    return spec | {"sample": "sample.parquet", "expected": name}


@pytest.mark.parametrize("name", ["scores.parquet", "scores.csv", "scores.npy"])
@pytest.mark.ci_cases(1)
def test_matching_scores_are_proven_over_several_requests(tmp_path, name):
    spec = spec_with(tmp_path, trained(), name) | {"top_k": {"k": 2, "over": "rows"}, "serving": {"max_rows": 16}}
    said = try_build(tmp_path, spec).passes().err
    assert (f"on all {len(ROWS)} rows" in said, "Unproven" in said) == (True, False)


def test_a_build_without_them_says_what_is_unproven(tmp_path):
    said = try_build(tmp_path, spec_with(tmp_path, trained()), "--set", "expected=").passes().err
    assert len([line for line in said.splitlines() if "Unproven" in line and "`expected`" in line]) == 1


@pytest.mark.parametrize(
    ("training", "advice"),
    [
        ({"left": True}, ['model.inputs.seq.side: "left"']),
        ({"last": False}, ['model.inputs.seq.truncate: "keep_first"']),
        ({"swapped": True}, ['model.inputs.numbers.stack: ["score", "price"]']),
        ({"left": True, "swapped": True}, ['seq.side: "left"', 'numbers.stack: ["score", "price"]']),
    ],
)
@pytest.mark.ci_cases(2)
def test_a_mismatch_names_the_setting_that_would_match(tmp_path, training, advice):
    spec = spec_with(tmp_path, trained(**training))
    said = try_build(tmp_path, spec).fails(2, "expected", "is expected", *advice).err
    settings = said.partition("would match with ")[2].strip().split(", and ")
    build(tmp_path, spec, *(f"--set={one.replace(': ', '=', 1)}" for one in settings))


def test_other_mismatches(tmp_path):
    scores = trained()
    try_build(tmp_path, spec_with(tmp_path, 1 / (1 + np.exp(-scores)))).fails(2, "after a sigmoid")
    try_build(tmp_path, spec_with(tmp_path, scores[1:])).fails(2, f"it has {len(ROWS) - 1} rows")
    scores[-1] += 0.01
    spec = spec_with(tmp_path, scores) | {"serving": {"max_rows": 16}}
    try_build(tmp_path, spec).fails(2, f"in row {len(ROWS)},", "No other padding")
    try_build(tmp_path, spec, "--set", "sample=").fails(2, "need the `sample`")


def test_verify_holds_a_repository_to_them(tmp_path):
    repository = build(tmp_path, spec_with(tmp_path, trained()))
    assert "against `expected`" in cli("verify", repository).passes().out
    spec_with(tmp_path, trained(left=True))
    assert 'side: "left"' in cli("verify", repository).fails(1).out


class Softmax(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(40, 4)

    def forward(self, item: Tensor):
        return torch.softmax(self.table(item), 1).flatten(1)[:, 0]


def test_they_settle_a_doubtful_shape(tmp_path):
    build(tmp_path, spec_with(tmp_path, Softmax()(ITEM).detach().numpy()) | spec_for(tmp_path, Softmax()))
    spec = spec_with(tmp_path, Softmax()(ITEM[:, None]).detach().numpy()) | spec_for(tmp_path, Softmax())
    try_build(tmp_path, spec).fails(2, "model.inputs.item.shape: [-1, 1]")


@pytest.mark.parametrize("fuse", [False, True])
def test_hugectr(tmp_path, fuse):
    spec = criteo_spec(sample=str(CRITEO / "input.parquet"), expected=str(CRITEO / "expected_scores.npy"))
    build(tmp_path, spec | {"serving": {"fuse": fuse}})
    try_build(tmp_path, spec, "--set", "model.dense=['I{13..1}']").fails(2, "is expected")


def test_sessions(tmp_path):
    files = {"sample": str(CASES / "t4rec/input.parquet"), "expected": str(CASES / "t4rec/expected_scores.npy")}
    assert "Proven" in try_build(tmp_path, t4rec_spec() | files | {"serving": {"max_rows": 40}}).passes().err
