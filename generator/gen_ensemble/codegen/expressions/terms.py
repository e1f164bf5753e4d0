"""Defines the values of an expression, and pandas' rules for their types and nulls when they are combined."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import BOOL, FLOAT64, INT64, STRING, DType, Scalar
from gen_ensemble.ir.expressions.errors import Invalid

# A term is a column or a constant. A constant takes the type of the column that it is combined with.
Term = Column | Scalar
FLOAT16 = np.dtype("float16")
INT8 = np.dtype("int8")


@dataclass(frozen=True)
class Duration:
    """A column of durations, such as the difference of two times."""

    nanoseconds: Column


@dataclass(frozen=True, eq=False)
class Zoned(Column):
    """A time that pandas holds with a time zone. `zone` is None if that zone is not known."""

    zone: str | None = None

    @classmethod
    def of(cls, column: Column, zone: str | None) -> Zoned:
        return replace(cls(**vars(column)), zone=zone)


def column_of(*terms: object) -> Column:
    """Return the first column among the terms, after checking that all their columns line up cell by cell."""
    columns = [term for term in terms if isinstance(term, Column)]
    if not columns or not all(isinstance(term, Column | bool | int | float | str) for term in terms):
        raise Invalid("a column, and otherwise numbers or text, are expected")
    if any(
        column.offsets is not columns[0].offsets or column.rows.count is not columns[0].rows.count for column in columns
    ):
        raise Invalid("these columns do not line up; a list combines only with itself and constants")
    return columns[0]


def either_null(*terms: Term) -> Value | None:
    """Return the mask of the cells in which any term is null, or None if no term has a null mask."""
    mask = None
    for term in terms:
        if isinstance(term, Column) and term.null:
            mask = mask | term.null if mask else term.null
    return mask


def common_type(*terms: Term, signed: bool = False) -> DType:
    """Return the type in which pandas combines the terms.

    `signed` is for the operators that prefer a signed type when a constant widens an unsigned one.
    """
    texts = [is_text(term) for term in terms]
    if any(texts):
        if not all(texts):
            raise Invalid("text does not combine with numbers")
        return STRING
    dtype = np.result_type(*[term.dtype for term in terms if isinstance(term, Column)] or [BOOL])
    for term in terms:
        if isinstance(term, int | float) and not isinstance(term, bool):
            dtype = _widen_for(dtype, term, signed)
    return dtype


def _widen_for(dtype: DType, constant: float, signed: bool) -> DType:
    """Return the type to which NumPy 1 widens a column so that it can hold a constant.

    NumPy 2 does not widen, but NVTabular cannot use it.
    """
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
    """Return a term as a value of this type. A constant is added to the graph of the column `beside`."""
    if not isinstance(term, Column):
        return beside.values.graph.constant(term, dtype)
    return term.as_float(dtype) if dtype.kind == "f" else term.values.cast(dtype)


def result(beside: Column, values: Value, null: Value | None) -> Column:
    """Make a column in the rows of `beside`. A float column needs no null mask, because NaN marks its nulls."""
    return beside.computed(values, None if values.dtype.kind == "f" else null)


def is_time(term: object) -> bool:
    return isinstance(term, Column) and term.timestamp


def numbers(*terms: Term, signed: bool = False) -> tuple[Column, DType]:
    """Check that the terms are numbers, and return their first column and their common type."""
    column = column_of(*terms)
    dtype = common_type(*terms, signed=signed)
    if dtype == STRING or any(map(is_time, terms)):
        raise Invalid("numbers are expected, not text or times")
    return column, dtype


def arithmetic(kind: str, *terms: Term) -> Column:
    """Apply the ONNX operator `kind` to two terms.

    Booleans stay booleans, so `+` means `or` and `*` means `and`. pandas cannot subtract them; here they become
    integers.
    """
    column, dtype = numbers(*terms)
    if dtype == BOOL and kind == "Sub":
        dtype = INT64
    left, right = (as_value(term, dtype, column) for term in terms)
    return result(column, left.wide.op(kind, right.wide).cast(dtype), either_null(*terms))


def real(compute: Callable[..., Value], *terms: Term) -> Column:
    """Compute in float64, and return the result in NumPy's type.

    Unlike the float32 kernels, the float64 ones round the same way at every position in a batch.
    """
    column, dtype = numbers(*terms)
    dtype = dtype if dtype.kind == "f" else FLOAT64
    return column.computed(compute(*(as_value(term, dtype, column).cast(FLOAT64) for term in terms)).cast(dtype))


def ufunc(compute: Callable[[Value], Value], term: Term) -> Column:
    """Apply a function as NumPy does: in the narrowest float that holds the column, which is float16 for a byte."""
    return real(compute, cast(term, np.promote_types(numbers(term)[1], FLOAT16)))


def _divide_whole(left: Term, right: Term) -> tuple[Value, Value]:
    """Return the exact quotient and remainder of integers.

    A divisor of 0 or -1 is replaced before dividing, because it could kill the server.
    """
    dividend, divisor = (as_value(term, INT64, column_of(left, right)) for term in (left, right))
    safe_divisor = divisor.replace(divisor.equals(0) | divisor.equals(-1), 1)
    remainder = dividend.op("Mod", safe_divisor)
    return (dividend - remainder).op("Div", safe_divisor).replace(divisor.equals(-1), dividend * -1), remainder


def floor_divide(left: Term, right: Term) -> Column:
    """Compute `left // right`.

    Integers give float64, as they do in pandas once a divisor is 0, unless the divisor is a positive constant.
    """
    column, dtype = numbers(left, right, signed=True)
    if dtype.kind != "f" and type(right) is int and right > 0:
        values = column.values.cast(dtype)
        floored = (values - values % right).wide.op("Div", values.like(right).wide)
        return result(column, floored.cast(dtype), column.null)
    if np.can_cast(dtype, INT64):
        quotient = _divide_whole(left, right)[0].cast(FLOAT64)
        return real(lambda a, b: quotient.replace(b.equals(0) | (a + b).is_nan(), a / b), left, right)
    return real(_floor_divide_floats, left, right)


def _floor_divide_floats(left: Value, right: Value) -> Value:
    """Floor-divide floats as NumPy does, since the floor of the rounded quotient can be one too high."""
    remainder = _remainder(left, right)
    quotient = ((left - remainder) / right).op("Round").replace(remainder.op("Abs").equals(math.inf), -1)
    return quotient.replace(right.equals(0), left / right)


def _remainder(left: Value, right: Value) -> Value:
    """Return the remainder of floats with the divisor's sign, as Python does."""
    remainder = left.op("Mod", right, fmod=1)
    return remainder.replace(~remainder.equals(0) & ~(remainder < 0).equals(right < 0), remainder + right)


