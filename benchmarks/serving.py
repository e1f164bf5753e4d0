"""Criteo preprocessing through Triton: gen-ensemble, merlin-systems and a model that does nothing."""

import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.common import Figure
from benchmarks.contenders import Contender, add_floor, add_merlin, add_merlin_cpp, add_ours
from benchmarks.criteo import SERVED, Columns, Workload
from benchmarks.load import Connection, measure
from gen_ensemble.runtime.server import Server

ROUNDS = 12
# Enough that, at 1,024 rows, a key is rarely still in the CPU's cache from its last use.
DISTINCT_REQUESTS = 64
CHECKED_REQUESTS = 4
FLOAT_TOLERANCE = 1e-6


def check_agreement(connection: Connection, ours: Contender, theirs: Contender, columns: Columns) -> None:
    actual, expected = (c.columns(connection.infer(c.request(columns))) for c in (ours, theirs))
    actual = {name.replace("__out__", "__"): values for name, values in actual.items()}
    require_same(actual, expected, ours.label, theirs.label)


def require_same(actual: Columns, expected: Columns, ours: str, theirs: str) -> None:
    if set(actual) != set(expected):
        sys.exit(f"{ours} returns {sorted(actual)} and {theirs} returns {sorted(expected)}")
    for name, b in expected.items():
        a, tolerance = actual[name], FLOAT_TOLERANCE if b.dtype.kind == "f" else 0
        if a.shape != b.shape or not np.allclose(a, b, tolerance, tolerance):
            sys.exit(f"{name} differs: {ours} gives {a!r} and {theirs} gives {b!r}")


def run(scratch: Path) -> Iterator[Figure]:
    workload, repository = Workload(), scratch / "models"
    workflow = workload.fit(scratch)
    ours = add_ours(repository, {"name": "ours", "workflow": {"path": "workflow", "columns": SERVED}}, scratch)
    merlin = add_merlin(repository, workflow, SERVED)
    cpp, floor = add_merlin_cpp(repository, merlin), add_floor(repository, like=ours)
    results = {}
    with Server(repository) as server, closing(Connection(server.http)) as connection:
        for rows in (1, 64, 1024):
            samples = [workload.sample(rows) for _ in range(DISTINCT_REQUESTS)]
            for columns in samples[:CHECKED_REQUESTS]:
                for theirs in (merlin, cpp):
                    check_agreement(connection, ours, theirs, columns)
            requests = {c.label: [c.request(s) for s in samples] for c in (ours, merlin, cpp, floor)}
            results[rows] = measure(connection, requests, ROUNDS)

    print(report.table(results, baseline=floor.label), end="\n\n")
    for rows, latencies in results.items():
        what = f"Criteo, {rows:,}-row requests"
        yield Figure(
            f"{what}: times the floor",
            report.ratio(latencies, ours.label, floor.label),
            at_most=2.2 if rows > 64 else 1.5,
        )
        for theirs, least in ((merlin, 100), (cpp, 20)) if rows <= 64 else ():
            yield Figure(
                f"{what}: times faster than {theirs.label}",
                report.ratio(latencies, theirs.label, ours.label),
                at_least=least,
            )
