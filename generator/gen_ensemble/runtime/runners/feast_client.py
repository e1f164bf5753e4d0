"""One kept-alive connection to Feast's feature server, with a deadline on each whole call."""

from __future__ import annotations

import functools
import http.client
import io
import json
import os
import re
import socket
import ssl
import time
import urllib.parse
from typing import Any, Sequence

_PREFIX = "GEN_ENSEMBLE_FEAST_"


class StoreFailure(Exception):
    """The store gave no usable answer."""


class OutOfReach(StoreFailure):
    """The store did not take the question, so the failure says nothing about the table's settings."""


class TimedOut(OutOfReach):
    """Nor will it for those who waited behind this call."""


def variable(setting: str, table: str) -> str:
    return _PREFIX + setting + "_" + re.sub(r"[^A-Z0-9]", "_", table.upper())


def variables(tables: Sequence[str]) -> dict[str, str]:
    """Returns every variable that a server with these live tables reads, each with its setting."""
    return {
        name: setting
        for setting in (("URL", "TOKEN", "CA_FILE") if tables else ())
        for name in (_PREFIX + setting, *(variable(setting, table) for table in tables))
    }


def _setting(name: str, table: str) -> str:
    """Returns the table's own setting, or that of all tables. Compose passes an unset one on as empty."""
    return os.environ.get(variable(name, table)) or os.environ.get(_PREFIX + name) or ""


class _Timed(io.RawIOBase):
    """A socket's timeout is on each read, which a store that drips its answer would never reach."""

    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._connection = connection
        self._deadline = deadline
        # It keeps the socket open for an answer that ends the connection.
        self._file = connection.makefile("rb", buffering=0)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()

    def readinto(self, buffer: Any) -> int | None:
        self._connection.settimeout(_left(self._deadline))
        return self._file.readinto(buffer)


def _response(deadline: float, connection: socket.socket, **options: Any) -> http.client.HTTPResponse:
    return http.client.HTTPResponse(_Timed(connection, deadline), **options)  # type: ignore[arg-type]


def _left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise socket.timeout
    return left


class FeastClient:
    def __init__(self, table: str, url: str, timeout_ms: int) -> None:
        """Nothing can fail here, so that the server loads while the store is down."""
        self._table = table
        self._timeout_ms = timeout_ms
        self._url = _setting("URL", table) or url
        self._headers = {"Content-Type": "application/json"}
        if token := _setting("TOKEN", table).strip():
            self._headers["Authorization"] = f"Bearer {token}"
        self._connection: http.client.HTTPConnection | None = None

    def _open(self) -> http.client.HTTPConnection:
        parts = urllib.parse.urlsplit(self._url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise OutOfReach(f"{variable('URL', self._table)} must be like http://HOST:PORT")
        # The Go server leaves out the statuses unless it is asked for them.
        self._path = parts.path.rstrip("/") + "/get-online-features?status=true"
        if parts.scheme == "http":
            return http.client.HTTPConnection(parts.hostname, parts.port)
        return http.client.HTTPSConnection(parts.hostname, parts.port, context=self._trust())

    def _trust(self) -> ssl.SSLContext:
        """The setting may hold the file's text, for a platform that mounts no files."""
        authority = _setting("CA_FILE", self._table)
        try:
            if "-----BEGIN" in authority:
                return ssl.create_default_context(cadata=authority)
            return ssl.create_default_context(cafile=authority or None)
        except (OSError, TypeError) as error:
            raise OutOfReach(f"its CA file ({_PREFIX}CA_FILE) cannot be read: {error}") from error

    def get(self, request: dict[str, Any]) -> Any:
        body = json.dumps(request).encode()
        deadline = time.monotonic() + self._timeout_ms / 1000
        try:
            status, answer = self._exchange(body, deadline)
        except socket.timeout as error:
            raise TimedOut(f"Feast did not answer within {self._timeout_ms} ms (timeout_ms)") from error
        except (OSError, http.client.HTTPException) as error:
            raise OutOfReach(f"Feast cannot be reached: {str(error) or type(error).__name__}") from error
        except ValueError:  # its text could quote the token
            raise OutOfReach("the port of its URL, or its token, is not valid") from None
        if status != 200:
            kind = OutOfReach if status in (401, 403, 429, 502, 503, 504) else StoreFailure
            raise kind(f"Feast answered HTTP {status}: {' '.join(answer.decode(errors='replace').split())[:300]}")
        try:
            return json.loads(answer)
        except ValueError as error:
            raise StoreFailure("the answer is not JSON, so this is not Feast's feature server") from error

    def _exchange(self, body: bytes, deadline: float) -> tuple[int, bytes]:
        connection = self._connection = self._connection or self._open()
        was_open = connection.sock is not None
        try:
            connection.timeout = _left(deadline)
            if was_open:
                connection.sock.settimeout(connection.timeout)
            connection.response_class = functools.partial(_response, deadline)  # type: ignore[assignment]
            connection.request("POST", self._path, body, self._headers)
            response = connection.getresponse()
            return response.status, response.read()
        except BaseException as error:
            # A late answer on this connection would be taken for the next request's.
            connection.close()
            if was_open and isinstance(error, (ConnectionError, ssl.SSLError)):  # the store closes idle ones
                return self._exchange(body, deadline)
            raise
