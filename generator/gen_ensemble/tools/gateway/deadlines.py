"""Stops tasks that take too long. One timer serves them all, since a timer for each would slow every request."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


class Overdue(Exception):
    pass


class Deadlines:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # All tasks get equally long, so the one that was added first is due first.
        self._due: dict[asyncio.Task[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def limit(self, work: Awaitable[T]) -> T:
        """Raises `Overdue` if the work takes too long. Calls cannot be nested."""
        task = asyncio.current_task()
        assert task
        self._due[task] = time.monotonic() + self._seconds
        if self._timer is None:
            self._timer = task.get_loop().call_later(self._seconds, self._cancel_overdue)
        try:
            return await work
        except asyncio.CancelledError:
            if task in self._due:  # Someone else cancelled it.
                raise
            raise Overdue from None
        finally:
            self._due.pop(task, None)

    def _cancel_overdue(self) -> None:
        self._timer = None
        now = time.monotonic()
        for task, due in list(self._due.items()):
            if due > now:
                self._timer = asyncio.get_running_loop().call_later(due - now, self._cancel_overdue)
                return
            del self._due[task]
            task.cancel()
