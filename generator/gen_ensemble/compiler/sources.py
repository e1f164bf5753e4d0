"""Where columns come from: the workflow's outputs, a table, or the request itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import gen_ensemble.workflow.ops  # noqa: F401  (registers the operators)
from gen_ensemble.batch.source import Source, peek, read_all
from gen_ensemble.columns import Field
from gen_ensemble.compiler.engine import Engine
from gen_ensemble.compiler.inputs import Inputs, declared_types
from gen_ensemble.compiler.sample import generate, sample_types
from gen_ensemble.compiler.tables import open_table
from gen_ensemble.errors import Error, Key, Problems, SpecError, suggest
from gen_ensemble.graph.builder import Graph
from gen_ensemble.graph.column import Column, Rows
from gen_ensemble.graph.facts import with_lengths
from gen_ensemble.graph.request import Request
from gen_ensemble.graph.resolver import Wanted
from gen_ensemble.plan.contract import Contract
from gen_ensemble.plan.stages import WORKFLOW
from gen_ensemble.runtime.division import sharers
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.tensors import Encoded
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import Spec
from gen_ensemble.tables.lookups import Lookups
from gen_ensemble.workflow.lower import Lowering
from gen_ensemble.workflow.read import read_workflow
from gen_ensemble.workflow.registry import OPERATORS
from gen_ensemble.workflow.saved import Traits
from gen_ensemble.workflow.summary import summarize
from gen_ensemble.workflow.traits import SAMPLE, traits_of
from gen_ensemble.workflow.user_code import missing_functions


class Sources:
    def __init__(self, spec: Spec, folder: Path, scratch: Path, precompute: bool = True) -> None:
        """Without `precompute`, a table holds its raw columns, and the workflow runs on them for each request."""
        self._sample, chosen = spec.sample and str(resolve(folder, spec.sample)), spec.workflow
        workflow = read_workflow(resolve(folder, chosen.path)) if chosen else None
        self._head = peek(self._sample) if self._sample else pa.table({})
        sampled = sample_types(self._head)
        opened = {name: open_table(name, table, folder) for name, table in spec.tables.items()}
        stored = [column for offer, _ in opened.values() for column in offer.shown]
        self.inputs = Inputs(spec.inputs, declared_types(workflow, sampled) if workflow else {}, sampled, stored)
        self.graph = Graph()
        self.request = Request(self.graph, self.inputs.describe, spec.serving.max_rows)
        self._heads = [*(head for _, head in opened.values()), self._head]
        offers, real = (
            {name: offer for name, (offer, _) in opened.items()},
            bool(chosen and chosen.engine == "nvtabular"),
        )
        self.raw = Lookups(
            self.request, offers, self.inputs.describe_stored, scratch / "tables", precompute and not real
        )
        self.outputs = workflow.output.outputs if workflow else {}
        self.lowering, self.engine = None, None
        if workflow and chosen:
            drop_rows = spec.model is None if chosen.drop_rows is None else chosen.drop_rows
            self.lowering = Lowering(
                workflow,
                OPERATORS,
                self.raw,
                drop_rows,
                chosen.hash,
                spec.model is not None,
                chosen.functions,
                self._traits,
                real,
            )
            if real:
                modules = [resolve(folder, path) for path in chosen.modules]
                self.engine = Engine(self.lowering, self.raw, modules, f"{spec.name}_nvtabular")

    def _traits(self, name: str) -> tuple[Traits, Traits]:
        sampled = next((traits_of(head[name], SAMPLE) for head in self._heads if name in head.column_names), Traits())
        return self.inputs.traits(name), sampled

    def check_functions(self) -> None:
        """Until this has passed, a column may be a placeholder."""
        if self.lowering is None:
            return
        problems, known = Problems(), self.lowering.labels.values()
        for label in self.lowering.functions:
            if label not in known:
                key = ("workflow", "functions", label)
                problems.add(SpecError("the workflow has no such function", suggest(label, known), key=key))
        if self.lowering.missing:
            problems.add(missing_functions(self.lowering.missing))
        problems.raise_any()

    @property
    def features(self) -> list[str]:
        """What a model's input can be named after."""
        return list(dict.fromkeys([*self.outputs, *self.raw.suppliers]))

    @property
    def known(self) -> list[str]:
        """The raw columns that an artifact or the spec tells of."""
        inputs = self.inputs
        return [
            *self.raw.suppliers,
            *self.raw.keys,
            *self.request.fields,
            *inputs.declared,
            *inputs.sampled,
            *inputs.rules,
        ]

    @property
    def cardinalities(self) -> dict[str, int]:
        sizes = {name: column.properties.get("embedding_sizes") for name, column in self.outputs.items()}
        return {name: int(size["cardinality"]) for name, size in sizes.items() if size}

    def summary(self, sent: Sequence[Field]) -> dict[str, Any]:
        tables = {
            name: {"key": table.key.field.name, "rows": len(table.keys), "columns": list(table.fields)}
            for name, table in self.raw.used().items()
        }
        found: dict[str, Any] = {"tables": tables} if tables else {}
        if self.lowering is None:
            return found
        names = {
            *(field.name for field in sent),
            *(column for one in self.raw.used().values() for column in one.fields),
        }
        return (
            found
            | summarize(self.lowering.workflow, self.lowering.compiled)
            | {
                "pruned_inputs": [name for name in self.inputs.declared if name not in names],
                "pruned_outputs": [name for name in self.outputs if name not in self.graph.watched[WORKFLOW]],
            }
        )

    def rows(self, fields: Sequence[Field], whole: bool = False) -> pa.Table:
        """The sample, or unless `whole` as much of it as a request holds."""
        if not self._sample:
            return generate(self.request, fields)
        try:
            return read_all(Source(self._sample, fields), None if whole else self.request.max_rows)
        except Error as error:
            raise SpecError.of(
                replace(one, remedy=one.remedy.partition(", or set such")[0]) for one in error.problems
            ) from error

    def sample(self, generated: bool = False) -> Tensors:
        """One request, with the columns that have been read so far."""
        self.check_functions()
        fields = with_lengths(self.request.fields.values(), self.graph.facts())
        rows = generate(self.request, fields) if generated else self.rows(fields)
        # A request holds one value of a shared column, so the commonest is taken.
        users = sharers(rows, Contract(self.request.max_rows, fields, (), self.request.cohesion))
        rows = rows.filter(users == np.bincount(users, minlength=1).argmax())
        return Encoded(rows, fields).request(0, len(rows))

    def feature(self, name: str, wanted: Wanted, key: Key) -> Column:
        """A column for the model or the response."""
        if self.lowering is None or (name not in self.outputs and name in self.raw.suppliers):
            return self.raw.column(name, wanted).joined()
        if name not in self.outputs:
            raise SpecError(f"the workflow has no output {name}", suggest(name, self.outputs), key=key)
        try:
            column = self.engine.column(name) if self.engine else self.lowering.output(name)
        except RecursionError as error:
            raise Error(f"{name} passes through too many operators", where=self.lowering.workflow.folder) from error
        self.graph.watched[WORKFLOW][name] = column.parts()
        return column

    def original(self, name: str, rows: Rows, key: Key) -> Column:
        """A raw column, for each of `rows`."""
        field = self.request.fields.get(name)
        if field and not field.per_row:
            value = self.request.shared(field).reshape(1, -1)
            repeated = value.op("Expand", rows.count.append([1])).reshape(-1, *field.inner)
            return Column(repeated, rows, inner=field.inner)
        try:
            column = self.raw.as_sent(name, Wanted())
        except SpecError as error:
            raise SpecError.of(replace(problem, key=problem.key or key) for problem in error.problems) from error
        return column.within(rows)
