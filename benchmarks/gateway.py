"""What the gateway adds to a request for one user's recommendations, against the server's floor."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch

from benchmarks import report
from benchmarks.common import COMMAND, Figure
from benchmarks.contenders import add_floor, add_ours
from benchmarks.load import Connection, Request, prepare, take_turns
from benchmarks.shop import Shop, request_tensors, spec_of
from gen_ensemble.runtime.server import Server

ROUNDS = 24
FLOOR, DIRECT, GATEWAY = "no-op floor", "Triton alone", "through the gateway"
PASSTHROUGH = "through uvicorn, with no conversion"


def json_request(user: int, seen: np.ndarray) -> Request:
    body = json.dumps({"user_id": user, "seen": seen.tolist()})
    return f"POST /v1/shop HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def connect_to(command: list[str], stack: ExitStack) -> Connection:
    """Starts a service that prints its address when it is ready."""
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(process.terminate)
    return stack.enter_context(closing(Connection(process.stdout.readline().strip().rpartition("/")[2])))


def run(scratch: Path) -> Iterator[Figure]:
    with torch.no_grad():
        asked = Shop(scratch).visits()
    repository = scratch / "models"
    pipeline = add_ours(repository, spec_of("shop"), scratch)
    floor = add_floor(repository, pipeline)
    tensors = [request_tensors(*visit) for visit in asked]
    direct = [prepare(pipeline.model, request) for request in tensors]
    as_json = [json_request(*visit) for visit in asked]
    with ExitStack() as stack:
        server = stack.enter_context(Server(repository))
        gateway = connect_to([*COMMAND, "gateway", "--url", server.http, "--port", "0"], stack)
        route = f"http://{server.http}/v2/models/{pipeline.model}/infer"
        passthrough = connect_to([sys.executable, "-m", "benchmarks.passthrough", route], stack)
        triton = stack.enter_context(closing(Connection(server.http)))
        for binary, text in zip(direct, as_json, strict=True):
            if [item["id"] for item in gateway.json(text)["items"]] != triton.infer(binary)["item_ids"][0].tolist():
                sys.exit("the gateway recommends other items than Triton")
        streams = {
            FLOOR: triton.timed([prepare(floor.model, request) for request in tensors]),
            DIRECT: triton.timed(direct),
            PASSTHROUGH: passthrough.timed(direct),
            GATEWAY: gateway.timed(as_json),
        }
        latencies = take_turns(streams, ROUNDS)
    print(report.table({1: latencies}, baseline=FLOOR), end="\n\n")
    for label, target in ((GATEWAY, 2), (PASSTHROUGH, None)):
        added = np.median(latencies[label]) - np.median(latencies[DIRECT])
        yield Figure(f"The time added {label}, as times the floor", added / np.median(latencies[FLOOR]), at_most=target)
