"""Steps are fused, and their instances follow the server's cores, unless the spec says otherwise."""

import json
import os
import urllib.request

import numpy as np
import onnx
import pyarrow as pa
import pytest
from onnx import helper, numpy_helper

from gen_ensemble.repository.config import read_config
from gen_ensemble.repository.instances import scaled_configs, usable_cores, usable_memory
from gen_ensemble.runtime.server import Server
from tests.support import build, cli, contents, free_port, infer, predict, save_identity, try_build

RANKED = {"name": "m", "top_k": {"k": 2, "over": "rows"}}


def steps(repository):
    return [step.model_name for step in read_config(repository / "m_ens").ensemble_scheduling.step]


def served_instances(server, step):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{server.http}/v2/models/{step}/config") as response:
        return json.load(response)["instance_group"][0]["count"]


@pytest.mark.parametrize(
    ("serving", "fused"),
    [
        ({}, True),
        ({"model": {"threads": 2, "instances": 3}}, True),
        ({"fuse": False}, False),
        ({"model": {"device": "gpu"}}, False),
        ({"model": {"dynamic_batching": True}}, False),
        ({"top_k": {"instances": 3}}, False),
        ({"top_k": {"instances": 3}, "fuse": True}, True),
    ],
)
def test_steps_are_fused_unless_that_would_override_a_setting(tmp_path, serving, fused):
    repository = build(tmp_path, RANKED | {"model": save_identity(tmp_path), "serving": serving})
    assert steps(repository) == (["m"] if fused else ["m_nvt", "m", "m_topk"])


def test_a_model_that_cannot_be_fused_stays_a_step(tmp_path):
    """The first version of LabelEncoder has attributes that later ones lack."""
    x = helper.make_tensor_value_info("x", onnx.TensorProto.STRING, ["rows", 1])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.INT64, ["rows", 1])
    node = helper.make_node("LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", classes_strings=["a", "b", "c"])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(
        helper.make_model(helper.make_graph([node], "g", [x], [y]), opset_imports=opsets, ir_version=8),
        tmp_path / "m.onnx",
    )
    spec = RANKED | {"model": {"framework": "onnx", "path": "m.onnx"}}
    repository = build(tmp_path, spec)
    assert "m_topk" in steps(repository)
    assert predict(repository, pa.table({"x": ["b", "a", "c"]}))["row_index"].to_pylist() == [[2, 0]]
    try_build(tmp_path, spec | {"serving": {"fuse": True}}).fails(2, "serving.fuse")


@pytest.mark.server
def test_a_server_gives_each_step_the_instances_that_its_cores_can_run(tmp_path, monkeypatch):
    serving = {"model": {"threads": 3}, "top_k": {"instances": 2}}
    repository = build(tmp_path, RANKED | {"model": save_identity(tmp_path), "serving": serving})
    before = contents(repository)
    monkeypatch.setenv("GEN_ENSEMBLE_CORES", "3")
    with Server(repository) as server:
        assert [served_instances(server, step) for step in steps(repository)] == [3, 1, 2]
        assert infer(server.http, "m_ens", {"x": np.float32([[1], [3], [2]])})["row_index"].tolist() == [[1, 2]]
    assert contents(repository) == before


def test_instances_stop_where_memory_would_run_out(tmp_path, monkeypatch):
    repository = build(tmp_path, RANKED | {"model": save_identity(tmp_path)})
    monkeypatch.setenv("GEN_ENSEMBLE_CORES", "64")
    with (repository / "m" / "1" / "weights").open("wb") as sparse:
        sparse.truncate(usable_memory() // 28)
    assert b"count: 3\n" in scaled_configs(repository)["m"]


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/pod/own", {"pod/cpu.max": "50000 100000", "pod/own/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_containers_cpu_limit_counts(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.delenv("GEN_ENSEMBLE_CORES")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.graph
@pytest.mark.parametrize("fuse", [False, True])
def test_an_embedding_table_is_mapped_rather_than_copied(tmp_path, fuse):
    table = np.random.default_rng(0).standard_normal((300_000, 1)).astype(np.float32)
    x = helper.make_tensor_value_info("x", onnx.TensorProto.INT64, ["rows"])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", 1])
    graph = helper.make_graph(
        [helper.make_node("Gather", ["t", "x"], ["y"])], "g", [x], [y], [numpy_helper.from_array(table, "t")]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "m.onnx")
    repository = build(
        tmp_path, {"name": "m", "model": {"framework": "onnx", "path": "m.onnx"}, "serving": {"fuse": fuse}}
    )
    assert (repository / "m" / "1" / "model.onnx").stat().st_size < table.nbytes / 10
    assert predict(repository, pa.table({"x": [7, 299_999]}))["y"].to_pylist() == table[[7, 299_999], 0].tolist()


@pytest.mark.server
def test_a_folder_without_backends_is_refused(tmp_path):
    repository = build(tmp_path, RANKED | {"model": save_identity(tmp_path)})
    cli("serve", repository, "--port", free_port(2), "--backends", tmp_path).fails(2, "holds no backend")
