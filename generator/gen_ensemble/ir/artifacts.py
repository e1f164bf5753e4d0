"""What a plan's nodes refer to: tables, encoders, models and vectors.

Front ends supply these. Where one has ONNX nodes of its own to add, code generation calls it back.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from gen_ensemble.data.columns import Array, Field, TypeHint
from gen_ensemble.errors import Key

Metric = Literal["dot", "cosine", "l2"]


@dataclass(frozen=True)
class FeatureStore:
    """Where a live table is read, and how."""

    url: str
    # Feast's name for the key.
    entity: str
    # The VIEW:FEATURE of each column, or else a feature service that gives them all.
    references: Mapping[str, str]
    service: str | None
    # By column, the seconds after which a value is null, or 0 for never. It is None where nothing tells.
    max_ages: Mapping[str, int | None]
    timeout_ms: int
    instances: int
    step_name: str


@dataclass(frozen=True)
class TableSource:
    """A file or a feature store whose rows have a key."""

    # It is empty for a catalog that was made of the ids in other artifacts.
    name: str
    location: str
    key: str
    # The columns that it supplies beside its key.
    columns: Sequence[str]
    # The types that its file shows, for the key and for every column.
    schema: Mapping[str, TypeHint]
    refuses_unknown_keys: bool = False
    store: FeatureStore | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        """The columns that it is looked up by."""
        return (self.key,)

    def is_keyed_by(self, column: str) -> bool:
        """Returns whether a value of this column alone finds one row, as the item's id does in a catalog."""
        return self.reads == (column,)

    def key_type(self, taken: str) -> str:
        """Returns the type to read its keys in, where whatever uses them takes the type `taken`."""
        stored = self.schema[self.key]
        if stored.type is None or stored.type == "string":
            return taken
        # A guess may give way to any type but one that would round the keys.
        would_round = stored.type == "int64" and taken.startswith("float")
        return taken if stored.guessed and not would_round else stored.type


class ColumnTypes(Protocol):
    """Decides how each raw column travels, from the spec, the artifacts and what its reader asks for."""

    @property
    def declared(self) -> Mapping[str, TypeHint]:
        """The columns that the encoder reads."""

    @property
    def sampled(self) -> Mapping[str, TypeHint]:
        """The columns of the user's sample."""

    @property
    def names(self) -> Sequence[str]:
        """Every column that the encoder, the sample or the spec tells of."""

    def describe(self, name: str, wanted: TypeHint) -> Field: ...

    def describe_stored(self, name: str, wanted: TypeHint, shown: TypeHint) -> Field: ...

    def says_list(self, name: str, default: bool) -> bool: ...

    def refuse_unused(self, used: Collection[str]) -> None: ...


class Encoder(Protocol):
    """Computes features from raw columns, as an NVTabular workflow does."""

    @property
    def outputs(self) -> Collection[str]: ...

    @property
    def groups_rows(self) -> bool:
        """Whether it makes one row out of several of the request's."""

    @property
    def takes_only_requests(self) -> bool:
        """Whether it runs as a step of its own, so that no part of it can be computed at build time."""

    def item_encoding(self, item: str, key: Key) -> Any:
        """Returns the `codegen.column.Encoding` by which it makes codes of an item's ids."""

    def bind(self, request: Any, request_tables: Any) -> Any:
        """Returns its `codegen.features.BoundEncoder` in one graph."""


class ModelAdapter(Protocol):
    @property
    def framework(self) -> str: ...

    @property
    def key(self) -> Key:
        """Where the spec describes the model."""

    def connect(self, make_context: Callable[..., Any], max_rows: int) -> Any:
        """Returns a `codegen.model_interface.Connected`. `make_context` has the fields that come from the graph."""


@dataclass(frozen=True)
class ItemVectors:
    values: Array
    # For each item that has a vector: its row of the catalog, and its row of `values`.
    catalog_rows: Array
    value_rows: Array
    metric: Metric
    notes: Sequence[str] = ()


class VectorFile(Protocol):
    def load(self, catalog_ids: Array) -> ItemVectors:
        """Matches the file's vectors to the catalog. It is called once, and the file's content is then let go."""

    def original(self) -> tuple[Array, Array, Metric]:
        """Reads the ids and their vectors again, for `verify`."""


@dataclass(frozen=True)
class NeighborPairs:
    """Each is an item and a neighbour of it, as rows of the catalog, with a score."""

    items: Array
    neighbors: Array
    scores: Array
    notes: Sequence[str] = ()


class NeighborFile(Protocol):
    def load(self, catalog_ids: Array) -> NeighborPairs: ...
