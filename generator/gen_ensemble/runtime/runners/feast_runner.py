"""A live table: reads the rows of some keys from Feast, and gives them as a request would carry those columns."""

from __future__ import annotations

import datetime
import json
import math
import os
import threading
import time
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np

from .base import BadRequest, Place, Runner, Unavailable
from .feast_client import Client, StoreFailure, TimedOut

if TYPE_CHECKING:
    from .base import Tensors

KEYS, NULLS = "keys:values", "keys:null"
_EMPTY = ("NULL_VALUE", "NOT_FOUND", "OUTSIDE_MAX_AGE")
# Redis reports a key that it lacks as present, with null values that were written at this time.
_NEVER = "1970-01-01T00:00:00Z"
_NO_TIME = -(2**63)
_FLOATS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# A request that starts so soon after another timed out was queued behind it, and has waited as long.
_QUEUED = 0.005
# Triton 24.10 hangs or crashes if a step fails before the steps beside it have been handed their requests.
# A step with this parameter therefore fails no sooner than so many seconds after it began.
BESIDE_OTHERS, _EARLIEST_FAILURE = "beside_others", 0.05


class FeastRunner(Runner):
    concatenates = False

    def __init__(self, config: Mapping[str, Any], place: Place) -> None:
        super().__init__(config)
        self._settings = json.loads((place.folder / "settings.json").read_bytes())
        self._queues, self._own = place.served, threading.local()
        self._timed_out: tuple[float, str] = (-math.inf, "")
        self._lingers = place.served and BESIDE_OTHERS in config.get("parameters", {})

    def run(self, inputs: Tensors) -> Tensors:
        start = time.monotonic()
        try:
            return self._run(inputs)
        except Exception:
            if self._lingers:
                time.sleep(max(0, start + _EARLIEST_FAILURE - time.monotonic()))
            raise

    def _run(self, inputs: Tensors) -> Tensors:
        settings = self._settings
        sent = [
            None if null else key for key, null in zip(inputs[KEYS].ravel().tolist(), inputs[NULLS].ravel().tolist())
        ]
        keys = [key for key in dict.fromkeys(sent) if key is not None]
        places = {key: place for place, key in enumerate(keys)}
        # The row after the last is that of a null key.
        rows = [places.get(key, len(keys)) for key in sent]
        try:
            columns, known = self._read(keys)
            if settings["refuses"] and not (all(known) and None not in sent):
                raise BadRequest(f"{settings['key']} must be a key of the table {settings['table']}")
            return {name: array for one in settings["columns"] for name, array in _tensors(one, columns, rows).items()}
        except StoreFailure as error:
            raise Unavailable(f"the live table {settings['table']} cannot be read: {error}") from error

    def _read(self, keys: list[Any]) -> tuple[dict[str, list[Any]], list[bool]]:
        """Each column's values, with one more for null keys, and whether the store knows each key."""
        settings, names = self._settings, [one["name"] for one in self._settings["columns"]]
        if not keys:
            return {name: [None] for name in names}, []
        if self._queues and time.monotonic() - self._timed_out[0] < _QUEUED:
            raise StoreFailure(self._timed_out[1])
        # In process, threads share a runner, and a fork would share its connection.
        if getattr(self._own, "process", None) != os.getpid():
            self._own.process = os.getpid()
            self._own.client = Client(settings["table"], settings["url"], settings["timeout_ms"])
        try:
            answer = self._own.client.get({**settings["asked"], "entities": {settings["entity"]: keys}})
        except TimedOut as error:
            self._timed_out = time.monotonic(), str(error)
            raise
        try:
            results = _results(answer, settings["entity"], keys)
            for name in names:
                if name not in results:
                    raise StoreFailure(f"the answer has no feature {name}, only {', '.join(results) or 'the keys'}")
            known = [
                any(_is_known(one, row) for one in results.values())
                for row in range(len(keys) if settings["refuses"] else 0)
            ]
            return {name: [*_values(name, results[name]), None] for name in names}, known
        except (LookupError, TypeError, AttributeError) as error:
            raise StoreFailure("the answer is not that of Feast's feature server") from error


def _results(answer: Any, entity: str, keys: list[Any]) -> dict[str, Any]:
    """By feature. They follow the answer's own list of names, in which the entity may stand anywhere."""
    names = answer["metadata"]["feature_names"]
    results = dict(zip(names, answer["results"]))
    if not len(names) == len(results) == len(answer["results"]):
        raise StoreFailure("the answer's names do not match its results")
    if any(not len(keys) == len(one["values"]) == len(one["statuses"]) for one in results.values()):
        raise StoreFailure(f"the answer does not have a row for each of {len(keys)} keys")
    # The store gives keys back in its entity's type.
    if list(map(str, results.pop(entity)["values"])) != list(map(str, keys)):
        raise StoreFailure("the answer is about other keys than were sent; check the entity's type")
    return results


def _is_known(result: Any, row: int) -> bool:
    status, times = result["statuses"][row], result.get("event_timestamps")
    if status != "PRESENT":
        return bool(status == "NULL_VALUE")
    return result["values"][row] is not None or bool(times and times[row] != _NEVER)


def _values(name: str, result: Any) -> list[Any]:
    for status in set(result["statuses"]) - {"PRESENT", *_EMPTY}:
        raise StoreFailure(f"the status of {name} is {status}")
    return [value if status == "PRESENT" else None for value, status in zip(result["values"], result["statuses"])]


def _cell(value: Any, column: Mapping[str, Any]) -> Any:
    kind, own = column["type"], type(value)
    if value is None or (kind == "timestamp" and value == _NO_TIME):
        return math.nan if kind.startswith("float") else column["null"]
    if kind == "string":
        if own is str and "\0" not in value:
            return value
    elif kind.startswith("float"):
        if own in (float, int, bool) or (own is str and value in _FLOATS):
            return float(_FLOATS.get(value, value))
    elif kind == "timestamp" and own is str:
        moment = datetime.datetime.fromisoformat(value.replace("Z", "+00:00"))
        # The Go server writes times as Arrow does, in UTC with or without a zone.
        return _cell(round(moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()), column)
    elif own in (int, bool) or (own is float and value.is_integer() and abs(value) <= 2**53):
        number = int(value) * (10**9 if kind == "timestamp" else 1)
        if column["least"] <= number <= column["most"]:
            return number
    raise ValueError(value)


def _tensors(column: Mapping[str, Any], columns: Mapping[str, list[Any]], rows: list[int]) -> Tensors:
    name, dtype, cells = column["name"], np.dtype(column["dtype"]), columns[column["name"]]
    try:
        if not column["is_list"]:
            return {column["tensors"][0]: np.array([_cell(one, column) for one in cells], dtype)[rows, None]}
        for one in cells:
            if not isinstance(one, (list, type(None))):
                raise ValueError(one)
        lists = [[_cell(element, column) for element in one or ()] for one in cells]
    except (ValueError, OverflowError) as error:
        wanted = f"{'a list of ' if column['is_list'] else ''}{column['type']}"
        raise StoreFailure(f"{name} must be {wanted}, and the store has {str(error)[:60]!r}") from error
    values = np.array([element for row in rows for element in lists[row]], dtype)
    return dict(zip(column["tensors"], (values, np.cumsum([0, *(len(lists[row]) for row in rows)], dtype=np.int32))))


load = FeastRunner
