"""Describes the routes that the current releases give, so that a typed client can be generated."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from gen_ensemble.errors import Error
from gen_ensemble.runtime.client import Release
from gen_ensemble.tools.gateway.failures import JSON, Failure
from gen_ensemble.tools.gateway.results import ITEMS, PIPELINE, object_schema
from gen_ensemble.tools.gateway.rows import MOST_ROWS, OtherKeys, RowModel
from gen_ensemble.tools.gateway.service import Service
from gen_ensemble.tools.gateway.split import Split
from gen_ensemble.version import __version__

Schema = dict[str, Any]
_DETAIL = object_schema(
    {
        "loc": {"type": "array", "items": {"type": ["string", "integer"]}},
        "msg": {"type": "string"},
        "type": {"type": "string"},
    }
)
_FAILURES = {
    "401": "The API key is missing or wrong.",
    "404": "The pipeline is gone.",
    "408": "The body came too slowly.",
    "413": "The body is too large.",
    "422": "The request is wrong. `loc` names the field.",
    "502": "The pipeline failed.",
    "503": "The model server is away, or the gateway is full.",
    "504": "The pipeline took too long.",
}
_HEADERS = {
    "X-Request-Id": "Identifies this request in the log.",
    "X-Pipeline": "The pipeline that answered.",
    "X-Release": "Its release.",
}
_PAGING = [
    {"name": name, "in": "query", "description": description, "schema": {"type": "integer", "minimum": 0}}
    for name, description in {"limit": "The most items to return.", "offset": "How many items to skip."}.items()
]


async def describe(service: Service, needs_key: bool) -> Schema:
    schemas = {"Failure": object_schema({"detail": {"type": "array", "items": _DETAIL}})}
    paths = {}
    for name in sorted({*await service.workers.in_thread(service.pipelines.names), *service.splits}):
        with contextlib.suppress(Failure, Error):  # One pipeline that cannot be read must not hide the others.
            paths[f"/v1/{name}"] = {"post": _operation(service, name, await service.releases(name), schemas)}
    document: Schema = {
        "openapi": "3.1.0",
        "info": {"title": "gen-ensemble gateway", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas},
    }
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def _operation(service: Service, name: str, releases: dict[str, Release], schemas: dict[str, Schema]) -> Schema:
    """Adds the route's own types to `schemas`."""

    def named(title: str, schema: Schema) -> Schema:
        title = re.sub(r"[^A-Za-z0-9]", "", title)
        while title in schemas:
            title += "_"
        schemas[title] = schema | {"title": title}
        return _reference(title)

    split = service.splits.get(name)
    row = named(f"{name.title()}Row", _row_schema(list(releases.values()), split))
    results = []
    for pipeline, release in releases.items():
        stem = name.title() + (pipeline.title() if split else "")
        model = service.formats.results(release)
        properties = model.schema()["properties"]
        if item := model.item_schema():
            properties = {ITEMS: {"type": "array", "items": named(f"{stem}Item", item)}, **properties}
        if split:
            properties[PIPELINE] = {"type": "string", "const": pipeline}
        results.append(named(f"{stem}Result", object_schema(properties)))
    result = results[0] if len(results) == 1 else {"oneOf": results}

    headers = {header: {"description": text, "schema": {"type": "string"}} for header, text in _HEADERS.items()}
    answered = {"description": "One result for an object, or an array of them for an array.", "headers": headers}
    failed = {status: {"description": text, **_json(_reference("Failure"))} for status, text in _FAILURES.items()}
    return {
        "operationId": name,
        "summary": f"Predict with {name}",
        "parameters": _PAGING if all(release.contract.top_k for release in releases.values()) else [],
        "requestBody": {"required": True, **_json({"oneOf": [row, _array(row) | {"maxItems": MOST_ROWS}]})},
        "responses": {"200": answered | _json({"oneOf": [result, _array(result)]}), **failed},
    }


def _row_schema(releases: list[Release], split: Split | None) -> Schema:
    """A split takes the keys of all its pipelines, since a client cannot know which one will answer."""
    fields = [field for release in reversed(releases) for field in release.contract.inputs]
    required = [field for field in fields if field.default is None]
    merged = {field.name: field for field in (*fields, *required)}
    return RowModel(list(merged.values()), {}, OtherKeys(split.column if split else None)).schema()


def _reference(title: str) -> Schema:
    return {"$ref": f"#/components/schemas/{title}"}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _json(schema: Schema) -> Schema:
    return {"content": {JSON: {"schema": schema}}}
