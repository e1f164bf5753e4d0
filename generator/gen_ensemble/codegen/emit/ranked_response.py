"""Puts a ranking's winners into the response, as tensors of the shape `[results, k]`.

A list column has `results * k` lists instead, as values and offsets. Those past a result's `count` are empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
from pyarrow import feather

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.relation import Retrieval, ScoredItems
from gen_ensemble.codegen.emit.response import Response, as_kept, filler_of, with_finite_nulls, without_infinity
from gen_ensemble.codegen.emit.top_k import RankedRows
from gen_ensemble.codegen.expressions.lists import as_list, list_offsets
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.lookup import gather
from gen_ensemble.data.columns import INT32, INT64, OUT, Array, Field, Scalar, TypeHint, default_marker
from gen_ensemble.data.contract import (
    CAPPED,
    CATALOG,
    CONTENDERS,
    COUNT,
    ITEM_IDS,
    LARGEST_SAFE_INTEGER,
    PRIORITY,
    ROW_INDEX,
    SCORES,
    Merge,
    Output,
)
from gen_ensemble.errors import Problems


class RankedResponse:
    def __init__(self, ranked: RankedRows, response: Response) -> None:
        self._ranked = ranked
        self._source = ranked.source
        self._response = response
        self._k = ranked.node.k
        # By output, the value of every row that was ranked.
        self._picked: dict[str, Column] = {}

    def add_rows(self, keep: Sequence[str]) -> Merge:
        """Adds the winners among the request's own rows, and returns how several requests' answers are merged."""
        node = self._ranked.node
        rows = self._source.known_rows
        sent = self._source.request.fields
        groups = self._ranked.groups
        if node.group and groups and self._ranked.group_key:
            first_rows = groups.arrange().take(groups.offsets.slice(0, -1))
            keys = self._ranked.group_key.take(first_rows, rows)
            self._response.add_column(node.group, keys if node.group in sent else with_finite_nulls(keys))
        self._add_scores()
        problems = Problems()
        with problems.gather():
            if node.item:
                self._add_raw(ITEM_IDS, node.item, self._source.scalar_column(node.item, ("top_k", "item")), "")
        self._add(ROW_INDEX, Column(rows.request_rows(), rows))
        for name, column in rows.keys.items():
            if name not in self._response.outputs:
                self._add(name, replace(column, rows=rows), OUT, sent[name].null if name in sent else None)
        for name in keep:
            with problems.gather():
                if name != node.group and name not in rows.keys:
                    self._add_raw(name, name, self._kept(name), OUT)
        problems.raise_any()
        return self._merge()

    def add_items(self, keep: Sequence[str]) -> None:
        """Adds each user's best items. `keep` are columns that the item decides."""
        pairs = self._source.pairs
        assert pairs
        self._add_scores()
        catalog_rows = pairs.items.within(self._source.known_rows).values
        if isinstance(pairs.origin, ScoredItems):
            self._add_scored_items(pairs.origin, self._ranked.best.pick(catalog_rows, -1))
        else:
            self._add_candidates(pairs.origin, self._ranked.best.pick(catalog_rows, 0), keep)

    def _add_scores(self) -> None:
        best = self._ranked.best
        self._response.add(
            Field(SCORES, best.scores.dtype.name), without_infinity(best.scores), [-1, self._k], ranked=True
        )
        self._response.add(Field(COUNT, "int32"), best.count.cast(INT32).unsqueeze(1), [-1, 1])

    def _add_scored_items(self, items: ScoredItems, positions: Value) -> None:
        field = items.id_field
        filler = filler_of(field)
        if items.ids is None:
            ids = positions.cast(field.dtype).replace(positions < 0, filler)
        else:
            ids = gather(items.ids, positions, filler)
            self._list_items(field.name, items.ids)
        self._response.add(Field(ITEM_IDS, field.type, null=field.null), ids, [-1, self._k], ranked=True)

    def _add_candidates(self, retrieval: Retrieval, catalog_rows: Value, keep: Sequence[str]) -> None:
        """Only the winners' columns are read from the catalog."""
        candidates = retrieval.candidates
        catalog = candidates.catalog
        index = catalog_rows.reshape(-1, 1)
        winners = Column(index, RowSpace(index.size()))
        # The catalog has no null id.
        self._add_for_winners(*catalog.at(catalog.ids, winners).for_wire(ITEM_IDS))
        is_filler = self._ranked.best.positions.reshape(-1) < 0
        problems = Problems()
        for name in filter(catalog.columns.__contains__, keep):
            with problems.gather():
                column = as_kept(catalog.at(candidates.of(name).as_sent(name, TypeHint()), winners))
                if column.offsets:
                    self._add_lists(name, column, index.size().arange().replace(is_filler, -1))
                else:
                    self._add_for_winners(*_for_wire(name, column), OUT)
        for name in (name for name in keep if name not in catalog.columns):
            with problems.gather():
                self._add(name, as_kept(self._kept(name)), OUT)
        problems.raise_any()
        self._list_items(catalog.item, catalog.keys)

    def _list_items(self, item: str, ids: Array) -> None:
        table = pa.table({item: ids})
        is_integer = ids.dtype.kind in "iu" and len(ids) > 0
        self._response.has_large_ids = is_integer and max(int(ids.max()), -int(ids.min())) > LARGEST_SAFE_INTEGER
        self._response.files[CATALOG] = lambda path: feather.write_feather(table, path, "uncompressed")

    def _kept(self, name: str) -> Column:
        column = self._source.raw_column(name, ("keep",))
        return column if column.inner == (1,) else as_list(column)

    def _add_raw(self, output: str, name: str, column: Column, suffix: str) -> None:
        sent = self._source.request.fields.get(name)
        self._add(output, as_kept(column), suffix, sent.null if sent else None)

    def _add(self, name: str, column: Column, suffix: str = "", sent_marker: Scalar | None = None) -> None:
        """Adds an output from a column that has a value, or a list, for every row that was ranked."""
        field, values = _for_wire(name, column, sent_marker)
        self._picked[name] = column.computed(values)
        if column.offsets:
            self._add_lists(name, column, self._ranked.best.positions.reshape(-1), sent_marker)
        else:
            picked = self._ranked.best.pick(values, filler_of(field))
            self._response.add(field, picked, [-1, self._k], suffix, ranked=True)

    def _add_lists(self, name: str, lists: Column, rows: Value, sent_marker: Scalar | None = None) -> None:
        """`rows` has one of the column's rows for each position of each result, or -1 for filler."""
        offsets = list_offsets(lists)
        # The index -1 reads the empty list that is appended.
        picked = replace(lists, offsets=offsets.append(offsets.slice(-1))).take(rows, RowSpace(rows.size()))
        self._response.add_lists(*_for_wire(name, picked, sent_marker), list_offsets(picked), OUT, ranked=True)

    def _add_for_winners(self, field: Field, values: Value, suffix: str = "") -> None:
        """Adds an output from values that were computed for each position of each result."""
        values = values.reshape(-1, self._k).replace(self._ranked.best.positions < 0, filler_of(field))
        self._response.add(field, values, [-1, self._k], suffix, ranked=True)

    def _merge(self) -> Merge:
        """The winners of several requests do not tell who wins among all their rows once there are caps or noise.

        So the response then also lists the rows that could win, with all that decides it.
        """
        ranked = self._ranked
        node = ranked.node
        response = self._response
        if not (ranked.caps or node.explore):
            return Merge(node.k, node.group)
        rows, count = ranked.order.contenders()
        all_rows = self._source.known_rows
        listed = {response.outputs[SCORES]: Column(without_infinity(ranked.scores), all_rows)}
        listed |= {response.outputs[name]: column for name, column in self._picked.items()}
        priority = without_infinity(ranked.priority)
        listed[Output(PRIORITY, priority.dtype.name, ranked=True)] = Column(priority, all_rows)
        for name, cap in ranked.caps.items():
            field, values = _for_wire(name, _with_marker(cap.column))
            output = Output(CAPPED + name, field.type, field.is_list, field.null, ranked=True)
            listed[output] = cap.column.computed(values)
        for output, column in listed.items():
            chosen = column.take(rows, RowSpace(rows.size()))
            values_name, *offsets_name = output.tensors(CONTENDERS)
            response.add_tensor(values_name, chosen.values.reshape(-1), [-1])
            if chosen.offsets:
                response.add_tensor(offsets_name[0], chosen.offsets.cast(INT32), [-1])
        response.add_tensor(COUNT + CONTENDERS, count.cast(INT32).unsqueeze(1), [-1, 1])
        contenders = tuple(replace(output, suffix=CONTENDERS) for output in listed)
        return Merge(node.k, node.group, dict(node.caps), contenders)


def _for_wire(name: str, column: Column, sent_marker: Scalar | None = None) -> tuple[Field, Value]:
    """A null that the client sent comes back as it was sent."""
    return (with_finite_nulls(column) if sent_marker is None else column).for_wire(name, sent_marker)


def _with_marker(column: Column) -> Column:
    """Returns the column in a type that has a value to spare for null."""
    if column.null is None or default_marker(column.dtype) is not None:
        return column
    return column.computed(column.values.cast(INT64), column.null)
