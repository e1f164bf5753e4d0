"""Settles which pieces make up an input tensor. What the rows leave open is an error that asks for it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.models.binding import spelled_like
from gen_ensemble.tools.export.features import EncodedColumn, EncodedColumns
from gen_ensemble.tools.export.given_encoders import GivenVocabulary
from gen_ensemble.tools.export.pieces import ColumnRun, InputMatrix, equal_cells, flat_pieces, is_comparable, spread_of

Reading = tuple[ColumnRun, ...]
# These parts are the same for all lists that are as long as each other.
SHAPE_PARTS = ("lengths", "mask", "padding", "offsets", "starts")
_PART_SUFFIX = re.compile(r"__(values|offsets|lengths)$")


def match_tensor(name: str, tensor: Array, features: EncodedColumns, rows: int) -> Reading:
    """Returns the pieces of one input, from left to right."""
    # The name settles what the values cannot, as it does when a build wires a model.
    own_name = spelled_like(_PART_SUFFIX.sub("", name), [feature.name for feature in features.single])
    named = EncodedColumns([feature for feature in features.single if feature.name == own_name])
    readings, reached = _readings(name, tensor, named, rows, is_named=True)
    if not readings:
        readings, reached = _readings(name, tensor, features, rows, is_named=False)
    if not readings:
        raise _unexplained(name, tensor, features, rows, reached)
    for reading in readings:
        for place, piece in enumerate(reading):
            if piece.is_doubtful:
                raise _constant(name, tensor, sum(before.width for before in reading[:place]), piece)
    if len(readings) > 1:
        raise _ambiguous(name, tensor, *readings[:2])
    return readings[0]


def _readings(
    name: str, tensor: Array, features: EncodedColumns, rows: int, is_named: bool
) -> tuple[list[Reading], int]:
    """Returns two or more readings if there are several, and how many columns could be explained."""
    flat = [(replace(piece, is_named=is_named),) for piece in flat_pieces(tensor, features)]
    if tensor.shape[:1] != (rows,) or (flat and name.endswith("__values")):
        return list(_distinct(flat)), 0
    matrix = InputMatrix(tensor, features)
    # By the number of columns that they explain. Two are enough to show that the rows do not decide.
    readings: dict[int, list[Reading]] = {0: [()]}
    for start in range(matrix.width):
        for run in _distinct(matrix.runs_at(start)) if start in readings else ():
            end = start + sum(piece.width for piece in run)
            is_constant = matrix.is_constant[start:end].all()
            if is_constant and not _may_be_constant(run[0], is_named):
                continue
            pieces = [replace(piece, is_named=is_named, is_doubtful=is_constant and not is_named) for piece in run]
            known = readings.setdefault(end, [])
            known += [(*before, *pieces) for before in readings[start]][: 2 - len(known)]
    return [*readings.get(matrix.width, []), *_distinct(flat)], max(readings)


def _may_be_constant(piece: ColumnRun, is_named: bool) -> bool:
    """A constant equals any code after a shift, so only the tensor's name can speak for one.

    Without a shift it counts, or a column of zeros beside a list would be taken for more of its padding.
    """
    if is_named:
        return not piece.shift or isinstance(piece.feature.encoding, GivenVocabulary)
    return not piece.shift and piece.width == 1


def _distinct(runs: Iterator[Sequence[ColumnRun]] | Sequence[Sequence[ColumnRun]]) -> Iterator[Reading]:
    """Keeps one of the lengths, masks or offsets of lists that are as long as each other in every row."""
    seen = set()
    for first, *others in runs:
        shape = first.feature.lengths.tobytes() if first.part in SHAPE_PARTS else None
        key = (shape, first.part, first.width, first.side)
        if shape is None or key not in seen:
            seen.add(key)
            yield (first, *others)


def _place(name: str, tensor: Array, column: int) -> str:
    return f"inputs: {name}" + (f", column {column}" if tensor.size > len(np.atleast_1d(tensor)) else "")


def _ambiguous(name: str, tensor: Array, first: Reading, second: Reading) -> SpecError:
    same = next(place for place, (mine, other) in enumerate(zip(first, second, strict=False)) if mine != other)
    one, other = first[same], second[same]
    remedy = "Give rows in which they differ, or leave out of `rows` the column that the model does not read."
    if one.feature is other.feature:
        remedy = f"Give more rows, with lists of {one.feature.name} that are short and that fill its place."
    where = _place(name, tensor, sum(piece.width for piece in first[:same]))
    return SpecError(f"the rows do not settle whether this is {one} or {other}", remedy, where=where)


def _constant(name: str, tensor: Array, column: int, alike: ColumnRun | None = None) -> SpecError:
    value = tensor[:1].ravel().tolist()[column]
    cause = f"it is {value!r} in every row, so the rows do not settle which column it is"
    remedy = "Give rows in which it varies. If it never does, leave it out of `inputs`, or name it as its column."
    if alike:
        remedy += f"\nIt could be {alike}. If the model does not read {alike.feature.name}, leave that out of `rows`."
    return SpecError(cause, remedy, where=_place(name, tensor, column))


def _unexplained(name: str, tensor: Array, features: EncodedColumns, rows: int, column: int) -> SpecError:
    if tensor.shape[:1] != (rows,) or not tensor.size:
        cause = f"its shape is {list(tensor.shape)}, but there are {rows:,} rows, and it is no flat list of theirs"
        advice = "Give the batch for just these rows, in their order."
        if name.endswith("__values"):
            advice += (
                "\nA flat list is fed whole, so give its encoder in `encoders` if it has one."
                "\nIf training cuts it, cut it in the model instead, as in `history[:, -50:]`."
            )
        return SpecError(cause, advice, where=f"inputs: {name}")
    cells = tensor.reshape(rows, -1)
    observed = cells[:, column]
    where = _place(name, tensor, column)
    if (cells[:, column:] == cells[:1, column:]).all() or (
        np.all(observed == observed[0]) and not _has_lists(features)
    ):
        return _constant(name, tensor, column)
    shown = listing(map(repr, observed[:4].tolist()))
    remedy = [
        *_near_misses(observed, features),
        "Give the column that it is made from in `rows`, in the batch's order, and its encoder in `encoders`. That may",
        'be an expression, such as "log1p(x)". Leave out of `inputs` what the model does not read, such as a label.',
    ]
    return SpecError(f"no column of the rows explains it. It begins {shown}", "\n".join(remedy), where=where)


def _has_lists(features: EncodedColumns) -> bool:
    return any(feature.is_list for feature in features.single)


def _near_misses(observed: Array, features: EncodedColumns) -> Iterator[str]:
    for feature in features.single:
        if feature.is_list:
            if feature.cells.kind == "O" and observed.dtype.kind != "O":
                yield f"{feature.name} holds lists of text, and has no encoder."
        elif row := _only_difference(observed, feature):
            given = None if feature.cells.null[row - 1] else feature.cells.values.tolist()[row - 1]
            yield f"It is mostly {feature.name}, but row {row} has {observed.tolist()[row - 1]!r} for {given!r}."
        elif _is_function_of(observed, feature):
            has_encoder = isinstance(feature.encoding, str | GivenVocabulary)
            yield f"It follows {feature.name}, " + (
                "but not as its encoder says." if has_encoder else "which has no encoder."
            )


def _only_difference(observed: Array, feature: EncodedColumn) -> int | None:
    """Returns the first row, from 1, that differs from a feature which nine in ten rows equal."""
    if not is_comparable(observed, feature):
        return None
    equal = equal_cells(observed, feature.cells.values, spread_of(feature)) & ~feature.cells.null
    return int(equal.argmin()) + 1 if 0.9 <= equal.mean() < 1 else None


def _is_function_of(observed: Array, feature: EncodedColumn) -> bool:
    """Returns whether values that repeat correspond one to one, or else whether both rise together."""
    values = feature.cells.values
    pairs = set(zip(values.tolist(), observed.tolist(), strict=True))
    if len(pairs) != len({value for value, _ in pairs}) or len(pairs) != len({cell for _, cell in pairs}):
        return False
    return len(pairs) < 0.9 * len(values) or bool(
        (np.argsort(values, kind="stable") == np.argsort(observed, kind="stable")).all()
    )
