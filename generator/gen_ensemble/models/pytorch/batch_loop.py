"""Puts a TorchScript model inside a loop that gives it batches of the size that it takes. See `models/rebatched.py`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from gen_ensemble.data.columns import STRING
from gen_ensemble.errors import SpecError
from gen_ensemble.models.pytorch.wrapper import wrap
from gen_ensemble.models.signature import BatchLoop
from gen_ensemble.repository.steps import Step


def looped(module: Any, step: Step, loop: BatchLoop, path: Path) -> Step:
    """Return the step with a model that takes any number of rows, saved at `path`.

    `module` takes the step's inputs in order, and returns its outputs as a tuple.
    """
    if any(tensor.dtype == STRING for tensor in (*step.inputs, *step.outputs)):
        cause = "the model takes only some sizes of batch, and its text cannot be cut into those"
        raise SpecError(cause, "Export it so that it takes any number of rows.", key=("model", "path"))
    names = [f"input_{number}" for number in range(len(step.inputs))]
    by_row = [name for name, tensor in zip(names, step.inputs, strict=True) if tensor.name not in loop.shared]
    passed = [f"{name}.index_select(0, index)" if name in by_row else name for name in names]
    numbers = range(len(step.outputs))
    joined = [
        f"torch.{'stack' if tensor.name in loop.squeezed else 'cat'}(parts_{number})[:rows]"
        for number, tensor in enumerate(step.outputs)
    ]
    lines = [
        f"def forward(self, {', '.join(f'{name}: Tensor' for name in names)}):",
        f"    rows = {by_row[0]}.size(0)",
        f"    per_call = max(rows, {loop.size.rows})" if loop.size.is_minimum else f"    per_call = {loop.size.rows}",
        *(f"    parts_{number} = []" for number in numbers),
        "    for start in range(0, rows, per_call):",
        "        index = torch.arange(start, start + per_call) % rows",
        f"        result = self.model.forward({', '.join(passed)})",
        *(f"        parts_{number}.append(result[{number}])" for number in numbers),
        f"    return ({', '.join(joined)},)",
    ]
    wrap(module, "\n".join(lines) + "\n", []).save(str(path))
    return replace(step, files={"model.pt": path})
