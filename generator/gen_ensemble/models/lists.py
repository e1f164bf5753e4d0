"""Emits a list column as models take it: padded to a matrix, or flat with offsets, and with its lengths and mask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.data.columns import INT64, Scalar, blank
from gen_ensemble.errors import Key, SpecError


@dataclass(frozen=True)
class Fit:
    """How a list is made to fit a model. Every tensor that describes the list follows the same one."""

    # The most elements that the model gets.
    width: int | None = None
    truncate: Literal["keep_last", "keep_first"] | None = None
    # `matrix` is padded, `flat` is not, and `filled` is flat but padded too. A `vector` must have just `width`.
    form: Literal["matrix", "flat", "filled", "vector"] = "matrix"
    side: Literal["left", "right"] = "right"
    pad_value: Scalar | None = None
    may_be_empty: bool = True

    @property
    def is_flat(self) -> bool:
        return self.form in ("flat", "filled")


@dataclass(frozen=True)
class Window:
    """The range of each row's list that the model gets, after any truncation."""

    fit: Fit
    starts: Value
    lengths: Value

    @classmethod
    def of(cls, name: str, column: Column, fit: Fit, key: Key, excuse: Callable[[Value], None] | None = None) -> Window:
        """Apply a fit to a list column. A request whose list cannot be made to fit is refused.

        With `excuse`, an empty list that does not fit is padded instead, and that function is told which rows had one.
        """
        assert column.offsets is not None
        starts = column.offsets.slice(0, -1)
        lengths = ragged.lengths(column.offsets)
        width = fit.width
        is_empty = lengths.equals(0)
        if excuse and (fit.form == "vector" or not fit.may_be_empty):
            excuse(is_empty)
        if fit.form == "vector" and width:
            remedy = "set `pad` for that input if shorter ones are meant to be padded"
            fits = lengths.equals(width) | is_empty if excuse else lengths.equals(width)
            return cls(fit, starts, lengths.unless(~fits, f"a row of {name} must hold {width} values; {remedy}"))
        if not fit.may_be_empty and excuse:
            # The index -1 is that of the padding.
            starts = starts.replace(is_empty, -1)
            lengths = lengths.replace(is_empty, 1)
        elif not fit.may_be_empty:
            lengths = lengths.unless(lengths < 1, f"a row of {name} must not be empty, since the model fails on that")
        if width is None or (column.longest is not None and column.longest <= width):
            return cls(fit, starts, lengths)
        remedy = "set `truncate` to `keep_last` or `keep_first` for that input"
        if fit.truncate is None and column.longest:
            cause = f"the model takes {width} elements of {key[-1]}, but {name} has up to {column.longest}"
            raise SpecError(cause, f"To cut it, {remedy}.", key=key)
        if fit.truncate is None:
            message = (
                f"a row of {name} holds at most {width} elements; raise `pad` if the model takes more, or {remedy}"
            )
            return cls(fit, starts, lengths.unless(lengths > width, message))
        kept = lengths.at_most(width)
        if fit.truncate == "keep_last":
            starts = starts + lengths - kept
        return cls(fit, starts, kept)

    def never_empty(self, count: Value) -> Window:
        """Add one list, whose only element is padding, if the number of rows `count` is zero."""
        filler = self.lengths.like([1]).slice(count)
        return Window(self.fit, self.starts.append(filler * -1), self.lengths.append(filler))

    def _element_indices(self, position: Value, starts: Value, lengths: Value, width: Value) -> Value:
        """Return the index of the element at each position of a list that is padded to `width`, or -1 for padding."""
        if self.fit.side == "left":
            position = position - (width - lengths)
            return (starts + position).replace(position < 0, -1)
        return (starts + position).replace(position >= lengths, -1)

    def _padded(self, values: Value, index: Value) -> Value:
        pad = self.fit.pad_value
        return values.append([blank(values.dtype) if pad is None else pad]).take(index)

    def _row_positions(self) -> tuple[Value, Value]:
        """Return the positions in one row of the padded matrix, and the matrix's width."""
        lengths = self.lengths
        if self.fit.width:
            return lengths.like(list(range(self.fit.width))), lengths.like([self.fit.width])
        longest = ragged.scatter(lengths.like([1]), lengths * 0, lengths, "max", 1)
        return longest.arange(), longest

    def matrix(self, values: Value) -> Value:
        """Return the lists as a padded `[rows, width]` matrix.

        Without a set width, it is as wide as the longest list.
        """
        positions, width = self._row_positions()
        return self._padded(
            values, self._element_indices(positions, self.starts.unsqueeze(1), self.lengths.unsqueeze(1), width)
        )

    def mask(self) -> Value:
        """Return which cells of the padded matrix hold an element."""
        positions, width = self._row_positions()
        lengths = self.lengths.unsqueeze(1)
        return positions >= width - lengths if self.fit.side == "left" else positions < lengths

    def sizes(self, pad_to_limit: Value | None) -> Value:
        """Return each list's length as the model sees it. `pad_to_limit` marks the flat lists that are padded."""
        if self.fit.form == "vector" and self.fit.width:  # An empty one that was excused is all padding.
            return self.lengths.at_least(self.fit.width)
        if self.fit.form == "filled":
            pad_to_limit = self.lengths.graph.constant([True])
        if pad_to_limit is None or self.fit.width is None or not self.fit.is_flat:
            return self.lengths
        return self.lengths.replace(pad_to_limit, self.fit.width)

    def flat(self, values: Value, pad_to_limit: Value | None) -> Value:
        """Return the elements of all the lists in one 1-D tensor, with any padding that `sizes` counts."""
        sizes = self.sizes(pad_to_limit).cast(INT64)
        offsets = ragged.offsets_of(sizes)
        owners = ragged.owners(offsets)
        positions = offsets.slice(-1).arange() - offsets.take(owners)
        starts, lengths, widths = (by_row.take(owners) for by_row in (self.starts, self.lengths, sizes))
        return self._padded(values, self._element_indices(positions, starts, lengths, widths))
