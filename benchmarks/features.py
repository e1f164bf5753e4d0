"""Three sources, five crosses and a tree ranker through Triton, against the search and the trees alone."""

import functools
import itertools
import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import report
from benchmarks.cinema import RANKER, SPEC, Cinema, request_tensors
from benchmarks.common import Figure, build
from benchmarks.contenders import add_floor, add_ours
from benchmarks.load import Connection, prepare, take_turns
from benchmarks.recommender import metered, timed
from benchmarks.search import compiled
from benchmarks.working_memory import working_megabytes
from gen_ensemble.codegen.indexes.exact import Exact
from gen_ensemble.codegen.indexes.index import Vectors
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session
from gen_ensemble.runtime.server import Server

ITEMS, FEW_ITEMS = 100_000, 10_000
HISTORY, LONG_HISTORY = 20, 5000
USERS, ROUNDS = 64, 12
FLOOR, PARTS, OURS = "no-op floor", "search and trees alone", "gen-ensemble"


def only_graph(folder: Path) -> str:
    (path,) = folder.glob("*/1/model.onnx")
    return str(path)


def compare(cinema: Cinema, scratch: Path) -> tuple[report.Latencies, report.Latencies]:
    """Each contender's latencies, and its CPU times."""
    visits = cinema.visits(USERS, HISTORY)
    candidates = list(itertools.starmap(cinema.candidates, visits))
    print(f"A user has {np.mean(list(map(len, candidates))):.1f} candidates on average.\n")

    search = compiled(Exact(Vectors(cinema.vectors, np.arange(ITEMS), "dot")))
    trees = open_session(only_graph(build({"name": "trees", "model": RANKER}, scratch)), threads=1)
    queries = [cinema.users["user_vec"][user][None] for user, _ in visits]
    fed = [{name: rows[[name]].to_numpy() for name in rows} for rows in candidates]

    def parts(number: int) -> None:
        search(queries[number])
        trees.run(None, fed[number])

    repository = scratch / "models"
    ours = add_ours(repository, SPEC, scratch, OURS)
    whole = open_session(only_graph(repository), threads=1)
    sent = list(itertools.starmap(request_tensors, visits))
    requests = {one.label: [prepare(one.model, own) for own in sent] for one in (ours, add_floor(repository, ours))}
    with Server(repository) as server, closing(Connection(server.http)) as connection:
        served = [connection.infer(request)["item_ids"][0].tolist() for request in requests[OURS]]
        if served != list(map(cinema.best_of, candidates)):
            sys.exit("it recommends other items than pandas and LightGBM")
        streams: dict[str, Iterator[float]] = {
            label: map(connection.seconds, itertools.cycle(own)) for label, own in requests.items()
        }
        streams[PARTS] = timed([functools.partial(parts, number) for number in range(USERS)])
        streams[f"{OURS}, without a server"] = timed([functools.partial(whole.run, None, one) for one in sent])
        spent: dict[str, list[float]] = {label: [] for label in streams}
        return take_turns({label: metered(one, spent[label]) for label, one in streams.items()}, ROUNDS), spent


def megabytes(cinema: Cinema, folder: Path) -> list[float]:
    """The working memory of a request with a long history, and with twice that. Each has a new process."""
    graph = only_graph(build(SPEC, folder))
    short, *long = (request_tensors(*cinema.visits(1, n)[0]) for n in (HISTORY, LONG_HISTORY, 2 * LONG_HISTORY))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return [pool.apply(working_megabytes, (graph, short, request)) for request in long]


def run(scratch: Path) -> Iterator[Figure]:
    (few := scratch / "few").mkdir()
    with threadpool_limits(1):
        cinema = Cinema(scratch, ITEMS)
        latencies, spent = compare(cinema, scratch)
    print(report.table({1: latencies}, baseline=FLOOR), end="\n\n")
    medians = (f"{label} {np.median(own) * 1e3:.2f}" for label, own in spent.items())
    print(f"Median CPU time, ms: {'; '.join(medians)}.\n")
    long, doubled = megabytes(cinema, scratch)
    with_few_items = megabytes(Cinema(few, FEW_ITEMS), few)[0]

    allowance = 2 * np.median(latencies[PARTS]) + np.median(latencies[FLOOR])
    share = np.median(latencies[OURS]) / allowance
    yield Figure("Latency, as times the floor plus twice the search and trees", share, at_most=1)
    yield Figure(f"Working memory for a history of {LONG_HISTORY:,} items, MB", long)
    yield Figure("The same, as times that with a tenth of the catalogue", long / with_few_items, at_most=1.5)
    yield Figure("With twice the history, as times that memory", doubled / long, at_most=2.5)
