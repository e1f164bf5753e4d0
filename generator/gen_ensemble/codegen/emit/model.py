"""Emits `Predict` and `Tower`: a call, fed with the columns that the model's framework asks for."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gen_ensemble.codegen.calls import call_model, never_empty, without_filler
from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.input_origins import RelationOrigins
from gen_ensemble.codegen.emit.late_filter import refuse_reads_of_either_model
from gen_ensemble.codegen.emit.relation import ModelOutputs, Relation, Retrieval, TowerOutput
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.model_interface import Connected, Context
from gen_ensemble.codegen.probes import expose, expose_instead
from gen_ensemble.codegen.subgraph import reads
from gen_ensemble.data.columns import FLOAT32
from gen_ensemble.errors import Key, SpecError, listing, suggest
from gen_ensemble.ir import plan
from gen_ensemble.ir.artifacts import ModelAdapter
from gen_ensemble.repository.stages import MODEL, QUERY


def emit_model(context: EmitContext, node: plan.Predict) -> Relation:
    rows = context.relation(node.input)
    # The features of a shortlist's model are for other rows than the ranker's, and so are another stage.
    label = rows.features_label if node.label == MODEL else f"{node.label} features"
    model = _connect(context, node.model, replace(rows, features_label=label))
    outputs = _call(node.label, model, context.fuses(model.step), _ranked_ids(context, node, model))
    # Its outputs are exposed just as its step gives them, even if the response does not need them.
    call = next(call for call in context.graph.calls.values() if call.label == node.label)
    for own_name, value_name in call.outputs.items():
        expose(node.label, model.names.get(own_name, own_name), context.graph.value(value_name))
    if model.unanswered:
        for name, values in outputs.items():
            expose_instead(node.label, name, values)
        which = node.label.replace("_", "'s ")
        context.notes.append(f"The {which} gives no score where {model.unanswered.reason}.")
    context.notes += model.notes
    if rows.pairs and isinstance(rows.pairs.origin, Retrieval):
        _require_an_item_feature(model, rows.pairs.origin, node.model.key)
        _refuse_misspelt_source_columns(context, rows, node.model.key)
    model_outputs = ModelOutputs(model, outputs, model.labels)
    # Outside a score, a name means the raw column where there is one.
    readable = {name: column for name, column in model_outputs.columns().items() if name not in rows.known_columns}
    refuse_reads_of_either_model(context.plan, rows, readable)
    return replace(rows, rows=model.rows, outputs=model_outputs, computed={**rows.computed, **readable})


def emit_tower(context: EmitContext, node: plan.Tower) -> Relation:
    rows = context.relation(node.input)
    model = _connect(context, node.model, rows)
    key = node.model.key
    is_query = node.side == "query"
    if rows.rows and model.rows.count is not rows.rows.count:
        if not is_query:
            raise SpecError("the workflow drops or groups the rows that this model takes", key=key)
        cause = f"the workflow drops or groups rows differently for this model and that of {next(iter(rows.towers))}"
        raise SpecError(cause, "Feed both from the same branch.", key=key)
    label = f"{QUERY}_{node.source}" if is_query else f"items {node.source}"
    vector = _vector(model, _call(label, model, context.fuses(model.step) and is_query), node.output, key)
    if is_query:
        expose(f"{QUERY} {node.source}", QUERY, vector)
    context.notes += [f"The {'' if is_query else 'item '}model of {node.source}: {note}" for note in model.notes]
    if model.unanswered and is_query:
        context.notes.append(f"The source {node.source} proposes nothing where {model.unanswered.reason}.")
    elif model.unanswered:
        context.notes.append(f"The source {node.source} has no vector for an item where {model.unanswered.reason}.")
    return replace(rows, rows=model.rows, towers={**rows.towers, node.source: TowerOutput(model, vector)})


def refuse_unknown_output(chosen: str | None, models: Sequence[Connected], key: Key) -> None:
    """A source's `output` may be meant for just one of its two models, so neither alone can tell a wrong one."""
    floats = [
        model.names.get(tensor.name, tensor.name)
        for model in models
        for tensor in model.step.outputs
        if tensor.dtype.kind == "f"
    ]
    if chosen is not None and chosen not in floats:
        raise SpecError(f"no model of this source gives floats named {chosen}", suggest(chosen, floats), key=key)


def note_item_in_query(context: EmitContext, source: str, tower: TowerOutput, item: str) -> None:
    if item in context.request.origins(Column(tower.vector, tower.model.rows)) and not tower.model.rows.keys:
        context.notes.append(
            f"The model of {source} reads {item}, so each request must carry one. Merlin's "
            "`Tags.USER_ID` selects every id: if that was the cause, train again without the item's."
        )


