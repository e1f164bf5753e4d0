"""Holds each stage of `retrieve` against the artifacts.

Each is given what the repository's own earlier stages gave, so a near tie that went the other way ends there.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import feather

from gen_ensemble.codegen.probes import exposed_columns
from gen_ensemble.compiler.build import Built
from gen_ensemble.data.contract import CATALOG, COUNT, ITEM_IDS
from gen_ensemble.frontends.retrieval.matching import positions
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.repository.stages import (
    CANDIDATES,
    CATALOG_STAGE,
    FEATURES,
    MODEL,
    QUERY,
    RANKED,
    SHORTLIST,
    SHORTLIST_FEATURES,
    SHORTLIST_MODEL,
    SHORTLISTED,
    SOURCE,
    WORKFLOW,
    Stage,
)
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.spec.schema import Spec
from gen_ensemble.tools.verify.candidates import RankingRules, Rankings
from gen_ensemble.tools.verify.catalog import Listing
from gen_ensemble.tools.verify.features import (
    FEATURE_STAGE,
    FeatureCheck,
    ReferenceFeatures,
    comparable,
    parts_of_cells,
)
from gen_ensemble.tools.verify.formulas.formula import Finder, Unchecked
from gen_ensemble.tools.verify.raw_columns import StoreAnswers, at_rows
from gen_ensemble.tools.verify.report import Report
from gen_ensemble.tools.verify.rules import Rules
from gen_ensemble.tools.verify.scores import Stages
from gen_ensemble.tools.verify.served import Served
from gen_ensemble.tools.verify.sources import SourceChecks
from gen_ensemble.tools.verify.stages import Fault, stage_columns
from gen_ensemble.tools.verify.watching import Watching

_KEEP = "keep"


class Retrieved:
    def __init__(
        self,
        built: Built,
        spec: Spec,
        folder: Path,
        repository: Path,
        served: Manifest,
        store: StoreAnswers,
        features: ReferenceFeatures,
    ) -> None:
        retrieval = built.retrieval
        rows = built.rows
        assert retrieval and rows and spec.retrieve
        self._retrieval = retrieval
        self._spec = spec.retrieve
        self._contract = served.contract
        self._stages = built.manifest.stages or ()
        self.ids = retrieval.catalog.keys
        self._listing = Listing(retrieval.catalog, features)
        self._served_ids = np.asarray(feather.read_table(repository / CATALOG)[0].to_numpy())
        self._met = np.zeros(len(self.ids), bool)
        self._rules = Rules(retrieval, self._listing, store, features, rows.computed)
        self._sources = SourceChecks(spec.retrieve, retrieval, self._rules, folder)
        self.list_columns = self._sources.list_columns
        self._rankings = RankingRules(spec, self._rules, {stage: model.labels for stage, model in built.models.items()})
        self._given = self._stand_ins(served.stages or ())
        self._features = FeatureCheck(lambda name: rows.raw_column(name, ("features", name)), list(self._given))

    def _stand_ins(self, served: Sequence[Stage]) -> dict[str, tuple[str, str]]:
        """By value of the new compilation: the stage and column of the repository that stands in for it."""
        exposed = exposed_columns(self._retrieval.graph)
        stages = [*(f"{SOURCE} {name}" for name in self._spec.sources), CANDIDATES, SHORTLISTED]
        columns = [(stage.name, column) for stage in served if stage.name in stages for column in stage.columns]
        columns += [(SHORTLIST, "rank")] if self._spec.shortlist else []
        return {exposed[stage][name]["values"]: (stage, name) for stage, name in columns if name in exposed[stage]}

    @functools.cached_property
    def _ranker(self) -> Watching:
        graph = self._retrieval.graph
        exposed = exposed_columns(graph)
        watched = {
            stage.name: {name: exposed[stage.name][name] for name in stage.columns}
            for stage in self._stages
            if stage.name in (CATALOG_STAGE, SHORTLIST_FEATURES, SHORTLIST_MODEL, FEATURES, MODEL)
        }
        watched |= {stage: exposed[stage] for stage in (SHORTLIST, RANKED) if stage in exposed}
        return Watching(graph, watched, list(self._given))

    @staticmethod
    def precedes(stage: str) -> bool:
        """Whether a stage has a row for each user or each of the request's, whatever the candidates are."""
        return stage == WORKFLOW or stage.startswith(f"{QUERY} ")

    def same_items(self, report: Report) -> bool:
        """Otherwise, a row of the catalogue is another item on each side."""
        ours, theirs = self._served_ids, self.ids
        if np.array_equal(ours, theirs):
            return True
        item = self._retrieval.catalog.item
        both = min(len(ours), len(theirs))
        fault: Fault = item, None, f"{len(ours):,} items", f"{len(theirs):,} items"
        for row in np.flatnonzero(ours[:both] != theirs[:both])[: int(len(ours) == len(theirs))]:
            fault = item, int(row), str(ours[row]), str(theirs[row])
        report.add(CATALOG_STAGE, [fault], "its file")
        return False

    def compare(self, served: Served, answer: Tensors, label: str, report: Report) -> None:
        self._met[served.values(CANDIDATES, "item")] = True
        report.add(CATALOG_STAGE, self._columns(served, served.traced.stages), label)
        report.add(CATALOG_STAGE, self._kept(served, answer, self._listing.names, None), label)
        if report.differs_in(CATALOG_STAGE):
            return
        self._sources.compare(served, label, report)
        report.add(CANDIDATES, self._union(served), label)

        given = {name: served.traced.stages[stage][column]["values"] for name, (stage, column) in self._given.items()}
        theirs = self._ranker(served.request | given)
        report.add(CATALOG_STAGE, self._columns(served, theirs), label)
        rankings = Rankings(self._rankings, served, theirs, label, report)

        def agrees(stage: str, pairs: str) -> bool:
            mine, other = (stage_columns(side.get(stage, {})) for side in (served.traced.stages, theirs))
            report.add(stage, served.differences(mine, other, stage, served.pairs(pairs)), label)
            return not report.differs_in(stage)

        if self._spec.shortlist:
            if not all(agrees(stage, CANDIDATES) for stage in (SHORTLIST_FEATURES, SHORTLIST_MODEL)):
                return
            report.add(SHORTLIST, rankings.shortlist_faults(), label)
        columns = rankings.columns(RANKED, SHORTLIST)
        pairs = rankings.pairs(RANKED)
        ranked_columns = at_rows(columns, positions(pairs, served.pairs(CANDIDATES)))
        features = self._features(served.request | given, ranked_columns, self._rules.features.formulas, report)
        report.add(FEATURE_STAGE, served.differences(*features, FEATURE_STAGE, pairs), label)
        if not all(agrees(stage, served.last_candidates) for stage in (FEATURES, MODEL)):
            return
        report.add("ranking", rankings.result_faults(answer), label)
        others = [output.name for output in self._contract.outputs if output.name not in self._listing.names]
        try:
            report.add(_KEEP, self._kept(served, answer, others, columns), label)
        except Unchecked as reason:
            report.skipped.append(f"The computed columns of `keep`: {reason}")

    def _columns(self, served: Served, stages: Stages) -> Iterator[Fault]:
        found = {name: parts for name, parts in stages.get(CATALOG_STAGE, {}).items() if name in self._listing.names}
        of_candidates = at_rows(self._listing.column, served.values(CANDIDATES, "item"))
        expected = {name: parts_of_cells(cells) for name in found if (cells := of_candidates(name))}
        pairs = served.pairs(CANDIDATES)
        return served.differences(comparable(found), comparable(expected), CATALOG_STAGE, pairs)

    def _kept(self, served: Served, answer: Tensors, names: Collection[str], columns: Finder | None) -> Iterator[Fault]:
        """Yields where the response has one of these columns wrong. Without `columns`, they are the catalogue's."""
        real = np.arange(answer[ITEM_IDS].shape[1]) < answer[COUNT]
        items = positions(answer[ITEM_IDS][real], self.ids)
        pairs = np.nonzero(real)[0] * len(self.ids) + items
        candidates = positions(pairs, served.pairs(CANDIDATES))
        if (items < 0).any() or (candidates < 0).any():  # The check of the ranking tells of that.
            return
        find = at_rows(columns, candidates) if columns else at_rows(self._rules.item_column, items)
        for output in self._contract.outputs:
            if output.ranked and output.suffix and output.name in names and (expected := find(output.name)):
                values, *offsets = (answer[name] for name in output.tensors(output.suffix))
                values = values if offsets else values[real].reshape(-1, 1)
                parts = {"values": values, "null": np.asarray(values == output.null)}
                if offsets:
                    parts["offsets"] = np.append(0, offsets[0][1:][real.ravel()])
                ours, theirs = (comparable({output.name: side}) for side in (parts, parts_of_cells(expected)))
                yield from served.differences(ours, theirs, _KEEP if columns else CATALOG_STAGE, pairs)

    def _union(self, served: Served) -> Iterator[Fault]:
        ours = np.sort(served.pairs(CANDIDATES))
        theirs = np.unique(np.concatenate([served.pairs(f"{SOURCE} {name}") for name in self._spec.sources]))
        if not np.array_equal(ours, theirs):
            yield "item", None, f"{len(ours)} pairs", f"the {len(theirs)} that the sources proposed"

    def with_results_excluded(self, rows: pa.Table, results: pa.Table) -> pa.Table | None:
        """Random lists seldom name an item that would have been returned. These name just those."""
        lists = [field.name for field in self._contract.inputs if field.name in self._spec.exclude and field.is_list]
        if not lists or len(results) != len(rows):
            return None
        return rows.set_column(rows.column_names.index(lists[0]), lists[0], results[ITEM_IDS])

    def conclude(self, report: Report) -> None:
        """Call once all the requests are compared."""
        if self._met.any():
            report.checked += self._checked()
        elif not report.differences:
            report.skipped.append("The catalogue's columns and the ranker: no row had a candidate. Give real rows.")

    def _checked(self) -> Iterator[str]:
        met = f"the {self._met.sum():,} of its {len(self.ids):,} items that were candidates"
        yield f"the catalogue's ids against its file, and the columns of {met}"
        yield from self._sources.checked()
        if self._spec.shortlist:
            yield "the shortlist against a NumPy sort of its scores"
        placement = self._rankings.placement
        if placement.pins or placement.fallbacks:
            yield "the pins and the fallbacks against a walk over what the sources proposed"
