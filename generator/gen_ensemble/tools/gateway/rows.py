"""The rows that a request may hold, as a model that is made from a pipeline's contract."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, TypeAdapter, ValidationError, WithJsonSchema
from typing_extensions import NotRequired, TypedDict

from gen_ensemble.data.columns import Field
from gen_ensemble.data.rows import arrow_type, conform
from gen_ensemble.errors import Error, Refused, suggest
from gen_ensemble.tools.gateway.failures import Failure

MOST_ROWS = 10_000
Row = dict[str, Any]
_MOST_DETAILS = 20
_INTEGER = r"^-?[0-9]{1,20}$"
_FRACTION_OF_A_SECOND = re.compile(r"(?<=:\d\d)[.,](\d+)")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
_STRICT = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
_TIME = TypeAdapter(datetime.datetime)


class RowModel:
    def __init__(self, fields: Sequence[Field], packaged: Mapping[str, str], extra_key: str | None = None) -> None:
        """`packaged` are the columns that tables supply. `extra_key` is required, though no pipeline reads it."""
        self._fields = fields
        self._packaged = packaged
        types: dict[str, Any] = {extra_key: str | int} if extra_key else {}
        types |= {field.name: _cell(field) if field.default is None else NotRequired[_cell(field)] for field in fields}
        row = pydantic.with_config(_STRICT)(TypedDict("Row", types))  # type: ignore[operator]
        rows: Any = Annotated[list[row], pydantic.Field(max_length=MOST_ROWS)]  # type: ignore[valid-type]
        self._one: TypeAdapter[Row] = TypeAdapter(row)
        self._several: TypeAdapter[list[Row]] = TypeAdapter(rows)
        self._defaults = {field.name: field.default_cell for field in fields if field.default is not None}

    def parse(self, body: bytes) -> tuple[list[Row], bool]:
        """Returns the rows, and whether the body was an array."""
        is_array = body.lstrip()[:1] == b"["
        try:
            rows = self._several.validate_json(body) if is_array else [self._one.validate_json(body)]
        except ValidationError as error:
            raise self._failure(error) from error
        return rows, is_array

    def schema(self) -> dict[str, Any]:
        schema = self._one.json_schema()
        for name, default in self._defaults.items():
            schema["properties"][name]["description"] = f"Default: {default!r}."
        return schema

    def _failure(self, error: ValidationError) -> Failure:
        failure = Failure(422, "")
        failure.details = []
        for detail in error.errors(include_url=False, include_input=False)[:_MOST_DETAILS]:
            message = detail["msg"].removeprefix("Value error, ")
            if detail["type"] == "extra_forbidden":
                message = self._about_unknown(str(detail["loc"][-1]))
            failure.details.append({"loc": ["body", *detail["loc"]], "msg": message, "type": detail["type"]})
        return failure

    def _about_unknown(self, key: str) -> str:
        if key in self._packaged:
            return f"The table {self._packaged[key]} supplies {key}, so leave it out"
        return f"The pipeline takes no such key. {suggest(key[:100], [field.name for field in self._fields])}".strip()


def as_table(rows: Sequence[Row], fields: Sequence[Field]) -> pa.Table:
    """The rows may have been validated for the release before this one."""
    columns = {}
    try:
        for field in fields:
            if field.default is None and not all(field.name in row for row in rows):
                raise Refused(f"the pipeline has just begun to need {field.name}")
            default = field.default_cell
            columns[field.name] = _column([row.get(field.name, default) for row in rows], field)
        return conform(columns, fields)
    except Error as error:
        raise Refused.of(error.problems) from error
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise Refused(f"{field.name} must hold {field.type}: {error}") from error


def _column(cells: list[Any], field: Field) -> Any:
    if field.shape is not None:
        return cells
    if field.type == "timestamp":
        cells = [map_leaves(cell, _nanoseconds) for cell in cells]
    elif field.separator and any(isinstance(cell, str) for cell in cells):  # A default may be written so.
        return cells
    return pa.array(cells, pa.list_(arrow_type(field)) if field.is_list else arrow_type(field))


def map_leaves(cell: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(cell, list):
        return [map_leaves(element, convert) for element in cell]
    return None if cell is None else convert(cell)


def _nanoseconds(text: str) -> int:
    """A time without a zone is in UTC. Python's own times would lose the digits after the microseconds."""
    if not re.match(r"\d{4}-\d\d-\d\d", text):
        raise ValueError("Input should be a time in ISO 8601, such as 2024-03-15T09:30:00Z")
    fraction = _FRACTION_OF_A_SECOND.search(text)
    time = _TIME.validate_python(_FRACTION_OF_A_SECOND.sub("", text))
    since_epoch = time.replace(tzinfo=time.tzinfo or datetime.timezone.utc) - _EPOCH
    seconds = since_epoch.days * 86_400 + since_epoch.seconds
    nanoseconds = seconds * 10**9 + (int(fraction[1][:9].ljust(9, "0")) if fraction else 0)
    if abs(nanoseconds) >= 2**63:
        raise ValueError("A time must lie between September 1677 and April 2262")
    return nanoseconds


def _cell(field: Field) -> Any:
    kind = _scalar(field)
    if field.null is not None or field.dtype.kind == "f":
        kind = kind | None
    if field.is_list:
        return list[kind] | None  # type: ignore[valid-type]
    for size in reversed(field.inner) if field.inner != (1,) else ():
        length = pydantic.Field(min_length=max(size, 1), max_length=size if size > 0 else None)
        kind = Annotated[list[kind], length]  # type: ignore[valid-type]
    return kind


def _scalar(field: Field) -> Any:
    if field.type == "timestamp":
        return Annotated[str, AfterValidator(_checked_time), WithJsonSchema({"type": "string", "format": "date-time"})]
    if field.type in ("string", "bool"):
        return str if field.type == "string" else bool
    if field.dtype.kind == "f":
        largest = float(np.finfo(field.dtype).max)
        in_range = pydantic.Field(ge=-largest, le=largest)
        return Annotated[float, in_range, BeforeValidator(_number), WithJsonSchema({"type": "number"})]
    limits = np.iinfo(field.dtype)
    number = {"type": "integer", "format": "int64" if field.dtype.itemsize >= 4 else "int32"}
    schema = WithJsonSchema({"anyOf": [number, {"type": "string", "pattern": _INTEGER}]})
    return Annotated[int, pydantic.Field(ge=int(limits.min), le=int(limits.max)), BeforeValidator(_integer), schema]


def _number(value: object) -> object:
    """A model takes a column of flags as floats. An id never is a flag, so integers are not so lenient."""
    return float(value) if isinstance(value, bool) else value


def _integer(value: object) -> object:
    """JavaScript sends a large id as text. A float from 2**53 on may have been rounded, and so is refused."""
    if isinstance(value, str) and re.fullmatch(_INTEGER, value):
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _checked_time(text: str) -> str:
    try:
        _nanoseconds(text)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from error
    return text
