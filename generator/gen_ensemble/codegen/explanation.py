"""Writes `explain.onnx`, from values that the served graph has or could have. It adds nothing to that graph's steps."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import onnx
from onnx import helper

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.subgraph import MappedConstant, reads
from gen_ensemble.repository.explanation import ASKED_ITEMS, ASKED_USER, EXPLANATION_TABLES, METADATA_KEY, ExplainLayout
from gen_ensemble.repository.stages import Probe
from gen_ensemble.repository.steps import Tensor

# By section and name.
Sections = Mapping[str, Mapping[str, Column | Value]]


def explanation_file(
    graph: Graph, sections: Sections, probes: Mapping[str, Probe], steps: Sequence[str]
) -> Callable[[Path], None]:
    """`probes` place each value, and `steps` are those that the graph was cut into. They must be written first."""
    layout: dict[str, dict[str, dict[str, str]]] = {}
    outputs: dict[str, Tensor] = {}
    for section, columns in sections.items():
        layout[section] = {}
        for name, column in columns.items():
            parts = column.parts() if isinstance(column, Column) else {"values": column.name}
            parts = {part: graph.current(value) for part, value in parts.items()}
            for value in parts.values():
                outputs.setdefault(value, Tensor(f"explain:{len(outputs)}", graph.dtype_of(value), ()))
            layout[section][name] = {part: outputs[value].name for part, value in parts.items()}
    nodes = graph.live_nodes(outputs, {*graph.declared, *probes})
    nodes += [helper.make_node("Identity", [value], [tensor.name], tensor.name) for value, tensor in outputs.items()]
    given = [name for name in dict.fromkeys(name for node in nodes for name in reads(node)) if name in probes]
    stand_ins = [Tensor(name, graph.dtype_of(name), ()) for name in given if name not in graph.declared]
    piece = graph.piece(nodes, list(outputs.values()), stand_ins)
    assert {tensor.name for tensor in piece.inputs} <= {*given, ASKED_USER, ASKED_ITEMS}
    times = [name for columns in sections.values() for name, column in columns.items() if _is_time(column)]
    metadata = json.dumps(asdict(ExplainLayout({name: probes[name] for name in given}, layout, times)))

    def write(path: Path) -> None:
        served = _served_tables(path.parent, steps)

        def store(name: str, table: MappedConstant) -> onnx.TensorProto:
            return served[name] if name in served else table.append_to(path.with_name(EXPLANATION_TABLES), name)

        model = piece.model(store)
        helper.set_model_props(model, {METADATA_KEY: metadata})
        path.write_bytes(model.SerializeToString())

    return write


def _is_time(column: Column | Value) -> bool:
    return isinstance(column, Column) and column.timestamp


def _served_tables(repository: Path, steps: Sequence[str]) -> dict[str, onnx.TensorProto]:
    """Returns the steps' memory-mapped constants by name, with their files as seen from the repository's root."""
    tables = {}
    for path in (path for step in steps for path in (repository / step).glob("*/model.onnx")):
        for tensor in onnx.load(path, load_external_data=False).graph.initializer:
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = f"{path.parent.relative_to(repository).as_posix()}/{entry.value}"
                    tables[tensor.name] = tensor
    return tables
