"""Large tables of strings, as bytes that can be memory-mapped. A string tensor is copied into every instance."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa

from gen_ensemble.columns import INT64, STRING, Array
from gen_ensemble.errors import Error
from gen_ensemble.graph import cuckoo
from gen_ensemble.graph.builder import Graph, Value
from gen_ensemble.graph.hashing import murmur3

# Every string costs as much as the widest, so the few longest are kept as ordinary strings instead.
_MOST_LONG = 5000
_PAST_THE_END = 256
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Texts:
    data: Array
    offsets: Array
    width: int
    long: Array

    @classmethod
    def of(cls, strings: Array) -> Texts:
        array = pa.array(strings, pa.large_string())
        _, offsets, data = array.buffers()
        offsets = np.frombuffer(offsets, INT64, len(array) + 1)
        lengths = np.diff(offsets)
        width = next(2**power for power in range(1, 40) if np.count_nonzero(lengths > 2**power) <= _MOST_LONG)
        return cls(np.frombuffer(data, np.uint8, offsets[-1]), offsets, width, np.flatnonzero(lengths > width))

    def at(self, index: Value) -> Value:
        """The strings at int64 positions, none of them negative."""
        graph, flat = index.graph, index.reshape(-1)
        offsets = graph.constant(self.offsets)
        # In this order, joining the first half to the second always joins neighbours.
        places = np.arange(self.width).reshape([2] * (self.width.bit_length() - 1)).T.reshape(-1, 1)
        cells = offsets.take(flat) + places
        past = cells >= offsets.take(flat + 1)
        codes = graph.constant(self.data).take(cells.replace(past, 0)).cast(INT64).replace(past, _PAST_THE_END)
        pieces = graph.constant(np.array([*(bytes([code]) for code in range(256)), b""], STRING)).take(codes)
        for power in range(1, self.width.bit_length()):
            first, second = graph.ops("Split", pieces, [self.width >> power] * 2, dtypes=[None, None], axis=0)
            pieces = first.op("StringConcat", second)
        texts = pieces.reshape(-1)
        if len(self.long):
            whole = np.array([self.data[self.offsets[at] : self.offsets[at + 1]].tobytes() for at in self.long], STRING)
            rows = cuckoo.find(flat, self.long)
            texts = texts.replace(rows >= 0, graph.constant(whole).take(rows))
        return texts.op("Reshape", index.op("Shape", dtype=INT64), allowzero=1)


def _fingerprint(texts: Value, seed: int) -> Value:
    # Two seeds alone do not give independent hashes, so the second is of another string.
    return murmur3(texts, seed) * 2**32 + murmur3(texts.like("#").op("StringConcat", texts), seed + 1)


def _fingerprints(keys: Array, seed: int) -> Array:
    """By the runtime itself, so that they are the server's by construction."""
    graph = Graph()
    graph.output("fingerprints", _fingerprint(graph.input("texts", STRING, [-1]), seed), [-1])
    with tempfile.TemporaryDirectory() as folder:
        graph.whole().save(Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), providers=["CPUExecutionProvider"])
    return np.concatenate(
        [session.run(None, {"texts": keys[at : at + _CHUNK]})[0] for at in range(0, len(keys), _CHUNK)]
    )


def find(values: Value, keys: Array) -> Value:
    """The row of each value in `keys`, or -1. A fingerprint finds the row, and its text confirms it."""
    for seed in range(0, 8, 2):
        fingerprints = _fingerprints(keys, seed)
        if len(np.unique(fingerprints)) == len(keys):
            rows = cuckoo.find(_fingerprint(values, seed), fingerprints).cast(INT64)
            return rows.replace(~Texts.of(keys).at(rows.at_least(0)).equals(values), -1)
    raise Error("these keys collide under every hash that was tried", "Check that no key is stored several times.")
