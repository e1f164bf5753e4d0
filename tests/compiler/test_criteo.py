"""The whole pipeline, in process and through a real Triton."""

import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tritonclient.utils import InferenceServerException

import gen_ensemble
from gen_ensemble.repository.config import read_config
from gen_ensemble.runtime.server import Server
from tests.support import (
    COMMAND,
    CRITEO,
    build,
    cli,
    contents,
    criteo_spec,
    free_port,
    infer,
    post,
    predict,
    try_predict,
)

ROWS = pq.read_table(CRITEO / "input.parquet").drop_columns("label")
EXPECTED = np.load(CRITEO / "expected_scores.npy")
INT32 = {"*": {"dtype": "int32"}}


def as_int32(rows):
    return {name: rows[name].cast("int32").fill_null(-(2**31)).to_numpy()[:, None] for name in rows.column_names}


@pytest.fixture(scope="module", params=["onnx", "native"])
def repository(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("criteo"), criteo_spec(runtime=request.param, inputs=INT32))


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository) as running:
        yield running


@pytest.mark.parametrize("runtime", ["onnx", "native"])
@pytest.mark.parametrize("max_rows", [7, 1024])
def test_predict_matches_nvidias_scores(tmp_path, runtime, max_rows):
    repository = build(tmp_path, criteo_spec(runtime=runtime, serving={"max_rows": max_rows}))
    results = predict(repository, CRITEO / "input.parquet")
    assert results.column_names == ["OUTPUT0"]
    np.testing.assert_allclose(results["OUTPUT0"], EXPECTED, atol=1e-5)


@pytest.mark.parametrize("convert", [pa.Table.to_pandas, pa.Table.to_pylist, lambda table: table])
def test_python_api_takes_each_kind_of_rows(repository, convert):
    np.testing.assert_allclose(gen_ensemble.load(repository).predict(convert(ROWS))["OUTPUT0"], EXPECTED, atol=1e-5)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.ci_cases(2)
def test_triton_gives_the_same_scores(server, protocol):
    answer = infer(getattr(server, protocol), "deepfm_ens", as_int32(ROWS), protocol)
    np.testing.assert_allclose(answer["OUTPUT0"], EXPECTED[:, None], atol=1e-5)


def test_json_requests_are_accepted(server, repository):
    url = f"http://{server.http}/v2/models/deepfm_ens/infer"
    inputs = [
        {"name": name, "shape": [3, 1], "datatype": "INT32", "data": array.ravel().tolist()}
        for name, array in as_int32(ROWS[:3]).items()
    ]
    _, answer = post(url, json.dumps({"id": "1", "inputs": inputs}).encode())
    np.testing.assert_allclose(answer["outputs"][0]["data"], EXPECTED[:3], atol=1e-5)
    assert post(url, (repository / "request.json").read_bytes())[0] == 200


def test_no_rows_get_an_empty_answer(server, repository):
    assert infer(server.http, "deepfm_ens", as_int32(ROWS[:0]))["OUTPUT0"].shape == (0, 1)
    assert len(predict(repository, ROWS[:0])) == 0


def test_bad_requests_are_refused_by_name_and_the_server_lives(server):
    tensors = as_int32(ROWS)
    with pytest.raises(InferenceServerException, match="C7 must have as many rows"):
        infer(server.http, "deepfm_ens", tensors | {"C7": tensors["C7"][:1]})
    with pytest.raises(InferenceServerException, match="at most 1024 rows"):
        infer(server.http, "deepfm_ens", as_int32(pa.concat_tables([ROWS] * 11)))
    assert len(infer(server.http, "deepfm_ens", tensors)["OUTPUT0"]) == 100


def test_predict_names_a_missing_or_misread_column(repository):
    renamed = ROWS.rename_columns([name.replace("I3", "i3") for name in ROWS.column_names]).drop_columns("C2")
    try_predict(repository, renamed).fails(1, "lacks the column", "C2")
    too_large = ROWS.set_column(ROWS.schema.get_field_index("C1"), "C1", pa.array([2**40] * 100))
    try_predict(repository, too_large).fails(1, "C1 must hold int32")


def test_native_paths_lie_under_the_root_and_exist(tmp_path):
    repository = build(tmp_path, criteo_spec(runtime="native"), "--root", "/srv/my models/")
    (entry,) = json.loads((repository / "ps.json").read_text())["models"]
    config = read_config(repository / "deepfm")
    for path in (entry["network_file"], entry["dense_file"], *entry["sparse_files"]):
        assert (repository / Path(path).relative_to("/srv/my models")).exists()
    assert config.parameters["config"].string_value == entry["network_file"]
    assert config.max_batch_size == entry["max_batch_size"]
    assert config.instance_group[0].kind == config.instance_group[0].KIND_GPU
    for name, data in contents(repository).items():
        assert "_opt_" not in str(name)
        assert str(tmp_path).encode() not in data
        assert str(CRITEO).encode() not in data


def test_the_native_runner_reads_ps_json(tmp_path):
    repository = build(tmp_path, criteo_spec(runtime="native"))
    path = repository / "ps.json"
    path.write_text(path.read_text().replace("/models/deepfm/1/deepfm_dense", "/elsewhere/deepfm_dense"))
    try_predict(repository, ROWS).fails(1, "/elsewhere/deepfm_dense", "outside")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.ci_cases(1)
def test_stopping_serve_leaves_nothing_behind(tmp_path, stop):
    repository = build(tmp_path / "mes modèles; (1)", criteo_spec(runtime="native", inputs=INT32))
    before = contents(repository)
    port = str(free_port(2))
    command = [*COMMAND, "serve", repository, "--port", port]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert "Ready" in process.stdout.readline()
        children = psutil.Process(process.pid).children(recursive=True)
        prefix = re.search(r"prefix-name=(\S+)", " ".join(children[0].cmdline()))[1]
        assert any(name.startswith(prefix) for name in os.listdir("/dev/shm"))
        scores = infer(f"127.0.0.1:{int(port) + 1}", "deepfm_ens", as_int32(ROWS), "grpc")["OUTPUT0"]
        process.send_signal(stop)
        assert "temporary copy runs on the CPU" in process.communicate(timeout=60)[1]
    np.testing.assert_allclose(scores[:, 0], EXPECTED, atol=1e-5)
    assert process.returncode == 0
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    assert not any(name.startswith(prefix) for name in os.listdir("/dev/shm"))
    assert contents(repository) == before


def test_a_servers_ports_are_given_to_nobody_else_while_it_starts(repository):
    servers = [Server(repository) for _ in range(100)]
    theirs = {int(address.split(":")[1]) for one in servers for address in (one.http, one.grpc)}
    for _ in range(2000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in theirs


def test_serve_names_a_busy_port(repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli("serve", repository, "--port", taken.getsockname()[1]).fails(1, "cannot listen on port", "--port")
