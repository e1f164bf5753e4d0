"""A very large table against a small one: the build's memory, and a request's time through Triton."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import nvtabular as nvt
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.common import COMMAND, Figure, median_seconds, peak_resident, write_spec
from benchmarks.load import Connection, prepare
from gen_ensemble.runtime.server import Server

SIZES, REQUEST_ROWS, REPEATS = (5_000, 5_000_000), (64, 1024), 500
NUMBERS, CODES, TEXTS = ([f"{kind}{n}" for n in range(count)] for kind, count in (("x", 10), ("c", 6), ("s", 3)))


def _features(rows: int) -> pa.Table:
    rng = np.random.default_rng(0)
    words, offsets = pa.array([f"word{n}" for n in range(1000)]), np.append(0, np.cumsum(rng.integers(1, 5, rows)))
    return pa.table(
        {name: pa.array(rng.exponential(9, rows).astype(np.float32), mask=rng.random(rows) < 0.1) for name in NUMBERS}
        | {name: rng.integers(0, 1000, rows) for name in CODES}
        | {name: words.take(rng.integers(0, 1000, rows)) for name in TEXTS}
        | {"tags": pa.ListArray.from_arrays(offsets, rng.integers(0, 1000, offsets[-1]))}
    )


def _fit(features: pa.Table, folder: Path) -> nvt.Workflow:
    encoded = [*CODES, *TEXTS, "tags"] >> nvt.ops.Categorify(out_path=str(folder / "fitting"))
    workflow = nvt.Workflow(encoded + (NUMBERS >> nvt.ops.FillMissing() >> nvt.ops.LogOp() >> nvt.ops.Normalize()))
    workflow.fit(nvt.Dataset(features.to_pandas(), cpu=True)).save(str(folder / "workflow"))
    return workflow


def _check(connection: Connection, table: pa.Table, workflow: nvt.Workflow) -> None:
    rows = table.take(np.random.default_rng(2).integers(0, len(table), 1024)).to_pandas()
    expected = workflow.transform(nvt.Dataset(rows, cpu=True)).to_ddf().compute()
    served = connection.infer(prepare("items_ens", {"item": rows[["item"]].to_numpy()}))
    for name in expected:
        values = served["tags__out__values" if name == "tags" else f"{name}__out"].ravel()
        if not np.allclose(values, np.hstack(expected[name]), rtol=0, atol=1e-5):
            sys.exit(f"{name} differs from NVTabular's")


def _compare(what: str, table: pa.Table, workflow: nvt.Workflow, scratch: Path) -> Iterator[Figure]:
    spec = {"name": "items", "workflow": {"path": "../workflow"}}
    spec["tables"] = {"items": {"path": "items.parquet", "key": "item"}}
    folders, rng = [scratch / str(size) for size in SIZES], np.random.default_rng(1)
    for size, folder in zip(SIZES, folders, strict=True):
        folder.mkdir()
        pq.write_table(table[:size], folder / "items.parquet")
        seconds, memory = peak_resident([*COMMAND, "build", write_spec(spec, folder)])
    yield Figure(f"{what}: peak resident MB of the build, which takes {seconds:.0f} s", memory, at_most=1500)
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(folder / "build/items/model_repository")) for folder in folders]
        connections = [stack.enter_context(closing(Connection(server.http))) for server in servers]
        for size, connection in zip(SIZES, connections, strict=True):
            _check(connection, table[:size], workflow)
        keys = table["item"].to_numpy()
        for rows in REQUEST_ROWS:
            senders = []
            for size, connection in zip(SIZES, connections, strict=True):
                chosen = rng.integers(0, size, (REPEATS + 1, rows, 1))
                requests = iter([prepare("items_ens", {"item": keys[one]}) for one in chosen])
                senders.append(lambda connection=connection, requests=requests: connection.seconds(next(requests)))
            small, large = median_seconds(*senders, repeats=REPEATS)
            measured = f"{rows:,} rows ({1000 * large:.2f} ms)"
            yield Figure(f"{what}, {measured}: times the latency of 5,000 keys", large / small, at_most=1.3)
    for folder in folders:
        shutil.rmtree(folder)


def run(scratch: Path) -> Iterator[Figure]:
    features = _features(SIZES[-1])
    workflow = _fit(features[:50_000], scratch)
    numbers = pa.array(pd.unique(np.random.default_rng(3).integers(0, 2**62, len(features))))
    texts = pc.binary_join_element_wise("sku", numbers.cast(pa.string()), "-")
    for what, keys in (("5 million integer keys", numbers), ("5 million text keys", texts)):
        yield from _compare(what, features.append_column("item", keys), workflow, scratch)
