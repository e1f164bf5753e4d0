"""TorchScript, wrapped where libtorch could not call it or read its result."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from gen_ensemble.codegen.model_interface import Context
from gen_ensemble.data.columns import STRING
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.models.framework import TensorKeys
from gen_ensemble.models.onnx_file import package_converted, unconvertible
from gen_ensemble.models.pytorch.arguments import (
    DICT,
    TENSOR,
    TEXTS,
    described_arguments,
    read_parameters,
    read_twice,
    traced_arguments,
)
from gen_ensemble.models.pytorch.attention import unfuse_if_nan
from gen_ensemble.models.pytorch.bags import script_bags
from gen_ensemble.models.pytorch.foreign import refuse_foreign_operators
from gen_ensemble.models.pytorch.graphs import script_nodes
from gen_ensemble.models.pytorch.ids import guard_script
from gen_ensemble.models.pytorch.max_norm import apply_limits, declared_limits, drop_from_script
from gen_ensemble.models.pytorch.model import TorchModel
from gen_ensemble.models.pytorch.results import Leaf
from gen_ensemble.models.pytorch.wrapper import wrap
from gen_ensemble.models.signature import Argument, Checks, Packaged, Tensors
from gen_ensemble.repository.steps import Step, Tensor
from gen_ensemble.runtime.runners.pytorch_runner import to_torch

_OPSET = 18
# Otherwise the first calls, and each new shape, wait for the optimiser.
_PARAMETERS = {"DISABLE_OPTIMIZED_EXECUTION": "true"}
_REMEDY = (
    "Use `runtime: native`, or save the model in a form that converts: packed sequences with `torch.jit.trace`,\n"
    "and attention with `torch.export.save`."
)


def _types(inputs: Tensors) -> tuple[Tensor, ...]:
    return tuple(Tensor(name, array.dtype, ()) for name, array in inputs.items())


class Script(TorchModel):
    def __init__(self, context: Context, spec: TensorKeys) -> None:
        super().__init__()
        self._context, self._spec, path, extra = context, spec, context.path, {"metadata.json": b""}
        try:
            self._module = torch.jit.load(path, "cpu", extra)
            self._parameters = read_parameters(self._module)
        except (RuntimeError, AttributeError) as error:
            refuse_foreign_operators(path)
            cause = f"PyTorch cannot load it, or it has no `forward`: {str(error).strip().splitlines()[0]}"
            raise Error(cause, "Copy or export it again.", where=path) from error
        # Whether the module now differs from its file.
        self._changed = any(getattr(part, "training", False) for part in self._module.modules())
        self._module.eval()
        if self._changed:
            self.notes = ("The model was saved in training mode, and is served in eval mode.",)
        self._declared_limits = declared_limits(self._module)
        if self._declared_limits:
            apply_limits(self._module, self._declared_limits)
            self._changed = True
            self.notes += ("Scripting has dropped the model's `max_norm`, which is applied again, as in training.",)
        self._wrappers: dict[tuple[Tensor, ...], Any] = {}
        self._dicts = [one for one in self._parameters if one.type == DICT and one.used]
        traced, self.example_rows = traced_arguments(path, self._parameters)
        known = traced | described_arguments(path, extra["metadata.json"])
        self.arguments = {}
        for one in self._parameters:
            if one.is_tensor:
                optional = one.has_default or one.type.startswith("Optional")
                self.arguments[one.name] = known.get(
                    one.name, Argument(optional=optional and one.name not in spec.inputs)
                )
            elif one.used and not one.has_default and one not in self._dicts:
                remedy = "Give it a default, or wrap the model in one that takes only tensors."
                raise Error(f"`forward` reads {one.name}: {one.type}, which no request can carry", remedy, where=path)
        keys = [*self.arguments, *(key for one in self._dicts for key in one.keys)]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise read_twice(repeated, path)
        # Keys that the code does not spell out may belong to any of the dicts.
        self._anywhere = [name for name in [*known, *spec.inputs] if name not in self.arguments and self._dicts]
        for name, optional in (pair for one in self._dicts for pair in one.keys.items()):
            self.arguments[name] = known.get(name, Argument(optional=optional))
        described = {name: known.get(name, Argument()) for name in self._anywhere}
        self._anywhere = [name for name in described if name not in self.arguments]
        self.arguments |= described
        if not self.arguments:
            self._discover()

    def _discover(self) -> None:
        try:
            self.run({})
        except Exception as failure:  # from the user's model
            if self.learn(failure):
                return
        remedy = "List them in order, as in `model: {inputs: {price: price, age: age}}`."
        raise SpecError("the model does not name the keys of the dict that it takes", remedy, key=("model", "inputs"))

    def learn(self, failure: Exception) -> bool:
        missing = re.search(r"KeyError: (.+)", str(failure))
        if not missing or not self._dicts or missing[1] in self.arguments:
            return False
        self.arguments[missing[1]] = Argument()
        self._anywhere.append(missing[1])
        return True

    def _call(self, fed: list[str]) -> dict[str, str | list[str] | None]:
        """For each parameter that is passed: an input's name, those in its dict, or None for a blank."""
        call: dict[str, str | list[str] | None] = {}
        for one in self._parameters:
            if one in self._dicts:
                call[one.name] = [name for name in fed if name in one.keys or name in self._anywhere]
            elif one.is_tensor and one.name in fed:
                call[one.name] = one.name
            elif not one.has_default:
                call[one.name] = None
        return call

    def _source(self, fed: list[Tensor], texts: list[str]) -> tuple[str, str]:
        """The wrapper's parameters, and its call of the model."""
        names = [tensor.name for tensor in fed]
        texts += names
        passed = []
        for name, source in self._call(names).items():
            if isinstance(source, list):
                pairs = ", ".join(f"self.texts[{names.index(key)}]: input_{names.index(key)}" for key in source)
                value: str | None = f"torch.jit.annotate({DICT}, {{{pairs}}})"
            else:
                blank = next(one.blank for one in self._parameters if one.name == name)
                value = blank if source is None else f"input_{names.index(source)}"
            if value is None:
                raise Error(
                    f"no value can be made up for the argument {name}", "Give it a default.", where=self._context.path
                )
            passed.append(f"{name}={value}")
        declared = (f"input_{n}: {TEXTS if tensor.dtype == STRING else TENSOR}" for n, tensor in enumerate(fed))
        return ", ".join(["self", *declared]), f"self.model.forward({', '.join(passed)})"

    def _wrap(self, fed: list[Tensor], wanted: Sequence[Leaf] = ()) -> Any:
        texts: list[str] = []
        declared, call = self._source(fed, texts)
        returned = ", ".join(leaf.source("result", texts) for leaf in wanted) + "," if wanted else "result"
        return wrap(self._module, f"def forward({declared}):\n    result = {call}\n    return ({returned})\n", texts)

    def run(self, inputs: Tensors) -> Tensors:
        fed = _types(inputs)
        if fed not in self._wrappers:
            self._wrappers[fed] = self._wrap(list(fed))
            self.close()  # a running worker would not have this wrapper
        is_first = not self._leaves
        outputs = super().run(inputs)
        if is_first and (unfused := unfuse_if_nan(self._module, outputs, lambda: self._run_apart(inputs))):
            self._changed, outputs = True, unfused
            self.notes += ("The model's fused transformer layers answer NaN, so they are served as in training.",)
        return outputs

    def _run_apart(self, inputs: Tensors) -> Tensors:
        """Run the module as it is now, in a worker that serves no other call."""
        self.close()
        try:
            return super().run(inputs)
        finally:
            self.close()

    def _forward(self, inputs: Tensors) -> Any:
        return self._wrappers[_types(inputs)].forward(*map(to_torch, inputs.values()))

    def _operators(self) -> set[str]:
        graph = self._module.inlined_graph
        return {name for _, name in script_nodes(graph)}

    def package(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        limits = self._check_state(checks)
        reshapes = self._axes.reshapes(outputs)
        wanted = [replace(self._leaves[tensor.name], shape=reshapes.get(tensor.name)) for tensor in outputs]
        path = self._context.scratch / "model.pt"
        names = [tensor.name for tensor in inputs]
        own_outputs = {tensor.name: f"OUTPUT__{number}" for number, tensor in enumerate(outputs)}
        own_inputs = {key: f"input_{number}" for number, key in enumerate(names)}
        if self._spec.runtime == "onnx":
            own = {f"in:{k}": v for k, v in own_inputs.items()} | {f"out:{k}": v for k, v in own_outputs.items()}
            apply_limits(self._module, limits)
            path = self._export(self._wrap(inputs, wanted), inputs, outputs, checks[0], own)
            return package_converted(path, name, inputs, outputs, checks, own, _REMEDY)
        if self._servable(inputs, wanted) and not reshapes:
            path, own_inputs = self._context.path, {key: key for key in names}
        else:
            self._wrap(inputs, wanted).save(str(path))
        taken, given = (
            tuple(Tensor(own[t.name], t.dtype, t.shape) for t in tensors)
            for own, tensors in ((own_inputs, inputs), (own_outputs, outputs))
        )
        step = Step(name, "pytorch", taken, given, {"model.pt": path}, parameters=_PARAMETERS)
        # The backend copies every request's strings from the start of the batch.
        return Packaged(step, own_inputs, own_outputs, joins=all(tensor.dtype != STRING for tensor in outputs))

    def _servable(self, inputs: list[Tensor], wanted: list[Leaf]) -> bool:
        """Whether libtorch can take the file as it is."""
        types = [one.type for one in self._parameters]
        positional = set(types) <= {TENSOR, TEXTS} and len(types) == len(inputs)
        sole_dict = types == [DICT] and all(tensor.dtype != STRING for tensor in inputs)
        result = self._module.forward.schema.returns[0].type
        parts = result.elements() if result.kind() == "TupleType" else [result]
        flat = all(part.annotation_str in (TENSOR, TEXTS) for part in parts) and len(parts) == len(wanted)
        return (positional or sole_dict) and flat and not self._changed

    def _export(
        self,
        wrapper: Any,
        inputs: list[Tensor],
        outputs: list[Tensor],
        check: tuple[Tensors, Tensors],
        own: dict[str, str],
    ) -> Path:
        path = self._context.scratch / "model.onnx"
        sides = [
            {own[f"{side}:{t.name}"]: t.shape for t in tensors} for side, tensors in (("in", inputs), ("out", outputs))
        ]
        axes = {
            key: {n: f"{key}_{n}" for n, size in enumerate(shape) if size < 0}
            for key, shape in (sides[0] | sides[1]).items()
        }
        sample, answers = check
        arguments = tuple(map(to_torch, sample.values()))
        # The exporter calls the model to learn its outputs' types, which could change the weights that it then saves.
        wrapper._call_impl = lambda *_: tuple(to_torch(answers[tensor.name]) for tensor in outputs)
        # On a failure, the exporter would print the whole graph.
        unlogged = mock.patch.object(torch._C, "_jit_onnx_log", create=True)
        try:
            with warnings.catch_warnings(), torch.no_grad(), unlogged, script_bags(_OPSET):
                warnings.simplefilter("ignore")
                guard_script(wrapper.graph)
                drop_from_script(wrapper.graph)
                torch.onnx.export(
                    wrapper, arguments, str(path), input_names=list(sides[0]), output_names=list(sides[1]),
                    dynamic_axes=axes, opset_version=_OPSET, dynamo=False,
                )  # fmt: skip
        except Exception as error:  # the exporter's errors share no narrower base
            raise unconvertible(str(error).strip().partition("[Caused by")[0] or repr(error), _REMEDY) from error
        return path
