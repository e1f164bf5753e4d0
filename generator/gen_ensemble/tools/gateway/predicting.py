"""The route `POST /v1/NAME`."""

from __future__ import annotations

import os
import re
import time
import urllib.parse
from collections.abc import Callable
from typing import TypeVar

from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from gen_ensemble.tools.gateway.failures import JSON, Failure, failure_of
from gen_ensemble.tools.gateway.log import ServedLog, lines_of
from gen_ensemble.tools.gateway.metrics import Metrics
from gen_ensemble.tools.gateway.service import GatewayAnswer, Paging, Reached, Service

T = TypeVar("T")

PREFIX = "/v1/"
_CONTENT_TYPE = (b"content-type", JSON.encode())
_ALL_ITEMS = Paging()


class PredictRoute:
    """It is a bare ASGI application, since a framework's request and response objects would double its time."""

    def __init__(self, service: Service, metrics: Metrics, log: ServedLog | None) -> None:
        self._service = service
        self._workers = service.workers
        self._metrics = metrics
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        request_id = os.urandom(16).hex()
        name = scope["path"].removeprefix(PREFIX)
        reached = Reached()
        try:
            paging = _paging(scope["query_string"]) if scope["query_string"] else _ALL_ITEMS
            body = await self._workers.read_body(scope, receive)
            answer = await self._workers.admit(lambda: self._service.answer(name, body, paging, reached))
            text = await self._write(answer, lambda: to_json(answer.body))
        except Exception as error:
            response = failure_of(error).response()
            response.headers["X-Request-Id"] = request_id
            await response(scope, receive, send)
            seconds = time.perf_counter() - started
            self._metrics.count_request(reached.pipeline, reached.release, response.status_code, seconds)
            return

        headers = [
            _CONTENT_TYPE,
            (b"content-length", b"%d" % len(text)),
            (b"x-pipeline", ", ".join([portion.pipeline for portion in answer.portions]).encode()),
            (b"x-release", b", ".join([b"%d" % portion.release.number for portion in answer.portions])),
            (b"x-request-id", request_id.encode()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text})
        # The client does not wait for what follows.
        seconds = time.perf_counter() - started
        for portion in answer.portions:
            self._metrics.count_answer(portion, seconds)
        if self._log and answer.portions:
            self._log.add(name, await self._write(answer, lambda: _log_lines(answer, request_id, paging)))

    async def _write(self, answer: GatewayAnswer, write: Callable[[], T]) -> T:
        return write() if answer.is_small else await self._workers.in_thread(write)


def _log_lines(answer: GatewayAnswer, request_id: str, paging: Paging) -> list[bytes]:
    return [line for portion in answer.portions for line in lines_of(portion, request_id, paging.offset)]


def _paging(query: bytes) -> Paging:
    numbers = {}
    for name, text in urllib.parse.parse_qsl(query.decode("latin-1"), keep_blank_values=True):
        if name not in ("limit", "offset") or name in numbers:
            raise Failure(422, "The parameters are `limit` and `offset`, once each", ["query", name])
        if not re.fullmatch(r"[0-9]{1,100}", text):
            raise Failure(422, "Input should be a whole number from 0 on", ["query", name])
        numbers[name] = int(text)
    return Paging(**numbers)
