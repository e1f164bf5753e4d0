"""A build is reproducible, and never costs the user a file."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, build, cli, contents, criteo_spec, save_identity, try_build

# For each number that it reads, forks a build that dies as by `kill -9` at that change to the file system.
KILLED_BUILDS = """
import os, sys
from gen_ensemble.compiler import build
from gen_ensemble.cli.main import run

def count(event, arguments):
    global left, begun
    writes = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    changes = writes or event in ("os.rename", "os.remove", "ctypes.dlsym")
    # Until it first touches the output, a build changes only temporary files, so all those deaths are alike.
    begun = begun or ((changes or event == "os.mkdir") and str(arguments[0]).startswith(sys.argv[-1]))
    if begun and changes and not (left := left - 1):
        os._exit(137)
sys.dont_write_bytecode, begun = True, False
for left in map(int, sys.stdin):
    if not os.fork():
        os.dup2(2, 1)
        sys.addaudithook(count)
        run(sys.argv[1:])
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_the_manifest_hashes_every_file_and_no_folder_is_empty(tmp_path):
    repository = build(tmp_path, criteo_spec())
    manifest = json.loads((repository / "manifest.json").read_text())
    hashes = {str(name): hashlib.sha256(data).hexdigest() for name, data in contents(repository).items()}
    del hashes["manifest.json"]
    assert manifest["files"] == hashes
    assert (manifest["format_version"], manifest["entry"], manifest["root"]) == (2, "deepfm_ens", "/models")
    assert all(any(path.iterdir()) for path in repository.rglob("*") if path.is_dir())


def test_the_committed_example_is_what_a_build_writes(tmp_path):
    cli("build", ROOT / "spec.yaml", "--out", tmp_path).passes()
    built = contents(tmp_path)
    assert {name: (ROOT / name).read_bytes() for name in built} == built, "run: gen-ensemble build spec.yaml"
    assert contents(ROOT / "model_repository") == contents(tmp_path / "model_repository")


def test_a_rebuild_drops_its_own_stale_files_and_leaves_others(tmp_path):
    repository = build(tmp_path, criteo_spec(runtime="native"))
    (repository.parent / "notes.txt").write_text("mine")
    build(tmp_path, criteo_spec())
    assert not (repository / "ps.json").exists()
    assert (repository.parent / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["deepfm/config.pbtxt", "mine.txt", "manifest.json"])
@pytest.mark.ci_cases(1)
def test_edited_and_foreign_files_need_force(tmp_path, name):
    path = build(tmp_path, criteo_spec()) / name
    clean = contents(tmp_path / "out")
    path.write_text(path.read_text().replace("deepfm", "edited", 1) if path.exists() else "mine")
    edited = contents(tmp_path / "out")
    try_build(tmp_path, criteo_spec()).fails(1, name, "--force")
    assert contents(tmp_path / "out") == edited
    build(tmp_path, criteo_spec(), "--force")
    assert contents(tmp_path / "out") == clean


@pytest.mark.slow
@pytest.mark.thorough
def test_a_build_killed_at_any_point_leaves_a_whole_repository(tmp_path):
    # With a ranking, so that the repository has several models.
    spec = {"name": "m", "model": save_identity(tmp_path), "top_k": {"k": 1, "over": "rows"}}
    old = contents(build(tmp_path, spec | {"serving": {"version": 2}}))
    out, seen = tmp_path / "out", set()
    out.rename(tmp_path / "old")
    new, whole = contents(build(tmp_path, spec)), contents(out)
    command = [sys.executable, "-c", KILLED_BUILDS, "-q", "build", tmp_path / "spec.yaml", "--out", out]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as builds:
        for step in range(1, 200):
            shutil.rmtree(out)
            shutil.copytree(tmp_path / "old", out)
            print(step, file=builds.stdin, flush=True)
            assert builds.stdout.readline() == "137\n"
            left = contents(out / "model_repository")
            assert left in (old, new)
            seen.add(left == new)
            build(tmp_path, spec)
            assert contents(out) == whole
            assert not [name for name in os.listdir(out) if name.startswith(".gen-ensemble-")]
            if left == new:
                break
    assert seen == {False, True}
