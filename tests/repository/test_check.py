"""`check` against the verdict of a real Triton."""

import json
import urllib.request

import pytest

from gen_ensemble.runtime.server import Server
from tests.support import build, cli, criteo_spec
from tests.support.handwritten_repository import SOUND, STEP, E, M, write

WARM = 'model_warmup { name: "w" batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 %s } } }'
BROKEN = {
    "syntax": (M, "", "{"),
    "unknown field": (M, "", "max_batch: 3"),
    "wrong name": (M, 'name: "@m"', 'name: "other"'),
    "unknown backend": (M, '"python"', '"pyton"'),
    "platform mismatch": (M, '"python"', '"pytorch" platform: "onnxruntime_onnx"'),
    "negative batch": (M, "max_batch_size: 8", "max_batch_size: -1"),
    "no type": (M, "data_type: TYPE_FP32 dims: [1]", "dims: [1]"),
    "no dims": (M, "dims: [1]", ""),
    "zero dim": (M, "dims: [1]", "dims: [0]"),
    "bad reshape": (M, "dims: [2]", "dims: [2] reshape { shape: [3] }"),
    "image format": (M, "dims: [2]", "dims: [2] format: FORMAT_NCHW"),
    "labels": (M, "dims: [3]", 'dims: [3] label_filename: "labels.txt"'),
    "preferred size": (M, "", "dynamic_batching { preferred_batch_size: [16] }"),
    "priority": (M, "", "dynamic_batching { priority_levels: 2 default_priority_level: 3 }"),
    "gpus on cpu": (M, "", "instance_group { kind: KIND_CPU gpus: [0] }"),
    "batch input": (M, "", 'batch_input { target_name: "n" data_type: TYPE_INT64 source_input: "x" }'),
    "warm-up dims": (M, "", WARM % "dims: [-1] zero_data: true"),
    "warm-up file": (M, "", WARM % 'dims: [2] input_data_file: "x"'),
    "version policy": (M, "", "version_policy { specific { versions: [2] } }"),
    "no version": ("m/1", "", None),
    "script syntax": ("m/1/model.py", "", "def ("),
    "no class": ("m/1/model.py", "TritonPythonModel", "Model"),
    "no ensemble version": ("e/1", "", None),
    "no ensemble config": (E, "", None),
    "ensemble backend": (E, "", 'backend: "python"'),
    "ensemble instances": (E, "", "instance_group { kind: KIND_CPU }"),
    "no platform": (E, 'platform: "ensemble"', ""),
    "no steps": (E, STEP, ""),
    "unknown model": (E, 'model_name: "@m"', 'model_name: "nobody"'),
    "contains itself": (E, 'model_name: "@m"', 'model_name: "@e"'),
    "unknown version": (E, "model_version: -1", "model_version: 3"),
    "no version given": (E, "model_version: -1", ""),
    "unknown key": (E, 'key: "x"', 'key: "w"'),
    "unknown output key": (E, 'key: "y"', 'key: "w"'),
    "unmapped input": (M, "", 'input { name: "z" data_type: TYPE_FP32 dims: [1] }'),
    "unused input": (E, "", 'input { name: "z" data_type: TYPE_FP32 dims: [1] }'),
    "unwritten output": (E, "", 'output { name: "z" data_type: TYPE_FP32 dims: [1] }'),
    "unread tensor": (E, 'value: "out" }', 'value: "out" } output_map { key: "spare" value: "z" }'),
    "two writers": (E, STEP, STEP + STEP),
    "type": (E, "TYPE_FP32 dims: [2]", "TYPE_FP64 dims: [2]"),
    "shape": (E, "dims: [3]", "dims: [4]"),
    "batch too large": (E, "max_batch_size: 4", "max_batch_size: 16"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("served"), flags=["--model-control-mode=explicit", "--strict-readiness=false"]
    ) as running:
        yield running


def triton_loads(server, prefix, change):
    write(server.repository, prefix, change)
    url = f"http://{server.http}/v2/repository/models/{prefix}"
    try:
        urllib.request.urlopen(f"{url}e/load", b"", timeout=20)
    except urllib.error.HTTPError:
        return False
    finally:
        urllib.request.urlopen(f"{url}m/unload", b"", timeout=20)
    return True


@pytest.mark.parametrize("name", [*SOUND, *BROKEN])
@pytest.mark.ci_cases(26)
def test_check_agrees_with_triton(server, tmp_path, name):
    change = (SOUND | BROKEN)[name]
    assert triton_loads(server, name.replace(" ", "_"), change) == (name in SOUND)
    result = cli("check", write(tmp_path, "", change), "--json")
    findings = json.loads(result.out)["findings"]
    assert (result.status, bool(findings)) == ((0, False) if name in SOUND else (1, True)), findings
    assert all(finding["where"] and finding["remedy"] for finding in findings)


def test_all_findings_come_at_once(tmp_path):
    write(tmp_path, "", (E, 'name: "out"', 'name: "in"'))
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / "m/1/model.py").unlink()  # Triton gives no verdict on this one: its load hangs
    out = cli("check", tmp_path).fails(1).out
    for phrase in ("both an input and an output", ".ipynb_checkpoints", "m/1/model.py"):
        assert phrase in out


@pytest.mark.parametrize(
    ("runtime", "file", "old", "new", "phrase"),
    [
        ("native", "ps.json", '"max_batch_size": 1024', '"max_batch_size": 64', "max_batch_size is 64"),
        ("native", "ps.json", '"model": "deepfm"', '"model": "other"', "no entry for deepfm"),
        ("native", "ps.json", "embedding_vecsize_per_table", "other", "lacks embedding_vecsize_per_table"),
        ("native", "ps.json", "/models/deepfm/1/deepfm_d", "/home/me/deepfm_d", "outside the root /models"),
        ("native", "ps.json", "sparse_0", "sparse_1", "not in the repository"),
        ("native", "ps.json", "true", "false", "supportlonglong"),
        ("native", "ps.json", "{", "", "cannot read it"),
        ("native", "deepfm/config.pbtxt", "count: 1", "count: 9", "num_of_worker_buffer_in_pool"),
        ("onnx", "deepfm/config.pbtxt", "dims: [1]", "dims: [-1]", "but [-1, 1] in the model"),
    ],
)
@pytest.mark.slow
def test_contracts_of_the_native_backends(tmp_path, runtime, file, old, new, phrase):
    repository = build(tmp_path, criteo_spec(runtime=runtime, serving={"fuse": False}))
    cli("check", repository).passes()
    (repository / file).write_text((repository / file).read_text().replace(old, new, 1))
    assert phrase in cli("check", repository).fails(1).out


def test_a_backend_that_the_image_lacks_is_named(tmp_path):
    repository = build(tmp_path, criteo_spec(runtime="native"))
    out = cli("check", repository, "--image", "nvcr.io/nvidia/merlin/merlin-hugectr:24.06").fails(1).out
    assert "has no hugectr backend" in out
    assert "merlin-hugectr:23.08" in out
