"""Holds what each source proposed against its files and conditions, one user at a time."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.emit.id_lists import result_of_each
from gen_ensemble.codegen.emit.relation import Retrieval
from gen_ensemble.data.columns import INT64, Array, Field, TypeHint
from gen_ensemble.data.source import stored_chunks
from gen_ensemble.data.tolerance import FEATURE_TOLERANCE, SCORE_TOLERANCE
from gen_ensemble.frontends.retrieval.matching import positions
from gen_ensemble.frontends.tables.files import located
from gen_ensemble.repository.stages import QUERY, SOURCE, UNFILTERED
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.spec.retrieve import RetrieveSpec, SourceSpec
from gen_ensemble.tools.verify.formulas.cells import Cells
from gen_ensemble.tools.verify.formulas.formula import Finder, Formula, Unchecked
from gen_ensemble.tools.verify.proposals import NeighborJudge, Proposed, SearchJudge, SortJudge, Wrong, from_list
from gen_ensemble.tools.verify.raw_columns import at_rows
from gen_ensemble.tools.verify.report import Report
from gen_ensemble.tools.verify.rules import Rules, all_hold
from gen_ensemble.tools.verify.served import Served
from gen_ensemble.tools.verify.watching import Watching

# The users of one request are searched for until so many pairs are done, but at least `_FEWEST_USERS`.
_MOST_PAIRS = 1 << 24
_FEWEST_USERS = 16
# By column, the distinct rows of the catalogue that a user's lists name, in order.
_Lists = dict[str, Array]


class SourceCheck:
    """The check of one source."""

    def __init__(self, name: str, spec: SourceSpec, retrieval: Retrieval, rules: Rules, folder: Path) -> None:
        self.name = name
        self._spec = spec
        self._retrieval = retrieval
        self._rules = rules
        self._folder = folder
        early, self._late = rules.split(spec.where)
        self._early = [*rules.split(spec.when)[0], *early]

    @functools.cached_property
    def _search(self) -> SearchJudge:
        ids, vectors, metric = self._retrieval.original_vectors[self.name]()
        rows = positions(ids, self._retrieval.catalog.keys)
        assert self._spec.k
        tolerance = SCORE_TOLERANCE if self._spec.item_model else FEATURE_TOLERANCE
        is_exact = not self._spec.index.ivf
        return SearchJudge(rows[rows >= 0], vectors[rows >= 0], metric, self._spec.k, is_exact, tolerance)

    @functools.cached_property
    def _neighbors(self) -> NeighborJudge:
        assert self._spec.neighbors and self._spec.k
        catalog = self._retrieval.catalog
        id_type = "string" if catalog.keys.dtype == object else catalog.keys.dtype.name
        fields = [Field(catalog.item, id_type), Field("neighbor", id_type), Field("score", "float64")]
        chunks = list(stored_chunks(located(self._folder, self._spec.neighbors), fields))
        columns = (pa.chunked_array([chunk[field.name] for chunk in chunks]) for field in fields)
        item_ids, neighbor_ids, scores = (column.to_numpy() for column in columns)
        items, neighbors = (positions(ids, catalog.keys) for ids in (item_ids, neighbor_ids))
        matched = (items >= 0) & (neighbors >= 0)
        return NeighborJudge(items[matched], neighbors[matched], scores[matched], self._spec.k, FEATURE_TOLERANCE)

    @functools.cached_property
    def _sort(self) -> SortJudge:
        text = self._spec.sort
        assert text and self._spec.k
        cells = Formula.parse(text)(self._rules.item_column)
        values = cells.values.astype(INT64) if cells.kind in "mM" else cells.values
        is_stored = text not in self._rules.features and self._rules.item_column(text)
        tolerance = FEATURE_TOLERANCE if cells.kind == "f" and not is_stored else 0
        return SortJudge(values, cells.null, self._spec.k, tolerance)

    def judge(self, served: Served, user: int, eligible: Array, lists: _Lists) -> Wrong | None:
        """`eligible` are the rows that `exclude` and `retrieve.where` leave to this user."""
        columns = at_rows(served.raw, served.places[[user]])
        eligible = eligible & self._rules.eligible(self._early, columns)
        if self._spec.like:
            eligible[lists[self._spec.like]] = False
        stage = f"{SOURCE} {self.name}"
        kept = _proposed(served, stage, user, eligible)
        if not eligible.any():
            return from_list(kept, np.empty(0, INT64), None)
        first = kept
        if self._late:
            first = replace(_proposed(served, f"{UNFILTERED} {self.name}", user, eligible), is_ordered=True)
        if wrong := self._judge_first_k(first, served, user, columns, lists):
            return wrong

        ranks = np.arange(len(first.items)) + 1
        own = {f"{self.name}_rank": Cells.of(ranks)}
        if first.similarities is not None:
            own[f"{self.name}_similarity"] = Cells.of(first.similarities)
        holds = all_hold(self._late, self._rules.proposal_columns(columns, first.items, own.get), len(ranks))
        if not np.array_equal(kept.items, first.items[holds]):
            return "item", kept.named(kept.items), kept.named(first.items[holds])
        for column, expected in (("rank", ranks), ("similarity", first.similarities)):
            if served.has(stage, column) and expected is not None:
                values = served.values(stage, column)[served.values(stage, "user") == user]
                if not np.array_equal(values, expected[holds]):
                    return column, str(values[:10].tolist()), str(expected[holds][:10].tolist())
        return None

    def _judge_first_k(
        self, first: Proposed, served: Served, user: int, columns: Finder, lists: _Lists
    ) -> Wrong | None:
        spec = self._spec
        if spec.column:
            return from_list(first, lists[spec.column], spec.k)
        if spec.sort:
            return self._sort.judge(first)
        if spec.like and spec.neighbors:
            return self._neighbors.judge(first, lists[spec.like])
        if spec.like:
            return self._search.judge(first, self._search.mean_of(lists[spec.like]))
        if spec.query:
            if (vector := columns(spec.query)) is None:
                raise Unchecked(f"verify cannot read {spec.query}")
            return self._search.judge(first, vector.cast(np.float32).values)
        return self._search.judge(first, served.traced.stages[f"{QUERY} {self.name}"][QUERY]["values"][user])

    def described(self) -> str:
        spec = self._spec
        text = f"the source {self.name} against "
        if spec.column:
            return f"{text}the lists in {spec.column}"
        if spec.sort:
            return f"{text}a NumPy sort of the catalogue"
        if spec.neighbors:
            return f"{text}NumPy's sums over its neighbours"
        recalls = self._search.recalls
        vectors = "its item model's vectors" if spec.item_model else "its embeddings"
        text += f"a NumPy search of {vectors}, for {len(recalls):,} users"
        return text + (f": its index has a recall of {np.mean(recalls):.3f}" if recalls and spec.index.ivf else "")


def _proposed(served: Served, stage: str, user: int, eligible: Array) -> Proposed:
    own = served.values(stage, "user") == user
    similarities = served.values(stage, "similarity")[own] if served.has(stage, "similarity") else None
    return Proposed(served.values(stage, "item")[own], similarities, eligible, served.ids, served.has(stage, "rank"))


class SourceChecks:
    def __init__(self, spec: RetrieveSpec, retrieval: Retrieval, rules: Rules, folder: Path) -> None:
        self._spec = spec
        self._rules = rules
        self._early = rules.split(spec.where)[0]
        # A source that cannot be checked is taken out.
        self._checks = [SourceCheck(name, source, retrieval, rules, folder) for name, source in spec.sources.items()]
        named = (source.column or source.like for source in spec.sources.values())
        self.list_columns = [*spec.exclude, *filter(None, named)]
        lists = {name: retrieval.request_tables.as_sent(name, TypeHint()).parts() for name in self.list_columns}
        owners = {"": {"values": result_of_each(retrieval.request, retrieval.users, ("retrieve",)).name}}
        self._lists = Watching(retrieval.graph, {"lists": lists, "owners": owners})

    def _listed(self, request: Tensors, ids: Array) -> dict[str, dict[int, list[int]]]:
        """Returns, by column and user, the rows of the items that it names, in order."""
        computed = self._lists(request)
        owners = computed["owners"][""]["values"]
        found: dict[str, dict[int, list[int]]] = {}
        for name, parts in computed["lists"].items():
            values = parts["values"]
            sizes = np.diff(parts["offsets"]) if "offsets" in parts else values[:1].size
            rows = np.where(np.ravel(parts.get("null", False)), -1, positions(values.ravel(), ids))
            found[name] = defaultdict(list)
            for user, row in zip(np.repeat(owners, sizes)[rows >= 0].tolist(), rows[rows >= 0].tolist(), strict=True):
                found[name][user].append(row)
        return found

    def compare(self, served: Served, label: str, report: Report) -> None:
        listed = self._listed(served.request, served.ids)
        count = len(served.places)
        most = max(_FEWEST_USERS, _MOST_PAIRS // len(served.ids))
        for user in np.linspace(0, count - 1, min(count, most), dtype=int).tolist():
            lists = {name: np.array(list(dict.fromkeys(rows[user])), INT64) for name, rows in listed.items()}
            try:
                eligible = self._rules.eligible(self._early, at_rows(served.raw, served.places[[user]]))
            except Unchecked as reason:
                self._checks.clear()
                report.skipped.append(f"`retrieve.where`, and so what the sources propose: {reason}")
                return
            for name in self._spec.exclude:
                eligible[lists[name]] = False
            for check in list(self._checks):
                try:
                    if wrong := check.judge(served, user, eligible, lists):
                        report.add(f"{SOURCE} {check.name}", [(wrong[0], int(served.numbers[user]), *wrong[1:])], label)
                except Unchecked as reason:
                    self._checks.remove(check)
                    report.skipped.append(f"What the source {check.name} proposes: {reason}")

    def checked(self) -> Iterator[str]:
        if self._spec.where and self._checks:
            yield "`retrieve.where` against NumPy, on the raw columns"
        yield from (check.described() for check in self._checks)
