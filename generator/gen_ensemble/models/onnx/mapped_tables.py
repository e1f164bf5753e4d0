"""Moves a model's embedding tables into a file that servers memory-map, so that its instances share one copy."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from onnx import numpy_helper

from gen_ensemble.codegen.subgraph import MappedConstant, stored_model, walk
from gen_ensemble.repository.instances import TABLES_FILE
from gen_ensemble.repository.steps import Content

_LEAST_BYTES = 1 << 20


def with_mapped_tables(files: Mapping[str, Content], scratch: Path) -> Mapping[str, Content]:
    """Returns a step's files. Other weights stay where they are, since ONNX Runtime repacks those for each instance."""
    model = stored_model(files)
    gathered = {node.input[0] for node in walk(model.graph.node) if node.op_type == "Gather"}
    tables = [
        tensor for tensor in model.graph.initializer if tensor.name in gathered and len(tensor.raw_data) >= _LEAST_BYTES
    ]
    if not tables or TABLES_FILE in files:
        return files
    for tensor in tables:
        values = numpy_helper.to_array(tensor)
        constant = MappedConstant(values.dtype, values.shape, [values])
        tensor.CopyFrom(constant.append_to(scratch / TABLES_FILE, tensor.name))
    return {**files, "model.onnx": model.SerializeToString(), TABLES_FILE: scratch / TABLES_FILE}
