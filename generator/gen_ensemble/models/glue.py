"""Emits the nodes that turn columns into a model's input tensors: casts, stacking, padding and ragged lists."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gen_ensemble.codegen.calls import never_empty
from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.request import changed_by_cast
from gen_ensemble.data.columns import BOOL, FLOAT32, FLOAT64, INT32, INT64, STRING, DType, holds, type_name
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.models.binding import Binding
from gen_ensemble.models.gaps import Gaps
from gen_ensemble.models.lists import Window


@dataclass(frozen=True)
class Guess:
    """What to try where a file does not tell an input's type or shape."""

    floats: DType = FLOAT32
    widen_integers: bool = False
    # Columns of these NumPy kinds are fed as `[rows, 1]` rather than `[rows]`.
    two_axis_kinds: str = ""


# The most usual guess comes first.
GUESSES = [
    Guess(floats, widen_integers, two_axis_kinds)
    for floats in (FLOAT32, FLOAT64)
    for widen_integers in (False, True)
    for two_axis_kinds in ("", "f", "fiubO", "iubO")
]


@dataclass(frozen=True)
class Feed:
    """The value that feeds one input of a model, with its shape. A size of -1 varies."""

    value: Value
    shape: tuple[int, ...]
    # Whether its first axis is the rows, so that requests can be joined along it.
    batches: bool = True


