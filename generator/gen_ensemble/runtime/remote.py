"""Sends requests to a running server: Triton over HTTP or gRPC, or a Vertex AI endpoint."""

from __future__ import annotations

import http.client
import json
import logging
import re
import struct
import time
import urllib.error
import urllib.parse
import urllib.request
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient import utils

from gen_ensemble import extras
from gen_ensemble.columns import STRING, Array
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.repository.config import wire_type
from gen_ensemble.repository.identity import BUILD_PARAMETER
from gen_ensemble.runtime.ensemble import Refused, Tensors, TooLarge

T = TypeVar("T")

_ATTEMPTS = 5
_TIMEOUT = 120
_PASSING = ("StatusCode.UNAVAILABLE", "StatusCode.DEADLINE_EXCEEDED")
# Triton caps a request at 64 MiB, a dedicated Vertex AI endpoint at 10 MB and a shared one at 1.5 MB.
_LIMITS = {"triton": 64 << 20, "dedicated": 10_000_000, "shared": 1_500_000}
_VERTEX_TYPE = "application/vnd.vertex-ai-triton.binary+json;json-header-size="
_INDEX = "v2/repository/index"
_RESOURCE = re.compile(r"projects/[^/]+/locations/([a-z0-9-]+)/endpoints/[^/:]+")


class _Unavailable(Exception):
    """Worth another try."""


class _Denied(Error):
    """Google would refuse any other request too."""


