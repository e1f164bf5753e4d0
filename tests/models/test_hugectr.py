"""HugeCTR dumps without a workflow, against NVIDIA's converter."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gen_ensemble
from gen_ensemble.repository.config import read_config, write_config
from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, cli, copy_case, predict, try_build, try_predict
from tests.support.hugectr_dumps import write_tables
from tests.support.parity import request_tensors, through_triton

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


@pytest.mark.newest
@pytest.mark.parametrize("name", NATIVE)
def test_native_gets_the_backends_own_tensors(tmp_path, name):
    spec, rows, arrays = load(name, "native")
    repository = build(tmp_path, spec)
    np.testing.assert_allclose(scores(repository, rows), expected(name), atol=1e-5)
    traced = gen_ensemble.load(repository).ensemble.trace(request_tensors(repository, rows))
    for tensor in ("DES", "CATCOLUMN", "ROWINDEX"):
        np.testing.assert_array_equal(traced[f"to_model:{tensor}"], arrays[tensor], strict=True)


@pytest.mark.newest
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


@pytest.mark.newest
@pytest.mark.parametrize(("name", "phrase"), [("mmoe", "one score per row"), ("multihot_bn", "BatchNorm")])
def test_native_refuses_what_the_backend_serves_wrongly(tmp_path, name, phrase):
    try_build(tmp_path, load(name, "native")[0]).fails(2, phrase, "runtime: onnx")


@pytest.mark.parametrize("value", [-1, 180, None])
def test_an_id_outside_its_slot_is_refused(tmp_path, value):
    spec, rows, _ = load("ncf", "onnx")
    try_predict(build(tmp_path, spec), rows[:1].set_column(2, "s1", pa.array([value], pa.int64()))).fails(1, "s1 must")


def test_an_unknown_code_in_the_slot_before_is_refused(tmp_path):
    spec, _, _ = load("ncf", "onnx")
    (tmp_path / "s1.json").write_text(json.dumps(list(range(180))))
    spec["encoders"] = {"s1": {"vocabulary": "s1.json", "unknown": -1}}
    try_build(tmp_path, spec).fails(2, "encoders.s1.unknown", "outside its slot")


def test_slot_sizes_that_the_dump_proves_need_no_stating(tmp_path):
    spec, rows, _ = load("dlrm", "onnx")
    sizes = spec["model"].pop("slot_size_array")
    assert "offsets follow the graph's slot_size_array" in try_build(tmp_path, spec).passes().err
    np.testing.assert_allclose(scores(tmp_path / "out/model_repository", rows), expected("dlrm"), atol=1e-5)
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


@pytest.mark.newest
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
    "Sub": ({"bottom": ["left", "right"]}, [], lambda x: x[:, :12] - x[:, 12:]),
    "ReduceMean": ({"axis": 1}, [], lambda x: x.mean(1, keepdims=True)),
    "Reshape": ({"bottom": "embedding", "selected": [1]}, [], lambda x: x[:, 12:]),
}  # fmt: skip


def one_layer(tmp_path, kind, runtime, default=0.0):
    """A spec for a model of that layer, its rows and their scores, if unknown keys give `default`."""
    model = copy_case(HUGECTR / "ncf", tmp_path) / "model"
    settings, shapes, define = UNCOVERED[kind]
    spec, rows, arrays = load("ncf", runtime, tmp_path)
    vectors = np.full((480, 12), default)
    table = model / "ncf0_sparse_1000.model"
    vectors[np.fromfile(table / "key", "<i8")] = np.fromfile(table / "emb_vector", "<f4").reshape(-1, 12)
    weights = [np.random.default_rng(n).normal(0, 0.4, shape).astype("<f4") for n, shape in enumerate(shapes)]
    (model / "ncf_dense_1000.model").write_bytes(b"".join(block.tobytes() for block in weights))
    tail = [
        {"type": "Reshape", "bottom": "embedding", "top": "flat", "leading_dim": 24},
        {"type": "Slice", "bottom": "flat", "top": ["left", "right"], "ranges": [[0, 12], [12, 24]]},
        {"type": kind, "bottom": "flat", "top": "tested", **settings},
        {"type": "ReduceSum", "bottom": "tested", "top": "logit", "axis": 1},
        {"type": "MultiCrossEntropyLoss", "bottom": ["logit", "label"], "top": "loss"},
    ]
    edit_graph(tmp_path, "ncf", lambda layers: [layers[0], layers[1] | {"top": "embedding"}, *tail])
    logits = define(vectors[arrays["keys_0"]].reshape(-1, 24), *weights).sum(1, keepdims=True)
    return spec, rows, 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize("runtime", ["onnx", "native"])
@pytest.mark.parametrize("kind", UNCOVERED)
def test_layers_that_no_case_covers_follow_their_definition(tmp_path, kind, runtime):
    spec, rows, defined = one_layer(tmp_path, kind, runtime)
    np.testing.assert_allclose(scores(build(tmp_path, spec), rows), defined, atol=1e-5)


@pytest.mark.newest
@pytest.mark.parametrize(("name", "runtime"), [("wdl", "onnx"), ("wdl", "native"), ("mmoe", "onnx")])
def test_a_graph_for_inference_ends_in_sigmoid(tmp_path, name, runtime):
    def without_loss(layer):
        return layer | {"type": "Sigmoid", "bottom": layer["bottom"][0]} if "Loss" in layer["type"] else layer

    copy_case(HUGECTR / name, tmp_path)
    edit_graph(tmp_path, name, lambda layers: [without_loss(layer) for layer in layers])
    spec, rows, _ = load(name, runtime, tmp_path)
    np.testing.assert_allclose(scores(build(tmp_path, spec), rows), expected(name), atol=1e-5)
    edit_graph(tmp_path, name, lambda layers: layers[:-1])
    try_build(tmp_path, spec).fails(1, "its output is unknown")


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.newest
def test_a_fused_layer_turns_mixed_precision_on_and_does_not_load_without_it(tmp_path):
    spec, rows, _ = one_layer(tmp_path, "FusedInnerProduct", "native")
    off = ["--set", "model.parameter_server.use_mixed_precision=false"]
    try_build(tmp_path, spec, *off).fails(2, "use_mixed_precision", "no FusedInnerProduct layer without")
    assert "only with mixed precision, so that is on" in try_build(tmp_path, spec).passes().err
    repository = tmp_path / "out/model_repository"
    assert json.loads((repository / "ps.json").read_text())["models"][0]["use_mixed_precision"] is True
    config = read_config(repository / "ncf")
    assert config.parameters["mixed_precision"].string_value == "true"
    config.parameters["mixed_precision"].string_value = "false"
    write_config(config, repository / "ncf")
    assert "no FusedInnerProduct layer without" in cli("check", repository).fails(1).out
    try_predict(repository, rows).fails(1, "does not load", "no FusedInnerProduct layer without")


@pytest.mark.newest
@pytest.mark.parametrize(
    "layer",
    [
        {"type": "Sub", "bottom": ["left", "right"]},
        {"type": "ReduceMean", "axis": 1},
        {"type": "Softmax"},
        {"type": "Scale", "scale_param": {"axis": 0, "factor": 2.0}},
    ],
    ids=lambda layer: layer["type"],
)
def test_layers_that_mixed_precision_lacks(tmp_path, layer):
    spec, _, _ = one_layer(tmp_path, "Sigmoid", "native")
    edit_graph(tmp_path, "ncf", lambda layers: [one | layer if one.get("top") == "tested" else one for one in layers])
    on = ["--set", "model.parameter_server.use_mixed_precision=true"]
    try_build(tmp_path, spec, *on).fails(2, f"no {layer['type']} layer with mixed precision")
    fused = {"type": "FusedInnerProduct", "bottom": "flat", "top": "fused", "fc_param": {"num_output": 1}}
    edit_graph(tmp_path, "ncf", lambda layers: [*layers[:3], fused, *layers[3:]])
    np.zeros(25, "<f4").tofile(tmp_path / "ncf/model/ncf_dense_1000.model")
    try_build(tmp_path, spec).fails(2, "FusedInnerProduct only with", "runtime: onnx")


@pytest.mark.newest
def test_an_image_from_before_the_mlp_layer_is_refused(tmp_path):
    spec, _, _ = one_layer(tmp_path, "MLP", "native")
    try_build(tmp_path, spec, "--set", "target.image=merlin-hugectr:22.10").fails(2, "no MLP layer in release 22.10")


@pytest.mark.newest
def test_an_unknown_key_gets_the_default_where_the_backend_reads_it(tmp_path):
    spec, rows, defined = one_layer(tmp_path, "Sub", "native", default=0.25)
    repository = build(tmp_path, spec, "--set", "model.parameter_server.default_value_for_each_table=[0.25]")
    layer = json.loads((repository / "ncf/1/ncf.json").read_text())["layers"][1]
    assert layer["sparse_embedding_hparam"]["default_emb_vec_value"] == 0.25
    np.testing.assert_allclose(scores(repository, rows), defined, atol=1e-5)

    # Only a static cache reads the value in ps.json. Each edit is to a copy, since `predict` keeps what it has loaded.
    repository = shutil.copytree(repository, tmp_path / "edited/out/model_repository")
    replace_text(repository / "ps.json", "0.25", "0.0")
    np.testing.assert_allclose(scores(repository, rows), defined, atol=1e-5)
    repository = shutil.copytree(repository, tmp_path / "static/out/model_repository")
    replace_text(repository / "ps.json", '"gpucache"', '"embedding_cache_type": "static", "gpucache"')
    zeros = one_layer(tmp_path / "zeros", "Sub", "native")[2]
    assert np.abs(zeros - defined).max() > 0.1
    np.testing.assert_allclose(scores(repository, rows), zeros, atol=1e-5)
    for wrong in ("[]", "[a]"):
        flag = f"model.parameter_server.default_value_for_each_table={wrong}"
        try_build(tmp_path, spec, "--set", flag).fails(2, "one number for each")


@pytest.mark.newest
@pytest.mark.parametrize(
    ("file", "old", "new", "phrase"),
    [
        ("ps.json", '"gpucache": true', '"gpucache": false', "gpucache differs"),
        ("ps.json", '"hit_rate_threshold": 1.0', '"hit_rate_threshold": 0.5', "hit_rate_threshold is higher"),
        ("ncf/config.pbtxt", "count: 1", "count: 9", "num_of_worker_buffer_in_pool"),
        ("ncf/config.pbtxt", "TYPE_INT32", "TYPE_INT64", "ROWINDEX must be int32"),
    ],
)
def test_the_runner_refuses_to_load_what_the_backend_refuses(tmp_path, file, old, new, phrase):
    spec, rows, _ = load("ncf", "native")
    repository = build(tmp_path, spec)
    replace_text(repository / file, old, new)
    try_predict(repository, rows).fails(1, "does not load", phrase)


def summed(slots, columns):
    return 1 / (1 + np.exp(-sum(vectors[ids] for vectors, ids in zip(slots, columns, strict=True))))[:, None]


ONE_HOT = "LocalizedSlotSparseEmbeddingOneHot"


@pytest.mark.parametrize("runtime", ["onnx", "native"])
@pytest.mark.parametrize(
    ("tables", "stated"),
    [([[5, 7, 4]], "none"), ([[5, 7, 4]], [5, 7, 4]), ([[5, 7], [4, 6]], None), ([[5, 7], [4, 6]], [5, 7, 4, 6])],
)
def test_a_one_hot_layer_adds_its_own_offsets_from_zero(tmp_path, tables, stated, runtime):
    slots = write_tables(tmp_path / "dump", ONE_HOT, tables)
    columns = {f"s{n}": np.arange(7) % len(vectors) for n, vectors in enumerate(slots)}
    model = {"framework": "hugectr", "path": "dump", "runtime": runtime, "sparse": list(columns)}
    spec = {"name": "m", "model": model | ({"slot_size_array": stated} if stated else {})}
    built = try_build(tmp_path, spec).passes()
    repository = tmp_path / "out/model_repository"
    np.testing.assert_allclose(scores(repository, pa.table(columns)), summed(slots, columns.values()), atol=1e-6)
    assert "adds its own slot offsets" in built.err
    try_predict(repository, pa.table(columns | {"s0": [5] * 7})).fails(1, "s0 must be from 0 to 4")
    other = f"model.slot_size_array={[9] * len(slots)}"
    try_build(tmp_path, spec, "--set", other).fails(2, "adds its own offsets", "Remove this key")


def test_a_native_model_with_no_dense_features_through_triton(tmp_path):
    slots = write_tables(tmp_path / "dump", ONE_HOT, [[5, 7]])
    columns = {"s0": np.arange(3), "s1": np.arange(3)}
    model = {"framework": "hugectr", "path": "dump", "runtime": "native", "sparse": list(columns)}
    repository = build(tmp_path, {"name": "m", "model": model})
    with Server(repository) as server:
        served = through_triton(server, repository, pa.table(columns))["OUTPUT0"].to_pylist()
    np.testing.assert_allclose(np.ravel(served), summed(slots, columns.values()).ravel(), atol=1e-6)


@pytest.fixture
def encoded():
    """A spec for the dump in `dump` after a workflow, the ids that NVTabular gave, and their cardinalities."""
    case, names = CASES / "workflows/23.08-criteo", ["C1", "C2"]
    model = {"framework": "hugectr", "path": "dump", "runtime": "onnx", "sparse": names}
    ids = [pq.read_table(case / "expected.parquet")[name].to_numpy() for name in names]
    sizes = [len(pq.read_table(case / f"workflow/categories/unique.{name}.parquet")) + 3 for name in names]
    return {"name": "m", "workflow": {"path": str(case / "workflow")}, "model": model}, case, ids, sizes


def test_a_one_hot_layer_may_have_more_room_than_the_workflow_has_ids(tmp_path, encoded):
    spec, case, ids, sizes = encoded
    slots = write_tables(tmp_path / "dump", ONE_HOT, [[size + 10 for size in sizes]])
    served = predict(build(tmp_path, spec), case / "input.parquet")["OUTPUT0"].to_pylist()
    np.testing.assert_allclose(np.ravel(served), summed(slots, ids).ravel(), atol=1e-6)


@pytest.mark.newest
def test_the_graphs_sizes_are_not_taken_where_the_workflows_fit_too(tmp_path, encoded):
    spec, _, _, sizes = encoded
    write_tables(tmp_path / "dump", "LocalizedSlotSparseEmbeddingHash", [[sizes[0] + 1, sizes[1]]], stored=[2, 3])
    try_build(tmp_path, spec).fails(2, "model.slot_size_array", "fit `workflow` as well")


@pytest.mark.newest
def test_the_snapshot_is_named(tmp_path):
    model = copy_case(HUGECTR / "ncf", tmp_path) / "model"
    spec = load("ncf", "native", tmp_path)[0]

    def save(iteration):
        shutil.copy(model / "ncf_dense_1000.model", model / f"ncf_dense_{iteration}.model")
        shutil.copytree(model / "ncf0_sparse_1000.model", model / f"ncf0_sparse_{iteration}.model")

    save(500)
    assert "Snapshot 1000 is served, the newest of 2" in try_build(tmp_path, spec).passes().err
    save(0)
    try_build(tmp_path, spec).fails(2, "model.snapshot", "snapshot 0 may be newer than snapshot 1000")
    assert (build(tmp_path, spec, "--set", "model.snapshot=0") / "ncf/1/ncf_dense_0.model").exists()


@pytest.mark.newest
def test_other_json_files_beside_the_graph_do_not_matter(tmp_path):
    case = copy_case(HUGECTR / "dcn", tmp_path)
    graph = next(path for path in case.rglob("*.json") if '"layers"' in path.read_text() and ".ntp" not in path.name)
    graph.rename(graph.with_name("graph.json"))
    graph.with_name("metrics.json").write_text('{"auc": 0.7}\n{"auc": 0.8}\n')
    spec, rows, _ = load("dcn", "onnx", tmp_path)
    np.testing.assert_allclose(scores(build(tmp_path, spec), rows), expected("dcn"), atol=1e-5)
