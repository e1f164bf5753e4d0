"""Graphs that no spec can ask for yet, cut by the partitioner and run on a real Triton. Expected values are NumPy's."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gen_ensemble.codegen.calls import call_model, never_empty, without_filler
from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.partition.partition import Names, partition
from gen_ensemble.codegen.request import Request
from gen_ensemble.data.columns import FLOAT32, Field, TypeHint
from gen_ensemble.repository.check import check_repository
from gen_ensemble.repository.steps import Step, StepPlan, Tensor
from gen_ensemble.repository.write import write_repository
from gen_ensemble.runtime.ensemble import Ensemble
from gen_ensemble.runtime.server import Server
from tests.support import infer

pytestmark = pytest.mark.graph
RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(size=(1, 1)).astype(np.float32) for name in ("tower", "ranker", "left", "right")}
PRICES = RNG.random(10_000).astype(np.float32)
REQUEST = {"x": RNG.normal(size=(5, 1)).astype(np.float32), "item": RNG.integers(0, 10_000, (5, 1))}


def model(name, values, rows, fuse):
    """Calls a model of its own file, which gives `tanh(x @ weights)`."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["product"]), helper.make_node("Tanh", ["product"], ["y"])]
    x, y = (helper.make_tensor_value_info(one, onnx.TensorProto.FLOAT, [None, 1]) for one in "xy")
    graph = helper.make_graph(nodes, name, [x], [y], [numpy_helper.from_array(WEIGHTS[name], "w")])
    file = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    x, y = ((Tensor(one, FLOAT32, (-1, 1)),) for one in "xy")
    step = Step(name, "onnxruntime", x, y, {"model.onnx": file}, rows.bound, dynamic_batching=True)
    return without_filler(call_model(name, step, {"x": never_empty(values, rows)}, fuse)["y"], rows)


def recommender(fused=()):
    """A tower and a ranker in a row, and two more models beside them."""
    graph = Graph()
    request = Request(graph, lambda name, wanted: Field(name, wanted.type), 8)
    x, item = request.column("x", TypeHint("float32")), request.column("item", TypeHint("int64")).values
    prices, rows = graph.constant(PRICES), x.rows
    query = model("tower", x.values + prices.take(item), rows, "tower" in fused)
    left, right = (model(name, x.values * sign, rows, name in fused) for name, sign in (("left", 1), ("right", -2)))
    score = (
        model("ranker", query * left, rows, "ranker" in fused) + right + graph.constant(PRICES.copy()).take(item * 0)
    )
    graph.output("score", score.unless(x.values > 100, "x is too large"), [-1, 1])
    return graph, score


def by_numpy(request):
    def call(name, x):
        return np.tanh(x @ WEIGHTS[name])

    x = request["x"]
    return (
        call("ranker", call("tower", x + PRICES[request["item"]]) * call("left", x)) + call("right", -2 * x) + PRICES[0]
    )


def written(graph, repository):
    steps = partition(graph, Names("first", "last", "step"), lambda: REQUEST).steps
    write_repository(StepPlan("entry", 1, graph.whole().inputs, graph.outputs, steps), repository)
    assert check_repository(repository) == []
    return [wired.step.name for wired in steps]


@pytest.mark.server
def test_models_in_a_row_and_side_by_side_through_triton(tmp_path):
    assert written(recommender()[0], tmp_path) == ["first", "tower", "left", "right", "step1", "ranker", "last"]
    with Server(tmp_path) as server:
        np.testing.assert_allclose(infer(server.http, "entry", REQUEST)["score"], by_numpy(REQUEST), atol=1e-6)
        assert infer(server.http, "entry", {name: one[:0] for name, one in REQUEST.items()})["score"].shape == (0, 1)


@pytest.mark.parametrize(
    ("fused", "steps"),
    [
        (["tower", "left", "right", "ranker"], ["ranker"]),
        (["ranker"], ["first", "tower", "left", "right", "ranker"]),
        (["tower", "left", "right"], ["left", "ranker", "right"]),
    ],
)
def test_fusing_means_not_cutting(tmp_path, fused, steps):
    assert written(recommender(fused)[0], tmp_path) == steps
    np.testing.assert_allclose(Ensemble(tmp_path, "entry", "/")(REQUEST)["score"], by_numpy(REQUEST), atol=1e-6)


def test_requests_are_checked_first_and_a_table_has_one_owner(tmp_path):
    written(recommender()[0], tmp_path)
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.glob("*/1/tables.bin")] == ["first"]
    assert (tmp_path / "first/1/tables.bin").stat().st_size == PRICES.nbytes
    checking = [path.parts[-3] for path in tmp_path.glob("*/1/model.onnx") if b"Bad request" in path.read_bytes()]
    assert checking == ["first"]


def test_a_value_whose_rank_inference_cannot_tell_crosses_between_steps(tmp_path):
    graph = Graph()
    x = Request(graph, lambda name, wanted: Field(name, wanted.type), 8).column("x", TypeHint("float32"))
    # Without axes, Squeeze drops whichever have the size 1.
    total = x.values.op("Squeeze").op("ReduceSum")
    score = model("tower", x.values + total, x.rows, False) * total
    graph.output("score", score, [-1, 1])
    assert written(graph, tmp_path) == ["first", "tower", "last"]
    expected = np.tanh((REQUEST["x"] + REQUEST["x"].sum()) @ WEIGHTS["tower"]) * REQUEST["x"].sum()
    np.testing.assert_allclose(Ensemble(tmp_path, "entry", "/")({"x": REQUEST["x"]})["score"], expected, atol=1e-5)


def test_the_build_can_run_calls():
    np.testing.assert_allclose(evaluate([recommender()[1]], REQUEST)[0], by_numpy(REQUEST), atol=1e-6)


def test_a_value_of_another_graph_is_refused():
    ours = recommender()[1]
    with pytest.raises(ValueError, match="another graph"):
        ours + replace(ours, graph=Graph())
