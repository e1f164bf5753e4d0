"""A repository's steps, calls and tables as nodes and edges, and those as Mermaid."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gen_ensemble.errors import listing
from gen_ensemble.repository.check.model import ModelFolder
from gen_ensemble.repository.lineage import REQUEST, RESPONSE, Part
from gen_ensemble.tools.inspect import recommender

_NAMES_ON_AN_EDGE = 4
# By the two ends: the names that go along.
_Edges = dict[tuple[str, str], list[str]]


def draw(models: Mapping[str, ModelFolder], entry: str, steps: Sequence[str], parts: Sequence[Part]) -> dict[str, Any]:
    """`carried` has the names that go along each edge."""
    tables = {part.name: part for part in parts if part.kind == "table"}
    edges: _Edges = defaultdict(list)
    for table in tables.values():
        for origin, columns in (pair for key in table.columns.values() for pair in key.origins.items()):
            if origin in tables:
                edges[origin, table.name] += columns
        for step, columns in table.gives.items():
            edges[table.name, step] += columns
    edges |= _between_steps(models[entry], entry)

    def label(step: str) -> str:
        """A step's name tells what it holds, unless calls are fused into it."""
        held = [part.name for part in parts if part.kind in ("stage", "call") and step in part.steps]
        return f"{step} ({models[step].backend})" + (f": {listing(held)}" if len(held) > 1 else "")

    return {
        "nodes": {REQUEST: REQUEST, **{table: table for table in tables}, **{step: label(step) for step in steps}}
        | {RESPONSE: RESPONSE},
        "edges": list(map(list, edges)),
        "carried": list(edges.values()),
    }


def _between_steps(model: ModelFolder, entry: str) -> _Edges:
    sent, answered = ([tensor.name for tensor in side] for side in (model.config.input, model.config.output))
    steps = model.config.ensemble_scheduling.step
    if not steps:
        return {(REQUEST, entry): sent, (entry, RESPONSE): answered}
    makers = {REQUEST: sent} | {step.model_name: sorted(step.output_map.values()) for step in steps}
    readers = {step.model_name: set(step.input_map.values()) for step in steps} | {RESPONSE: set(answered)}
    # Clients never see the names that tensors have between steps.
    return {
        (source, target): [name for name in (*sent, *answered) if name in read and name in made]
        for source, made in makers.items()
        for target, read in readers.items()
        if read.intersection(made)
    }


def mermaid(overview: Mapping[str, Any]) -> str:
    ids = {name: f"n{number}" for number, name in enumerate(overview["nodes"])}
    tables = {part["name"] for part in overview.get("lineage", ()) if part["kind"] == "table"}
    lines = ["flowchart LR"]
    for name, label in overview["nodes"].items():
        lines.append(f"  {ids[name]}[({_quoted(label)})]" if name in tables else f"  {ids[name]}[{_quoted(label)}]")
    carried = overview.get("carried") or [[] for _ in overview["edges"]]
    for (source, target), names in zip(overview["edges"], carried, strict=True):
        if source in ids and target in ids:
            text = f"|{_quoted(listing(names, _NAMES_ON_AN_EDGE))}|" if names else ""
            lines.append(f"  {ids[source]} -->{text} {ids[target]}")
    if "features" in overview:
        formulas = {name: f"{name} = {text}" for name, text in overview["features"].items()}
        lines += _subgraph("features", formulas, ())
    if retrieve := overview.get("retrieve"):
        labels = {name: f"{name}: {text}" for name, text in recommender.stages(retrieve).items()}
        lines += _subgraph("recommender", labels, recommender.edges(retrieve))
    return "\n".join(lines)


def _subgraph(title: str, labels: Mapping[str, str], edges: Iterable[tuple[str, str, str]]) -> Iterator[str]:
    """It shows what the steps compute, and stands beside them. An edge with a label is dotted."""
    ids = {name: f"{title}{number}" for number, name in enumerate(labels)}
    yield f"  subgraph {title}"
    yield from (f"    {ids[name]}[{_quoted(label)}]" for name, label in labels.items())
    for source, target, text in edges:
        arrow = f"-.->|{_quoted(text)}|" if text else "-->"
        yield f"    {ids[source]} {arrow} {ids[target]}"
    yield "  end"


def _quoted(text: str) -> str:
    return (
        '"'
        + "".join(
            character if character.isalnum() or character in " _.,:-()" else f"#{ord(character)};" for character in text
        )
        + '"'
    )
