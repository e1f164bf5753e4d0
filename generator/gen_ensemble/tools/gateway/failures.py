"""The answers to requests that fail. All have the shape of FastAPI's own validation errors."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from gen_ensemble.errors import Error, Refused
from gen_ensemble.runtime.remote import NoAnswer

JSON = "application/json"
_log = logging.getLogger(__name__)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_TYPES = {
    401: "unauthorized",
    404: "not_found",
    405: "method_not_allowed",
    408: "slow_body",
    413: "too_large",
    422: "invalid",
    500: "fault",
    502: "pipeline_failed",
    503: "unavailable",
    504: "timeout",
}


class Failure(Exception):
    def __init__(self, status: int, message: str, location: Sequence[str | int] = ()) -> None:
        super().__init__(message)
        self.status = status
        self.details: list[dict[str, Any]] = [
            {"loc": list(location), "msg": message, "type": _TYPES.get(status, "invalid")}
        ]

    def response(self) -> Response:
        return Response(to_json({"detail": self.details}), self.status, _HEADERS.get(self.status), JSON)


def failure_of(error: Exception) -> Failure:
    """A client learns the cause, but not where the server or the repository is."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, NoAnswer):
        return Failure(503, "the model server does not answer; try again")
    if isinstance(error, Error):
        causes = "; ".join(problem.cause for problem in error.shown)
        return Failure(422, causes, ["body"]) if isinstance(error, Refused) else Failure(502, causes)
    if isinstance(error, HTTPException):
        return Failure(error.status_code, f"{error.detail}. POST rows to /v1/NAME; /openapi.json lists the names")
    _log.warning("A request failed unexpectedly: %s: %s", type(error).__name__, error)
    return Failure(500, "this is a fault in gen-ensemble; the gateway's own output has more")
