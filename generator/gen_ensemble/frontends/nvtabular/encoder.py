"""A saved NVTabular workflow as a plan's encoder."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import gen_ensemble.frontends.nvtabular.ops  # noqa: F401  (registers the operators)
from gen_ensemble.codegen.column import Column, Encoding
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.kernels.lookup import find_keys
from gen_ensemble.codegen.request import Request
from gen_ensemble.codegen.resolver import Resolver
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.data.columns import Array, Field, TypeHint
from gen_ensemble.errors import Error, Key, Problems, SpecError, listing, suggest
from gen_ensemble.frontends.inputs import Inputs
from gen_ensemble.frontends.nvtabular.codes import as_model_sees, made_from
from gen_ensemble.frontends.nvtabular.engine import Engine
from gen_ensemble.frontends.nvtabular.lower import Lowering
from gen_ensemble.frontends.nvtabular.registry import OPERATORS
from gen_ensemble.frontends.nvtabular.saved import Traits, Workflow
from gen_ensemble.frontends.nvtabular.summary import summarize
from gen_ensemble.frontends.nvtabular.traits import SAMPLE, traits_of
from gen_ensemble.frontends.nvtabular.untranslated import missing_functions
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import Spec, WorkflowSpec


@dataclass(frozen=True)
class WorkflowEncoder:
    workflow: Workflow
    spec: Spec
    # The folder that the spec's relative paths start from.
    folder: Path
    column_types: Inputs
    # The first rows of the tables and of the sample, which may show a time's zone or a category's order.
    first_rows: Sequence[pa.Table]

    @property
    def options(self) -> WorkflowSpec:
        assert self.spec.workflow
        return self.spec.workflow

    @property
    def outputs(self) -> Collection[str]:
        return self.workflow.output.outputs

    @property
    def groups_rows(self) -> bool:
        return any(node.operator == "Groupby" for node in self.workflow.nodes)

    @property
    def takes_only_requests(self) -> bool:
        return self.options.engine == "nvtabular"

    def bind(self, request: Request, request_tables: JoinedTables) -> WorkflowFeatures:
        return WorkflowFeatures(self, request, request_tables)

    def on_its_own(self) -> WorkflowFeatures:
        """Binds it to a graph that is never served, so that looking into it adds nothing to a request."""
        request = Request(Graph(), self.column_types.describe, self.spec.serving.max_rows)
        return self.bind(request, JoinedTables(request))

    def item_encoding(self, item: str, key: Key) -> Encoding:
        """Returns how the workflow makes codes of an item's ids, whether or not a model takes them."""
        features = self.on_its_own()
        features.lower_until_encoded(item)
        encoding = features.known_encoding(item, key)
        return replace(encoding, encode=lambda column: find_keys(column, encoding.keys, encoding.first, -1, -1))

    def vocabularies(self, column: str) -> list[Array]:
        """Returns the keys of each Categorify that takes this raw column."""
        features = self.on_its_own()
        for name in self.outputs:
            with contextlib.suppress(Error):  # An output that cannot be compiled is never served.
                features.lowering.output(name)
        return [
            encoding.keys if encoding.filler is None else np.delete(encoding.keys, encoding.filler - encoding.first)
            for encoding in features.lowering.encodings
            if encoding.source == column
        ]

    def traits(self, name: str) -> tuple[Traits, Traits]:
        """Returns what the spec, and what the sample, tell of a request column."""
        columns = (rows[name] for rows in self.first_rows if name in rows.column_names)
        return self.column_types.traits(name), next((traits_of(column, SAMPLE) for column in columns), Traits())


