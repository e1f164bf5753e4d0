"""Implements the two ways to round: NumPy's, which scales the number first, and Python's, which is exact."""

from __future__ import annotations

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.terms import Term, real
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import BOOL, FLOAT64, INT64
from gen_ensemble.ir.expressions.errors import Invalid


def _check_decimals(decimals: object) -> None:
    if type(decimals) is not int or not -15 <= decimals <= 15:
        raise Invalid("the decimals must be a whole number from -15 to 15")


def round_like_numpy(term: Term, decimals: int = 0) -> Column:
    """Round as NumPy does: scale by a power of ten, round to a whole number, and scale back."""
    _check_decimals(decimals)
    column, dtype = terms.numbers(term)
    scale = 10 ** abs(decimals)
    if dtype == BOOL:
        return (
            terms.cast(term, terms.FLOAT16)
            if decimals >= 0
            else round_like_numpy(terms.cast(term, terms.FLOAT16), decimals)
        )
    if decimals < 0:
        whole = real(lambda x: x.op("Round"), real(Value.__truediv__, column, float(scale)))
        return terms.cast(terms.arithmetic("Mul", whole, float(scale)), dtype)
    if dtype.kind != "f":
        return column
    return real(lambda x: x.op("Round") / scale, terms.arithmetic("Mul", term, scale))


def _halves(x: Value) -> tuple[Value, Value]:
    """Split a float into two floats of 26 bits that add up to it, so that their products are exact."""
    shifted = x * (2.0**27 + 1)
    high = shifted - (shifted - x)
    return high, x - high


def _round_exactly(x: Value, decimals: int) -> Value:
    """Round floats by their exact decimal value."""
    magnitude = x.op("Abs")
    scale = x.like(10 ** abs(decimals))
    if decimals >= 0:
        scaled_value = magnitude * scale
        value_high, value_low = _halves(magnitude)
        scale_high, scale_low = _halves(scale)
        # This is exactly what the product lost to rounding. The order of the terms matters.
        error = value_high * scale_high - scaled_value + value_high * scale_low
        error = error + value_low * scale_high + value_low * scale_low
    else:
        scaled_value = magnitude / scale
        error = magnitude.op("Mod", scale, fmod=1) - scale / 2
    # Scaling can mislead only where it lands on a half. There, the sign of its error decides.
    below = scaled_value.op("Floor")
    is_false_tie = (scaled_value - below).equals(0.5) & ~error.equals(0)
    whole = scaled_value.op("Round").replace(is_false_tie, below + (error > 0).cast(FLOAT64))
    rounded = (whole / scale if decimals >= 0 else whole * scale).replace(scaled_value >= 2.0**53, magnitude)
    return rounded * x.like(1).replace(x < 0, -1)


def round_like_python(term: Term, decimals: int) -> Column:
    """Round as Python's `round` does, with ties going to the even digit."""
    _check_decimals(decimals)
    column, dtype = terms.numbers(term)
    if dtype.kind == "f":
        return column.computed(_round_exactly(column.as_float(), decimals))
    if decimals >= 0:
        return terms.cast(column, INT64) if dtype == BOOL else column
    if dtype.name == "uint64":
        raise Invalid("uint64 cannot be rounded to tens; cast it to int64 first")
    values = column.values.cast(INT64)
    step = 10**-decimals
    remainder = values % step
    rounds_up = (remainder > step // 2) | (values % (2 * step)).equals(step + step // 2)
    rounded = values - remainder + rounds_up.cast(INT64) * step
    wrapped = column.computed((rounds_up & (rounded < values)) | (~rounds_up & (rounded > values)), column.null)
    return column.computed(rounded.unless(terms.truth(wrapped), "a rounded number is beyond int64"), column.null)
