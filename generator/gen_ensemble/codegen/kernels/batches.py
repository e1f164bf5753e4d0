"""Works on rows of very different lengths in batches of similar ones, so that a long row pads no short one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.segments import sort_order
from gen_ensemble.data.columns import INT64, DType, blank

# A batch may always have so many cells, which take a few megabytes.
_LEAST_CELLS = 1 << 15
# Each round copies the results so far, so a large job gets larger batches rather than more of them.
_BATCHES = 32


def in_batches(widths: Value, compute: Callable[[Value], list[Value]], dtypes: Sequence[DType]) -> list[Value]:
    """Run `compute` on one batch after another, and return its results for all the rows, in their order.

    `widths` estimates how many cells each row needs, and there is at least one row. `compute` takes the numbers of some
    rows, the widest first. It gives a 1-D value of each of `dtypes`, with one element for each of those rows.
    """
    graph = widths.graph
    count = widths.size()
    order = sort_order(widths, descending=True)
    sorted_widths = widths.take(order).at_least(1)
    budget = widths.sum(0, keep=True).op("Div", _BATCHES).at_least(_LEAST_CELLS)

    def next_batch(_: Value, start: Value, *done: Value) -> tuple[Value, list[Value]]:
        end = start + budget.op("Div", sorted_widths.take(start)).at_least(1)
        results = compute(order.slice(start, end))
        extended = [earlier.append(later) for earlier, later in zip(done, results, strict=True)]
        return (end < count).op("Squeeze"), [end, *extended]

    # Each result starts with a filler, so that the loop is not compiled for an empty tensor.
    fillers = [graph.constant([blank(dtype)], dtype) for dtype in dtypes]
    _, *results = graph.loop(count.op("Squeeze"), [graph.constant([0], INT64), *fillers], next_batch)
    result_indices = order.op("ScatterElements", order, count.arange() + 1)
    return [result.shaped(-1).take(result_indices) for result in results]
