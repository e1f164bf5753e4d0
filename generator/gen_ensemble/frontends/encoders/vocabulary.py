"""A vocabulary: which code each known value has."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import FLOAT32, Array, TypeHint
from gen_ensemble.errors import Key, SpecError, listing

# A vocabulary of numbers may have a few tokens such as `[PAD]`, which no request could send.
_MOST_TOKENS = 8
_WHOLE_NUMBER = r"^(0|-?[1-9][0-9]{0,17})$"
_TYPES = {pa.large_string(): "string", pa.int64(): "int64", pa.float64(): "float64", pa.bool_(): "bool"}


@dataclass(frozen=True)
class Vocabulary:
    # They are distinct, have no null, and are in the order of their codes.
    values: pa.Array
    codes: Array
    # The number of rows that an embedding table needs for it.
    size: int
    # Where the spec names the file.
    spec_key: Key
    # A fitted encoder may have a code for nulls, as scikit-learn's do.
    null_code: int | None = None
    # Whether the file can only hold text, so that `7` may be a number.
    is_untyped: bool = False

    @property
    def type(self) -> str:
        return _TYPES[self.values.type]

    @property
    def keys(self) -> Array:
        keys = np.asarray(self.values.to_numpy(zero_copy_only=False))
        return keys.astype(FLOAT32) if keys.dtype.kind == "f" and _came_from_float32(keys) else keys

    @property
    def is_consecutive(self) -> bool:
        return bool(np.all(np.diff(self.codes) == 1))

    def column_type(self, shown: TypeHint) -> str:
        """Returns the type in which to send a column of these values. `shown` is its type in a table or the sample."""
        if shown.type == "string" and (self.type == "string" or not shown.guessed):
            return "string"
        if self.type != "string":
            return self.type
        if shown.type and (self.is_untyped or not shown.guessed):
            # pandas reads a column of whole numbers as floats if it has a null.
            for kind in ("bool",) if shown.type == "bool" else ("int64", shown.type):
                with contextlib.suppress(SpecError):
                    return self.for_column("", kind).type
        return "int64" if self.is_untyped and self._whole_numbers().all() else "string"

    def for_column(self, name: str, kind: str) -> Vocabulary:
        """Returns the vocabulary with values that a column of this type can be compared with."""
        if kind != "timestamp" and (kind == "string") == (self.type == "string"):
            return self
        if kind == "string" and self.type == "int64":
            return replace(self, values=self.values.cast(pa.large_string()))
        if self.type == "string" and "int" in kind:
            is_number = self._whole_numbers()
            if (~is_number).sum() <= min(_MOST_TOKENS, is_number.sum()):
                numbers = self.values.filter(pa.array(is_number)).cast(pa.int64())
                return replace(self, values=numbers, codes=self.codes[is_number])
        elif self.type == "string" and (kind == "bool" or kind.startswith("float")):
            with contextlib.suppress(pa.ArrowInvalid):
                values = self.values.cast(pa.bool_() if kind == "bool" else pa.float64())
                if len(values.unique()) == len(values):
                    return replace(self, values=values)
        raise SpecError(
            f"{name} is {kind}, but this vocabulary has values such as {listing(map(repr, self.keys[-3:].tolist()))}",
            f"Check that this is its vocabulary, or send it as {self.type}: `inputs: {{{name!r}: {{dtype: ...}}}}`.",
            key=self.spec_key,
        )

    def _whole_numbers(self) -> Array:
        return np.asarray(pc.match_substring_regex(self.values, _WHOLE_NUMBER))


def _came_from_float32(keys: Array) -> bool:
    """JSON writes the float32 0.1 as 0.10000000149011612, which no float64 0.1 would match."""
    with np.errstate(over="ignore"):
        narrow = keys.astype(FLOAT32)
    fractions = narrow[narrow != np.round(narrow)]
    return bool(np.array_equal(narrow, keys) and (fractions.astype(str).astype(float) != fractions).any())
