"""`expected`: the user's own scores for the sample, which what was built must reproduce."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.emit.relation import Retrieval
from gen_ensemble.codegen.emit.top_k import Ranking
from gen_ensemble.codegen.evaluate import Computation
from gen_ensemble.codegen.generate import Generated
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.codegen.probes import exposed_columns
from gen_ensemble.codegen.sample_rows import SampleRows
from gen_ensemble.codegen.tables.live import LiveTable
from gen_ensemble.data.cells import IN_SPEC
from gen_ensemble.data.columns import STRING, Array, Field
from gen_ensemble.data.contract import PLACES, Contract
from gen_ensemble.data.inference import UNNAMED, infer_types
from gen_ensemble.data.source import Source, read_all
from gen_ensemble.data.tolerance import mismatches
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.frontends.retrieval.matching import positions
from gen_ensemble.repository.stages import MODEL
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.live import with_given
from gen_ensemble.runtime.splitting.requests import requests
from gen_ensemble.runtime.stages import Tracer
from gen_ensemble.runtime.tensors import Encoded

_KEY = ("expected",)


class Unreproduced(SpecError):
    """The pipeline gives other scores than the user's code did."""


@dataclass(frozen=True)
class _Scored:
    """One request of the sample."""

    request: Tensors
    # The model's rows that it answers for, and the sample's row that each stands for.
    own: Array
    numbers: Array
    outputs: Tensors


@dataclass(frozen=True)
class Sample:
    columns: list[str]
    pieces: list[_Scored]


def reproduce(location: str, generated: Generated, model: Connected, tracer: Tracer) -> str:
    """Returns a note for the user. `tracer` runs the repository that was written."""
    contract = generated.contract
    samples = generated.samples
    _require_live_columns(contract, samples.columns)
    if generated.retrieval:
        sample = _score_pairs(generated.retrieval, samples, contract, model, generated.tables.live)
    else:
        given = with_given(contract, samples.columns)[0]
        sample = _score_rows(samples.table(given.inputs, whole=True), given, tracer, model)
    pieces = sample.pieces
    numbers = np.concatenate([piece.numbers for piece in pieces])
    expected = _read(location, pieces[0].outputs, generated.ranking, sample.columns)
    # Groups come in the order of their keys, as from NVTabular, and other rows in the sample's.
    lines = np.arange(len(numbers)) if contract.cohesion.grouped_by else np.argsort(np.argsort(numbers, kind="stable"))
    for name, scores in expected.items():
        if len(scores) != len(numbers):
            unit = "groups, in ascending order of their keys" if contract.cohesion.grouped_by else "rows"
            cause = f"it has {len(scores):,} rows of {name}, but the model scores the sample as {len(numbers):,} {unit}"
            raise SpecError(cause, "Give one row for each, under a header if this is a text file.", key=_KEY)
    ends = np.cumsum([len(piece.numbers) for piece in pieces])
    for piece, own_lines in zip(pieces, np.split(lines, ends[:-1]), strict=True):
        _compare(piece, {name: scores[own_lines] for name, scores in expected.items()}, own_lines, model)
    return f"Proven: {listing(expected)} equals `expected` on all {len(numbers):,} rows."


def _with_labels(outputs: Tensors, model: Connected) -> Tensors:
    flat = {name: array.reshape(len(array), -1) for name, array in outputs.items()}
    return flat | {label: flat[name][:, place : place + 1] for label, (name, place) in model.labels.items()}


def _score_rows(sample: pa.Table, contract: Contract, tracer: Tracer, model: Connected) -> Sample:
    pieces = []
    for piece in requests(sample, contract):
        traced = tracer(piece.tensors)
        places = traced.tensors.get(PLACES, np.arange(len(piece.numbers)))
        own = np.flatnonzero((places >= piece.own.start) & (places < piece.own.stop))
        outputs = _with_labels({name: parts["values"] for name, parts in traced.stages[MODEL].items()}, model)
        pieces.append(_Scored(piece.tensors, own, piece.numbers[places[own]], outputs))
    return Sample(sample.column_names, pieces)


