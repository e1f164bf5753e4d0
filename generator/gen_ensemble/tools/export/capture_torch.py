"""Saves a live PyTorch model by tracing, `torch.export` or scripting.

The model is only ever called in a forked process. So nothing about it changes in the user's: not its mode, weights or
caches, nor the state of any random generator. A large model is not copied either.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import json
import random
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from gen_ensemble.errors import Error, listing
from gen_ensemble.models.framework import TensorKeys
from gen_ensemble.models.pytorch.arguments import read_parameters
from gen_ensemble.models.pytorch.exported import Exported
from gen_ensemble.models.pytorch.results import leaves
from gen_ensemble.models.pytorch.script import Script
from gen_ensemble.models.signature import TensorModel, Tensors
from gen_ensemble.models.worker import Worker
from gen_ensemble.runtime.runners.pytorch_runner import from_torch, to_torch
from gen_ensemble.tools.export.capture_checks import FailsOnInputs, LiveAnswers, record
from gen_ensemble.tools.export.capture_choice import Captured, Exporter, choose
from gen_ensemble.tools.export.capture_inputs import InputLayout, call_with, named_parts
from gen_ensemble.tools.export.capture_sparse import DenseProducts, sparse_matrices
from gen_ensemble.tools.export.capture_trace import PythonReads

# Few other axes have this size, so an exporter does not take one of them for the rows.
_EXAMPLE_ROWS = 7


def capture_torch(
    model: Any, method: str | None, layout: InputLayout, batches: Sequence[Tensors], folder: Path
) -> Captured:
    _refuse_other_devices(model)
    live = _Live(model, method, layout)
    numbers = [{name: array for name, array in batch.items() if array.dtype != object} for batch in batches]
    try:
        reference = record(live.answer, numbers)
    except FailsOnInputs as error:
        if texts := [name for name in layout.arrays if name not in numbers[0]]:
            remedy = "If the model reads it, give its codes in `inputs` and its encoder in `encoders`."
            hint = Error(f"{listing(texts)} in `inputs` is text, which no PyTorch tensor holds", remedy)
            raise FailsOnInputs.of([*error.problems, *hint.problems]) from error
        raise
    finally:
        live.worker.stop()

    def exporter(label: str, save: Callable[..., None], rows: int | None = None) -> Exporter:
        run = functools.partial(live.save, save, reference, rows)
        if save is _export:
            return Exporter(label, "model.pt2", run, Exported, runs_natively=False)
        return Exporter(label, "model.pt", run, _open_script)

    traces = [exporter("torch.jit.trace", _trace), exporter("torch.jit.freeze", _freeze)]
    if sparse_matrices(model):
        traces.reverse()
    whole = [exporter("torch.export", _export), exporter("torch.jit.script", _script)]
    # A trace holds one path through the model, so it comes last where the inputs' values choose that path.
    tiers = [whole, traces] if live.reads_values else [[*traces, *whole]]
    for rows in dict.fromkeys([1, 2, reference.batch.rows]):
        tiers.append([exporter(f"torch.jit.trace for a batch of {rows}", _trace, rows)])
    return choose("pytorch", tiers, reference, folder)


def _refuse_other_devices(model: Any) -> None:
    if devices := {str(tensor.device) for tensor in (*model.parameters(), *model.buffers())} - {"cpu"}:
        remedy = "Call `model.cpu()` first, and set any `device` attribute of its own to the CPU too."
        raise Error(f"the model is on {listing(sorted(devices))}, and is exported on the CPU", remedy)


class _UnreadableText:
    """Stands in for text, which no PyTorch tensor holds. A batch may carry text as long as the model never reads it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"it reads the text in {self._name}")

    __getitem__ = __iter__ = __len__ = __eq__ = _refuse


def _open_script(path: Path, scratch: Path) -> TensorModel:
    return Script(path, scratch, TensorKeys(path=path.name, runtime="onnx"))


def _signature(function: Any) -> inspect.Signature:
    """A method that is TorchScript already has its parameters only in its schema."""
    if not isinstance(function, torch.ScriptMethod):
        return inspect.signature(function)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    arguments = function.schema.arguments[1:]
    return inspect.Signature([inspect.Parameter(argument.name, kind, default=None) for argument in arguments])


class _Live:
    """Calls and saves the user's model in a worker."""

    def __init__(self, model: Any, method: str | None, layout: InputLayout) -> None:
        self._flat = _Flat(model, method, layout)
        self.worker: Worker[Any] = Worker(self._work)
        # Whether Python code of the model has read the values of a tensor.
        self.reads_values = False

    def answer(self, inputs: Tensors) -> Tensors:
        outputs, has_drawn, has_read = self.worker(_answer, inputs)
        if has_drawn:
            raise Error(
                "the model draws random numbers even in eval mode, so a request would get another answer each time",
                "Draw them once and keep them in the model, or leave them out.",
            )
        self.reads_values |= has_read
        return dict(outputs)

    def save(self, save: Callable[..., None], reference: LiveAnswers, rows: int | None, path: Path) -> None:
        """Each exporter gets a process of its own, since one that fails may leave the model half changed."""
        try:
            self.worker(_save, save, reference, rows, path)
        finally:
            self.worker.stop()

    def _work(self, job: Callable[..., Any], *arguments: object) -> Any:
        torch.set_num_threads(1)
        self._flat.eval()
        silenced = io.StringIO()
        with torch.no_grad(), contextlib.redirect_stdout(silenced), contextlib.redirect_stderr(silenced):
            warnings.simplefilter("ignore")
            return job(self._flat, *arguments)


