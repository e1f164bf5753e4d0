"""What the gateway asks of pipelines, wherever they run, and those that run on a server."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from gen_ensemble.data.contract import Contract
from gen_ensemble.errors import Error, suggest
from gen_ensemble.runtime.client import ENTRY, Client, Release
from gen_ensemble.runtime.remote import Calling, NoAnswer, Remote
from gen_ensemble.runtime.scoring import Send
from gen_ensemble.tools.gateway.failures import Failure

T = TypeVar("T")

# A server takes longer than this to start again.
_CHECK_SECONDS = 0.5
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


class Served(Protocol):
    @property
    def release(self) -> Release:
        """The one that was served when it was last looked at."""

    def refresh(self) -> Release: ...

    def run(self, job: Callable[[Contract, Send], T]) -> tuple[T, Release]:
        """Runs a job that sends requests. One release answers them all."""


class Pipelines(Protocol):
    def names(self) -> list[str]:
        """Returns those that are ready."""

    def get(self, name: str) -> Served:
        """Raises a `Failure` if there is none of that name."""


class ServerPipelines:
    """The pipelines of a Triton server. It asks nothing until a request needs it, so either may start first."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._calling = Calling(timeout, attempts=2, keeps_alive=True)
        self._server = Remote(url, "", calling=self._calling)
        self._clients: dict[str, Client] = {}
        self._checked_at: dict[str, float] = {}

    def names(self) -> list[str]:
        models = self._server.models()
        if models is None:  # It does not list its models, so only those that have been asked for are known.
            return sorted(self._clients)
        return sorted(model.removesuffix(ENTRY) for model in models if model.endswith(ENTRY))

    def get(self, name: str) -> Client:
        if name not in self._clients:
            self._clients[name] = self._connect(name)
        elif time.monotonic() - self._checked_at.get(name, 0) > _CHECK_SECONDS:
            self._check(name)
        return self._clients[name]

    def _check(self, name: str) -> None:
        """A response tells of a new release. It does not tell of another build under the same number."""
        try:
            self._clients[name].refresh()
        except NoAnswer:
            raise
        except Error as error:
            if name not in self.names():
                raise Failure(503, "the model server does not have this pipeline ready; try again") from error
        else:
            self._checked_at[name] = time.monotonic()

    def _connect(self, name: str) -> Client:
        models = self._server.models()
        if models is not None and not any(model.endswith(ENTRY) for model in models):
            raise Failure(503, "the model server has no pipeline ready; try again")
        if not NAME.fullmatch(name) or (models is not None and name + ENTRY not in models):
            raise no_such_pipeline(name, self.names())
        try:
            return Client(self._url, name + ENTRY, self._calling)
        except NoAnswer:
            raise
        except Error as error:
            raise Failure(503 if models else 404, error.problems[0].cause) from error


def no_such_pipeline(name: str, names: list[str]) -> Failure:
    return Failure(404, f"there is no such pipeline. {suggest(name[:100], names)}".strip(), ["path", "name"])
