"""Posts requests to a Triton server from the event loop, over connections that stay open.

Handing a request to a thread, or to a general HTTP client, takes longer than the server's own overhead.
"""

from __future__ import annotations

import asyncio
import ssl
import time
import urllib.parse
from collections.abc import Callable
from typing import Any, NamedTuple

import httptools

from gen_ensemble.runtime.wire import HEADER_LENGTH
from gen_ensemble.tools.gateway.workers import RUNNING_REQUESTS, Workers

_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
# A reply that is so many timeouts late is taken to be lost, with its connection.
_TIMEOUTS_UNTIL_LOST = 4


class Reply(NamedTuple):
    status: int
    body: bytes
    # How many of the body's bytes are JSON, if the server says.
    header_length: int | None


class Connections:
    def __init__(self, url: str, workers: Workers) -> None:
        self._workers = workers
        parts = urllib.parse.urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if self._tls else 80)
        self._head = (
            f"POST {parts.path} HTTP/1.1\r\nHost: {parts.netloc}\r\nContent-Type: application/octet-stream\r\n".encode()
        )
        self._idle: list[_Connection] = []
        self._places = asyncio.Semaphore(RUNNING_REQUESTS)

    async def post(self, body: bytes, header_length: int) -> Reply:
        """Raises an `OSError` if the server gives no whole reply."""
        lengths = b"%b: %d\r\nContent-Length: %d\r\n\r\n" % (_HEADER_LENGTH, header_length, len(body))
        queued_at = time.monotonic()
        await self._places.acquire()
        abandoned = None
        try:
            self._workers.refuse_if_late(queued_at)
            connection = self._take_idle() or await self._connect()
            try:
                reply = await connection.send(self._head + lengths + body)
            except asyncio.CancelledError:
                abandoned = connection
                raise
        finally:
            if abandoned:
                # The server runs a request even if nobody waits for it. A free place would only lengthen its queue.
                abandoned.drain(self._workers.limits.timeout * _TIMEOUTS_UNTIL_LOST, self._places.release)
            else:
                self._places.release()
        self._idle.append(connection)
        return reply

    def _take_idle(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing():
                return connection
        return None

    async def _connect(self) -> _Connection:
        _, connection = await asyncio.get_running_loop().create_connection(
            _Connection, self._host, self._port, ssl=self._tls
        )
        return connection


class _Connection(asyncio.Protocol):
    """It carries one request at a time. The parser calls the methods that begin with `on_`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[Reply] | None = None
        self._closed: asyncio.Future[None] = self._loop.create_future()
        self._chunks: list[bytes] = []
        self._header_length: int | None = None

    def send(self, message: bytes) -> asyncio.Future[Reply]:
        self._reply = self._loop.create_future()
        self._chunks = []
        self._header_length = None
        self.transport.write(message)
        return self._reply

    def drain(self, seconds: float, then: Callable[[], None]) -> None:
        """Closes once the reply that nobody awaits has come, or after so many seconds."""
        if self._reply and not self._reply.cancelled():  # It has come already.
            self.transport.close()
        timer = self._loop.call_later(seconds, self.transport.abort)
        self._closed.add_done_callback(lambda _: timer.cancel())
        self._closed.add_done_callback(lambda _: then())

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._closed.set_result(None)
        if self._reply and not self._reply.done():
            self._reply.set_exception(ConnectionError("the server closed the connection"))

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == _HEADER_LENGTH:
            self._header_length = int(value)

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        is_awaited = False
        if self._reply and not self._reply.done():
            self._reply.set_result(Reply(self._parser.get_status_code(), b"".join(self._chunks), self._header_length))
            is_awaited = True
        self._chunks = []
        if not (is_awaited and self._parser.should_keep_alive()):
            self.transport.close()