class _Flat(torch.nn.Module):  # type: ignore[misc]  # PyTorch is not type-checked
    """The model as it is saved: it takes one dict of tensors, and returns another."""

    def __init__(self, model: Any, method: str | None, layout: InputLayout) -> None:
        super().__init__()
        self.model = model
        self.method = method
        self.layout = layout
        self.output_shapes: dict[str, tuple[int, ...]] = {}
        # These stand in for the inputs that the model never reads.
        self.unread: dict[str, torch.Tensor] = {}
        self.texts = {name: _UnreadableText(name) for name, array in layout.arrays.items() if array.dtype == object}
        self.signature = _signature(getattr(model, method or "forward"))

    def answer(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        function = self.model if self.method is None else getattr(self.model, self.method)
        result = call_with(function, self.signature, self.layout.make({**self.texts, **self.unread, **tensors}))
        outputs = leaves(named_parts(result) or result)
        return {name: value for name, (_, value) in outputs.items() if isinstance(value, torch.Tensor)}

    def forward(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        reads = PythonReads()
        with reads if torch.jit.is_tracing() else contextlib.nullcontext():
            answers = self.answer(tensors)
        # This gives flat scores their rows, and a lone row the axis that `squeeze()` took.
        shaped = {
            name: answers[name] if -1 in shape[1:] else answers[name].reshape(shape)
            for name, shape in self.output_shapes.items()
        }
        return reads.guarded(shaped)


# The functions below run in the worker.


def _tensors(inputs: Tensors) -> dict[str, torch.Tensor]:
    return {name: to_torch(array) for name, array in inputs.items()}


def _random_state() -> tuple[object, ...]:
    _, numpy_keys, *numpy_position = np.random.get_state()
    return bytes(torch.get_rng_state().numpy()), np.asarray(numpy_keys).tobytes(), numpy_position, random.getstate()


def _answer(flat: _Flat, inputs: Tensors) -> tuple[Tensors, bool, bool]:
    """Return the outputs, whether the model drew random numbers, and whether it read a tensor's values in Python."""
    before = _random_state()
    outputs = {name: from_torch(value) for name, value in flat.answer(_tensors(inputs)).items()}
    has_drawn = _random_state() != before
    # Watching turns off PyTorch's fused layers, so the answers come from a call of their own.
    with PythonReads() as reads:
        flat.answer(_tensors(inputs))
    return outputs, has_drawn, bool(reads.conditions)


def _save(flat: _Flat, save: Callable[..., None], reference: LiveAnswers, rows: int | None, path: Path) -> None:
    """`rows` is the only size of batch that the file takes, or None if it takes any."""
    flat.output_shapes = reference.output_shapes
    example = reference.example(rows or _EXAMPLE_ROWS)
    # A model may fill a cache in its first call, which an exporter then keeps as a constant.
    flat.answer(_tensors(example))
    for module in flat.modules():
        vars(module).update({name: value.detach() for name, value in vars(module).items() if torch.is_tensor(value)})
    shapes = {
        name: (rows, *shape[1:]) if rows and shape[:1] == (-1,) else shape
        for name, shape in reference.input_shapes.items()
    }
    if rows and reference.batch.flat_lists():
        raise ValueError("flat lists cannot be cut into batches of one size")
    save(flat, _tensors(example), shapes, path)


def _traced(flat: _Flat, example: dict[str, torch.Tensor]) -> Any:
    with DenseProducts(flat):
        return torch.jit.trace(flat, (example,), strict=False, check_trace=False)


def _trace(flat: _Flat, example: dict[str, torch.Tensor], shapes: dict[str, tuple[int, ...]], path: Path) -> None:
    _write_script(_traced(flat, example), example, shapes, path)


def _freeze(flat: _Flat, example: dict[str, torch.Tensor], shapes: dict[str, tuple[int, ...]], path: Path) -> None:
    """Freezing computes once what no input decides, such as a graph network's propagation by sparse matrices."""
    _write_script(torch.jit.freeze(_traced(flat, example), optimize_numerics=False), example, shapes, path)


def _script(flat: _Flat, example: dict[str, torch.Tensor], shapes: dict[str, tuple[int, ...]], path: Path) -> None:
    """A trace keeps all the branches and loops of a script that it calls."""
    if flat.method is not None:
        torch.jit.export(getattr(type(flat.model), flat.method))
    flat.model = torch.jit.script(flat.model)
    _trace(flat, example, shapes, path)


def _write_script(
    module: Any, example: dict[str, torch.Tensor], shapes: dict[str, tuple[int, ...]], path: Path
) -> None:
    """TorchScript forgets the types and shapes of a dict's tensors, so they are saved beside it."""
    (parameter,) = read_parameters(module)
    features = [
        {"name": name, "data_type": "tensor", "tensor_properties": {"dtype": str(tensor.dtype), "shape": shapes[name]}}
        for name, tensor in example.items()
        if name in parameter.keys
    ]
    torch.jit.save(module, str(path), {"metadata.json": json.dumps({"feature_info": features})})


def _export(flat: _Flat, example: dict[str, torch.Tensor], shapes: dict[str, tuple[int, ...]], path: Path) -> None:
    def exported(tensors: dict[str, torch.Tensor]) -> Any:
        open_axes = {
            name: {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shapes[name]) if size == -1}
            for name in tensors
        }
        return torch.export.export(flat, (tensors,), dynamic_shapes=(open_axes,))

    program = exported(example)
    program.graph.eliminate_dead_code()
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    is_read = dict(zip(example, (bool(nodes[name].users) for name in program.graph_signature.user_inputs), strict=True))
    if not all(is_read.values()):
        flat.unread = {name: tensor for name, tensor in example.items() if not is_read[name]}
        program = exported({name: tensor for name, tensor in example.items() if is_read[name]})
    torch.export.save(program, path)
