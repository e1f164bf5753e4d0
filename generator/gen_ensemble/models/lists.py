"""Lists as models take them: padded to a matrix, or flat with offsets, with their lengths and masks."""

from __future__ import annotations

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
    """The elements of each list that the model gets."""

    fit: Fit
    starts: Value
    lengths: Value

    @classmethod
    def of(cls, name: str, column: Column, fit: Fit, key: Key) -> Window:
        assert column.offsets is not None
        starts, lengths, width = column.offsets.slice(0, -1), ragged.lengths(column.offsets), fit.width
        if fit.form == "vector" and width:
            remedy = "set `pad` for that input if shorter ones are meant to be padded"
            lengths = lengths.unless(~lengths.equals(width), f"a row of {name} must hold {width} values; {remedy}")
            return cls(fit, starts, lengths)
        if not fit.may_be_empty:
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
        return cls(fit, starts + lengths - kept if fit.truncate == "keep_last" else starts, kept)

    def never_empty(self, count: Value) -> Window:
        """With no rows, the model gets one list, whose only element is padding."""
        filler = self.lengths.like([1]).slice(count)
        return Window(self.fit, self.starts.append(filler * -1), self.lengths.append(filler))

    def _cells(self, place: Value, starts: Value, lengths: Value, room: Value) -> Value:
        """The element at each place of a list of `room` cells, or -1 for padding."""
        if self.fit.side == "left":
            place = place - (room - lengths)
            return (starts + place).replace(place < 0, -1)
        return (starts + place).replace(place >= lengths, -1)

    def _padded(self, values: Value, index: Value) -> Value:
        pad = self.fit.pad_value
        return values.append([blank(values.dtype) if pad is None else pad]).take(index)

    def _grid(self) -> tuple[Value, Value]:
        """The places of a matrix's row, and how many there are."""
        lengths = self.lengths
        if self.fit.width:
            return lengths.like(list(range(self.fit.width))), lengths.like([self.fit.width])
        longest = ragged.scatter(lengths.like([1]), lengths * 0, lengths, "max", 1)
        return longest.arange(), longest

    def matrix(self, values: Value) -> Value:
        """`[rows, width]`. Without a width, as wide as the longest list."""
        place, room = self._grid()
        return self._padded(values, self._cells(place, self.starts.unsqueeze(1), self.lengths.unsqueeze(1), room))

    def mask(self) -> Value:
        """Which cells of the matrix hold an element."""
        (place, room), lengths = self._grid(), self.lengths.unsqueeze(1)
        return place >= room - lengths if self.fit.side == "left" else place < lengths

    def sizes(self, stretch: Value | None) -> Value:
        """Each list's length. `stretch` says which flat lists are padded to the limit."""
        if self.fit.form == "filled":
            stretch = self.lengths.graph.constant([True])
        if stretch is None or self.fit.width is None or not self.fit.is_flat:
            return self.lengths
        return self.lengths.replace(stretch, self.fit.width)

    def flat(self, values: Value, stretch: Value | None) -> Value:
        sizes = self.sizes(stretch).cast(INT64)
        offsets = ragged.offsets_of(sizes)
        owners = ragged.owners(offsets)
        place = offsets.slice(-1).arange() - offsets.take(owners)
        starts, lengths, room = (one.take(owners) for one in (self.starts, self.lengths, sizes))
        return self._padded(values, self._cells(place, starts, lengths, room))
