"""`top_k` with `over: rows`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gen_ensemble.columns import FLOAT32, FLOAT64, INT32, INT64, OUT, Field, blank, default_marker
from gen_ensemble.compiler.response import Response
from gen_ensemble.compiler.sources import Sources
from gen_ensemble.errors import Key, Problems, SpecError, listing, suggest
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.column import Column, Encoding, Rows
from gen_ensemble.graph.segments import Groups
from gen_ensemble.graph.topk import Best, best_rows
from gen_ensemble.pipeline.calls import without_filler
from gen_ensemble.plan.contract import COUNT, ITEM_IDS, ROW_INDEX, SCORES
from gen_ensemble.spec.schema import Spec, TopKSpec


@dataclass(frozen=True)
class Ranking:
    """What is ranked, so that `verify` can do it again."""

    # A model output, and the place in it where it holds several labels' scores.
    output: str
    place: int | None
    # The output that holds each score's id, where a position is not that.
    ids: str | None = None
    encoding: Encoding | None = None


def name_scores(
    score: str | None, outputs: Mapping[str, Value], labels: Mapping[str, tuple[str, int]]
) -> tuple[str, int | None]:
    labelled = {name for name, _ in labels.values()} if len(labels) > 1 else set()
    choices = {name: (name, None) for name in outputs if name not in labelled} | dict(labels)
    if score is None and max(len(outputs), len(labels)) > 1:
        cause = f"the model has several outputs: {listing(choices)}"
        raise SpecError(cause, "Name the one to rank by.", key=("top_k", "score"))
    name = score or next(iter(choices))
    if name not in choices:
        raise SpecError(f"the model has no output {name}", suggest(name, choices), key=("top_k", "score"))
    return choices[name]


def choose_scores(score: str | None, outputs: Mapping[str, Value], labels: Mapping[str, tuple[str, int]]) -> Value:
    name, place = name_scores(score, outputs, labels)
    values = outputs[name] if place is None else outputs[name].slice(place, place + 1, axis=1).shaped(-1, 1)
    if values.dtype.kind not in "biuf":
        raise SpecError(f"{name} is text, which cannot be ranked", key=("top_k", "score"))
    return values.cast(FLOAT32 if values.dtype.itemsize <= 4 and values.dtype.kind == "f" else FLOAT64).shaped(
        *values.shape
    )


def add_ranking(response: Response, best: Best, k: int) -> None:
    response.add(Field(SCORES, best.scores.dtype.name), best.scores, [-1, k], ranked=True)
    response.add(Field(COUNT, "int32"), best.count.cast(INT32).unsqueeze(1), [-1, 1])


def rank_rows(spec: Spec, top_k: TopKSpec, scores: Value, rows: Rows, sources: Sources, response: Response) -> None:
    values, shape = without_filler(scores, rows), scores.shape
    if any(size != 1 for size in shape[1:]):
        raise SpecError(
            f"the model's output has the shape {list(shape)}, but ranking rows needs one score for each",
            "If each row scores every item, use `over: catalog`.",
            key=("top_k", "over"),
        )

    def scalar(name: str, key: Key) -> Column:
        column = sources.original(name, rows, key)
        if column.offsets or column.inner != (1,):
            raise SpecError(f"{name} is a list, and each candidate needs a single value here", key=key)
        return column

    def add_picked(name: str, column: Column, suffix: str, sent_as: str = "") -> None:
        sent = sources.request.fields.get(sent_as)
        field, wire = column.for_wire(name, sent.null if sent else None)
        filler = next(one for one in (field.null, default_marker(wire.dtype), blank(wire.dtype)) if one is not None)
        response.add(field, best.pick(wire, filler), [-1, top_k.k], suffix, ranked=True)

    problems, groups = Problems(), None
    with problems.gather():
        if top_k.group:
            key = scalar(top_k.group, ("top_k", "group"))
            groups = Groups.by([key])
            response.add_column(top_k.group, key.take(groups.arrange().take(groups.offsets.slice(0, -1)), rows))
    best = best_rows(values.reshape(-1), groups, top_k.k)
    add_ranking(response, best, top_k.k)
    with problems.gather():
        if top_k.item:
            add_picked(ITEM_IDS, scalar(top_k.item, ("top_k", "item")), "", top_k.item)
    filler = int(default_marker(INT64) or 0)
    index = best.pick(rows.position, filler) if rows.position else best.positions
    response.add(Field(ROW_INDEX, "int64"), index.replace(index < 0, filler), [-1, top_k.k], ranked=True)
    for name, column in rows.keys.items():
        if name not in response.outputs:
            add_picked(name, replace(column, rows=rows), OUT)
    for name in spec.keep:
        with problems.gather():
            if name != top_k.group and name not in rows.keys:
                add_picked(name, scalar(name, ("keep",)), OUT, name)
    problems.raise_any()
