"""The generated top-k step on a catalogue of a million, against NumPy."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.common import Figure, build, median_seconds
from gen_ensemble.runtime.ensemble import Model

ROWS, ITEMS, SEEN = 64, 1_000_000, 50


def run(scratch: Path) -> Iterator[Figure]:
    # The model only has to be this wide: its scores are replaced below.
    nodes = [
        helper.make_node("Slice", ["item", "zero", "one", "one"], ["first"]),
        helper.make_node("Cast", ["first"], ["value"], to=TensorProto.FLOAT),
        helper.make_node("Tile", ["value", "width"], ["logits"]),
    ]
    constants = [
        onnx.numpy_helper.from_array(np.array(value), name)
        for name, value in {"zero": [0], "one": [1], "width": [1, ITEMS]}.items()
    ]
    sides = (
        [helper.make_tensor_value_info(*one)]
        for one in (("item", TensorProto.INT64, [None, SEEN]), ("logits", TensorProto.FLOAT, [None, ITEMS]))
    )
    onnx.save(
        helper.make_model(
            helper.make_graph(nodes, "wide", *sides, constants), opset_imports=[helper.make_opsetid("", 21)]
        ),
        scratch / "model.onnx",
    )
    top_k = {"k": 10, "over": "catalog", "item": "item", "exclude_seen": True}
    model = {"framework": "onnx", "path": "model.onnx"}
    # The steps stay apart, so that top-k can be timed alone.
    repository = build({"name": "wide", "model": model, "top_k": top_k, "serving": {"fuse": False}}, scratch)

    rng = np.random.default_rng(0)
    scores = rng.standard_normal((ROWS, ITEMS), np.float32)
    best = np.argsort(-scores, axis=1, kind="stable")[:, : SEEN + 10]
    aside = Model(repository / "wide_nvt", "/").run({"item": np.ascontiguousarray(best[:, :SEEN])})
    fed = {name: array for name, array in aside.items() if name.startswith("between:")} | {"from_model:logits": scores}
    step = Model(repository / "wide_topk", "/")
    if not np.array_equal(step.run(fed)["item_ids"], best[:, SEEN:]):
        sys.exit("wrong items")
    ours, numpy = median_seconds(lambda: step.run(fed), lambda: np.argpartition(scores, -10, axis=1), repeats=7)
    print(f"Ours takes {ours * 1e3:.0f} ms, and argpartition {numpy * 1e3:.0f} ms.\n")
    yield Figure(
        "Top 10 of 64 x 1,000,000, with NaN guard and 50 seen: times faster than argpartition", numpy / ours, at_least=4
    )
