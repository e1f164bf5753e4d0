"""Streams an input through the workers, and gives the results in order."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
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

    def parts(self, most: int | None = None, tables: Iterable[pa.Table] | None = None) -> Iterator[InputPart]:
        """At least one, so that even no rows give the results' columns. `tables` replace the source's own."""
        manifest = self.scorer.manifest
        cells = self.scorer.cells() + sum(abs(math.prod(one.inner)) for one in self.source.fields)
        size = max(1, min(formats.ROWS, most or formats.ROWS, _CELLS_PER_PART // cells))
        stop = self.source.reject if self.source.rejects is None else None
        parts = split_into_parts(self.source if tables is None else tables, manifest.contract, size, stop)
        yield next(parts, None) or InputPart(
            conform([], self.source.fields).append_column(NUMBER, pa.array([], pa.int64())), range(0)
        )
        yield from parts

    def _outcomes(self, checkpoints: Checkpoints | None) -> Iterator[ScoredPart]:
        pending: collections.deque[tuple[int, InputPart, ScoredPart | Callable[[], ScoredPart]]] = collections.deque()
        with workers(self.scorer, self.workers, self.scheduler) as (submit, depth):
            for numbered in itertools.chain(enumerate(self.parts()), [None]):
                if numbered:
                    number, part = numbered
                    saved = checkpoints.load(number, part) if checkpoints else None
                    pending.append((number, part, saved or submit(part)))
                while len(pending) >= (depth if numbered else 1):
                    number, part, coming = pending.popleft()
                    outcome = coming() if callable(coming) else coming
                    for bad in outcome.bad:
                        self.source.reject(bad)
                    if checkpoints and callable(coming):
                        checkpoints.save(number, part, outcome)
                    self.dropped += outcome.dropped
                    self.releases += [one for one in outcome.releases if one not in self.releases]
                    self.advance(len(part.own))
                    yield outcome

    def tables(self, checkpoints: Checkpoints | None = None) -> Iterator[pa.Table]:
        contract, held = self.scorer.manifest.contract, None
        for outcome in self._outcomes(checkpoints):
            table = outcome.results
            if contract.merge:
                # The last group may go on in the next part. Unless they are sorted by it, any may.
                table = merge_rankings(pa.concat_tables([held, table]), contract) if held is not None else table
                ready = max(len(table) - 1, 0) if sorts_by_group(contract) else 0
                table, held = table.slice(0, ready), table.slice(ready)
            self.results += len(table)
            yield finish_rankings(table, contract)
        if held is not None:
            self.results += len(held)
            yield finish_rankings(held, contract)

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
