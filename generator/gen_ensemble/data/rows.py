"""Users' rows as an Arrow table of exactly the declared types. No cast changes a value silently."""

from __future__ import annotations

import contextlib
import difflib
import functools
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Field, Scalar, is_nan, storage
from gen_ensemble.errors import Error, Problems, listing, suggest

ISO_DATE = r"^\d{4}-\d\d-\d\d"
# From this likeness on, a name is a slip for another: `wnated` for `wanted`, but not `country_id` for `country`.
_NEAR_A_DEFAULT = 0.83


def arrow_type(field: Field) -> pa.DataType:
    """Returns the type of a scalar, or of a list's elements."""
    return _arrow_type(field.type)


@functools.cache
def _arrow_type(name: str) -> pa.DataType:
    return {"string": pa.string(), "timestamp": pa.timestamp("ns")}.get(name) or pa.from_numpy_dtype(storage(name))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def require_columns(present: Sequence[str], fields: Sequence[Field]) -> None:
    """A column with a default may be absent, unless all the columns are: that is most likely the wrong input."""
    absent = [field for field in fields if field.name not in present]
    missing = [field.name for field in absent if field.default is None or len(absent) == len(fields)]
    if missing:
        near = suggest(missing[0], set(present) - {field.name for field in fields})
        hint = near if near.startswith("Did") else f"The input has: {listing(present)}."
        raise Error(f"the input lacks the column{'s' if len(missing) > 1 else ''} {listing(missing)}", hint)
    repeated = [field.name for field in fields if list(present).count(field.name) > 1]
    if repeated:
        raise Error(f"the input has several columns named {listing(repeated)}", "Keep one of each.")


def refuse_misspelt_defaults(present: Iterable[str], fields: Sequence[Field]) -> None:
    """A slip in a name would otherwise be answered with the default, and no error."""
    given = set(map(str, present))
    unknown = {name.strip().casefold(): name for name in given - {field.name for field in fields}}
    for name in (field.name for field in fields if field.default is not None and field.name not in given):
        for near in difflib.get_close_matches(name.casefold(), unknown, 1, cutoff=_NEAR_A_DEFAULT):
            # I12 is no slip for I13.
            if near == name.casefold() or re.sub(r"\d", "", near) != re.sub(r"\d", "", name.casefold()):
                remedy = f"Mend the name. If it is another column, give {name} too."
                raise Error(f"a row lacks {name}, and has {unknown[near]}", remedy)


def default_column(field: Field, rows: int) -> pa.Array:
    return _conform([field.default_cell], field).take(np.zeros(rows, np.int64))


def raw_columns(rows: Any) -> Mapping[str, Any]:
    """Returns the columns as they are held, where that is quick to get at."""
    if isinstance(rows, dict):
        return rows
    if isinstance(rows, pa.Table):
        names = rows.schema.names
        columns = rows.columns
    elif hasattr(type(rows), "_iter_column_arrays"):
        # pandas' public ways make a Series of each column, which takes longer than the pipeline.
        names = rows.columns.tolist()
        columns = rows._iter_column_arrays()
    else:
        return {}
    return dict(zip(names, columns, strict=True)) if len(set(names)) == len(names) else {}


def column_names(rows: Any) -> list[str]:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return list(rows.schema.names)
    return (
        list(_transpose(rows, ())) if isinstance(rows, list) else [str(name) for name in getattr(rows, "columns", rows)]
    )


