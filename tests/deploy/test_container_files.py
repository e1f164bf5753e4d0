"""The generated container files, without a container engine."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml
from google.cloud.devtools import cloudbuild_v1

from gen_ensemble.repository.config import read_config
from gen_ensemble.runtime.server import Server
from tests.support import CASES, ROOT, build, contents, criteo_spec, try_build
from tests.support.fakes.storage import FakeStorage
from tests.support.hugectr_dumps import write_tables

AWKWARD = "/srv/mes modèles; #1 & (2)"


@pytest.fixture(scope="module", params=["onnx", "native"])
def out(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("out"), criteo_spec(runtime=request.param), "--root", AWKWARD).parent


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return build(tmp_path_factory.mktemp("native"), criteo_spec(runtime="native"))


@pytest.fixture
def storage(native):
    with FakeStorage(page_size=3) as fake:
        fake.objects.update({f"b/p/{name}": data for name, data in contents(native).items()})
        fake.objects["b/p-other/manifest.json"] = b"{}"
        yield fake


def echoing(folder, name):
    """A program that prints its arguments as JSON."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    path.chmod(0o755)
    return path.parent


def start(native, folder, *arguments, **variables):
    environment = {"PATH": f"{echoing(folder, 'bin/tritonserver')}:{os.environ['PATH']}", **variables}
    command = [native.parent / "entrypoint.sh", folder / "my root", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_scripts_pass_shellcheck(out, tool):
    subprocess.run([tool("shellcheck"), out / "entrypoint.sh", *(ROOT / "scripts").iterdir()], check=True)
    for step in yaml.safe_load((out / "cloudbuild.yaml").read_text())["steps"]:
        subprocess.run([tool("shellcheck"), "-"], input=step["script"], text=True, check=True)


def test_compose_accepts_the_file_and_asks_for_a_gpu_only_where_needed(out, tool):
    command = [tool("docker-compose"), "--project-directory", out, "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command))["services"]
    assert ("deploy" in services["triton"]) == (out / "model_repository/ps.json").exists()
    assert {port["host_ip"] for port in services["triton"]["ports"]} == {"127.0.0.1"}
    assert f"@{AWKWARD}/request.json" in services["request"]["entrypoint"]


def test_only_python_steps_bring_packages(out):
    native = (out / "model_repository/ps.json").exists()
    dockerfile = (out / "Dockerfile.triton").read_text()
    assert ("onnxruntime==" in dockerfile) == ("pip" in dockerfile) == ("merlin-hugectr:23.08" in dockerfile) == native


def test_cloud_build_parses_and_its_substitutions_are_consistent(out):
    values = yaml.safe_load((out / "cloudbuild.yaml").read_text())
    message = cloudbuild_v1.Build.from_json(json.dumps(values))
    assert [step.id for step in message.steps] == [
        "install",
        "build",
        "verify",
        "image",
        "smoke-test",
        "registry",
        "push",
        "deploy",
    ]
    for step in values["steps"]:
        del step["script"]
    assert set(re.findall(r"\$\{?(\w+)", json.dumps(values))) == {*message.substitutions, "PROJECT_ID", "BUILD_ID"}
    assert message.options.substitution_option.name == "ALLOW_LOOSE"


# Stands in for a container of the image, by running each command here, against the test's server.
DOCKER = """
import os, sys
arguments = [word for word in sys.argv[1:] if word != "--interactive"]
if arguments[0] == "exec":
    command = [word.replace("127.0.0.1:8000", os.environ["SERVER"]) for word in arguments[2:]]
    os.execvp(command[0], command)
print("container")
"""


def test_the_gpu_smoke_test_sends_the_first_step_only_what_it_takes(tmp_path, tool):
    tool("curl")
    root = tmp_path / "my build/out/model_repository"
    (tmp_path / "my build").mkdir()
    write_tables(tmp_path / "my build/dump", "LocalizedSlotSparseEmbeddingHash", [[500, 500]], stored=[3])
    spec = {
        "name": "m",
        "workflow": {"path": str(CASES / "workflows/23.08-criteo/workflow"), "engine": "nvtabular"},
        "model": {"framework": "hugectr", "path": "dump", "runtime": "onnx", "sparse": ["C1", "C2"]},
        "top_k": {"k": 2, "over": "rows", "item": "C3"},
        "serving": {"model": {"device": "gpu"}},
    }
    build(tmp_path / "my build", spec, "--root", root)
    assert len(read_config(root / "m_nvtabular").input) < len(read_config(root / "m_ens").input)
    (tmp_path / "docker").write_text(f"#!{sys.executable}{DOCKER}")
    (tmp_path / "docker").chmod(0o755)
    script = yaml.safe_load((root.parent / "cloudbuild.yaml").read_text())["steps"][4]["script"]
    with Server(root, flags=["--model-control-mode=explicit", "--load-model=m_nvtabular"]) as server:
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SERVER": server.http, "IMAGE": "image"}
        smoked = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert smoked.returncode == 0, smoked.stderr
    assert '"model_name":"m_nvtabular"' in smoked.stdout


def test_cloud_build_repeats_the_command_line_as_text(tmp_path):
    override = "inputs={'C1': {dtype: float64}} # $(touch x) `touch x` \"$HOME\"\n"
    out = build(tmp_path, criteo_spec(), "--set", override).parent
    echoing(tmp_path, ".cloudbuild/venv/bin/gen-ensemble")
    script = yaml.safe_load((out / "cloudbuild.yaml").read_text())["steps"][1]["script"]
    arguments = json.loads(subprocess.check_output(["bash", "-c", script], cwd=tmp_path))
    assert arguments == ["build", "./spec.yaml", f"--set={override}", "--out", ".cloudbuild/out"]
    assert not (tmp_path / "x").exists()


@pytest.mark.slow
@pytest.mark.ci_cases(1)
def test_the_bundled_wheel_installs_and_repeats_the_build(out, tmp_path):
    (wheel,) = out.glob("container/*.whl")
    assert zipfile.ZipFile(wheel).testzip() is None
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-index",
        "--no-deps",
        "--target",
        tmp_path / "site",
        wheel,
    ]
    subprocess.run(install, check=True)
    command = [
        tmp_path / "site/bin/gen-ensemble",
        "build",
        out.parent / "spec.yaml",
        "--root",
        AWKWARD,
        "--out",
        tmp_path / "out",
    ]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert contents(tmp_path / "out") == contents(out)


@pytest.mark.parametrize("root", ["/a$HOME", '/a"b', "/a'b", "/a\nRUN id", "/a\\b"])
def test_a_root_that_cannot_stay_text_is_refused(tmp_path, root):
    try_build(tmp_path, criteo_spec(), "--root", root).fails(2, "--root", "not allowed")


def test_the_entrypoint_fetches_relocates_and_passes_flags(native, storage, tmp_path):
    storage.fail_next = 2
    variables = {"AIP_STORAGE_URI": "gs://b/p", "STORAGE_EMULATOR_HOST": storage.url, "AIP_MODE": "PREDICTION"}
    root = tmp_path / "my root"
    for _ in ("first start", "restart"):
        started = start(native, tmp_path, "--log-verbose=1", "a b", **variables)
        served, *flags = json.loads(started.stdout)
        assert root.samefile(served.removeprefix("--model-repository="))
        assert flags == [
            f"--backend-config=hugectr,ps={root}/ps.json",
            "--vertex-ai-default-model=deepfm_ens",
            "--log-verbose=1",
            "a b",
        ]
    assert contents(root) == contents(build(tmp_path / "direct", criteo_spec(runtime="native"), "--root", root))


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda fake, root: fake.corrupt.add("b/p/ps.json"), "hash differs"),
        (lambda fake, root: fake.objects.pop("b/p/manifest.json"), "not a complete repository"),
        (lambda fake, root: fake.objects.pop("b/p/deepfm/config.pbtxt"), "lacks deepfm/config.pbtxt"),
        (lambda fake, root: (root / "mine.txt").touch(), "would delete"),
    ],
)
def test_the_entrypoint_never_starts_on_a_bad_download(native, storage, tmp_path, damage, phrase):
    root = tmp_path / "my root"
    root.mkdir()
    damage(storage, root)
    before = contents(root)
    started = start(native, tmp_path, AIP_STORAGE_URI="gs://b/p", STORAGE_EMULATOR_HOST=storage.url)
    assert (started.returncode, started.stdout) == (1, "")
    assert phrase in started.stderr
    assert "Traceback" not in started.stderr
    assert contents(root) == before


