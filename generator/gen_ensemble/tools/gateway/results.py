"""A pipeline's results as JSON values, and the schema that describes them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import OUT
from gen_ensemble.data.contract import COUNT, ITEM_IDS, LARGEST_SAFE_INTEGER, SCORES, Contract, Output
from gen_ensemble.tools.gateway.rows import map_leaves

Result = dict[str, Any]
# By an output's name, its cell in each result. A time is a number of nanoseconds.
Columns = dict[str, list[Any]]
ITEMS = "items"
ID = "id"
SCORE = "score"
# The key under which a split names the pipeline that answered.
PIPELINE = "pipeline"
_JSON_TYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "number", "O": "string"}


def columns_of(table: pa.Table) -> Columns:
    return {name: table[name].cast(_without_times(table[name].type)).to_pylist() for name in table.column_names}


class ResultModel:
    def __init__(self, contract: Contract) -> None:
        self._contract = contract
        outputs = [output for output in contract.outputs if not (contract.top_k and _is(output, COUNT))]
        # An item's id and score come first.
        ranked = sorted((output for output in outputs if output.ranked), key=lambda output: not _is(output, ITEM_IDS))
        self._of_items = {self._item_key(output): output for output in ranked}
        taken = (ITEMS, PIPELINE) if contract.top_k else (PIPELINE,)
        self._of_result = {_unless_taken(output.name, taken): output for output in outputs if not output.ranked}
        self._converters = {output.name: convert for output in outputs if (convert := self._converter(output))}

    @staticmethod
    def _item_key(output: Output) -> str:
        if _is(output, ITEM_IDS) or _is(output, SCORES):
            return ID if output.name == ITEM_IDS else SCORE
        return _unless_taken(output.name, (ID, SCORE))

    def convert(self, columns: Columns) -> list[Result]:
        columns = columns | {name: map_leaves(columns[name], convert) for name, convert in self._converters.items()}
        results = []
        for row in range(len(next(iter(columns.values())))):
            result: Result = {}
            if self._contract.top_k:
                lists = [columns[output.name][row] for output in self._of_items.values()]
                result[ITEMS] = [dict(zip(self._of_items, cells, strict=True)) for cells in zip(*lists, strict=True)]
            for key, output in self._of_result.items():
                result[key] = columns[output.name][row]
            results.append(result)
        return results

    def _converter(self, output: Output) -> Callable[[Any], Any] | None:
        if output.type == "timestamp":
            return _iso_time
        if output.dtype.kind == "f":
            # In `scores`, the lowest float stands for no score, and the highest for infinity.
            limit = float(np.finfo(output.dtype).max) if _is(output, SCORES) else math.inf
            return lambda value: value if -limit < value < limit else None
        if _is(output, ITEM_IDS) and output.dtype.kind in "iu" and self._contract.has_large_ids is not False:
            return str if self._contract.has_large_ids else _text_if_large
        return None

    def schema(self) -> dict[str, Any]:
        properties = {key: self._schema_of(output) for key, output in self._of_result.items()}
        return object_schema(properties)

    def item_schema(self) -> dict[str, Any] | None:
        properties = {key: self._schema_of(output) for key, output in self._of_items.items()}
        return object_schema(properties) if self._contract.top_k else None

    def _schema_of(self, output: Output) -> dict[str, Any]:
        types = ["string" if output.type == "timestamp" else _JSON_TYPES[output.dtype.kind]]
        if _is(output, ITEM_IDS) and types == ["integer"]:
            types = {True: ["string"], False: types, None: ["integer", "string"]}[self._contract.has_large_ids]
        is_an_items_id = _is(output, ITEM_IDS) and self._contract.top_k != "rows"
        if (output.null is not None and not is_an_items_id) or output.dtype.kind == "f":
            types = [*types, "null"]
        schema: dict[str, Any] = {"type": types[0] if len(types) == 1 else types}
        if output.type == "timestamp":
            schema["format"] = "date-time"
        if output.is_list:
            return {"type": "array", "items": schema}
        if output.scalar or output.ranked:
            return schema
        # The contract does not tell how many axes a model's own tensor has.
        return {"type": "array", "items": {"anyOf": [schema, {"type": "array", "items": {}}]}}


def object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _is(output: Output, name: str) -> bool:
    """A raw column may have the name of one of the ranking's own outputs, and then has a suffix."""
    return output.name == name and not output.suffix and (output.ranked or name == COUNT)


def _unless_taken(name: str, taken: tuple[str, ...]) -> str:
    return name + OUT if name in taken else name


def _without_times(kind: pa.DataType) -> pa.DataType:
    """Python's own times would lose the nanoseconds."""
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.int64() if pa.types.is_timestamp(kind) else kind


def _iso_time(nanoseconds: int) -> str:
    return f"{np.datetime_as_string(np.datetime64(nanoseconds, 'ns')).rstrip('0').rstrip('.')}Z"


def _text_if_large(item: int) -> int | str:
    return str(item) if abs(item) > LARGEST_SAFE_INTEGER else item
