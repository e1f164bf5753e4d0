"""`serving.fuse`: neighbouring ONNX steps as one model, so that what passes between them is never copied."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
from onnx import helper, version_converter

from gen_ensemble.errors import SpecError
from gen_ensemble.graph.builder import IR_VERSION, OPSETS, REFUSAL
from gen_ensemble.models.probe import differ
from gen_ensemble.plan.steps import Step, Wired
from gen_ensemble.repository.write import write_content
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session


def fuse(name: str, steps: Sequence[Wired], model_inputs: Callable[[], Tensors]) -> Step:
    """The first step, the model and the last. `model_inputs` gives a sample for the model."""
    between = {shared for wired in steps for shared in wired.inputs.values()}
    outputs = tuple(one for wired in (steps[0], steps[-1]) for one in wired.step.outputs if one.name not in between)
    write = functools.partial(_write, steps, {one.name for one in outputs}, model_inputs)
    return Step(name, "onnxruntime", steps[0].step.inputs, outputs, {"model.onnx": write})


def _write(steps: Sequence[Wired], outputs: set[str], model_inputs: Callable[[], Tensors], path: Path) -> None:
    parts = [_load(wired.step, path.parent, f"part{number}", model_inputs) for number, wired in enumerate(steps)]
    fused, opsets = parts[0], dict[str, int]()
    for number, (wired, part) in enumerate(zip(steps, parts, strict=True)):
        opsets |= {one.domain: max(one.version, opsets.get(one.domain, 0)) for one in part.opset_import}
        if number:
            _rename(part.graph, {**wired.inputs, **wired.outputs}, f"{number}/")
            for field in ("node", "initializer", "sparse_initializer", "output"):
                getattr(fused.graph, field).extend(getattr(part.graph, field))
            fused.functions.extend(part.functions)
    kept = [one for one in fused.graph.output if one.name in outputs]
    fused.graph.ClearField("output")
    fused.graph.output.extend(kept)
    fused.ClearField("opset_import")
    fused.opset_import.extend(helper.make_opsetid(*pair) for pair in sorted(opsets.items()))
    path.write_bytes(fused.SerializeToString())


def _load(step: Step, folder: Path, part: str, sample: Callable[[], Tensors]) -> onnx.ModelProto:
    """Its data files stay in a folder of their own."""
    for name, content in step.files.items():
        write_content(content, folder / part / name)
    path = folder / part / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    for entry in model.opset_import:
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    if next((one.version for one in model.opset_import if not one.domain), OPSETS[""]) < OPSETS[""]:
        model = _upgraded(model, path, sample())
    for tensor in onnx.external_data_helper._get_all_tensors(model):
        for location in (one for one in tensor.external_data if one.key == "location"):
            location.value = f"{part}/{location.value}"
    path.unlink()
    with contextlib.suppress(OSError):  # it goes only if it is empty
        path.parent.rmdir()
    return model


def _upgraded(model: onnx.ModelProto, path: Path, sample: Tensors) -> onnx.ModelProto:
    """One graph has one opset. The converter is checked, like any other."""
    try:
        expected = open_session(str(path)).run(None, sample)
        model = version_converter.convert_version(model, OPSETS[""])
        model.ir_version = IR_VERSION
        path.write_bytes(model.SerializeToString())
        if any(map(differ, expected, open_session(str(path)).run(None, sample))):
            raise ValueError("its answers changed")
    except Exception as error:  # from the converter or the runtime
        cause = f"the model cannot be brought to opset {OPSETS['']}: {str(error)[:300]}"
        raise SpecError(cause, "Export it with that opset, or remove this key.", key=("serving", "fuse")) from error
    return model


def _rename(graph: onnx.GraphProto, shared: dict[str, str], prefix: str) -> None:
    def renamed(name: str) -> str:
        return name and shared.get(name, prefix + name)

    sparse = (one.values for one in graph.sparse_initializer)
    for named in (*graph.input, *graph.output, *graph.initializer, *graph.value_info, *sparse):
        named.name = renamed(named.name)
    for node in graph.node:
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
        node.name = node.name if node.name.startswith(REFUSAL) or not node.name else prefix + node.name
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                _rename(inner, shared, prefix)
