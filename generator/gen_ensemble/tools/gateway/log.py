"""Writes what was served as JSON Lines. A thread of its own does that, so that no request waits for the disk."""

from __future__ import annotations

import contextlib
import datetime
import logging
import os
import queue
import secrets
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from gen_ensemble.data.columns import OUT
from gen_ensemble.data.writers import writing
from gen_ensemble.tools.gateway.results import ID, ITEMS, SCORE, Result
from gen_ensemble.tools.gateway.service import Portion

FILE_BYTES = 64 << 20
_MOST_WAITING_BYTES = 64 << 20
# An output of one of these names would overwrite the log's own key.
_TAKEN = ("request_id", "time", "release")
_log = logging.getLogger(__name__)


def lines_of(portion: Portion, request_id: str, offset: int) -> list[bytes]:
    """Each row is one line, with the request's own columns, so that the log can be read as the input of `predict`."""
    contract = portion.release.contract
    defaults = {field.name: field.default_cell for field in contract.inputs if field.default is not None}
    about = {
        "served_request_id": request_id,
        "served_time": datetime.datetime.now(datetime.timezone.utc),
        "served_pipeline": portion.pipeline,
        "served_release": portion.release.number,
        **({"served_offset": offset} if contract.top_k else {}),
    }
    results: list[dict[str, Any]] = [_served(result, bool(contract.top_k)) for result in portion.results]
    if not portion.is_row_by_row:
        results = [{"served_results": portion.results if number == 0 else []} for number in range(len(portion.rows))]
    return [
        to_json({**about, **result, **defaults, **row}) + b"\n"
        for row, result in zip(portion.rows, results, strict=True)
    ]


def _served(result: Result, is_ranked: bool) -> dict[str, Any]:
    if not is_ranked:
        return {f"served_{name}{OUT * (name in _TAKEN)}": value for name, value in result.items()}
    items = result[ITEMS]
    return {"served_ids": [item.get(ID) for item in items], "served_scores": [item[SCORE] for item in items]}


@dataclass
class _File:
    path: Path
    hour: str
    size: int = 0


class ServedLog:
    def __init__(self, folder: Path, count_lost: Callable[[int], None]) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            probe = folder / f".{secrets.token_hex(4)}"
            probe.touch()
            probe.unlink()
        self._folder = folder
        self._count_lost = count_lost
        self._files: dict[str, _File] = {}
        self._waiting: queue.SimpleQueue[tuple[str, bytes] | None] = queue.SimpleQueue()
        # One thread adds to each of these, so their difference needs no lock.
        self._bytes_queued = 0
        self._bytes_taken = 0
        self._is_failing = False

    def add(self, route: str, lines: list[bytes]) -> None:
        if self._bytes_queued - self._bytes_taken > _MOST_WAITING_BYTES:
            self._count_lost(len(lines))
            return
        data = b"".join(lines)
        self._bytes_queued += len(data)
        self._waiting.put((route, data))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        writer = threading.Thread(target=self._write_all, daemon=True)
        writer.start()
        try:
            yield
        finally:
            self._waiting.put(None)
            writer.join(timeout=10)

    def _write_all(self) -> None:
        for route, data in iter(self._waiting.get, None):
            try:
                self._append(self._file_for(route), data)
                self._is_failing = False
            except OSError as error:
                self._count_lost(data.count(b"\n"))
                if not self._is_failing:
                    _log.warning("The log loses lines until it can be written again: %s", error)
                self._is_failing = True
            self._bytes_taken += len(data)

    def _file_for(self, route: str) -> _File:
        """A file is left after an hour or once it is large. Its name is unique, so that replicas can share a folder."""
        now = datetime.datetime.now(datetime.timezone.utc)
        hour = f"{now:%Y%m%dT%H}"
        file = self._files.get(route)
        if file is None or file.hour != hour or file.size >= FILE_BYTES or not file.path.exists():
            (self._folder / route).mkdir(parents=True, exist_ok=True)
            file = _File(self._folder / route / f"{now:%Y%m%dT%H%M%S}Z-{secrets.token_hex(4)}.jsonl", hour)
            self._files[route] = file
        return file

    @staticmethod
    def _append(file: _File, data: bytes) -> None:
        try:
            with file.path.open("ab") as stream:
                stream.write(data)
        except OSError:
            # Half a line, or an empty file, would stop whatever reads the folder.
            if file.size:
                os.truncate(file.path, file.size)
            else:
                file.path.unlink(missing_ok=True)
            raise
        file.size += len(data)
