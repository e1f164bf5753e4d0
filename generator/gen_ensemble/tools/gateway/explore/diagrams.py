"""The graphs of `inspect`, laid out in rows from the top down, for a page that has no graph library."""

from __future__ import annotations

import graphlib
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gen_ensemble.errors import listing
from gen_ensemble.repository.lineage import REQUEST
from gen_ensemble.tools.inspect import overview, recommender

_NAMES_IN_A_BOX = 4


@dataclass
class DiagramNode:
    # A bend is where an edge passes through a row, and keeps a lane free of boxes.
    kind: Literal["work", "data", "bend"]
    title: str = ""
    text: str = ""
    # The titles of the nodes that it leads to, for those who cannot see the lines.
    targets: list[str] = field(default_factory=list)


def diagrams(repository: Path) -> list[dict[str, Any]]:
    """Returns a recommender's stages, if the pipeline is one, and then the steps that Triton runs."""
    found = overview.of_repository(repository, str(repository))
    if not (retrieve := found.get("retrieve")):
        return [_steps("Pipeline", found)]
    nodes = {name: DiagramNode("work", name, text) for name, text in recommender.stages(retrieve).items()}
    return [_laid_out("Pipeline", nodes, recommender.edges(retrieve)), _steps("Tables and steps", found)]


def _steps(title: str, found: overview.Overview) -> dict[str, Any]:
    steps = {step["name"] for step in found["steps"]}
    carried: dict[str, list[str]] = {name: [] for name in found["nodes"]}
    edges = []
    for (source, target), names in zip(found["edges"], found["carried"], strict=True):
        if source in carried and target in carried:
            carried[target if source in steps else source] += names
            edges.append((source, target, ""))
    for part in found["lineage"]:
        if part["kind"] == "table" and any(REQUEST in key["origins"] for key in part["columns"].values()):
            edges.append((REQUEST, part["name"], ""))
    nodes = {
        name: DiagramNode("work", name, label.removeprefix(name).strip())
        if name in steps
        else DiagramNode("data", name, listing(dict.fromkeys(carried[name]), _NAMES_IN_A_BOX))
        for name, label in found["nodes"].items()
    }
    return _laid_out(title, nodes, edges)


def _laid_out(title: str, named: Mapping[str, DiagramNode], edges: Iterable[tuple[str, str, str]]) -> dict[str, Any]:
    """The rows and the edges' paths hold indexes of nodes. An edge with a label is dashed, as in `inspect`."""
    nodes = list(named.values())
    indexes = {name: index for index, name in enumerate(named)}
    links = [(indexes[source], indexes[target], label) for source, target, label in edges if source != target]
    heights = _heights(len(nodes), links)
    paths = []
    for source, target, label in links:
        nodes[source].targets.append(nodes[target].title)
        path = [source]
        for height in range(heights[source] - 1, heights[target], -1):
            heights[len(nodes)] = height
            nodes.append(DiagramNode("bend", text=label if len(path) == 1 else ""))
            path.append(len(nodes) - 1)
        paths.append([*path, target])
    return {
        "title": title,
        "nodes": list(map(vars, nodes)),
        "rows": _rows(heights, paths),
        "edges": [{"path": path, "dashed": bool(label)} for path, (_, _, label) in zip(paths, links, strict=True)],
    }


def _heights(count: int, links: list[tuple[int, int, str]]) -> dict[int, int]:
    """Counts rows from the bottom, so that a table stands just above its first reader."""
    targets = {node: [target for source, target, _ in links if source == node] for node in range(count)}
    heights: dict[int, int] = {}
    for node in graphlib.TopologicalSorter(targets).static_order():
        heights[node] = max((heights[target] + 1 for target in targets[node]), default=0)
    return heights


def _rows(heights: Mapping[int, int], paths: list[list[int]]) -> list[list[int]]:
    """Each node goes below the middle of those that lead to it, which keeps most lines from crossing."""
    places: dict[int, float] = {}

    def wanted_place(node: int) -> float:
        above = [places[path[path.index(node) - 1]] for path in paths if node in path[1:]]
        return statistics.fmean(above or [1])

    rows = []
    for height in range(max(heights.values()), -1, -1):
        row = sorted(sorted(node for node in heights if heights[node] == height), key=wanted_place)
        places |= {node: (place + 0.5) / len(row) for place, node in enumerate(row)}
        rows.append(row)
    return rows
