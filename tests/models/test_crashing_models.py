"""A library that crashes during a build's checks ends neither the build nor, later, the server.

Expected values are those of eager PyTorch.
"""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from tests.support import build, predict, try_build, try_predict

EXAMPLE = (torch.tensor([[1, 2, 3], [4, 0, 0]]), torch.tensor([3, 1]))
INPUTS = {"history": {"pad": 3}, "length": {"column": "history", "part": "lengths"}}


class SkipsEmptyRows(nn.Module):
    """As DeepCTR's DIEN does. If every list is empty, the GRU gets no rows, which crashes ONNX Runtime."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 4)
        self.gru = nn.GRU(4, 4, batch_first=True)

    def forward(self, history, length):
        rows = (length > 0).nonzero()[:, 0]
        states = self.gru(self.table(history[rows]))[0].sum((1, 2))
        return torch.zeros_like(length, dtype=torch.float32).scatter(0, rows, states)


class Overflows(nn.Module):
    """Dividing the lowest integer by -1 raises SIGFPE, which happens here for a list of length `fatal`."""

    def __init__(self, fatal):
        super().__init__()
        self.fatal = fatal

    def forward(self, history, length):
        lowest = torch.full_like(length, -(2**63))
        divisor = 2 * (length - self.fatal).abs() - 1
        return torch.div(lowest, divisor, rounding_mode="trunc").sign() + history.sum(1)


def spec_for(folder, model, form, example=EXAMPLE):
    if form == "file":
        axes = {name: {0: "rows"} for name in [*INPUTS, "score"]}
        names = {"input_names": list(INPUTS), "output_names": ["score"]}
        torch.onnx.export(model, example, folder / "model.onnx", dynamo=False, dynamic_axes=axes, **names)
        return {"name": "m", "model": {"framework": "onnx", "path": "model.onnx", "inputs": INPUTS}}
    torch.jit.trace(model, example).save(folder / "model.pt")
    return {"name": "m", "model": {"framework": "pytorch", "path": "model.pt", "runtime": form, "inputs": INPUTS}}


@pytest.mark.parametrize(
    ("model", "form"), [(SkipsEmptyRows(), "file"), (SkipsEmptyRows(), "onnx"), (Overflows(fatal=0), "native")]
)
@pytest.mark.ci_cases(1)
def test_an_empty_list_that_crashes_the_library_is_a_bad_request(tmp_path, model, form):
    repository = build(tmp_path, spec_for(tmp_path, model.eval(), form))
    served = predict(repository, pa.table({"history": [[1, 2, 3], [4]]})).columns[-1]
    np.testing.assert_allclose(served, model(*EXAMPLE).detach(), atol=1e-5)
    empty = pa.table({"history": pa.array([[]], pa.list_(pa.int64()))})
    try_predict(repository, empty).fails(1, "history must not be empty")


def test_a_crash_on_a_request_that_cannot_be_refused_stops_the_build(tmp_path):
    spec = spec_for(tmp_path, Overflows(fatal=3), "native", (EXAMPLE[0], torch.tensor([2, 1])))
    try_build(tmp_path, spec).fails(2, "its library crashed (floating point exception)")
