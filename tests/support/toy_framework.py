"""The command line, with one more framework: a JSON file of weights, by column, for a sum."""

import json

from gen_ensemble.cli.main import main
from gen_ensemble.codegen.calls import never_empty, onnx_step
from gen_ensemble.codegen.column import common_rows
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.data.columns import FLOAT32, TypeHint
from gen_ensemble.errors import Problem
from gen_ensemble.models.framework import Framework, ModelKeys, Signs
from gen_ensemble.models.registry import FRAMEWORKS


class ToyKeys(ModelKeys):
    gain: int = 1
    """Toy: what the sum is multiplied by."""


def rules(values, has_workflow):
    if values.get("gain") == 0:
        yield Problem("every score would be 0", key=("model", "gain"))


def connect(context, keys):
    weights = json.loads(context.path.read_text())["toy"]
    columns = {name: context.column(name, TypeHint("float32", False), ("model", "path")) for name in weights}
    rows, (first, *others) = common_rows(columns), (column.as_float(FLOAT32) for column in columns.values())
    graph = Graph()
    terms = graph.input("x", FLOAT32, [-1, len(weights)]) * graph.constant(list(weights.values()), FLOAT32)
    graph.output("score", terms.sum(1, keep=True) * keys.gain, [-1, 1])
    step = onnx_step(context.name, graph.whole(), max_batch_size=context.serving.max_rows)
    return Connected(step, {"x": never_empty(first.append(*others, axis=1), rows)}, rows)


TOY = Framework(
    name="toy",
    keys=ToyKeys,
    connect=connect,
    rules=rules,
    found_by=Signs(suffixes=(".json",), confirm=lambda path: '"toy"' in path.read_text()),
    draft=lambda drafting: ["gain: 3"],
    extras=("dask",),
)

if __name__ == "__main__":
    FRAMEWORKS[TOY.name] = TOY
    main()
