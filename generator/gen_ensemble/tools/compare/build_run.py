"""One of the two repositories, and its results for the rows."""

from __future__ import annotations

import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from gen_ensemble.data.cells import Dialect
from gen_ensemble.data.contract import ROW_INDEX, Contract
from gen_ensemble.data.source import BadRow, Source
from gen_ensemble.errors import SpecError, listing, suggest
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.repository.stages import WORKFLOW
from gen_ensemble.runtime.scoring import Send
from gen_ensemble.tools.batch.job import Job
from gen_ensemble.tools.batch.scorer import Opened, ScoredPart, Scorer
from gen_ensemble.tools.compare.keys import KeyCounter


@dataclass
class _Rows(Source):
    """Of bad rows it keeps the numbers, and one cause."""

    refused: array.array[int] = field(default_factory=lambda: array.array("q"))
    example: str = ""

    def reject(self, bad: BadRow) -> None:
        self.refused.append(bad.number)
        self.example = self.example or f"{self._where(bad.number)}: {bad.cause}"


@dataclass(frozen=True)
class _Scorer(Scorer):
    counting: KeyCounter = field(kw_only=True)

    def _opened(self) -> Opened:
        return Opened(self.counting, self.manifest.contract.max_rows)

    def _score(self, table: pa.Table, contract: Contract, send: Send) -> ScoredPart:
        scored = super()._score(table, contract, send)
        self.counting.commit()
        return scored


class BuildRun:
    """Scores the rows with one of the two builds, and counts what it refuses and which keys it does not know."""

    def __init__(
        self, repository: Path, manifest: Manifest, source: str, dialect: Dialect, advance: Callable[[int], None]
    ) -> None:
        self.repository = repository
        self.manifest = manifest
        self.contract = manifest.contract
        batching = self.contract.cohesion
        # Where rows affect each other, leaving one out would change the others' results.
        self.is_separable = not (batching.indivisible or (batching.reach and not batching.grouped_by))
        self.rows = _Rows(source, self.contract.inputs, dialect, [])
        self.counting = KeyCounter(repository, manifest)
        scorer = _Scorer(repository, manifest, None, tolerant=True, counting=self.counting)
        self._job = Job(
            self.rows if self.is_separable else Source(source, self.contract.inputs, dialect), scorer, advance=advance
        )

    @property
    def count(self) -> int:
        return self._job.source.rows

    def tables(self) -> Iterator[pa.Table]:
        return self._job.tables()

    def identity(self, stated: Sequence[str]) -> tuple[str, ...]:
        """Returns the columns that say which result is which. A ranking of all the rows has none."""
        contract = self.contract
        batching = self.contract.cohesion
        single = [output.name for output in contract.outputs if output.scalar]
        for name in stated:
            if name not in single:
                raise SpecError(f"{name} is not an output with one value", suggest(name, single), where="--by")
        if stated:
            return tuple(stated)
        if contract.merge:
            return (contract.merge.within,) if contract.merge.within else ()
        if not batching.grouped_by and (not batching.indivisible or ROW_INDEX in single):
            return (ROW_INDEX,)
        # A workflow may answer with a key's id, which is another in each vocabulary.
        only_workflow = not contract.top_k and all(output.suffix for output in contract.outputs)
        has_model = any(stage.name != WORKFLOW for stage in self.manifest.stages or ())
        encoded = self.manifest.summary.get("vocabularies", ()) if only_workflow and not has_model else ()
        if not batching.indivisible and all(name in single and name not in encoded for name in batching.grouped_by):
            return batching.grouped_by
        raise SpecError(
            "this pipeline computes the key of its groups, so nothing says which results belong together",
            f"If some outputs name a result alike in both builds, give them with --by. They are: {listing(single)}.",
        )