class WorkflowFeatures:
    """The workflow's outputs in one graph. Only those that something asks for are compiled."""

    def __init__(self, encoder: WorkflowEncoder, request: Request, request_tables: JoinedTables) -> None:
        spec = encoder.spec
        options = encoder.options
        feeds_model = bool(spec.model or spec.retrieve)
        self._encoder = encoder
        self._request_tables = request_tables
        self._served: dict[str, Column] = {}
        self.outputs = encoder.outputs
        self.groups_rows = encoder.groups_rows
        self.lets_raw_columns_pass = False
        self.lowering = Lowering(
            encoder.workflow,
            OPERATORS,
            request_tables,
            not feeds_model if options.drop_rows is None else options.drop_rows,
            options.hash,
            feeds_model,
            options.functions,
            encoder.traits,
            encoder.takes_only_requests,
        )
        self._engine = None
        if encoder.takes_only_requests:
            modules = [resolve(encoder.folder, path) for path in options.modules]
            self._engine = Engine(self.lowering, request_tables, request, modules, f"{spec.name}_nvtabular")

    @property
    def cardinalities(self) -> dict[str, int]:
        columns = self._encoder.workflow.output.outputs
        sizes = {name: column.properties.get("embedding_sizes") for name, column in columns.items()}
        return {name: int(size["cardinality"]) for name, size in sizes.items() if size}

    def column(self, name: str, wanted: TypeHint, key: Key, raw: Resolver) -> Column:
        if name not in self.outputs:
            raise SpecError(f"the workflow has no output {name}", suggest(name, self.outputs), key=key)
        if self._engine and raw is not self._request_tables:
            raise SpecError(
                f"{name} is needed for items that a request does not hold, and this engine takes only its rows",
                "Remove this key, and give any functions under `workflow.functions`. `verify --against nvtabular` "
                "then compares every model's features with the real library's.",
                key=("workflow", "engine"),
            )
        try:
            self._served[name] = self._engine.column(name) if self._engine else self.lowering.output(name, raw)
        except RecursionError as error:
            raise Error(f"{name} passes through too many operators", where=self.lowering.workflow.folder) from error
        return self._served[name]

    def check(self) -> None:
        problems = Problems()
        labels = self.lowering.labels.values()
        for label in self.lowering.functions:
            if label not in labels:
                key = ("workflow", "functions", label)
                problems.add(SpecError("the workflow has no such function", suggest(label, labels), key=key))
        if self.lowering.missing:
            problems.add(missing_functions(self.lowering.missing))
        problems.raise_any()

    def encoding(self, item: str, key: Key) -> Encoding:
        # The model may not take the item, as in a user tower, and then nothing has compiled its Categorify.
        return self.known_encoding(item, key) if self._encodings_of(item) else self._encoder.item_encoding(item, key)

    def lower_until_encoded(self, item: str) -> None:
        """Compiles outputs until one encodes the item. An output that cannot be compiled is passed over."""
        for name in sorted(self.outputs, key=lambda name: item not in name):
            if not self._encodings_of(item):
                with contextlib.suppress(Error):
                    self._served[name] = self.lowering.output(name)

    def known_encoding(self, item: str, key: Key) -> Encoding:
        """Returns the item's encoding among the outputs that have been compiled."""
        declared = self._encoder.column_types.declared
        if item not in declared:
            raise SpecError(f"the workflow reads no column {item}", suggest(item, declared), key=key)
        found = self._encodings_of(item)
        if not found:
            sources = dict.fromkeys(encoding.source for encoding in self.lowering.encodings if encoding.source)
            cause = f"{item} does not go straight into a Categorify, so codes cannot be turned back into it"
            raise SpecError(cause, f"These do: {listing(sources) or 'none'}.", key=key)
        first, *others = found
        if any(other.first != first.first or not np.array_equal(other.keys, first.keys) for other in others):
            raise SpecError(f"{item} has several vocabularies, and any could be the model's", key=key)
        return as_model_sees(first, made_from(first, self._served), key)

    def _encodings_of(self, item: str) -> list[Encoding]:
        return [encoding for encoding in self.lowering.encodings if encoding.source == item]

    @property
    def assumptions(self) -> Sequence[str]:
        return list(self.lowering.assumed)

    @property
    def differences(self) -> Mapping[str, list[str]]:
        return self.lowering.differences

    @property
    def excused(self) -> Sequence[str]:
        """These outputs are meant to differ even from those of the NVTabular engine."""
        reproduced = self.lowering.reproduced
        return [name for name, texts in self.differences.items() if self._engine and not reproduced.issuperset(texts)]

    def serving_notes(self, image: str, sent: Sequence[Field]) -> Sequence[str]:
        proven = self.lowering.workflow.proven
        type_notes = (
            f"{field.name} is sent as {field.type}. The workflow's schema does not tell its type, "
            f"and its stored keys are {proven[field.name].stored}."
            for field in sent
            if field.name in proven
        )
        return [*(self._engine.notes(image) if self._engine else ()), *type_notes]

    def summary(self, read_columns: Collection[str]) -> dict[str, Any]:
        return summarize(self.lowering.workflow, self.lowering.compiled, self.lowering.translations) | {
            "pruned_inputs": [name for name in self._encoder.column_types.declared if name not in read_columns],
            "pruned_outputs": [name for name in self.outputs if name not in self._served],
        }
