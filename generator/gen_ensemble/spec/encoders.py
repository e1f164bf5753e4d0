"""The spec's `encoders`: vocabularies and expressions that turn raw columns into a model's inputs."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from gen_ensemble.sections import Section, Text

_LARGEST_CODE = 2**62


def _code_or_refuse(value: object) -> object:
    if value not in (None, "refuse") and not (type(value) is int and abs(value) <= _LARGEST_CODE):
        raise ValueError("expected a whole number, or `refuse`")
    return value


class EncoderSpec(Section):
    vocabulary: Text | None = None
    """The known values in the order of their codes: a JSON list, or a text or Parquet file of one column. Or else a
    JSON object from value to code."""
    first: Annotated[int, Field(ge=0, le=_LARGEST_CODE)] = 0
    """The code of the vocabulary's first value."""
    unknown: Annotated[int | Literal["refuse"] | None, BeforeValidator(_code_or_refuse)] = None
    """The code of a null, and of a value that the vocabulary lacks. Default: `refuse`, which fails the request. With
    `retrieve`, the default is that the model gives such a row no answer."""
    same_as: Text | None = None
    """Another encoder, whose vocabulary, `first` and `unknown` this one shares."""
    column: Text | None = None
    """The raw column to encode. Default: the one with this encoder's name."""
    expression: Annotated[str, Field(min_length=1)] | None = None
    """An expression in which `x` is that column, and other raw columns go by name. Plain text means the same."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> EncoderSpec:
        if sum(kind is not None for kind in (self.vocabulary, self.same_as, self.expression)) != 1:
            raise ValueError("give just one of `vocabulary`, `same_as` and an expression")
        if self.vocabulary is None and "first" in self.model_fields_set:
            raise ValueError("`first` belongs beside `vocabulary`")
        if self.expression and self.unknown is not None:
            raise ValueError("an expression has no `unknown`; to fill its nulls, write `x.fillna(0)`")
        return self


def _encoder(value: object) -> object:
    if not isinstance(value, str | dict):
        raise ValueError("expected an expression in quotes, or keys such as `vocabulary`")
    return {"expression": value} if isinstance(value, str) else value


Encoders = dict[Text, Annotated[EncoderSpec, BeforeValidator(_encoder, json_schema_input_type=str | EncoderSpec)]]
