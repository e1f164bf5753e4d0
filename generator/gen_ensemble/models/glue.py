"""Columns to a model's tensors: casting, stacking, padding and ragged lists."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gen_ensemble.columns import FLOAT32, FLOAT64, INT32, INT64, STRING, DType, blank, type_name
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.graph import ragged
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.column import Column, Rows
from gen_ensemble.models.base import never_empty
from gen_ensemble.models.binding import Binding


@dataclass(frozen=True)
class Guess:
    """What to try where a file does not tell an input's type or shape."""

    floats: DType = FLOAT32
    widen_integers: bool = False
    # The kinds of column that are fed as [rows, 1] rather than [rows].
    upright: str = ""


GUESSES = [
    Guess(floats, widen, upright)
    for floats in (FLOAT32, FLOAT64)
    for widen in (False, True)
    for upright in ("", "f", "fiubO", "iubO")
]


@dataclass(frozen=True)
class Feed:
    value: Value
    shape: tuple[int, ...]
    # Whether its first axis is the rows, so that requests can be joined along it.
    batches: bool = True


@dataclass(frozen=True)
class Glue:
    rows: Rows
    guess: Guess
    # The largest value of each integer column that is known to have one.
    bounds: Mapping[str, int]
    # `[rows]` or `[1]`: the rows whose ragged lists are padded to their longest.
    stretch: Value | None = None

    def feed(self, binding: Binding) -> Feed:
        shape = binding.argument.shape
        if binding.shared:
            return Feed(binding.shared, shape or (1,), batches=False)
        (name, first), *others = binding.columns.items()
        if binding.part:
            return self._ragged(binding, name, first)
        dtype = self._dtype(binding)
        parts = [self._matrix(binding, name, column, dtype) for name, column in binding.columns.items()]
        values, inner = parts[0]
        if others:
            values = values.append(*(part for part, _ in parts[1:]), axis=1)
            inner = (-1 if any(-1 in sizes for _, sizes in parts) else sum(sizes[0] for _, sizes in parts),)
        values = never_empty(values, self.rows)
        if shape is None:
            flat = inner == (1,) and not first.offsets and not others and dtype.kind not in self.guess.upright
            shape = (-1,) if flat else (-1, *inner)
        elif binding.argument.traced and first.offsets and len(shape) == 2:
            shape = (-1, *inner)
        return self._shaped(binding, values, inner, shape)

    def _shaped(self, binding: Binding, values: Value, inner: tuple[int, ...], shape: tuple[int, ...]) -> Feed:
        if shape[:1] != (-1,) and math.prod(shape) == math.prod(inner) and -1 not in inner:
            once = values.slice(0, 1)
            message = f"{listing(binding.columns)} must be the same in every row of a request"
            return Feed(once.unless(~values.equals(once), message).reshape(*shape or (1,)), shape or (1,), False)
        if len(shape) == len(inner) + 1 and all(
            want in (-1, has) for want, has in zip(shape, (-1, *inner), strict=True)
        ):
            return Feed(values, (-1, *inner))
        fixed = tuple(math.prod(inner) if size == -1 and shape[1:].count(-1) == 1 else size for size in shape[1:])
        if shape[:1] == (-1,) and -1 not in (*inner, *fixed) and math.prod(fixed) == math.prod(inner):
            return Feed(values.reshape(-1, *fixed), (-1, *fixed))
        raise SpecError(
            f"the model takes {binding.name} as {list(shape)}, but {listing(binding.columns)} would be {[-1, *inner]}",
            "Stack the right number of columns, or set `pad` to the length that the model takes.",
            key=binding.key,
        )

    def _dtype(self, binding: Binding) -> DType:
        if binding.argument.dtype is not None:
            return binding.argument.dtype
        types = {column.dtype for column in binding.columns.values()}
        if any(dtype.kind == "f" for dtype in types):
            return self.guess.floats
        narrow = self.guess.widen_integers and all(dtype.kind in "iu" for dtype in types)
        return INT64 if narrow or len(types) > 1 else types.pop()

    def _cast(self, binding: Binding, name: str, column: Column, dtype: DType) -> Value:
        source, values, bound = column.dtype, column.values, self.bounds.get(name)
        if dtype.kind == "f" and source != STRING:
            lossy = source.kind == "f" and dtype.itemsize < min(source.itemsize, 4)
            lossy |= bound is not None and bound > 2 ** (np.finfo(dtype).nmant + 1)
        else:
            fits = dtype.kind in "iu" and source.kind in "iu" and bound is not None and bound <= np.iinfo(dtype).max
            lossy = not (fits or source == dtype or (STRING not in (source, dtype) and np.can_cast(source, dtype)))
        if lossy:
            raise SpecError(
                f"the model takes {binding.name} as {type_name(dtype)}, but {name} is {column.type}, "
                "and the cast would lose values",
                "Feed it from another column, or export the model with that type.",
                key=binding.key,
            )
        if dtype.kind == "f" and source.kind != "f":
            if bound is None and source.itemsize > 2:
                rounded = ~values.cast(dtype).cast(source).equals(values)
                message = f"{name} holds an integer that the model's {dtype.name} would round"
                values = values.unless(rounded & ~column.null if column.null else rounded, message)
            return column.computed(values, column.null).as_float(dtype)
        if column.null and dtype != STRING:
            values = values.unless(column.null, f"{name} must not be null, since the model takes it as {dtype.name}")
        return values.cast(dtype)

    def _matrix(self, binding: Binding, name: str, column: Column, dtype: DType) -> tuple[Value, tuple[int, ...]]:
        """One row for each row, and its shape past that axis."""
        values = self._cast(binding, name, column, dtype)
        if column.offsets is None:
            if binding.options.pad:
                raise SpecError(f"{name} is not a list, so it cannot be padded", key=(*binding.key, "pad"))
            return values, column.inner
        shape, alone = binding.argument.shape or (), len(binding.columns) == 1
        declared = math.prod(shape[shape[:1] == (-1,) :]) if alone and len(shape) > 1 else -1
        hinted = binding.argument.traced and column.longest
        width = binding.options.pad or (declared if declared > 0 and not hinted else column.longest)
        starts, lengths = self._window(binding, name, column, width)
        if width is None:
            longest = ragged.scatter(lengths.like([1]), lengths * 0, lengths, "max", 1)
            return ragged.window(values, starts, lengths, longest, blank(dtype)), (-1,)
        return ragged.window(values, starts, lengths, width, blank(dtype)), (width,)

    def _window(self, binding: Binding, name: str, column: Column, width: int | None) -> tuple[Value, Value]:
        """Where each list starts, and how long it is once it fits."""
        offsets = column.offsets or column.rows.count
        starts, lengths, truncate = offsets.slice(0, -1), ragged.lengths(offsets), binding.options.truncate
        if width is None or (column.longest or math.inf) <= width:
            return starts, lengths
        remedy = "set `truncate` to `keep_last` or `keep_first` for that input"
        if truncate is None and column.longest:
            cause = f"the model takes {width} elements of {binding.name}, but {name} has up to {column.longest}"
            raise SpecError(cause, f"To cut it, {remedy}.", key=binding.key)
        if truncate is None:
            return starts, lengths.unless(lengths > width, f"a row of {name} holds at most {width} elements; {remedy}")
        kept = lengths.at_most(width)
        return starts + lengths - kept if truncate == "keep_last" else starts, kept

    def _ragged(self, binding: Binding, name: str, column: Column) -> Feed:
        if column.offsets is None:
            raise SpecError(f"the model takes {binding.name}, but {name} is not a list", key=binding.key)
        width = binding.options.pad or column.longest
        starts, own = self._window(binding, name, column, width)
        stretch = own.graph.constant([True]) if binding.options.pad else self.stretch
        lengths = own.replace(stretch, width) if stretch and width else own
        # With no rows, the model gets one row of filler.
        filler = own.like([width if stretch and width else 1]).slice(self.rows.count)
        starts, own, lengths = starts.append(filler * 0), own.append(filler * 0), lengths.append(filler)
        offsets = ragged.offsets_of(lengths)
        if binding.part == "values":
            dtype, owners = self._dtype(binding), ragged.owners(offsets)
            place = offsets.slice(-1).arange() - offsets.take(owners)
            index = (starts.take(owners) + place).replace(place >= own.take(owners), -1)
            values = self._cast(binding, name, column, dtype).append([blank(dtype)]).take(index)
        else:
            dtype = binding.argument.dtype or (INT64 if self.guess.widen_integers else INT32)
            values = (offsets if binding.part == "offsets" else lengths).cast(dtype)
        upright = len(binding.argument.shape or ()) == 2
        return Feed(values.unsqueeze(1) if upright else values, (-1, 1) if upright else (-1,), batches=False)
