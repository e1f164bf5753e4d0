"""Calls Vertex AI through Google's generated clients, with bounded retries and waits."""

from __future__ import annotations

import importlib
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from google.protobuf.json_format import ParseError

from gen_ensemble.deploy.vertex_plan import VertexOptions, is_loopback
from gen_ensemble.errors import Error

log = logging.getLogger(__name__)

ATTEMPTS = 6
FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 15
_REQUEST_SECONDS = 120
_SECONDS_BETWEEN_REPORTS = 60
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_ALREADY_EXISTS = 6  # google.rpc.Code
_RERUN = "Run the same command again: it carries on from what exists."
_LOG_IN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
_REMEDIES = {
    401: _LOG_IN,
    403: "Check that the project has the Vertex AI API enabled, and that you have roles/aiplatform.user there.",
    404: "Check --project and --region.",
}


def sdk() -> Any:
    try:
        with warnings.catch_warnings():
            # Google's packages announce, as they load, when they will drop this version of Python.
            warnings.simplefilter("ignore", FutureWarning)
            return importlib.import_module("google.cloud.aiplatform_v1")
    except ModuleNotFoundError as error:
        raise Error(
            "google-cloud-aiplatform is not installed. In the gen-ensemble checkout, run: pip install '.[gcp]'"
        ) from error


class VertexCallFailed(Error):
    """A call failed. The status is 503 also where no answer came."""

    def __init__(self, status: int, cause: str, where: str) -> None:
        super().__init__(cause, _REMEDIES.get(status, _RERUN if status in _TRANSIENT else ""), where=where)
        self.status = status


@contextmanager
def _explained(where: str) -> Iterator[None]:
    from google.api_core.exceptions import GoogleAPICallError
    from google.auth.exceptions import GoogleAuthError, TransportError

    try:
        yield
    except GoogleAPICallError as error:
        status = int(error.code or 500)
        # The message starts with the request's method and URL.
        raise VertexCallFailed(
            status, f"Vertex AI answered {status}: {error.message.split(': ', 1)[-1]}", where
        ) from error
    except (OSError, TransportError) as error:
        raise VertexCallFailed(503, f"Vertex AI did not answer: {error}", where) from error
    except GoogleAuthError as error:
        raise Error(f"there are no usable Google Cloud credentials: {error}", _LOG_IN) from error
    except ParseError as error:
        remedy = "Check --api-endpoint, or run: pip install --upgrade google-cloud-aiplatform"
        raise Error(f"Google's client cannot read the answer: {error}", remedy, where=where) from error


def _pause(count: int) -> None:
    time.sleep(min(FIRST_PAUSE * 2 ** min(count, 10), _LONGEST_PAUSE))


class Api:
    def __init__(self, options: VertexOptions) -> None:
        self.types = sdk()
        self._timeout = options.timeout
        settings = {"transport": "rest", "client_options": {"api_endpoint": options.api}}
        if is_loopback(options.api):
            settings["credentials"] = importlib.import_module("google.auth.credentials").AnonymousCredentials()
        with _explained(options.api):
            self.models = self.types.ModelServiceClient(**settings)
            self.endpoints = self.types.EndpointServiceClient(**settings)

    def call(self, method: Callable[..., Any], where: str, request: dict[str, Any]) -> Any:
        """Makes a call that is safe to repeat."""
        attempt = 0
        while True:
            try:
                with _explained(where):
                    return method(request=request, timeout=_REQUEST_SECONDS)
            except VertexCallFailed as error:
                if error.status not in _TRANSIENT or attempt + 1 == ATTEMPTS:
                    raise
                log.info("%s; trying again", error.problems[0].cause)
            _pause(attempt)
            attempt += 1

    def get(self, method: Callable[..., Any], name: str) -> Any:
        """Returns None if there is no such resource."""
        try:
            return self.call(method, name, {"name": name})
        except VertexCallFailed as error:
            if error.status == 404:
                return None
            raise

    def ensure(
        self, name: str, look: Callable[[], Any], method: Callable[..., Any], request: Callable[[], Any]
    ) -> tuple[Any, bool]:
        """Creates a resource unless `look` finds it. Returns it, and whether it was there already.

        These calls have no request id, and one that seems to fail may have started an operation. So each attempt first
        waits for the operations on `name`, and looks again.
        """
        failure = VertexCallFailed(503, "Vertex AI did not answer", name)
        accepted = False
        for attempt in range(ATTEMPTS + 1):
            settled = self._settle(name)
            if (found := look()) is not None:
                return found, attempt == 0
            if attempt == ATTEMPTS:
                break
            if attempt and not settled and not accepted:
                remedy = "It may be working on the request. Once the console shows none running, run this again."
                raise Error(failure.problems[0].cause, remedy, where=name)
            if not accepted:
                send = partial(method, request=request(), timeout=_REQUEST_SECONDS)
                try:
                    with _explained(name):
                        started = send().operation
                except VertexCallFailed as error:
                    if error.status not in {*_TRANSIENT, 409}:
                        raise
                    failure = error
                    log.info("%s; looking at what exists", error.problems[0].cause)
                else:
                    ended = self._wait(started)
                    if ended.error.code not in (0, _ALREADY_EXISTS):
                        remedy = "Mend the cause and run this again. A container's own output is in Cloud Logging."
                        raise Error(f"the operation failed: {ended.error.message}", remedy, where=ended.name)
                    accepted = True
                    failure = VertexCallFailed(
                        503, ended.error.message or "it was created, but has not appeared yet", name
                    )
                    continue
            _pause(attempt)
        raise failure

    def _settle(self, name: str) -> bool:
        """Waits for the operations that are running on a resource. False if they cannot be listed."""
        running = []
        token = ""
        while True:
            try:
                page = self.call(self.endpoints.list_operations, name, {"name": name, "page_token": token})
            except VertexCallFailed as error:
                if error.status in _TRANSIENT or error.status == 401:
                    raise
                if error.status != 404:
                    log.warning("Cannot see whether an earlier run is still working on %s (%d).", name, error.status)
                return error.status == 404
            running += [operation for operation in page.operations if not operation.done]
            if not (token := page.next_page_token):
                break
        for operation in running:
            log.info("Waiting for %s, which is still running", operation.name)
            self._wait(operation)  # had it failed, the caller finds nothing and starts anew
        return True

    def _wait(self, operation: Any) -> Any:
        start = reported = time.monotonic()
        polls = 0
        while not operation.done:
            now = time.monotonic()
            if now - start >= self._timeout:
                cause = f"this operation is still running after {self._timeout} s, and has not been cancelled"
                raise Error(cause, _RERUN, where=operation.name)
            if now - reported >= _SECONDS_BETWEEN_REPORTS:
                reported = now
                log.info("  still running after %d min", (now - start) // 60)
            _pause(polls)
            polls += 1
            operation = self.call(self.endpoints.get_operation, operation.name, {"name": operation.name})
        return operation
