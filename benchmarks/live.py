"""What a live table adds to a request through Triton, against Feast's own round trip and the server's floor."""

import contextlib
import functools
import http.client
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import pandas as pd

from benchmarks.common import Figure, build, median_seconds
from benchmarks.contenders import Contender, add_floor
from benchmarks.load import Connection, prepare
from gen_ensemble.runtime.server import Server
from tests.support.store import Store

USERS, KEYS, REPEATS = 1000, (1, 100), 500
_MODEL = (
    '<ir_version: 9, opset_import: ["": 21]> model (double[rows] budget) => (double[rows] score) {score = Neg(budget)}'
)


def _read(connection: http.client.HTTPConnection, body: bytes) -> None:
    connection.request("POST", "/get-online-features", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    if not response.read() or response.status != 200:
        sys.exit(f"Feast answered HTTP {response.status}")


def run(scratch: Path) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    users = pd.DataFrame({"user": range(USERS), "budget": rng.random(USERS), "owned": None, "liked": None})
    users.to_parquet(scratch / "users.parquet")
    onnx.save(onnx.parser.parse_model(_MODEL), scratch / "model.onnx")
    spec = {"model": {"framework": "onnx", "path": "model.onnx"}, "inputs": {"user": {"dtype": "int64"}}}
    (scratch / "store").mkdir()
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(Store(scratch / "store"))
        store.load(scratch / "users.parquet")
        feast = {"url": store.url, "repo": "store", "features": ["users:budget"], "timeout_ms": 5000}
        packaged, live = (
            build({**spec, "name": name, "tables": {"users": {"key": "user", **table}}}, scratch)
            for name, table in (("packaged", {"path": "users.parquet"}), ("live", {"feast": feast}))
        )
        floor = add_floor(packaged, Contender("packaged", "packaged_ens", (-1, 1), ""))
        plain, served = (
            stack.enter_context(contextlib.closing(Connection(stack.enter_context(Server(one)).http)))
            for one in (packaged, live)
        )
        direct = stack.enter_context(contextlib.closing(http.client.HTTPConnection(store.url.removeprefix("http://"))))
        for count in KEYS:
            keys = rng.choice(USERS, (count, 1), replace=False)
            requests = [prepare(model, {"user": keys}) for model in ("live_ens", "packaged_ens", floor.model)]
            if not np.array_equal(served.infer(requests[0])["score"].ravel(), -users["budget"][keys.ravel()]):
                sys.exit("the live table gives other values than were stored")
            body = json.dumps({"features": feast["features"], "entities": {"user": keys.ravel().tolist()}}).encode()
            calls = map(functools.partial, (served.seconds, plain.seconds, plain.seconds), requests)
            seconds = median_seconds(*calls, functools.partial(_read, direct, body), repeats=REPEATS)
            whole, without, least, trip = (1000 * one for one in seconds)
            measured = f"live {whole:.2f} ms, packaged {without:.2f}, Feast alone {trip:.2f}, floor {least:.2f}"
            what = f"{count} key{'s' * (count > 1)} ({measured}): the added time, times Feast's plus two floors"
            yield Figure(what, (whole - without) / (trip + 2 * least), at_most=1)
