"""Makes the real operators fit to serve: each row's answer is its own, and each result knows its row."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

if TYPE_CHECKING:
    from .base import Array

pd: Any = importlib.import_module("pandas")
pa: Any = importlib.import_module("pyarrow")
pq: Any = importlib.import_module("pyarrow.parquet")
ops: Any = importlib.import_module("nvtabular.ops")
_ROW = "__gen_ensemble_row__"


class _NoRows(Exception):
    """Most operators fail on an empty frame, so the transform ends here."""


def filler(dtype: np.dtype[Any]) -> Any:
    return "" if dtype.kind == "O" else 0


def _murmur(legacy: bool, series: Any) -> Array:
    mmh3 = importlib.import_module("mmh3")
    masked = hasattr(series.dtype, "numpy_dtype")
    values = series.fillna(0).to_numpy(series.dtype.numpy_dtype) if masked else series.to_numpy()
    data = (
        [str(value).encode() for value in values]
        if values.dtype == object
        else [(v + 0 * v).tobytes() if values.dtype.kind == "f" else v.tobytes() for v in values]
    )
    hashes = np.array([mmh3.hash(key, signed=False) for key in data], np.int64)
    return (np.where(series.isna(), 2**32 - 1, hashes) + (0x9E3779B9 if legacy else 0)) % 2**32


def _categorify(op: Any, node: Any, transform: Any, selector: Any, frame: Any) -> Any:
    """It raises on a column with no value at all, and on a null among integers."""
    schema = node.input_schema
    frame = frame.reset_index(drop=True)
    longer = pd.concat([frame, frame[:1]], ignore_index=True)
    nulls = {}
    for name in selector.names:
        is_number = schema[name].dtype.element_type.value in ("int", "uint", "float")
        dtype = np.dtype(schema[name].dtype.to_numpy) if is_number else frame[name].dtype
        if schema[name].is_list:
            longer.at[len(frame), name] = np.full(1, filler(dtype), dtype)
        elif dtype.kind in "iu" and frame[name].isna().any() and op.encode_type == "joint" and not op.single_table:
            nulls[name] = frame[name].isna()
            longer[name] = longer[name].fillna(0).astype(dtype)
        elif frame[name].isna().all():
            longer.loc[len(frame), name] = (
                pd.Timestamp(0, tz=getattr(dtype, "tz", None)) if dtype.kind == "M" else filler(dtype)
            )
    encoded = transform(selector, longer)[: len(frame)].copy()
    for name, mask in nulls.items():
        encoded.loc[mask, name] = 1
    return encoded


def _stored_types(op: Any, names: list[str]) -> dict[str, Any]:
    """Returns for each column that reaches the library in another type than its stored keys', their Arrow type."""
    paths = op.stats if isinstance(op, ops.TargetEncoding) else op.categories
    stored = {field.name: field.type for path in paths.values() for field in pq.ParquetDataset(path).schema}
    kinds = {name: stored.get(name, stored.get(getattr(op, "storage_name", {}).get(name))) for name in names}
    tests = (pa.types.is_date, pa.types.is_duration, pa.types.is_binary, pa.types.is_decimal, pa.types.is_boolean)
    return {
        name: kind
        for name, kind in kinds.items()
        if kind is not None and (getattr(kind, "tz", None) or any(test(kind) for test in tests))
    }


def _as_stored(kinds: dict[str, Any], transform: Any, selector: Any, frame: Any) -> Any:
    """Left to itself, the library would take a time in UTC for a local one, and miss every key."""
    frame = frame.copy()
    for name, kind in kinds.items():
        values = pa.array(frame[name], from_pandas=True)
        if pa.types.is_list(values.type):
            continue
        if pa.types.is_duration(kind) or pa.types.is_decimal(kind):
            values = values.cast(pa.int64())
        wide = pa.decimal128(38, kind.scale) if pa.types.is_decimal(kind) else kind
        frame[name] = values.cast(wide).to_pandas().set_axis(frame.index)
    return transform(selector, frame)


def _list_slice(transform: Any, selector: Any, frame: Any) -> Any:
    """It pads only Python lists."""
    return transform(selector, frame.assign(**{name: frame[name].map(list) for name in selector.names}))


