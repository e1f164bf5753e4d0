"""Scores one part, in whichever process, and finds the rows that are at fault if it is refused."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.codegen import limits
from gen_ensemble.data import formats
from gen_ensemble.data.contract import RELEASE, ROW_INDEX, BatchingConstraints, Contract
from gen_ensemble.data.grouping import group_rows
from gen_ensemble.data.source import NUMBER, BadRow
from gen_ensemble.errors import Error, Refused, TooManyBytes
from gen_ensemble.repository.config import read_config
from gen_ensemble.repository.manifest import Manifest, contract_text, parse_contract, read_manifest
from gen_ensemble.repository.stages import WORKFLOW
from gen_ensemble.runtime.ensemble import Ensemble, Tensors, runners
from gen_ensemble.runtime.merging import merge_rankings
from gen_ensemble.runtime.scoring import Send, score_part
from gen_ensemble.runtime.splitting.parts import InputPart
from gen_ensemble.runtime.splitting.retry import retry_smaller

# A usual part. The more rows look a vocabulary up at once, the more of them find it in the CPU's cache.
_BULK_ROWS = formats.ROWS


@dataclass(frozen=True)
class Opened:
    send: Send
    max_rows: int


@dataclass(frozen=True)
class ScoredPart:
    results: pa.Table
    dropped: int
    bad: list[BadRow] = field(default_factory=list)
    # The numbers of a server's releases that answered.
    releases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scorer:
    """A scorer is small enough to send to another process, which then loads the repository once."""

    repository: Path
    manifest: Manifest
    url: str | None
    # Carry on past bad rows. Every result then says which row it is about.
    tolerant: bool
    # Have every result say so in any case.
    numbered: bool = False

    def open(self) -> Send:
        return self._opened().send

    def _opened(self) -> Opened:
        return _open(self.repository, self.url, str(self.manifest.files))

    def cells(self) -> int:
        """Returns about how many values one result has."""
        return sum(abs(math.prod(output.dims)) for output in read_config(self.repository / self.manifest.entry).output)

    def suits_threads(self) -> bool:
        """Threads gain while a server or ONNX Runtime works. Text is handled by Python, one thread at a time."""
        contract = self.manifest.contract
        if any(field.type == "string" for field in (*contract.inputs, *contract.outputs)):
            return False
        return bool(self.url) or runners(self.repository, self.manifest.entry) == {"onnxruntime"}

    def __call__(self, part: InputPart, send: Send | None = None) -> ScoredPart:
        opened = self._opened()
        contract = replace(self.manifest.contract, max_rows=opened.max_rows)
        releases = dict[str, None]()

        def send_and_note_release(request: Tensors) -> Tensors:
            response = (send or opened.send)(request)
            releases.update(dict.fromkeys(map(str, response.get(RELEASE, ()))))
            return response

        scored = self._score(part.table, contract, send_and_note_release)
        return replace(_without_neighbours(scored, part), releases=tuple(releases))

    def _score(self, table: pa.Table, contract: Contract, send: Send) -> ScoredPart:
        try:
            return retry_smaller(
                lambda limits: self._score_or_find_bad_rows(table, limits, send), contract, len(table), on=TooManyBytes
            )
        except TooManyBytes as error:
            raise Error(f"one row is too large: {error}") from error

    def _score_or_find_bad_rows(self, table: pa.Table, contract: Contract, send: Send) -> ScoredPart:
        batching = contract.cohesion
        row_numbers = table[NUMBER].to_numpy()
        try:
            scored = score_part(table, contract, send, row_numbers)
        except TooManyBytes:
            raise  # No row is at fault, and `_score` tries smaller requests.
        except Refused as error:
            if batching.reach or batching.indivisible or not len(table):
                raise  # Without a row, its neighbours would get other answers.
            return self._find_bad_rows(table, contract, send, error)
        results = scored.results
        is_identified = batching.grouped_by or contract.merge or ROW_INDEX in results.column_names
        if (self.tolerant or self.numbered) and not is_identified and len(results) == len(table):
            results = results.append_column(ROW_INDEX, pa.array(row_numbers))
        return ScoredPart(results, scored.dropped)

    def _find_bad_rows(self, table: pa.Table, contract: Contract, send: Send, error: Refused) -> ScoredPart:
        """Bisects a refused table, down to the single rows or sessions that are refused."""
        if contract.cohesion.grouped_by:
            order, offsets = group_rows(table, contract.cohesion.grouped_by)
        else:
            order = np.arange(len(table))
            offsets = np.arange(len(table) + 1)
        if len(offsets) == 2:
            fault = BadRow.of(0, error)
            bad_rows = [BadRow(number, fault.cause, crashed=fault.crashed) for number in table[NUMBER].to_pylist()]
            return replace(self._score(table.slice(0, 0), contract, send), bad=bad_rows)

        halves = []
        for rows in np.split(order, [offsets[len(offsets) // 2]]):
            halves.append(self._score(table.take(rows), contract, send))
            if halves[-1].bad and not self.tolerant:
                break
        results = pa.concat_tables(half.results for half in halves)
        if contract.merge:
            results = merge_rankings(results, contract)
        return ScoredPart(results, sum(half.dropped for half in halves), [row for half in halves for row in half.bad])


def _without_neighbours(scored: ScoredPart, part: InputPart) -> ScoredPart:
    """Drops the results of the rows that the part holds only as neighbours."""
    own = part.own
    if len(own) == len(part.table) or scored.bad:
        return scored
    if ROW_INDEX not in scored.results.column_names:
        return ScoredPart(scored.results.slice(own.start, len(own)), 0)
    first = part.table[NUMBER][own.start]
    last = part.table[NUMBER][own.stop - 1]
    results = scored.results.filter((pc.field(ROW_INDEX) >= first) & (pc.field(ROW_INDEX) <= last))
    return ScoredPart(results, len(own) - len(results[ROW_INDEX].unique()))


@dataclass(frozen=True)
class ServedScorer(Scorer):
    """This scorer knows only what a server says of its pipeline, and reads no repository."""

    release: int = 1
    result_cells: int = 1

    @classmethod
    def at(cls, url: str, name: str | None, tolerant: bool) -> ServedScorer:
        from gen_ensemble.runtime.client import Client  # its clients are slow to import

        client = Client(url, name)
        manifest = Manifest(client.entry, "", "", client.release.contract, build=client.release.build)
        return cls(Path(), manifest, url, tolerant, release=client.release.number, result_cells=client.release.cells)

    def _opened(self) -> Opened:
        return _connect(self.url, self.manifest.entry, self.release, contract_text(self.manifest.contract))

    def cells(self) -> int:
        return self.result_cells


@functools.lru_cache(maxsize=1)
def _connect(url: str, entry: str, release: int, stated_contract: str) -> Opened:
    from gen_ensemble.runtime.client import Following
    from gen_ensemble.runtime.remote import Remote

    contract = parse_contract(stated_contract, url)
    return Opened(Following(Remote(url, entry), contract, release), contract.max_rows)


@functools.lru_cache(maxsize=1)
def _open(repository: Path, url: str | None, files: str) -> Opened:
    if not repository.is_dir():
        raise Error(
            "a worker cannot see this folder", "Put the repository on storage that all workers share.", where=repository
        )
    manifest = read_manifest(repository)
    if str(manifest.files) != files:
        raise Error("a worker sees another build here", "Run again once it is the same everywhere.", where=repository)
    max_rows = manifest.contract.max_rows
    if url:
        from gen_ensemble.runtime.client import Following  # its clients are slow to import
        from gen_ensemble.runtime.remote import Remote

        remote = Remote(url, manifest.entry, manifest.build)
        return Opened(Following(remote, manifest.contract), max_rows)
    constants = _bulk_constants(repository, manifest)
    return Opened(Ensemble(repository, manifest.entry, manifest.root, constants), _BULK_ROWS if constants else max_rows)


def _bulk_constants(repository: Path, manifest: Manifest) -> Tensors:
    """Returns the constants that raise the limit on rows, if no answer depends on that limit.

    A pipeline with a model keeps its limit, which bounds the model's memory.
    """
    contract = manifest.contract
    independent = contract.cohesion == BatchingConstraints() and not contract.merge
    only_workflow = [stage.name for stage in manifest.stages or ()] == [WORKFLOW]
    if contract.max_rows >= _BULK_ROWS or not independent or not only_workflow:
        return {}
    steps = read_config(repository / manifest.entry).ensemble_scheduling.step
    models = list((repository / steps[0].model_name).glob("*/model.onnx"))
    return limits.raised(models[0], _BULK_ROWS) if len(steps) == len(models) == 1 else {}
