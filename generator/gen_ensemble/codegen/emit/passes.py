"""What a spec adds to the graph. `assemble.PASSES` gives the order."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path

from gen_ensemble.codegen.calls import call_model, without_filler
from gen_ensemble.codegen.column import RowSpace, common_rows
from gen_ensemble.codegen.emit.catalog import FullSoftmax
from gen_ensemble.codegen.emit.ranking import Ranking, rank_rows
from gen_ensemble.codegen.emit.recommend import rank_candidates
from gen_ensemble.codegen.emit.response import Response, as_kept, with_finite_nulls
from gen_ensemble.codegen.emit.retrieve import Retrieval
from gen_ensemble.codegen.emit.scores import Scope
from gen_ensemble.codegen.emit.sources import Sources
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.limits import Lengths
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.joined import JoinedTable
from gen_ensemble.codegen.tables.live import LiveTable
from gen_ensemble.data.columns import OUT, Field, TypeHint, type_name
from gen_ensemble.data.contract import KEPT_ROWS, PLACES, Merge
from gen_ensemble.errors import Problems, listing
from gen_ensemble.frontends.models import connect_model
from gen_ensemble.repository.stages import MODEL
from gen_ensemble.spec.schema import Spec


@dataclass
class Compilation:
    """What the passes share."""

    spec: Spec
    sources: Sources
    # The spec's, and one that lasts until the repository is written.
    folder: Path
    scratch: Path
    response: Response = field(default_factory=Response)
    notes: list[str] = field(default_factory=list)
    # The rows that are scored or served. The first pass that reads a column sets them.
    rows: RowSpace = field(init=False)
    retrieval: Retrieval | None = None
    model: Connected | None = None
    # By the model's own names for them.
    outputs: dict[str, Value] = field(default_factory=dict)
    ranking: Ranking | None = None
    merge: Merge | None = None

    @property
    def shelves(self) -> list[JoinedTable | Catalog]:
        """The tables that something has read. One may be there for the request's rows and for the catalogue's."""
        found: list[JoinedTable | Catalog] = [*self.sources.raw.used().values()]
        if self.retrieval:
            found += [self.retrieval.catalog, *self.retrieval.catalog.lookups.used().values()]
            found += self.retrieval.candidates.late.used().values()
        return found

    @property
    def live(self) -> list[LiveTable]:
        """Those that the finished graph reads."""
        lookups = [self.sources.raw, *([self.retrieval.candidates.late] if self.retrieval else [])]
        return [table for one in lookups for table in one.live.values() if table.needed()]


def retrieve_candidates(work: Compilation) -> None:
    if work.spec.retrieve:
        work.retrieval = Retrieval(work.spec, work.spec.retrieve, work.sources, work.folder, work.scratch)
        work.notes += work.retrieval.notes


def call_the_model(work: Compilation) -> None:
    spec, sources = work.spec, work.sources
    if spec.model is None:
        return
    view = work.retrieval.view if work.retrieval else sources.view
    work.model = model = connect_model(
        spec.model, spec.name, ("model",), spec, sources, view, work.folder, work.scratch
    )
    results = call_model(MODEL, model.step, model.inputs, spec.serving.fuse, model.sent_shapes)
    work.rows, work.outputs = model.rows, {model.names.get(own, own): value for own, value in results.items()}
    sources.graph.watched[MODEL] |= {name: {"values": value.name} for name, value in _sent(model, sources).items()}
    work.notes += model.notes
    if not spec.expected:
        work.notes.append("Unproven: that the model is fed as it was in training. `sample` and `expected` prove that.")


def _sent(model: Connected, sources: Sources) -> dict[str, Value]:
    """Its outputs just as its step gives them, whether or not the response needs them."""
    call = next(call for call in sources.graph.calls.values() if call.label == MODEL)
    return {model.names.get(own, own): sources.graph.value(name) for own, name in call.outputs.items()}


def answer_with_columns(work: Compilation) -> None:
    spec, problems, columns = work.spec, Problems(), {}
    if spec.model or spec.retrieve:
        return
    for name in (spec.workflow and spec.workflow.columns) or work.sources.outputs:
        with problems.gather():
            columns[name] = work.sources.feature(name, TypeHint(), ("workflow", "columns"))
    problems.raise_any()
    for name, column in columns.items():
        work.response.add_column(name, column)
    work.rows = common_rows(columns)


def answer_with_scores(work: Compilation) -> None:
    if work.spec.top_k is not None:
        return
    for name, result in work.outputs.items():
        values, suffix = without_filler(result, work.rows), OUT if name in work.sources.request.fields else ""
        work.response.add(Field(name, type_name(values.dtype)), values, values.shape, suffix)


def _as_observed(work: Compilation, model: Connected) -> dict[str, Value]:
    """A ranking needs sizes that the model's file may leave open, and takes them from the sample."""
    outputs = dict(work.outputs)
    for name, shape in model.observed.items():
        values = outputs[name]
        if len(shape) == len(values.shape) and shape != values.shape:
            message = f"the model's {name} has another shape than it had for the sample"
            outputs[name] = values.op("Reshape", values.size().append(list(shape[1:])), label=message).shaped(*shape)
    return outputs


