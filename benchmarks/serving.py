"""Time Criteo preprocessing through Triton: gen-ensemble, merlin-systems and a model that does nothing."""

import argparse
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.contenders import Contender, add_floor, add_merlin, add_ours
from benchmarks.criteo import SERVED, Columns, Workload
from benchmarks.load import Connection, measure
from gen_ensemble.runtime.server import Server

ROWS = (1, 64, 1024)
# Enough that, at 1,024 rows, a key is rarely still in the CPU's cache from its last use.
DISTINCT_REQUESTS = 64
CHECKED_REQUESTS = 8
FLOAT_TOLERANCE = 1e-6
REQUIRED_SPEEDUP = {1: 100, 64: 100}


def check_agreement(connection: Connection, ours: Contender, theirs: Contender, columns: Columns) -> None:
    actual, expected = (c.columns(connection.infer(c.request(columns))) for c in (ours, theirs))
    if not set(actual) == set(expected) == set(SERVED):
        sys.exit(f"{ours.label} returns {sorted(actual)} and {theirs.label} returns {sorted(expected)}")
    for name in SERVED:
        a, b = actual[name], expected[name]
        tolerance = FLOAT_TOLERANCE if b.dtype.kind == "f" else 0
        if (a.dtype, a.shape) != (b.dtype, b.shape) or not np.allclose(a, b, tolerance, tolerance):
            sys.exit(f"{name} differs: {ours.label} gives {a!r} and {theirs.label} gives {b!r}")


def progress(message: str) -> None:
    print(message, file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--rounds", type=int, default=24, help="turns per contender and request size")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")

    workload = Workload()
    results: dict[int, report.Latencies] = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        repository = scratch / "models"
        progress(f"Fitting a workflow with {workload.key_count:,} keys")
        workflow = workload.fit(scratch)
        ours = add_ours(repository, workflow, SERVED, scratch)
        merlin = add_merlin(repository, workflow, SERVED)
        floor = add_floor(repository, like=ours)

        progress("Starting Triton")
        with Server(repository) as server, closing(Connection(server.http)) as connection:
            for rows in ROWS:
                progress(f"Checking and timing {rows:,}-row requests")
                samples = [workload.sample(rows) for _ in range(DISTINCT_REQUESTS)]
                for columns in samples[:CHECKED_REQUESTS]:
                    check_agreement(connection, ours, merlin, columns)
                requests = {c.label: [c.request(s) for s in samples] for c in (ours, merlin, floor)}
                results[rows] = measure(connection, requests, rounds)

    print(report.table(results, baseline=floor.label), end="\n\n")
    missed = False
    for rows, latencies in results.items():
        speedup = report.ratio(latencies, merlin.label, ours.label)
        verdict = ""
        if required := REQUIRED_SPEEDUP.get(rows):
            missed |= speedup < required
            verdict = f" (target {required}: {'MISSED' if speedup < required else 'met'})"
        print(f"{rows:,}-row requests: {speedup:.1f} times faster than {merlin.label}{verdict}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
