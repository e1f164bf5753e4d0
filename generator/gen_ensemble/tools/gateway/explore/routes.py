"""The page's routes: its files, what it shows of a pipeline, and the answers to its requests."""

from __future__ import annotations

import contextlib
import ipaddress
import json
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from gen_ensemble.repository.manifest import MANIFEST
from gen_ensemble.tools.gateway.explore import answers, form
from gen_ensemble.tools.gateway.explore.diagrams import diagrams
from gen_ensemble.tools.gateway.failures import JSON, Failure, failure_of
from gen_ensemble.tools.gateway.local import Loaded, LocalPipelines
from gen_ensemble.tools.gateway.rows import RowModel, as_table
from gen_ensemble.tools.gateway.workers import Workers

PAGE = "/explore/"
# Each user costs a pass over the whole catalogue.
_MOST_USERS = 50
_MOST_ITEMS = 10
_BUILD_DIGITS = 12
_STATIC = Path(__file__).with_name("static")
# Python's own table of these comes from the operating system, and a browser refuses a script of the wrong type.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_Handler = Callable[[Request], Awaitable[Response]]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def add_page(app: FastAPI, pipelines: LocalPipelines, workers: Workers, url: str | None, loopback_only: bool) -> None:
    """`url` is the server that answers /v1, if any. `loopback_only` refuses a request that names another host."""
    files = {path.name: path.read_bytes() for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}

    def origin(loaded: Loaded) -> str:
        build = f"Build {loaded.release.build[:_BUILD_DIGITS] or 'without an id'}, release {loaded.release.number}"
        return f"{build}, run in the gateway. The server behind /v1 may have another." if url else build

    async def to_page(request: Request) -> Response:
        # It is relative, so that it also works behind a proxy that adds a prefix.
        return RedirectResponse(PAGE.lstrip("/"))

    async def file(request: Request) -> Response:
        name = request.path_params.get("file", "index.html")
        if name not in files:
            raise Failure(404, "the page has no such file")
        return Response(files[name], media_type=_MEDIA_TYPES[Path(name).suffix])

    async def names(request: Request) -> Response:
        return Response(to_json(pipelines.names()), media_type=JSON)

    async def pipeline(request: Request) -> Response:
        name = request.path_params["name"]
        loaded = await pipelines.get(name)
        body = await workers.read_body(request.scope, request.receive) if request.method == "POST" else None

        def work() -> bytes:
            with _unchanged(loaded):
                found = (
                    _describe(loaded) if body is None else _answer(loaded, body, request.query_params.getlist("item"))
                )
            return to_json({"name": name, "origin": origin(loaded), **found})

        return Response(await workers.admit(lambda: workers.in_thread(work)), media_type=JSON)

    app.add_route("/", _guarded(to_page, loopback_only))
    app.add_route(PAGE.rstrip("/"), _guarded(to_page, loopback_only))
    app.add_route(PAGE, _guarded(file, loopback_only))
    app.add_route(PAGE + "pipelines", _guarded(names, loopback_only))
    app.add_route(PAGE + "pipelines/{name}", _guarded(pipeline, loopback_only), ["GET", "POST"])
    app.add_route(PAGE + "{file}", _guarded(file, loopback_only))


def _guarded(handler: _Handler, loopback_only: bool) -> _Handler:
    async def guarded(request: Request) -> Response:
        try:
            # Any site can point its own name at 127.0.0.1, and a browser would then let it read these answers.
            if loopback_only and not is_loopback(_host_name(request.headers.get("host", ""))):
                raise Failure(403, "open this page as localhost or 127.0.0.1", ["header", "host"])
            response = await handler(request)
        except Exception as error:
            response = failure_of(error).response()
        response.headers.update(_HEADERS)
        return response

    return guarded


def _host_name(header: str) -> str:
    name, _, port = header.rpartition(":")
    return (name if port.isdigit() else header).removeprefix("[").removesuffix("]").lower()


@contextlib.contextmanager
def _unchanged(loaded: Loaded) -> Iterator[None]:
    """Explanations read files when first asked, and those of a newer build would not fit the loaded steps."""
    try:
        yield
    finally:
        manifest = loaded.pipeline.repository / MANIFEST
        if not manifest.is_file() or json.loads(manifest.read_bytes()).get("build", "") != loaded.release.build:
            raise Failure(503, "the repository has changed, and the new build is not loaded yet; try again")


def _describe(loaded: Loaded) -> dict[str, Any]:
    repository = loaded.pipeline.repository
    contract = loaded.release.contract
    return {
        "fields": form.fields(contract),
        "samples": form.samples(repository, contract),
        "item": contract.item or ("Row number, from 0" if contract.top_k == "rows" else "Item id"),
        "known_items": form.known_items(repository),
        "diagrams": diagrams(repository),
    }


def _answer(loaded: Loaded, body: bytes, items: list[str]) -> dict[str, Any]:
    contract = loaded.release.contract
    rows, _ = RowModel(contract.inputs, contract.packaged).parse(body)
    if not rows:
        raise Failure(422, "Give at least one row", ["body"])
    if answers.count_users(rows, contract) > _MOST_USERS:
        raise Failure(422, f"The page shows at most {_MOST_USERS} results at a time, so give fewer rows", ["body"])
    if len(items) > _MOST_ITEMS:
        raise Failure(422, f"Ask about at most {_MOST_ITEMS} items", ["query", "item"])
    return {"users": answers.answer(loaded.pipeline, as_table(rows, contract.inputs), items)}
