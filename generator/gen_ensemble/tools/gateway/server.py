"""Pipelines that run on a Triton server."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time

from gen_ensemble.errors import Error, TooLarge
from gen_ensemble.runtime import wire
from gen_ensemble.runtime.client import ENTRY, Client, Release
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.remote import Calling, NoAnswer, Remote
from gen_ensemble.runtime.triton_api import Rejected, error_message, is_transient
from gen_ensemble.spec.schema import PIPELINE_NAME
from gen_ensemble.tools.gateway.connections import Connections
from gen_ensemble.tools.gateway.failures import Failure
from gen_ensemble.tools.gateway.pipelines import no_such_pipeline
from gen_ensemble.tools.gateway.workers import Workers

# A response tells of a new release, but not of another build under the same number. A server takes longer than this
# to start again with one, so no request is sent on older knowledge.
_TRUSTED_SECONDS = 0.5


class ServerPipeline(Client):
    def __init__(self, url: str, entry: str, calling: Calling, workers: Workers) -> None:
        self._workers = workers
        self.checked_at = time.monotonic()
        self.check: asyncio.Future[None] | None = None
        super().__init__(url, entry, calling)
        self._connections = Connections(self._remote.url, workers) if self._remote.is_plain_http else None

    async def try_request(self, request: Tensors, release: Release) -> Tensors | None:
        if not self._connections:
            return None
        try:
            reply = await self._connections.post(*wire.encode_request(request))
            if reply.status != 200:
                await self._raise_if_final(Rejected(reply.status, error_message(reply.status, reply.body)), release)
                return None
            response, version = wire.decode_response(reply.body, reply.header_length)
        except (OSError, wire.Malformed):
            return None
        return response if version in ("", str(release.number)) else None

    async def _raise_if_final(self, rejection: Rejected, release: Release) -> None:
        """Sending a failed request again would double the load on a feature store that is already failing."""
        error = self._remote.failure(rejection)
        if is_transient(rejection) or isinstance(error, TooLarge) or "unknown model" in rejection.message:
            return
        with contextlib.suppress(Error):
            await self._workers.in_thread(self.refresh)
        if self.release is release:
            raise error


class ServerPipelines:
    """It asks the server nothing until a request needs it, so either may start first."""

    def __init__(self, url: str, workers: Workers) -> None:
        self._url = url
        self._workers = workers
        self._calling = Calling(workers.limits.timeout, attempts=2, keeps_alive=True)
        self._server = Remote(url, "", calling=self._calling)
        self._pipelines: dict[str, ServerPipeline] = {}

    def names(self) -> list[str]:
        models = self._server.models()
        if models is None:  # It does not list its models, so only those that have been asked for are known.
            return sorted(self._pipelines)
        return sorted(model.removesuffix(ENTRY) for model in models if model.endswith(ENTRY))

    async def get(self, name: str) -> ServerPipeline:
        if name not in self._pipelines:
            connected = await self._workers.in_thread(lambda: self._connect(name))
            return self._pipelines.setdefault(name, connected)
        pipeline = self._pipelines[name]
        age = time.monotonic() - pipeline.checked_at
        # The check starts early, so that under steady traffic no request waits for it.
        if age > _TRUSTED_SECONDS / 2:
            if pipeline.check is None or pipeline.check.done():
                pipeline.check = self._workers.aside(lambda: self._check(name, pipeline))
                # A failure that no request waits for is not worth a warning.
                pipeline.check.add_done_callback(lambda check: check.cancelled() or check.exception())
            if age > _TRUSTED_SECONDS:
                await asyncio.shield(pipeline.check)
        return pipeline

    def _check(self, name: str, pipeline: ServerPipeline) -> None:
        try:
            pipeline.refresh()
        except NoAnswer:
            raise
        except Error as error:
            if name not in self.names():
                raise Failure(503, "the model server does not have this pipeline ready; try again") from error
        else:
            pipeline.checked_at = time.monotonic()

    def _connect(self, name: str) -> ServerPipeline:
        models = self._server.models()
        if models is not None and not any(model.endswith(ENTRY) for model in models):
            raise Failure(503, "the model server has no pipeline ready; try again")
        if not re.fullmatch(PIPELINE_NAME, name) or (models is not None and name + ENTRY not in models):
            raise no_such_pipeline(name, self.names())
        try:
            return ServerPipeline(self._url, name + ENTRY, self._calling, self._workers)
        except NoAnswer:
            raise
        except Error as error:
            raise Failure(503 if models else 404, error.problems[0].cause) from error
