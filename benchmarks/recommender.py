"""A user id in and ten items out through Triton, against its own parts and against NVTabular, Faiss and PyTorch."""

import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks import report
from benchmarks.common import CORES, Figure
from benchmarks.contenders import add_floor, add_ours
from benchmarks.load import Connection, prepare, take_turns
from benchmarks.search import compiled
from benchmarks.shop import ITEM_FEATURES, LIBRARIES, USER_FEATURES, Shop, request_tensors, spec_of
from gen_ensemble.codegen.indexes.exact import Exact
from gen_ensemble.codegen.indexes.index import Vectors
from gen_ensemble.data.columns import Array
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session
from gen_ensemble.runtime.server import Server

ROUNDS = 12
FLOOR, PARTS, DEFAULT = "no-op floor", "models and search alone", "default"
# Each contender's `serving` settings.
LAYOUTS = {DEFAULT: {}, "one instance": {"model": {"instances": 1}}, "five steps": {"fuse": False}}


def parts_alone(repository: Path, shop: Shop, fed: Sequence[tuple[Any, ...]]) -> list[Callable[[], object]]:
    """For each request, the two converted models and a search without filters, on inputs that are ready."""
    search = compiled(Exact(Vectors(shop.vectors, np.arange(len(shop.vectors)), "dot")))
    order = [*USER_FEATURES, *ITEM_FEATURES]
    tower, ranker = (
        open_session(str(repository / step / "1/model.onnx"), threads=1)
        for step in ("five_steps_query_taste", "five_steps")
    )

    def one(user: dict[str, Tensor], query: Array, pairs: dict[str, Tensor]) -> Callable[[], object]:
        first, second = (
            {own.name: given[name].numpy() for own, name in zip(session.get_inputs(), order, strict=False)}
            for session, given in ((tower, user), (ranker, pairs))
        )
        return lambda: (tower.run(None, first), search(query), ranker.run(None, second))

    return list(itertools.starmap(one, fed))


def timed(actions: Sequence[Callable[[], object]]) -> Iterator[float]:
    for action in itertools.cycle(actions):
        start = time.perf_counter()
        action()
        yield time.perf_counter() - start


def metered(stream: Iterator[float], spent: list[float]) -> Iterator[float]:
    """Also notes each request's CPU time, here and in the server. A busy machine disturbs that less than latency."""
    # Linux's id for the CPU clock of a process, as from `clock_getcpuclockid`.
    clocks = [~child.pid << 3 | 2 for child in psutil.Process().children(recursive=True)]
    while True:
        theirs, ours = sum(map(time.clock_gettime, clocks)), time.process_time()
        seconds = next(stream)
        spent.append(time.process_time() - ours + sum(map(time.clock_gettime, clocks)) - theirs)
        yield seconds


@torch.no_grad()
def compare(scratch: Path) -> tuple[report.Latencies, report.Latencies]:
    """Each contender's latencies, and its CPU times."""
    shop = Shop(scratch)
    repository = scratch / "models"
    asked = shop.visits()
    expected, fed = zip(*((shop.recommend(*one), shop.fed) for one in asked), strict=True)
    served = [
        add_ours(repository, spec_of(label.replace(" ", "_"), **serving), scratch, label)
        for label, serving in LAYOUTS.items()
    ]
    sent = list(itertools.starmap(request_tensors, asked))
    requests = {
        one.label: [prepare(one.model, own) for own in sent] for one in (*served, add_floor(repository, served[0]))
    }
    with Server(repository) as server, closing(Connection(server.http)) as connection:
        for label in LAYOUTS:
            if not np.array_equal([connection.infer(one)["item_ids"][0] for one in requests[label]], expected):
                sys.exit(f"{label} recommends other items than {LIBRARIES}")
        streams: dict[str, Iterator[float]] = {
            label: map(connection.seconds, itertools.cycle(own)) for label, own in requests.items()
        }
        streams[PARTS] = timed(parts_alone(repository, shop, fed))
        sessions = [open_session(str(repository / DEFAULT / "1/model.onnx"), threads=1) for _ in range(CORES)]
        streams["default, without a server"] = timed([functools.partial(sessions[0].run, None, one) for one in sent])
        # Triton gives each request to the instance that has waited longest, whose memory has left the core's cache.
        in_turn = zip(itertools.cycle(sessions), sent)
        streams["the same, with a session for each core in turn"] = timed(
            [functools.partial(session.run, None, one) for session, one in in_turn]
        )
        streams[LIBRARIES] = timed([functools.partial(shop.recommend, *one) for one in asked])
        spent: dict[str, list[float]] = {label: [] for label in streams}
        return take_turns({label: metered(one, spent[label]) for label, one in streams.items()}, ROUNDS), spent


def run(scratch: Path) -> Iterator[Figure]:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        latencies, spent = compare(scratch)
    print(report.table({1: latencies}, baseline=FLOOR), end="\n\n")
    medians = (f"{label} {np.median(own) * 1e3:.2f}" for label, own in spent.items())
    print(f"Median CPU time, ms: {'; '.join(medians)}.\n")
    least = np.median(latencies[PARTS]) + np.median(latencies[FLOOR])
    for label in LAYOUTS:
        held = label == DEFAULT
        yield Figure(
            f"Recommender, {label}: times the floor plus its models and search",
            np.median(latencies[label]) / least,
            at_most=1.3 if held else None,
        )
        yield Figure(
            f"Recommender, {label}: times faster than {LIBRARIES}",
            report.ratio(latencies, LIBRARIES, label),
            at_least=20 if held else None,
        )
