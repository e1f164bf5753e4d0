"""Holds each stage of `retrieve` against the artifacts.

Each is given what the repository's own earlier stages gave, so a near tie that went the other way ends there.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import feather

from gen_ensemble.codegen.emit.id_lists import result_of_each
from gen_ensemble.codegen.emit.relation import Retrieval
from gen_ensemble.codegen.probes import exposed_columns
from gen_ensemble.compiler.build import Built
from gen_ensemble.data.columns import Array, TypeHint
from gen_ensemble.data.contract import CATALOG, COUNT, ITEM_IDS, Contract
from gen_ensemble.data.tolerance import FEATURE_TOLERANCE, SCORE_TOLERANCE
from gen_ensemble.frontends.retrieval.matching import positions
from gen_ensemble.repository.stages import CANDIDATES, CATALOG_STAGE, FEATURES, MODEL, QUERY, RANKED, SOURCE, WORKFLOW
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.stages import TracedRequest
from gen_ensemble.spec.retrieve import RetrieveSpec, SourceSpec
from gen_ensemble.tools.verify.catalog import Listing
from gen_ensemble.tools.verify.formulas.cells import Cells
from gen_ensemble.tools.verify.formulas.formula import Finder, Unchecked
from gen_ensemble.tools.verify.proposals import Proposed, SearchJudge, from_list
from gen_ensemble.tools.verify.rankings import Judge
from gen_ensemble.tools.verify.raw_columns import StoreAnswers, at_rows, first_of
from gen_ensemble.tools.verify.report import Report, tolerance_of
from gen_ensemble.tools.verify.rules import Rules
from gen_ensemble.tools.verify.scores import (
    CHECKED_SCORE,
    SCORE,
    UNCHECKED_SCORE,
    Stages,
    formula_scores,
    score_faults,
    with_scores,
)
from gen_ensemble.tools.verify.stages import Columns, Fault, differences, stage_columns
from gen_ensemble.tools.verify.watching import Watching

# The users of one request are searched for until so many pairs are done, but at least `_FEWEST_USERS`.
_MOST_PAIRS, _FEWEST_USERS = 1 << 24, 16


@dataclass(frozen=True)
class Served:
    """One request, and what the repository made of it."""

    request: Tensors
    traced: TracedRequest
    # The request's row that each user stands for, and what that row is called.
    places: Array
    numbers: Array
    # Gives the raw columns of the request's rows.
    raw: Finder

    def values(self, stage: str, column: str) -> Array:
        return self.traced.stages[stage][column]["values"].ravel()


class Retrieved:
    def __init__(
        self,
        built: Built,
        retrieval: Retrieval,
        spec: RetrieveSpec,
        repository: Path,
        served: Contract,
        store: StoreAnswers,
    ) -> None:
        self._retrieval, self._spec, self._contract = retrieval, spec, served
        self._labels = built.model.labels if built.model else {}
        self._stages = built.manifest.stages or ()
        self.ids, self._listing = retrieval.catalog.keys, Listing(retrieval.catalog)
        self._served_ids = np.asarray(feather.read_table(repository / CATALOG)[0].to_numpy())
        self._searches = {name: self._search(name, one) for name, one in spec.sources.items() if one.model}
        self._met = np.zeros(len(self.ids), bool)
        self.list_columns = [*spec.exclude, *(one.column for one in spec.sources.values() if one.column)]

        lists = {name: retrieval.request_tables.as_sent(name, TypeHint()).parts() for name in self.list_columns}
        owners = {"": {"values": result_of_each(retrieval.request, retrieval.users, ("retrieve",)).name}}
        self._lists = Watching(retrieval.graph, {"lists": lists, "owners": owners})
        self._rules = Rules(spec.where, retrieval, self._listing, store)
        self._sources_checked = True

    def _search(self, name: str, source: SourceSpec) -> SearchJudge:
        ids, vectors, metric = self._retrieval.original_vectors[name]()
        rows = positions(ids, self.ids)
        assert source.k
        tolerance = SCORE_TOLERANCE if source.item_model else FEATURE_TOLERANCE
        return SearchJudge(rows[rows >= 0], vectors[rows >= 0], metric, source.k, not source.index.ivf, tolerance)

    @staticmethod
    def precedes(stage: str) -> bool:
        """Whether a stage has a row for each user or each of the request's, whatever the candidates are."""
        return stage == WORKFLOW or stage.startswith(f"{QUERY} ")

    def same_items(self, report: Report) -> bool:
        """Otherwise, a row of the catalogue is another item on each side."""
        ours, theirs = self._served_ids, self.ids
        if np.array_equal(ours, theirs):
            return True
        item, both = self._retrieval.catalog.item, min(len(ours), len(theirs))
        fault: Fault = item, None, f"{len(ours):,} items", f"{len(theirs):,} items"
        for row in np.flatnonzero(ours[:both] != theirs[:both])[: int(len(ours) == len(theirs))]:
            fault = item, int(row), str(ours[row]), str(theirs[row])
        report.add(CATALOG_STAGE, [fault], "its file")
        return False

    def compare(self, served: Served, answer: Tensors, judge: Judge, label: str, report: Report) -> None:
        items = served.values(CANDIDATES, "item")
        self._met[items] = True
        report.add(CATALOG_STAGE, self._columns(served, served.traced.stages), label)
        report.add(CATALOG_STAGE, self._kept(served, answer), label)
        if report.differs_in(CATALOG_STAGE):
            return
        try:
            for stage, fault in self._proposals(served):
                report.add(stage, [fault], label)
        except Unchecked as reason:
            self._sources_checked = False
            report.skipped.append(f"`retrieve.where`, and so what the sources propose: {reason}")
        report.add(CANDIDATES, self._union(served), label)
        given = {
            name: served.traced.stages[stage][column]["values"]
            for stage, columns in self._given.items()
            for column, name in columns.items()
            if column in served.traced.stages[stage]
        }
        theirs = self._ranker(served.request | given)
        report.add(CATALOG_STAGE, self._columns(served, theirs), label)
        for stage in (FEATURES, MODEL):
            mine, other = (stage_columns(side.get(stage, {})) for side in (served.traced.stages, theirs))
            report.add(stage, self.of_candidates(served, mine, other, stage), label)
            if report.differs_in(stage):
                return
        scores = None if judge.ranking.output else self._scores(served, theirs, judge.top_k.score, label, report)
        ranked = judge.candidates(answer, with_scores(theirs, scores), self.ids, len(served.places))
        report.add("ranking", ((a, b if b is None else int(served.numbers[b]), c, d) for a, b, c, d in ranked), label)

    def _scores(self, served: Served, theirs: Stages, text: str | None, label: str, report: Report) -> Array | None:
        """For each candidate that is ranked. None if the formula cannot be evaluated here."""
        users, items = (served.values(CANDIDATES, name) for name in ("user", "item"))
        ranked_users, ranked_items = (theirs[RANKED][name]["values"].ravel() for name in ("user", "item"))
        pairs = self._pairs(served, CANDIDATES)
        ranked = positions(ranked_users * len(self.ids) + ranked_items, pairs)
        similarities = {f"{name}_similarity": f"{SOURCE} {name}" for name in self._searches}

        def similarity(name: str) -> Cells | None:
            if (stage := similarities.get(name)) is None or "similarity" not in served.traced.stages[stage]:
                return None
            found = served.values(stage, "similarity")
            values = np.full(len(pairs), np.nan, found.dtype)
            values[positions(self._pairs(served, stage), pairs)] = found
            return Cells.of(values)

        raw = self._rules.candidate_columns(at_rows(served.raw, served.places[users]), items, served.traced.tensors)
        text = text or next(iter(theirs.get(MODEL) or similarities))
        try:
            scores = formula_scores(text, self._labels, theirs, at_rows(first_of(similarity, raw), ranked), len(ranked))
            scores = np.where(self._rules.may_rank(raw, len(pairs))[ranked], scores, np.nan)
        except Unchecked as reason:
            report.skipped.append(UNCHECKED_SCORE.format(reason))
            return None
        report.checked.append(CHECKED_SCORE)
        for column, row, compiled, expected in score_faults(theirs, scores):
            if row is not None:
                compiled += f" for the item {self.ids[ranked_items[row]]}"
                row = int(served.numbers[ranked_users[row]])
            report.add(SCORE, [(column, row, compiled, expected)], label)
        return scores

    @functools.cached_property
    def _given(self) -> dict[str, dict[str, str]]:
        """By stage and column: the values of the new compilation that the repository's stand in for."""
        exposed = exposed_columns(self._retrieval.graph)
        stages = [*(f"{SOURCE} {name}" for name in self._spec.sources), CANDIDATES]
        return {stage: {name: parts["values"] for name, parts in exposed[stage].items()} for stage in stages}

    @functools.cached_property
    def _ranker(self) -> Watching:
        graph = self._retrieval.graph
        exposed = exposed_columns(graph)
        live = {
            stage.name: {name: exposed[stage.name][name] for name in stage.columns}
            for stage in self._stages
            if stage.name in (CATALOG_STAGE, FEATURES, MODEL, RANKED)
        }
        return Watching(graph, live, [name for columns in self._given.values() for name in columns.values()])

    def of_candidates(self, served: Served, ours: Columns, theirs: Columns, stage: str) -> Iterator[Fault]:
        """Where two sets of columns with a row for each candidate differ, told by user and item."""
        users, items = (served.values(CANDIDATES, name) for name in ("user", "item"))
        for column, row, mine, other in differences(ours, theirs, tolerance_of(stage)):
            if row is None or len(ours[column]) != len(items):
                yield column, None, mine, other
            else:
                yield column, int(served.numbers[users[row]]), f"{mine} for the item {self.ids[items[row]]}", other

    def _columns(self, served: Served, stages: Mapping[str, Mapping[str, Tensors]]) -> Iterator[Fault]:
        found = {name: parts for name, parts in stages.get(CATALOG_STAGE, {}).items() if name in self._listing.names}
        expected = {name: self._listing.at(name, served.values(CANDIDATES, "item")) for name in found}
        return self.of_candidates(served, stage_columns(found), stage_columns(expected), CATALOG_STAGE)

    def _kept(self, served: Served, answer: Tensors) -> Iterator[Fault]:
        real = np.arange(answer[ITEM_IDS].shape[1]) < answer[COUNT]
        ids, users = answer[ITEM_IDS][real], np.nonzero(real)[0]
        rows = positions(ids, self.ids)
        if (rows < 0).any():  # the ranking's judge tells of that
            return
        for output in self._contract.outputs:
            if output.ranked and output.suffix and output.name in self._listing.names:
                values, *offsets = (answer[name] for name in output.tensors(output.suffix))
                values = values if offsets else values[real].reshape(-1, 1)
                ours = {output.name: {"values": values, "null": np.asarray(values == output.null)}}
                if offsets:
                    ours[output.name]["offsets"] = np.append(0, offsets[0][1:][real.ravel()])
                theirs = {output.name: self._listing.at(output.name, rows)}
                for name, at, mine, other in differences(stage_columns(ours), stage_columns(theirs), 1e-6):
                    yield name, int(served.numbers[users[at]]), f"{mine} for the item {ids[at]}", other

    def _listed(self, request: Tensors) -> dict[str, dict[int, list[int]]]:
        """By column and user: the rows of the items that it names, in order."""
        computed = self._lists(request)
        owners, found = computed["owners"][""]["values"], dict[str, dict[int, list[int]]]()
        for name, parts in computed["lists"].items():
            values = parts["values"]
            sizes = np.diff(parts["offsets"]) if "offsets" in parts else values[:1].size
            rows = np.where(np.ravel(parts.get("null", False)), -1, positions(values.ravel(), self.ids))
            found[name] = by_user = defaultdict[int, list[int]](list)
            for user, row in zip(np.repeat(owners, sizes)[rows >= 0].tolist(), rows[rows >= 0].tolist(), strict=True):
                by_user[user].append(row)
        return found

    def _proposals(self, served: Served) -> Iterator[tuple[str, Fault]]:
        listed, count = self._listed(served.request), len(served.places)
        most = max(_FEWEST_USERS, _MOST_PAIRS // len(self.ids))
        for user in np.linspace(0, count - 1, min(count, most), dtype=int).tolist():
            unwanted = [row for name in self._spec.exclude for row in listed[name][user]]
            eligible = self._rules.eligible(at_rows(served.raw, served.places[[user]]))
            eligible[unwanted] = False
            for name, source in self._spec.sources.items():
                stage = f"{SOURCE} {name}"
                own = served.values(stage, "user") == user
                shown = "similarity" in served.traced.stages[stage]
                similarities = served.values(stage, "similarity")[own] if shown else None
                proposed = Proposed(served.values(stage, "item")[own], similarities, eligible, self.ids)
                if source.column:
                    wrong = from_list(proposed, listed[source.column][user], source.k)
                else:
                    query = served.traced.stages[f"{QUERY} {name}"][QUERY]["values"][user]
                    wrong = self._searches[name].judge(proposed, query)
                if wrong:
                    yield stage, (wrong[0], int(served.numbers[user]), *wrong[1:])

    def _pairs(self, served: Served, stage: str) -> Array:
        """One number for each of a stage's pairs of a user and an item."""
        return served.values(stage, "user") * len(self.ids) + served.values(stage, "item")

    def _union(self, served: Served) -> Iterator[Fault]:
        ours = np.sort(self._pairs(served, CANDIDATES))
        theirs = np.unique(np.concatenate([self._pairs(served, f"{SOURCE} {name}") for name in self._spec.sources]))
        if not np.array_equal(ours, theirs):
            yield "item", None, f"{len(ours)} pairs", f"the {len(theirs)} that the sources proposed"

    def with_results_excluded(self, rows: pa.Table, results: pa.Table) -> pa.Table | None:
        """Random lists seldom name an item that would have been returned. These name just those."""
        lists = [one.name for one in self._contract.inputs if one.name in self._spec.exclude and one.is_list]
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
        if not self._sources_checked:
            return
        if self._spec.where:
            yield "`retrieve.where` against NumPy, on the raw columns"
        for name, source in self._spec.sources.items():
            if source.column:
                yield f"the source {name} against the lists in {source.column}"
                continue
            search, vectors = (
                self._searches[name],
                "its item model's vectors" if source.item_model else "its embeddings",
            )
            text = f"the source {name} against a NumPy search of {vectors}, for {len(search.recalls):,} users"
            approximate = search.recalls and not search.exact
            yield text + (f": its index has a recall of {np.mean(search.recalls):.3f}" if approximate else "")
