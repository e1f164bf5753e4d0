"""Many clients for a long time, some of whose requests are malformed."""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.common import Figure, build, server_megabytes
from benchmarks.fused import EXAMPLE, example_rows, example_spec
from benchmarks.load import Connection, prepare
from gen_ensemble.runtime.server import Server

CLIENTS, SECONDS, MALFORMED = 32, 600, 0.01


def run(scratch: Path) -> Iterator[Figure]:
    rng, scores, cases = np.random.default_rng(0), np.load(EXAMPLE / "expected_scores.npy"), []
    for _ in range(200):
        chosen = rng.permutation(200)[: rng.integers(2, 65)]
        good = {name: values[:, None] for name, values in example_rows(chosen).items()}
        bad = good | {"C7": good["C7"][:1]}
        cases.append((prepare("soak_ens", good), prepare("soak_ens", bad), np.sort(scores[chosen])[::-1][:10]))

    def client(seed: int) -> Counter[str]:
        own, counts = np.random.default_rng(seed), Counter[str]()
        with closing(Connection(server.http)) as connection:
            while time.monotonic() < deadline:
                (good, bad, best), malformed = cases[own.integers(len(cases))], own.random() < MALFORMED
                try:
                    served = connection.infer(bad if malformed else good)["scores"][0, : len(best)]
                    counts["answered" if not malformed and np.allclose(served, best, atol=1e-5) else "wrong"] += 1
                except RuntimeError as error:
                    counts["refused" if malformed and "C7" in str(error) else "wrong"] += 1
        return counts

    with Server(build(example_spec("soak"), scratch)) as server, ThreadPoolExecutor(CLIENTS) as pool:
        deadline = time.monotonic() + SECONDS
        memory = []
        running = pool.map(client, range(CLIENTS))
        for _ in range(10):
            time.sleep(SECONDS / 10)
            memory.append(server_megabytes(server.process.pid))
        counts = sum(running, Counter[str]())
    print(f"{dict(counts)}; private MB each minute: {', '.join(f'{one:.0f}' for one in memory)}.\n")
    yield Figure("32 clients for 10 minutes, 1% malformed: requests mishandled", counts["wrong"], at_most=0)
    yield Figure("The same: memory at the end, as times that after two minutes", memory[-1] / memory[1], at_most=1.05)