def test_the_entrypoint_leaves_a_bucket_to_triton_in_explicit_mode(native, tmp_path):
    variables = {"REPOSITORY": "gs://b/a $b/", "CONTROL": "explicit", "METRICS": "false", "CONTROL_TOKEN": "$(a)\n"}
    flags = json.loads(
        start(native, tmp_path, **{f"GEN_ENSEMBLE_{name}": value for name, value in variables.items()}).stdout
    )
    assert flags == [
        "--model-repository=gs://b/a $b",
        "--model-control-mode=explicit",
        "--load-model=*",
        "--exit-on-error=false",
        "--allow-metrics=false",
        "--http-restricted-api=model-repository:gen-ensemble-token=$(a)",
        "--grpc-restricted-protocol=model-repository:gen-ensemble-token=$(a)",
    ]


def test_model_control_that_a_flag_switches_on_is_closed_by_a_random_token(native, tmp_path):
    shutil.copytree(native, tmp_path / "my root")
    first, second = (json.loads(start(native, tmp_path, "--model-control-mode", "explicit").stdout) for _ in range(2))
    assert {flag.partition("=")[0] for flag in set(first) - set(second)} >= {
        "--http-restricted-api",
        "--grpc-restricted-protocol",
    }


def test_the_entrypoint_needs_only_the_standard_library_of_an_old_python(out):
    program = out / "container/entrypoint.pyz"
    with zipfile.ZipFile(program) as archive:
        for name in archive.namelist():
            ast.parse(archive.read(name), feature_version=(3, 8))
    ran = subprocess.run(
        [sys.executable, "-I", "-S", program, "start", "/nowhere", "m_ens"], env={}, capture_output=True, text=True
    )
    assert "holds no repository" in ran.stderr


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"GEN_ENSEMBLE_CONTROL": "pol"}, "none, poll or explicit"),
        ({"GEN_ENSEMBLE_METRICS": "0"}, "true or false"),
        ({"GEN_ENSEMBLE_CONTROL": "poll", "GEN_ENSEMBLE_POLL_SECONDS": "0.5"}, "a whole number"),
        ({"AIP_STORAGE_URI": "{native}"}, "Set GEN_ENSEMBLE_REPOSITORY instead"),
        ({"GEN_ENSEMBLE_CONTROL": "", "GEN_ENSEMBLE_REPOSITORY": "{native}"}, "nothing would watch"),
        ({"GEN_ENSEMBLE_CONTROL_TOKEN": "a b"}, "cannot be sent in a header"),
        ({"AIP_MODE": "PREDICTION"}, "model control open"),
        ({"GEN_ENSEMBLE_CONTROL": "explicit"}, "Mount the published folder"),
        ({"GEN_ENSEMBLE_REPOSITORY": "{native.parent}"}, "Mount the model_repository"),
        ({"GEN_ENSEMBLE_REPOSITORY": "{native}"}, "cannot be switched live"),
        ({"GEN_ENSEMBLE_CONTROL": "explicit", "GEN_ENSEMBLE_REPOSITORY": "{native}"}, "are for another root"),
    ],
)
@pytest.mark.ci_cases(6)
def test_the_entrypoint_refuses_what_it_cannot_watch(native, tmp_path, variables, phrase):
    before = contents(native)
    variables = {name: value.format(native=native) for name, value in variables.items()}
    started = start(native, tmp_path, **{"GEN_ENSEMBLE_CONTROL": "poll", **variables})
    assert started.returncode and not started.stdout
    assert phrase in started.stderr
    assert contents(native) == before
