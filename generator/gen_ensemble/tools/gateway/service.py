"""Answers one request's body: validates its rows, chooses their pipeline, and converts the results."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from gen_ensemble.data.contract import Contract
from gen_ensemble.errors import Error
from gen_ensemble.runtime.client import Release
from gen_ensemble.runtime.scoring import Send, score
from gen_ensemble.tools.gateway.failures import Failure
from gen_ensemble.tools.gateway.formats import Formats
from gen_ensemble.tools.gateway.pipelines import Pipelines, ServedPipeline
from gen_ensemble.tools.gateway.results import ITEMS, PIPELINE, Columns, Result, columns_of
from gen_ensemble.tools.gateway.rows import Row, as_table
from gen_ensemble.tools.gateway.split import Split
from gen_ensemble.tools.gateway.workers import Workers

# The event loop itself converts a body of up to this many bytes, and results with up to this many values. That takes
# a few milliseconds at most, during which no other request moves.
_SMALL_BYTES = 32 << 10
_SMALL_CELLS = 5000
# The rows as each of a route's pipelines reads them, and whether the body was an array.
_Parsed = tuple[dict[str, list[Row]], bool]


@dataclass(frozen=True)
class Paging:
    offset: int = 0
    limit: int | None = None

    def of(self, items: list[Any]) -> list[Any]:
        return items[self.offset :][: self.limit]


@dataclass
class Portion:
    """What one pipeline made of its share of a request's rows."""

    pipeline: str
    release: Release
    rows: list[Row]
    results: list[Result]
    # These count whole results, whatever page was asked for.
    empty_count: int
    # By the name of a monitored count, its value for each result.
    monitored: Mapping[str, list[int]]
    # Whether the event loop may write the results itself.
    is_small: bool = False

    @property
    def is_row_by_row(self) -> bool:
        """Whether the nth result is about the nth row."""
        contract = self.release.contract
        return len(self.rows) == len(self.results) and not (contract.merge or contract.cohesion.grouped_by)


@dataclass
class GatewayAnswer:
    body: Result | list[Result]
    portions: list[Portion]

    @property
    def is_small(self) -> bool:
        return all(portion.is_small for portion in self.portions)


@dataclass
class Reached:
    """Which pipeline a request has reached, so that its failure can be counted for that one."""

    pipeline: str = ""
    release: str = ""


