"""The values of an expression, and pandas' rules for combining them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import BOOL, FLOAT64, INT64, STRING, DType, Scalar
from gen_ensemble.ir.expressions.errors import Invalid

# A column, or a constant, which takes the type of the column beside it.
Term = Column | Scalar
FLOAT16 = np.dtype("float16")
INT8 = np.dtype("int8")


@dataclass(frozen=True)
class Duration:
    nanoseconds: Column


@dataclass(frozen=True, eq=False)
class Zoned(Column):
    """A time that pandas holds with a time zone. None where that zone is not known."""

    zone: str | None = None

    @classmethod
    def of(cls, column: Column, zone: str | None) -> Zoned:
        return replace(cls(**vars(column)), zone=zone)


def column_of(*terms: object) -> Column:
    columns = [term for term in terms if isinstance(term, Column)]
    if not columns or not all(isinstance(term, Column | bool | int | float | str) for term in terms):
        raise Invalid("a column, and otherwise numbers or text, are expected")
    if any(one.offsets is not columns[0].offsets or one.rows.count is not columns[0].rows.count for one in columns):
        raise Invalid("these columns do not line up; a list combines only with itself and constants")
    return columns[0]


def either_null(*terms: Term) -> Value | None:
    mask = None
    for term in terms:
        if isinstance(term, Column) and term.null:
            mask = mask | term.null if mask else term.null
    return mask


def common_type(*terms: Term, signed: bool = False) -> DType:
    """`signed` is for the operators that prefer a signed type when a constant widens an unsigned one."""
    texts = [is_text(term) for term in terms]
    if any(texts):
        if not all(texts):
            raise Invalid("text does not combine with numbers")
        return STRING
    dtype = np.result_type(*[term.dtype for term in terms if isinstance(term, Column)] or [BOOL])
    for term in terms:
        if isinstance(term, int | float) and not isinstance(term, bool):
            dtype = _holding(dtype, term, signed)
    return dtype


def _holding(dtype: DType, constant: float, signed: bool) -> DType:
    """NumPy 1 widens a column just enough to hold a constant. NumPy 2, which NVTabular cannot use, does not."""
    if not -(2**63) <= constant < 2**64 and isinstance(constant, int):
        return FLOAT64
    if isinstance(constant, float) and dtype.kind != "f":
        return FLOAT64
    if dtype == BOOL:
        return INT64 if constant < 2**63 else FLOAT64
    smallest = np.min_scalar_type(constant)
    if smallest.kind == "u" and constant < 2**63 and (dtype.kind == "i" or (signed and smallest > dtype)):
        smallest = np.min_scalar_type(-constant - 1)
    return np.promote_types(dtype, smallest)


def as_value(term: Term, dtype: DType, beside: Column) -> Value:
    if not isinstance(term, Column):
        return beside.values.graph.constant(term, dtype)
    return term.as_float(dtype) if dtype.kind == "f" else term.values.cast(dtype)


def result(beside: Column, values: Value, null: Value | None) -> Column:
    return beside.computed(values, None if values.dtype.kind == "f" else null)


def is_time(term: object) -> bool:
    return isinstance(term, Column) and term.timestamp


def numbers(*terms: Term, signed: bool = False) -> tuple[Column, DType]:
    column = column_of(*terms)
    dtype = common_type(*terms, signed=signed)
    if dtype == STRING or any(map(is_time, terms)):
        raise Invalid("numbers are expected, not text or times")
    return column, dtype


def arithmetic(kind: str, *terms: Term) -> Column:
    """Booleans stay booleans, so + is `or` and * is `and`. pandas has no - for them; here it counts."""
    column, dtype = numbers(*terms)
    if dtype == BOOL and kind == "Sub":
        dtype = INT64
    left, right = (as_value(term, dtype, column) for term in terms)
    return result(column, left.wide.op(kind, right.wide).cast(dtype), either_null(*terms))


def real(compute: Callable[..., Value], *terms: Term) -> Column:
    """Computed in float64, whose kernels do not round by position, and returned in NumPy's type."""
    column, dtype = numbers(*terms)
    dtype = dtype if dtype.kind == "f" else FLOAT64
    return column.computed(compute(*(as_value(term, dtype, column).cast(FLOAT64) for term in terms)).cast(dtype))


