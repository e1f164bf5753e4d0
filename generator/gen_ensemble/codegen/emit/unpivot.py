"""Emits `Unpivot`: a pair for each row and each item that a model scores, which is what `over: catalog` ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.codegen import facts
from gen_ensemble.codegen.column import Column, Encoding, RowSpace
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.id_lists import cell_owners, result_of_each
from gen_ensemble.codegen.emit.item_rules import check_item_rules
from gen_ensemble.codegen.emit.preranked import find_ids, only_scores
from gen_ensemble.codegen.emit.relation import Relation, ScoredItems, UserItemPairs, gather_output
from gen_ensemble.codegen.emit.scores import choose_scores, name_scores
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.codegen.kernels.topk import best_columns, without
from gen_ensemble.codegen.tables.candidates import Candidates, UserItemResolver
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.data.columns import FLOAT64, INT64, Array, Field, TypeHint
from gen_ensemble.data.contract import SPLIT_IT
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.ir import plan
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.ir.expressions.formulas import parse_score
from gen_ensemble.ir.suppliers import columns_of, decided_by, features_among, is_live, tables_among

# A model may score a few more positions than there are items, for tokens such as a mask.
_MOST_SPECIAL_CODES = 3
_ITEM = ("top_k", "item")
# With more reserved positions than this, it is cheaper to cut them off than to rank past them.
_MOST_SKIPPED = 64
# Where rules apply to every item, a request may make this many pairs, or else those of one user.
_MOST_PAIRS = 1 << 21


@dataclass(frozen=True)
class _ItemCodes:
    """Which of a model's positions stand for an item. The others are for padding, null and unknown ids."""

    first: int
    end: int
    encoding: Encoding | None

    def is_reserved(self, codes: Value) -> Value:
        reserved = (codes < self.first) | (codes >= self.end)
        filler = self.encoding.filler if self.encoding else None
        return reserved if filler is None else reserved | codes.equals(filler)


def emit_unpivot(context: EmitContext, node: plan.Unpivot) -> Relation:
    source = context.relation(node.input)
    assert source.outputs
    outputs = source.outputs.as_observed()
    encoding = source.features.encoding(node.item, _ITEM) if source.features else None
    score = _scores_output(node.score, outputs)
    vocabulary = range(encoding.first, encoding.first + len(encoding.keys)) if encoding else None
    ids_output, notes = find_ids(node.ids, score, outputs, source.outputs.model.answers, vocabulary)
    scores = _as_matrix(choose_scores(score, outputs, {}))
    width = scores.shape[1]
    codes = _ItemCodes(0, 2**31 if ids_output else width, None)
    if vocabulary is not None:
        codes = _ItemCodes(vocabulary.start, vocabulary.stop, encoding)
    elif source.features:
        _refuse_undecoded(node.item, None if ids_output else width, source.features.cardinalities)
    context.notes += [*notes, *_width_notes(node, width, codes, is_ranked=ids_output is not None)]

    ranked_codes = outputs[ids_output].cast(INT64).reshape(-1, width) if ids_output else None
    seen = _seen(context, node, source, codes) if node.exclude_seen else None
    id_field = _id_field(context, node.item, source, encoding)
    ids = _ids_as_sent(encoding, id_field) if encoding else None
    if not (encoding or ids_output) and id_field.dtype.kind in "iu" and width - 1 > np.iinfo(id_field.dtype).max:
        cause = f"{node.item} is sent as {id_field.type}, which cannot hold the ids of {width:,} items"
        raise SpecError(cause, "Send it as int64.", key=("inputs",))
    is_limited = node.limit is not None and node.score in (None, score)
    scores_of = functools.partial(_scores_of, scores, ranked_codes, codes)
    seen_items = Pairs(seen[0], seen[1] - codes.first) if seen else None
    items = ScoredItems(score, ids_output, encoding, ids, id_field, is_limited, scores_of, seen_items)
    if node.limit and is_limited:
        return _best_pairs(source, items, *_best_scores(scores, ranked_codes, codes, seen, node.limit), codes)
    return _all_pairs(context, node, source, items, outputs, ranked_codes, codes, seen)


