"""Reads a vocabulary file."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gen_ensemble.data.columns import INT64, Array
from gen_ensemble.data.formats import fold, index_columns, kind_of, open_bytes, suffix
from gen_ensemble.errors import Key, SpecError, listing, located_at
from gen_ensemble.frontends.encoders.vocabulary import Vocabulary

_FORMS = "Give a JSON list, a JSON object from value to code, or a text or Parquet file of one column."
_PICKLES = (".pkl", ".pickle", ".joblib")
_DIGITS = re.compile(r"-?\d+")


def read_vocabulary(path: Path, first: int | None, names: Collection[str], key: Key) -> Vocabulary:
    """`first` is None unless the spec states it. `names` are those that a header line may have."""
    with located_at(key):
        try:
            values, stated_codes = _read(path, names)
        except (OSError, ValueError, OverflowError, RecursionError, csv.Error, pa.ArrowException) as error:
            raise SpecError(f"{path} cannot be read: {error}", f"{_FORMS} Text must be UTF-8.") from error
        if stated_codes is not None and first is not None:
            raise SpecError(f"{path} gives each value its code", "Remove `first`.")
        codes = np.arange(len(values), dtype=INT64) + (first or 0) if stated_codes is None else stated_codes
        order = np.argsort(codes, kind="stable")
        values, codes = _as_sent(values, path).take(order), codes[order]
        _refuse_repeats(values, path)
    is_null = np.asarray(pc.is_null(values, nan_is_null=True))
    known = values.filter(pa.array(~is_null))
    null_code = int(codes[is_null][0]) if is_null.any() else None
    is_untyped = stated_codes is not None or kind_of(path) == "text"
    return Vocabulary(known, codes[~is_null], int(codes[-1]) + 1, key, null_code, is_untyped)


def _read(path: Path, names: Collection[str]) -> tuple[pa.Array, Array | None]:
    """Returns the values, and their codes if the file states them."""
    if suffix(path.name) in _PICKLES:
        remedy = "Give the loaded encoder to `gen_ensemble.export`, or save `encoder.classes_.tolist()` as JSON."
        raise SpecError(f"{path} is a pickle, and loading one would run its code", remedy)
    if kind_of(path) == "parquet":
        table = pq.read_table(path)
        table = table.drop_columns([name for name in index_columns(path) if name in table.column_names])
        if table.num_columns != 1:
            raise SpecError(f"{path} has the columns {listing(table.column_names)}", _FORMS)
        return table.column(0).combine_chunks(), None
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as file:
        text = file.read()
    if kind_of(path) == "json":
        return _from_json(json.loads(text, object_pairs_hook=tuple), path)
    lines = text.rstrip("\n").split("\n")
    is_table = suffix(path.name) in (".csv", ".tsv")
    values = _only_column(lines, path) if is_table else lines
    bare = [value.strip() for value in values]
    if "" in bare and len(values) > 1:
        cause = f"line {bare.index('') + 1} of {path} is empty, and nothing tells whether it has a code"
        raise SpecError(cause, "Remove the line, or save the values as a JSON list.")
    # In a file that need not have a header, `Film` may well be a value.
    has_header = values[0] in names or not bare[0] or (is_table and _has_other_header(values, path, names))
    return pa.array(values[has_header:], pa.large_string()), None


def _from_json(content: Any, path: Path) -> tuple[pa.Array, Array | None]:
    """An object arrives as a tuple of its pairs, so that a repeated key is not lost."""
    if isinstance(content, list):
        if len({isinstance(value, str) for value in content if value is not None and value == value}) > 1:
            raise SpecError(f"{path} mixes text and numbers", "Write all of its values as text.")
        return pa.array(content, from_pandas=True), None
    if not isinstance(content, tuple):
        raise SpecError(f"{path} is neither a list nor an object", _FORMS)
    for value, code in content:
        if type(code) is not int or code < 0:
            cause = f"{path} gives {value!r} the code {str(code)[:40]}, which is not a whole number from 0 on"
            raise SpecError(cause, "An object goes from value to code. If this one goes the other way, invert it.")
    return pa.array([value for value, _ in content], pa.large_string()), np.array([code for _, code in content], INT64)


def _only_column(lines: list[str], path: Path) -> list[str]:
    rows = list(csv.reader((f"{line}\n" for line in lines), delimiter="\t" if suffix(path.name) == ".tsv" else ","))
    if wide := next((number for number, row in enumerate(rows, 1) if any(row[1:])), None):
        raise SpecError(f"line {wide} of {path} has several columns", f"{_FORMS} With pandas, pass `index=False`.")
    return [row[0] if row else "" for row in rows]


def _has_other_header(values: list[str], path: Path, names: Collection[str]) -> bool:
    """A wrong guess would move every code by one, so a first line that could be either is refused."""
    line, *others = values
    if fold(line) in map(fold, names):
        return True
    if others and all(map(_DIGITS.fullmatch, others)):
        # pandas calls a column without a name `0`.
        if _DIGITS.fullmatch(line) and line != "0":
            return False
        if line in others or "id" in line.lower():
            return True
    raise SpecError(
        f"nothing tells whether the first line of {path}, {line[:40]!r}, is a header or a value",
        f"Make the first line `{next(iter(names))}`. Or, if there is no header, let the file's name end in .txt.",
    )


def _as_sent(values: pa.Array, path: Path) -> pa.Array:
    if values.null_count == len(values):
        raise SpecError(f"{path} has no values", "Check that this is the right file.")
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    # The types are told by name, since pyarrow 14 has no string_view.
    if str(values.type) in ("string", "large_string", "string_view"):
        values = values.cast(pa.large_string())
        if pc.any(pc.match_substring(values, "\0")).as_py():
            raise SpecError(f"{path} has a NUL character, at which Triton cuts text short", "Text must be UTF-8.")
        return values
    if pa.types.is_boolean(values.type):
        return values
    if pa.types.is_integer(values.type) and pc.max(values).as_py() < 2**63:
        return values.cast(pa.int64())
    if pa.types.is_floating(values.type):
        return values.cast(pa.float64())
    raise SpecError(f"{path} has values of type {values.type}", "Use text, or numbers that fit int64 or float64.")


def _refuse_repeats(values: pa.Array, path: Path) -> None:
    counts = values.value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if len(repeated):
        cause = f"{path} has {listing(map(repr, repeated[:4].to_pylist()), 3)} more than once"
        raise SpecError(cause, "List each value once, in the order of the codes.")
