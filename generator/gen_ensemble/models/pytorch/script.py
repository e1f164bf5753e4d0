"""Loads, runs and packages a TorchScript model.

Triton's `pytorch` backend passes only tensors or one dict of them, and reads only tensors or a tuple of them. Any other
model gets a wrapper, a generated `forward` that takes the inputs one by one and returns the outputs as a tuple. The
build always runs the model through such a wrapper, and a conversion to ONNX starts from one.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from gen_ensemble.data.columns import STRING
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.models.framework import TensorKeys
from gen_ensemble.models.onnx_file import package_converted, unconvertible
from gen_ensemble.models.pytorch import batch_loop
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
from gen_ensemble.models.pytorch.graphs import script_nodes, writes_to_itself
from gen_ensemble.models.pytorch.ids import guard_script
from gen_ensemble.models.pytorch.max_norm import apply_limits, declared_limits, drop_from_script
from gen_ensemble.models.pytorch.model import TorchModel
from gen_ensemble.models.pytorch.results import Leaf
from gen_ensemble.models.pytorch.wrapper import wrap
from gen_ensemble.models.signature import Argument, BatchLoop, Checks, Packaged, Tensors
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
    def __init__(self, path: Path, scratch: Path, spec: TensorKeys) -> None:
        super().__init__()
        self._path = path
        self._scratch = scratch
        self._spec = spec
        extra_files = {"metadata.json": b""}
        try:
            self._module = torch.jit.load(path, "cpu", extra_files)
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
        self._dict_parameters = [
            parameter for parameter in self._parameters if parameter.type == DICT and parameter.used
        ]
        traced, self.example_rows = traced_arguments(path, self._parameters)
        known = traced | described_arguments(path, extra_files["metadata.json"])
        self._find_arguments(known)

    def _find_arguments(self, known: dict[str, Argument]) -> None:
        """List the model's inputs: its tensor parameters and its dicts' keys. `known` has what the file tells."""
        path = self._path
        spec = self._spec
        self.arguments = {}
        for parameter in self._parameters:
            if parameter.is_tensor:
                may_be_omitted = parameter.has_default or parameter.type.startswith("Optional")
                optional = may_be_omitted and parameter.name not in spec.inputs
                self.arguments[parameter.name] = known.get(parameter.name, Argument(optional=optional))
            elif parameter.used and not parameter.has_default and parameter not in self._dict_parameters:
                remedy = "Give it a default, or wrap the model in one that takes only tensors."
                cause = f"`forward` reads {parameter.name}: {parameter.type}, which no request can carry"
                raise Error(cause, remedy, where=path)
        keys = [*self.arguments, *(key for parameter in self._dict_parameters for key in parameter.keys)]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise read_twice(repeated, path)
        # Keys that the code does not spell out may belong to any of the dicts.
        self._unassigned_keys = [
            name for name in [*known, *spec.inputs] if name not in self.arguments and self._dict_parameters
        ]
        for parameter in self._dict_parameters:
            for name, optional in parameter.keys.items():
                self.arguments[name] = known.get(name, Argument(optional=optional))
        described = {name: known.get(name, Argument()) for name in self._unassigned_keys}
        self._unassigned_keys = [name for name in described if name not in self.arguments]
        self.arguments |= described
        if not self.arguments:
            self._discover_first_key()

    def _discover_first_key(self) -> None:
        """Run the model on an empty dict, so that its KeyError names an input."""
        try:
            self.run({})
        except Exception as failure:  # from the user's model
            if self.learn(failure):
                return
        remedy = "List them in order, as in `model: {inputs: {price: price, age: age}}`."
        raise SpecError("the model does not name the keys of the dict that it takes", remedy, key=("model", "inputs"))

    def learn(self, failure: Exception) -> bool:
        missing = re.search(r"KeyError: (.+)", str(failure))
        if not missing or not self._dict_parameters or missing[1] in self.arguments:
            return False
        self.arguments[missing[1]] = Argument()
        self._unassigned_keys.append(missing[1])
        return True

    def _plan_call(self, fed: list[str]) -> dict[str, str | list[str] | None]:
        """Return what each parameter is passed: an input's name, the names in its dict, or None for a blank value."""
        call: dict[str, str | list[str] | None] = {}
        for parameter in self._parameters:
            if parameter in self._dict_parameters:
                call[parameter.name] = [name for name in fed if name in parameter.keys or name in self._unassigned_keys]
            elif parameter.is_tensor and parameter.name in fed:
                call[parameter.name] = parameter.name
            elif not parameter.has_default:
                call[parameter.name] = None
        return call

    def _call_source(self, fed: list[Tensor], texts: list[str]) -> tuple[str, str]:
        """Return the source of the wrapper's parameters, and that of its call of the model."""
        names = [tensor.name for tensor in fed]
        texts += names
        passed = []
        for name, source in self._plan_call(names).items():
            if isinstance(source, list):
                pairs = ", ".join(f"self.texts[{names.index(key)}]: input_{names.index(key)}" for key in source)
                value: str | None = f"torch.jit.annotate({DICT}, {{{pairs}}})"
            else:
                blank = next(parameter.blank for parameter in self._parameters if parameter.name == name)
                value = blank if source is None else f"input_{names.index(source)}"
            if value is None:
                raise Error(f"no value can be made up for the argument {name}", "Give it a default.", where=self._path)
            passed.append(f"{name}={value}")
        declared = (
            f"input_{number}: {TEXTS if tensor.dtype == STRING else TENSOR}" for number, tensor in enumerate(fed)
        )
        return ", ".join(["self", *declared]), f"self.model.forward({', '.join(passed)})"

    def _wrap(self, fed: list[Tensor], wanted: Sequence[Leaf] = ()) -> Any:
        """Compile a wrapper that takes the `fed` tensors. It returns the `wanted` leaves, or else the whole result."""
        texts: list[str] = []
        declared, call = self._call_source(fed, texts)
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
            self._changed = True
            outputs = unfused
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
        path = self._scratch / "model.pt"
        names = [tensor.name for tensor in inputs]
        output_names = {tensor.name: f"OUTPUT__{number}" for number, tensor in enumerate(outputs)}
        input_names = {key: f"input_{number}" for number, key in enumerate(names)}
        if self._spec.runtime == "onnx":
            onnx_names = {f"in:{key}": onnx_name for key, onnx_name in input_names.items()}
            onnx_names |= {f"out:{key}": onnx_name for key, onnx_name in output_names.items()}
            apply_limits(self._module, limits)
            path = self._export(self._wrap(inputs, wanted), inputs, outputs, checks[0], onnx_names)
            return package_converted(path, name, inputs, outputs, checks, onnx_names, _REMEDY)
        self._flat_module = self._wrap(inputs, wanted)
        if self._is_servable_as_is(inputs, wanted) and not reshapes:
            path = self._path
            input_names = {key: key for key in names}
        else:
            self._flat_module.save(str(path))
        step_inputs = tuple(Tensor(input_names[tensor.name], tensor.dtype, tensor.shape) for tensor in inputs)
        step_outputs = tuple(Tensor(output_names[tensor.name], tensor.dtype, tensor.shape) for tensor in outputs)
        # Instances run at the same time, so they can share only a module that none of them changes.
        parameters = {**_PARAMETERS, "ENABLE_WEIGHT_SHARING": str(not writes_to_itself(self._module)).lower()}
        step = Step(name, "pytorch", step_inputs, step_outputs, {"model.pt": path}, parameters=parameters)
        # The backend copies every request's strings from the start of the batch.
        gives_text = any(tensor.dtype == STRING for tensor in outputs)
        return Packaged(step, input_names, output_names, can_batch_requests=not gives_text)

    def looped(self, step: Step, loop: BatchLoop) -> Step:
        return batch_loop.looped(self._flat_module, step, loop, self._scratch / "looped.pt")

    def _is_servable_as_is(self, inputs: list[Tensor], wanted: list[Leaf]) -> bool:
        """Return whether libtorch can serve the file without a wrapper."""
        types = [parameter.type for parameter in self._parameters]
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
        onnx_names: dict[str, str],
    ) -> Path:
        """Convert a wrapper to ONNX, with one check's inputs as the example, and return the file's path."""
        path = self._scratch / "model.onnx"
        input_shapes = {onnx_names[f"in:{tensor.name}"]: tensor.shape for tensor in inputs}
        output_shapes = {onnx_names[f"out:{tensor.name}"]: tensor.shape for tensor in outputs}
        axes = {
            key: {axis: f"{key}_{axis}" for axis, size in enumerate(shape) if size < 0}
            for key, shape in (input_shapes | output_shapes).items()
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
                    wrapper, arguments, str(path), input_names=list(input_shapes), output_names=list(output_shapes),
                    dynamic_axes=axes, opset_version=_OPSET, dynamo=False,
                )  # fmt: skip
        except Exception as error:  # the exporter's errors share no narrower base
            raise unconvertible(str(error).strip().partition("[Caused by")[0] or repr(error), _REMEDY) from error
        return path
