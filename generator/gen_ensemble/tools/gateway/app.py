"""The gateway's routes, and what guards them."""

from __future__ import annotations

import hmac

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gen_ensemble.errors import Error
from gen_ensemble.tools.gateway.failures import JSON, Failure, failure_of
from gen_ensemble.tools.gateway.log import ServedLog
from gen_ensemble.tools.gateway.metrics import Metrics
from gen_ensemble.tools.gateway.openapi import describe
from gen_ensemble.tools.gateway.predicting import PREFIX, PredictRoute
from gen_ensemble.tools.gateway.service import Service

KEY_VARIABLE = "GEN_ENSEMBLE_API_KEY"
_HEALTH = "/healthz"


class Gateway:
    """The ASGI application. It checks the API key, and hands a prediction to its route past FastAPI's middleware."""

    def __init__(self, service: Service, metrics: Metrics, log: ServedLog | None, api_key: str) -> None:
        self._key = api_key.encode()
        self._predict = PredictRoute(service, metrics, log)
        self.routes = _routes(service, metrics, needs_key=bool(api_key))
        # FastAPI then knows the path, and answers the other methods.
        self.routes.add_route(PREFIX + "{name}", self._predict, ["POST"])  # type: ignore[arg-type]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp
        if self._key and scope["path"] != _HEALTH and not self._has_key(scope):
            answer = Failure(401, "send the API key as `Authorization: Bearer KEY`").response()
        elif scope["method"] == "POST" and scope["path"].startswith(PREFIX):
            answer = self._predict
        else:
            answer = self.routes
        await answer(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode("latin-1"), self._key)


def _routes(service: Service, metrics: Metrics, needs_key: bool) -> FastAPI:
    # FastAPI's own schema is fixed at the start, and its pages load scripts from other hosts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    workers = service.workers

    async def openapi(request: Request) -> Response:
        return Response(to_json(await workers.admit(lambda: describe(service, needs_key))), media_type=JSON)

    async def health(request: Request) -> Response:
        # A full gateway is still healthy, and taking it out of service would only fill the others.
        if not await workers.in_time(workers.aside(service.pipelines.names)):
            raise Failure(503, "the model server has no pipeline ready")
        return Response(b'{"status":"ok"}', media_type=JSON)

    async def show_metrics(request: Request) -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def on_error(request: Request, error: Exception) -> Response:
        response = failure_of(error).response()
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    app.add_route("/openapi.json", openapi)
    app.add_route("/metrics", show_metrics)
    app.add_route(_HEALTH, health)
    for kind in (Failure, Error, HTTPException):
        app.add_exception_handler(kind, on_error)
    return app
