"""HugeCTR dumps without a workflow, against NVIDIA's converter."""

import json

import numpy as np
import pyarrow as pa
import pytest

import gen_ensemble
from tests.parity import request_tensors
from tests.support import CASES, build, copy_case, predict, try_build, try_predict

pytestmark = pytest.mark.graph
HUGECTR = CASES / "hugectr"
NATIVE = ["deepfm", "dcn", "dlrm", "wdl", "ncf"]


def load(name, runtime, folder=HUGECTR):
    """A spec, its rows, and the case's arrays."""
    arrays, case = np.load(folder / name / "inputs.npz"), json.loads((folder / name / "case.json").read_text())
    dense = {f"d{n}": column for n, column in enumerate(arrays["dense"].T)}
    slots = [ids for table in range(len(case["slots_per_table"])) for ids in arrays[f"ids_{table}"].swapaxes(0, 1)]
    sparse = {f"s{n}": ids[:, 0] if case["one_hot"] else [row[row >= 0] for row in ids] for n, ids in enumerate(slots)}
    model = {"framework": "hugectr", "path": str(folder / name / "model"), "runtime": runtime}
    model |= {"dense": list(dense), "sparse": list(sparse), "slot_size_array": case["slot_size_array"]}
    inputs = {} if case["one_hot"] else {"s*": {"list": True}}
    return {"name": name, "model": model, "inputs": inputs}, pa.table(dense | sparse), arrays


def expected(name):
    return np.load(HUGECTR / name / "expected.npz")["output"]


def scores(repository, rows):
    return np.reshape(predict(repository, rows)["OUTPUT0"].to_pylist(), (len(rows), -1))


def edit_graph(folder, name, change):
    path = next(one for one in (folder / name / "model").glob("*.json") if "ntp" not in one.name)
    graph = json.loads(path.read_text())
    graph["layers"] = change(graph["layers"])
    path.write_text(json.dumps(graph))


@pytest.mark.parametrize("name", [*NATIVE, "mmoe", "multihot_bn"])
def test_converted(tmp_path, name):
    spec, rows, _ = load(name, "onnx")
    repository = build(tmp_path, spec)
    np.testing.assert_allclose(scores(repository, rows), expected(name), atol=1e-5)
    assert len(predict(repository, rows[:0])) == 0


@pytest.mark.parametrize("name", NATIVE)
def test_native_gets_the_backends_own_tensors(tmp_path, name):
    spec, rows, arrays = load(name, "native")
    repository = build(tmp_path, spec)
    np.testing.assert_allclose(scores(repository, rows), expected(name), atol=1e-5)
    traced = gen_ensemble.load(repository).ensemble.trace(request_tensors(repository, rows))
    for tensor in ("DES", "CATCOLUMN", "ROWINDEX"):
        np.testing.assert_array_equal(traced[f"to_model:{tensor}"], arrays[tensor], strict=True)


def test_native_multi_hot_tensors_and_limits(tmp_path):
    copy_case(HUGECTR / "multihot_bn", tmp_path)
    # Dropout in place of BatchNorm, which the backend would serve wrongly.
    edit_graph(
        tmp_path,
        "multihot_bn",
        lambda layers: [one | {"type": one["type"].replace("BatchNorm", "Dropout")} for one in layers],
    )
    dense = tmp_path / "multihot_bn/model/multihot_dense_500.model"
    dense.write_bytes(dense.read_bytes()[: -4 * 2 * (20 + 10)])
    spec, rows, arrays = load("multihot_bn", "native", tmp_path)
    repository = build(tmp_path, spec)
    traced = gen_ensemble.load(repository).ensemble.trace(request_tensors(repository, rows))
    for tensor in ("DES", "CATCOLUMN", "ROWINDEX"):
        np.testing.assert_array_equal(traced[f"to_model:{tensor}"], arrays[tensor], strict=True)
    uneven = rows[:3].set_column(8, "s4", pa.array([[], [7], [7, 9]]))
    converted = build(tmp_path / "onnx", spec, "--set", "model.runtime=onnx")
    np.testing.assert_allclose(scores(repository, uneven), scores(converted, uneven), atol=1e-5)
    try_predict(repository, rows[:1].set_column(5, "s1", pa.array([[1] * 5]))).fails(1, "s1 holds at most 4 ids")


@pytest.mark.parametrize(("name", "phrase"), [("mmoe", "one score per row"), ("multihot_bn", "BatchNorm")])
def test_native_refuses_what_the_backend_serves_wrongly(tmp_path, name, phrase):
    try_build(tmp_path, load(name, "native")[0]).fails(2, phrase, "runtime: onnx")


@pytest.mark.parametrize("value", [-1, 180, None])
def test_an_id_outside_its_slot_is_refused(tmp_path, value):
    spec, rows, _ = load("ncf", "onnx")
    try_predict(build(tmp_path, spec), rows[:1].set_column(2, "s1", pa.array([value], pa.int64()))).fails(1, "s1 must")


