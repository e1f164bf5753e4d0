"""What a framework is given to connect one model, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from gen_ensemble.codegen.codes import final_values
from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.request import Request
from gen_ensemble.data.columns import Array, TypeHint
from gen_ensemble.errors import Key
from gen_ensemble.repository.steps import Step


@dataclass(frozen=True)
class Serving:
    """How and where the model's step will run."""

    max_rows: int
    version: int
    instances: int
    device: Literal["cpu", "gpu"] | None
    # Where the repository lies in the container.
    root: str


class InputOrigins(Protocol):
    """Where a model's columns come from. A row that a model cannot take is refused only if the client is at fault."""

    def is_supplied(self, name: str, column: Column) -> bool:
        """Whether the server looks the column up or computes it, so that no client could fill its nulls."""

    def holds_vectors(self, column: Column) -> bool:
        """Whether it is a packaged table's list of floats that has one length wherever it is not empty."""

    def may_be_unknown(self, column: Column) -> bool:
        """Whether it is an id from the request that may well be newer than the model."""

    def real_columns(self) -> Collection[str]:
        """The raw columns whose values in the build's sample come from the user's files. The others are made up."""


@dataclass(frozen=True)
class Unanswered:
    """The rows that a model is fed a filler for."""

    # `[rows, 1]`.
    mask: Value
    # It completes "a row in which".
    reason: str


@dataclass(frozen=True)
class Context:
    """All that a framework learns of the build. It never sees the spec, so a model may stand anywhere in one."""

    # The step's.
    name: str
    path: Path
    serving: Serving
    has_workflow: bool
    # Whether it makes a vector of a user or an item.
    is_tower: bool
    # Whether the user gave request rows, and this model's own scores for them.
    has_sample: bool
    has_expected: bool
    # The names and globs under which the spec describes request columns.
    described: Collection[str]
    # The raw columns that the spec or any artifact tells of.
    known: Collection[str]
    request: Request
    # A workflow output, or a request column where there is no workflow. The key is where the spec names it.
    column: Callable[[str, TypeHint, Key], Column]
    # A raw column, for the rows that the model scores.
    raw: Callable[[str, TypeHint], Column]
    # The saved cardinality of each Categorify output.
    cardinalities: Mapping[str, int]
    # The columns that no client sends, and those of them that are an encoder's outputs.
    outputs: Collection[str]
    encoded: Collection[str]
    # A request with the columns read so far: the user's sample, or with `True` always the generated one.
    sample: Callable[..., dict[str, Array]]
    # A folder of this model's own, which lasts until the repository is written.
    scratch: Path
    origins: InputOrigins

    def bounds(self, columns: Mapping[str, Column]) -> dict[str, int]:
        """The largest id of each column that has one."""
        bounds = {}
        for name, column in columns.items():
            if name not in self.cardinalities or column.dtype.kind not in "iu" or column.source:
                continue
            if not (column.codes and column.codes.changes):
                bounds[name] = self.cardinalities[name] - 1
            # The saved cardinality is that of the codes before they were changed.
            elif (values := final_values(column.codes)) is not None:
                bounds[name] = int(values.max())
        return bounds


@dataclass(frozen=True)
class Connected:
    """A model's step, with its inputs computed in the graph."""

    step: Step
    inputs: Mapping[str, Value]
    rows: RowSpace
    # Names for the columns of an output that holds several scores side by side.
    labels: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # What users call an output, where that is not the step's name for it.
    names: Mapping[str, str] = field(default_factory=dict)
    # By that name, the shape that the sample gave, which may fix a size that the file leaves open.
    observed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # Outputs that arrive in another shape than their config implies.
    sent_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # What it gave for the sample, by the users' names.
    answers: Mapping[str, Array] = field(default_factory=dict)
    # Request columns that reach it as integers which nothing has validated.
    raw_ids: tuple[str, ...] = ()
    # For a request and a judge of its answers: the changes to the spec under which the judge would be content.
    suspects: Callable[[dict[str, Array], Callable[[dict[str, Array]], bool]], list[str]] = lambda request, judge: []
    unanswered: Unanswered | None = None
    # Whether the conversion was compared with the installed library, on rows at the trees' thresholds.
    matches_library: bool = False
