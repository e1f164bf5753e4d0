"""The Triton client over connections that stay open, over gRPC, and through a Vertex AI endpoint."""

from __future__ import annotations

import http.client
import threading
import urllib.parse
import weakref
from collections.abc import Mapping
from typing import Any

import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from gen_ensemble import extras
from gen_ensemble.errors import Error
from gen_ensemble.runtime.triton_api import Rejected, TritonApi, Unreachable, error_message

_GRPC_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # After a long outage, gRPC would otherwise wait up to two minutes before it tried the server again.
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class KeptAliveApi(TritonApi):
    """Keeps a connection for each thread, since opening one takes longer than a small request. It uses no proxy."""

    def __init__(self, url: str, timeout: float) -> None:
        super().__init__(url, timeout)
        self._parts = urllib.parse.urlsplit(self.url)
        self._origin = f"{self._parts.scheme}://{self._parts.netloc}"
        self._of_thread = threading.local()

    def send(self, url: str, body: bytes | None, headers: Mapping[str, str]) -> bytes:
        if not hasattr(self._of_thread, "connection"):
            kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
            self._of_thread.connection = kind(self._parts.netloc, timeout=self.timeout)
        connection = self._of_thread.connection
        was_open = connection.sock is not None
        try:
            connection.request("GET" if body is None else "POST", url.removeprefix(self._origin), body, headers)
            response = connection.getresponse()
            answer: bytes = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            # A server may close a connection that has been idle.
            if was_open and isinstance(error, ConnectionError):
                return self.send(url, body, headers)
            raise Unreachable(str(error), self.url) from error
        if response.status >= 300:
            raise Rejected(response.status, error_message(response.status, answer), self.url)
        return answer


class GrpcApi(TritonApi):
    """Asks about models, and predicts, over gRPC. Model control is done over HTTP only."""

    def __init__(self, address: str, timeout: float) -> None:
        super().__init__(address, timeout)
        self.url = f"grpc://{address}"
        # The client is dropped before Python tears its modules down, since one that closes then prints a traceback.
        self._clients = [tritonclient.grpc.InferenceServerClient(address, channel_args=_GRPC_OPTIONS)]
        weakref.finalize(self, self._clients.clear)

    def invoke(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a method of NVIDIA's client, and raises what the same failure would over HTTP."""
        try:
            return getattr(self._clients[0], method)(*arguments, client_timeout=self.timeout, **options)
        except InferenceServerException as error:
            message = error.message()
            unavailable = error.status() in ("StatusCode.UNAVAILABLE", "StatusCode.DEADLINE_EXCEEDED")
            # Triton also calls a restricted method unavailable, and a version that it has unloaded.
            if unavailable and "restricted" not in message and "unknown model" not in message:
                raise Unreachable(message, self.url) from error
            raise Rejected(400, message, self.url) from error

    def config(self, model: str, version: str = "") -> dict[str, Any] | None:
        return (self._answer("get_model_config", model, version) or {}).get("config")

    def versions(self, model: str) -> list[str]:
        return list((self._answer("get_model_metadata", model) or {}).get("versions", ()))

    def ready_models(self) -> set[str] | None:
        answer = self._answer("get_inference_statistics")
        return None if answer is None else {model["name"] for model in answer.get("model_stats", ())}

    def _answer(self, method: str, *arguments: str) -> dict[str, Any] | None:
        try:
            return self.invoke(method, *arguments, as_json=True)
        except Rejected:
            return None


class VertexApi(TritonApi):
    """An endpoint has one route, `rawPredict`, from which Triton leads to its others."""

    _credentials: Any = None

    def call(self, route: str, body: bytes | None = None, headers: Mapping[str, str] | None = None) -> Any:
        redirect = {"Content-Type": "application/json", "X-Vertex-Ai-Triton-Redirect": route}
        return self.parse(self.send(self.url, body or b"{}", {**redirect, **(headers or {})}))

    def send(self, url: str, body: bytes | None, headers: Mapping[str, str]) -> bytes:
        try:
            return super().send(url, body, {**headers, **self._authorization()})
        except Rejected as error:
            # "API is restricted" are Triton's words. Any other refusal is Google's, and holds for every request.
            if error.status in (401, 403) and "API is restricted" not in error.message:
                remedy = "Check that you are logged in, and have roles/aiplatform.user."
                raise Error(error.message, remedy, where=self.url) from error
            raise

    def _authorization(self) -> dict[str, str]:
        """Google's credentials go only to Google."""
        parts = urllib.parse.urlsplit(self.url)
        if parts.scheme != "https" or not (parts.hostname or "").endswith((".googleapis.com", ".vertexai.goog")):
            return {}
        auth = extras.require("google.auth", "gcp")
        transport = extras.require("google.auth.transport.requests", "gcp")
        try:
            self._credentials = self._credentials or auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0]
            if not self._credentials.valid:
                self._credentials.refresh(transport.Request())
        except auth.exceptions.GoogleAuthError as error:
            raise Error(str(error), "Run: gcloud auth application-default login") from error
        return {"Authorization": f"Bearer {self._credentials.token}"}
