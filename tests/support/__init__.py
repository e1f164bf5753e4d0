"""What the tests share. They go through the command line, as users do."""

import contextlib
import io
import json
import shutil
import sys
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
import tritonclient.grpc
import tritonclient.http
import yaml
from onnx import helper
from tritonclient.utils import np_to_triton_dtype

from gen_ensemble.cli.main import run
from gen_ensemble.errors import Error
from gen_ensemble.runtime.triton_process import reserve_port

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
CRITEO = CASES / "criteo"
COMMAND = [sys.executable, "-m", "gen_ensemble"]
_RESERVED = []


@dataclass
class Result:
    status: int
    out: str
    err: str

    def fails(self, status, *phrases):
        assert self.status == status, self.err
        assert "fault in gen-ensemble" not in self.err
        for phrase in phrases:
            assert phrase in self.err
        return self

    def passes(self):
        assert self.status == 0, self.err + self.out
        return self


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            run([str(argument) for argument in arguments])
        except SystemExit as stop:
            return Result(stop.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def seeds(count, older):
    """Older ONNX Runtimes run only the seeds in `older`. The others combine the same operations differently."""
    return [pytest.param(seed, marks=() if seed in older else pytest.mark.newest) for seed in range(count)]


def criteo_spec(case=CRITEO, runtime="onnx", **extra):
    model = {
        "framework": "hugectr",
        "path": str(case / "model"),
        "runtime": runtime,
        "dense": ["I{1..13}"],
        "sparse": ["C{1..26}"],
        "slot_size_array": "workflow",
    }
    return {"name": "deepfm", "workflow": {"path": str(case / "workflow")}, "model": model, **extra}


def try_build(folder, spec, *flags):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "spec.yaml"
    path.write_text(yaml.safe_dump(spec, sort_keys=False, allow_unicode=True), encoding="utf-8")
    return cli("build", path, "--out", folder / "out", *flags)


def build(folder, spec, *flags):
    try_build(folder, spec, *flags).passes()
    return folder / "out" / "model_repository"


def try_predict(repository, rows, *flags):
    if not isinstance(rows, Path):
        pq.write_table(rows, repository.parent.parent / "rows.parquet")
        rows = repository.parent.parent / "rows.parquet"
    return cli("predict", repository, rows, "-o", repository.parent.parent / "results.parquet", *flags)


def predict(repository, rows, *flags):
    try_predict(repository, rows, *flags).passes()
    return pq.read_table(repository.parent.parent / "results.parquet")


def copy_case(case, folder):
    return Path(shutil.copytree(case, folder / case.name))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def infer(address, model, tensors, protocol="http"):
    """Call a server with NVIDIA's own client."""
    library = getattr(tritonclient, protocol)
    inputs = []
    for name, array in tensors.items():
        inputs.append(library.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with library.InferenceServerClient(address) as client:
        answer = client.infer(model, inputs)
    response = answer.get_response(as_json=True) if protocol == "grpc" else answer.get_response()
    return {
        output["name"]: _text(answer.as_numpy(output["name"]), output["datatype"]) for output in response["outputs"]
    }


def _text(array, datatype):
    if datatype != "BYTES":
        return array
    return np.array([item.decode() for item in array.flat], object).reshape(array.shape)


def free_port(count=1):
    """The first of so many in a row. They stay reserved, or another worker could take one before its server starts."""
    while True:
        _RESERVED.append(reserve_port())
        first = _RESERVED[-1].getsockname()[1]
        with contextlib.suppress(Error):
            _RESERVED.extend(map(reserve_port, range(first + 1, first + count)))
            return first


def post(url, body):
    """The status and the JSON answer."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, body, timeout=60) as response:
            return response.status, json.loads(response.read() or b"null")
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def save_identity(folder):
    """A model whose score `y` is its input `x`. Returns its section of a spec."""
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", 1])] for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "identity", x, y)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "m.onnx")
    return {"framework": "onnx", "path": "m.onnx"}
