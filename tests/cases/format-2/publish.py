"""Wrote published.tar.xz. Run it in an empty folder, with the source of format 2's commit first on PYTHONPATH.

Release N of the pipeline `scale` multiplies its input by N.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper


def run(*arguments):
    subprocess.run([sys.executable, "-m", "gen_ensemble", *arguments], check=True)


for factor in (1, 2, 3):
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", 1])] for name in "xy")
    weights = [onnx.numpy_helper.from_array(np.float32([factor]), "factor")]
    graph = helper.make_graph([helper.make_node("Mul", ["x", "factor"], ["y"])], "scale", x, y, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "scale.onnx")
    Path("spec.yaml").write_text("name: scale\nmodel: {framework: onnx, path: scale.onnx}\nserving: {fuse: true}\n")
    run("build", "spec.yaml", "--out", str(factor))
    run("publish", str(factor), "folders/published")
# This one began as a plain build, whose steps are still there under their own names.
shutil.copytree("1/model_repository", "folders/adopted")
run("publish", "2", "folders/adopted")
shutil.make_archive("published", "xztar", "folders")