@dataclass(frozen=True)
class Glue:
    """Makes the `Feed` of each binding. The build's trial runs and the served graph both use it."""

    rows: RowSpace
    guess: Guess
    # The largest value of each integer column that is known to have one.
    bounds: Mapping[str, int]
    # A mask, `[rows]` or `[1]`, of the rows whose flat lists are padded to their limit.
    pad_to_limit: Value | None = None
    gaps: Gaps = field(default_factory=Gaps)

    def feed(self, binding: Binding) -> Feed:
        shape = binding.argument.shape
        if binding.shared:
            return Feed(binding.shared, shape or (1,), batches=False)
        name, first = next(iter(binding.columns.items()))
        if binding.part:
            return self._list_part(binding, name, first)
        dtype = self._dtype(binding)
        parts = [self._matrix(piece, name, dtype) for piece in binding.pieces for name in piece.columns]
        (values, inner), *others = parts
        if others:
            values = values.append(*(part for part, _ in others), axis=1)
            inner = (-1 if any(-1 in sizes for _, sizes in parts) else sum(sizes[0] for _, sizes in parts),)
        values = never_empty(values, self.rows, None if -1 in inner else inner)
        if shape is None:
            is_one_axis = (
                inner == (1,) and not first.offsets and not others and dtype.kind not in self.guess.two_axis_kinds
            )
            shape = (-1,) if is_one_axis else (-1, *inner)
        elif binding.argument.traced and first.offsets and len(shape) == 2:
            shape = (-1, *inner)
        return self._reshaped(binding, values, inner, shape)

    def _reshaped(self, binding: Binding, values: Value, inner: tuple[int, ...], shape: tuple[int, ...]) -> Feed:
        """Give `values`, whose shape is `[rows, *inner]`, the `shape` that the model takes."""
        if shape[:1] != (-1,) and math.prod(shape) == math.prod(inner) and -1 not in inner:
            # The input has no axis for the rows, so the first row stands for all of them.
            first_row = values.slice(0, 1)
            message = f"{listing(binding.columns)} must be the same in every row of a request"
            checked = first_row.unless(~values.equals(first_row), message)
            return Feed(checked.reshape(*shape or (1,)), shape or (1,), batches=False)
        actual_shape = (-1, *inner)
        same_rank = len(shape) == len(actual_shape)
        if same_rank and all(wanted in (-1, actual) for wanted, actual in zip(shape, actual_shape, strict=True)):
            return Feed(values, actual_shape)
        # The model may take each row's values in another shape, such as `[rows, 2, 3]` for six columns.
        fixed = tuple(math.prod(inner) if size == -1 and shape[1:].count(-1) == 1 else size for size in shape[1:])
        if shape[:1] == (-1,) and -1 not in (*inner, *fixed) and math.prod(fixed) == math.prod(inner):
            return Feed(values.reshape(-1, *fixed), (-1, *fixed))
        raise SpecError(
            f"the model takes {binding.name} as {list(shape)}, but {listing(binding.columns)} would be {[-1, *inner]}",
            "Stack the right number of columns, or set `pad` to the length that the model takes.",
            key=binding.key,
        )

    def _dtype(self, binding: Binding) -> DType:
        """Return the input's type: the one that the model states, or else one that suits its columns."""
        if binding.argument.dtype is not None:
            return binding.argument.dtype
        types = {column.dtype for column in binding.columns.values()}
        if any(dtype.kind == "f" for dtype in types):
            return self.guess.floats
        widen = self.guess.widen_integers and all(dtype.kind in "iu" for dtype in types)
        return INT64 if widen or len(types) > 1 else types.pop()

    def _cast(self, binding: Binding, name: str, column: Column, dtype: DType) -> Value:
        """Cast a column to the model's type.

        The build fails if the types alone show a loss. Where only some values would be lost, their request is refused.
        """
        source_dtype = column.dtype
        if name in binding.lowest_ids:
            column = _without_lower_ids(name, column, binding.lowest_ids[name])
        values = column.values
        bound = self.bounds.get(name)
        if dtype.kind == "f" and source_dtype != STRING:
            lossy = source_dtype.kind == "f" and dtype.itemsize < min(source_dtype.itemsize, 4)
            lossy |= bound is not None and bound > 2 ** (np.finfo(dtype).nmant + 1)
        else:
            fits = dtype.kind in "iu" and source_dtype.kind in "iu" and (bound or 0) <= np.iinfo(dtype).max
            lossy = not (
                fits
                or source_dtype == dtype
                or (STRING not in (source_dtype, dtype) and np.can_cast(source_dtype, dtype))
            )
        if lossy:
            raise SpecError(
                f"the model takes {binding.name} as {type_name(dtype)}, but {name} is {column.type}, "
                "and the cast would lose values",
                "Feed it from another column, or export the model with that type.",
                key=binding.key,
            )
        if dtype.kind == "f" and source_dtype.kind != "f":
            if bound is None and source_dtype.itemsize > 2:
                rounded = ~values.cast(dtype).cast(source_dtype).equals(values)
                message = f"{name} holds an integer that the model's {dtype.name} would round"
                values = values.unless(rounded & ~column.null if column.null else rounded, message)
            return column.computed(values, column.null).as_float(dtype)
        if dtype != STRING and name in binding.supplied:
            values = self.gaps.without_nulls(name, column)
        elif dtype != STRING and column.null:
            values = values.unless(column.null, f"{name} must not be null, since the model takes it as {dtype.name}")
        if name in binding.valid_ids:
            return self.gaps.within(name, values.cast(INT64), binding.valid_ids[name]).cast(dtype)
        if dtype.kind in "iu" and bound is None and not np.can_cast(source_dtype, dtype):
            values = values.unless(changed_by_cast(values, dtype), f"{name} must fit the model's {dtype.name}")
        return values.cast(dtype)

    def _matrix(self, binding: Binding, name: str, dtype: DType) -> tuple[Value, tuple[int, ...]]:
        """Return a column, or a stacked part of one, as a tensor whose first axis is the rows, and its other sizes."""
        column = binding.columns[name]
        if column.offsets is None:
            return self._cast(binding, name, column, dtype), column.inner
        window = self._window(binding, name, column)
        if binding.part == "lengths":
            return window.sizes(None).cast(dtype).unsqueeze(1), (1,)
        if binding.part:
            cells = (window.mask() if binding.part == "mask" else ~window.mask()).cast(dtype)
        else:
            cells = window.matrix(self._elements(binding, name, column, dtype))
        return cells, (window.fit.width or -1,)

    def _window(self, binding: Binding, name: str, column: Column) -> Window:
        excuse = self.gaps.recorder_of_empty(name) if name in binding.supplied else None
        return Window.of(name, column, binding.fits[name], binding.key, excuse)

    def _elements(self, binding: Binding, name: str, column: Column, dtype: DType) -> Value:
        """Return a list's elements in the model's type, after checking that the type can hold the padding too."""
        pad = binding.fits[name].pad_value
        if pad is not None and not holds(dtype, pad):
            cause = f"{pad!r} cannot pad {binding.name}, which the model takes as {type_name(dtype)}"
            raise SpecError(cause, "Choose a value of that type.", key=(*binding.key, "pad_value"))
        return self._cast(binding, name, column, dtype)

    def _list_part(self, binding: Binding, name: str, column: Column) -> Feed:
        """Feed an input that takes one part of a list: its mask, its flat values, its lengths or its offsets."""
        window = self._window(binding, name, column).never_empty(self.rows.count)
        if binding.part in ("mask", "padding"):
            mask = window.mask() if binding.part == "mask" else ~window.mask()
            return Feed(mask.cast(binding.argument.dtype or BOOL), (-1, window.fit.width or -1))
        if binding.part == "values":
            values = window.flat(self._elements(binding, name, column, self._dtype(binding)), self.pad_to_limit)
        else:
            sizes = window.sizes(self.pad_to_limit)
            offsets = ragged.offsets_of(sizes)
            values = {"lengths": sizes, "offsets": offsets, "starts": offsets.slice(0, -1)}[binding.part]
            values = values.cast(binding.argument.dtype or (INT64 if self.guess.widen_integers else INT32))
        batches = binding.part == "lengths" and not window.fit.is_flat
        if len(binding.argument.shape or ()) == 2:
            return Feed(values.unsqueeze(1), (-1, 1), batches)
        return Feed(values, (-1,), batches)


def _without_lower_ids(name: str, column: Column, lowest: int) -> Column:
    is_lower = column.values < lowest
    message = (
        f"an id in {name} is below {lowest}, and the model would count it from the end of its table; "
        "if that is meant, give it the number of that row in `encoders`"
    )
    return replace(column, values=column.values.unless(is_lower & ~column.null if column.null else is_lower, message))
