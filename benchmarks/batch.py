"""`predict` on five million Criteo rows, against NVTabular's offline transform."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import nvtabular as nvt
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import COMMAND, CORES, Figure, build, watched
from benchmarks.criteo import SERVED, Workload

FILES, ROWS_PER_FILE = 10, 500_000
TURNS = 5


def run(scratch: Path) -> Iterator[Figure]:
    workload, rows = Workload(), scratch / "rows"
    workflow = workload.fit(scratch).remove_inputs(["label"])
    repository = build({"name": "plain", "workflow": {"path": "workflow", "columns": SERVED}}, scratch)
    rows.mkdir()
    for number in range(FILES):
        pq.write_table(pa.table(workload.sample(ROWS_PER_FILE)), rows / f"{number}.parquet")
    expected, output = scratch / "theirs", scratch / "ours.parquet"

    def theirs() -> tuple[float, float]:
        shutil.rmtree(expected, ignore_errors=True)
        os.sync()  # so that nobody waits for another's writes
        start = time.perf_counter()
        transformed = workflow.transform(nvt.Dataset(str(rows), engine="parquet", cpu=True, part_size="128MB"))
        threads = {"scheduler": "threads", "num_workers": CORES}
        transformed.to_ddf().to_parquet(str(expected), write_index=False, compute_kwargs=threads)
        return time.perf_counter() - start, np.nan

    def ours(source: Path) -> tuple[float, float]:
        output.unlink(missing_ok=True)
        os.sync()
        return watched([*COMMAND, "predict", repository, source, "-o", output])

    turns = [[theirs(), ours(rows / "0.parquet"), ours(rows)] for _ in range(TURNS)]
    (their_time, _, our_time), (_, small, large) = np.median(turns, axis=0).T
    compare(output, expected)
    sizes = output.stat().st_size / 1e6, sum(path.stat().st_size for path in expected.iterdir()) / 1e6
    print(f"On {CORES} cores, ours takes {our_time:.1f} s and {large:.0f} MB, and NVTabular {their_time:.1f} s.")
    print("Our output has {:,.0f} MB, and NVTabular's {:,.0f} MB.\n".format(*sizes))
    what = "5 million Criteo rows, Parquet to Parquet: times faster than NVTabular"
    yield Figure(what, their_time / our_time, at_least=3)
    yield Figure("The same: times the size of NVTabular's output", sizes[0] / sizes[1], at_most=1)
    yield Figure("The same: times the peak memory of a tenth of the rows", large / small, at_most=1.2)


def compare(output: Path, expected: Path) -> None:
    parts = sorted(expected.glob("*.parquet"), key=lambda path: int(path.suffixes[0][1:]))
    for name in SERVED:
        ours, theirs = (pq.read_table(files, columns=[name])[0].to_numpy() for files in (output, parts))
        tolerance = 1e-6 if ours.dtype.kind == "f" else 0
        if not len(ours) == len(theirs) == FILES * ROWS_PER_FILE or not np.allclose(ours, theirs, tolerance, tolerance):
            sys.exit(f"the results differ in {name}")
