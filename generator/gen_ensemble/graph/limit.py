"""The limit on a request's rows: one constant, which batch scoring can find again and raise for itself."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from gen_ensemble.columns import INT64, Array
from gen_ensemble.graph.builder import REFUSAL, Value
from gen_ensemble.graph.piece import reads
from gen_ensemble.plan.contract import SPLIT_IT

_LABEL = "row limit"


def limited(count: Value, most: int, why: str) -> Value:
    """`count`, in a request that fails if it is above `most`. It takes half the nodes of `Value.unless`."""
    excess = count.op("Div", _divisor(most), label=_LABEL)
    message = f"a request holds at most {most} rows ({why}){SPLIT_IT}"
    return count + count.graph.op("Gather", [0], excess, label=REFUSAL + message)


def raised(model: Path, most: int) -> dict[str, Array]:
    """The constants to replace so that a model takes `most` rows. Empty if that cannot be done."""
    nodes = onnx.load(model, load_external_data=False).graph.node
    names = [node.input[1] for node in nodes if node.name == _LABEL]
    # Equal constants are stored once, so this one may mean something else too.
    if len(names) != 1 or sum(reads(node).count(names[0]) for node in nodes) != 1:
        return {}
    return {names[0]: _divisor(most)}


def _divisor(most: int) -> Array:
    return np.array([most + 1], INT64)
