"""`serving.fuse`: an ONNX model inside the step around it, so that what passes between them is never copied."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError
from onnx import helper, version_converter

from gen_ensemble.codegen.calls import onnx_step
from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import REFUSAL, StepCall
from gen_ensemble.codegen.subgraph import IR_VERSION, OPSETS, Subgraph, walk
from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import SpecError
from gen_ensemble.repository.steps import Step
from gen_ensemble.repository.write import write_content
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.runners.base import Unloadable
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session


class Unfusable(SpecError):
    """A model cannot share a graph with ours."""


def fused_step(piece: Subgraph, calls: Sequence[StepCall], sample: Callable[[], Tensors]) -> Step:
    def write(path: Path) -> None:
        fused = piece.model_in(path.parent)
        for call in calls:
            _inline(fused, call, _load(call, path.parent, sample))
        try:
            path.write_bytes(fused.SerializeToString())
            open_session(str(path), threads=1)
        except (EncodeError, ValueError, Unloadable) as error:  # Protobuf raises the first two beyond 2 GB.
            cause = f"the fused model does not load: {str(error)[:300]}"
            raise Unfusable(cause, "Remove this key.", key=("serving", "fuse")) from error

    return replace(onnx_step(calls[-1].step().name, piece), files={"model.onnx": write})


def _inline(fused: onnx.ModelProto, call: StepCall, model: onnx.ModelProto) -> None:
    """The model's nodes take the place of the call's."""
    prefix = f"{call.label}/"
    inner = model.graph
    _add_prefix(inner, prefix)
    taken = {node.name for node in fused.graph.node}
    for node in walk(inner.node):
        if node.name.startswith(prefix + REFUSAL):  # the runners know a refusal by the start of its name
            node.name = node.name.removeprefix(prefix)
            while node.name in taken:
                node.name += " "
    before = [
        helper.make_node("Identity", [outer], [prefix + own], prefix + outer) for own, outer in call.inputs.items()
    ]
    after = [
        helper.make_node("Identity", [prefix + own], [outer], prefix + outer) for own, outer in call.outputs.items()
    ]
    nodes = [
        spliced
        for node in fused.graph.node
        for spliced in ([*before, *inner.node, *after] if node.name == call.node.name else [node])
    ]
    fused.graph.ClearField("node")
    fused.graph.node.extend(nodes)
    fused.graph.initializer.extend(inner.initializer)
    fused.graph.sparse_initializer.extend(inner.sparse_initializer)
    known = {(function.domain, function.name) for function in fused.functions}
    fused.functions.extend(function for function in model.functions if (function.domain, function.name) not in known)
    opsets: dict[str, int] = {}
    for opset in (*fused.opset_import, *model.opset_import):
        opsets[opset.domain] = max(opset.version, opsets.get(opset.domain, 0))
    fused.ClearField("opset_import")
    fused.opset_import.extend(helper.make_opsetid(*pair) for pair in sorted(opsets.items()))


def _add_prefix(graph: onnx.GraphProto, prefix: str) -> None:
    """ONNX's own function for this misses the outer values that a loop within a loop reads."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for named in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse, *graph.node):
        named.name = named.name and prefix + named.name
    for node in graph.node:
        node.input[:] = [name and prefix + name for name in node.input]
        node.output[:] = [name and prefix + name for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _add_prefix(attribute.g, prefix)


def _load(call: StepCall, folder: Path, sample: Callable[[], Tensors]) -> onnx.ModelProto:
    """Its data files stay in a folder of their own."""
    for name, content in call.step().files.items():
        write_content(content, folder / call.label / name)
    path = folder / call.label / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    for entry in model.opset_import:
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    if any(entry.version < OPSETS.get(entry.domain, 0) for entry in model.opset_import):
        arrays = evaluate([call.graph.value(name) for name in call.inputs.values()], sample())
        model = _upgraded(model, path, dict(zip(call.inputs, arrays, strict=True)))
    for tensor in onnx.external_data_helper._get_all_tensors(model):
        for location in (entry for entry in tensor.external_data if entry.key == "location"):
            location.value = f"{call.label}/{location.value}"
    path.unlink()
    with contextlib.suppress(OSError):  # it goes only if it is empty
        path.parent.rmdir()
    return model


def _upgraded(model: onnx.ModelProto, path: Path, sample: Tensors) -> onnx.ModelProto:
    """One graph has one opset. The converter is checked, like any other."""
    try:
        expected = open_session(str(path)).run(None, sample)
        if any(not entry.domain and entry.version < OPSETS[""] for entry in model.opset_import):
            model = version_converter.convert_version(model, OPSETS[""])
        for entry in model.opset_import:
            entry.version = max(entry.version, OPSETS.get(entry.domain, 0))
        model.ir_version = IR_VERSION
        path.write_bytes(model.SerializeToString())
        if any(map(differ, expected, open_session(str(path)).run(None, sample))):
            raise ValueError("its answers changed")
    except Exception as error:  # from the converter or the runtime
        cause = f"the model cannot be brought to opset {OPSETS['']}: {str(error)[:300]}"
        raise Unfusable(cause, "Export it with that opset, or remove this key.", key=("serving", "fuse")) from error
    return model