def ufunc(compute: Callable[[Value], Value], term: Term) -> Column:
    """NumPy computes these in the narrowest float that holds the column, which is float16 for a byte."""
    return real(compute, cast(term, np.promote_types(numbers(term)[1], FLOAT16)))


def _divide_whole(left: Term, right: Term) -> tuple[Value, Value]:
    """The exact quotient and remainder of integers. A divisor of 0, or of -1, could kill the server."""
    a, b = (as_value(term, INT64, column_of(left, right)) for term in (left, right))
    safe = b.replace(b.equals(0) | b.equals(-1), 1)
    rest = a.op("Mod", safe)
    return (a - rest).op("Div", safe).replace(b.equals(-1), a * -1), rest


def floor_divide(left: Term, right: Term) -> Column:
    """Integers give float64 unless the divisor is a positive constant, as they do in pandas once it is 0."""
    column, dtype = numbers(left, right, signed=True)
    if dtype.kind != "f" and type(right) is int and right > 0:
        values = column.values.cast(dtype)
        return result(
            column, (values - values % right).wide.op("Div", values.like(right).wide).cast(dtype), column.null
        )
    if np.can_cast(dtype, INT64):
        quotient = _divide_whole(left, right)[0].cast(FLOAT64)
        return real(lambda a, b: quotient.replace(b.equals(0) | (a + b).is_nan(), a / b), left, right)
    return real(_floored, left, right)


def _floored(left: Value, right: Value) -> Value:
    """As NumPy does it, since the rounded quotient's floor can be one too high."""
    rest = _remainder(left, right)
    quotient = ((left - rest) / right).op("Round").replace(rest.op("Abs").equals(math.inf), -1)
    return quotient.replace(right.equals(0), left / right)


def _remainder(left: Value, right: Value) -> Value:
    rest = left.op("Mod", right, fmod=1)
    return rest.replace(~rest.equals(0) & ~(rest < 0).equals(right < 0), rest + right)


def modulo(left: Term, right: Term) -> Column:
    column, dtype = numbers(left, right, signed=True)
    if dtype.kind != "f" and type(right) is int and right > 0:
        return result(column, column.values.cast(dtype) % right, column.null)
    if np.can_cast(dtype, INT64):
        rest = _divide_whole(left, right)[1]
        if common_type(right) == BOOL:  # pandas does not take False for a zero
            return result(column, rest.cast(INT8 if dtype == BOOL else dtype), either_null(left, right))
        return real(lambda a, b: rest.cast(FLOAT64).replace(b.equals(0) | (a + b).is_nan(), math.nan), left, right)
    return real(_remainder, left, right)


def power(base: Term, exponent: Term) -> Column:
    column, dtype = numbers(base, exponent, signed=True)
    if exponent == 2 and column.dtype == BOOL:  # NumPy squares instead
        return cast(column, INT8)
    if dtype.kind == "f" or type(exponent) is not int or not 0 < exponent <= 64:
        return real(lambda a, b: a.op("Pow", b), base, exponent)
    column = base = cast(column, dtype)
    for _ in range(exponent - 1):
        column = arithmetic("Mul", column, base)
    return column


def compare(test: Callable[[Value, Value], Value], *terms: Term) -> Column:
    """False wherever either side is null."""
    column = column_of(*terms)
    dtype = common_type(*terms)
    if len(set(map(is_time, terms))) > 1:
        raise Invalid("a time compares only with a time")
    if dtype == STRING and test is not Value.equals:
        raise Invalid("text can be compared only for equality")
    values = test(*(as_value(term, dtype, column) for term in terms))
    null = either_null(*terms)
    return column.computed(values & ~null if null else values)


