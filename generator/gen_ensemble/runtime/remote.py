"""Sends requests to a running server: Triton over HTTP or gRPC, or a Vertex AI endpoint."""

from __future__ import annotations

import logging
import re
import time
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tritonclient.grpc
from tritonclient import utils

from gen_ensemble.data.columns import STRING, Array
from gen_ensemble.errors import Error, SpecError, TooManyBytes
from gen_ensemble.repository.config import wire_type
from gen_ensemble.repository.identity import BUILD_PARAMETER
from gen_ensemble.runtime import wire
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.refusals import refusal_from
from gen_ensemble.runtime.transports import GrpcApi, KeptAliveApi, VertexApi
from gen_ensemble.runtime.triton_api import Rejected, TritonApi, Unreachable, is_transient, parameter

T = TypeVar("T")

# Triton caps a request at 64 MiB, a dedicated Vertex AI endpoint at 10 MB and a shared one at 1.5 MB.
_LIMITS = {"triton": 64 << 20, "dedicated": 10_000_000, "shared": 1_500_000}
_VERTEX_TYPE = "application/vnd.vertex-ai-triton.binary+json;json-header-size="
_RESOURCE = re.compile(r"projects/[^/]+/locations/([a-z0-9-]+)/endpoints/[^/:]+")


class NoAnswer(Error):
    """The server could not be reached, however often it was tried."""


@dataclass(frozen=True)
class Calling:
    """How a server is called. The defaults suit a batch job, which would rather wait than fail."""

    timeout: float = 120
    attempts: int = 5
    # Whether each thread keeps its HTTP connection open between calls.
    keeps_alive: bool = False


PATIENTLY = Calling()


