"""Sorts tables through a temporary file, in memory that is bounded in bytes however wide the rows are.

The input is written as sorted runs, each of which is cut into blocks. The blocks are then merged.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gen_ensemble.data import formats
from gen_ensemble.data.grouping import sort_order
from gen_ensemble.data.writers import writing

# Merging holds one block of each run in memory.
_BLOCKS_PER_RUN = 128


class _Block(NamedTuple):
    """Where a block lies in the temporary file, in bytes."""

    offset: int
    size: int


def sort_on_disk(tables: Iterable[pa.Table], keys: Sequence[str]) -> Iterator[pa.Table]:
    """Yields the rows in ascending order, with nulls last."""
    with tempfile.TemporaryDirectory(prefix="gen-ensemble-") as folder:
        path = Path(folder, "rows.arrow")
        blocks, first_keys_by_run = _write_runs(tables, keys, path)
        if blocks:
            yield from _merge_blocks(path, blocks, pa.concat_tables(first_keys_by_run), keys)


def _merge_blocks(path: Path, blocks: list[_Block], first_keys: pa.Table, keys: Sequence[str]) -> Iterator[pa.Table]:
    """Reads the blocks in the order of their first keys. A row that precedes the next block's first key is final."""
    reading_order = sort_order(first_keys, keys).tolist()
    pending = []
    loaded_bytes = 0
    with path.open("rb") as file:
        for index, next_index in zip(reading_order, [*reading_order[1:], None], strict=True):
            block = blocks[index]
            file.seek(block.offset)
            pending.append(pa.ipc.open_stream(file.read(block.size)).read_all())
            loaded_bytes += block.size
            if next_index is None:
                table = pa.concat_tables(pending)
                yield table.take(sort_order(table, keys))
            elif loaded_bytes >= formats.BYTES:
                table = pa.concat_tables(pending)
                # The next block's first key is sorted along as one more row, which has the highest index.
                order = sort_order(pa.concat_tables([table.select(keys), first_keys.slice(next_index, 1)]), keys)
                final_count = int(np.argmax(order))
                yield table.take(order[:final_count])
                pending = [table.take(order[final_count + 1 :])]
                loaded_bytes = 0


def _write_runs(tables: Iterable[pa.Table], keys: Sequence[str], path: Path) -> tuple[list[_Block], list[pa.Table]]:
    """Returns the blocks, and for each run a table of its blocks' first keys."""
    blocks = []
    first_keys = []
    for run in _runs(tables):
        order = sort_order(run, keys)
        block_rows = -(-len(run) // _BLOCKS_PER_RUN)
        first_keys.append(run.select(keys).take(order[::block_rows]))
        with writing(path, "Make room there, or set TMPDIR to another folder."), path.open("ab") as file:
            for start in range(0, len(run), block_rows):
                offset = file.tell()
                with pa.ipc.new_stream(file, run.schema) as writer:
                    writer.write_table(run.take(order[start : start + block_rows]))
                blocks.append(_Block(offset, file.tell() - offset))
    return blocks, first_keys


def _runs(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    pending = []
    pending_bytes = 0
    for table in filter(len, tables):
        pending.append(table)
        pending_bytes += table.nbytes
        if pending_bytes >= 2 * formats.BYTES:
            run = pa.concat_tables(pending).combine_chunks()
            pending = []
            pending_bytes = 0
            yield run
    if pending:
        yield pa.concat_tables(pending).combine_chunks()
