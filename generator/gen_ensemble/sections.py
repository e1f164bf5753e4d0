"""The types from which the sections of a spec are made, whichever package defines them."""

from __future__ import annotations

import itertools
import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

MAX_COLUMNS = 10_000
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def expand(names: list[str]) -> list[str]:
    """Expand ranges as a shell does: `I{1..3}`, or `C{01..26}` to keep the zeros."""
    done: list[str] = []
    pending = names[::-1]
    while pending:
        name = pending.pop()
        match = _RANGE.search(name)
        if match is None:
            done.append(name)
            continue
        first, last = int(match[1]), int(match[2])
        if len(done) + len(pending) + abs(last - first) >= MAX_COLUMNS:
            raise ValueError(f"the ranges expand to more than {MAX_COLUMNS:,} columns")
        width = max((len(end) for end in match.groups() if re.match(r"0\d", end)), default=0)
        step = 1 if first <= last else -1
        for number in reversed(range(first, last + step, step)):
            pending.append(f"{name[: match.start()]}{number:0{width}}{name[match.end() :]}")
    return done


def matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not allowed: {rule}")
        return text

    return AfterValidator(check)


Text = Annotated[str, matching(r"[^\x00-\x1f\x7f\ud800-\udfff]+", "it is empty or has a control character")]
Columns = Annotated[list[Text], AfterValidator(expand)]
OneOrMore = Text | Annotated[list[Text], Field(min_length=1)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
ColumnType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float32", "float64", "string", "timestamp",
]  # fmt: skip


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True)


def _pad_value(value: object) -> object:
    if not isinstance(value, int | float | str):
        raise ValueError("expected a number or a string")
    return value


class ColumnFeed(Section):
    """How one column reaches a model: as a whole input, or as an entry of a stack."""

    column: Text | None = None
    """The column that feeds this tensor."""
    part: Literal["values", "starts", "offsets", "lengths", "mask", "padding"] | None = None
    """A part of the list instead of the whole. `starts` has one entry per row, and `offsets` one more. `mask` is true
    for elements, and `padding` for the other cells."""
    pad: Count | None = None
    """Pad each list to this length."""
    side: Literal["right", "left"] = "right"
    """Where the padding goes."""
    pad_value: Annotated[int | float | str, BeforeValidator(_pad_value)] | None = None
    """What pads a list. Default: 0, or empty text."""
    length: Count | None = None
    """The list is a vector of just this length. Any other is a bad request."""
    truncate: Literal["keep_last", "keep_first"] | None = None
    """Cut a list that is too long for the model. Default: refuse it."""
    as_long_as: Columns = []
    """Other lists that this tensor describes too. A row in which their lengths differ is a bad request."""

    @property
    def shapes_a_list(self) -> bool:
        return bool(self.pad or self.length or self.model_fields_set & {"side", "pad_value"})

    def _exclude(self, *pairs: tuple[str, str]) -> None:
        for first, second in pairs:
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"`{first}` and `{second}` exclude each other; keep one")

    @model_validator(mode="after")
    def _has_one_width(self) -> ColumnFeed:
        self._exclude(("length", "pad"), ("length", "truncate"))
        return self


def _stack_entry(value: object, _: ValidatorFunctionWrapHandler) -> str | ColumnFeed:
    """Chooses the entry's type itself, so that a mistake is not reported once for each type."""
    if not isinstance(value, dict | ColumnFeed):
        return _TEXT.validate_python(value, strict=True)
    entry = ColumnFeed.model_validate(value)
    if entry.column is None:
        raise ValueError("name the entry's `column`")
    if entry.part in ("values", "starts", "offsets"):
        raise ValueError(f"`part: {entry.part}` is flat, so it cannot stand beside other columns")
    return entry


def _expand_entries(entries: list[str | ColumnFeed]) -> list[str | ColumnFeed]:
    expanded: list[str | ColumnFeed] = []
    for are_names, run in itertools.groupby(entries, lambda entry: isinstance(entry, str)):
        alike = list(run)
        expanded += expand(list(map(str, alike))) if are_names else alike
    return expanded


_TEXT: TypeAdapter[str] = TypeAdapter(Text)
Stack = Annotated[
    list[Annotated[Text | ColumnFeed, WrapValidator(_stack_entry)]],
    Field(min_length=1),
    AfterValidator(_expand_entries),
]


class ModelInput(ColumnFeed):
    stack: Stack | None = None
    """Columns to put side by side. A plain list means the same. An entry may be a mapping of the keys above, such as a
    padded list or its length."""
    value: Annotated[bool | int | float | str, BeforeValidator(_pad_value)] | None = None
    """Feed this in every row, in place of a column. The model gets it as it is, so an id is the workflow's code."""
    dtype: ColumnType | None = None
    """The tensor's type, where the model's file does not tell."""
    shape: list[Annotated[int, Field(ge=-1)]] | None = None
    """The tensor's shape, with -1 for the rows, where the model's file does not tell."""

    @property
    def stacked_columns(self) -> list[str]:
        return [entry if isinstance(entry, str) else str(entry.column) for entry in self.stack or ()]

    @property
    def entries(self) -> list[ModelInput]:
        """Returns the keys of each entry of the stack, unless all are different columns under the input's own keys."""
        stack = self.stack or []
        if all(isinstance(entry, str) for entry in stack) and len(set(stack)) == len(stack):
            return []
        return [
            ModelInput(column=entry) if isinstance(entry, str) else ModelInput(**entry.model_dump(exclude_unset=True))
            for entry in stack
        ]

    @model_validator(mode="after")
    def _agree(self) -> ModelInput:
        self._exclude(("column", "stack"), ("part", "stack"), ("as_long_as", "stack"))
        if self.entries and (self.shapes_a_list or self.truncate):
            raise ValueError("some entries of this stack have keys of their own, so put each list's keys on its entry")
        if self.value is not None and (others := sorted(self.model_fields_set - {"value", "dtype", "shape"})):
            raise ValueError(f"`value` and `{others[0]}` exclude each other; keep one")
        return self


def _model_input(value: object) -> object:
    if isinstance(value, str):
        return {"column": value}
    return {"stack": value} if isinstance(value, list) else value


ModelInputs = dict[
    Text,
    Annotated[
        ModelInput, BeforeValidator(_model_input, json_schema_input_type=str | list[str | ColumnFeed] | ModelInput)
    ],
]


def as_tuple(names: str | list[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
