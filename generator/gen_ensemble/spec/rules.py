"""Rules that span several keys.

They read the raw values, so that they are reported together with any wrong type or unknown key.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gen_ensemble.errors import Key, Problem, suggest
from gen_ensemble.spec.live import table_rules
from gen_ensemble.spec.model import model_rules
from gen_ensemble.spec.retrieve import placement_rules, source_rules


def resolve(folder: Path, path: str) -> Path:
    return folder / os.path.expanduser(path)


def _section(values: dict[Any, Any], name: str) -> dict[Any, Any]:
    section = values.get(name)
    return section if isinstance(section, dict) else {}


def broken_rules(values: dict[Any, Any], folder: Path) -> Iterator[Problem]:
    workflow, model, top_k = (_section(values, name) for name in ("workflow", "model", "top_k"))
    scored = values.get("model") is not None or values.get("retrieve") is not None
    if values.get("workflow") is None and not values.get("encoders") and not scored:
        yield Problem("there is nothing to serve", "Give `workflow`, `model` or `retrieve`.", key=("workflow",))
    if scored and workflow.get("columns") is not None:
        yield Problem("the model decides which columns are used", "Remove this key.", key=("workflow", "columns"))
    if top_k and not scored:
        yield Problem("there are no scores to rank", "Add a `model`, or remove `top_k`.", key=("top_k",))
    yield from model_rules(model, ("model",), has_workflow=values.get("workflow") is not None)
    yield from _top_k_rules(top_k)
    yield from _retrieve_rules(values, folder)
    yield from placement_rules(top_k, list(map(str, _section(_section(values, "retrieve"), "sources"))))
    for name, table in _section(values, "tables").items():
        if isinstance(table, dict):
            yield from table_rules(table, ("tables", name))
            yield from _missing(folder, _section(table, "feast").get("repo"), ("tables", name, "feast", "repo"))
    yield from _serving_rules(_section(values, "serving"), _section(_section(values, "retrieve"), "sources"))
    yield from _missing(folder, workflow.get("path"), ("workflow", "path"))
    for index, module in enumerate(workflow["modules"] if isinstance(workflow.get("modules"), list) else ()):
        yield from _missing(folder, module, ("workflow", "modules", index))
    for name in _section(values, "encoders"):
        vocabulary = _section(values["encoders"], name).get("vocabulary")
        yield from _missing(folder, vocabulary, ("encoders", name, "vocabulary"))
    yield from _missing(folder, model.get("path"), ("model", "path"))
    for name in ("sample", "expected"):
        if not glob.has_magic(str(values.get(name))):
            yield from _missing(folder, values.get(name), (name,))
    for name in ("sample", "model"):
        if values.get("expected") is not None and values.get(name) is None:
            yield Problem(f"these scores need the `{name}` that gave them", "Add it.", key=("expected",))


def _top_k_rules(top_k: dict[Any, Any]) -> Iterator[Problem]:
    if top_k.get("over") == "catalog" and top_k.get("item") is None:
        yield Problem("`over: catalog` needs this key", "Name the request's item id column.", key=("top_k", "item"))
    if top_k.get("over") in ("catalog", "candidates") and top_k.get("group") is not None:
        yield Problem("only `over: rows` has groups", "Remove this key.", key=("top_k", "group"))
    if top_k.get("over") == "rows" and top_k.get("explore") and top_k.get("item") is None:
        yield Problem("`explore` needs this key", "Name the request's item id column.", key=("top_k", "item"))
    for name in ("exclude_seen", "ids"):
        if top_k.get("over") in ("rows", "candidates") and top_k.get(name):
            yield Problem("only `over: catalog` can do this", "Remove this key.", key=("top_k", name))


def _retrieve_rules(values: dict[Any, Any], folder: Path) -> Iterator[Problem]:
    retrieve = _section(values, "retrieve")
    top_k = _section(values, "top_k")
    if values.get("retrieve") is None:
        if top_k.get("over") == "candidates":
            yield Problem("candidates come from `retrieve`", "Add that, or use `rows`.", key=("top_k", "over"))
        return
    if values.get("top_k") is None or top_k.get("over") in ("rows", "catalog"):
        key = ("top_k", "over") if top_k else ("retrieve",)
        yield Problem("what is retrieved must be ranked", "Give `top_k: {k: 10, over: candidates}`.", key=key)
    if top_k.get("item") not in (None, retrieve.get("item")):
        yield Problem("`retrieve.item` names the item", "Remove this key.", key=("top_k", "item"))
    shortlist_model = _section(_section(retrieve, "shortlist"), "model")
    yield from model_rules(shortlist_model, ("retrieve", "shortlist", "model"), values.get("workflow") is not None)
    yield from _missing(folder, shortlist_model.get("path"), ("retrieve", "shortlist", "model", "path"))
    for name in _section(retrieve, "sources"):
        source = _section(retrieve["sources"], name)
        spec_path = ("retrieve", "sources", name)
        yield from source_rules(source, spec_path)
        for file in ("embeddings", "neighbors"):
            if not glob.has_magic(str(source.get(file))):
                yield from _missing(folder, source.get(file), (*spec_path, file))
        for role in ("model", "item_model"):
            yield from model_rules(_section(source, role), (*spec_path, role), values.get("workflow") is not None)
            yield from _missing(folder, _section(source, role).get("path"), (*spec_path, role, "path"))


def _serving_rules(serving: dict[Any, Any], sources: dict[Any, Any]) -> Iterator[Problem]:
    towers = [str(name) for name in sources if _section(sources, name).get("model") is not None]
    for name in _section(serving, "towers"):
        if name not in towers:
            yield Problem(
                "no source of this name has a `model`", suggest(name, towers), key=("serving", "towers", name)
            )
    for step in ("workflow", "top_k"):
        if _section(serving, step).get("dynamic_batching") is True:
            yield Problem(
                "batching here would mix the rows of different requests",
                "Set it under `serving.model`.",
                key=("serving", step, "dynamic_batching"),
            )


def _missing(folder: Path, value: object, key: Key) -> Iterator[Problem]:
    # A URL is checked when it is fetched.
    if not isinstance(value, str) or not value.isprintable() or "://" in value:
        return
    path = resolve(folder, value)
    if not os.path.exists(path):
        near = suggest(path.name, sorted(os.listdir(path.parent))) if os.path.isdir(path.parent) else ""
        yield Problem(f"{path} does not exist", f"Paths are relative to the spec. {near}".strip(), key=key)
