"""Writes ONNX graphs as Python expressions.

Equal computations are emitted once and unused ones not at all, so callers need not cache or prune.
"""

from __future__ import annotations

import contextlib
import graphlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gen_ensemble.columns import BOOL, INT32, INT64, STRING, Array, DType, Scalar
from gen_ensemble.plan.steps import Tensor

# The newest versions that ONNX Runtime 1.19, in the oldest supported image, loads.
IR_VERSION = 10
OPSETS = {"": 21, "ai.onnx.ml": 4, "com.microsoft": 1}
# A failed check reaches the client as the name of its node. The runners look for this prefix.
REFUSAL = "Bad request: "
# Metadata that names the values which hold each workflow column, so that `verify` can look at them.
WATCHED = "gen_ensemble.columns"
TABLES_FILE = "tables.bin"
_INLINE_BYTES = 16_384
_PAGE = 4096


@dataclass(frozen=True, eq=False)
class Value:
    graph: Graph
    name: str
    dtype: DType

    def op(self, kind: str, *others: Operand | None, dtype: DType | None = None, **attributes: Any) -> Value:
        return self.graph.op(kind, self, *others, dtype=dtype, **attributes)

    def cast(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.op("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    def like(self, other: Operand) -> Value:
        """`other` as a value of this one's type."""
        return other.cast(self.dtype) if isinstance(other, Value) else self.graph.constant(other, self.dtype)

    @property
    def wide(self) -> Value:
        """In a type that has kernels everywhere: older runtimes lack most for narrow and unsigned integers."""
        narrow = self.dtype.kind in "iub" and self.dtype not in (INT32, INT64)
        return self.cast(INT64) if narrow else self

    def _arithmetic(self, kind: str, other: Operand) -> Value:
        return self.wide.op(kind, self.like(other).wide).cast(self.dtype)

    def _order(self, kind: str, other: Operand) -> Value:
        left, right = self.wide, self.like(other).wide
        if self.dtype == np.uint64:  # flip the sign bit, so that signed order is unsigned order
            left, right = left + -(2**63), right + -(2**63)
        return left.op(kind, right, dtype=BOOL)

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("Add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("Sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("Mul", other)

    def __truediv__(self, other: Operand) -> Value:
        """Floats only: integer division by request data can kill the server."""
        return self._arithmetic("Div", other)

    def __mod__(self, divisor: int | Sequence[int]) -> Value:
        """By positive constants only, for the same reason."""
        return self._arithmetic("Mod", divisor)

    def __lt__(self, other: Operand) -> Value:
        return self._order("Less", other)

    def __le__(self, other: Operand) -> Value:
        return self._order("LessOrEqual", other)

    def __gt__(self, other: Operand) -> Value:
        return self._order("Greater", other)

    def __ge__(self, other: Operand) -> Value:
        return self._order("GreaterOrEqual", other)

    def __and__(self, other: Value) -> Value:
        return self.op("And", other)

    def __or__(self, other: Value) -> Value:
        return self.op("Or", other)

    def __invert__(self) -> Value:
        return self.op("Not")

    def equals(self, other: Operand) -> Value:
        return self.wide.op("Equal", self.like(other).wide, dtype=BOOL)

    def is_nan(self) -> Value:
        return self.op("IsNaN", dtype=BOOL)

    def replace(self, mask: Value, other: Operand) -> Value:
        """`other` where `mask` holds, else this."""
        kept = self.wide
        return mask.op("Where", self.like(other).wide, kept, dtype=kept.dtype).cast(self.dtype)

    # Min, Max and Clip miscompute int64 on ONNX Runtime 1.24 and 1.27.
    def at_least(self, low: Operand) -> Value:
        return self.replace(self < low, low)

    def at_most(self, high: Operand) -> Value:
        return self.replace(self > high, high)

    def size(self, axis: int = 0) -> Value:
        """The length of an axis, with shape `[1]`."""
        return self.op("Shape", dtype=INT64, start=axis, end=axis + 1)

    def reshape(self, *shape: int) -> Value:
        return self.op("Reshape", list(shape))

    def unsqueeze(self, axis: int) -> Value:
        return self.op("Unsqueeze", [axis])

    def slice(self, start: int | Value, end: int | Value = 2**62, axis: int = 0) -> Value:
        bounds = (bound if isinstance(bound, Value) else [bound] for bound in (start, end))
        return self.op("Slice", *bounds, [axis])

    def take(self, index: Operand, axis: int = 0) -> Value:
        return self.op("Gather", index, axis=axis)

    def compress(self, mask: Value) -> Value:
        return self.op("Compress", mask, axis=0)

    def append(self, *others: Operand, axis: int = 0) -> Value:
        return self.op("Concat", *map(self.like, others), axis=axis) if others else self

    def sum(self, axis: int, keep: bool = False) -> Value:
        """Not for int64 above 2**53, which newer runtimes round."""
        return self.op("ReduceSum", [axis], keepdims=int(keep))

    def arange(self) -> Value:
        """0 up to this count."""
        return self.graph.op("Range", 0, self.op("Squeeze"), 1)

    def unless(self, bad: Value, message: str) -> Value:
        """This value, in a request that fails with `message` if anything in `bad` is true."""
        count = bad.cast(INT32).op("ReduceSum", keepdims=0)
        zero = self.graph.op("Gather", [0], count, label=REFUSAL + message)
        if self.dtype.kind in "if":
            return self + zero
        return self.op("Reshape", self.op("Shape", dtype=INT64) + zero, allowzero=1)


Operand = Value | Scalar | Sequence[Any] | Array


@dataclass(frozen=True)
class _Table:
    dtype: DType
    shape: tuple[int, ...]
    parts: Sequence[Array | Path]


class Graph:
    def __init__(self) -> None:
        self.declared: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, Array | _Table] = {}
        self._known: dict[object, list[Value]] = {}
        self.watched: dict[str, dict[str, str]] = {}
        self._labels: set[str] = set()
        self._dtypes: dict[str, DType] = {}
        # How much memory the tables that cannot be memory-mapped will take in each instance.
        self.private_bytes = 0

    def _fresh(self, dtype: DType) -> Value:
        name = f"%{len(self._dtypes)}"
        self._dtypes[name] = dtype
        return Value(self, name, dtype)

    def input(self, name: str, dtype: DType, shape: Sequence[int]) -> Value:
        self.declared[name] = Tensor(name, dtype, tuple(shape))
        return self._known.setdefault(name, [Value(self, name, dtype)])[0]

    def output(self, name: str, value: Value, shape: Sequence[int]) -> Tensor:
        self._outputs[name] = Tensor(name, value.dtype, tuple(shape))
        self._nodes.append(helper.make_node("Identity", [value.name], [name], f"output {name}"))
        return self._outputs[name]

    def constant(self, value: Scalar | Sequence[Any] | Array, dtype: DType | None = None) -> Value:
        array = np.asarray(value, dtype)
        if array.nbytes > _INLINE_BYTES and array.dtype != STRING:
            return self.table([array], array.dtype, array.shape)
        key = (array.dtype, array.shape, tuple(array.flat) if array.dtype == STRING else array.tobytes())
        if key not in self._known:
            self._known[key] = [self._fresh(array.dtype)]
            self._constants[self._known[key][0].name] = array
        return self._known[key][0]

    def table(self, parts: Sequence[Array | Path], dtype: DType, shape: Sequence[int]) -> Value:
        """A constant that servers memory-map. Its bytes are those of `parts`, which are streamed."""
        value = self._fresh(dtype)
        self._constants[value.name] = _Table(dtype, tuple(shape), parts)
        return value

    def op(self, kind: str, *inputs: Operand | None, dtype: DType | None = None, **attributes: Any) -> Value:
        """One node with one result, by default of its first input's type."""
        return self.ops(kind, *inputs, dtypes=[dtype], **attributes)[0]

    def ops(
        self,
        kind: str,
        *inputs: Operand | None,
        dtypes: Sequence[DType | None],
        label: str = "",
        domain: str = "",
        **attributes: Any,
    ) -> list[Value]:
        values = [x if isinstance(x, Value | None) else self.constant(x) for x in inputs]
        names = [value.name if value else "" for value in values]
        node = helper.make_node(kind, names, [], domain=domain or None, **attributes)
        key = (label, hashlib.sha256(node.SerializeToString()).digest())
        if key not in self._known:
            first = next(value.dtype for value in values if value)
            self._known[key] = [self._fresh(first if dtype is None else dtype) for dtype in dtypes]
            node.output.extend(value.name for value in self._known[key])
            while label and label in self._labels:
                label += " "
            self._labels.add(label)
            # ONNX Runtime 1.19 names fused nodes after these, and fails to load if they are empty.
            node.name = label or node.output[0]
            self._nodes.append(node)
        return self._known[key]

    def choose(self, condition: Value, *branches: Callable[[], list[Value]]) -> list[Value]:
        """The first branch's results if a scalar is true, else the second's. Only one is computed."""
        bodies = []
        for branch in branches:
            start, known = len(self._nodes), dict(self._known)
            results = branch()
            outputs = [_declare(Tensor(one.name, one.dtype, ())) for one in results]
            bodies.append(helper.make_graph(self._nodes[start:], "branch", [], outputs))
            del self._nodes[start:]
            self._known = known
        dtypes = [one.dtype for one in results]
        return self.ops("If", condition, dtypes=dtypes, then_branch=bodies[0], else_branch=bodies[1])

    @contextlib.contextmanager
    def showing(self, values: Sequence[Value]) -> Iterator[Graph]:
        """For a while, these are the outputs."""
        outputs, start, self._outputs = self._outputs, len(self._nodes), {}
        try:
            for number, value in enumerate(values):
                self.output(f"shown:{number}", value, ())
            yield self
        finally:
            self._outputs = outputs
            del self._nodes[start:]

    def dtype_of(self, name: str) -> DType:
        return self._dtypes[name]

    def scalar(self, name: str) -> Array | None:
        """The value of a constant that is a single number."""
        constant = self._constants.get(name)
        return constant if isinstance(constant, np.ndarray) and not constant.ndim and constant.dtype != STRING else None

    def substitute(self, replacements: Mapping[str, Value]) -> None:
        """Make the nodes so far read other values in place of the named ones."""
        for parts in self.watched.values():
            parts.update({part: replacements[name].name for part, name in parts.items() if name in replacements})
        for node in self._nodes:
            node.input[:] = [replacements[name].name if name in replacements else name for name in node.input]

    def live_nodes(self) -> list[onnx.NodeProto]:
        """Those that an output needs, in running order."""
        makers = {name: number for number, node in enumerate(self._nodes) for name in node.output}
        needs: dict[int, list[int]] = {}
        pending = [makers[name] for name in self._outputs]
        while pending:
            number = pending.pop()
            if number not in needs:
                needs[number] = [makers[name] for name in _reads(self._nodes[number]) if name in makers]
                pending += needs[number]
        return [self._nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]

    def _live(self) -> tuple[list[onnx.NodeProto], set[str]]:
        nodes = self.live_nodes()
        return nodes, {name for node in nodes for name in _reads(node)}

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The inputs that some output needs."""
        needed = self._live()[1]
        return tuple(tensor for tensor in self.declared.values() if tensor.name in needed)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs.values())

    def save(self, path: Path) -> None:
        nodes, needed = self._live()
        tables = path.with_name(TABLES_FILE)
        constants = [
            _stream(name, value, tables) if isinstance(value, _Table) else numpy_helper.from_array(value, name)
            for name, value in self._constants.items()
            if name in needed
        ]
        inputs, outputs = ([_declare(tensor) for tensor in side] for side in (self.inputs, self.outputs))
        domains = sorted({"", *(node.domain for node in nodes)})
        model = helper.make_model(
            helper.make_graph(nodes, "step", inputs, outputs, constants),
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid(domain, OPSETS[domain]) for domain in domains],
            producer_name="gen-ensemble",
        )
        watched = {
            key: {p: n for p, n in parts.items() if n in needed}
            for key, parts in self.watched.items()
            if parts["values"] in needed
        }
        helper.set_model_props(model, {WATCHED: json.dumps(watched)} if watched else {})
        path.write_bytes(model.SerializeToString())


def _reads(node: onnx.NodeProto) -> list[str]:
    return [*node.input, *(name for one in node.attribute for inner in one.g.node for name in inner.input)]


def _declare(tensor: Tensor) -> onnx.ValueInfoProto:
    """Triton has no scalars, so an empty shape stands for an unknown one."""
    shape = [None if size < 0 else size for size in tensor.shape] or None
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)


def _stream(name: str, table: _Table, path: Path) -> onnx.TensorProto:
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _PAGE))
        offset = file.tell()
        for part in table.parts:
            if isinstance(part, Path):
                with part.open("rb") as source:
                    shutil.copyfileobj(source, file, 1 << 22)
            else:
                file.write(np.ascontiguousarray(part, table.dtype).data)
        length = file.tell() - offset
    tensor = onnx.TensorProto(
        name=name,
        dims=table.shape,
        data_type=helper.np_dtype_to_tensor_dtype(table.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    for key, value in {"location": path.name, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
