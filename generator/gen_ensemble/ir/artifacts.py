"""What a plan's nodes refer to: tables, encoders, models and vectors.

Front ends supply these. Where one has ONNX nodes of its own to add, code generation calls it back.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from gen_ensemble.data.columns import Array, Field, TypeHint
from gen_ensemble.errors import Key

Metric = Literal["dot", "cosine", "l2"]


@dataclass(frozen=True)
class FeatureStore:
    """Where a live table is read, and how."""

    url: str
    # Feast's name for each key.
    entities: tuple[str, ...]
    # By stored name, the VIEW:FEATURE of each column, or else a feature service that gives them all.
    references: Mapping[str, str]
    service: str | None
    # By stored name, the seconds after which a value is null, or 0 for never. It is None where nothing tells.
    max_ages: Mapping[str, int | None]
    timeout_ms: int
    instances: int
    step_name: str
    # Whether the stored names are VIEW__FEATURE, as they must be where two views have a feature of one name.
    full_names: bool = False
    # By the short name that several features would share: the columns that they are.
    ambiguous: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class TableSource:
    """A file or a feature store whose rows have a key."""

    # It is empty for a catalog that was made of the ids in other artifacts.
    name: str
    location: str
    # Its own columns that identify a row.
    keys: tuple[str, ...]
    # The columns that it supplies, as the rest of the spec names them.
    columns: Sequence[str]
    # The types that its file shows, for the keys and for every column.
    schema: Mapping[str, TypeHint]
    refuses_unknown_keys: bool = False
    store: FeatureStore | None = None
    # The columns that it is looked up by, unless those are named like its keys.
    by: tuple[str, ...] = ()
    # What the file or the store calls a key or a column, where that may be something else.
    stored_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """The key of a table that has just one, as a catalog does."""
        (key,) = self.keys
        return key

    def stored_name(self, column: str) -> str:
        return self.stored_names.get(column, column)

    @property
    def reads(self) -> tuple[str, ...]:
        """The columns that it is looked up by."""
        return self.by or self.keys

    def is_keyed_by(self, column: str) -> bool:
        """Returns whether a value of this column alone finds one row, as the item's id does in a catalog."""
        return self.reads == (column,)

    def key_type(self, key: str, taken: str) -> str:
        """Returns the type to read a key column in, where whatever uses it takes the type `taken`."""
        stored = self.schema[key]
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
        """Returns the `codegen.column.Encoding` by which it makes codes of an item's ids, or None if it does not."""

    def vocabularies(self, column: str) -> Sequence[Array]:
        """Returns the keys of each vocabulary that a raw column is looked up in."""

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