def truth(term: Term) -> Value:
    column = column_of(term)
    if column.dtype != BOOL:
        raise Invalid(f"a condition is expected, not {column.type}; with & and |, put each comparison in brackets")
    return column.values & ~column.null if column.null else column.values


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_text(term: object) -> bool:
    return isinstance(term, str) or (isinstance(term, Column) and term.dtype == STRING)


def same_kind(column: Column, values: Value, null: Value | None) -> Column:
    """New values that are times, and have a zone, if the column's do."""
    made = replace(column.computed(values, null), timestamp=column.timestamp)
    return Zoned.of(made, column.zone) if isinstance(column, Zoned) else made


def spread(value: Scalar, beside: Column, dtype: DType | None = None) -> Column:
    """A constant in each of a column's cells."""
    constant = beside.values.graph.constant(value, common_type(value) if dtype is None else dtype)
    return beside.computed(constant.op("Expand", beside.values.op("Shape", dtype=INT64)))


def nulled(column: Column, mask: Value) -> Column:
    if column.dtype.kind == "f":
        return column.computed(column.values.replace(mask, math.nan))
    return same_kind(column, column.values, mask | column.null if column.null else mask)


def where(condition: Term, then: Term | None, otherwise: Term | None) -> Column:
    """None is null in the other side's type. So is NaN, but it makes floats of conditions and widens integers."""
    if then is None or otherwise is None or is_missing(then) or is_missing(otherwise):
        return _or_null(condition, then, otherwise)
    return _either(condition, then, otherwise)


def _or_null(condition: Term, then: Term | None, otherwise: Term | None) -> Column:
    kept, mask = (otherwise, truth(condition)) if is_missing(then) else (then, ~truth(condition))
    kept = math.nan if kept is None else kept
    beside = column_of(condition, kept)
    column = kept if isinstance(kept, Column) else spread(kept, beside)
    if then is not None and otherwise is not None and column.dtype != beside_nan(column.dtype):
        column = cast(column, beside_nan(column.dtype))
    return nulled(column, mask)


def beside_nan(dtype: DType) -> DType:
    """Where pandas turns integers into floats to hold NaN, int64 does not wrap around either, and it stays exact."""
    if dtype == BOOL:
        return FLOAT64
    return INT64 if dtype.kind in "iu" and dtype.itemsize < 8 else dtype


def _either(condition: Term, then: Term, otherwise: Term) -> Column:
    column = column_of(condition, then, otherwise)
    dtype = common_type(then, otherwise)
    mask = truth(condition)
    values = as_value(otherwise, dtype, column).replace(mask, as_value(then, dtype, column))
    nulls = [
        term.null & side for term, side in ((then, mask), (otherwise, ~mask)) if isinstance(term, Column) and term.null
    ]
    timestamp = is_time(then) or is_time(otherwise)
    chosen = replace(result(column, values, nulls[0] | nulls[-1] if nulls else None), timestamp=timestamp)
    zones = {term.zone for term in (then, otherwise) if isinstance(term, Zoned)}
    return Zoned.of(chosen, zones.pop() if len(zones) == 1 else None) if zones else chosen


def is_null(term: Term) -> Column:
    column = column_of(term)
    return column.computed(column.nulls or ~column.values.equals(column.values))


def cast(term: Term, dtype: DType) -> Column:
    column = column_of(term)
    if dtype == STRING and column.dtype.kind in "iuO" and not column.timestamp:
        return column.computed(column.values.cast(STRING), column.null)
    if STRING in (dtype, column.dtype):
        raise Invalid(f"{column.type} cannot be cast to {'text' if dtype == STRING else dtype.name}")
    if dtype.kind == "f" or dtype == BOOL:
        return column.computed(column.as_float(dtype) if dtype != BOOL else ~column.as_float().equals(0))
    values = column.values
    nulls = column.nulls
    if column.dtype.kind == "f":
        nulls = ~(values.op("Abs") < math.inf)
        values = values.replace(nulls, 0).cast(INT64)
    return column.computed(values.cast(dtype), nulls)
