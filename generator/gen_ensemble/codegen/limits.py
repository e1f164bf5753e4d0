"""Emits the checks that refuse a request with too many rows, or with a text or a list that is too long.

The limit on rows is one constant, which batch scoring can find again and raise for itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from gen_ensemble.codegen.graph import REFUSAL, Value
from gen_ensemble.codegen.kernels import ragged, strings
from gen_ensemble.codegen.subgraph import reads
from gen_ensemble.data.columns import INT32, INT64, Array
from gen_ensemble.data.contract import SPLIT_IT

_LABEL = "row limit"


@dataclass(frozen=True)
class Lengths:
    """The most characters in one text, and the most elements in one list."""

    text: int
    list: int


def check_rows(count: Value, most: int, why: str, passed: Value | None = None) -> Value:
    """Return the value `[0]`, whose computation fails the request if `count` is above `most`.

    The count is divided by `most + 1` and used as an index, which is out of range unless it is 0. That takes half the
    nodes of `Value.unless`. `passed` is the `[0]` of any checks that must come first.
    """
    excess = count.op("Div", _divisor(most), label=_LABEL)
    message = f"a request holds at most {most} rows ({why}){SPLIT_IT}"
    return count.graph.op("Gather", passed or [0], excess, label=REFUSAL + message)


def check_lengths(texts: Mapping[str, Value], offsets: Mapping[str, Value], most: Lengths) -> Value | None:
    """Return the value `[0]`, whose computation fails the request if a text or a list is too long.

    `texts` are the text columns' values, and `offsets` are the list columns' offsets. With neither, return None. One
    quick test of them all clears a usual request, which then skips the check of each column.
    """
    quick_tests = []
    if texts:
        # Reshaping would copy each string, so most columns keep the shape that they came in.
        columns = [text if text.shape == (-1, 1) else text.reshape(-1, 1) for text in texts.values()]
        all_text = Value.append(*columns)
        quick_tests.append(strings.has_more_bytes(all_text, min(most.text, strings.MOST_COUNTED_BYTES)).reshape(-1))
    if offsets:
        totals = Value.append(*(column.slice(-1) for column in offsets.values()))
        quick_tests.append(totals > most.list)
    if not quick_tests:
        return None
    graph = quick_tests[0].graph
    zero = graph.constant([0], INT64)

    def check_each() -> list[Value]:
        passed = zero
        for name, column in offsets.items():
            message = f"a list in {name} holds at most {most.list} elements (serving.max_list_length)"
            passed = passed.unless(ragged.lengths(column) > most.list, message)
        if texts:
            too_long = strings.has_more_characters(all_text.reshape(-1), most.text)
            sizes = Value.append(*(column.size() for column in columns))
            parts = graph.ops("Split", too_long, sizes, dtypes=[None] * len(texts), axis=0)
            for name, part in zip(texts, parts, strict=True):
                message = f"a text in {name} holds at most {most.text} characters (serving.max_text_length)"
                passed = passed.unless(part, message)
        return [passed]

    may_be_too_long = Value.append(*quick_tests).cast(INT32).op("ReduceSum", keepdims=0) > 0
    return graph.choose(may_be_too_long, check_each, lambda: [zero])[0].shaped(1)


def raised(model: Path, most: int) -> dict[str, Array]:
    """Return the constants to replace so that a model takes `most` rows, or none if that cannot be done."""
    nodes = onnx.load(model, load_external_data=False).graph.node
    names = [node.input[1] for node in nodes if node.name == _LABEL]
    # Equal constants are stored once, so this one may mean something else too.
    if len(names) != 1 or sum(reads(node).count(names[0]) for node in nodes) != 1:
        return {}
    return {names[0]: _divisor(most)}


def _divisor(most: int) -> Array:
    return np.array([most + 1], INT64)
