"""Finds every way in which some columns of an input tensor could have been made from the rows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gen_ensemble.data.columns import Array, Scalar
from gen_ensemble.tools.export.features import EncodedColumn, EncodedColumns

# A layout is tried on this many rows first, since nearly all fail there.
_FIRST_ROWS = 8


@dataclass(frozen=True)
class ColumnRun:
    """Adjacent columns of a tensor, or a whole flat one, and the feature that explains them."""

    feature: EncodedColumn
    width: int = 1
    # The part of a list, as the spec names it. It is empty for a column's own values.
    part: str = ""
    # What training added to each code.
    shift: int = 0
    # Each of these is None unless some row shows it.
    side: str | None = None
    pad_value: Scalar | None = None
    truncate: str | None = None
    longest: int | None = None
    # Whether the tensor has the feature's name.
    is_named: bool = False
    # Whether it has one value in every row, which any other constant would explain as well.
    is_doubtful: bool = False

    def __str__(self) -> str:
        name = self.feature.name
        shifted = f"{name} {'+' if self.shift > 0 else '-'} {abs(self.shift)}" if self.shift else name
        text = f"the {self.part} of {shifted}" if self.part else shifted
        if self.side:
            text += f" padded on the {self.side} to {self.width}"
        return f"{text} ({self.truncate})" if self.truncate else text


def equal_cells(observed: Array, values: Array, spread: float = 0.0) -> Array:
    """Floats may differ as they do when computed in another precision. `spread` is how much the feature varies."""
    if values.dtype.kind != "f" or observed.dtype.kind != "f":
        return np.asarray(observed == values)
    rounding = 4 * float(np.finfo(np.float32 if observed.itemsize >= 4 else observed.dtype).eps)
    return np.isclose(observed, values, rtol=rounding, atol=1e-4 * spread, equal_nan=True)


def spread_of(feature: EncodedColumn) -> float:
    values = feature.cells.values
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values[:0]
    # The median is used because one outlier must not make everything else count as equal.
    return float(np.median(np.abs(finite - np.median(finite)))) if len(finite) else 0.0


def is_comparable(observed: Array, feature: EncodedColumn) -> bool:
    return feature.cells.kind in ("O" if observed.dtype.kind == "O" else "biuf")


class _Values:
    """A feature's values, to be compared with a tensor's."""

    def __init__(self, feature: EncodedColumn) -> None:
        cells = feature.cells
        self.feature = feature
        self._spread = spread_of(feature)
        # Training has no null among integers, so such a column reaches a model as floats.
        self._values = (
            np.where(cells.null, np.nan, cells.values) if cells.kind in "biu" and cells.null.any() else cells.values
        )

    def shift(self, observed: Array, index: Array | slice = slice(None)) -> int | None:
        """Returns what was added to the values at `index` to give those observed, or None if that explains nothing."""
        values = self._values[index]
        if values.shape != observed.shape or not is_comparable(observed, self.feature):
            return None
        if values.dtype.kind not in "iu" or not len(values):
            return 0 if equal_cells(observed, values, self._spread).all() else None
        if not np.isfinite(observed[0]) or abs(shift := int(observed[0]) - int(values[0])) > 2**53:
            return None
        return shift if (observed == values.astype(np.int64) + shift).all() else None


def flat_pieces(tensor: Array, features: EncodedColumns) -> Iterator[ColumnRun]:
    """Yields the parts of ragged lists that this whole tensor could be."""
    observed = tensor.ravel()
    if tensor.shape[:1] != observed.shape:
        return
    for feature in features.single:
        if (offsets := feature.cells.offsets) is None:
            continue
        if (shift := _Values(feature).shift(observed)) is not None:
            yield ColumnRun(feature, part="values", shift=shift)
        for part, values in (("offsets", offsets), ("starts", offsets[:-1])):
            if np.array_equal(observed, values):
                yield ColumnRun(feature, part=part)


class InputMatrix:
    """A tensor with a row for each of the rows, and the pieces that can start at each of its columns."""

    def __init__(self, tensor: Array, features: EncodedColumns) -> None:
        self.cells = tensor.reshape(len(tensor), -1)
        self.width = self.cells.shape[1]
        self.is_constant = np.all((self.cells == self.cells[:1]) | (self.cells != self.cells), axis=0)
        self._blocks = [list(map(_Values, block)) for block in features.blocks]
        self._lists = [_Values(feature) for feature in features.single if feature.is_list]
        self._scalars: dict[int, list[ColumnRun]] = defaultdict(list)
        for feature in features.single:
            if not feature.is_list and is_comparable(self.cells, feature):
                self._find_scalar(_Values(feature))

    def _find_scalar(self, values: _Values) -> None:
        head = slice(_FIRST_ROWS)
        for place, observed in enumerate(self.cells.T):
            if values.shift(observed[head], head) is not None and (shift := values.shift(observed)) is not None:
                self._scalars[place].append(ColumnRun(values.feature, shift=shift))

    def runs_at(self, start: int) -> Iterator[Sequence[ColumnRun]]:
        """Yields each explanation of the columns from `start` on. Only a block has several pieces."""
        yield from ([piece] for piece in self._scalars[start])
        for block in self._blocks:
            columns = self.cells.T[start : start + len(block)]
            if len(columns) == len(block) and all(
                candidate.shift(cells) == 0 for candidate, cells in zip(block, columns, strict=True)
            ):
                yield [ColumnRun(candidate.feature) for candidate in block]
        for values in self._lists:
            yield from ([piece] for piece in self._lengths(values.feature, start))
        # Two columns that vary and are each some feature do not begin a list. Skipping them keeps a wide matrix quick.
        if not all(self._scalars[place] and not self.is_constant[place] for place in (start, start + 1)):
            for values in self._lists:
                yield from ([piece] for piece in self._padded_lists(values, start))

    def _lengths(self, feature: EncodedColumn, start: int) -> Iterator[ColumnRun]:
        observed = self.cells[:, start]
        lengths = feature.lengths
        # Any small constant, such as padding, equals the lengths once they are limited to it.
        if self.is_constant[start] and not np.array_equal(observed, lengths):
            return
        if observed.dtype.kind in "iuf" and (observed == np.minimum(lengths, observed.max())).all():
            yield ColumnRun(
                feature, part="lengths", longest=int(observed.max()) if observed.max() < lengths.max() else None
            )

    def _padded_lists(self, values: _Values, start: int) -> Iterator[ColumnRun]:
        lengths = values.feature.lengths
        longest = int(lengths.max())
        varying = np.flatnonzero(~self.is_constant[start:])
        # A list of one element would be any column that happens to equal its first or last.
        narrowest = max(varying[0] + 1 if len(varying) else self.width - start, 1 if longest == 1 else 2)
        found: list[ColumnRun] = []
        for width in range(narrowest, self.width - start + 1):
            sides = ("right", "left") if lengths.min() < width else (None,)
            cuts = ("keep_last", "keep_first") if longest > width else (None,)
            block = self.cells[:, start : start + width]
            for side, truncate in itertools.product(sides, cuts):
                layout = ColumnRun(values.feature, width, side=side, truncate=truncate)
                if any(_laid_out(values, layout, block[:_FIRST_ROWS])):
                    found += _laid_out(values, layout, block)
        # The first columns of a list look like a shorter list, so only the widest of those counts.
        widest = {piece.part: piece.width for piece in found}
        yield from (piece for piece in dict.fromkeys(found) if piece.width >= min(longest, widest[piece.part]))


def _laid_out(values: _Values, layout: ColumnRun, block: Array) -> Iterator[ColumnRun]:
    """Yields what the block is if its first rows' lists are laid out so: their elements, or a mask of them."""
    offsets = np.asarray(values.feature.cells.offsets)[: len(block) + 1, None]
    kept = np.minimum(np.diff(offsets, axis=0), layout.width)
    positions = np.arange(layout.width) - (layout.width - kept if layout.side == "left" else 0)
    present = (positions >= 0) & (positions < kept)
    starts = offsets[1:] - kept if layout.truncate == "keep_last" else offsets[:-1]
    padding = block[~present]
    if (padding == padding[:1]).all() and (
        shift := values.shift(block[present], (starts + positions)[present])
    ) is not None:
        yield replace(layout, shift=shift, pad_value=_plain(padding[:1].tolist()[0]) if len(padding) else None)
    for part, mask in (("mask", present), ("padding", ~present)):
        if layout.side and (block == mask).all():
            yield replace(layout, part=part, truncate=None)


def _plain(value: Scalar) -> Scalar:
    return int(value) if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()) else value