def conform(rows: Any, fields: Sequence[Field]) -> pa.Table:
    """`rows` is an Arrow table, a DataFrame, dicts of one row each, or a dict of columns."""
    if not hasattr(rows, "columns") and not isinstance(rows, Mapping):
        rows = _transpose(rows, fields)
    present = column_names(rows)
    # A DataFrame that was made from a matrix has numbers for names.
    if hasattr(rows, "iloc") and rows.columns.tolist() != present:
        rows = rows.rename(columns=str)
    # LightGBM saves the column `unit price` as `unit_price`, and so that is what a request calls it.
    spellings = {name.replace(" ", "_"): name for name in present} | {name: name for name in present}
    require_columns(present, [field for field in fields if spellings.get(field.name, field.name) == field.name])
    problems = Problems()
    columns = {}
    raw = raw_columns(rows)
    for field in (field for field in fields if field.name in spellings):
        with problems.gather():
            name = spellings[field.name]
            plain = type(values := raw.get(name)) is np.ndarray and values.dtype.kind in "biuf"
            columns[field.name] = _conform(values if plain else rows[name], field)
    problems.raise_any()
    if len({len(column) for column in columns.values()}) > 1:
        raise Error("the columns differ in length", "Give every column a value for each row.")
    if len(columns) < len(fields):
        refuse_misspelt_defaults(spellings, fields)
        count = max(map(len, columns.values()), default=0)
        columns = {
            field.name: columns[field.name] if field.name in columns else default_column(field, count)
            for field in fields
        }
    return pa.table(columns)


def _transpose(rows: Any, fields: Sequence[Field]) -> dict[str, list[Any]]:
    records = list(rows) if isinstance(rows, Iterable) else [rows]
    if not all(isinstance(record, Mapping) for record in records):
        raise Error(f"cannot read rows from this {type(rows).__name__}", "Pass a DataFrame, an Arrow table or dicts.")
    names = {name: None for record in records for name in record} if records else [field.name for field in fields]
    refuse_misspelt_keys(records, [field.name for field in fields])
    defaults = {field.name: field.default_cell for field in fields if field.default is not None}
    for keys in {frozenset(record) for record in records} if defaults else ():
        refuse_misspelt_defaults(keys, fields)
    return {name: [record.get(name, defaults.get(name)) for record in records] for name in [*names, *defaults]}


def refuse_misspelt_keys(records: Sequence[Mapping[str, Any]], names: Collection[str]) -> None:
    """A key that a row leaves out is null, but not if the row has a near miss of it that no row has beside it."""
    shapes = {frozenset(record) for record in records}
    for keys in shapes:
        unknown = {str(key).strip().casefold(): key for key in keys - set(names)}
        for name in sorted(set(names) - keys) if unknown else ():
            for near in difflib.get_close_matches(name.casefold(), unknown, 1, cutoff=0.8):
                key = unknown[near]
                # I12 is no slip for I13, and another case is the same key.
                is_slip = re.sub(r"\d", "", near) != re.sub(r"\d", "", name.casefold())
                if (
                    is_slip
                    and any(name in other for other in shapes)
                    and not any({key, name} <= other for other in shapes)
                ):
                    remedy = f"Mend the key. If it is another column, give {name} too, as null."
                    raise Error(f"a row lacks the key {name}, and has {key}", remedy)


