"""Holds some nodes of a graph, with their constants, inputs and outputs, and writes them as an ONNX model."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gen_ensemble.data.columns import Array, DType
from gen_ensemble.repository.instances import TABLES_FILE
from gen_ensemble.repository.steps import Content, Tensor

# The newest versions that ONNX Runtime 1.19, in the oldest supported image, loads.
IR_VERSION = 10
OPSETS = {"": 21, "ai.onnx.ml": 4, "com.microsoft": 1}
_PAGE = 4096


@dataclass(frozen=True)
class MappedConstant:
    """A constant that servers memory-map. Its bytes are those of `parts`, which are streamed."""

    dtype: DType
    shape: tuple[int, ...]
    parts: Iterable[Array | Path]

    def append_to(self, path: Path, name: str) -> onnx.TensorProto:
        """Append the bytes to a file, starting on a page boundary, and return the tensor that points to them."""
        with path.open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            offset = file.tell()
            for part in self.parts:
                if isinstance(part, Path):
                    with part.open("rb") as source:
                        shutil.copyfileobj(source, file, 1 << 22)
                else:
                    file.write(np.ascontiguousarray(part, self.dtype).data)
            length = file.tell() - offset
        tensor = onnx.TensorProto(
            name=name,
            dims=self.shape,
            data_type=helper.np_dtype_to_tensor_dtype(self.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for key, value in {"location": path.name, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor


@dataclass(frozen=True)
class Subgraph:
    nodes: Sequence[onnx.NodeProto]
    constants: Mapping[str, Array | MappedConstant]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def model(self, store: Callable[[str, MappedConstant], onnx.TensorProto]) -> onnx.ModelProto:
        """Return the ONNX model.

        `store` writes a mapped constant somewhere, and returns the tensor that points there.
        """
        constants = [
            store(name, value) if isinstance(value, MappedConstant) else numpy_helper.from_array(value, name)
            for name, value in self.constants.items()
        ]
        inputs = [declare(tensor) for tensor in self.inputs]
        outputs = [declare(tensor) for tensor in self.outputs]
        domains = sorted({"", *(node.domain for node in walk(self.nodes))} & set(OPSETS))
        return helper.make_model(
            helper.make_graph(self.nodes, "step", inputs, outputs, constants),
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid(domain, OPSETS[domain]) for domain in domains],
            producer_name="gen-ensemble",
        )

    def model_in(self, folder: Path) -> onnx.ModelProto:
        """Return the ONNX model, after writing its mapped constants to this folder."""
        return self.model(lambda name, table: table.append_to(folder / TABLES_FILE, name))

    def save(self, path: Path) -> None:
        path.write_bytes(self.model_in(path.parent).SerializeToString())


def stored_model(files: Mapping[str, Content]) -> onnx.ModelProto:
    """Return the model among an ONNX step's files, without the data that it keeps in other files."""
    content = files["model.onnx"]
    assert isinstance(content, Path | bytes)
    return onnx.ModelProto.FromString(content.read_bytes() if isinstance(content, Path) else content)


def walk(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the nodes, and those in their branches and loop bodies at any depth."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from walk(attribute.g.node)


def reads(node: onnx.NodeProto) -> list[str]:
    """Return the names that a node reads, including those that its branches and loop bodies read."""
    return [name for inner in walk([node]) for name in inner.input if name]


def declare(tensor: Tensor) -> onnx.ValueInfoProto:
    """Return a tensor's ONNX declaration. Triton has no scalars, so an empty shape stands for an unknown one."""
    shape = [None if size < 0 else size for size in tensor.shape] or None
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)