class Remote:
    def __init__(self, url: str, entry: str, build: str | None = None, calling: Calling = PATIENTLY) -> None:
        """Given a manifest's `build`, it refuses a server that holds another."""
        if match := _RESOURCE.fullmatch(url):
            url = f"https://{match[1]}-aiplatform.googleapis.com/v1/{url}"
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https", "grpc") or not parts.netloc:
            raise SpecError(
                f"{url} is not a server's address",
                "Give http://HOST:PORT, grpc://HOST:PORT or a Vertex AI endpoint.",
                where="--url",
            )
        self.entry = entry
        self._attempts = calling.attempts
        self.url = parts.geturl().rstrip("/")
        self._limit = _LIMITS["triton"]
        self._api: TritonApi
        if _RESOURCE.search(parts.path):
            self.url = self.url.removesuffix(":rawPredict").removesuffix(":predict") + ":rawPredict"
            self._limit = _LIMITS["dedicated" if "prediction" in parts.netloc else "shared"]
            self._api = VertexApi(self.url, calling.timeout)
        elif parts.scheme == "grpc":
            self._api = GrpcApi(parts.netloc, calling.timeout)
        else:
            if not parts.path.endswith("/infer"):
                self.url += f"/v2/models/{entry}/infer"
            server = self.url.rpartition("/v2/models/")[0] or self.url.removesuffix("/infer")
            self._api = (KeptAliveApi if calling.keeps_alive else TritonApi)(server, calling.timeout)
        self.hides_config = False
        if build is not None:
            self._require(build)

    @property
    def is_plain_http(self) -> bool:
        """Tells whether a request is a POST to `url` that needs no credentials."""
        return not isinstance(self._api, GrpcApi | VertexApi)

    def __call__(self, request: Tensors) -> Tensors:
        return self.answer(request)[0]

    def answer(self, request: Tensors) -> tuple[Tensors, str]:
        """Returns the response, and the version of the model that gave it if the server says."""
        try:
            return self._retried(lambda: self._send(request))
        except Rejected as error:
            raise self.failure(error) from error

    def _require(self, build: str) -> None:
        served = parameter(config, BUILD_PARAMETER) if (config := self.config()) else None
        if served is None:
            self.hides_config = True
            logging.getLogger(__name__).warning("%s does not say which build it holds, so that is unchecked.", self.url)
        elif served != build:
            theirs, ours = (identity[:12] or "an unnamed one" for identity in (served, build))
            raise Error(
                f"the server holds another build of {self.entry}: it has {theirs}, and this repository is {ours}",
                "Give the repository that it serves, or serve this one. `verify --url` compares their answers.",
                where=self.url,
            )

    def config(self, version: str = "") -> dict[str, Any] | None:
        """Returns None where it is not to be had, as behind a gateway that passes only predictions."""
        return self._retried(lambda: self._api.config(self.entry, version))

    def versions(self) -> list[str]:
        """Returns the versions that answer at this address."""
        if pinned := re.search(r"/versions/(\d+)/infer$", self.url):
            return [pinned[1]]
        return self._retried(lambda: self._api.versions(self.entry))

    def models(self) -> set[str] | None:
        """Returns the models that are ready, or None if the server does not tell."""
        return self._retried(self._api.ready_models)

    def _retried(self, call: Callable[[], T]) -> T:
        for attempt in range(self._attempts):
            try:
                return call()
            except Unreachable as error:
                failure = error.reason
            except Rejected as error:
                if not is_transient(error):
                    raise
                failure = f"HTTP {error.status} {error.message.removeprefix(f'HTTP {error.status}').strip()}".strip()
            if attempt < self._attempts - 1:
                time.sleep(0.2 * 2**attempt)
        raise NoAnswer(
            f"no answer after {self._attempts} tries: {failure}", "Check that the server is running.", where=self.url
        )

    def failure(self, error: Rejected) -> Error:
        """Returns what the server's rejection of a prediction means to its caller."""
        message = error.message
        # The native backend quotes a failed check as the name of its node.
        if refusal := re.search(r"Bad request: (.*?)(?: *' Status Message|$)", message, re.DOTALL):
            return refusal_from(refusal[1])
        # Vertex AI limits answers too, and their size is not known beforehand.
        if error.status == 413 or re.search(r"size.* (exceeds|too large)|exceeds.* size", message):
            return TooManyBytes(message)
        if isinstance(self._api, VertexApi) and "dedicated" in message.lower():
            return Error(message, "Give the endpoint's own URL, which `deploy` prints.", where=self.url)
        return Error(f"the server answered: {message}", "Check that it serves this build.", where=self.url)

    def _send(self, request: Tensors) -> tuple[Tensors, str]:
        if isinstance(self._api, GrpcApi):
            return _send_grpc(self._api, self.entry, request)
        body, json_size = wire.encode_request(request)
        if len(body) > self._limit:
            raise TooManyBytes(f"the request has {len(body):,} bytes, and the server takes {self._limit:,}")
        kind = f"{_VERTEX_TYPE}{json_size}" if isinstance(self._api, VertexApi) else "application/octet-stream"
        headers = {"Content-Type": kind, wire.HEADER_LENGTH: str(json_size)}
        answer = self._api.send(self.url, body, headers)
        try:
            return wire.decode_response(answer)
        except wire.Malformed as error:
            raise Error("the answer is not a KServe v2 response", "Check the address.", where=self.url) from error


def _send_grpc(api: GrpcApi, model: str, request: Tensors) -> tuple[Tensors, str]:
    inputs = [
        tritonclient.grpc.InferInput(name, list(array.shape), wire_type(array.dtype)).set_data_from_numpy(array)
        for name, array in request.items()
    ]
    result = api.invoke("infer", model, inputs)
    response = result.get_response()
    tensors = {output.name: _array(result, output.name, output.datatype) for output in response.outputs}
    return tensors, response.model_version


def _array(result: Any, name: str, datatype: str) -> Array:
    """tritonclient leaves text as bytes, and makes every empty tensor float64."""
    array = np.asarray(result.as_numpy(name), utils.triton_to_np_dtype(datatype))
    if array.dtype != STRING:
        return array
    texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    return np.array(texts, STRING).reshape(array.shape)