def _refuse_undecoded(item: str, width: int | None, cardinalities: Mapping[str, int]) -> None:
    """An item without a vocabulary is returned as its position, which is wrong if the model scores another's codes."""
    alike = [name for name, size in cardinalities.items() if width is None or 0 <= width - size <= _MOST_SPECIAL_CODES]
    if alike:
        raise SpecError(
            f"{item} has no vocabulary, but the model may well score the codes of {listing(alike)}",
            f"If so, add `{item}: {{same_as: {alike[0]}}}` to `encoders`. If its positions are the ids, list those "
            f"in a vocabulary for {item}.",
            key=_ITEM,
        )


def _scores_of(scores: Value, ranked_codes: Value | None, codes: _ItemCodes, user: Value) -> tuple[Value, Value]:
    own_codes = ranked_codes.take(user).reshape(-1) if ranked_codes else scores.size(1).arange()
    is_item = ~codes.is_reserved(own_codes)
    return (own_codes - codes.first).compress(is_item), scores.take(user).reshape(-1).compress(is_item)


def _scores_output(score: str | None, outputs: Mapping[str, Value]) -> str:
    """Returns the output that scores every item: the one that `score` names, or the first such that it reads."""
    if score is not None:
        read = [name for name in parse_score(score, outputs, ("top_k", "score")).columns(outputs) if name in outputs]
        score = next((name for name in read if outputs[name].shape[-1] != 1), score)
    return name_scores(score or only_scores(outputs), outputs, {})[0]


def _as_matrix(values: Value) -> Value:
    shape = values.shape
    if len(shape) < 2 or math.prod(shape[1:-1]) != 1 or shape[-1] < 1:
        raise SpecError(
            f"the model's output has the shape {list(shape)}, but `catalog` needs one score for each item",
            "Return only the last position's scores, or use `over: rows`.",
            key=("top_k", "over"),
        )
    return values.op("Squeeze", list(range(1, len(shape) - 1))).shaped(-1, shape[-1]) if len(shape) > 2 else values


def _best_scores(
    scores: Value, ranked_codes: Value | None, codes: _ItemCodes, seen: tuple[Value, Value] | None, k: int
) -> tuple[Value, Value, int]:
    """Returns the scores and codes of enough positions that k real items are among them, and how many those are."""
    width = scores.shape[1]
    if ranked_codes:
        return without(scores, ranked_codes, *seen, codes.end) if seen else scores, ranked_codes, width
    # The scores are copied at most once.
    start, stop = 0, width
    if codes.first + width - codes.end > _MOST_SKIPPED:
        start, stop = codes.first, codes.end
        scores = scores.slice(start, stop, axis=1)
    if seen:
        scores = _without_cells(scores, seen[0], seen[1] - start)
    reserved = stop - start - (codes.end - codes.first) + 1
    count = min(stop - start, k + reserved)
    best, positions = best_columns(scores, count)
    return best, positions + start, count


def _without_cells(scores: Value, rows: Value, columns: Value) -> Value:
    cells = rows.unsqueeze(1).append(columns.unsqueeze(1), axis=1)
    return scores.op("ScatterND", cells, scores.like([-math.inf]).op("Expand", rows.size()))


def _best_pairs(
    source: Relation, items: ScoredItems, scores: Value, pair_codes: Value, width: int, codes: _ItemCodes
) -> Relation:
    assert source.outputs
    users = source.known_rows
    scores = _flat(scores.replace(codes.is_reserved(pair_codes), -math.inf), users.count)
    owners = _owners(users, users.count, width)
    catalog_rows = Column(_flat(pair_codes - codes.first, users.count), owners.rows)
    pairs = UserItemPairs(users, owners, catalog_rows, None, None, items, width)
    outputs = source.outputs.with_values({items.output: scores})
    return replace(source, rows=owners.rows, outputs=replace(outputs, labels={}), pairs=pairs)


