"""Where columns come from: the workflow's outputs, a table, or the request itself."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import gen_ensemble.frontends.nvtabular.ops  # noqa: F401  (registers the operators)
from gen_ensemble.codegen.column import Column, Encoding, RowSpace
from gen_ensemble.codegen.facts import cohesion, with_lengths
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.segments import Groups
from gen_ensemble.codegen.request import Request
from gen_ensemble.codegen.resolver import Resolver
from gen_ensemble.codegen.sample import generate
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.joined import JoinedTable
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.data.cells import IN_SPEC
from gen_ensemble.data.columns import Field, TypeHint
from gen_ensemble.data.contract import Contract
from gen_ensemble.data.inference import FIRST_ROWS, Contents, infer_types
from gen_ensemble.data.source import Source, read_all
from gen_ensemble.errors import Error, Key, Problems, SpecError, listing, suggest
from gen_ensemble.frontends.column_names import asked_columns, formula_columns, returned_columns
from gen_ensemble.frontends.inputs import Inputs, declared_types
from gen_ensemble.frontends.nvtabular.codes import as_model_sees, made_from
from gen_ensemble.frontends.nvtabular.engine import Engine
from gen_ensemble.frontends.nvtabular.lower import Lowering
from gen_ensemble.frontends.nvtabular.read import read_workflow
from gen_ensemble.frontends.nvtabular.registry import OPERATORS
from gen_ensemble.frontends.nvtabular.saved import Traits
from gen_ensemble.frontends.nvtabular.summary import summarize
from gen_ensemble.frontends.nvtabular.traits import SAMPLE, traits_of
from gen_ensemble.frontends.nvtabular.untranslated import missing_functions
from gen_ensemble.frontends.tables.files import Reading, located, open_table
from gen_ensemble.frontends.tables.live import open_live
from gen_ensemble.repository.stages import WORKFLOW
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.splitting.requests import number_users
from gen_ensemble.runtime.tensors import Encoded
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import Spec


@dataclass(frozen=True)
class View:
    """The rows that a model scores: the request's, the catalogue's or the candidates."""

    resolver: Resolver
    # The raw columns that it can take beside the workflow's outputs.
    raw: Collection[str]
    # Where `verify` sees those outputs.
    stage: str
    sample: Callable[..., Tensors]
    # Default: as many as a request holds.
    max_rows: int | None = None


class Sources:
    def __init__(self, spec: Spec, folder: Path, scratch: Path, precompute: bool = True) -> None:
        """Without `precompute`, a table holds its raw columns, and the workflow runs on them for each request."""
        self.sample_location = located(folder, spec.sample) if spec.sample else None
        chosen = spec.workflow
        workflow = read_workflow(resolve(folder, chosen.path)) if chosen else None
        has_files = spec.sample or any(table.path for table in spec.tables.values())
        asked = {*asked_columns(spec, folder), *(workflow.inputs if workflow else ())} if has_files else ()
        reading = Reading(asked, formula_columns(spec), spec.inputs)
        sample = Contents({}, pa.table({}))
        if self.sample_location:
            separator = Inputs(spec.inputs, {}, {}).separator
            # Without `expected`, only the first rows are used.
            most_rows = math.inf if spec.expected else FIRST_ROWS
            sample = reading.settled(infer_types(self.sample_location, asked, None, separator, most_rows))
        opened = {name: open_table(name, table, folder, reading) for name, table in spec.tables.items() if table.path}
        self.offers = {
            name: opened[name][0] if name in opened else open_live(name, spec, folder, self._live_rows)
            for name in spec.tables
        }
        stored = [column for offer in self.offers.values() for column in offer.shown]
        declared = declared_types(workflow, sample.types) if workflow else {}
        self.inputs = Inputs(spec.inputs, declared, sample.types, stored, returned_columns(spec))
        self.graph = Graph()
        self.request = Request(self.graph, self.inputs.describe, spec.serving.max_rows)
        self._heads = [*(head for _, head in opened.values()), sample.head]
        real, feeds_model = bool(chosen and chosen.engine == "nvtabular"), bool(spec.model or spec.retrieve)
        self.raw = JoinedTables(
            self.request, self.offers, self.inputs.describe_stored, scratch / "tables", precompute and not real
        )
        self.view = View(self.raw, self.raw.suppliers, WORKFLOW, self.sample)
        self.outputs = workflow.output.outputs if workflow else {}
        self._served: dict[str, Column] = {}
        self.lowering, self.engine = None, None
        if workflow and chosen:
            drop_rows = not feeds_model if chosen.drop_rows is None else chosen.drop_rows
            self.lowering = Lowering(
                workflow,
                OPERATORS,
                self.raw,
                drop_rows,
                chosen.hash,
                feeds_model,
                chosen.functions,
                self._traits,
                real,
            )
            if real:
                modules = [resolve(folder, path) for path in chosen.modules]
                self.engine = Engine(self.lowering, self.raw, self.request, modules, f"{spec.name}_nvtabular")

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

    def summary(self, sent: Sequence[Field], shelves: Sequence[JoinedTable | Catalog]) -> dict[str, Any]:
        tables = {
            one.name or one.stage: {"key": one.key_field.name, "rows": len(one.keys), "columns": list(one.fields)}
            for one in shelves
        }
        found: dict[str, Any] = {"tables": tables} if tables else {}
        if self.lowering is None:
            return found
        names = {
            *(field.name for field in sent),
            *(column for one in shelves for column in one.fields),
            *self.raw.fields.keys() & self.raw.suppliers.keys(),
        }
        return (
            found
            | summarize(self.lowering.workflow, self.lowering.compiled, self.lowering.translations)
            | {
                "pruned_inputs": [name for name in self.inputs.declared if name not in names],
                "pruned_outputs": [name for name in self.outputs if name not in self._served],
            }
        )

    def rows(self, fields: Sequence[Field], whole: bool = False) -> pa.Table:
        """The sample, or unless `whole` as much of it as a request holds."""
        if not self.sample_location:
            return generate(self.request, fields)
        try:
            return read_all(Source(self.sample_location, fields, IN_SPEC), None if whole else self.request.max_rows)
        except Error as error:
            raise SpecError.of(error.problems) from error

    def _live_rows(self, fields: list[Field]) -> pa.Table:
        """For a live table: the sample's columns where it has them, and else generated ones."""
        sampled = [field for field in fields if field.name in self.inputs.sampled]
        rows = self.rows(sampled) if sampled else pa.table({})
        made = generate(self.request, [field for field in fields if field not in sampled])
        for name in made.column_names if len(rows) else ():
            rows = rows.append_column(name, made[name].take(np.arange(len(rows)) % len(made)))
        return rows if len(rows) else generate(self.request, fields)

    def sample(self, generated: bool = False, most: int | None = None) -> Tensors:
        """One request, with the columns that have been read so far."""
        self.check_functions()
        fields = with_lengths(self.request.fields.values(), self.graph.facts())
        rows = (generate(self.request, fields) if generated else self.rows(fields))[:most]
        # A request holds one value of a shared column, so the commonest is taken.
        users = number_users(rows, Contract(self.request.max_rows, fields, (), self.request.cohesion))
        rows = rows.filter(users == np.bincount(users, minlength=1).argmax())
        return Encoded(rows, fields).request(0, len(rows))

    def samples(self, most: int, each: int) -> list[Tensors]:
        """Up to `most` rows, in requests of `each`. Generated ones are as many as there are known keys."""
        self.check_functions()
        fields = with_lengths(self.request.fields.values(), self.graph.facts())
        rows = self.rows(fields)[:most] if self.sample_location else generate(self.request, fields, most)
        encoded = Encoded(rows, fields)
        return [encoded.request(start, min(start + each, len(rows))) for start in range(0, len(rows), each)]

    def feature(self, name: str, wanted: TypeHint, key: Key, view: View | None = None) -> Column:
        """A column for a model or the response. Default: for the request's rows."""
        view = view or self.view
        if self.lowering is None or (name not in self.outputs and name in view.raw):
            return view.resolver.broadcast(view.resolver.column(name, wanted))
        if name not in self.outputs:
            raise SpecError(f"the workflow has no output {name}", suggest(name, self.outputs), key=key)
        if self.engine and view is not self.view:
            raise SpecError(
                f"{name} is needed for items that a request does not hold, and this engine takes only its rows",
                "Remove this key, and give any functions under `workflow.functions`. `verify --against nvtabular` "
                "then compares every model's features with the real library's.",
                key=("workflow", "engine"),
            )
        try:
            column = self.engine.column(name) if self.engine else self.lowering.output(name, view.resolver)
        except RecursionError as error:
            raise Error(f"{name} passes through too many operators", where=self.lowering.workflow.folder) from error
        self._served[name] = column
        self.graph.watched[view.stage][name] = column.parts()
        return column

    def original(self, name: str, key: Key, rows: RowSpace, resolver: Resolver | None = None) -> Column:
        """A raw column, for each of `rows`. `resolver` is theirs, unless they lie below the request's alone."""
        field = self.request.fields.get(name)
        if field and not field.per_row:
            value = self.request.shared(field).reshape(1, -1)
            repeated = value.op("Expand", rows.count.append([1])).reshape(-1, *field.inner)
            return Column(repeated, rows, inner=field.inner)
        try:
            column = (resolver or self.raw).as_sent(name, TypeHint())
        except SpecError as error:
            raise SpecError.of(replace(problem, key=problem.key or key) for problem in error.problems) from error
        return column.within(rows)

    def encoding(self, item: str, key: Key) -> Encoding | None:
        """How the workflow makes codes of an item's ids. None without a workflow."""
        lowering = self.lowering
        if lowering is None:
            return None
        if item not in self.inputs.declared:
            near = suggest(item, self.inputs.declared)
            raise SpecError(f"the workflow reads no column {item}", near, key=key)
        # The model may not take the item, as in a user tower, and then nothing has compiled its Categorify yet.
        before = dict(lowering.differences), dict(lowering.missing), dict(lowering.translations)
        others = {}
        for name in sorted(self.outputs, key=lambda name: item not in name):
            if not any(encoding.source == item for encoding in lowering.encodings):
                with contextlib.suppress(Error):
                    others[name] = lowering.output(name)
        lowering.differences, lowering.missing, lowering.translations = before
        found = [encoding for encoding in lowering.encodings if encoding.source == item]
        if not found:
            encoded = listing(dict.fromkeys(one.source for one in lowering.encodings if one.source))
            cause = f"{item} does not go straight into a Categorify, so codes cannot be turned back into it"
            raise SpecError(cause, f"These do: {encoded or 'none'}.", key=key)
        if any(one.first != found[0].first or not np.array_equal(one.keys, found[0].keys) for one in found):
            raise SpecError(f"{item} has several vocabularies, and any could be the model's", key=key)
        carriers = made_from(found[0], self._served) or made_from(found[0], others)
        return as_model_sees(found[0], carriers, key)

    @property
    def groups_rows(self) -> bool:
        return any(node.operator == "Groupby" for node in (self.lowering.workflow.nodes if self.lowering else ()))

    def groups(self) -> RowSpace | None:
        """The rows of the workflow's outputs, where it groups them."""
        for name in self.outputs if self.lowering and self.groups_rows else ():
            if (rows := self.feature(name, TypeHint(), ("workflow",)).rows).keys:
                return rows
        return None

    def result_of_each(self, rows: RowSpace, key: Key) -> Value:
        """For each request row, the one of `rows` that it belongs to, or -1."""
        if rows.position is None:
            return rows.count.arange()
        together = cohesion(self.graph.facts([rows.count.name]), self.request.fields)
        if rows.keys and (together.indivisible or not together.grouped_by):
            cause = "the workflow groups by a computed key, so a result's history cannot be traced"
            raise SpecError(cause, "Remove this key.", key=key)
        groups = rows.root.count.arange()
        if rows.keys:
            groups = Groups.by([self.request.as_sent(name, TypeHint()) for name in together.grouped_by]).index
        return ragged.scatter(groups.size(), groups.take(rows.position), rows.count.arange(), "max", -1).take(groups)
