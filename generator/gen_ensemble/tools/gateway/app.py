"""The gateway's routes."""

from __future__ import annotations

import hmac
import logging
import re
import time
import uuid

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gen_ensemble.tools.gateway.failures import JSON, Failure
from gen_ensemble.tools.gateway.log import ServedLog, lines_of
from gen_ensemble.tools.gateway.metrics import Metrics
from gen_ensemble.tools.gateway.openapi import describe
from gen_ensemble.tools.gateway.service import Answer, Paging, Progress, Service
from gen_ensemble.tools.gateway.workers import Workers

KEY_VARIABLE = "GEN_ENSEMBLE_API_KEY"
_HEALTH = "/healthz"
_log = logging.getLogger(__name__)


def create_app(service: Service, workers: Workers, metrics: Metrics, log: ServedLog | None, api_key: str) -> FastAPI:
    # FastAPI's own schema is fixed at the start, and its pages load scripts from other hosts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    async def predict(request: Request) -> Response:
        started = time.perf_counter()
        request_id = uuid.uuid4().hex
        name = request.path_params["name"]
        progress = Progress()

        def work(body: bytes, paging: Paging) -> tuple[Answer, bytes, list[bytes]]:
            answer = service.answer(name, body, paging, progress)
            lines = [line for part in answer.parts for line in lines_of(part, request_id, paging.offset)] if log else []
            return answer, to_json(answer.body), lines

        try:
            paging = _paging(request)
            body = await workers.read_body(request)
            answer, text, lines = await workers.run(lambda: work(body, paging))
        except Exception as error:
            response = failure_of(error).response()
            reached = [(progress.pipeline, progress.release)]
        else:
            reached = [(part.pipeline, str(part.release.number)) for part in answer.parts]
            response = Response(text, media_type=JSON)
            response.headers["X-Pipeline"] = ", ".join(pipeline for pipeline, _ in reached)
            response.headers["X-Release"] = ", ".join(release for _, release in reached)
            for part in answer.parts:
                metrics.count_results(part)
            if log and lines:
                log.add(name, lines)
        response.headers["X-Request-Id"] = request_id
        for pipeline, release in reached:
            metrics.count_request(pipeline, release, response.status_code, time.perf_counter() - started)
        return response

    async def openapi(request: Request) -> Response:
        return Response(to_json(await workers.run(lambda: describe(service, bool(api_key)))), media_type=JSON)

    async def health(request: Request) -> Response:
        # A full gateway is still healthy, and taking it out of service would only fill the others.
        if not await workers.run_aside(service.pipelines.names):
            raise Failure(503, "the model server has no pipeline ready")
        return Response(b'{"status":"ok"}', media_type=JSON)

    async def show_metrics(request: Request) -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def on_error(request: Request, error: Exception) -> Response:
        response = failure_of(error).response()
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    app.add_route("/v1/{name}", predict, ["POST"])
    app.add_route("/openapi.json", openapi)
    app.add_route("/metrics", show_metrics)
    app.add_route(_HEALTH, health)
    app.add_exception_handler(Failure, on_error)
    app.add_exception_handler(HTTPException, on_error)
    if api_key:
        app.add_middleware(_RequireKey, key=api_key)
    return app


def failure_of(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, HTTPException):
        return Failure(error.status_code, f"{error.detail}. POST rows to /v1/NAME; /openapi.json lists the names")
    _log.warning("A request failed unexpectedly: %s: %s", type(error).__name__, error)
    return Failure(500, "this is a fault in gen-ensemble; the gateway's own output has more")


def _paging(request: Request) -> Paging:
    numbers = {}
    for name, text in request.query_params.multi_items() if request.scope["query_string"] else ():
        if name not in ("limit", "offset") or name in numbers:
            raise Failure(422, "The parameters are `limit` and `offset`, once each", ["query", name])
        if not re.fullmatch(r"[0-9]{1,100}", text):
            raise Failure(422, "Input should be a whole number from 0 on", ["query", name])
        numbers[name] = int(text)
    return Paging(**numbers)


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] != "lifespan" and scope["path"] != _HEALTH:
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode("latin-1"), self._key):
                answer = Failure(401, "send the API key as `Authorization: Bearer KEY`").response()
        await answer(scope, receive, send)
