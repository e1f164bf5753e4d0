"""Writes ONNX graphs as Python expressions.

Equal computations are emitted once and unused ones not at all, so callers need not cache or prune.
"""

from __future__ import annotations

import graphlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper

from gen_ensemble.codegen.shapes import Shape, infer_shapes
from gen_ensemble.codegen.subgraph import MappedConstant, Subgraph, declare, reads, walk
from gen_ensemble.data.columns import BOOL, INT32, INT64, STRING, Array, DType, Scalar
from gen_ensemble.repository.steps import Step, Tensor

# A failed check reaches the client as the name of its node. The runners look for this prefix.
REFUSAL = "Bad request: "
_INLINE_BYTES = 16_384

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Value:
    graph: Graph
    name: str
    dtype: DType

    @property
    def shape(self) -> Shape:
        """-1 is a size that varies."""
        return self.graph.shapes([self.name])[0]

    def shaped(self, *shape: int) -> Value:
        """This value, whose shape its maker knows better than inference could."""
        self.graph.know_shape(self, shape)
        return self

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

    def __xor__(self, other: Value) -> Value:
        return self.op("Xor", other)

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


@dataclass(frozen=True, eq=False)
class StepCall:
    """What ONNX cannot express, or the user wants apart: an opaque node with typed inputs and outputs."""

    graph: Graph
    # Names the tensors that go in and out.
    label: str
    # Asked for once the call has all its tensors.
    step: Callable[[], Step]
    # Whether its ONNX model becomes part of the step around it.
    fused: bool
    node: onnx.NodeProto
    # The step's own names for the node's inputs and outputs.
    input_names: list[str]
    output_names: list[str]

    @property
    def inputs(self) -> dict[str, str]:
        return dict(zip(self.input_names, self.node.input, strict=True))

    @property
    def outputs(self) -> dict[str, str]:
        return dict(zip(self.output_names, self.node.output, strict=True))

    def feed(self, own: str, value: Value, shape: Sequence[int]) -> None:
        if own not in self.input_names:
            self.input_names.append(own)
            ready = value.name in self.graph.declared and value.shape == tuple(shape)
            self.node.input.append((value if ready else self.graph.named(f"to_{self.label}:{own}", value, shape)).name)

    def result(self, own: str, dtype: DType, shape: Sequence[int]) -> Value:
        value = self.graph.input(f"from_{self.label}:{own}", dtype, shape)
        if own not in self.output_names:
            self.output_names.append(own)
            self.node.output.append(value.name)
        return value


