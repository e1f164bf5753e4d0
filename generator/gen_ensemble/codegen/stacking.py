"""Computes columns that go through the same steps as one matrix.

On a small request a node costs far more than its arithmetic, and workflows treat dozens of columns alike.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.kernels import perfect
from gen_ensemble.codegen.probes import exposed_columns
from gen_ensemble.data.columns import INT32, INT64

_ELEMENTWISE = {
    "Cast", "IsNaN", "Where", "Max", "Min", "Add", "Sub", "Mul", "Div", "Log", "Equal", "Less", "Greater", "Not",
}  # fmt: skip
_FEWEST = 4
# Up to this many keys stay in the CPU's cache, where LabelEncoder is faster.
_CACHED_KEYS = 100_000

Chain = list[NodeProto]


def stack_columns(graph: Graph, columns: Sequence[Value], rows: Value) -> None:
    """`columns` are `[rows, 1]`."""
    alike: dict[Any, list[tuple[Value, Chain]]] = defaultdict(list)
    for column, chain in _chains(graph, columns).items():
        alike[_shape_of(column, chain)].append((column, chain))
    for members in alike.values():
        if len(members) >= _FEWEST:
            _stack(graph, members, rows)


def _chains(graph: Graph, columns: Sequence[Value]) -> dict[Value, Chain]:
    """For each column, the nodes that need only it and scalars, if just the last one's result is used elsewhere."""
    owner = {column.name: column for column in columns}
    chains: dict[Value, Chain] = defaultdict(list)
    used_elsewhere = set()
    stages = exposed_columns(graph).values()
    exposed = {parts["values"] for columns in stages for parts in columns.values()} - set(owner)
    for node in graph.live_nodes():
        sources = {None if name in exposed else owner.get(name) for name in node.input if graph.scalar(name) is None}
        column = sources.pop() if len(sources) == 1 else None
        # Tables for int32 can share one, since a column's number fits beside a key.
        widened = column and column.dtype == INT32 and [chained.op_type for chained in chains[column]][:1] == ["Cast"]
        encodes = node.op_type == "LabelEncoder" and column and widened and node.input[0] == chains[column][0].output[0]
        if column and (node.op_type in _ELEMENTWISE or (encodes and graph.dtype_of(node.input[0]) == INT64)):
            owner[node.output[0]] = column
            chains[column].append(node)
        else:
            used_elsewhere.update(node.input)
    return {
        column: chain
        for column, chain in chains.items()
        if len(chain) > 1 and not any(node.output[0] in used_elsewhere for node in chain[:-1])
    }


def _settings(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _shape_of(column: Value, chain: Chain) -> Any:
    """Equal for chains that differ only in their constants and tables."""
    places = {column.name: -1} | {node.output[0]: place for place, node in enumerate(chain)}
    return column.dtype, *(
        (
            node.op_type,
            tuple(places.get(name, str(column.graph.dtype_of(name))) for name in node.input),
            tuple(
                attribute.SerializeToString()
                for attribute in node.attribute
                if attribute.name not in ("keys_tensor", "values_tensor")
            ),
        )
        for node in chain
    )


def _stack(graph: Graph, members: list[tuple[Value, Chain]], rows: Value) -> None:
    columns, chains = [column for column, _ in members], [chain for _, chain in members]
    count = len(members)
    matrix = columns[0].append(*columns[1:]).op("Reshape", rows.like([count]).append(rows), allowzero=1)
    stacked = {columns[0].name: matrix}
    for nodes in zip(*chains, strict=True):
        first, inputs = nodes[0], []
        for names in zip(*(node.input for node in nodes), strict=True):
            same = len(set(names)) == 1
            scalars = graph.scalar(names[0]) if same else np.array([[graph.scalar(name)] for name in names])
            inputs.append(stacked.get(names[0]) or graph.constant(np.asarray(scalars, graph.dtype_of(names[0]))))
        if first.op_type == "LabelEncoder":
            matrix = _encode(inputs[0], nodes)
        else:
            dtype = graph.dtype_of(first.output[0])
            matrix = graph.op(first.op_type, *inputs, dtype=dtype, domain=first.domain, **_settings(first))
        stacked[first.output[0]] = matrix
    parts = graph.ops("Split", matrix.reshape(-1, 1), rows.op("Tile", [count]), dtypes=[None] * count, axis=0)
    graph.substitute({chain[-1].output[0]: part for chain, part in zip(chains, parts, strict=True)})


def _encode(matrix: Value, nodes: Sequence[NodeProto]) -> Value:
    """Each row holds an int32 column, widened, and has a node of its own."""
    tables = []
    for settings in map(_settings, nodes):
        keys, results = (numpy_helper.to_array(settings[name]) for name in ("keys_tensor", "values_tensor"))
        reachable = keys.astype(INT32) == keys
        tables.append((keys[reachable], results[reachable]))
    missing = int(numpy_helper.to_array(settings["default_tensor"])[0])
    if sum(len(keys) for keys, _ in tables) > _CACHED_KEYS and (found := perfect.encode(matrix, tables, missing)):
        return found
    shifts = np.arange(len(nodes), dtype=INT64) << 32
    keys = np.concatenate([own + shift for (own, _), shift in zip(tables, shifts, strict=True)])
    results = np.concatenate([own for _, own in tables])
    settings |= {"keys_tensor": numpy_helper.from_array(keys), "values_tensor": numpy_helper.from_array(results)}
    return (matrix + shifts[:, None]).op("LabelEncoder", domain=nodes[0].domain, **settings)
