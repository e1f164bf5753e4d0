"""A step of live tables that do not depend on each other, which it reads side by side."""

from __future__ import annotations

import functools
import json
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Mapping

from .base import ModelLocation, Runner, Unavailable
from .feast_client import StoreFailure, TimedOut
from .feast_table import FeastTable

if TYPE_CHECKING:
    from .base import Tensors

# Ends the name of each table's settings.
SETTINGS = ".table.json"
# A request that starts so soon after another timed out was queued behind it, and has waited as long.
_QUEUED = 0.005


@functools.lru_cache(maxsize=None)
def _readers(process: int) -> ThreadPoolExecutor:
    """A fork has none of its parent's threads."""
    return ThreadPoolExecutor(32, "live")


def _outcome(table: FeastTable, inputs: Tensors) -> Tensors | Exception:
    try:
        return table.rows(inputs)
    except Exception as error:
        return error


class FeastRunner(Runner):
    concatenates = False
    live_tables: list[FeastTable]

    def __init__(self, config: Mapping[str, Any], location: ModelLocation) -> None:
        super().__init__(config)
        self.live_tables = [
            FeastTable(json.loads(path.read_bytes())) for path in sorted(location.folder.glob(f"*{SETTINGS}"))
        ]
        self._queues = location.served
        self._timed_out: tuple[float, str] = (-math.inf, "")

    def run(self, inputs: Tensors) -> Tensors:
        """Reads those tables whose keys it is given. A server gives all."""
        if self._queues and time.monotonic() - self._timed_out[0] < _QUEUED:
            raise Unavailable(self._timed_out[1])
        tables = [table for table in self.live_tables if table.inputs[0] in inputs]
        others = [_readers(os.getpid()).submit(_outcome, table, inputs) for table in tables[1:]]
        outcomes = [*(_outcome(table, inputs) for table in tables[:1]), *(future.result() for future in others)]
        failures = [(table, outcome) for table, outcome in zip(tables, outcomes) if isinstance(outcome, Exception)]
        if not failures:
            return {name: array for outcome in outcomes if isinstance(outcome, dict) for name, array in outcome.items()}
        table, failure = max(failures, key=lambda pair: isinstance(pair[1], TimedOut))
        if not isinstance(failure, StoreFailure):
            raise failure
        message = f"the live table {table.name} cannot be read: {failure}"
        if isinstance(failure, TimedOut):
            self._timed_out = time.monotonic(), message
        raise Unavailable(message) from failure


load = FeastRunner