def split_cells(cells: Any, separator: str) -> pa.Array | None:
    """Returns lists of text, or None if the cells already are lists or nulls. Blank elements are dropped."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        if is_list(cells.type) or pa.types.is_null(cells.type):
            return None
        cells = cells.to_pylist()
    elif hasattr(cells, "isna"):
        cells = cells.astype(object).where(~cells.isna(), None)
    if all(cell is None or isinstance(cell, list | tuple | np.ndarray) for cell in cells):
        return None
    return pa.array([_split(cell, separator) for cell in cells], pa.list_(pa.string()))


def _split(cell: Any, separator: str) -> list[str | None]:
    if isinstance(cell, str) and cell.startswith("["):  # as `predict` writes a list
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if cell is None or is_nan(cell):
        return []
    if isinstance(cell, list | tuple | np.ndarray):
        return [None if element is None else str(element) for element in cell]
    # A column in which no cell has a separator may have been saved as numbers.
    text = cell.decode() if isinstance(cell, bytes) else str(cell)
    return [element.strip() for element in text.split(separator) if element.strip()]


def one_id_hint(field: Field) -> str:
    """Returns the end of a message about a single value in a list column, which a spec may only have assumed."""
    if not field.is_list or "float" in field.type:
        return ""
    return f"; if clients send one value, give the column `{{dtype: {field.type}, list: false}}` under `inputs`"


def _conform(values: Any, field: Field) -> pa.Array:
    try:
        lists = split_cells(values, field.separator) if field.separator else None
        array = _as_array(values, field) if lists is None else lists
        if not field.is_list:
            return _tensors(array, field) if field.shape is not None else _cast(array, field)
        if not is_list(array.type) and array.null_count < len(array):
            hint = "; to split text, give the column a `separator` under `inputs`"
            raise ValueError(f"it holds {array.type}{hint if 'string' in str(array.type) else ''}{one_id_hint(field)}")
        if not is_list(array.type):
            array = pa.nulls(len(array), pa.list_(arrow_type(field)))
        lengths = pc.list_value_length(array).fill_null(0).cast(pa.int64())
        offsets = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(lengths)])
        return pa.LargeListArray.from_arrays(offsets, _cast(pc.list_flatten(array), field))
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise Error(
            f"the column {field.name} must hold {'lists of ' if field.is_list else ''}{field.type}: {error}",
            "Convert it, or choose how it is sent under `inputs` in the spec.",
        ) from error


def nested(values: pa.Array, inner: Sequence[int]) -> pa.Array:
    """Shapes flat values into one tensor of the shape `inner` for each row."""
    for size in reversed(inner) if list(inner) != [1] else ():
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def _tensors(array: pa.Array, field: Field) -> pa.Array:
    """Reads a column of a model's own tensor: nested lists, or flat ones with as many values."""
    sizes: list[int] = []
    while is_list(array.type):
        lengths = pc.unique(pc.list_value_length(array)).to_pylist() or [1]
        if len(lengths) > 1 or not lengths[0]:
            raise ValueError("its lists are empty, or differ in length")
        sizes = [*sizes, lengths[0]]
        array = pc.list_flatten(array)
    inner = list(field.inner) if -1 not in field.inner else sizes
    fits = len(inner) == len(field.inner) and all(
        want in (-1, has) for want, has in zip(field.inner, inner, strict=True)
    )
    if len(array) and not (fits and (sizes == inner or math.prod(inner) == math.prod(sizes) == max([1, *sizes]))):
        raise ValueError(f"each row has the shape {sizes}, but the model takes {list(field.inner)}")
    return nested(_cast(array, field), inner if fits else [abs(size) for size in field.inner])


def _as_array(values: Any, field: Field) -> pa.Array:
    if hasattr(type(values), "to_arrow"):  # asking a Series itself searches its index
        values = values.to_arrow()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        if field.shape is not None:  # Arrow does not take arrays with several axes
            values = [cell.tolist() if getattr(cell, "ndim", 0) else cell for cell in values]
        try:
            values = pa.array(values, from_pandas=True)
        except OverflowError:  # integers from 2**63 on are not inferred
            values = pa.array(values, pa.list_(arrow_type(field)) if field.is_list else arrow_type(field))
    if isinstance(values, pa.ChunkedArray):
        return contiguous(values)
    return values


