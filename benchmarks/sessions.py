"""Session preprocessing through Triton, against merlin-systems."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import nvtabular as nvt
import pandas as pd

from benchmarks import report
from benchmarks.common import Figure
from benchmarks.contenders import add_merlin, add_ours
from benchmarks.criteo import Columns
from benchmarks.load import Connection, measure
from benchmarks.serving import ROUNDS, check_agreement
from gen_ensemble.runtime.server import Server


def events(rng: np.random.Generator, rows: int, sessions: int) -> Columns:
    return {
        "session": rng.integers(0, sessions, rows),
        "time": rng.permutation(rows),
        "item": rng.integers(0, 50_000, rows),
        "category": rng.integers(0, 300, rows),
        "price": rng.lognormal(2, 1, rows).astype(np.float32),
    }


def run(scratch: Path) -> Iterator[Figure]:
    rng, ops, repository = np.random.default_rng(0), nvt.ops, scratch / "models"
    encoded = ["item", "category"] >> ops.Categorify(out_path=str(scratch / "fitting"))
    listed = dict.fromkeys(("item", "category", "price"), "list")
    grouped = encoded + ["session", "time", "price"] >> ops.Groupby("session", ["time"], listed)  # noqa: RUF005
    workflow = nvt.Workflow(grouped["session"] + (grouped[[f"{name}_list" for name in listed]] >> ops.ListSlice(-10)))
    training = events(rng, 100_000, 5000)
    workflow.fit(nvt.Dataset(pd.DataFrame(training), cpu=True)).save(str(scratch / "workflow"))
    ours = add_ours(repository, {"name": "ours", "workflow": {"path": "workflow"}}, scratch)
    merlin, samples = add_merlin(repository, workflow, list(training)), [events(rng, 20, 1) for _ in range(64)]
    with Server(repository) as server, closing(Connection(server.http)) as connection:
        for columns in samples[:4]:
            check_agreement(connection, ours, merlin, columns)
        latencies = measure(connection, {c.label: [c.request(s) for s in samples] for c in (ours, merlin)}, ROUNDS)
    print(report.table({20: latencies}, baseline=ours.label), end="\n\n")
    yield Figure(
        "A session of 20 events: times faster than merlin-systems 23.8",
        report.ratio(latencies, merlin.label, ours.label),
        at_least=20,
    )
