"""Very large vocabularies against small ones, through Triton."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import nvtabular as nvt
import pandas as pd

from benchmarks.common import Figure, build, median_seconds, server_megabytes
from benchmarks.load import Connection, prepare
from gen_ensemble.runtime.server import Server


def _repository(keys: np.ndarray, folder: Path) -> Path:
    """Fitting so many keys takes minutes, so a small workflow gets its vocabulary file replaced."""
    workflow = nvt.Workflow(["key"] >> nvt.ops.Categorify(out_path=str(folder / "fitting")))
    workflow.fit(nvt.Dataset(pd.DataFrame({"key": keys[:10]}), cpu=True)).save(str(folder / "workflow"))
    vocabulary = pd.DataFrame({"key": keys}, pd.RangeIndex(3, 3 + len(keys)))
    vocabulary.to_parquet(folder / "workflow/categories/unique.key.parquet")
    return build({"name": "keys", "workflow": {"path": "workflow"}}, folder)


def _compare(what: str, keys: np.ndarray, scratch: Path) -> Iterator[Figure]:
    rng, sizes = np.random.default_rng(1), (1000, len(keys))
    repositories = [_repository(keys[:size], scratch / f"{keys.dtype}{size}") for size in sizes]
    loads, senders, servers = [], [], []
    with ExitStack() as stack:
        for size, repository in zip(sizes, repositories, strict=True):
            start = time.perf_counter()
            server = stack.enter_context(Server(repository))
            loads.append(time.perf_counter() - start)
            servers.append(server)
            connection, rows = (
                stack.enter_context(closing(Connection(server.http))),
                rng.integers(0, size, (1001, 64, 1)),
            )
            if not np.array_equal(
                connection.infer(prepare("keys_ens", {"key": keys[rows[0]]}))["key__out"], rows[0] + 3
            ):
                sys.exit(f"{what}: wrong ids")
            requests = iter([prepare("keys_ens", {"key": keys[chosen]}) for chosen in rows])
            senders.append(lambda connection=connection, requests=requests: connection.seconds(next(requests)))
        small, large = median_seconds(*senders, repeats=1000)
        least, most = (server_megabytes(server.process.pid) for server in servers)
    yield Figure(f"{what}, 64 rows: times the latency of 1,000 keys", large / small, at_most=1.5)
    yield Figure(f"{what}: the server's private MB beyond the {least:.0f} of 1,000 keys", most - least, at_most=50)
    yield Figure(f"{what}: times the start-up of 1,000 keys", loads[1] / loads[0], at_most=2)


def run(scratch: Path) -> Iterator[Figure]:
    numbers = pd.unique(np.random.default_rng(0).integers(0, 2**62, 10_000_000))
    yield from _compare("10 million integer keys", numbers, scratch)
    texts = np.array([f"{number:016x}" for number in numbers[:5_000_000].tolist()], object)
    yield from _compare("5 million string keys", texts, scratch)
