"""Chooses the exporter of a live model, writes its spec, and builds that once as proof."""

from __future__ import annotations

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.compiler.build import build
from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Error, Problem, SpecError, listing, suggest
from gen_ensemble.tools.export.draft import ROLES, Draft, Trained
from gen_ensemble.tools.export.folder import SPEC, staged
from gen_ensemble.tools.export.spec_text import spec_text

_SAMPLE = "sample.parquet"
_EXPECTED = "expected.parquet"
# By the library that defines the model's class or a base of it: the module here whose `draft` exports it.
_EXPORTERS = {
    **dict.fromkeys(("torch", "keras", "tf_keras", "tensorflow"), "neural"),
    **dict.fromkeys(("sklearn", "xgboost", "lightgbm", "catboost"), "tabular.exporter"),
    "implicit": "factors",
}


def export(
    folder: Path,
    model: Any,
    rows: Any,
    *,
    inputs: Any,
    encoders: Mapping[str | tuple[str, ...], Any],
    method: str | None,
    name: str,
    role: str | None,
    truncate: str | Mapping[str, str] | None,
) -> Path:
    if role not in (None, *ROLES):
        raise SpecError(f"{role!r} is no role", suggest(role, ROLES), where="export: role")
    if not isinstance(encoders, Mapping):
        remedy = 'Say which column each is for, as in `encoders={"item_id": encoder}`.'
        raise SpecError(f"expected a dict, found a {type(encoders).__name__}", remedy, where="export: encoders")
    exporter = importlib.import_module(f"{__package__}.{_exporter_of(model)}")
    table = _as_table(rows)
    folder = folder / (role or "")
    try:
        with staged(folder) as files, tempfile.TemporaryDirectory() as proof, _located_at_the_call(files):
            draft: Draft = exporter.draft(Trained(model, rows, table, inputs, encoders, method, files, truncate))
            _write(files, name, draft, table)
            build(files / SPEC, Path(proof), root=None, overrides=(), force=False)
    except OSError as error:
        raise Error(
            error.strerror or str(error), "Check that this is a folder with room to write.", where=folder
        ) from error
    return folder / SPEC


def _write(files: Path, name: str, draft: Draft, table: pa.Table) -> None:
    spec = {"name": name, **draft.sections, "sample": _SAMPLE}
    pq.write_table(table, files / _SAMPLE)
    if draft.expected:
        answers = {output: _column(values) for output, values in draft.expected.items()}
        pq.write_table(pa.table(answers), files / _EXPECTED)
        spec["expected"] = _EXPECTED
    (files / SPEC).write_text(spec_text(spec), encoding="utf-8")


@contextlib.contextmanager
def _located_at_the_call(files: Path) -> Iterator[None]:
    """Makes errors name the call and its arguments, since the files that they name are about to go."""

    def plain(text: str) -> str:
        for prefix in (files.resolve(), files):
            text = text.replace(f"{prefix}{os.sep}", "")
        return text

    def located(problem: Problem) -> Problem:
        where = plain(problem.where)
        if where.partition(":")[0] == SPEC:
            where = ""
        key = ("rows",) if problem.key == ("sample",) else problem.key
        where = ": ".join(filter(None, ["export", where.replace(_SAMPLE, "rows")]))
        return Problem(plain(problem.cause), plain(problem.remedy), where, key)

    try:
        yield
    except Error as error:
        raise type(error).of(map(located, error.problems)).with_traceback(None) from None


def _exporter_of(model: Any) -> str:
    for base in type(model).__mro__:
        if exporter := _EXPORTERS.get(base.__module__.partition(".")[0]):
            return exporter
    raise Error(f"a {type(model).__qualname__} cannot be exported", f"Give a model of {listing(_EXPORTERS)}.")


def _as_table(rows: Any) -> pa.Table:
    remedy = "Give a few hundred raw rows, as a DataFrame, an Arrow table, a dict of columns or a list of dicts."
    try:
        if isinstance(rows, Mapping) or (hasattr(rows, "columns") and not hasattr(rows, "iloc")):
            table = pa.table(rows)
        elif hasattr(rows, "columns"):
            table = pa.Table.from_pandas(rows, preserve_index=False)
        else:
            table = pa.Table.from_batches([pa.RecordBatch.from_struct_array(pa.array(list(rows)))])
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        cause = f"this {type(rows).__name__} is no table of named columns: {'; '.join(map(str, error.args))}"
        raise SpecError(cause, remedy, where="export: rows") from None
    if not table.num_rows or len(set(table.column_names)) < table.num_columns:
        cause = "two columns have the same name" if table.num_rows else "there are none"
        raise SpecError(cause, remedy, where="export: rows")
    fields = [field.with_type(_without_views(field.type)) for field in table.schema]
    return table.cast(pa.schema(fields, table.schema.metadata))


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars holds text as string_view, which few of Arrow's functions take. pyarrow 14 knows it only by name."""
    if pa.types.is_large_list(kind):
        return pa.large_list(_without_views(kind.value_type))
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    return pa.large_string() if str(kind) == "string_view" else kind


def _column(values: Array) -> pa.Array:
    matrix = values.reshape(len(values), -1)
    return pa.array(matrix[:, 0] if matrix.shape[1] == 1 else list(matrix))
