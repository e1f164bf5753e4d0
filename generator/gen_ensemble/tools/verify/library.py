"""The features of `retrieve`'s models against the real NVTabular, which knows only rows of one user and one item."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.nodes import emit
from gen_ensemble.codegen.emit.relation import Retrieval
from gen_ensemble.codegen.evaluate import RefusedAtBuild
from gen_ensemble.codegen.probes import exposed_columns
from gen_ensemble.data.columns import Array, Field, TypeHint, blank
from gen_ensemble.data.contract import Contract, Output
from gen_ensemble.data.rows import arrow_type, conform
from gen_ensemble.frontends.artifacts import open_artifacts
from gen_ensemble.frontends.planner import plan_request
from gen_ensemble.frontends.retrieval.matching import positions
from gen_ensemble.ir.plan import Plan, Select
from gen_ensemble.repository.stages import CANDIDATES, FEATURES, ITEM_FEATURES, SHORTLIST_FEATURES, WORKFLOW
from gen_ensemble.runtime.tensors import Encoded, decode
from gen_ensemble.spec.schema import Spec
from gen_ensemble.tools.verify.report import Report, tolerance_of
from gen_ensemble.tools.verify.served import Served
from gen_ensemble.tools.verify.stages import Columns, differences, stage_columns
from gen_ensemble.tools.verify.watching import Watching

# Of the catalogue, for an item model, and of one request's candidates.
_MOST_ROWS = 65_536
_MODELS = {
    WORKFLOW: "the towers",
    ITEM_FEATURES: "the item models",
    SHORTLIST_FEATURES: "the shortlist's model",
    FEATURES: "the ranker",
}


class _Transform:
    """Some of the workflow's outputs. The tables are joined to the rows, and the library does the rest."""

    def __init__(self, spec: Spec, folder: Path, scratch: Path, names: Collection[str]) -> None:
        artifacts = open_artifacts(spec, folder)
        features = plan_request(artifacts)
        plan = Plan(spec.name, Select(features), artifacts.column_types, artifacts.sample)
        context = EmitContext(plan, lambda step: False, scratch, emit)
        rows = context.relation(features)
        columns = {name: rows.model_input(name, TypeHint(), ("workflow",)).parts() for name in names}
        assert rows.features
        self.excused = list(rows.features.excused)
        self.names = [name for name in names if name not in self.excused]
        self.fields = list(context.request.fields.values())
        self._compute = Watching(context.graph, {WORKFLOW: columns})

    def __call__(self, rows: pa.Table) -> Columns:
        for field in self.fields:
            if field.name not in rows.column_names:  # a function may be given columns that it does not read
                rows = rows.append_column(field.name, _blanks(field, len(rows)))
        found = self._compute(Encoded(conform(rows, self.fields), self.fields).request(0, len(rows)))[WORKFLOW]
        return stage_columns({name: found[name] for name in self.names})


def _blanks(field: Field, rows: int) -> pa.Array:
    values = pa.array(np.full(rows, blank(field.dtype), field.dtype)).cast(arrow_type(field))
    return pa.ListArray.from_arrays(pa.array(np.arange(rows + 1, dtype=np.int32)), values) if field.is_list else values


class Library:
    def __init__(
        self, spec: Spec, retrieval: Retrieval, served: Contract, folder: Path, scratch: Path, report: Report
    ) -> None:
        assert spec.workflow
        real = spec.model_copy(
            update={
                "workflow": spec.workflow.model_copy(update={"engine": "nvtabular"}),
                "serving": spec.serving.model_copy(
                    update={"fuse": False, "max_rows": max(_MOST_ROWS, served.max_rows)}
                ),
            }
        )
        self._catalogue, self._transforms = retrieval.catalog, dict[str, _Transform]()
        self._sent = [
            Output(field.name, field.type, field.is_list, field.null, suffix="")
            for field in served.inputs
            if field.shape is None
        ]
        for stage, whose in _MODELS.items():
            if not (names := list(exposed_columns(retrieval.graph).get(stage, ()))):
                continue
            if stage != WORKFLOW and retrieval.users.position:
                report.skipped.append(f"The features of {whose} against NVTabular: the workflow groups or drops rows.")
                continue
            self._transforms[stage] = transform = _Transform(real, folder, scratch, names)
            report.checked.append(f"the features of {whose} against NVTabular, on joined rows")
            report.skipped += [f"{name} against NVTabular: it is meant to differ." for name in transform.excused]
        if ITEM_FEATURES in self._transforms:
            self._compare_items(report)

    def _compare_items(self, report: Report) -> None:
        """They are computed only in a build, so these are the new compilation's."""
        catalog, transform = self._catalogue, self._transforms[ITEM_FEATURES]
        tensors = next(catalog.batches(list(catalog.fields.values()), _MOST_ROWS))
        ids = catalog.keys[: tensors[catalog.rows.count.name][0]]
        exposed = exposed_columns(catalog.graph)[ITEM_FEATURES]
        watched = {name: exposed[name] for name in transform.names}
        ours = stage_columns(Watching(catalog.graph, {"": watched})(tensors)[""])
        try:
            theirs = transform(pa.table({catalog.item: ids}))
        except RefusedAtBuild as error:
            report.add(ITEM_FEATURES, [("NVTabular", None, "features", f"its error: {error.reason}")], "the catalogue")
        else:
            report.add(ITEM_FEATURES, differences(ours, theirs, tolerance_of(ITEM_FEATURES)), "the catalogue")

    def compare(self, served: Served, label: str, report: Report) -> None:
        """Raises `RefusedAtBuild` for rows that the library cannot take."""
        rows = decode(served.request, self._sent)

        def ours(stage: str, most: int | None = None) -> Columns:
            found = stage_columns(served.traced.stages.get(stage, {}))
            return {name: found[name][:most] for name in self._transforms[stage].names if name in found}

        if WORKFLOW in self._transforms:
            report.compare(WORKFLOW, ours(WORKFLOW), self._transforms[WORKFLOW](rows), label, served.numbers)
        for stage, rows_stage in ((SHORTLIST_FEATURES, CANDIDATES), (FEATURES, served.last_candidates)):
            pairs = served.pairs(rows_stage)[:_MOST_ROWS]
            if stage in self._transforms and len(pairs):
                theirs = self._transforms[stage](self._joined(served, rows, pairs, self._transforms[stage].fields))
                report.add(stage, served.differences(ours(stage, _MOST_ROWS), theirs, stage, pairs), label)

    def _joined(self, served: Served, rows: pa.Table, pairs: Array, fields: Collection[Field]) -> pa.Table:
        """Returns a row for each pair, with the user's columns, the item, and the sources' columns among `fields`."""
        users, items = np.divmod(pairs, len(served.ids))
        joined = {name: rows[name].take(users) for name in rows.column_names}
        candidates = positions(pairs, served.pairs(CANDIDATES))
        for field in fields:
            if found := served.source_column(field.name):
                joined[field.name] = pa.array(found.values[candidates], mask=found.null[candidates])
        return pa.table(joined | {self._catalogue.item: served.ids[items]})
