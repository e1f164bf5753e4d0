"""Chooses the exporter of a live model, writes its spec, and builds that once as proof."""

from __future__ import annotations

import importlib
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from gen_ensemble.compiler.build import build
from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Error, listing
from gen_ensemble.tools.export.draft import Draft, Trained

SPEC = "spec.yaml"
_SAMPLE = "sample.parquet"
_EXPECTED = "expected.parquet"
# By the library that defines the model's class or a base of it: the module here whose `draft` exports it.
_EXPORTERS: dict[str, str] = {}


def export(
    folder: Path,
    model: Any,
    rows: Any,
    inputs: Any,
    encoders: Mapping[str | tuple[str, ...], Any],
    method: str | None,
    name: str,
) -> Path:
    exporter = importlib.import_module(f"{__package__}.{_exporter_of(model)}")
    table = _as_table(rows)
    with tempfile.TemporaryDirectory() as scratch:
        staged = Path(scratch, "files")
        staged.mkdir()
        draft: Draft = exporter.draft(Trained(model, rows, table, inputs, encoders, method, staged))
        spec = {"name": name, **draft.sections, "sample": _SAMPLE}
        pq.write_table(table, staged / _SAMPLE)
        if draft.expected:
            pq.write_table(
                pa.table({name: _column(values) for name, values in draft.expected.items()}), staged / _EXPECTED
            )
            spec["expected"] = _EXPECTED
        (staged / SPEC).write_text(yaml.safe_dump(spec, sort_keys=False, allow_unicode=True), encoding="utf-8")
        build(staged / SPEC, Path(scratch, "proof"), root=None, overrides=(), force=False)
        shutil.copytree(staged, folder, dirs_exist_ok=True)
    return folder / SPEC


def _exporter_of(model: Any) -> str:
    for base in type(model).__mro__:
        if exporter := _EXPORTERS.get(base.__module__.partition(".")[0]):
            return exporter
    raise Error(f"a {type(model).__qualname__} cannot be exported", f"Give a model of {listing(_EXPORTERS)}.")


def _as_table(rows: Any) -> pa.Table:
    if isinstance(rows, pa.Table | Mapping):
        return pa.table(rows)
    return (
        pa.Table.from_pandas(rows, preserve_index=False)
        if hasattr(rows, "columns")
        else pa.Table.from_pylist(list(rows))
    )


def _column(values: Array) -> pa.Array:
    matrix = values.reshape(len(values), -1)
    return pa.array(matrix[:, 0] if matrix.shape[1] == 1 else list(matrix))
