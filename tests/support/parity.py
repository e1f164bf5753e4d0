"""Comparing served columns with NVTabular's."""

import math

import numpy as np
import pyarrow as pa

from gen_ensemble.data.rows import conform
from gen_ensemble.repository.manifest import read_manifest
from gen_ensemble.runtime.tensors import Encoded, decode
from tests.support import infer


def _same(ours, theirs, tolerance):
    """By value, since pandas widens types and writes null as NaN."""
    if isinstance(theirs, list | np.ndarray):
        return len(ours) == len(theirs) and all(_same(*pair, tolerance) for pair in zip(ours, theirs, strict=True))
    if theirs is None or theirs != theirs:
        return ours is None or ours != ours
    if isinstance(ours, float):
        return math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance / 10)
    return ours == theirs


def assert_same(served, expected, names=None, tolerance=1e-6):
    assert len(served) == len(expected)
    for name in expected.column_names if names is None else names:
        for row, (ours, theirs) in enumerate(zip(served[name].to_pylist(), expected[name].to_pylist(), strict=True)):
            assert _same(ours, theirs, tolerance), f"{name}, row {row}: served {ours!r}, expected {theirs!r}"


def request_tensors(repository, rows):
    fields = read_manifest(repository).contract.inputs
    return Encoded(conform(rows, fields), fields).request(0, len(rows))


def through_triton(server, repository, rows) -> pa.Table:
    manifest = read_manifest(repository)
    return decode(infer(server.http, manifest.entry, request_tensors(repository, rows)), manifest.contract.outputs)