def _connect(context: EmitContext, adapter: ModelAdapter, rows: Relation) -> Connected:
    features = rows.features
    encoded = features.outputs if features else ()
    make_context = functools.partial(
        Context,
        known=replace(rows, pairs=None).known_columns,
        request=context.request,
        column=rows.model_input,
        raw=rows.converted_column,
        cardinalities=features.cardinalities if features else {},
        outputs=list(dict.fromkeys([*encoded, *rows.table_columns, *rows.own_columns])),
        encoded=encoded,
        sample=rows.sample,
        scratch=context.new_folder(),
        origins=RelationOrigins(context, rows),
    )
    return adapter.connect(make_context, rows.max_rows)


def _call(label: str, model: Connected, fuse: bool, as_given: Collection[str] = ()) -> dict[str, Value]:
    """Returns the model's outputs, by the names that users know. Only `as_given` keep their answers to fillers."""
    results = call_model(label, model.step, model.inputs, fuse, model.sent_shapes)
    outputs = {model.names.get(own_name, own_name): value for own_name, value in results.items()}
    return {name: values if name in as_given else _answered(name, values, model) for name, values in outputs.items()}


def _answered(name: str, values: Value, model: Connected) -> Value:
    """Returns an output with NaN in the rows that were fed a filler.

    Other types have no such value, so those rows are refused. That check is pruned with an output that nothing reads.
    """
    if model.unanswered is None:
        return values
    mask = model.unanswered.mask
    if values.dtype.kind != "f":
        message = f"the model has no {name} for a row in which {model.unanswered.reason}, and only floats can be null"
        return values.unless(mask, message).shaped(*values.shape)
    mask = never_empty(mask, model.rows, (1,))
    if len(values.shape) > 2:
        mask = mask.reshape(-1, *[1] * (len(values.shape) - 1))
    return values.replace(mask, math.nan).shaped(*values.shape)


def _ranked_ids(context: EmitContext, node: plan.Predict, model: Connected) -> list[str]:
    """Returns the integer outputs of a model that ranks a catalog by floats. An id whose score is NaN is never read."""
    dtypes = {model.names.get(tensor.name, tensor.name): tensor.dtype for tensor in model.step.outputs}
    unpivot = next((unpivot for unpivot in context.plan.nodes(plan.Unpivot) if unpivot.input is node), None)
    if unpivot is None or all(dtype.kind != "f" for dtype in dtypes.values()):
        return []
    return [name for name, dtype in dtypes.items() if dtype.kind in "iu" and name not in (unpivot.score or "")]


def _vector(model: Connected, outputs: Mapping[str, Value], chosen: str | None, key: Key) -> Value:
    """Returns the model's vector as `[rows, width]` float32."""
    floats = [name for name, value in outputs.items() if value.dtype.kind == "f"]
    if chosen not in floats and len(floats) != 1:
        cause = f"the model has no output {chosen}" if chosen else f"the vector could be any of: {listing(floats)}"
        remedy = suggest(chosen, floats) if chosen else "Name it with `output`."
        raise SpecError(cause if floats else "the model gives no floats", remedy, key=key)
    name = chosen if chosen in floats else floats[0]
    shape = model.observed.get(name, outputs[name].shape)
    if -1 in shape[1:] or sum(size != 1 for size in shape[1:]) > 1:
        raise SpecError(f"{name} has the shape {list(shape)}, and one vector is needed for each row", key=key)
    width = max(shape[1:], default=1)
    return without_filler(outputs[name], model.rows).cast(FLOAT32).reshape(-1, width).shaped(-1, width)


def _require_an_item_feature(model: Connected, retrieval: Retrieval, key: Key) -> None:
    pairs = retrieval.pairs
    inputs = (value.name for value in model.inputs.values())
    of_items = {pairs.items.name, *(column.values.name for column in retrieval.found.values())}
    shortlisted = [retrieval.shortlisted.name] if retrieval.shortlisted else []
    nodes = pairs.items.graph.live_nodes(inputs, [pairs.users.name, *of_items, *shortlisted])
    if not any(of_items.intersection(reads(node)) for node in nodes):
        raise SpecError(
            "nothing that the model takes depends on the item, so it would score all of a user's candidates alike",
            "Check that this is the ranker, and that `retrieve.item` names its item column.",
            key=key,
        )


def _refuse_misspelt_source_columns(context: EmitContext, rows: Relation, key: Key) -> None:
    """A model's input that nothing supplies becomes a request column, which no client could fill for each candidate."""
    for name in context.request.fields:
        if name.endswith(("_similarity", "_rank")) and name not in context.column_types.names:
            remedy = f"{suggest(name, rows.computed)}\nIf clients do send it, give its `dtype` under `inputs`."
            raise SpecError(f"the model takes {name}, and no source gives that", remedy, key=key)
