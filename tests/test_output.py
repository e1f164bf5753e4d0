"""A build is reproducible, and never costs the user a file."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, build, cli, contents, criteo_spec, try_build

# Dies as by `kill -9` at the nth change to the file system.
KILLED_BUILD = """
import os, sys
from gen_ensemble.compiler import build
from gen_ensemble.cli.main import run

left = int(sys.argv[1])
def count(event, arguments):
    global left
    writes = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (writes or event in ("os.rename", "os.remove", "ctypes.dlsym")) and not (left := left - 1):
        os._exit(137)
sys.dont_write_bytecode = True
import gen_ensemble.models.hugectr.connect, gen_ensemble.runtime.runners.onnxruntime_runner
sys.addaudithook(count)
run(sys.argv[2:])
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
def test_edited_and_foreign_files_need_force(tmp_path, name):
    path = build(tmp_path, criteo_spec()) / name
    clean = contents(tmp_path / "out")
    path.write_text(path.read_text().replace("deepfm", "edited", 1) if path.exists() else "mine")
    edited = contents(tmp_path / "out")
    try_build(tmp_path, criteo_spec()).fails(1, name, "--force")
    assert contents(tmp_path / "out") == edited
    build(tmp_path, criteo_spec(), "--force")
    assert contents(tmp_path / "out") == clean


def test_a_build_killed_at_any_point_leaves_a_whole_repository(tmp_path):
    old = contents(build(tmp_path / "old", criteo_spec(serving={"version": 2})))
    new = contents(build(tmp_path, criteo_spec()))
    whole, out, seen = contents(tmp_path / "out"), tmp_path / "out", set()
    for step in range(1, 200, 3):
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "old" / "out", out)
        command = [
            sys.executable,
            "-c",
            KILLED_BUILD,
            str(step),
            "build",
            tmp_path / "spec.yaml",
            "--out",
            out,
        ]
        assert subprocess.run(command).returncode == 137
        left = contents(out / "model_repository")
        assert left in (old, new)
        seen.add(left == new)
        build(tmp_path, criteo_spec())
        assert contents(out) == whole
        assert not [name for name in os.listdir(out) if name.startswith(".gen-ensemble-")]
        if left == new:
            break
    assert seen == {False, True}
