"""Criteo preprocessing with no server: `Pipeline.predict` against NVTabular's `Workflow.transform`."""

import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import gen_ensemble
from benchmarks import report
from benchmarks.common import Figure, build
from benchmarks.criteo import SERVED, Columns, Workload
from benchmarks.load import take_turns
from benchmarks.serving import CHECKED_REQUESTS, DISTINCT_REQUESTS, ROUNDS, require_same

OURS, THEIRS = "gen-ensemble", "NVTabular 23.8"


def run(scratch: Path) -> Iterator[Figure]:
    workload = Workload()
    workflow = workload.fit(scratch).remove_inputs(["label"])
    pipeline = gen_ensemble.load(build({"name": "ours", "workflow": {"path": "workflow", "columns": SERVED}}, scratch))
    results = {}
    for rows in (1, 64, 1024):
        samples = [workload.sample(rows) for _ in range(DISTINCT_REQUESTS)]
        for columns in samples[:CHECKED_REQUESTS]:
            ours, theirs = pipeline.predict(pd.DataFrame(columns)), workflow.transform(pd.DataFrame(columns))
            require_same(*({name: np.asarray(one[name]) for name in SERVED} for one in (ours, theirs)), OURS, THEIRS)
        timers = {OURS: _timed(pipeline.predict, samples), THEIRS: _timed(workflow.transform, samples)}
        results[rows] = take_turns(timers, ROUNDS)
    print(report.table(results, baseline=OURS), end="\n\n")
    ratio = report.ratio(results[64], THEIRS, OURS)
    yield Figure(f"Criteo in process, a DataFrame of 64 rows: times faster than {THEIRS}", ratio, at_least=100)


def _timed(transform: Callable[[pd.DataFrame], object], samples: list[Columns]) -> Iterator[float]:
    """Each call gets a new DataFrame, since pandas keeps the columns that were once taken from one."""
    for frame in map(pd.DataFrame, itertools.cycle(samples)):
        start = time.perf_counter()
        transform(frame)
        yield time.perf_counter() - start