def _require_live_columns(contract: Contract, sampled: Collection[str]) -> None:
    for table in contract.live:
        if lacking := [field.name for field in table.fields if field.name not in sampled]:
            cause = (
                f"these scores depend on what the live table {table.name} held, and the sample lacks {listing(lacking)}"
            )
            raise SpecError(cause, "Add those columns to it, as they were.", key=_KEY)


def _score_pairs(
    retrieval: Retrieval, samples: SampleRows, contract: Contract, model: Connected, live: Sequence[LiveTable]
) -> Sample:
    """Each row's item is made its user's only candidate, in the graph that is served."""
    sample, rows = _pairs(retrieval, samples, contract)
    graph = retrieval.graph
    outputs = {name: graph.value(parts["values"]) for name, parts in exposed_columns(graph)[MODEL].items()}
    held = [(table, samples.table(table.needed(), whole=True)) for table in live]
    stored = [name for table, rows in held for name in table.results(rows[:0])]
    nothing = np.zeros(0, np.int64)
    stand_ins = retrieval.stand_ins(nothing, nothing, dict.fromkeys(retrieval.found, nothing))
    compute = Computation([model.rows.request_rows(), *outputs.values()], [*stand_ins, *stored])
    found = _source_columns(retrieval, samples, compute.inputs)
    pieces = []
    for piece in requests(sample, contract):
        own_found = {name: values[piece.numbers] for name, values in found.items()}
        given = piece.tensors | retrieval.stand_ins(np.arange(len(piece.numbers)), rows[piece.numbers], own_found)
        for table, values in held:
            given |= table.results(values.take(piece.numbers))
        places, *results = compute(given)
        own = np.flatnonzero((places >= piece.own.start) & (places < piece.own.stop))
        scores = _with_labels(dict(zip(outputs, results, strict=True)), model)
        pieces.append(_Scored(given, own, piece.numbers[places[own]], scores))
    return Sample(sample.column_names, pieces)


def _source_columns(retrieval: Retrieval, samples: SampleRows, read: Collection[str]) -> dict[str, Array]:
    """Returns the sample's values of the sources' columns that the ranker reads, with 0 for a null rank."""
    names = [name for name, column in retrieval.found.items() if column.values.name in read]
    if lacking := [name for name in names if name not in samples.columns]:
        cause = f"these scores depend on how each item was found, and the sample lacks {listing(lacking)}"
        raise SpecError(cause, "Add those columns to it, as the ranker got them.", key=_KEY)
    table = samples.table([Field(name, "float64") for name in names], whole=True) if names else {}
    columns = {name: table[name].to_numpy() for name in names}
    return {name: np.nan_to_num(values) if retrieval.found[name].null else values for name, values in columns.items()}


def _pairs(retrieval: Retrieval, samples: SampleRows, contract: Contract) -> tuple[pa.Table, Array]:
    """The sample, and for each of its rows the catalogue's."""
    catalog = retrieval.catalog
    item, meaning = catalog.item, "with `retrieve`, these are the ranker's scores for pairs of a user and an item"
    if retrieval.users.position:
        cause = f"{meaning}, but the workflow groups or drops the sample's rows, so a row is no such pair"
        raise SpecError(cause, "Remove this key, and run `verify`.", key=_KEY)
    if item not in samples.columns:
        remedy = "Add the item that each row was scored for, or remove this key."
        raise SpecError(f"{meaning}, but the sample has no column {item}", remedy, key=_KEY)
    sent = [field for field in contract.inputs if field.name != item]
    sample = samples.table([*sent, catalog.key_field], whole=True)
    rows = positions(np.asarray(sample[item].to_numpy()), catalog.keys)
    for row in np.flatnonzero(rows < 0)[:1].tolist():
        cause = f"{item} is {sample[item][row].as_py()!r} in row {row + 1} of the sample, and the catalogue lacks it"
        raise SpecError(cause, "Keep only rows whose item can be served.", key=_KEY)
    return sample, rows