def modulo(left: Term, right: Term) -> Column:
    column, dtype = numbers(left, right, signed=True)
    if dtype.kind != "f" and type(right) is int and right > 0:
        return result(column, column.values.cast(dtype) % right, column.null)
    if np.can_cast(dtype, INT64):
        remainder = _divide_whole(left, right)[1]
        # pandas does not treat a divisor of False as a zero.
        if common_type(right) == BOOL:
            return result(column, remainder.cast(INT8 if dtype == BOOL else dtype), either_null(left, right))
        return real(lambda a, b: remainder.cast(FLOAT64).replace(b.equals(0) | (a + b).is_nan(), math.nan), left, right)
    return real(_remainder, left, right)


def power(base: Term, exponent: Term) -> Column:
    column, dtype = numbers(base, exponent, signed=True)
    # NumPy squares in this case, which gives int8 for booleans.
    if exponent == 2 and column.dtype == BOOL:
        return cast(column, INT8)
    if dtype.kind == "f" or type(exponent) is not int or not 0 < exponent <= 64:
        return real(lambda a, b: a.op("Pow", b), base, exponent)
    base = cast(column, dtype)
    column = base
    for _ in range(exponent - 1):
        column = arithmetic("Mul", column, base)
    return column


def compare(test: Callable[[Value, Value], Value], *terms: Term) -> Column:
    """Compare two terms. The result is false wherever either side is null."""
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
    """Return the values of a condition, in which a null counts as false."""
    column = column_of(term)
    if column.dtype != BOOL:
        raise Invalid(f"a condition is expected, not {column.type}; with & and |, put each comparison in brackets")
    return column.values & ~column.null if column.null else column.values


def is_missing(value: object) -> bool:
    """Return whether a constant is None or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_text(term: object) -> bool:
    return isinstance(term, str) or (isinstance(term, Column) and term.dtype == STRING)


def same_kind(column: Column, values: Value, null: Value | None) -> Column:
    """Make a column of new values that are times, and have a zone, if those of `column` do."""
    new_column = replace(column.computed(values, null), timestamp=column.timestamp)
    return Zoned.of(new_column, column.zone) if isinstance(column, Zoned) else new_column


def broadcast(value: Scalar, beside: Column, dtype: DType | None = None) -> Column:
    """Repeat a constant in each of a column's cells."""
    constant = beside.values.graph.constant(value, common_type(value) if dtype is None else dtype)
    return beside.computed(constant.op("Expand", beside.values.op("Shape", dtype=INT64)))


def with_nulls(column: Column, mask: Value) -> Column:
    """Return the column with nulls wherever `mask` holds."""
    if column.dtype.kind == "f":
        return column.computed(column.values.replace(mask, math.nan))
    return same_kind(column, column.values, mask | column.null if column.null else mask)


def where(condition: Term, then: Term | None, otherwise: Term | None) -> Column:
    """Choose between two terms in each cell.

    None gives a null in the other side's type. So does NaN, but it also turns booleans into floats and widens integers.
    """
    if then is None or otherwise is None or is_missing(then) or is_missing(otherwise):
        return _where_or_null(condition, then, otherwise)
    return _where_values(condition, then, otherwise)


def _where_or_null(condition: Term, then: Term | None, otherwise: Term | None) -> Column:
    """Implement `where` for the case in which one side is None or NaN."""
    if is_missing(then):
        kept = otherwise
        mask = truth(condition)
    else:
        kept = then
        mask = ~truth(condition)
    kept = math.nan if kept is None else kept
    beside = column_of(condition, kept)
    column = kept if isinstance(kept, Column) else broadcast(kept, beside)
    if then is not None and otherwise is not None and column.dtype != type_with_nan(column.dtype):
        column = cast(column, type_with_nan(column.dtype))
    return with_nulls(column, mask)


def type_with_nan(dtype: DType) -> DType:
    """Return the type of a column once NaN is put among its values.

    pandas turns integers into floats then. Here they become int64, which does not wrap around either and stays exact.
    """
    if dtype == BOOL:
        return FLOAT64
    return INT64 if dtype.kind in "iu" and dtype.itemsize < 8 else dtype


def _where_values(condition: Term, then: Term, otherwise: Term) -> Column:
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
