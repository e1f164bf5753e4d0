"""Stores a large table of strings as numbers, and emits the nodes that read and search it.

Numbers can be memory-mapped, whereas a string tensor is copied into every instance of a model.
"""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa

from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.kernels import cuckoo
from gen_ensemble.codegen.kernels.batches import in_batches
from gen_ensemble.codegen.kernels.hashing import murmur3
from gen_ensemble.codegen.kernels.strings import joined
from gen_ensemble.data.columns import INT64, STRING, Array
from gen_ensemble.errors import Error

# Every string costs as much as the table's width, so the few longest are kept as ordinary strings instead.
_MOST_LONG = 5000
# The width is at most this many pieces, and this many times the median. Any number of strings may be longer.
_WIDEST = 64
_WIDTH_PER_MEDIAN = 4
# Each instance holds the pieces as strings.
_MOST_PIECES = 1 << 14
_LONGEST_RUN = 12
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Texts:
    """A table of strings, each stored as the codes of its pieces of a few bytes.

    Reading a string joins its pieces again. That costs time for each piece, so the pieces are as long as they can be
    while few of them are distinct.
    """

    # The distinct pieces, of which the first is empty.
    pieces: Array
    # The strings, as ragged lists of indices into `pieces`.
    codes: Array
    offsets: Array
    # The usual way of reading a string joins this many pieces.
    width: int
    # The rows of the strings that have more pieces than that, and those strings themselves if they are few.
    long: Array
    whole: Array | None

    @classmethod
    def of(cls, strings: Array) -> Texts:
        """Cut strings into pieces, and choose a width that leaves few of them too long."""
        array = pa.array(strings, pa.large_binary())
        pieces, codes, piece_counts = next(filter(None, (_cut(array, size) for size in (4, 3, 2, 1))))
        longer_than_width = len(piece_counts) - np.cumsum(np.bincount(piece_counts))
        affordable = min(max(_WIDTH_PER_MEDIAN * int(np.median(piece_counts)), _LONGEST_RUN), _WIDEST)
        width = min(max(int(np.argmax(longer_than_width <= _MOST_LONG)), 1), affordable)
        long = np.flatnonzero(piece_counts > width)
        whole = strings[long] if len(long) <= _MOST_LONG else None
        return cls(pieces, codes, np.append(0, np.cumsum(piece_counts)), width, long, whole)

    def at(self, index: Value) -> Value:
        """Return the strings at these int64 positions, none of which is negative."""
        graph = index.graph
        flat = index.reshape(-1)
        offsets = graph.constant(self.offsets)
        starts, ends = (offsets.op("GatherElements", rows) for rows in (flat, flat + 1))
        strings = self._heads(starts, ends)
        if self.whole is None:
            strings = self._completed(strings, starts, ends)
        elif len(self.long):
            rows = cuckoo.find(flat, self.long)
            # Row -1 is empty, so that no long string is copied for the others.
            strings = strings.replace(rows >= 0, graph.constant(np.append(self.whole, "")).take(rows))
        return strings.op("Reshape", index.op("Shape", dtype=INT64), allowzero=1)

    def _heads(self, starts: Value, ends: Value) -> Value:
        """Join the first `width` pieces of each string, which is the whole of most strings."""
        graph = starts.graph
        count = starts.size()
        # A run of pieces is joined one by one, and then the runs in pairs, which takes fewer nodes but copies them.
        halvings = ((self.width - 1) // _LONGEST_RUN).bit_length()
        run_length = -(-self.width >> halvings)
        # In this order, joining the first half to the second always joins neighbours.
        runs = np.arange(1 << halvings).reshape([2] * halvings).T.reshape(1, -1, 1)
        cells = starts + (runs * run_length + np.arange(run_length).reshape(-1, 1, 1))
        # The last code is the empty piece's.
        cells = cells.replace(cells >= ends, -1).reshape(-1)
        codes = graph.constant(self.codes).op("GatherElements", cells).cast(INT64)
        codes_by_position = graph.ops(
            "Split", codes, (count * 2**halvings).op("Tile", [run_length]), dtypes=[None] * run_length, axis=0
        )
        pieces, *others = (
            graph.constant(self.pieces).op("GatherElements", position_codes) for position_codes in codes_by_position
        )
        for other in others:
            pieces = pieces.op("StringConcat", other)
        for power in reversed(range(halvings)):
            first, second = graph.ops("Split", pieces, (count * 2**power).op("Tile", [2]), dtypes=[None, None], axis=0)
            pieces = first.op("StringConcat", second)
        return pieces

    def _completed(self, heads: Value, starts: Value, ends: Value) -> Value:
        """Return `heads`, with the strings that exceed the width joined anew, each at the cost of its own length."""
        graph = heads.graph
        is_long = ends - starts > self.width
        long_starts = starts.compress(is_long)
        long_ends = ends.compress(is_long)
        lengths = long_ends - long_starts

        def join(rows: Value) -> list[Value]:
            widest = lengths.take(rows.slice(0, 1))
            cells = long_starts.take(rows).unsqueeze(1) + widest.arange()
            cells = cells.replace(cells >= long_ends.take(rows).unsqueeze(1), -1)
            codes = graph.constant(self.codes).take(cells).cast(INT64)
            return [joined(graph.constant(self.pieces).take(codes))]

        def with_long() -> list[Value]:
            long_indices = starts.size().arange().compress(is_long)
            return [heads.op("ScatterElements", long_indices, *in_batches(lengths, join, [STRING]))]

        return graph.choose((lengths.size() > 0).op("Squeeze"), with_long, lambda: [heads])[0].shaped(-1)


def _cut(strings: pa.Array, size: int) -> tuple[Array, Array, Array] | None:
    """Cut strings into pieces of `size` bytes, or return None if too many of those are distinct.

    Return the distinct pieces, the code of every piece, and the number of pieces in each string.
    """
    bounds = np.frombuffer(strings.buffers()[1], INT64, len(strings) + 1)
    counts = -(-np.diff(bounds) // size)
    known = pa.array([b""], pa.large_binary())
    codes = []
    for start in range(0, len(strings), _CHUNK):
        chunk_counts = counts[start : start + _CHUNK]
        piece_numbers = np.arange(chunk_counts.sum()) - np.repeat(np.cumsum(chunk_counts) - chunk_counts, chunk_counts)
        cuts = np.append(
            np.repeat(bounds[start : start + len(chunk_counts)], chunk_counts) + size * piece_numbers,
            bounds[start + len(chunk_counts)],
        )
        pieces = pa.Array.from_buffers(known.type, len(piece_numbers), [None, pa.py_buffer(cuts), strings.buffers()[2]])
        encoded = pa.concat_arrays([known, pieces]).dictionary_encode()
        if len(encoded.dictionary) > _MOST_PIECES:
            return None
        codes.append(encoded.indices[len(known) :].to_numpy().astype(np.int16))
        known = encoded.dictionary
    return known.to_numpy(zero_copy_only=False), np.concatenate([*codes, np.zeros(1, np.int16)]), counts


def _fingerprint(texts: Value, seed: int) -> Value:
    """Return a 64-bit hash of each string."""
    # Two seeds alone do not give independent hashes, so the second is of another string.
    return murmur3(texts, seed) * 2**32 + murmur3(texts.like("#").op("StringConcat", texts), seed + 1)


def _fingerprints(keys: Array, seed: int) -> Array:
    """Hash the keys with ONNX Runtime itself, so that the hashes are sure to be those that a server computes."""
    graph = Graph()
    graph.output("fingerprints", _fingerprint(graph.input("texts", STRING, [-1]), seed), [-1])
    with tempfile.TemporaryDirectory() as folder:
        graph.whole().save(Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), providers=["CPUExecutionProvider"])
    return np.concatenate(
        [session.run(None, {"texts": keys[start : start + _CHUNK]})[0] for start in range(0, len(keys), _CHUNK)]
    )


def find(values: Value, keys: Array) -> Value:
    """Return the row of each value in `keys`, or -1. A fingerprint finds the row, and the row's text confirms it."""
    for seed in range(0, 8, 2):
        fingerprints = _fingerprints(keys, seed)
        if len(np.unique(fingerprints)) == len(keys):
            rows = cuckoo.find(_fingerprint(values, seed), fingerprints).cast(INT64)
            # An unknown value is compared with an empty string, since a key could be long.
            stored = Texts.of(np.append(keys, "")).at(rows.replace(rows < 0, len(keys)))
            return rows.replace(~stored.equals(values), -1)
    raise Error("these keys collide under every hash that was tried", "Check that no key is stored several times.")
