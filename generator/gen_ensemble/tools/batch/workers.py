"""Where parts are scored: here, in a pool of threads or processes, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import multiprocessing
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from gen_ensemble import extras
from gen_ensemble.errors import Error
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.splitting.parts import InputPart
from gen_ensemble.tools.batch.scorer import ScoredPart, Scorer

# Starts scoring a part, and returns a function that waits for it.
Submit = Callable[[InputPart], Callable[[], ScoredPart]]
# Also how many parts to keep under way.
Workers = tuple[Submit, int]
# Starting processes takes about as long as scoring this many parts.
_PARTS_BEFORE_POOL = 3
_PR_SET_PDEATHSIG = 1


def workers(scorer: Scorer, count: int, scheduler: str | None) -> contextlib.AbstractContextManager[Workers]:
    if scheduler:
        return _dask(scorer, scheduler)
    # Even one thread gains, since it scores while this one reads and saves.
    if scorer.suits_threads():
        return _threads(scorer, count)
    if count == 1:
        return contextlib.nullcontext((lambda part: functools.partial(scorer, part), 1))
    return _processes(scorer, count)


@contextlib.contextmanager
def _threads(scorer: Scorer, count: int) -> Iterator[Workers]:
    """They share one copy of the model, and no part is pickled."""
    opened = scorer.open()
    stopping = threading.Event()

    def send(request: Tensors) -> Tensors:
        if stopping.is_set():  # a thread cannot be killed, and a part may take minutes
            raise CancelledError
        return opened(request)

    with ThreadPoolExecutor(count) as pool:
        try:
            yield (lambda part: pool.submit(scorer, part, send).result), count + 1
        finally:
            stopping.set()


def _follow_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def _processes(scorer: Scorer, count: int) -> Iterator[Workers]:
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _follow_parent)
    numbers = itertools.count()

    def submit(part: InputPart) -> Callable[[], ScoredPart]:
        if next(numbers) < _PARTS_BEFORE_POOL:
            return functools.partial(scorer, part)
        return pool.submit(scorer, _compact(part)).result

    try:
        yield submit, 2 * count
    except BrokenExecutor as error:
        raise Error("a worker process died", "Run again to resume, with fewer --workers if memory ran out.") from error
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _dask(scorer: Scorer, address: str) -> Iterator[Workers]:
    distributed = extras.require("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"cannot reach the scheduler: {error}", where=address) from error
    with client, warnings.catch_warnings():
        slots = max(sum(client.nthreads().values()), 1)
        # The part goes inside the task rather than being scattered, so a lost worker's task can be rerun.
        warnings.filterwarnings("ignore", "Large object|Sending large graph")
        yield (lambda part: _on_cluster(client.submit(scorer, _compact(part), pure=False))), 2 * slots


def _compact(part: InputPart) -> InputPart:
    """A slice would otherwise be pickled with all that it was cut from."""
    return replace(part, table=part.table.take(np.arange(len(part.table))))


def _on_cluster(future: Any) -> Callable[[], ScoredPart]:
    def wait() -> ScoredPart:
        try:
            return future.result()
        except Error:
            raise
        except Exception as error:  # Dask's own, about the cluster
            remedy = "Check that the workers have this gen-ensemble installed, and run again to resume."
            raise Error(f"the cluster failed: {error!r}", remedy) from error

    return wait
