"""Answers one request's body: validates its rows, chooses their pipeline, and converts the results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from gen_ensemble.data.contract import Contract
from gen_ensemble.errors import Error
from gen_ensemble.runtime.client import Release
from gen_ensemble.runtime.scoring import Send, score
from gen_ensemble.tools.gateway.failures import Failure
from gen_ensemble.tools.gateway.pipelines import Pipelines, Served
from gen_ensemble.tools.gateway.results import ITEMS, PIPELINE, Result, ResultModel
from gen_ensemble.tools.gateway.rows import Row, RowModel, as_table
from gen_ensemble.tools.gateway.split import Split

# The models of this many builds are kept, since making one takes milliseconds.
_MOST_MODELS = 64


@dataclass(frozen=True)
class Paging:
    offset: int = 0
    limit: int | None = None

    def of(self, items: list[Any]) -> list[Any]:
        return items[self.offset :][: self.limit]


@dataclass(frozen=True)
class Part:
    """What one pipeline made of its share of a request's rows."""

    pipeline: str
    release: Release
    rows: list[Row]
    results: list[Result]
    # These count whole results, whatever page was asked for.
    empty_count: int
    # By the name of a monitored count, its value for each result.
    monitored: Mapping[str, list[int]]

    @property
    def is_row_by_row(self) -> bool:
        """Whether the nth result is about the nth row."""
        contract = self.release.contract
        return len(self.rows) == len(self.results) and not (contract.merge or contract.cohesion.grouped_by)


@dataclass(frozen=True)
class Answer:
    body: Result | list[Result]
    parts: list[Part]


@dataclass
class Progress:
    """Which pipeline a request has reached, so that its failure can be counted for that one."""

    pipeline: str = ""
    release: str = ""


class Service:
    def __init__(self, pipelines: Pipelines, splits: Mapping[str, Split]) -> None:
        self.pipelines = pipelines
        self.splits = splits
        self._models: dict[object, Any] = {}

    def answer(self, name: str, body: bytes, paging: Paging, progress: Progress) -> Answer:
        split = self.splits.get(name)
        served = self.served_by(name)
        progress.pipeline = name
        progress.release = "" if split else str(served[name].release.number)
        rows, is_array = self._parse(body, served, split)
        positions: dict[str, list[int]] = {}
        for position, row in enumerate(rows):
            positions.setdefault(split.choose(row[split.column]) if split else name, []).append(position)

        parts = []
        for pipeline, own in positions.items():
            progress.pipeline = pipeline
            chosen = served.get(pipeline) or self.pipelines.get(pipeline)
            progress.release = str(chosen.release.number)
            parts.append(self._run(pipeline, chosen, [rows[position] for position in own], paging))
            for result in parts[-1].results if split else ():
                result[PIPELINE] = pipeline
        results = _in_order(parts, positions)
        if not is_array and len(results) != 1:
            cause = f"the pipeline makes {len(results)} results of this row; send it in an array to get them all"
            raise Failure(422, cause, ["body"])
        return Answer(results if is_array else results[0], parts)

    def served_by(self, name: str) -> dict[str, Served]:
        """Returns a route's pipelines. A split leaves out one that is away, so that only its own users are failed."""
        if name not in self.splits:
            return {name: self.pipelines.get(name)}
        served = {}
        failure: Exception | None = None
        for pipeline in self.splits[name].weights:
            try:
                served[pipeline] = self.pipelines.get(pipeline)
            except (Failure, Error) as error:
                failure = error
        if failure and not served:
            raise failure
        return served

    def row_model(self, releases: Sequence[Release], split: Split | None) -> RowModel:
        """A split takes the keys of all its pipelines, since a client cannot know which one will answer."""

        def make() -> RowModel:
            contracts = [release.contract for release in releases]
            fields = [field for contract in reversed(contracts) for field in contract.inputs]
            required = [field for field in fields if field.default is None]
            merged = {field.name: field for field in (*fields, *required)}
            if split and split.column in merged:  # A default would put all who leave it out in one group.
                merged[split.column] = replace(merged[split.column], default=None)
            return RowModel(list(merged.values()), contracts[0].packaged, split.column if split else None)

        model: RowModel = self._remembered((split and split.name, *(release.build for release in releases)), make)
        return model

    def result_model(self, release: Release) -> ResultModel:
        model: ResultModel = self._remembered(release.build, lambda: ResultModel(release.contract))
        return model

    def _remembered(self, key: object, make: Callable[[], Any]) -> Any:
        if (model := self._models.get(key)) is None:
            if len(self._models) >= _MOST_MODELS:
                self._models.clear()
            model = self._models[key] = make()
        return model

    def _parse(self, body: bytes, served: Mapping[str, Served], split: Split | None) -> tuple[list[Row], bool]:
        releases = [pipeline.release for pipeline in served.values()]
        try:
            return self.row_model(releases, split).parse(body)
        except Failure:
            # The client may be ahead of us, and send what a new release takes.
            with contextlib.suppress(Error):
                releases = [pipeline.refresh() for pipeline in served.values()]
        return self.row_model(releases, split).parse(body)

    def _run(self, name: str, served: Served, rows: list[Row], paging: Paging) -> Part:
        def job(contract: Contract, send: Send) -> pa.Table:
            if paging != Paging() and not contract.top_k:
                raise Failure(422, "this pipeline has no top_k, and so no items to page", ["query"])
            with_counts = replace(contract, outputs=contract.outputs + contract.monitored)
            return score(as_table(rows, contract.inputs), with_counts, send).results

        table, release = served.run(job)
        results = self.result_model(release).convert(table)
        empty_count = 0
        for result in results if release.contract.top_k else ():
            empty_count += not result[ITEMS]
            result[ITEMS] = paging.of(result[ITEMS])
        monitored = {output.name: table[output.name].to_pylist() for output in release.contract.monitored}
        return Part(name, release, rows, results, empty_count, monitored)


def _in_order(parts: Sequence[Part], positions: Mapping[str, list[int]]) -> list[Result]:
    if len(parts) == 1:
        return parts[0].results
    if not all(part.is_row_by_row for part in parts):
        cause = "these rows fall to several pipelines, which combine or drop rows; send each user's on their own"
        raise Failure(422, cause, ["body"])
    placed = {at: result for part in parts for at, result in zip(positions[part.pipeline], part.results, strict=True)}
    return [placed[position] for position in range(len(placed))]