class Graph:
    def __init__(self) -> None:
        # What no ONNX node computes: the request's tensors, and the results of calls.
        self.declared: dict[str, Tensor] = {}
        # By the name of their node.
        self.calls: dict[str, StepCall] = {}
        self._annotations: dict[type, list[Any]] = defaultdict(list)
        # By the name of a value that was replaced, the name of its substitute, and the other way round.
        self._substitutes: dict[str, str] = {}
        self._originals: dict[str, str] = {}
        self._outputs: dict[str, Tensor] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, Array | MappedConstant] = {}
        self._known: dict[object, list[Value]] = {}
        self._facts: list[tuple[str, object]] = []
        self._labels: set[str] = set()
        self._dtypes: dict[str, DType] = {}
        self._shapes: dict[str, Shape] = {}

    def _fresh(self, dtype: DType) -> Value:
        name = f"%{len(self._dtypes)}"
        self._dtypes[name] = dtype
        return Value(self, name, dtype)

    def _own(self, value: Value) -> str:
        if value.graph is not self:  # its name would stand for some other tensor here
            raise ValueError(f"{value.name} belongs to another graph")
        return value.name

    def value(self, name: str) -> Value:
        return Value(self, name, self._dtypes[name])

    def input(self, name: str, dtype: DType, shape: Sequence[int]) -> Value:
        self.declared[name] = Tensor(name, dtype, tuple(shape))
        self._dtypes[name], self._shapes[name] = dtype, tuple(shape)
        return self._known.setdefault(name, [Value(self, name, dtype)])[0]

    def named(self, name: str, value: Value, shape: Sequence[int]) -> Value:
        """The value under a name that is seen outside."""
        self._nodes.append(helper.make_node("Identity", [self._own(value)], [name], f"output {name}"))
        self._dtypes[name], self._shapes[name] = value.dtype, tuple(shape)
        return self.value(name)

    def output(self, name: str, value: Value, shape: Sequence[int]) -> Tensor:
        self._outputs[name] = Tensor(self.named(name, value, shape).name, value.dtype, tuple(shape))
        return self._outputs[name]

    def call(self, label: str, step: Callable[[], Step], fused: bool = False) -> StepCall:
        node = helper.make_node("Call", [], [], f"call {label}", domain="gen_ensemble")
        self._nodes.append(node)
        self.calls[node.name] = StepCall(self, label, step, fused, node, [], [])
        return self.calls[node.name]

    def constant(self, value: Scalar | Sequence[Any] | Array, dtype: DType | None = None) -> Value:
        array = np.asarray(value, dtype)
        content = tuple(array.flat) if array.dtype == STRING else hashlib.sha256(array.ravel().data).digest()
        key = (array.dtype, array.shape, content)
        if key not in self._known:
            large = array.nbytes > _INLINE_BYTES and array.dtype != STRING
            self._known[key] = [self._constant(MappedConstant(array.dtype, array.shape, [array]) if large else array)]
        return self._known[key][0]

    def table(self, parts: Iterable[Array | Path], dtype: DType, shape: Sequence[int]) -> Value:
        """A constant that servers memory-map. Its bytes are those of `parts`, which are streamed."""
        return self._constant(MappedConstant(dtype, tuple(shape), parts))

    def _constant(self, content: Array | MappedConstant) -> Value:
        value = self._fresh(content.dtype)
        self._constants[value.name], self._shapes[value.name] = content, content.shape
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
        names = [self._own(value) if value else "" for value in values]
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

    def _body(self, inputs: Sequence[Value], compute: Callable[[], list[Value]]) -> tuple[onnx.GraphProto, list[DType]]:
        """`compute` may read any value, but none that it makes may be kept for use outside."""
        start, known = len(self._nodes), dict(self._known)
        # A body must make each of its results itself.
        results = [result.op("Identity", label=f"result {len(self._dtypes)}") for result in compute()]
        ins, outs = ([declare(Tensor(value.name, value.dtype, ())) for value in side] for side in (inputs, results))
        body = helper.make_graph(self._nodes[start:], "body", ins, outs)
        del self._nodes[start:]
        # Constants belong to the whole graph, so a table that several bodies read is stored once.
        self._known = known | {key: made for key, made in self._known.items() if made[0].name in self._constants}
        return body, [result.dtype for result in results]

    def choose(self, condition: Value, *branches: Callable[[], list[Value]]) -> list[Value]:
        """The first branch's results if a scalar is true, else the second's. Only one is computed."""
        (first, dtypes), (second, _) = (self._body([], branch) for branch in branches)
        return self.ops("If", condition, dtypes=dtypes, then_branch=first, else_branch=second)

    def loop(
        self, rounds: Value, state: Sequence[Value], step: Callable[..., tuple[Value | None, list[Value]]]
    ) -> list[Value]:
        """`step` takes the round's number and the state. It says whether to go on, and gives the next state.

        Any further results of `step` are stacked along a new first axis. `rounds` and the number are scalars.
        """
        number, going, *carried = (self._fresh(dtype) for dtype in (INT64, BOOL, *(initial.dtype for initial in state)))

        def compute() -> list[Value]:
            more, results = step(number, *carried)
            return [more or going, *results]

        body, dtypes = self._body([number, going, *carried], compute)
        for scalar in body.input[:2]:
            scalar.type.tensor_type.shape.SetInParent()
        return self.ops("Loop", rounds, True, *state, dtypes=dtypes[1:], body=body)

    def dtype_of(self, name: str) -> DType:
        return self._dtypes[name]

    def scalar(self, name: str) -> Array | None:
        """The value of a constant that is a single number."""
        constant = self._constants.get(name)
        return constant if isinstance(constant, np.ndarray) and not constant.ndim and constant.dtype != STRING else None

    def is_table(self, name: str) -> bool:
        return isinstance(self._constants.get(name), MappedConstant)

    def know_shape(self, value: Value, shape: Sequence[int]) -> None:
        self._shapes[self._own(value)] = tuple(shape)

    def shapes(self, names: Sequence[str], rank_of: Callable[[Value], int] | None = None) -> list[Shape]:
        """`rank_of` is asked about a value whose number of axes inference cannot tell."""
        if unknown := [name for name in names if name not in self._shapes]:
            nodes = [node for node in self.live_nodes(unknown) if node.name not in self.calls]
            self._shapes = infer_shapes(self.piece(nodes, ()), self._shapes, self._dtypes) | self._shapes
        if rank_of:
            self._shapes |= {name: (-1,) * rank_of(self.value(name)) for name in names if name not in self._shapes}
        return [self._shapes[name] for name in names]

    def note(self, value: Value, fact: object) -> None:
        """Record something that holds of the pipeline wherever this value is needed."""
        self._facts.append((self._own(value), fact))

    def facts(self, wanted: Iterable[str] | None = None) -> list[object]:
        """Those of the values that `wanted` need. Default: all so far."""
        noted = self._facts
        if wanted is not None:
            wanted = list(wanted)
            needed = {*wanted, *(name for node in self.live_nodes(wanted) for name in (*reads(node), *node.output))}
            noted = [(name, fact) for name, fact in noted if name in needed]
        return list({id(fact): fact for _, fact in noted}.values())

    def substitute(self, replacements: Mapping[str, Value]) -> None:
        """Make the nodes so far read other values in place of the named ones."""
        names = {name: self._own(value) for name, value in replacements.items()}
        self._originals |= {new: self.original(old) for old, new in names.items()}
        self._substitutes |= names
        self._facts = [(names.get(name, name), fact) for name, fact in self._facts]
        for node in walk(self._nodes):
            node.input[:] = [names.get(name, name) for name in node.input]

    def original(self, name: str) -> str:
        """Returns the name that a value had before any substitution."""
        return self._originals.get(name, name)

    def current(self, name: str) -> str:
        """Returns the name of what stands in a value's place now."""
        while name in self._substitutes:
            name = self._substitutes[name]
        return name

    @property
    def replaced_values(self) -> list[str]:
        return list(self._originals.values())

    def annotate(self, annotation: object) -> None:
        """Keeps a record for a later stage. Unlike a fact, it stays whether or not any value is needed."""
        self._annotations[type(annotation)].append(annotation)

    def annotations(self, kind: type[T]) -> list[T]:
        return list(self._annotations[kind])

    def forget(self, kind: type) -> None:
        self._annotations.pop(kind, None)

    def live_nodes(self, wanted: Iterable[str] | None = None, given: Collection[str] = ()) -> list[onnx.NodeProto]:
        """Those that compute `wanted` from `given`, in running order. Default: the outputs, from the request."""
        makers = {name: number for number, node in enumerate(self._nodes) for name in node.output if name not in given}
        needs: dict[int, list[int]] = {}
        pending = [makers[name] for name in (self._outputs if wanted is None else wanted) if name in makers]
        while pending:
            number = pending.pop()
            if number not in needs:
                needs[number] = [makers[name] for name in reads(self._nodes[number]) if name in makers]
                pending += needs[number]
        return [self._nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]

    def piece(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[Tensor], inputs: Sequence[Tensor] = ()
    ) -> Subgraph:
        """It takes `inputs`, and the declared tensors that the nodes read but do not make."""
        needed = {name for node in nodes for name in reads(node)} - {name for node in nodes for name in node.output}
        constants = {name: value for name, value in self._constants.items() if name in needed}
        declared = (tensor for tensor in self.declared.values() if tensor.name in needed)
        return Subgraph(nodes, constants, (*declared, *inputs), tuple(outputs))

    def whole(self) -> Subgraph:
        """What the outputs need."""
        return self.piece(self.live_nodes(), self.outputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs.values())