def _read(location: str, outputs: Tensors, ranking: Ranking | None, sent: list[str]) -> Tensors:
    """By output: `[rows, values]`."""
    if location.endswith(".npy"):
        try:
            scores = np.load(location)
        except (ValueError, EOFError) as error:
            raise Error("this is not an array from `numpy.save`", "Save it again.", where=location) from error
        return {_lone_output(outputs, ranking, Path(location).name): scores.reshape(len(np.atleast_1d(scores)), -1)}
    present = infer_types(location, [*outputs, *sent], only=(), most_rows=1).types
    columns = {name: name for name in present if name in outputs}
    if not columns:
        others = [
            name for name, column in present.items() if not (name in sent or column.is_label or UNNAMED.fullmatch(name))
        ]
        if len(others) != 1:
            cause = f"none of its columns ({listing(present)}) is named like an output of the model"
            raise SpecError(cause, f"Name them after {listing(outputs)}, or keep only the scores.", key=_KEY)
        columns = {others[0]: _lone_output(outputs, ranking, others[0])}
    fields = []
    for column, name in columns.items():
        kind = {"f": "float64", STRING.kind: "string"}.get(outputs[name].dtype.kind, "int64")
        fields.append(Field(column, kind, shape=(-1, outputs[name].shape[1])))
    table = read_all(Source(location, fields, IN_SPEC))
    return {columns[name]: array for name, array in Encoded(table, fields).request(0, len(table)).items()}


def _lone_output(outputs: Tensors, ranking: Ranking | None, given: str) -> str:
    floats = [name for name, array in outputs.items() if array.dtype.kind == "f"] or list(outputs)
    if all(np.array_equal(outputs[name], outputs[floats[0]], equal_nan=True) for name in floats[1:]):
        return floats[0]
    if ranking and ranking.output and ranking.place is None:
        return ranking.output
    cause = f"the model has several outputs, and {given} could be any: {listing(floats)}"
    raise SpecError(cause, "Give a table whose columns are named after them.", key=_KEY)


def _compare(piece: _Scored, expected: Mapping[str, Array], lines: Array, model: Connected) -> None:
    def wrong(outputs: Tensors, name: str) -> Array:
        ours = outputs[name][piece.own]
        return mismatches(expected[name], ours) if ours.shape == expected[name].shape else np.ones(ours.shape, bool)

    def content(outputs: Tensors) -> bool:
        return not any(wrong(_with_labels(outputs, model), name).any() for name in expected)

    for name, scores in expected.items():
        if not (cells := np.argwhere(wrong(piece.outputs, name))).size:
            continue
        ours, (row, place) = piece.outputs[name][piece.own], cells[0]
        if ours.shape != scores.shape:
            cause = f"{name} has {ours.shape[1]:,} values in each row, but {scores.shape[1]:,} are expected"
        else:
            count = len(np.unique(cells[:, 0]))
            cause = (
                f"{name} is {ours[row, place]} in row {lines[row] + 1}, but {scores[row, place]} is expected; "
                f"{count} of the {len(ours)} rows in that request differ"
            )
        found = [*_transformed(ours, scores), *model.suspects(piece.request, content)]
        remedy = "\n".join(found) or (
            "No other padding, truncation, shape or order of columns would match. Check that these scores are for "
            "the sample's rows, in order, from this workflow and this model in eval mode."
        )
        raise Unreproduced(cause, remedy, key=_KEY)


def _transformed(ours: Array, scores: Array) -> list[str]:
    """Training code often finishes what the saved model leaves as logits."""
    if ours.shape != scores.shape or ours.dtype.kind != "f":
        return []
    with np.errstate(all="ignore"):
        powers = np.exp(ours - ours.max(axis=1, keepdims=True))
        finished = {"sigmoid": 1 / (1 + np.exp(-ours)), "softmax": powers / powers.sum(axis=1, keepdims=True)}
    return [
        f"They would match after a {name}, which the saved model lacks. Save it with one, or give its raw outputs."
        for name, values in finished.items()
        if not mismatches(scores, values).any()
    ]