def answer_with_best_rows(work: Compilation) -> None:
    top_k, model = work.spec.top_k, work.model
    if model and top_k and top_k.over == "rows":
        sources, rows = work.sources, work.rows
        outputs = _as_observed(work, model)
        scope = Scope(rows, outputs, model.labels, {}, functools.partial(sources.original, rows=rows), sources.known)
        work.merge = rank_rows(top_k, work.spec.keep, scope, sources.request.fields, work.response)
        work.ranking = Ranking(*scope.output_named(top_k.score) or ())


def answer_with_best_items(work: Compilation) -> None:
    top_k, model = work.spec.top_k, work.model
    if model and top_k and top_k.over == "catalog" and top_k.item:
        catalog = FullSoftmax(top_k, top_k.item, work.sources, work.response, work.rows)
        work.ranking, notes = catalog.rank(_as_observed(work, model), model.answers)
        work.notes += notes


def answer_with_best_candidates(work: Compilation) -> None:
    spec, retrieval, model = work.spec, work.retrieval, work.model
    if retrieval and spec.top_k:
        outputs = _as_observed(work, model) if model else {}
        work.ranking = rank_candidates(spec.top_k, spec.keep, retrieval, model, outputs, work.sources, work.response)
        work.rows = retrieval.users


def identify_results(work: Compilation) -> None:
    """Where each result is about one row: which that is, and the columns to `keep`."""
    if work.spec.top_k and work.spec.top_k.over == "rows":
        return
    work.response.add_identity(work.rows)
    catalog = work.retrieval and work.retrieval.catalog
    of_items = [*catalog.columns, *catalog.late_columns] if catalog else []
    problems = Problems()
    for name in dict.fromkeys(work.spec.keep):
        with problems.gather():
            if name not in (*work.rows.keys, *of_items):
                column = as_kept(work.sources.original(name, ("keep",), work.rows))
                from_table = name not in work.sources.request.fields
                work.response.add_column(name, with_finite_nulls(column) if work.spec.top_k and from_table else column)
    problems.raise_any()


def account_for_rows(work: Compilation) -> None:
    graph, rows = work.sources.graph, work.rows
    if rows.position:
        graph.output(PLACES, rows.position, [-1])
    if rows.weight:
        graph.output(KEPT_ROWS, rows.weight.sum(0, keep=True), [1])


def pack_tables(work: Compilation) -> None:
    for shelf in work.shelves:
        shelf.pack()
        key, rows = shelf.key_field.name, len(shelf.keys)
        if isinstance(shelf, JoinedTable):
            work.notes.append(f"The table {shelf.name} supplies {listing(shelf.fields)}, by {key}, from {rows:,} rows.")
        else:
            origin = f"the table {shelf.name}" if shelf.name else "the embeddings"
            work.notes.append(f"The catalogue has the {rows:,} items of {origin}, with {listing(shelf.fields)}.")
    for live in work.live:
        columns = listing(field.name for field in live.needed())
        work.notes.append(
            f"The live table {live.name} supplies {columns}, by {live.key_name}. The build did not read it."
        )
        if undated := [field.name for field in live.needed() if live.store.max_ages.get(field.name) is None]:
            work.notes.append(
                f"Nothing tells when the values of {listing(undated)} expire, so they are served at any age. "
                f"Give `tables.{live.name}.feast` a `repo`, or their view's ttl as `max_age`, which may be `none`."
            )
    for name in work.spec.tables:
        if name not in [*(shelf.name for shelf in work.shelves), *(live.name for live in work.live)]:
            work.notes.append(f"Nothing needs a column of the table {name}, so it is left out.")


def finish_the_request(work: Compilation) -> None:
    serving = work.spec.serving
    work.sources.request.finish(Lengths(serving.max_text_length, serving.max_list_length))
