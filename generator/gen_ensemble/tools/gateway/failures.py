"""The answers to requests that fail. All have the shape of FastAPI's own validation errors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from gen_ensemble.errors import Error, Refused
from gen_ensemble.runtime.remote import NoAnswer

JSON = "application/json"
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

    @classmethod
    def of(cls, error: Error) -> Failure:
        """A client learns the cause, but not where the server or the repository is."""
        causes = "; ".join(problem.cause for problem in error.shown)
        if isinstance(error, Refused):
            return cls(422, causes, ["body"])
        if isinstance(error, NoAnswer):
            return cls(503, "the model server does not answer; try again")
        return cls(502, causes)

    def response(self) -> Response:
        return Response(to_json({"detail": self.details}), self.status, _HEADERS.get(self.status), JSON)