class Remote:
    def __init__(self, url: str, entry: str, build: str | None = None) -> None:
        """Given a manifest's `build`, it refuses a server that holds another."""
        if match := _RESOURCE.fullmatch(url):
            url = f"https://{match[1]}-aiplatform.googleapis.com/v1/{url}"
        self._parts = parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https", "grpc") or not parts.netloc:
            raise SpecError(
                f"{url} is not a server's address",
                "Give http://HOST:PORT, grpc://HOST:PORT or a Vertex AI endpoint.",
                where="--url",
            )
        self._vertex, self.entry = bool(_RESOURCE.search(parts.path)), entry
        # Let go before Python tears its modules down, since a client that closes then prints a traceback.
        self._clients = [tritonclient.grpc.InferenceServerClient(parts.netloc)] if parts.scheme == "grpc" else []
        weakref.finalize(self, self._clients.clear)
        self._limit = _LIMITS[
            "triton" if not self._vertex else "dedicated" if "prediction" in parts.netloc else "shared"
        ]
        self.url = parts.geturl().rstrip("/")
        if self._vertex:
            self.url = self.url.removesuffix(":rawPredict").removesuffix(":predict") + ":rawPredict"
        elif parts.scheme != "grpc" and not parts.path.endswith("/infer"):
            self.url += f"/v2/models/{entry}/infer"
        self._credentials: Any = None
        self.hides_config = False
        if build is not None:
            self._require(build)

    def __call__(self, request: Tensors) -> Tensors:
        return self.answer(request)[0]

    def answer(self, request: Tensors) -> tuple[Tensors, str]:
        """Also the version of the model that gave it, if the server says."""
        send = self._grpc if self._parts.scheme == "grpc" else self._http
        return self._retried(lambda: send(request))

    def _require(self, build: str) -> None:
        served = parameter(config, BUILD_PARAMETER) if (config := self.config()) else None
        if served is None:
            self.hides_config = True
            logging.getLogger(__name__).warning("%s does not say which build it holds, so that is unchecked.", self.url)
        elif served != build:
            theirs, ours = (one[:12] or "an unnamed one" for one in (served, build))
            raise Error(
                f"the server holds another build of {self.entry}: it has {theirs}, and this repository is {ours}",
                "Give the repository that it serves, or serve this one. `verify --url` compares their answers.",
                where=self.url,
            )

    def config(self, version: str = "") -> dict[str, Any] | None:
        """None where it is not to be had, as behind a gateway that passes only predictions."""
        route = f"v2/models/{self.entry}{f'/versions/{version}' if version else ''}/config"
        found = self._ask(route, "get_model_config", self.entry, version)
        found = found.get("config", found) if isinstance(found, dict) else {}
        return found if isinstance(found, dict) and "platform" in found else None

    def versions(self) -> list[str]:
        """Those that answer at this address."""
        if pinned := re.search(r"/versions/(\d+)/infer$", self.url):
            return [pinned[1]]
        found = self._ask(f"v2/models/{self.entry}", "get_model_metadata", self.entry)
        return list(found.get("versions", ())) if isinstance(found, dict) else []

    def models(self) -> set[str] | None:
        """Those that are ready. None if the server does not tell."""
        found = self._ask(_INDEX, "get_model_repository_index")
        found = found.get("models", []) if self._clients and found is not None else found
        if not isinstance(found, list):
            return None
        return {one["name"] for one in found if isinstance(one, dict) and one.get("state") == "READY"}

    def _ask(self, route: str, method: str, *arguments: str) -> Any:
        """The JSON answer to a question, which has a route over HTTP and a method over gRPC. None if it is refused."""

        def ask() -> Any:
            try:
                return self._ask_grpc(method, *arguments) if self._clients else self._ask_http(route)
            except _Unavailable as error:
                # Triton also calls a restricted method unavailable, and a version that it has unloaded.
                if re.search("restricted|unknown model", str(error)):
                    return None
                raise

        return self._retried(ask)

    def _ask_grpc(self, method: str, *arguments: str) -> Any:
        try:
            return getattr(self._clients[0], method)(*arguments, as_json=True, client_timeout=_TIMEOUT)
        except utils.InferenceServerException as error:
            if error.status() in _PASSING:
                raise _Unavailable(error.message()) from error
            return None

    def _ask_http(self, route: str) -> Any:
        try:
            if self._vertex:  # it has one route, from which Triton leads to its others
                headers = {"Content-Type": "application/json", "X-Vertex-Ai-Triton-Redirect": route}
                return json.loads(self._fetch(self.url, b"{}", headers))
            root = self.url.rpartition("/v2/models/")[0] or self.url.removesuffix("/infer")
            return json.loads(self._fetch(f"{root}/{route}", b"{}" if route == _INDEX else None, {}))
        except _Denied:
            raise
        except (Error, ValueError):
            return None

    def _retried(self, call: Callable[[], T]) -> T:
        for attempt in range(_ATTEMPTS):
            try:
                return call()
            except _Unavailable as error:
                failure = error
                if attempt < _ATTEMPTS - 1:
                    time.sleep(0.2 * 2**attempt)
        raise Error(
            f"no answer after {_ATTEMPTS} tries: {failure}", "Check that the server is running.", where=self.url
        )

    def _failure(self, message: str) -> Error:
        # The native backend quotes a failed check as the name of its node.
        refusal = re.search(r"Bad request: (.*?)(?: *' Status Message|$)", message, re.DOTALL)
        if refusal:
            return Refused(refusal[1])
        return Error(f"the server answered: {message}", "Check that it serves this build.", where=self.url)

    def _http_failure(self, status: int, text: str) -> Exception:
        try:
            stated = json.loads(text)["error"]
            # Triton's is a string, and Google's an object.
            message = stated if isinstance(stated, str) else f"HTTP {status} {stated['message']}"
        except (ValueError, LookupError, TypeError):
            message = f"HTTP {status} {text[:300]}"
        if status in (429, 502, 503, 504):
            return _Unavailable(f"HTTP {status} {message.removeprefix(f'HTTP {status} ')}".strip())
        # Vertex AI limits answers too, and their size is not known beforehand.
        if status == 413 or re.search(r"size.* (exceeds|too large)|exceeds.* size", message):
            return TooLarge(message)
        if self._vertex and status in (401, 403) and "API is restricted" not in message:  # those words are Triton's
            return _Denied(message, "Check that you are logged in, and have roles/aiplatform.user.", where=self.url)
        if self._vertex and "dedicated" in message.lower():
            return Error(message, "Give the endpoint's own URL, which `deploy` prints.", where=self.url)
        return self._failure(message)

    def _grpc(self, request: Tensors) -> tuple[Tensors, str]:
        inputs = _inputs(tritonclient.grpc.InferInput, request)
        try:
            result = self._clients[0].infer(self.entry, inputs, client_timeout=_TIMEOUT)
        except utils.InferenceServerException as error:
            passing = error.status() in _PASSING
            raise (_Unavailable(error.message()) if passing else self._failure(error.message())) from error
        response = result.get_response()
        return {one.name: _array(result, one.name, one.datatype) for one in response.outputs}, response.model_version

    def _http(self, request: Tensors) -> tuple[Tensors, str]:
        inputs = _inputs(tritonclient.http.InferInput, request)
        body, json_size = tritonclient.http.InferenceServerClient.generate_request_body(inputs)
        if len(body) > self._limit:
            raise TooLarge(f"the request has {len(body):,} bytes, and the server takes {self._limit:,}")
        kind = f"{_VERTEX_TYPE}{json_size}" if self._vertex else "application/octet-stream"
        answer = self._fetch(self.url, body, {"Content-Type": kind, "Inference-Header-Content-Length": str(json_size)})
        try:
            return _outputs(answer)
        except (ValueError, LookupError, TypeError, struct.error) as error:
            raise Error("the answer is not a KServe v2 response", "Check the address.", where=self.url) from error

    def _fetch(self, url: str, body: bytes | None, headers: dict[str, str]) -> bytes:
        request = urllib.request.Request(url, body, headers | self._authorization())
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            raise self._http_failure(error.code, error.read().decode(errors="replace")) from error
        except (OSError, http.client.HTTPException) as error:
            raise _Unavailable(str(error)) from error

    def _authorization(self) -> dict[str, str]:
        """Google's credentials go only to Google."""
        host = self._parts.hostname or ""
        if self._parts.scheme != "https" or not host.endswith((".googleapis.com", ".vertexai.goog")):
            return {}
        auth, transport = (extras.require(name, "gcp") for name in ("google.auth", "google.auth.transport.requests"))
        try:
            self._credentials = self._credentials or auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0]
            if not self._credentials.valid:
                self._credentials.refresh(transport.Request())
        except auth.exceptions.GoogleAuthError as error:
            raise _Denied(str(error), "Run: gcloud auth application-default login") from error
        return {"Authorization": f"Bearer {self._credentials.token}"}


