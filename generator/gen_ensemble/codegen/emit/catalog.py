"""`top_k` with `over: catalog`: the best items for each row, by their original ids."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import feather

from gen_ensemble.codegen.column import Encoding, RowSpace
from gen_ensemble.codegen.emit.preranked import find_ids, only_scores
from gen_ensemble.codegen.emit.ranking import Ranking, add_ranking
from gen_ensemble.codegen.emit.response import Response, filler_of
from gen_ensemble.codegen.emit.scores import choose_scores, name_scores
from gen_ensemble.codegen.emit.sources import Sources
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.lookup import gather
from gen_ensemble.codegen.kernels.topk import best_columns, rerank, without
from gen_ensemble.data.columns import INT64, Array, Field, TypeHint
from gen_ensemble.data.contract import CATALOG, ITEM_IDS
from gen_ensemble.errors import SpecError
from gen_ensemble.spec.schema import TopKSpec

_ITEM = ("top_k", "item")
# With more reserved positions than this, it is cheaper to cut them off than to rank past them.
_MOST_SKIPPED = 64


@dataclass(frozen=True)
class FullSoftmax:
    top_k: TopKSpec
    item: str
    sources: Sources
    response: Response
    rows: RowSpace

    def rank(self, outputs: Mapping[str, Value], answers: Mapping[str, Array]) -> tuple[Ranking, list[str]]:
        """`answers` are the model's for the sample. Also returns notes for the user."""
        encoding = self.sources.encoding(self.item, _ITEM)
        known = range(encoding.first, encoding.first + len(encoding.keys)) if encoding else None
        score = self.top_k.score or only_scores(outputs)
        score, _ = name_scores(score, outputs, {})
        ids_name, notes = find_ids(self.top_k.ids, score, outputs, answers, known)
        values = choose_scores(score, outputs, {})
        shape, ids = values.shape, outputs[ids_name] if ids_name else None
        if len(shape) < 2 or math.prod(shape[1:-1]) != 1 or shape[-1] < 1:
            raise SpecError(
                f"the model's output has the shape {list(shape)}, but `catalog` needs one score for each item",
                "Return only the last position's scores, or use `over: rows`.",
                key=("top_k", "over"),
            )
        width, k = shape[-1], self.top_k.k
        values = values.op("Squeeze", list(range(1, len(shape) - 1))) if len(shape) > 2 else values
        first, end = (encoding.first, encoding.first + len(encoding.keys)) if encoding else (0, 2**31 if ids else width)
        notes += _widths(self.item, width, first, end, k, ranked=ids is not None)
        seen = self._seen(encoding, first, end) if self.top_k.exclude_seen else None
        if ids:
            ids = ids.cast(INT64).reshape(-1, width)
            values = without(values, ids, *seen, end) if seen else values
        else:
            values, ids = self._candidates(values, width, first, end, seen)
        unreal = (ids < first) | (ids >= end)
        if encoding and encoding.filler is not None:
            unreal |= ids.equals(encoding.filler)
        count = self.rows.count
        best = rerank(values.replace(unreal, -math.inf).slice(0, count), (ids - first).slice(0, count), k)
        add_ranking(self.response, best, k)

        field = self.sources.raw.fields.get(self.item) or Field(self.item, "int64")
        filler = filler_of(field)
        if encoding is None:
            items = best.positions.cast(field.dtype).replace(best.positions < 0, filler)
        else:
            keys = _as_sent(encoding, field)
            items = gather(keys, best.positions, filler)
            listed = pa.table({self.item: keys})
            self.response.files[CATALOG] = lambda path: feather.write_feather(listed, path, "uncompressed")
        self.response.add(Field(ITEM_IDS, field.type, null=field.null), items, [-1, k], ranked=True)
        return Ranking(score, 0, ids_name, encoding), notes

    def _candidates(
        self, scores: Value, width: int, first: int, end: int, seen: tuple[Value, Value] | None
    ) -> tuple[Value, Value]:
        """Enough of the best positions that k real items are among them. The scores are copied at most once."""
        start, stop = 0, width
        if first + width - end > _MOST_SKIPPED:
            start, stop, scores = first, end, scores.slice(first, end, axis=1)
        if seen:
            cells = seen[0].unsqueeze(1).append((seen[1] - start).unsqueeze(1), axis=1)
            scores = scores.op("ScatterND", cells, scores.like([-math.inf]).op("Expand", seen[0].size()))
        reserved = stop - start - (end - first) + 1
        best, positions = best_columns(scores, min(stop - start, self.top_k.k + reserved))
        return best, positions + start

    def _seen(self, encoding: Encoding | None, first: int, end: int) -> tuple[Value, Value]:
        """Each (result, id) among all that the request holds, whatever the workflow then cuts off."""
        column = self.sources.raw.column(self.item, self.sources.inputs.declared.get(self.item, TypeHint())).joined()
        ids = (encoding.encode(column) if encoding else column.values.cast(INT64)).reshape(-1)
        results = self.sources.result_of_each(self.rows, ("top_k", "exclude_seen"))
        if column.offsets:
            results = results.take(ragged.owners(column.offsets))
        elif column.inner != (1,):
            results = results.unsqueeze(1).op("Expand", column.values.op("Shape", dtype=INT64)).reshape(-1)
        real = (results >= 0) & (ids >= first) & (ids < end)
        return results.compress(real), ids.compress(real)


def _widths(item: str, width: int, first: int, end: int, k: int, ranked: bool) -> list[str]:
    if ranked:
        return [f"The model returns only {width} items, so no result will have {k}."] if width < k else []
    vocabulary = f"the vocabulary of {item} has ids from {first} to {end - 1}"
    if width < end:
        raise SpecError(
            f"the model scores {width} positions, but {vocabulary}",
            "The model was trained with another workflow, or `item` names the wrong column.",
            key=_ITEM,
        )
    return [f"The model scores {width} positions and {vocabulary}; the rest are never returned."] if width > end else []


def _as_sent(encoding: Encoding, field: Field) -> Array:
    keys = encoding.keys.astype(field.dtype, copy=False)
    if keys.dtype != encoding.keys.dtype and not np.array_equal(keys.astype(encoding.keys.dtype), encoding.keys):
        raise SpecError(f"{field.name} is sent as {field.type}, which cannot hold all its ids", key=("inputs",))
    return keys
