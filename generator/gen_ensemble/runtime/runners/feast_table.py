"""A live table: reads the rows of some keys from Feast, and gives them as a request would carry those columns."""

from __future__ import annotations

import datetime
import math
import os
import time
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np

from .base import BadRequest
from .feast_client import FeastClient, StoreFailure

if TYPE_CHECKING:
    from .base import Tensors

_EMPTY = ("NULL_VALUE", "NOT_FOUND", "OUTSIDE_MAX_AGE")
# Redis reports a key that it lacks as present, with null values that were written at this time.
_NEVER = "1970-01-01T00:00:00Z"
_NO_TIME = -(2**63)
_FLOATS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


class FeastTable:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self.name: str = settings["table"]
        entity = settings["entity"]
        self._entities: list[str] = [entity] if isinstance(entity, str) else entity
        # For each entity in turn: its keys, and whether each is null.
        self.inputs: list[str] = settings["inputs"]
        self.outputs = [name for column in settings["columns"] for name in column["tensors"]]
        # By process, since a fork would share them. In process, several threads may each hold one.
        self._idle: dict[int, list[FeastClient]] = {}

    def rows(self, inputs: Tensors) -> Tensors:
        settings = self._settings
        given = [inputs[name].ravel().tolist() for name in self.inputs]
        sent = [None if any(nulls) else key for key, nulls in zip(zip(*given[::2]), zip(*given[1::2]))]
        keys = [key for key in dict.fromkeys(sent) if key is not None]
        key_rows = {key: row for row, key in enumerate(keys)}
        # The row after the last is that of a null key.
        rows = [len(keys) if key is None else key_rows[key] for key in sent]
        columns, known = self._read(keys)
        if settings["refuses"] and not (all(known) and None not in sent):
            raise BadRequest(f"{settings['key']} must be a key of the table {self.name}")
        return {
            name: array for column in settings["columns"] for name, array in _tensors(column, columns, rows).items()
        }

    def _get(self, request: dict[str, Any]) -> Any:
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            client = idle.pop()
        except IndexError:
            client = FeastClient(self.name, self._settings["url"], self._settings["timeout_ms"])
        try:
            return client.get(request)
        finally:
            idle.append(client)

    def _read(self, keys: list[Any]) -> tuple[dict[str, list[Any]], list[bool]]:
        """Returns each column's values, with one more for null keys, and whether the store knows each key."""
        settings = self._settings
        names = [column["name"] for column in self._settings["columns"]]
        if not keys:
            return {name: [None] for name in names}, []
        entities = dict(zip(self._entities, map(list, zip(*keys))))
        answer = self._get({**settings["asked"], "entities": entities})
        try:
            results = _results(answer, entities, len(keys))
            for name in names:
                if name not in results:
                    raise StoreFailure(f"the answer has no feature {name}, only {', '.join(results) or 'the keys'}")
            known = [
                any(_is_known(result, row) for result in results.values())
                for row in range(len(keys) if settings["refuses"] else 0)
            ]
            columns = {column["name"]: _values(column, results[column["name"]]) for column in settings["columns"]}
            return {name: [*values, None] for name, values in columns.items()}, known
        except (LookupError, TypeError, AttributeError) as error:
            raise StoreFailure("the answer is not that of Feast's feature server") from error


def _results(answer: Any, entities: Mapping[str, list[Any]], key_count: int) -> dict[str, Any]:
    """Returns the results by feature.

    They follow the answer's own list of names, in which an entity may stand anywhere.
    """
    names = answer["metadata"]["feature_names"]
    results = dict(zip(names, answer["results"]))
    if not len(names) == len(results) == len(answer["results"]):
        raise StoreFailure("the answer's names do not match its results")
    if any(not key_count == len(result["values"]) == len(result["statuses"]) for result in results.values()):
        raise StoreFailure(f"the answer does not have a row for each of {key_count} keys")
    # The store gives keys back in its entity's type.
    for entity, keys in entities.items():
        if list(map(str, results.pop(entity)["values"])) != list(map(str, keys)):
            raise StoreFailure("the answer is about other keys than were sent; check the entity's type")
    return results


def _is_known(result: Any, row: int) -> bool:
    status = result["statuses"][row]
    times = result.get("event_timestamps")
    if status != "PRESENT":
        return status in ("NULL_VALUE", "OUTSIDE_MAX_AGE")
    return result["values"][row] is not None or bool(times and times[row] != _NEVER)


def _values(column: Mapping[str, Any], result: Any) -> list[Any]:
    name = column["name"]
    for status in set(result["statuses"]) - {"PRESENT", *_EMPTY}:
        raise StoreFailure(f"the status of {name} is {status}")
    values = [value if status == "PRESENT" else None for value, status in zip(result["values"], result["statuses"])]
    if not column.get("max_age") or all(value is None for value in values):
        return values
    # Feast's Python server gives a value of any age as present.
    times = result.get("event_timestamps", ())
    if len(times) != len(values):
        raise StoreFailure(f"the answer does not tell how old the values of {name} are, which its max_age needs")
    # Every server writes these times in UTC and RFC 3339, so their text sorts as they do.
    oldest = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(max(0, time.time() - column["max_age"])))
    return [value if written >= oldest else None for value, written in zip(values, times)]


def _cell(value: Any, column: Mapping[str, Any]) -> Any:
    kind = column["type"]
    own = type(value)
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
    name = column["name"]
    dtype = np.dtype(column["dtype"])
    cells = columns[column["name"]]
    try:
        if not column["is_list"]:
            return {column["tensors"][0]: np.array([_cell(cell, column) for cell in cells], dtype)[rows, None]}
        for cell in cells:
            if not isinstance(cell, (list, type(None))):
                raise ValueError(cell)
        lists = [[_cell(element, column) for element in cell or ()] for cell in cells]
    except (ValueError, OverflowError) as error:
        wanted = f"{'a list of ' if column['is_list'] else ''}{column['type']}"
        raise StoreFailure(f"{name} must be {wanted}, and the store has {str(error)[:60]!r}") from error
    values = np.array([element for row in rows for element in lists[row]], dtype)
    return dict(zip(column["tensors"], (values, np.cumsum([0, *(len(lists[row]) for row in rows)], dtype=np.int32))))