def parameter(config: dict[str, Any], name: str) -> str:
    return str(config.get("parameters", {}).get(name, {}).get("string_value", ""))


def _inputs(kind: Any, request: Tensors) -> list[Any]:
    return [
        kind(name, list(array.shape), wire_type(array.dtype)).set_data_from_numpy(array)
        for name, array in request.items()
    ]


def _array(result: Any, name: str, datatype: str) -> Array:
    """tritonclient leaves text as bytes, and makes every empty tensor float64."""
    array = np.asarray(result.as_numpy(name), utils.triton_to_np_dtype(datatype))
    if array.dtype != STRING:
        return array
    texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    return np.array(texts, STRING).reshape(array.shape)


def _outputs(answer: bytes) -> tuple[Tensors, str]:
    """JSON, then the tensors' bytes. A proxy may drop the header that says where one ends, so it is not read."""
    head, end = json.JSONDecoder().raw_decode(answer.decode("latin-1"))  # one character for each byte
    start = len(answer) - sum(one.get("parameters", {}).get("binary_data_size", 0) for one in head["outputs"])
    if start < end or answer[end:start].strip():
        raise ValueError("the tensors do not have the stated sizes")
    result = tritonclient.http.InferenceServerClient.parse_response_body(answer, header_length=start)
    tensors = {one["name"]: _array(result, one["name"], one["datatype"]) for one in result.get_response()["outputs"]}
    return tensors, str(head.get("model_version", ""))
