"""A column that was computed at build time, kept in files until the repository is written, and gathered from there."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.lookup import gather
from gen_ensemble.codegen.vector_lengths import note_lengths
from gen_ensemble.data.columns import BOOL, INT32, INT64, STRING, Array, DType

_ROWS_AT_A_TIME = 1 << 16


@dataclass
class Spool:
    """A 1-D array that grows in a file."""

    path: Path
    dtype: DType
    length: int = 0

    def add(self, array: Array) -> None:
        with self.path.open("ab") as file:
            file.write(np.ascontiguousarray(array, self.dtype).data)
        self.length += array.size

    def read(self, start: int, count: int) -> Array:
        return np.fromfile(self.path, self.dtype, count, offset=start * self.dtype.itemsize)


@dataclass(frozen=True)
class Gathered:
    """A spool with a value for each row of its table, and the node that reads it."""

    spool: Spool
    value: Value


class Stored:
    """Takes a column's chunks, and is then read."""

    def __init__(self, column: Column, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._column, self._texts = column, list[pa.Array]()
        # Text is stored once for each distinct value, and by its number in each row.
        self._values = Spool(folder / "values", INT32 if column.dtype == STRING else column.dtype)
        self._null, self._nulls = Spool(folder / "null", BOOL), 0
        self._offsets, self._elements = Spool(folder / "offsets", INT64), 0
        self._offsets.add(np.zeros(1))
        self._tables: dict[Path, Value] = {}

    def add(self, values: Array, null: Array | None = None, offsets: Array | None = None) -> None:
        if values.dtype == STRING:
            self._texts.append(pa.array(values.ravel(), pa.large_string()))
        else:
            self._values.add(values)
        if null is not None:
            self._null.add(null)
            self._nulls += int(null.sum())
        if offsets is not None:
            note_lengths(self._column, np.diff(offsets))
            self._offsets.add(offsets[1:] + self._elements)
            self._elements += int(offsets[-1])

    def at(self, index: Value, rows: RowSpace) -> tuple[Column, list[Gathered]]:
        """`index` is `[rows, 1]`. Also returns the reads that can be packed."""
        offsets, distinct = None, self._distinct
        if self._column.offsets:
            index = index.reshape(-1)
            starts, ends = (self._read(self._offsets, bound).value for bound in (index, index + 1))
            index, offsets = ragged.spans(starts, ends - starts)
        reads = [self._read(spool, index) for spool in ([self._values, self._null] if self._nulls else [self._values])]
        values = reads[0].value if distinct is None else gather(distinct, reads[0].value.cast(INT64), "")
        column = replace(
            self._column, values=values, null=reads[1].value if self._nulls else None, offsets=offsets, rows=rows
        )
        return column, [] if offsets else reads

    @functools.cached_property
    def _distinct(self) -> Array | None:
        """The texts, whose numbers become the values."""
        if self._column.dtype != STRING:
            return None
        encoded, self._texts = pa.chunked_array(self._texts).dictionary_encode(), []
        for chunk in encoded.chunks:
            self._values.add(chunk.indices.to_numpy())
        # The chunks share one dictionary, and an empty one is left out.
        return encoded.chunks[-1].dictionary.to_numpy(zero_copy_only=False) if len(encoded) else np.array([], STRING)

    def _read(self, spool: Spool, index: Value) -> Gathered:
        if spool.path not in self._tables:
            if not spool.length:  # a constant cannot be empty
                spool.add(np.zeros(1))
            self._tables[spool.path] = index.graph.table([spool.path], spool.dtype, [spool.length])
        # Gather copies each element of a list by a call, so its cache misses do not overlap.
        return Gathered(
            spool, self._tables[spool.path].op("GatherElements" if self._column.offsets else "Gather", index)
        )


@dataclass(frozen=True)
class _SideBySide:
    spools: Sequence[Spool]

    def __iter__(self) -> Iterator[Array]:
        for start in range(0, self.spools[0].length, _ROWS_AT_A_TIME):
            yield np.stack([spool.read(start, _ROWS_AT_A_TIME) for spool in self.spools], axis=1)


def pack(gathered: Sequence[Gathered], index: Value) -> None:
    """Puts a row's values of one type next to each other, so that a request misses the cache once for them all."""
    graph = index.graph
    for dtype in dict.fromkeys(read.spool.dtype for read in gathered):
        alike = [read for read in gathered if read.spool.dtype == dtype]
        if len(alike) > 1:
            spools = [read.spool for read in alike]
            rows = graph.table(_SideBySide(spools), dtype, [spools[0].length, len(spools)]).take(index.reshape(-1))
            columns = graph.ops("Split", rows, [1] * len(alike), dtypes=[None] * len(alike), axis=1)
            graph.substitute({read.value.name: column for read, column in zip(alike, columns, strict=True)})
