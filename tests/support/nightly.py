"""Two nights' builds of one pipeline, whose codes and weights fit only each other."""

import numpy as np
import onnx
import pandas as pd

from tests.support import build, save_identity
from tests.support.fitting import fit, nvt, transform

ITEMS = np.array([11, 22, 33, 44])


def save_scale(folder, factor):
    """Saves a model whose `y` is `factor` times its `x`, and returns its section of a spec."""
    section = save_identity(folder)
    model = onnx.load(folder / section["path"])
    model.graph.node[0].op_type = "Mul"
    model.graph.node[0].input.append("factor")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([factor]), "factor"))
    onnx.save(model, folder / section["path"])
    return section


def train(folder, night, name="shop", column="item", **serving):
    """The repository, and the scores that NVTabular's codes and the weights give for ITEMS."""
    rng = np.random.default_rng(night)
    training = pd.DataFrame({column: np.repeat(np.roll(ITEMS, night), [8, 6, 4, 2])})
    workflow = fit(folder, [column] >> nvt.ops.Categorify(), training)
    codes = np.asarray(transform(workflow, pd.DataFrame({column: ITEMS}))[column])
    weights = rng.random(codes.max() + 1, np.float32)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Gather", ["weights", column], ["score"])],
        "ranker",
        [onnx.helper.make_tensor_value_info(column, onnx.TensorProto.INT64, ["rows", 1])],
        [onnx.helper.make_tensor_value_info("score", onnx.TensorProto.FLOAT, ["rows", 1])],
        [onnx.numpy_helper.from_array(weights, "weights")],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "ranker.onnx")
    spec = {
        "name": name,
        "workflow": {"path": "workflow"},
        "model": {"framework": "onnx", "path": "ranker.onnx"},
        # In one step, two releases could not mix.
        "serving": {"fuse": False, **serving},
    }
    return build(folder, spec), weights[codes].tolist()
