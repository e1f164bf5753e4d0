"""Loads and runs a `torch.export` archive. libtorch cannot load those, so they are served through ONNX."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.utils import _pytree as pytree

from gen_ensemble import extras
from gen_ensemble.errors import Error
from gen_ensemble.models.onnx_file import package_converted, unconvertible
from gen_ensemble.models.pytorch.arguments import numpy_type, read_twice
from gen_ensemble.models.pytorch.attention import exported_attention
from gen_ensemble.models.pytorch.bags import exported_bags
from gen_ensemble.models.pytorch.foreign import refuse_foreign_operators
from gen_ensemble.models.pytorch.graphs import exported_nodes
from gen_ensemble.models.pytorch.ids import guard_exported
from gen_ensemble.models.pytorch.max_norm import apply_limits, drop_from_exported
from gen_ensemble.models.pytorch.model import TorchModel
from gen_ensemble.models.signature import Argument, Checks, Packaged, Tensors
from gen_ensemble.repository.steps import Tensor
from gen_ensemble.runtime.runners.pytorch_runner import to_torch

_REMEDY = (
    "An archive is served only through ONNX. Save the model with `torch.jit.script` or `torch.jit.trace` instead,\n"
    "and use `runtime: native`."
)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _unguarded(program: Any) -> Any:
    """Return the program's module without its guards on sizes.

    Export assumes that no size is 0 or 1, and guards against those, although its operators take them well. The checks
    of stability and of the conversion must run at those sizes.
    """
    module = program.module()
    module._forward_pre_hooks.clear()
    for node in list(module.graph.nodes):
        if node.op == "call_module" and node.target == "_guards_fn":
            module.graph.erase_node(node)
    module.recompile()
    return module


def _input_name(
    program: Any, key_path: Any, archive_name: str, named: Collection[str], columns: Collection[str]
) -> str:
    """Return an input's name: its key if it is in a dict, and else its parameter's.

    `key_path` locates it among the call's arguments. `archive_name` is its name in the archive, which is in lower case.
    """
    if hasattr(key_path[-1], "key"):
        return str(key_path[-1].key)
    parameters = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or ()
    spelled = next(
        (str(parameter) for parameter in parameters if archive_name in (parameter, parameter.lower())), archive_name
    )
    # Clients of a spec that names neither already send the tensor in lower case.
    return spelled if archive_name not in named and (spelled in named or spelled in columns) else archive_name


def _forget_derived_sizes(program: Any) -> None:
    """Remove sizes such as `rows + 1` from the program's symbols.

    Loading puts them there, and the exporter fails on them.
    """
    for node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(node.meta.get("val"), "shape", ()):
            if isinstance(size, torch.SymInt):
                ranges = size.node.shape_env.var_to_range
                for derived in [symbol for symbol in ranges if not symbol.is_Symbol]:
                    del ranges[derived]


class Exported(TorchModel):
    def __init__(self, path: Path, scratch: Path, named: Collection[str] = (), columns: Collection[str] = ()) -> None:
        """`named` are the inputs that the spec names, and `columns` those that could feed one."""
        super().__init__()
        self._scratch = scratch
        try:
            with _quiet(), path.open("rb") as file:
                self._program = program = torch.export.load(file)
        except Exception as error:  # its errors share no narrower base
            refuse_foreign_operators(path)
            remedy = "Export it again with this version of PyTorch. A compiled AOTInductor package cannot be served."
            raise Error(f"PyTorch cannot load this archive: {error}", remedy, where=path) from error
        self._module = _unguarded(program)
        values = {node.name: node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"}
        flat = [
            values.get(name, name) if isinstance(name, str) else name for name in program.graph_signature.user_inputs
        ]
        located_inputs = pytree.tree_flatten_with_path(pytree.tree_unflatten(flat, program.call_spec.in_spec))[0]
        # For each leaf of the call, this has the input's name, or None and the constant that was fixed when exporting.
        self._flat: list[tuple[str | None, object]] = []
        self.arguments = {}
        for archive_name, (key_path, value) in zip(program.graph_signature.user_inputs, located_inputs, strict=True):
            name = (
                _input_name(program, key_path, archive_name, named, columns)
                if isinstance(value, torch.Tensor)
                else None
            )
            self._flat.append((name, value))
            if name in self.arguments:
                raise read_twice(name, path)
            if name:
                shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)
                self.arguments[name] = Argument(numpy_type(value.dtype), shape)

    def _forward(self, inputs: Tensors) -> Any:
        flat = [to_torch(inputs[name]) if name else constant for name, constant in self._flat]
        arguments, keywords = pytree.tree_unflatten(flat, self._program.call_spec.in_spec)
        return self._module(*arguments, **keywords)

    def _operators(self) -> set[str]:
        return {name for _, name in exported_nodes(self._program.graph_module)}

    def package(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        extras.locate("onnxscript", "torch")
        from onnxscript import opset20

        onnx_inputs = {f"in:{key}": f"input_{number}" for number, key in enumerate(self.arguments)}
        onnx_outputs = {f"out:{key}": f"output_{number}" for number, key in enumerate(self._leaves)}
        path = self._scratch / "model.onnx"
        apply_limits(self._module, self._check_state(checks))
        drop_from_exported(self._program.graph_module)
        guard_exported(self._program.graph_module)
        _forget_derived_sizes(self._program)
        try:
            with _quiet():
                torch.onnx.export(
                    self._program, (), path, input_names=list(onnx_inputs.values()),
                    output_names=list(onnx_outputs.values()), opset_version=opset20.version, dynamo=True,
                    custom_translation_table=exported_bags(opset20) | exported_attention(opset20),
                )  # fmt: skip
        except Exception as error:
            raise unconvertible(str(error.__cause__ or "").strip() or str(error), _REMEDY) from error
        # The exporter records stack traces, with the paths of the machine that it ran on.
        model = onnx.load(path, load_external_data=False)
        for node in model.graph.node:
            node.ClearField("metadata_props")
        path.write_bytes(model.SerializeToString())
        return package_converted(path, name, inputs, outputs, checks, onnx_inputs | onnx_outputs, _REMEDY)
