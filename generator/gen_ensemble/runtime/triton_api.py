"""The client for Triton's HTTP API. Every HTTP call that gen-ensemble makes to a server goes through it.

This module also runs in the serving image, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import http.client
import json
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, Callable, Collection, Mapping

from gen_ensemble.errors import Error, SpecError

LOOPBACK = "127.0.0.1"
TOKEN_VARIABLE = "GEN_ENSEMBLE_CONTROL_TOKEN"
_TOKEN_HEADER = "gen-ensemble-token"
_PAUSE_SECONDS = 0.05


class Unreachable(Error):
    """The server gave no answer."""

    def __init__(self, reason: str, where: str = "") -> None:
        super().__init__(f"no answer: {reason}", "Check that the server is running, and run this again.", where=where)
        self.reason = reason


class Rejected(Error):
    """The server answered with an error."""

    def __init__(self, status: int, message: str, where: str = "") -> None:
        super().__init__(message, where=where)
        self.status = status
        self.message = message


class LoadFailed(Error):
    def __init__(self, model: str, reason: str, where: str = "") -> None:
        # A Python step's reason ends in its call stack.
        summary = " ".join(reason.partition("\n\nAt:")[0].split())
        super().__init__(f"the server cannot load {model}: {summary}", where=where)


class ControlDisabled(Error):
    """The server takes no orders to load or unload, because it polls or was started without model control."""


@dataclass(frozen=True)
class ModelState:
    """A row of the server's model index. A model that was never loaded has only a name."""

    name: str
    version: str = ""
    state: str = ""
    reason: str = ""

    @property
    def has_failed(self) -> bool:
        return self.state == "UNAVAILABLE" and self.reason != "unloaded"