def contiguous(column: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks` copies even a single chunk."""
    chunks = [chunk for chunk in column.chunks if len(chunk)] or [pa.array([], column.type)]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def require_era(times: pa.Array) -> None:
    """Arrow lets ISO text wrap around where nanoseconds cannot hold it, so that 9999-12-31 becomes 1816."""
    iso = times.filter(pc.match_substring_regex(times, ISO_DATE))
    if pc.any(pc.or_(pc.less(iso, "1677-09-23"), pc.greater_equal(iso, "2262-04-10"))).as_py():
        raise ValueError("a time must lie between September 1677 and April 2262")


def iso_times(texts: pa.Array, has_zone: pa.Array) -> pa.Array:
    """A time without a zone is in UTC. Arrow reads either kind, but not both in one cast."""
    plain = pc.if_else(has_zone, None, texts).cast(pa.timestamp("ns"))
    zoned = pc.if_else(has_zone, texts, None).cast(pa.timestamp("ns", "UTC")).cast(pa.timestamp("ns"))
    return pc.coalesce(plain, zoned)


def _cast(array: pa.Array, field: Field) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_duration(array.type) and field.type == "int64":
        array = array.cast(pa.duration("ns")).cast(pa.int64())
    target = arrow_type(field)
    kind = array.type
    if array.null_count == len(array):
        array = pa.nulls(len(array), target)
    elif kind != target:
        text = pa.types.is_string(kind) or pa.types.is_large_string(kind) or "view" in str(kind)
        binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
        # A number has lost its spelling, and says nothing of its unit of time.
        if (field.type == "string" and not (text or binary)) or (
            not text and pa.types.is_temporal(kind) != (field.type == "timestamp")
        ):
            raise ValueError(f"it holds {kind}")
        if text and field.type == "timestamp":
            texts = array.cast(pa.large_string())
            require_era(texts)
            array = iso_times(texts, pc.match_substring_regex(texts, r"[T ].*(Z|[+-]\d\d(:?\d\d)?)$"))
        if text and field.dtype.kind in "iu" and field.type != "timestamp":
            # pandas writes an integer column that has nulls as 3.0.
            array = pc.replace_substring_regex(array.cast(pa.large_string()), r"^\+?(-?\d+)(\.0*)?$", r"\1")
        if pa.types.is_decimal(kind) and field.dtype.kind not in "iu":
            array = decimals_as_floats(array)
        if pa.types.is_floating(kind) and field.dtype.kind != "f":
            array = _whole(array)
        if field.type == "bool" and not text and (pc.max(array).as_py() > 1 or pc.min(array).as_py() < 0):
            raise ValueError("it holds numbers other than 0 and 1")
        array = array.cast(target, safe=field.dtype.kind != "f")
    if array.null_count and field.null is None and field.dtype.kind != "f":
        raise ValueError("it has a null, and no null marker")
    if field.type == "string" and pc.any(pc.match_substring(array, "\0")).as_py():
        raise ValueError("it has a NUL character, at which Triton cuts strings short")
    return _without_marker(array, field)


def whole_decimals(decimals: pa.Array) -> bool:
    try:
        decimals.cast(pa.decimal256(76, 0))
    except pa.ArrowInvalid:
        return False
    return True


def decimals_as_floats(decimals: pa.Array) -> pa.Array:
    """Arrow's own cast misses the nearest float, so that a NUMERIC 7 is not 7.0. Its parser of text does not."""
    return decimals.cast(pa.string()).cast(pa.float64())


def _without_marker(array: pa.Array, field: Field) -> pa.Array:
    """The server takes a marker for a null, so whatever sorts or groups rows before it must too."""
    if field.null is None or is_nan(field.null):
        return array
    plain = array.view(pa.int64()) if field.type == "timestamp" else array
    marked = pc.equal(plain, _marker(field.null, plain.type))
    if not pc.any(marked).as_py():
        return array
    return array.take(pa.array(np.arange(len(array)), mask=marked.fill_null(False).to_numpy(zero_copy_only=False)))


@functools.lru_cache(typed=True)
def _marker(null: Scalar, kind: pa.DataType) -> pa.Scalar:
    return pa.scalar(null).cast(kind, safe=False)


def _whole(floats: pa.Array) -> pa.Array:
    """pandas stores an integer column that has nulls as floats."""
    floats = pc.if_else(pc.is_nan(floats), None, floats)
    if (pc.max(pc.abs(floats)).as_py() or 0) >= (2**53 if floats.type == pa.float64() else 2**24):
        raise ValueError(f"it holds {floats.type}, in which such large integers have lost digits")
    return floats
