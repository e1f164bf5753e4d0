"""Where parts are scored: here, in a pool of processes, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

import numpy as np

from gen_ensemble import extras
from gen_ensemble.batch.parts import Part
from gen_ensemble.batch.scorer import Outcome, Scorer
from gen_ensemble.errors import Error

# Starts scoring a part, and returns a function that waits for it.
Submit = Callable[[Scorer, Part], Callable[[], Outcome]]
# Starting processes takes about as long as scoring this many parts.
_PARTS_BEFORE_POOL = 3
_PR_SET_PDEATHSIG = 1


def _follow_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def workers(count: int, scheduler: str | None) -> Iterator[tuple[Submit, int]]:
    """Also gives how many parts to keep under way."""
    if scheduler:
        with _cluster(scheduler) as client:
            slots = max(sum(client.nthreads().values()), 1)
            # The part goes inside the task rather than being scattered, so a lost worker's task can be rerun.
            yield (lambda scorer, part: _on_cluster(client.submit(scorer, _compact(part), pure=False))), 2 * slots
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _follow_parent)
    submitted = 0

    def submit(scorer: Scorer, part: Part) -> Callable[[], Outcome]:
        nonlocal submitted
        submitted += 1
        if count == 1 or submitted <= _PARTS_BEFORE_POOL:
            return lambda: scorer(part)
        # Slices would otherwise be pickled with all that they were cut from.
        return pool.submit(scorer, _compact(part)).result

    try:
        yield submit, 1 if count == 1 else 2 * count
    except BrokenExecutor as error:
        raise Error("a worker process died", "Run again to resume, with fewer --workers if memory ran out.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _compact(part: Part) -> Part:
    return Part(part.table.take(np.arange(len(part.table))), part.own)


def _cluster(address: str) -> Any:
    distributed = extras.require("distributed", "dask")
    try:
        return distributed.Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"cannot reach the scheduler: {error}", where=address) from error


def _on_cluster(future: Any) -> Callable[[], Outcome]:
    def wait() -> Outcome:
        try:
            return future.result()
        except Error:
            raise
        except Exception as error:  # Dask's own, about the cluster
            remedy = "Check that the workers have this gen-ensemble installed, and run again to resume."
            raise Error(f"the cluster failed: {error!r}", remedy) from error

    return wait
