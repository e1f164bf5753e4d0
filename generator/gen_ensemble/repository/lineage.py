"""Where each column of a pipeline comes from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

REQUEST = "request"
RESPONSE = "response"
When = Literal["build", "request"]
# By the name of a part: some of its columns.
Origins = dict[str, list[str]]


@dataclass(frozen=True)
class ColumnOrigin:
    # The nearest columns that it is made of.
    origins: Origins
    # None where it is passed on as it is.
    computed: When | None = None


@dataclass(frozen=True)
class Part:
    """Something that takes columns or gives them."""

    name: str
    # A table is whatever the build stores and a request looks up.
    kind: Literal["table", "stage", "call", "response"]
    # The steps that hold it.
    steps: list[str]
    # A table's key, a stage's results, a call's inputs, or the response's columns.
    columns: dict[str, ColumnOrigin]
    # By step: what it reads from a table, or what a call there returns.
    gives: dict[str, list[str]]


@dataclass(frozen=True)
class LookupOrigin:
    """What a table says of a value that it looks up."""

    table: str
    # The raw columns that the value was made of, and whether that took any computing.
    columns: tuple[str, ...]
    computed: bool
    # The table's key, and the name of the value that holds the rows to read.
    key: str
    index: str
