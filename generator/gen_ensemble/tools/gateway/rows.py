"""The rows that a request may hold, as a model that is made from a pipeline's contract."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, TypeAdapter, ValidationError, WithJsonSchema
from typing_extensions import NotRequired, TypedDict

from gen_ensemble.data.columns import Field
from gen_ensemble.data.rows import arrow_type, conform, refuse_misspelt_defaults
from gen_ensemble.errors import Error, Refused, suggest
from gen_ensemble.tools.gateway.failures import Failure

MOST_ROWS = 10_000
Row = dict[str, Any]
_MOST_DETAILS = 20
_INTEGER = r"^-?[0-9]{1,20}$"
_FRACTION_OF_A_SECOND = re.compile(r"(?<=:\d\d)[.,](\d+)")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
_TIME = TypeAdapter(datetime.datetime)


@dataclass(frozen=True)
class OtherKeys:
    """What a row of a split holds beside one pipeline's columns."""

    # It is required even if it has a default, which would put all who leave it out in one group.
    split_by: str | None = None
    # The columns of the split's other pipelines, which validate them.
    unread: tuple[str, ...] = ()
    # Whether one of those pipelines is away, so that its columns are not known.
    takes_any: bool = False


def _split_value(value: object) -> object:
    if not (value is None or type(value) in (str, int)):
        raise ValueError("Input should be text, an integer or null")
    return value


_SPLIT_VALUE = Annotated[Any, AfterValidator(_split_value), WithJsonSchema({"type": ["string", "integer", "null"]})]
_NO_OTHERS = OtherKeys()


class _Adapters:
    """Pydantic's validators of one row, and of an array of rows."""

    def __init__(self, fields: Sequence[Field], others: OtherKeys, lenient: bool) -> None:
        types: dict[str, Any] = dict.fromkeys(others.unread, NotRequired[Any])
        if others.split_by:
            types[others.split_by] = _SPLIT_VALUE
        for field in fields:
            cell = _cell(field, lenient)
            types[field.name] = cell if field.default is None or field.name == others.split_by else NotRequired[cell]
        config = ConfigDict(extra="allow" if others.takes_any else "forbid", strict=True, allow_inf_nan=False)
        row = pydantic.with_config(config)(TypedDict("Row", types))  # type: ignore[operator]
        rows: Any = Annotated[list[row], pydantic.Field(max_length=MOST_ROWS)]  # type: ignore[valid-type]
        self.one: TypeAdapter[Row] = TypeAdapter(row)
        self._several: TypeAdapter[list[Row]] = TypeAdapter(rows)

    def parse(self, body: bytes, is_array: bool) -> list[Row]:
        return self._several.validate_json(body) if is_array else [self.one.validate_json(body)]


class RowModel:
    def __init__(self, fields: Sequence[Field], packaged: Mapping[str, str], others: OtherKeys = _NO_OTHERS) -> None:
        """`packaged` are the columns that tables supply."""
        self._takes_any = others.takes_any
        self._fields = fields
        self._packaged = packaged
        self._plain = _Adapters(fields, others, lenient=False)
        self._lenient = _Adapters(fields, others, lenient=True)
        self._defaults = {field.name: field.default_cell for field in fields if field.default is not None}

    def parse(self, body: bytes) -> tuple[list[Row], bool]:
        """Returns the rows, and whether the body was an array."""
        is_array = body.lstrip()[:1] == b"["
        try:
            rows = self._plain.parse(body, is_array)
        except ValidationError:
            try:
                rows = self._lenient.parse(body, is_array)
            except ValidationError as error:
                raise self._failure(error) from error
        if self._takes_any:
            self._refuse_misspelt_keys(rows)
        return rows, is_array

    def _refuse_misspelt_keys(self, rows: Sequence[Row]) -> None:
        try:
            for keys in set(map(frozenset, rows)):
                refuse_misspelt_defaults(keys, self._fields)
        except Error as error:
            raise Refused.of(error.problems) from error

    def schema(self) -> dict[str, Any]:
        schema = self._lenient.one.json_schema()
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
    """Only times are given their type here. Arrow would cut 1.5 to 1 to fit one, where `conform` refuses it."""
    if field.type != "timestamp" or field.shape is not None:
        return cells
    return pa.array(map_leaves(cells, nanoseconds), pa.list_(arrow_type(field)) if field.is_list else arrow_type(field))


def map_leaves(cells: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    return [
        map_leaves(cell, convert) if type(cell) is list else None if cell is None else convert(cell) for cell in cells
    ]


def nanoseconds(text: str) -> int:
    """A time without a zone is in UTC. Python's own times would lose the digits after the microseconds."""
    if not re.match(r"\d{4}-\d\d-\d\d", text):
        raise ValueError("Input should be a time in ISO 8601, such as 2024-03-15T09:30:00Z")
    fraction = _FRACTION_OF_A_SECOND.search(text)
    time = _TIME.validate_python(_FRACTION_OF_A_SECOND.sub("", text))
    since_epoch = time.replace(tzinfo=time.tzinfo or datetime.timezone.utc) - _EPOCH
    seconds = since_epoch.days * 86_400 + since_epoch.seconds
    total = seconds * 10**9 + (int(fraction[1][:9].ljust(9, "0")) if fraction else 0)
    if abs(total) >= 2**63:
        raise ValueError("A time must lie between September 1677 and April 2262")
    return total


def _cell(field: Field, lenient: bool) -> Any:
    kind = _scalar(field, lenient)
    if field.null is not None or field.dtype.kind == "f":
        kind = kind | None
    if field.is_list:
        return list[kind] | None  # type: ignore[valid-type]
    for size in reversed(field.inner) if field.inner != (1,) else ():
        length = pydantic.Field(min_length=max(size, 1), max_length=size if size > 0 else None)
        kind = Annotated[list[kind], length]  # type: ignore[valid-type]
    return kind


def _scalar(field: Field, lenient: bool) -> Any:
    """A lenient type also takes the other spellings of a number, at the cost of a Python call for each value."""
    if field.type == "timestamp":
        return Annotated[str, AfterValidator(_checked_time), WithJsonSchema({"type": "string", "format": "date-time"})]
    if field.type in ("string", "bool"):
        return str if field.type == "string" else bool
    if field.dtype.kind == "f":
        largest = float(np.finfo(field.dtype).max)
        in_range = pydantic.Field(ge=-largest, le=largest)
        schema = WithJsonSchema({"type": "number"})
        return Annotated[float, in_range, BeforeValidator(_number), schema] if lenient else Annotated[float, in_range]
    limits = np.iinfo(field.dtype)
    number = {"type": "integer", "format": "int64" if field.dtype.itemsize >= 4 else "int32"}
    schema = WithJsonSchema({"anyOf": [number, {"type": "string", "pattern": _INTEGER}]})
    in_range = pydantic.Field(ge=int(limits.min), le=int(limits.max))
    return Annotated[int, in_range, BeforeValidator(_integer), schema] if lenient else Annotated[int, in_range]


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
        nanoseconds(text)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from error
    return text
