"""Reads the operator graph from `graph.json`, which NVTabular writes after 23.08."""

from __future__ import annotations

import functools
import json
import posixpath
from typing import Any

from gen_ensemble.frontends.nvtabular.saved import Node, SavedColumn, column_type, operator_name, selected_columns


def read_graph_json(data: bytes) -> Node:
    graph = json.loads(data)
    if graph["format_version"] != 1:
        raise ValueError(f"it has format_version {graph['format_version']}, and only 1 is known")
    return _read_graph(graph, "")


def _read_graph(graph: dict[str, Any], base: str) -> Node:
    records = {record["id"]: record for record in graph["nodes"]}

    @functools.cache
    def read_node(node_id: int) -> Node:
        record = records[node_id]
        folder = f"{base}artifacts/node_{node_id}"
        options = {**record["op_params"], **record["op_state"]}
        options |= {name: options[name]["name"] for name in ("dtype", "out_dtype") if options.get(name)}
        files = record["op_state"].get("categories", record["op_state"].get("stats", []))
        inputs = _read_schema(record["input_schema"])
        selector = record["selector"] or {}
        return Node(
            operator=operator_name(*record["op_class"].rsplit(".", 1)),
            options=options,
            parents=tuple(map(read_node, record["parent_ids"])),
            dependencies=tuple(map(read_node, record["dependency_ids"])),
            selected=selected_columns(selector.get("names", []), bool(selector.get("tags")), inputs),
            inputs=inputs,
            outputs=_read_schema(record["output_schema"]),
            files={"_".join(file["key"]): _artifact_path(folder, file["path"]) for file in files},
            subgraph=_read_graph(options["inner_graph"], f"{folder}/") if "inner_graph" in options else None,
        )

    return read_node(graph["output_node_id"])


def _artifact_path(folder: str, path: str) -> str:
    """Return the path of an artifact, relative to the workflow's folder.

    A file that NVTabular failed to copy is looked for where it belongs, never at its original path.
    """
    joined = posixpath.normpath(posixpath.join(folder, path))
    return joined if joined.startswith("artifacts/") else f"{folder}/categories/{posixpath.basename(path)}"


def _read_schema(columns: list[dict[str, Any]] | None) -> dict[str, SavedColumn]:
    if columns is None:
        raise ValueError("it has no schemas, so it was saved before it was fitted")
    return {
        column["name"]: SavedColumn(column_type(column["dtype"]["name"]), bool(column["is_list"]), column["properties"])
        for column in columns
    }
