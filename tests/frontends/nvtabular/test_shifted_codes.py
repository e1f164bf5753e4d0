"""Workflows that shift Categorify's codes to suit a model from another library.

Expected codes come from NVTabular's own transform, and scores from eager PyTorch.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn

from tests.support import build, cli, predict, try_build
from tests.support.fitting import fit, nvt, transform

ITEMS = [f"item{number}" for number in range(20)]
TRAINING = pd.DataFrame({"item": ITEMS, "history": [[item] for item in ITEMS]})
TOP_K = {"k": 3, "over": "catalog", "item": "item"}


class Scores(nn.Module):
    def __init__(self, rows, positions):
        super().__init__()
        self.table = nn.EmbeddingBag(rows, positions)

    def forward(self, ids):
        return self.table(ids.reshape(ids.shape[0], -1))


def prepared(folder, output, rows=30, positions=30, column="item", **keys):
    """Return the fitted workflow, the model and a spec. By default, the model has positions to spare."""
    workflow = fit(folder, output, TRAINING)
    model = Scores(rows, positions).eval()
    example = torch.tensor([1, 2]) if column == "item" else torch.tensor([[1], [2]])
    torch.jit.trace(model, example).save(folder / "model.pt")
    section = {"framework": "pytorch", "path": "model.pt", "runtime": "native", "inputs": {"ids": column}}
    return workflow, model, {"name": "m", "workflow": {"path": "workflow"}, "model": section, **keys}


def encoded(function, column="item"):
    return [column] >> nvt.ops.Categorify() >> nvt.ops.LambdaOp(function)


@pytest.mark.parametrize(
    ("column", "output"),
    [
        ("item", encoded(lambda x: x - 2)),
        ("item", encoded(lambda x: x + 4)),
        ("item", encoded(lambda x: x - 3) >> nvt.ops.Clip(min_value=0)),
        ("history", encoded(lambda x: x.map(lambda row: [i - 2 for i in row]), "history") >> nvt.ops.ListSlice(-1)),
    ],
    ids=["down", "up", "clipped", "list"],
)
@pytest.mark.ci_cases(1)
def test_a_catalogue_follows_a_shift(tmp_path, column, output):
    top_k = TOP_K | {"item": column, "exclude_seen": True}
    workflow, model, spec = prepared(tmp_path, output, column=column, top_k=top_k)
    if column == "history":
        spec["workflow"]["functions"] = {"lambda_history": "x - 2"}
    item_codes = np.ravel(transform(workflow, TRAINING)[column].to_pylist())
    scores = model(torch.tensor(item_codes)).detach().numpy()[:, item_codes]
    np.fill_diagonal(scores, -np.inf)
    served = predict(build(tmp_path, spec), pa.Table.from_pandas(TRAINING[[column]]))
    assert served["item_ids"].to_pylist() == np.array(ITEMS)[np.argsort(-scores)[:, :3]].tolist()


def test_verify_notices_a_shift_that_the_build_missed(tmp_path, monkeypatch):
    _, _, spec = prepared(tmp_path, encoded(lambda x: x - 1), top_k=TOP_K)
    cli("verify", build(tmp_path, spec)).passes()
    monkeypatch.setattr("gen_ensemble.frontends.nvtabular.codes._shift", lambda encoding, codes: 0)
    result = cli("verify", build(tmp_path, spec))
    assert result.status == 1
    assert "the positions of the items sent" in result.out + result.err


@pytest.mark.parametrize(("function", "engine"), [(lambda x: 25 - x, {}), (lambda x: x - 2, {"engine": "nvtabular"})])
def test_a_change_that_cannot_be_followed_is_refused(tmp_path, function, engine):
    _, _, spec = prepared(tmp_path, encoded(function), top_k=TOP_K)
    spec["workflow"] |= engine
    try_build(tmp_path, spec).fails(2, "changes the codes of item after Categorify")


def test_a_ranker_is_held_to_the_shifted_codes(tmp_path):
    workflow, model, spec = prepared(tmp_path, encoded(lambda x: x - 3), rows=20, positions=1)
    expected = model(torch.tensor(transform(workflow, TRAINING)["item"].to_pylist())).detach().ravel()
    served = predict(build(tmp_path, spec), pa.table({"item": ITEMS})).columns[-1]
    np.testing.assert_allclose(served, expected, atol=1e-6)

    _, _, spec = prepared(tmp_path / "up", encoded(lambda x: x + 5), rows=25, positions=1)
    try_build(tmp_path / "up", spec).fails(2, "ids up to 27", "fails from 25")