class Service:
    def __init__(self, pipelines: Pipelines, splits: Mapping[str, Split], workers: Workers) -> None:
        self.pipelines = pipelines
        self.splits = splits
        self.workers = workers
        self.formats = Formats()
        # Only these become labels of metrics, since a client can send any name.
        self._known_routes = set(splits)

    async def answer(self, name: str, body: bytes, paging: Paging, reached: Reached) -> GatewayAnswer:
        split = self.splits.get(name)
        reached.pipeline = name if name in self._known_routes else ""
        served = await self._served_by(name)
        self._known_routes.add(name)
        reached.pipeline = name
        reached.release = "" if split else str(served[name].release.number)
        rows, is_array = await self._parse(body, served, split)
        positions = _positions(rows, served, split) if split else {name: range(len(rows[name]))}

        portions = []
        for pipeline, own in positions.items() if any(rows.values()) else ():
            reached.pipeline = pipeline
            if pipeline not in served:
                reached.release = ""
                raise Failure(503, f"this split's pipeline {pipeline} is not ready; try again")
            reached.release = str(served[pipeline].release.number)
            own_rows = [rows[pipeline][position] for position in own] if split else rows[pipeline]
            portion = await self._run(pipeline, served[pipeline], own_rows, paging, len(body) <= _SMALL_BYTES)
            for result in portion.results if split else ():
                result[PIPELINE] = pipeline
            portions.append(portion)
        results = _in_order(portions, positions)
        if not is_array and len(results) != 1:
            cause = f"the pipeline makes {len(results)} results of this row; send it in an array to get them all"
            raise Failure(422, cause, ["body"])
        return GatewayAnswer(results if is_array else results[0], portions)

    async def releases(self, name: str) -> dict[str, Release]:
        """Asks which releases answer a route now."""
        served = await self._served_by(name)
        return await self.workers.in_thread(lambda: {name: pipeline.refresh() for name, pipeline in served.items()})

    async def _served_by(self, name: str) -> dict[str, ServedPipeline]:
        """Returns a route's pipelines. A split leaves out one that is away, so that only its own users are failed."""
        if name not in self.splits:
            return {name: await self.pipelines.get(name)}
        served = {}
        failure: Exception | None = None
        for pipeline in self.splits[name].weights:
            try:
                served[pipeline] = await self.pipelines.get(pipeline)
            except (Failure, Error) as error:
                failure = error
        if failure and not served:
            raise failure
        return served

    async def _parse(self, body: bytes, served: Mapping[str, ServedPipeline], split: Split | None) -> _Parsed:
        """Every pipeline of a split validates every row, so that a mistake shows whichever the user gets."""

        def parse() -> _Parsed:
            releases = {name: pipeline.release for name, pipeline in served.items()}
            rows = {}
            for name in releases:
                rows[name], is_array = self.formats.rows(name, releases, split).parse(body)
            return rows, is_array

        def refresh_and_parse() -> _Parsed:
            for pipeline in served.values():
                with contextlib.suppress(Error):
                    pipeline.refresh()
            return parse()

        try:
            return parse() if len(body) <= _SMALL_BYTES else await self.workers.in_thread(parse)
        except Failure:
            # The client may be ahead of us, and send what a new release takes.
            return await self.workers.in_thread(refresh_and_parse)

    async def _run(self, name: str, served: ServedPipeline, rows: list[Row], paging: Paging, are_few: bool) -> Portion:
        """Answers a few rows without leaving the event loop, and anything out of the ordinary in a thread."""
        release = served.release
        codec = self.formats.codec(release)
        request = codec.encode(rows) if are_few else None
        response = request and await served.try_request(request, release)
        if not response:
            return await self.workers.in_turn(lambda: self._run_in_parts(name, served, rows, paging))

        def convert() -> Portion:
            return self._portion(name, release, rows, codec.decode(response), paging)

        if sum([tensor.size for tensor in response.values()]) > _SMALL_CELLS:
            return await self.workers.in_thread(convert)
        portion = convert()
        portion.is_small = True
        return portion

    def _run_in_parts(self, name: str, served: ServedPipeline, rows: list[Row], paging: Paging) -> Portion:
        def job(contract: Contract, send: Send) -> pa.Table:
            with_counts = replace(contract, outputs=contract.outputs + contract.monitored)
            return score(as_table(rows, contract.inputs), with_counts, send).results

        table, release = served.run(job)
        return self._portion(name, release, rows, columns_of(table), paging)

    def _portion(self, name: str, release: Release, rows: list[Row], columns: Columns, paging: Paging) -> Portion:
        contract = release.contract
        if not contract.top_k and paging != Paging():
            raise Failure(422, "this pipeline has no top_k, and so no items to page", ["query"])
        results = self.formats.results(release).convert(columns)
        empty_count = 0
        for result in results if contract.top_k else ():
            empty_count += not result[ITEMS]
            result[ITEMS] = paging.of(result[ITEMS])
        monitored = {output.name: columns[output.name] for output in contract.monitored}
        return Portion(name, release, rows, results, empty_count, monitored)


def _positions(
    rows: Mapping[str, list[Row]], served: Mapping[str, ServedPipeline], split: Split
) -> Mapping[str, Sequence[int]]:
    """Returns which of the rows fall to each pipeline."""

    def reads_the_column(name: str) -> bool:
        return any(field.name == split.column for field in served[name].release.contract.inputs)

    # A pipeline that reads the column has given its values their type, so that 7 and "7" are one user.
    typed_rows = rows[max(served, key=reads_the_column)]
    positions: dict[str, list[int]] = {}
    for position, row in enumerate(typed_rows):
        positions.setdefault(split.choose(row[split.column]), []).append(position)
    return positions


def _in_order(portions: Sequence[Portion], positions: Mapping[str, Sequence[int]]) -> list[Result]:
    if len(portions) <= 1:
        return portions[0].results if portions else []
    if not all(portion.is_row_by_row for portion in portions):
        cause = "these rows fall to several pipelines, which combine or drop rows; send each user's on their own"
        raise Failure(422, cause, ["body"])
    placed = {
        at: result
        for portion in portions
        for at, result in zip(positions[portion.pipeline], portion.results, strict=True)
    }
    return [placed[position] for position in range(len(placed))]
