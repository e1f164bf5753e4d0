"""Runs requests in threads, within limits on how many may wait and for how long."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from gen_ensemble.errors import Error
from gen_ensemble.tools.gateway.failures import Failure

T = TypeVar("T")

_MOST_ARRIVING_BODIES = 64


@dataclass(frozen=True)
class Limits:
    # The seconds in which a request's body must arrive, and again those in which it is answered.
    timeout: float
    body_bytes: int
    # How many requests may run or wait. One more is turned away at once.
    requests: int
    threads: int = 32


class Workers:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._pool = ThreadPoolExecutor(limits.threads, "gateway")
        self._aside = ThreadPoolExecutor(2, "gateway-health")
        # Bodies are bounded by their bytes, so that slow clients cannot take the places of requests.
        self._arriving_bytes = 0
        self._places = threading.Semaphore(limits.requests)

    async def read_body(self, request: Request) -> bytes:
        too_large = Failure(413, f"a body may have {self.limits.body_bytes:,} bytes; send fewer rows", ["body"])
        if int(request.headers.get("content-length", 0)) > self.limits.body_bytes:
            raise too_large

        body = bytearray()

        async def read() -> bytes:
            async for chunk in request.stream():
                body.extend(chunk)
                self._arriving_bytes += len(chunk)
                if len(body) > self.limits.body_bytes:
                    raise too_large
                if self._arriving_bytes > _MOST_ARRIVING_BODIES * self.limits.body_bytes:
                    raise Failure(503, "too many large bodies are arriving at once; try again")
            return bytes(body)

        try:
            return await asyncio.wait_for(read(), self.limits.timeout)
        except (asyncio.TimeoutError, ClientDisconnect) as error:
            raise Failure(408, f"the body did not arrive within {self.limits.timeout:g} seconds") from error
        finally:
            self._arriving_bytes -= len(body)

    async def run(self, work: Callable[[], T]) -> T:
        """Work that has timed out keeps its place until it ends, so a stuck server cannot pile up threads or bodies."""
        if not self._places.acquire(blocking=False):
            raise Failure(503, f"the gateway already has {self.limits.requests} requests; try again")
        future = self._pool.submit(work)
        future.add_done_callback(lambda _: self._places.release())
        return await self._result(future)

    async def run_aside(self, work: Callable[[], T]) -> T:
        """Runs a short check that must not wait behind the requests."""
        return await self._result(self._aside.submit(work))

    async def _result(self, future: Future[T]) -> T:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), self.limits.timeout)
        except asyncio.TimeoutError as error:
            raise Failure(504, f"the pipeline did not answer within {self.limits.timeout:g} seconds") from error
        except Error as error:
            raise Failure.of(error) from error

    def close(self) -> None:
        for pool in (self._pool, self._aside):
            pool.shutdown(wait=False, cancel_futures=True)