def test_slot_sizes_that_the_dump_proves_need_no_stating(tmp_path):
    spec, rows, _ = load("dlrm", "onnx")
    sizes = spec["model"].pop("slot_size_array")
    np.testing.assert_allclose(scores(build(tmp_path, spec), rows), expected("dlrm"), atol=1e-5)
    spec["model"]["slot_size_array"] = [sizes[1], sizes[0], *sizes[2:]]
    try_build(tmp_path, spec).fails(2, "contradicts")


def test_widely_spread_keys_without_offsets(tmp_path):
    keys = copy_case(HUGECTR / "ncf", tmp_path) / "model/ncf0_sparse_1000.model/key"
    spread = np.random.default_rng(0).integers(-(2**62), 2**62, 480)
    spread[np.fromfile(keys, "<i8")].tofile(keys)
    spec, rows, arrays = load("ncf", "onnx", tmp_path)
    spec["model"]["slot_size_array"] = "none"
    rows = pa.table({"d0": rows["d0"], **{f"s{n}": spread[arrays["keys_0"][:, n, 0]] for n in range(2)}})
    np.testing.assert_allclose(scores(build(tmp_path, spec), rows), expected("ncf"), atol=1e-5)


def test_one_of_several_outputs_is_ranked_by_its_label(tmp_path):
    spec, rows, _ = load("mmoe", "onnx")
    try_build(tmp_path, spec | {"top_k": {"k": 4, "over": "rows"}}).fails(2, "50k_label, married_label")
    (result,) = predict(
        build(tmp_path, spec | {"top_k": {"k": 4, "over": "rows", "score": "married_label"}}), rows
    ).to_pylist()
    assert result["row_index"] == np.argsort(-expected("mmoe")[:, 1])[:4].tolist()


def test_cache_settings_reach_both_files(tmp_path):
    spec = load("wdl", "native")[0]
    repository = build(
        tmp_path, spec, "--set", "model.parameter_server={gpucacheper: 0.25, volatile_db: {type: hash_map}}"
    )
    server = json.loads((repository / "ps.json").read_text())
    assert (server["models"][0]["gpucacheper"], server["volatile_db"]) == (0.25, {"type": "hash_map"})
    assert '"0.25"' in (repository / "wdl/config.pbtxt").read_text()
    try_build(tmp_path, spec, "--set", "model.parameter_server.gpucachper=1").fails(2, "'gpucacheper'")


def _relu(x):
    return np.maximum(x, 0)


# A layer on x, which is [rows, 2, 12] or flattened; the shapes of its weights; and its definition.
UNCOVERED = {
    "MLP": ({"mlp_param": {"num_outputs": [5, 3], "activations": ["Relu", "None"], "biases": [False, True]}}, [(24, 5), (5,), (5, 3), (3,)], lambda x, a, _, b, c: _relu(x @ a) @ b + c),
    "FusedInnerProduct": ({"fc_param": {"num_output": 4}}, [(24, 4), (4,)], lambda x, w, b: _relu(x @ w + b)),
    "MultiCross": ({"mc_param": {"num_layers": 1, "projection_dim": 3}}, [(24, 3), (3, 24), (24,)], lambda x, u, v, b: x * (x @ u @ v + b) + x),
    "Sigmoid": ({}, [], lambda x: 1 / (1 + np.exp(-x))),
    "Sub": ({"bottom": ["flat", "flat"]}, [], lambda x: x - x),
    "ReduceMean": ({"axis": 1}, [], lambda x: x.mean(1, keepdims=True)),
    "Reshape": ({"bottom": "embedding", "selected": [1]}, [], lambda x: x[:, 12:]),
}  # fmt: skip


@pytest.mark.parametrize("runtime", ["onnx", "native"])
@pytest.mark.parametrize("kind", UNCOVERED)
def test_layers_that_no_case_covers_follow_their_definition(tmp_path, kind, runtime):
    model = copy_case(HUGECTR / "ncf", tmp_path) / "model"
    settings, shapes, define = UNCOVERED[kind]
    spec, rows, arrays = load("ncf", runtime, tmp_path)
    vectors = np.zeros((480, 12))
    table = model / "ncf0_sparse_1000.model"
    vectors[np.fromfile(table / "key", "<i8")] = np.fromfile(table / "emb_vector", "<f4").reshape(-1, 12)
    weights = [np.random.default_rng(n).normal(0, 0.4, shape).astype("<f4") for n, shape in enumerate(shapes)]
    (model / "ncf_dense_1000.model").write_bytes(b"".join(block.tobytes() for block in weights))
    tail = [
        {"type": "Reshape", "bottom": "embedding", "top": "flat", "leading_dim": 24},
        {"type": kind, "bottom": "flat", "top": "tested", **settings},
        {"type": "ReduceSum", "bottom": "tested", "top": "logit", "axis": 1},
        {"type": "MultiCrossEntropyLoss", "bottom": ["logit", "label"], "top": "loss"},
    ]
    edit_graph(tmp_path, "ncf", lambda layers: [layers[0], layers[1] | {"top": "embedding"}, *tail])
    logits = define(vectors[arrays["keys_0"]].reshape(-1, 24), *weights).sum(1, keepdims=True)
    np.testing.assert_allclose(scores(build(tmp_path, spec), rows), 1 / (1 + np.exp(-logits)), atol=1e-5)
