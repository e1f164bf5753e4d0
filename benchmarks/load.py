"""The load generator: one connection, binary HTTP, and nothing but the round trip on the clock."""

import itertools
import json
import random
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

TURN_SECONDS = 0.25
TURN_REQUESTS = 5

# A whole HTTP message, ready for the socket.
Request = bytes


def prepare(model: str, tensors: Mapping[str, NDArray[Any]]) -> Request:
    inputs = []
    for name, values in tensors.items():
        tensor = InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype))
        tensor.set_data_from_numpy(values)
        inputs.append(tensor)
    # Naming no outputs asks for all of them, in binary.
    body, json_length = InferenceServerClient.generate_request_body(inputs)
    head = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\n"
        "Host: localhost\r\n"
        f"Inference-Header-Content-Length: {json_length}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + bytes(body)


class Connection:
    """A bare socket, because `http.client` adds tenths of a millisecond to every request."""

    def __init__(self, address: str) -> None:
        host, port = address.split(":")
        self._socket = socket.create_connection((host, int(port)), timeout=120)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._reader = self._socket.makefile("rb")

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def infer(self, request: Request) -> dict[str, NDArray[Any]]:
        headers, body = self._send(request)
        json_length = int(headers[b"inference-header-content-length"])
        result = InferenceServerClient.parse_response_body(body, header_length=json_length)
        return {out["name"]: result.as_numpy(out["name"]) for out in result.get_response()["outputs"]}

    def json(self, request: Request) -> Any:
        return json.loads(self._send(request)[1])

    def timed(self, requests: Sequence[Request]) -> Iterator[float]:
        return map(self.seconds, itertools.cycle(requests))

    def seconds(self, request: Request) -> float:
        start = time.perf_counter()
        self._send(request)
        return time.perf_counter() - start

    def _send(self, request: Request) -> tuple[dict[bytes, bytes], bytes]:
        self._socket.sendall(request)
        status = self._reader.readline()
        if not status:
            raise ConnectionError("Triton closed the connection")
        headers = {}
        while line := self._reader.readline().strip():
            name, _, value = line.partition(b":")
            headers[name.lower()] = value
        body = self._reader.read(int(headers[b"content-length"]))
        if status.split()[1] != b"200":
            raise RuntimeError(f"Triton answered {status.decode().strip()}: {body.decode(errors='replace')}")
        return headers, body


def measure(connection: Connection, requests: Mapping[str, Sequence[Request]], rounds: int) -> dict[str, list[float]]:
    """Each contender's latencies in seconds."""
    return take_turns({name: connection.timed(own) for name, own in requests.items()}, rounds)


def take_turns(streams: Mapping[str, Iterator[float]], rounds: int) -> dict[str, list[float]]:
    """A stream times one request for each item. They take short turns, so that noise hits all alike."""
    for stream in streams.values():
        _turn(stream)  # Warm-up.

    latencies: dict[str, list[float]] = {name: [] for name in streams}
    # Vary the order, so that nobody always inherits the same contender's caches.
    rng = random.Random(0)
    for _ in range(rounds):
        for name in rng.sample(list(streams), len(streams)):
            latencies[name] += _turn(streams[name])
    return latencies


def _turn(stream: Iterator[float]) -> list[float]:
    latencies: list[float] = []
    deadline = time.perf_counter() + TURN_SECONDS
    while len(latencies) < TURN_REQUESTS or time.perf_counter() < deadline:
        latencies.append(next(stream))
    return latencies
