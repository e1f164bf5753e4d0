"""An overview as text for a terminal."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from gen_ensemble.errors import listing
from gen_ensemble.tools.inspect import recommender
from gen_ensemble.tools.inspect.overview import Overview

_WHEN = {"build": "computed at build time from", "request": "computed per request from", None: "from"}


def page(found: Overview, style: Callable[[str], str]) -> str:
    lines = []
    for key, value in found.items():
        if not value or key in ("nodes", "carried", "plans") or (key == "edges" and "carried" not in found):
            continue
        if key in _SECTIONS:
            title, section = _SECTIONS[key]
            lines += ["", style(title), *section(found, value)]
        else:
            lines.append(f"{style(key.replace('_', ' ').capitalize())}: {_brief(key, value)}")
    return "\n".join(lines)


def _brief(key: str, value: Any) -> str:
    if key == "tables":
        return ", ".join(f"{name} ({table['rows']:,} rows)" for name, table in value.items())
    if isinstance(value, dict):
        return ", ".join(f"{name} {size:,}" for name, size in value.items())
    return value if isinstance(value, str) else ", ".join(value)


def _tensors(found: Overview, tensors: list[dict[str, Any]]) -> Iterator[str]:
    for kind, alike in itertools.groupby(tensors, lambda tensor: f"{tensor['type']} {tensor['shape']}"):
        yield f"  {kind:<18} {', '.join(tensor['name'] for tensor in alike)}"


def _translations(found: Overview, expressions: dict[str, Any]) -> Iterator[str]:
    """JSON is YAML, so these can be pasted under `workflow.functions`."""
    for label, expression in expressions.items():
        yield f"  {json.dumps(label, ensure_ascii=False)}: {json.dumps(expression, ensure_ascii=False)}"


def _live(found: Overview, tables: list[dict[str, Any]]) -> Iterator[str]:
    for table in tables:
        columns = ", ".join(table["columns"])
        yield f"  {table['name']}: {columns}, from Feast at {table['variable']} or else the spec's url"


def _features(found: Overview, formulas: dict[str, str]) -> Iterator[str]:
    yield from (f"  {name} = {text}" for name, text in formulas.items())


def _recommender(found: Overview, retrieve: dict[str, Any]) -> Iterator[str]:
    yield from (f"  {name}: {text}" for name, text in recommender.stages(retrieve).items())
    yield from (f"    {place}: {name}" for name, place in recommender.placements(retrieve))


def _steps(found: Overview, steps: list[dict[str, Any]]) -> Iterator[str]:
    for step in steps:
        batches = f", batches up to {step['max_batch_size']}" if step["max_batch_size"] else ""
        yield f"  {step['name']}: {step['backend']}{batches}"


def _graph(found: Overview, edges: list[list[str]]) -> Iterator[str]:
    left, right = (max(map(len, ends)) for ends in zip(*edges, strict=True))
    for (source, target), names in zip(edges, found["carried"], strict=True):
        yield f"  {source:<{left}} -> {target:<{right}}  {listing(names, 6)}".rstrip()


def _columns(found: Overview, parts: list[dict[str, Any]]) -> Iterator[str]:
    for part in parts:
        yield f"  {part['name']}" + (f", in {listing(part['steps'])}" if part["steps"] else "")
        alike = defaultdict(list)
        for name, column in part["columns"].items():
            # Most columns are made of their namesake alone, and these share a line.
            origins = (
                origin if read == [name] else f"{origin} ({listing(read)})"
                for origin, read in column["origins"].items()
            )
            alike[f"{_WHEN[column['computed']]} {' and '.join(origins) or 'no column'}"].append(name)
        prefix = "the key " if part["kind"] == "table" else ""
        yield from (f"    {prefix}{', '.join(names)}: {source}" for source, names in alike.items())
        if given := dict.fromkeys(itertools.chain(*part["gives"].values())):
            yield f"    gives {', '.join(given)}"


def _code(found: Overview, text: str) -> Iterator[str]:
    yield text.rstrip()


_SECTIONS: dict[str, tuple[str, Callable[[Overview, Any], Iterator[str]]]] = {
    "translations": ("Translations", _translations),
    "untranslated": ("Not translated", lambda found, lines: (f"  {line}" for line in lines)),
    "live": ("Live tables", _live),
    "features": ("Features", _features),
    "retrieve": ("Recommender", _recommender),
    "inputs": ("Inputs", _tensors),
    "outputs": ("Outputs", _tensors),
    "steps": ("Steps", _steps),
    "edges": ("Graph", _graph),
    "lineage": ("Columns", _columns),
    "curl": ("Curl", _code),
    "perf_analyzer": ("Load test", _code),
    "python": ("Python", _code),
}
