"""The recommender under many clients: default settings, against hand-set ones and against a hand-written service."""

import itertools
import json
import os
import random
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tritonclient.utils import np_to_triton_dtype

from benchmarks import handwritten, plot, report
from benchmarks.common import CORES, Figure, onnx_is_native
from benchmarks.contenders import add_ours
from benchmarks.shop import LIBRARIES, Shop, request_tensors, spec_of
from benchmarks.wrk import Endpoint, Speed
from gen_ensemble.data.columns import Array
from gen_ensemble.runtime.server import Server

CLIENTS = (1, 8, 64)
TURNS = 9
TURN_SECONDS = 1
PLOT_VARIABLE = "BENCHMARK_PLOT"
DEFAULT, BY_HAND = "gen-ensemble, default settings", "FastAPI, written by hand"

# By contender, and then by the number of clients.
Speeds = dict[str, dict[int, Speed]]


def hand_set() -> dict[str, dict[str, Any]]:
    """The `serving` settings that someone might try, by label."""
    settings = {}
    for instances in (CORES, 2 * CORES):
        step = {"instances": instances, "threads": 1}
        settings[f"fused, {instances} instances"] = {"fuse": True, "model": step}
        steps = dict.fromkeys(("workflow", "model", "top_k"), step)
        settings[f"five steps, {instances} instances"] = {"fuse": False, **steps}
    return settings


def triton_body(tensors: Mapping[str, Array]) -> str:
    inputs = [
        {"name": name, "shape": one.shape, "datatype": np_to_triton_dtype(one.dtype), "data": one.ravel().tolist()}
        for name, one in tensors.items()
    ]
    return json.dumps({"inputs": inputs})


def check_items(label: str, endpoint: Endpoint, expected: Sequence[list[int]]) -> None:
    cases = zip(endpoint.bodies, expected, strict=True)
    for address, (body, items) in itertools.product(endpoint.addresses, cases):
        answer = endpoint.post(address, body)
        if label != BY_HAND:
            answer = {output["name"]: output["data"] for output in answer["outputs"]}
        if answer["item_ids"] != items:
            sys.exit(f"{label} recommends {answer['item_ids']}, and {LIBRARIES} recommend {items}")


def take_turns(endpoints: Mapping[str, Endpoint], scratch: Path) -> Speeds:
    """Each figure is the median over the turns, whose order varies so that noise hits all alike."""
    turns = defaultdict(list)
    rng = random.Random(0)
    for _ in range(TURNS):
        for label in rng.sample(list(endpoints), len(endpoints)):
            # The machine's speed drifts, so one contender's numbers of clients are measured close together.
            for clients in rng.sample(CLIENTS, len(CLIENTS)):
                turns[label, clients].append(endpoints[label].load(clients, TURN_SECONDS, scratch))
    return {
        label: {clients: Speed(*np.median(turns[label, clients], axis=0)) for clients in CLIENTS} for label in endpoints
    }


@torch.no_grad()
def measure(scratch: Path) -> Speeds:
    shop = Shop(scratch)
    visits = shop.visits()
    expected = [shop.recommend(*visit).tolist() for visit in visits]
    handwritten.save_files(shop, scratch / "by_hand")
    repository = scratch / "models"
    contenders = [
        add_ours(repository, spec_of(f"shop{number}", **serving), scratch, label)
        for number, (label, serving) in enumerate({DEFAULT: {}, **hand_set()}.items())
    ]
    tensors = [triton_body(request_tensors(*visit)) for visit in visits]
    plain = [json.dumps({"user_id": user, "seen": seen.tolist()}) for user, seen in visits]
    with Server(repository) as server, handwritten.serving(scratch / "by_hand") as workers:
        endpoints = {one.label: Endpoint([server.http], f"/v2/models/{one.model}/infer", tensors) for one in contenders}
        endpoints[BY_HAND] = Endpoint(workers, "/recommend", plain)
        for label, endpoint in endpoints.items():
            check_items(label, endpoint, expected)
        return take_turns(endpoints, scratch)


def table(speeds: Speeds) -> str:
    lines = [["Clients", "Contender", "Requests a second", "Median, ms", "p99, ms"], ["--:", "---", *["--:"] * 3]]
    for clients in CLIENTS:
        for label, by_clients in speeds.items():
            per_second, median, p99 = by_clients[clients]
            lines.append([str(clients), label, f"{per_second:,.0f}", f"{median:.2f}", f"{p99:.2f}"])
    return report.markdown(lines)


def run(scratch: Path) -> Iterator[Figure]:
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs `wrk`. On Debian or Ubuntu, run: apt-get install wrk")
    speeds = measure(scratch)
    print(table(speeds), end="\n\n")
    best = max(hand_set(), key=lambda label: speeds[label][8].per_second)
    ours, tuned, theirs = speeds[DEFAULT], speeds[best], speeds[BY_HAND]
    if path := os.environ.get(PLOT_VARIABLE):
        backend = "Triton's native backend" if onnx_is_native() else "the local runner"
        shown = {DEFAULT: ours, f"Best hand-set: {best}": tuned, BY_HAND: theirs}
        plot.draw(shown, f"A recommender of 100,000 items on {CORES} cores, on {backend}", path)

    what = f"8 clients: times the requests of the best hand-set configuration ({best})"
    yield Figure(what, ours[8].per_second / tuned[8].per_second, at_least=0.9)
    yield Figure("64 clients: times its own requests with 8", ours[64].per_second / ours[8].per_second, at_least=1)
    for clients in (8, 64):
        what = f"{clients} clients: times the hand-written service's"
        yield Figure(f"{what} requests", ours[clients].per_second / theirs[clients].per_second, at_least=1.25)
        yield Figure(f"{what} p99", ours[clients].p99_ms / theirs[clients].p99_ms, at_most=1)
