"""What the gateway asks of pipelines, whether they run on a server or in its own process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

from gen_ensemble.data.contract import Contract
from gen_ensemble.errors import suggest
from gen_ensemble.runtime.client import Release
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.scoring import Send
from gen_ensemble.tools.gateway.failures import Failure

T = TypeVar("T")


class ServedPipeline(Protocol):
    """The methods that are not `async` block, and so belong in a thread."""

    @property
    def release(self) -> Release:
        """The one that was served when it was last looked at."""

    def refresh(self) -> Release: ...

    def run(self, job: Callable[[Contract, Send], T]) -> tuple[T, Release]:
        """Runs a job that sends requests. One release answers them all."""

    async def try_request(self, request: Tensors, release: Release) -> Tensors | None:
        """Returns None if trying again may help, as with another release or fewer rows. `run` does that."""


class Pipelines(Protocol):
    def names(self) -> list[str]:
        """Returns those that are ready. It blocks."""

    async def get(self, name: str) -> ServedPipeline:
        """Raises a `Failure` if there is none of that name."""


def no_such_pipeline(name: str, names: list[str]) -> Failure:
    return Failure(404, f"there is no such pipeline. {suggest(name[:100], names)}".strip(), ["path", "name"])
