"""Sorts tables through a temporary file, in memory that is bounded in bytes however wide the rows are."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.data import formats
from gen_ensemble.data.writers import writing
from gen_ensemble.runtime.division import sort_order

# Merging holds one block of each run.
_BLOCKS_PER_RUN = 128


def sort_on_disk(tables: Iterable[pa.Table], keys: Sequence[str]) -> Iterator[pa.Table]:
    """Ascending, with nulls last."""
    with tempfile.TemporaryDirectory(prefix="gen-ensemble-") as folder:
        path = Path(folder, "rows.arrow")
        places, heads = _write_runs(tables, keys, path)
        if not places:
            return
        # Blocks are read in the order of their first keys, so whatever precedes the next one's is final.
        firsts = pa.concat_tables(heads)
        queue, held, loaded = sort_order(firsts, keys).tolist(), [], 0
        with path.open("rb") as file:
            for block, following in zip(queue, [*queue[1:], None], strict=True):
                start, size = places[block]
                file.seek(start)
                held.append(pa.ipc.open_stream(file.read(size)).read_all())
                loaded += size
                if following is None:
                    table = pa.concat_tables(held)
                    yield table.take(sort_order(table, keys))
                elif loaded >= formats.BYTES:
                    table = pa.concat_tables(held)
                    order = sort_order(pa.concat_tables([table.select(keys), firsts.slice(following, 1)]), keys)
                    final = int(np.argmax(order))
                    yield table.take(order[:final])
                    held, loaded = [table.take(order[final + 1 :])], 0


def _write_runs(
    tables: Iterable[pa.Table], keys: Sequence[str], path: Path
) -> tuple[list[tuple[int, int]], list[pa.Table]]:
    """Each block's start and size in the file, and the keys of each one's first row."""
    places, heads = [], []
    for run in _runs(tables):
        order, step = sort_order(run, keys), -(-len(run) // _BLOCKS_PER_RUN)
        heads.append(run.select(keys).take(order[::step]))
        with writing(path, "Make room there, or set TMPDIR to another folder."), path.open("ab") as file:
            for start in range(0, len(run), step):
                begin = file.tell()
                with pa.ipc.new_stream(file, run.schema) as writer:
                    writer.write_table(run.take(order[start : start + step]))
                places.append((begin, file.tell() - begin))
    return places, heads


def _runs(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, size = [], 0
    for table in filter(len, tables):
        held.append(table)
        size += table.nbytes
        if size >= 2 * formats.BYTES:
            run, held, size = pa.concat_tables(held).combine_chunks(), [], 0
            yield run
    if held:
        yield pa.concat_tables(held).combine_chunks()