def _all_pairs(
    context: EmitContext,
    node: plan.Unpivot,
    source: Relation,
    items: ScoredItems,
    outputs: Mapping[str, Value],
    ranked_codes: Value | None,
    codes: _ItemCodes,
    seen: tuple[Value, Value] | None,
) -> Relation:
    """A formula, a cap or noise may let any item win, so every item becomes a pair, with its tables' columns."""
    assert source.outputs
    users = source.known_rows
    model_width = outputs[items.output].shape[-1]
    start, stop = (0, model_width) if ranked_codes else (codes.first, codes.end)
    width = stop - start
    max_users = max(_MOST_PAIRS // width, 1)
    user_count = users.count
    if max_users < context.request.max_rows:
        message = f"a request holds at most {max_users} users (rules apply to each of {width} items){SPLIT_IT}"
        user_count = user_count.unless(user_count > max_users, message)
        context.graph.note(user_count, facts.Limited(max_users))
    owners = _owners(users, user_count, width)

    shape = user_count.append([width])
    if ranked_codes:
        pair_codes = ranked_codes.slice(0, user_count)
    else:
        pair_codes = (context.graph.constant([width]).arange() + start).op("Expand", shape)
    marks = context.graph.constant([0.0], np.dtype(np.float32)).op("Expand", shape)
    if seen and ranked_codes:
        marks = without(marks, pair_codes, *seen, codes.end)
    elif seen:
        marks = _without_cells(marks, seen[0], seen[1] - start)
    is_reserved = codes.is_reserved(pair_codes)
    catalog_rows = Column((pair_codes - codes.first).replace(is_reserved, 0).reshape(-1, 1), owners.rows)

    per_pair = {}
    for name, values in outputs.items():
        if values.shape == outputs[items.output].shape and name != items.ids_output:
            per_pair[name] = _flat(_as_matrix(values).slice(start, stop, axis=1), user_count)
        elif math.prod(values.shape[1:]) == 1:
            per_pair[name] = gather_output(values, users, owners.values)
    # A model masks an item, or pads its short list, with -inf. No formula may bring those back.
    is_scored = per_pair[items.output].cast(FLOAT64) > -math.inf
    allowed = (marks.equals(0) & ~is_reserved).reshape(-1) & is_scored.reshape(-1)
    if node.score in (None, items.output):
        per_pair = {items.output: per_pair[items.output]}

    catalog = _catalog(context, node, items, model_width)
    (ranking,) = (ranking for ranking in context.plan.nodes(plan.TopK) if ranking.input is node)
    check_item_rules(
        ranking,
        outputs,
        [name for name, values in outputs.items() if math.prod(values.shape[1:]) > 1],
        catalog.columns,
        [name for name in columns_of(tables_among(node.suppliers)) if name not in catalog.columns],
        _event_columns(context, source),
    )
    candidates = Candidates(UserItemResolver(source.request_tables, catalog), catalog_rows, precomputed=False)
    return replace(
        source,
        raw=candidates,
        rows=owners.rows,
        outputs=replace(source.outputs.with_values(per_pair), labels={}),
        pairs=UserItemPairs(
            users, owners, catalog_rows, candidates, None, replace(items, is_item=~is_reserved.reshape(-1)), width
        ),
        allowed=allowed,
        pair_features=[feature for feature in features_among(node.suppliers) if feature.name not in catalog.columns],
    )


def _event_columns(context: EmitContext, source: Relation) -> list[str]:
    """Returns the request columns that the encoder gathers into sessions."""
    session_keys = source.known_rows.keys
    read = context.column_types.declared if session_keys else ()
    return [name for name in read if name not in session_keys and name not in source.table_columns]


def _flat(matrix: Value, user_count: Value) -> Value:
    """Returns `[pairs, 1]`, without the filler row that a model may have been given."""
    return matrix.slice(0, user_count).reshape(-1, 1).shaped(-1, 1)


def _owners(users: RowSpace, user_count: Value, width: int) -> Column:
    """Returns each pair's user, on the pairs' rows."""
    owners = user_count.arange().unsqueeze(1).op("Expand", user_count.append([width])).reshape(-1)
    return Column(owners, RowSpace(user_count * width, None, users, owners, is_sequence=False))


def _catalog(context: EmitContext, node: plan.Unpivot, items: ScoredItems, model_width: int) -> Catalog:
    """Returns the vocabulary as a catalog, to which the item's tables are joined at build time."""
    if items.ids is None and items.ids_output:
        cause = "the model returns its own ids, and without a workflow nothing lists the items that rules would read"
        raise SpecError(cause, "Rank by the model's output, without `max_per` and `explore`.", key=_ITEM)
    packaged = decided_by([node.item], [supplier for supplier in node.suppliers if not is_live(supplier)])

    key_field = Field(node.item, items.id_field.type)
    ids = np.arange(model_width).astype(key_field.dtype) if items.ids is None else items.ids
    path = context.new_folder() / "ids.parquet"
    pq.write_table(pa.table({node.item: ids}), path)
    vocabulary = TableSource("", str(path), (node.item,), (), {node.item: TypeHint(key_field.type)})
    catalog = Catalog(vocabulary, packaged, context.table_setup(), context.graph, False, key_field)
    context.tables += [catalog, catalog.lookups]
    return catalog


def _seen(context: EmitContext, node: plan.Unpivot, source: Relation, codes: _ItemCodes) -> tuple[Value, Value]:
    """Returns each result and code among all that the request holds, whatever the workflow then cuts off."""
    declared = context.column_types.declared.get(node.item, TypeHint())
    column = source.request_tables.column(node.item, declared).joined()
    if codes.encoding:
        source.request_tables.check_keys(column.source, codes.encoding.keys)
    seen_codes = (codes.encoding.encode(column) if codes.encoding else column.values.cast(INT64)).reshape(-1)
    results = cell_owners(column, result_of_each(context.request, source.known_rows, ("top_k", "exclude_seen")))
    is_real = (results >= 0) & (seen_codes >= codes.first) & (seen_codes < codes.end)
    return results.compress(is_real), seen_codes.compress(is_real)


def _id_field(context: EmitContext, item: str, source: Relation, encoding: Encoding | None) -> Field:
    """Ids are returned in the type that they are sent in, or would be."""
    if sent := source.request_tables.fields.get(item):
        return sent
    declared = context.column_types.declared
    return context.column_types.describe(item, declared[item]) if encoding else Field(item, "int64")


def _width_notes(node: plan.Unpivot, width: int, codes: _ItemCodes, is_ranked: bool) -> list[str]:
    if is_ranked:
        too_few = node.limit and width < node.limit
        return [f"The model returns only {width} items, so no result will have {node.limit}."] if too_few else []
    vocabulary = f"the vocabulary of {node.item} has ids from {codes.first} to {codes.end - 1}"
    if width < codes.end:
        raise SpecError(
            f"the model scores {width} positions, but {vocabulary}",
            "The model was trained with another vocabulary, or `item` names the wrong column.",
            key=_ITEM,
        )
    if width == codes.end:
        return []
    return [f"The model scores {width} positions and {vocabulary}; the rest are never returned."]


def _ids_as_sent(encoding: Encoding, field: Field) -> Array:
    ids = encoding.keys.astype(field.dtype, copy=False)
    if ids.dtype != encoding.keys.dtype and not np.array_equal(ids.astype(encoding.keys.dtype), encoding.keys):
        raise SpecError(f"{field.name} is sent as {field.type}, which cannot hold all its ids", key=("inputs",))
    return ids
