"""`predict` on five million Criteo rows, against NVTabular's offline transform."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import nvtabular as nvt
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import COMMAND, Figure, build, watched
from benchmarks.criteo import SERVED, Workload

FILES, ROWS_PER_FILE = 10, 500_000


def run(scratch: Path) -> Iterator[Figure]:
    workload, rows = Workload(), scratch / "rows"
    workflow = workload.fit(scratch).remove_inputs(["label"])
    repository = build({"name": "ours", "workflow": {"path": "workflow", "columns": SERVED}}, scratch)
    rows.mkdir()
    for number in range(FILES):
        pq.write_table(pa.table(workload.sample(ROWS_PER_FILE)), rows / f"{number}.parquet")

    start = time.perf_counter()
    transformed = workflow.transform(nvt.Dataset(str(rows), engine="parquet", cpu=True, part_size="128MB"))
    transformed.to_ddf().to_parquet(str(scratch / "theirs"), write_index=False)
    theirs = time.perf_counter() - start
    _, small = watched([*COMMAND, "predict", repository, rows / "0.parquet", "-o", scratch / "small.parquet"])
    ours, large = watched([*COMMAND, "predict", repository, rows, "-o", scratch / "ours.parquet"])

    served = pq.ParquetFile(scratch / "ours.parquet")
    first, expected = served.read_row_group(0), pq.read_table(min((scratch / "theirs").glob("*.parquet")))
    same = all(np.allclose(first[name], expected[name][: len(first)], 1e-6, 1e-6) for name in SERVED)
    if not same or served.metadata.num_rows != FILES * ROWS_PER_FILE:
        sys.exit("the results differ")
    print(f"Ours takes {ours:.1f} s and {large:.0f} MB, and NVTabular {theirs:.1f} s.\n")
    yield Figure("5 million Criteo rows, Parquet to Parquet: times faster than NVTabular", theirs / ours, at_least=3)
    yield Figure("The same: times the peak memory of a tenth of the rows", large / small, at_most=1.2)
