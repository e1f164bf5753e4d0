"""The operator graph in `graph.json`, which NVTabular writes after 23.08."""

from __future__ import annotations

import functools
import json
import posixpath
from typing import Any

from gen_ensemble.frontends.nvtabular.saved import Declared, Node, column_type, operator_name, with_tagged


def read_jsoned(data: bytes) -> Node:
    graph = json.loads(data)
    if graph["format_version"] != 1:
        raise ValueError(f"it has format_version {graph['format_version']}, and only 1 is known")
    return _graph(graph, "")


def _graph(graph: dict[str, Any], base: str) -> Node:
    records = {record["id"]: record for record in graph["nodes"]}

    @functools.cache
    def node(number: int) -> Node:
        record = records[number]
        folder = f"{base}artifacts/node_{number}"
        options = {**record["op_params"], **record["op_state"]}
        options |= {name: options[name]["name"] for name in ("dtype", "out_dtype") if options.get(name)}
        files = record["op_state"].get("categories", record["op_state"].get("stats", []))
        inputs = _schema(record["input_schema"])
        selector = record["selector"] or {}
        return Node(
            operator=operator_name(*record["op_class"].rsplit(".", 1)),
            options=options,
            parents=tuple(map(node, record["parent_ids"])),
            dependencies=tuple(map(node, record["dependency_ids"])),
            selected=with_tagged(selector.get("names", []), bool(selector.get("tags")), inputs),
            inputs=inputs,
            outputs=_schema(record["output_schema"]),
            files={"_".join(file["key"]): _relative(folder, file["path"]) for file in files},
            subgraph=_graph(options["inner_graph"], f"{folder}/") if "inner_graph" in options else None,
        )

    return node(graph["output_node_id"])


def _relative(folder: str, path: str) -> str:
    """A file that NVTabular failed to copy is looked for where it belongs, never where it was."""
    joined = posixpath.normpath(posixpath.join(folder, path))
    return joined if joined.startswith("artifacts/") else f"{folder}/categories/{posixpath.basename(path)}"


def _schema(columns: list[dict[str, Any]] | None) -> dict[str, Declared]:
    if columns is None:
        raise ValueError("it has no schemas, so it was saved before it was fitted")
    return {
        column["name"]: Declared(column_type(column["dtype"]["name"]), bool(column["is_list"]), column["properties"])
        for column in columns
    }
