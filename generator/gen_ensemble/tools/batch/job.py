"""Streams an input through the workers, and gives the results in order."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from gen_ensemble.data import formats, storage
from gen_ensemble.data.rows import conform
from gen_ensemble.data.source import NUMBER, Source
from gen_ensemble.data.writers import choose_writer, writing
from gen_ensemble.errors import SpecError
from gen_ensemble.runtime.merging import finish_rankings, merge_rankings
from gen_ensemble.runtime.splitting.parts import InputPart, sorts_by_group, split_into_parts
from gen_ensemble.tools.batch.progress import Checkpoints, checkpointed
from gen_ensemble.tools.batch.rejects import write_rejects
from gen_ensemble.tools.batch.scorer import ScoredPart, Scorer
from gen_ensemble.tools.batch.workers import workers
from gen_ensemble.version import __version__

_CELLS_PER_PART = 1 << 23


@dataclass
class Job:
    source: Source
    scorer: Scorer
    workers: int = 1
    scheduler: str | None = None
    advance: Callable[[int], None] = lambda rows: None
    results: int = 0
    dropped: int = 0
    resumed: int = 0
    # The numbers of a server's releases that answered, in order.
    releases: list[str] = field(default_factory=list)

    def parts(self, max_rows: int | None = None, tables: Iterable[pa.Table] | None = None) -> Iterator[InputPart]:
        """Yields at least one part, so that even no rows give the results' columns.

        `tables` are split in place of the source's own.
        """
        cells_per_row = self.scorer.cells() + sum(abs(math.prod(column.inner)) for column in self.source.fields)
        part_rows = max(1, min(formats.ROWS, max_rows or formats.ROWS, _CELLS_PER_PART // cells_per_row))
        # Without a list of rejects the first bad row stops the job, so it is worth finding early.
        on_overlong = self.source.reject if self.source.rejects is None else None
        contract = self.scorer.manifest.contract
        parts = split_into_parts(self.source if tables is None else tables, contract, part_rows, on_overlong)
        yield next(parts, None) or self._empty_part()
        yield from parts

    def _empty_part(self) -> InputPart:
        no_rows = conform([], self.source.fields)
        return InputPart.without_neighbours(no_rows.append_column(NUMBER, pa.array([], pa.int64())))

    def _scored_parts(self, checkpoints: Checkpoints | None) -> Iterator[ScoredPart]:
        """Yields the parts' results in order, while the workers score the parts that follow."""
        # Each entry has the result from a checkpoint, or else a function that waits for the result.
        pending: collections.deque[tuple[int, InputPart, ScoredPart | Callable[[], ScoredPart]]] = collections.deque()

        def finish_oldest() -> ScoredPart:
            number, part, result = pending.popleft()
            scored = result() if callable(result) else result
            for bad_row in scored.bad:
                self.source.reject(bad_row)
            if checkpoints and callable(result):
                checkpoints.save(number, part, scored)
            self.dropped += scored.dropped
            self.releases += [release for release in scored.releases if release not in self.releases]
            self.advance(len(part.own))
            return scored

        with workers(self.scorer, self.workers, self.scheduler) as (submit, max_pending):
            for number, part in enumerate(self.parts()):
                saved = checkpoints.load(number, part) if checkpoints else None
                pending.append((number, part, saved or submit(part)))
                if len(pending) >= max_pending:
                    yield finish_oldest()
            while pending:
                yield finish_oldest()

    def tables(self, checkpoints: Checkpoints | None = None) -> Iterator[pa.Table]:
        contract = self.scorer.manifest.contract
        open_rankings = None
        for scored in self._scored_parts(checkpoints):
            table = scored.results
            if contract.merge:
                if open_rankings is not None:
                    table = merge_rankings(pa.concat_tables([open_rankings, table]), contract)
                # The last group may go on in the next part. Unless the parts are sorted by group, any group may.
                finished_count = max(len(table) - 1, 0) if sorts_by_group(contract) else 0
                open_rankings = table.slice(finished_count)
                table = table.slice(0, finished_count)
            self.results += len(table)
            yield finish_rankings(table, contract)
        if open_rankings is not None:
            self.results += len(open_rankings)
            yield finish_rankings(open_rankings, contract)

    def write(self, location: str, rejects: Path | None, raw_text: bool = False) -> None:
        """The output appears only once it is whole, and the rows that it lacks are listed."""
        local = storage.local_path(location)
        if location.endswith("/") or (local and local.is_dir()):
            remedy = f"Name a file, such as {location.rstrip('/')}/results.parquet."
            raise SpecError("this is a folder, and the output is one file", remedy, where=location)
        write = choose_writer(location, self.scorer.manifest.contract, raw_text)
        if local and any(Path(name).resolve() == local.resolve() for name in self.source.files):
            raise SpecError("the output would replace the input", "Choose another name.", where=location)
        path = local or Path(f"{hashlib.sha256(location.encode()).hexdigest()[:12]}-{Path(location).name}")
        job = repr(
            (
                __version__,
                self.scorer.manifest.files,
                self.scorer.manifest.build,
                self.scorer.url,
                self.scorer.tolerant,
                self.source.files,
                self.source.fields,
                self.source.dialect,
            )
        )
        with checkpointed(path, hashlib.sha256(job.encode()).hexdigest()) as checkpoints:

            def write_draft(tables: Iterator[pa.Table]) -> None:
                with writing(path):
                    write(tables, checkpoints.draft)

            _write_behind(self.tables(checkpoints), write_draft)
            if rejects:
                write_rejects(self.source, rejects, raw_text)
            with writing(location):
                if local:
                    checkpoints.draft.replace(local)
                else:
                    target = storage.locate(location)
                    target.store.put_file(str(checkpoints.draft), target.path)
        self.resumed = checkpoints.resumed


def _write_behind(tables: Iterator[pa.Table], write: Callable[[Iterator[pa.Table]], None]) -> None:
    """Encoding takes about as long as scoring and frees the interpreter, so it runs beside it."""
    waiting: queue.Queue[pa.Table | None] = queue.Queue(1)

    def consume() -> None:
        written = iter(waiting.get, None)
        try:
            write(written)
        except BaseException:
            failed.set()
            collections.deque(written, 0)
            raise

    failed = threading.Event()
    with ThreadPoolExecutor(1) as pool, contextlib.closing(tables):  # type: ignore[type-var]
        writing = pool.submit(consume)
        try:
            for table in tables:
                if failed.is_set():
                    break
                waiting.put(table)
        finally:
            waiting.put(None)
    writing.result()
