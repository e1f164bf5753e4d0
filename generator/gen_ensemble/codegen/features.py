"""What code generation asks of an encoder that is bound to its graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from gen_ensemble.codegen.column import Column, Encoding
from gen_ensemble.codegen.resolver import Resolver
from gen_ensemble.data.columns import Field, TypeHint
from gen_ensemble.errors import Key


class BoundEncoder(Protocol):
    outputs: Collection[str]
    groups_rows: bool
    # Whether a model may take any other column as it is. A workflow gives all that its model was trained on.
    lets_raw_columns_pass: bool

    @property
    def cardinalities(self) -> Mapping[str, int]:
        """The number of codes of each output that has them."""

    def column(self, name: str, wanted: TypeHint, key: Key, raw: Resolver) -> Column:
        """Compiles one output from the raw columns of `raw`. `key` is where the spec asks for it."""

    def encoding(self, item: str, key: Key) -> Encoding | None:
        """Returns how the ids in a raw column become codes, if they do."""

    def check(self) -> None:
        """Raises what could not be compiled. Until this has passed, a column may be a placeholder."""

    @property
    def assumptions(self) -> Sequence[str]:
        """Notes on what the artifact leaves open, and how it was settled."""

    @property
    def differences(self) -> Mapping[str, list[str]]:
        """How each output is meant to differ from the original library's."""

    @property
    def excused(self) -> Sequence[str]:
        """The outputs that `verify` cannot hold against the original library."""

    def serving_notes(self, image: str, sent: Sequence[Field]) -> Sequence[str]:
        """Returns notes on the image and the request's columns. It raises an error if the image cannot run it."""

    def summary(self, read_columns: Collection[str]) -> dict[str, Any]:
        """Returns what the manifest records of it."""
