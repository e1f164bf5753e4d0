"""Reads the operator graph from `workflow.pkl`, which NVTabular wrote up to 23.08."""

from __future__ import annotations

import posixpath
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.inert import Record, read_records
from gen_ensemble.frontends.nvtabular.saved import Node, SavedColumn, column_type, operator_name, selected_columns


def read_pickled(data: bytes) -> Node:
    return _read_node(read_records(data).attributes["graph"].attributes["output_node"], {})


def operators_in(data: bytes) -> list[str]:
    """Return the class names of the operators in any pickled Merlin graph, such as that of an ensemble."""
    nodes = [read_records(data).attributes["graph"].attributes["output_node"]]
    for node in nodes:
        upstream = _flatten([node.attributes["parents"], node.attributes["dependencies"]])
        nodes += [other for other in upstream if other not in nodes]
    return list(dict.fromkeys(_class_of(node.attributes["op"])[1] for node in reversed(nodes)))


def _read_node(record: Record, converted: dict[Record, Node]) -> Node:
    if record in converted:
        return converted[record]
    state = record.attributes
    op = record.attributes["op"]
    options = {name: to_builtin(value) for name, value in op.attributes.items()}
    name = operator_name(*_class_of(op))
    inputs = _read_schema(state["input_schema"])
    selector = state.get("_selector")
    converted[record] = Node(
        operator=name,
        options=options,
        parents=tuple(_read_node(parent, converted) for parent in _flatten(state["parents"])),
        dependencies=tuple(_read_node(other, converted) for other in _flatten(state["dependencies"])),
        selected=selected_columns(
            _selected_names(selector), bool(selector and selector.attributes.get("_tags")), inputs
        ),
        inputs=inputs,
        outputs=_read_schema(state["output_schema"]),
        files=_files(options),
        subgraph=_read_node(options["graph"].attributes["output_node"], converted) if name == "Subgraph" else None,
        definition=op.maker,
        attributes=op.attributes,
    )
    return converted[record]


def _class_of(instance: Record) -> tuple[str, str]:
    maker = instance.maker
    if maker is not None and maker.name == "_make_skeleton_class":  # a class that was pickled by value
        return str(maker.attributes.get("__module__", "__main__")), str(maker.args[1])
    return instance.module, instance.name


def _flatten(nodes: Any) -> list[Record]:
    if isinstance(nodes, list | tuple):
        return [node for item in nodes for node in _flatten(item)]
    return [nodes] if isinstance(nodes, Record) and "op" in nodes.attributes else []


def _selected_names(selector: Record | None) -> list[str]:
    state = selector.attributes if selector else {"_names": [], "subgroups": []}
    return [*state["_names"], *(name for inner in state["subgroups"] for name in _selected_names(inner))]


def _read_schema(schema: Record | None) -> dict[str, SavedColumn]:
    if schema is None:
        raise ValueError("it has no schemas, so it was saved before it was fitted")
    columns = {}
    for name, column in schema.attributes["column_schemas"].items():
        state = column.attributes
        is_list = bool(state.get("is_list", state.get("_is_list")))
        columns[name] = SavedColumn(saved_type(state["dtype"]), is_list, to_builtin(state["properties"] or {}))
    return columns


def _files(options: dict[str, Any]) -> dict[str, str]:
    """Return the operator's files by storage name, relative to the workflow's folder.

    The pickle holds paths on the machine that saved the workflow, so only their last parts are still valid.
    """
    paths = options.get("categories", options.get("stats"))
    if "out_path" not in options or not isinstance(paths, dict):
        return {}
    base = posixpath.normpath(str(options["out_path"])) + "/"
    files = {}
    for name, stored in paths.items():
        path = posixpath.normpath(str(stored))
        # A file that NVTabular failed to copy is looked for where it belongs, never at its original path.
        files[str(name)] = (
            path.removeprefix(base) if path.startswith(base) else f"categories/{posixpath.basename(path)}"
        )
    return files


def saved_type(value: Any) -> str | None:
    """Return the column type that a string, a class, a NumPy dtype or a Merlin DType names."""
    if isinstance(value, Record):
        if value.maker is None:
            value = value.name
        elif value.name == "dtype":
            value = value.args[0].replace("O8", "O")
        else:
            value = value.attributes.get("name", value.name.removesuffix("Dtype"))
    return column_type(value) if isinstance(value, str) else None


def to_builtin(value: Any) -> Any:
    """Convert NumPy scalars and paths in a pickled value to built-in values. Other records stay as they are."""
    if isinstance(value, dict):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_builtin(item) for item in value]
    if isinstance(value, Record) and value.maker is not None:
        if value.name == "scalar" and value.module.startswith("numpy"):
            dtype = np.dtype(value.args[0].args[0])
            return np.frombuffer(value.args[1], dtype)[0].item() if dtype.kind in "biufU" else value
        if value.module.startswith("pathlib"):
            return posixpath.join(*value.args) if value.args else "."
    return value
