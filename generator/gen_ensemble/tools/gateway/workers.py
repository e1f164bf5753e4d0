"""Bounds how many requests the gateway holds and for how long, and runs their heavy work in threads."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from starlette.types import Receive, Scope

from gen_ensemble.tools.gateway.deadlines import Deadlines, Overdue
from gen_ensemble.tools.gateway.failures import Failure

T = TypeVar("T")

# This many requests run at a time, in threads or on the server. The others wait.
RUNNING_REQUESTS = 32
_MOST_ARRIVING_BODIES = 64


@dataclass(frozen=True)
class Limits:
    # The seconds in which a request's body must arrive, and again those in which it is answered.
    timeout: float
    body_bytes: int
    # How many requests may run or wait. One more is turned away at once.
    requests: int


class Workers:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._pool = ThreadPoolExecutor(RUNNING_REQUESTS, "gateway")
        self._aside = ThreadPoolExecutor(2, "gateway-health")
        # Bodies are bounded by their bytes, so that slow clients cannot take the places of requests.
        self._arriving_bytes = 0
        self._request_count = 0
        self._deadlines = Deadlines(limits.timeout)

    async def read_body(self, scope: Scope, receive: Receive) -> bytes:
        self._require_size(int(dict(scope["headers"]).get(b"content-length", 0)))
        try:
            return await self._deadlines.limit(self._receive_body(receive))
        except Overdue as error:
            raise Failure(408, f"the body did not arrive within {self.limits.timeout:g} seconds") from error

    async def _receive_body(self, receive: Receive) -> bytes:
        chunks = []
        size = 0
        try:
            while (message := await receive())["type"] == "http.request":
                chunks.append(message["body"])
                size += len(message["body"])
                self._arriving_bytes += len(message["body"])
                self._require_size(size)
                if not message["more_body"]:
                    return b"".join(chunks)
                if self._arriving_bytes > _MOST_ARRIVING_BODIES * self.limits.body_bytes:
                    raise Failure(503, "too many large bodies are arriving at once; try again")
        finally:
            self._arriving_bytes -= size
        raise Failure(408, "the client left before the body had arrived")

    def _require_size(self, size: int) -> None:
        if size > self.limits.body_bytes:
            raise Failure(413, f"a body may have {self.limits.body_bytes:,} bytes; send fewer rows", ["body"])

    async def admit(self, answer: Callable[[], Awaitable[T]]) -> T:
        """Answers a request within the time limit, if there is room for it."""
        if self._request_count >= self.limits.requests:
            raise Failure(503, f"the gateway already has {self.limits.requests} requests; try again")
        self._request_count += 1
        try:
            return await self.in_time(answer())
        finally:
            self._request_count -= 1

    async def in_time(self, answer: Awaitable[T]) -> T:
        try:
            return await self._deadlines.limit(answer)
        except Overdue as error:
            raise Failure(504, f"the pipeline did not answer within {self.limits.timeout:g} seconds") from error

    def refuse_if_late(self, queued_at: float) -> None:
        """Under overload every request would get its turn just before its time was up, and none would be answered."""
        if time.monotonic() - queued_at > self.limits.timeout / 2:
            raise Failure(503, "the requests before this one took too long; try again")

    def in_turn(self, prediction: Callable[[], T]) -> asyncio.Future[T]:
        """Runs a prediction in a thread, unless it has to wait too long for one."""
        queued_at = time.monotonic()

        def predict() -> T:
            self.refuse_if_late(queued_at)
            return prediction()

        return self.in_thread(predict)

    def in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Work that has not begun when its request times out is dropped, so a stuck server cannot pile it up."""
        return asyncio.wrap_future(self._pool.submit(work))

    def aside(self, check: Callable[[], T]) -> asyncio.Future[T]:
        """Runs a short check that must not wait behind the requests."""
        return asyncio.wrap_future(self._aside.submit(check))

    def close(self) -> None:
        for pool in (self._pool, self._aside):
            pool.shutdown(wait=False, cancel_futures=True)