class WorkflowTransformer:
    def __init__(self, output: Any, drop_rows: bool, hash: str | None, orders: dict[str, list[Any]]) -> None:
        self._output = output
        self._hash = hash
        self._orders = orders
        # By operator: which of the rows that it got stands for each that it left, and where each of those went.
        self._moves: dict[int, tuple[Array, Array | None]] = {}
        nodes = [output]
        for node in nodes:
            inner = [node.op.graph.output_node] if type(node.op).__name__ == "Subgraph" else []
            nodes += [
                other
                for other in (*node.parents_with_dependencies, *inner)
                if not any(other is known for known in nodes)
            ]
        for node in {id(node.op): node for node in nodes}.values():
            self._adjust(node, drop_rows)

    def _adjust(self, node: Any, drop_rows: bool) -> None:
        op = node.op
        if isinstance(op, (ops.Categorify, ops.TargetEncoding, ops.JoinGroupby)):
            schema = node.input_schema
            lost = [name for name in node.selector.names if schema[name].dtype.name in ("unknown", "object")]
            if lost and (kinds := _stored_types(op, lost)):
                op.transform = functools.partial(_as_stored, kinds, op.transform)
        if isinstance(op, ops.TargetEncoding):
            op.kfold = 1
        elif isinstance(op, ops.Categorify):
            op.transform = functools.partial(_categorify, op, node, op.transform)
        elif isinstance(op, ops.ListSlice):
            op.transform = functools.partial(_list_slice, op.transform)
        elif isinstance(op, ops.Groupby):
            op.transform = functools.partial(self._group, op, op.sort_cols, op.transform)
            op.sort_cols = []
        elif isinstance(op, (ops.Filter, ops.Dropna)) and not drop_rows:
            op.transform = lambda selector, frame: frame
        elif isinstance(op, (ops.Filter, ops.Dropna, ops.JoinExternal)):
            if isinstance(op, ops.JoinExternal) and not drop_rows:
                op.how = "left"
            op.transform = functools.partial(self._select, op, op.transform)

    def _select(self, op: Any, transform: Any, selector: Any, frame: Any) -> Any:
        result = transform(selector, frame.assign(**{_ROW: np.arange(len(frame))}))
        if not len(result):
            raise _NoRows
        self._moves[id(op)] = result.pop(_ROW).to_numpy(), None
        return result

    def _group(self, op: Any, sort_cols: list[str], transform: Any, selector: Any, frame: Any) -> Any:
        # Sorted here, because the library's own sort shuffles ties.
        frame = frame.assign(**{_ROW: np.arange(len(frame))}).dropna(subset=op.groupby_cols)
        if not len(frame):
            raise _NoRows
        for name, order in self._orders.items():
            if name in frame and name not in op.groupby_cols:
                frame[name] = pd.Categorical(frame[name], order, ordered=True)
        ordered = frame.sort_values(sort_cols, ascending=op.ascending, kind="stable") if sort_cols else frame
        members = ordered.groupby(op.groupby_cols)[_ROW]
        self._moves[id(op)] = (
            (members.last() if op.ascending else members.first()).to_numpy(),
            members.agg(list).to_numpy(),
        )
        return transform(selector, ordered.reset_index(drop=True))

    def _trace(self, node: Any, rows: tuple[Array, Array]) -> tuple[Array, Array]:
        position, weight = self._trace(node.parents[0], rows) if node.parents else rows
        if type(node.op).__name__ == "Subgraph":
            return self._trace(node.op.graph.output_node, (position, weight))
        index, members = self._moves.get(id(node.op), (np.arange(len(position)), None))
        return position[index], weight[index] if members is None else np.array(
            [weight[group].sum() for group in members]
        )

    def follow(self, transform: Callable[[Any], Any], frame: Any) -> tuple[Any, Array, Array]:
        """Returns the result, each result's row in the request, and how many of the request's rows it holds."""
        hashed = functools.partial(_murmur, self._hash == "murmur3-legacy")
        holders: list[Any] = [
            importlib.import_module(name)
            for name in ("merlin.core.dispatch", "nvtabular.ops.hash_bucket", "nvtabular.ops.hashed_cross")
        ]
        original = holders[0].hash_series
        try:
            for holder in holders:
                holder.hash_series = hashed
            if not len(frame):
                raise _NoRows
            result = transform(frame)
        except _NoRows:
            return None, np.empty(0, np.int64), np.empty(0, np.int64)
        except RuntimeError as error:  # the library's message hides the cause
            raise RuntimeError(f"{error}: {error.__cause__}" if error.__cause__ else str(error)) from error
        finally:
            for holder in holders:
                holder.hash_series = original
        position, weight = self._trace(self._output, (np.arange(len(frame)), np.ones(len(frame), np.int64)))
        if len(result) != len(position):
            raise ValueError("an operator of your own changed the number of rows, so results cannot be matched to them")
        return result, position.astype(np.int64), weight
