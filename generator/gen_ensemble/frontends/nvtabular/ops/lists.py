"""Compiles ListSlice, which cuts and pads the lists in a list column."""

from __future__ import annotations

from dataclasses import replace

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.data.columns import STRING
from gen_ensemble.frontends.nvtabular.lower import Site
from gen_ensemble.frontends.nvtabular.registry import operator

_UNBOUNDED = 2**31


def _position(bound: int, lengths: Value) -> Value:
    """Return where a slice's bound falls in each list. A negative bound counts from the end, as in Python."""
    return (lengths + max(bound, -_UNBOUNDED)).at_least(0) if bound < 0 else lengths.at_most(bound)


@operator("ListSlice")
def list_slice(op: Site, name: str) -> Column:
    """A Python slice of each list. `pad=True` always pads, on the right and in the elements' type."""
    column = op.input(name)
    start = op["start"]
    end = op["end"]
    if column.offsets is None:
        raise op.error(f"{name} is not a list")
    lengths = ragged.lengths(column.offsets)
    first = _position(start, lengths)
    starts = column.offsets.slice(0, -1) + first
    kept_lengths = (_position(end, lengths) - first).at_least(0)
    width = end - start if start >= 0 or end <= 0 else -start
    if not op.get("pad") or width <= 0:
        index, offsets = ragged.spans(starts, kept_lengths)
        sliced = column.moved(lambda values: values.take(index), column.rows, offsets)
        return replace(sliced, longest=width if 0 < width < _UNBOUNDED else column.longest, padded=False)

    pad = op.get("pad_value", 0)
    if width >= _UNBOUNDED or isinstance(pad, str) != (column.dtype == STRING):
        endless = " to an endless length" if width >= _UNBOUNDED else ""
        raise op.error(f"{name} cannot be padded with {pad!r}{endless}")
    if op.lowering.workflow.fitted_on_cpu and not column.rows.keys:
        op.differs("lists are padded, as on a GPU; NVTabular on a CPU leaves most of them short", reproduced=True)
    return replace(
        column,
        values=ragged.window(column.values, starts, kept_lengths, width, pad).reshape(-1),
        null=column.null and ragged.window(column.null, starts, kept_lengths, width, False).reshape(-1),
        offsets=(column.rows.count + 1).arange() * width,
        marker=None,
        longest=width,
        padded=True,
    )