class TritonApi:
    def __init__(self, url: str, timeout: float, token: str = "") -> None:
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.netloc:
            raise SpecError(f"{url} is not a server's HTTP address", "Give http://HOST:PORT.", where="--url")
        self.url = parts.geturl().rstrip("/")
        self.timeout = timeout
        self._token = token
        # A proxy from the environment would take loopback to mean itself.
        is_local = parts.hostname in (LOOPBACK, "localhost", "::1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))

    def send(self, url: str, body: bytes | None, headers: Mapping[str, str]) -> bytes:
        """Makes one call, which is a POST if it has a body."""
        request = urllib.request.Request(url, body)
        for name, value in headers.items():
            # A redirect must not carry a token to another host.
            request.add_unredirected_header(name, value)
        try:
            with self._opener.open(request, timeout=self.timeout) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            raise Rejected(error.code, error_message(error.code, error.read()), self.url) from error
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(str(error), self.url) from error

    def call(self, route: str, body: bytes | None = None, headers: Mapping[str, str] | None = None) -> Any:
        """Returns the JSON answer of a route such as `v2/models/NAME/config`."""
        return self.parse(self.send(f"{self.url}/{route}", body, headers or {}))

    def parse(self, answer: bytes) -> Any:
        try:
            return json.loads(answer or b"null")
        except ValueError as error:
            raise Rejected(200, f"the answer is not JSON: {answer[:100]!r}", self.url) from error

    def is_live(self) -> bool:
        return self._succeeds("v2/health/live")

    def is_ready(self, model: str = "") -> bool:
        """Tells whether a model is ready, or without one, the whole server."""
        return self._succeeds(f"v2/models/{model}/ready" if model else "v2/health/ready")

    def _succeeds(self, route: str) -> bool:
        try:
            self.call(route)
        except (Rejected, Unreachable):
            return False
        return True

    def config(self, model: str, version: str = "") -> dict[str, Any] | None:
        """Returns None if the model is not loaded, or if a gateway passes only predictions."""
        route = f"v2/models/{model}/versions/{version}/config" if version else f"v2/models/{model}/config"
        config = self._ask(route)
        return config if "platform" in config else None

    def versions(self, model: str) -> list[str]:
        """Returns the versions that answer requests."""
        return list(self._ask(f"v2/models/{model}").get("versions", ()))

    def ready_models(self) -> set[str] | None:
        """Returns None if the server does not tell. It reads the statistics, since the index needs the token."""
        statistics = self._ask("v2/models/stats").get("model_stats")
        return None if statistics is None else {model["name"] for model in statistics}

    def _ask(self, route: str) -> dict[str, Any]:
        """Returns the answer to a question, which is empty if the server declines it."""
        try:
            answer = self.call(route)
        except Rejected as error:
            if is_transient(error):
                raise
            return {}
        return answer if isinstance(answer, dict) else {}

    def try_request(self, model: str, request: bytes) -> Any:
        """Sends a release's sample request, and returns the JSON answer."""
        try:
            return self.call(f"v2/models/{model}/infer", request)
        except Rejected as error:
            raise Error(f"the release fails its own sample request: {error.message}", where=self.url) from error

    def index(self) -> list[ModelState]:
        try:
            rows = self._control("index")
        except Rejected as error:
            remedy = "Give Triton's own HTTP address, or leave out --url."
            raise Error(f"it does not list its models: {error.message}", remedy, where=self.url) from error
        return [ModelState(*(row.get(key, "") for key in ("name", "version", "state", "reason"))) for row in rows]

    def load(self, models: Collection[str]) -> None:
        """Loads the models side by side, and returns once none of them is loading any more."""
        # Unlike an executor's, this pool's threads do not keep a process that was told to stop waiting for a load.
        with ThreadPool(max(len(models), 1)) as pool:
            pool.map(self._load, list(models))

    def _load(self, model: str) -> None:
        try:
            self._control(f"models/{model}/load")
        except Rejected as error:
            raise LoadFailed(model, error.message, self.url) from error

    def unload(self, models: Collection[str]) -> None:
        for model in models:
            self._control(f"models/{model}/unload")

    def _control(self, route: str) -> Any:
        try:
            return self.call(f"v2/repository/{route}", b"{}", {_TOKEN_HEADER: self._token} if self._token else {})
        except Rejected as error:
            # Triton uses these words in its mode `none` too.
            if "not allowed if polling is enabled" in error.message:
                raise ControlDisabled(error.message, where=self.url) from error
            if _TOKEN_HEADER in error.message:
                state = "does not hold its token" if self._token else "is not set here"
                cause = f"the server's model control is closed, and {TOKEN_VARIABLE} {state}"
                raise Error(cause, "Set it to the same secret for the server and here.", where=self.url) from error
            raise


def error_message(status: int, body: bytes) -> str:
    text = body.decode(errors="replace")
    try:
        stated = json.loads(text)["error"]
        # Triton's error is a string, and Google's is an object.
        return stated if isinstance(stated, str) else f"HTTP {status} {stated['message']}"
    except (ValueError, LookupError, TypeError):
        return f"HTTP {status} {text[:300]}".strip()


def is_transient(error: Rejected) -> bool:
    """Tells whether the same call may succeed a moment later."""
    # Triton also calls a version that it has unloaded unavailable.
    return error.status in (429, 502, 503, 504) and "unknown model" not in error.message


def parameter(config: Mapping[str, Any], name: str) -> str:
    """Reads a parameter of a model's config, as the server shows it."""
    return str(config.get("parameters", {}).get(name, {}).get("string_value", ""))


def control_token() -> str:
    # A secret that comes from a file usually ends in a line break.
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise SpecError(f"{TOKEN_VARIABLE} cannot be sent in a header", "Use printable ASCII without spaces.")
    return token


def restricting_flags(token: str) -> list[str]:
    """Returns the server's flags that close model control to anyone without the token."""
    rule = f"model-repository:{_TOKEN_HEADER}={token}"
    return [f"--http-restricted-api={rule}", f"--grpc-restricted-protocol={rule}"] if token else []


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Tells whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE_SECONDS)
    return True
