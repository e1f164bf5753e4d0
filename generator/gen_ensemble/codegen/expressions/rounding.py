"""The two ways to round: NumPy's, which scales first, and Python's, which is exact."""

from __future__ import annotations

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.terms import Term, real
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import BOOL, FLOAT64, INT64
from gen_ensemble.ir.expressions.errors import Invalid


def _check(decimals: object) -> None:
    if type(decimals) is not int or not -15 <= decimals <= 15:
        raise Invalid("the decimals must be a whole number from -15 to 15")


def scaled(term: Term, decimals: int = 0) -> Column:
    _check(decimals)
    (column, dtype) = terms.numbers(term)
    scale = 10 ** abs(decimals)
    if dtype == BOOL:
        return terms.cast(term, terms.FLOAT16) if decimals >= 0 else scaled(terms.cast(term, terms.FLOAT16), decimals)
    if decimals < 0:
        whole = real(lambda x: x.op("Round"), real(Value.__truediv__, column, float(scale)))
        return terms.cast(terms.arithmetic("Mul", whole, float(scale)), dtype)
    if dtype.kind != "f":
        return column
    return real(lambda x: x.op("Round") / scale, terms.arithmetic("Mul", term, scale))


def _halves(x: Value) -> tuple[Value, Value]:
    """Two floats of 26 bits that add up to it, so that their products are exact."""
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _exactly(x: Value, decimals: int) -> Value:
    size = x.op("Abs")
    scale = x.like(10 ** abs(decimals))
    if decimals >= 0:
        moved = size * scale
        (a, b) = _halves(size)
        (c, d) = _halves(scale)
        lost = a * c - moved + a * d + b * c + b * d
    else:
        moved = size / scale
        lost = size.op("Mod", scale, fmod=1) - scale / 2
    # Scaling misleads only where it lands on a half. There, what it lost decides.
    below = moved.op("Floor")
    misled = (moved - below).equals(0.5) & ~lost.equals(0)
    whole = moved.op("Round").replace(misled, below + (lost > 0).cast(FLOAT64))
    rounded = (whole / scale if decimals >= 0 else whole * scale).replace(moved >= 2.0**53, size)
    return rounded * x.like(1).replace(x < 0, -1)


def decimal(term: Term, decimals: int) -> Column:
    _check(decimals)
    column, dtype = terms.numbers(term)
    if dtype.kind == "f":
        return column.computed(_exactly(column.as_float(), decimals))
    if decimals >= 0:
        return terms.cast(column, INT64) if dtype == BOOL else column
    if dtype.name == "uint64":
        raise Invalid("uint64 cannot be rounded to tens; cast it to int64 first")
    values = column.values.cast(INT64)
    step = 10**-decimals
    rest = values % step
    up = (rest > step // 2) | (values % (2 * step)).equals(step + step // 2)
    rounded = values - rest + up.cast(INT64) * step
    wrapped = column.computed((up & (rounded < values)) | (~up & (rounded > values)), column.null)
    return column.computed(rounded.unless(terms.truth(wrapped), "a rounded number is beyond int64"), column.null)
