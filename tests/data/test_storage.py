"""Artifacts and output at URLs: gs:// through gcsfs and a loopback fake, and fsspec's own stores."""

import json
import sys
import uuid

import fsspec
import numpy as np
import onnx
import pytest
from fsspec.implementations.local import LocalFileSystem

from gen_ensemble import Error
from gen_ensemble.compiler.downloads import fetched
from gen_ensemble.data import storage
from gen_ensemble.repository import transfer
from gen_ensemble.spec.schema import ModelSpec
from tests.support import CRITEO, build, cli, contents, criteo_spec, try_build
from tests.support.fakes.storage import FakeStorage

OUT = "gs://bucket/out"
MANIFEST = "model_repository/manifest.json"
SMALL = {"name": "small", "workflow": {"path": str(CRITEO / "workflow"), "columns": ["I1"]}}
RENAMED = {**SMALL, "name": "renamed"}


@pytest.fixture
def gcs(monkeypatch):
    with FakeStorage(page_size=7) as fake:
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", fake.url)
        pytest.importorskip("gcsfs")
        yield fake
        assert not any(token for _, _, token in fake.requests)


def named(folder):
    return {path.as_posix(): content for path, content in contents(folder).items()}


def put(gcs, folder, prefix="bucket/in"):
    gcs.objects |= {f"{prefix}/{name}": content for name, content in named(folder).items()}


def output(gcs):
    return {name.removeprefix("bucket/out/"): data for name, data in gcs.objects.items() if "/out/" in name}


def remote_spec(model="gs://bucket/in/model", **extra):
    spec = criteo_spec(**extra)
    spec["workflow"]["path"], spec["model"]["path"] = "gs://bucket/in/workflow/", model
    return spec


@pytest.mark.parametrize("model", ["model", "model/deepfm.json"])
def test_urls_give_the_same_repository_as_paths(gcs, tmp_path, model):
    put(gcs, CRITEO)
    gcs.objects |= {"bucket/in/model/": b"", "bucket/in/model/logs/train.log": b"."}
    spec = remote_spec(f"gs://bucket/in/{model}", sample="gs://bucket/in/input.parquet")
    result = try_build(tmp_path / "remote", spec).passes()
    local = build(tmp_path / "local", criteo_spec(sample=str(CRITEO / "input.parquet")))
    assert contents(tmp_path / "remote/out/model_repository") == contents(local)
    assert "Downloading gs://bucket/in/workflow: 28 files" in result.err
    assert not [path for _, path, _ in gcs.requests if "_opt_" in path or "train.log" in path]


def test_only_the_chosen_snapshot_is_fetched(gcs):
    kept = ["a_opt_b.json", "a_opt_b0_sparse_2.model/key", "a_opt_b_dense_2.model", "a_opt_b_dense_2.model.ntp.json"]
    for name in [*kept, "a_opt_b_dense_1.model", "a_opt_b_opt_dense_2.model"]:
        gcs.objects[f"bucket/m/{name}"] = b"."
    with fetched("gs://bucket/m", (), ModelSpec.model_construct(framework="hugectr", snapshot=2)) as path:
        assert sorted(named(path)) == kept


def test_external_data_comes_with_an_onnx_file(gcs, tmp_path):
    weights = onnx.numpy_helper.from_array(np.arange(4.0), "w")
    graph = onnx.helper.make_graph([], "g", [], [], [weights])
    onnx.save(
        onnx.helper.make_model(graph), tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    put(gcs, tmp_path)
    gcs.objects["bucket/in/unrelated"] = b"."
    with fetched("gs://bucket/in/m.onnx", (), ModelSpec.model_construct(framework="onnx")) as path:
        assert contents(path.parent) == contents(tmp_path)


def test_errors_name_the_url(gcs, tmp_path):
    try_build(tmp_path, remote_spec()).fails(2, "spec.yaml:3", "gs://bucket/in/workflow does not exist")
    put(gcs, CRITEO)
    gcs.corrupt.add("bucket/in/workflow/metadata.json")
    try_build(tmp_path, remote_spec()).fails(1, "gs://bucket/in/workflow/metadata.json: it was damaged")
    gcs.corrupt.clear()
    gcs.objects["bucket/in/workflow/workflow.pkl"] = b"junk"
    try_build(tmp_path, remote_spec()).fails(1, "gs://bucket/in/workflow/workflow.pkl: not a saved")
    gcs.objects["bucket/in/workflow/../escaped"] = b"."
    try_build(tmp_path, remote_spec()).fails(1, "leads out of its folder")


def test_unknown_and_uninstalled_protocols(tmp_path, monkeypatch):
    try_build(tmp_path, SMALL, "--out", "gss://b/o").fails(2, "no protocol 'gss'", "Did you mean 'gs'?")
    monkeypatch.setitem(sys.modules, "adlfs", None)
    assert try_build(tmp_path, SMALL, "--out", "az://b/o").fails(1, "pip install 'adlfs'").err.count("\n") == 1
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    try_build(tmp_path, SMALL, "--out", OUT).fails(1, "pip install '.[gcp]'")


@pytest.mark.slow
def test_output_replaces_the_previous_build(gcs, tmp_path):
    gcs.objects["bucket/out/notes.txt"] = b"mine"
    gcs.fail_next = 1
    result = try_build(tmp_path, SMALL, "--out", OUT).passes()
    assert result.out == f"{OUT}/model_repository\n"
    assert f"Uploading to {OUT}" in result.err
    assert "up to date" in try_build(tmp_path, SMALL, "--out", OUT).passes().err
    try_build(tmp_path, RENAMED, "--out", OUT).passes()
    assert gcs.written[-1] == f"bucket/out/{MANIFEST}"
    assert output(gcs) == {**named(build(tmp_path, RENAMED).parent), "notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["request.json", "manifest.json", "added.txt"])
@pytest.mark.slow
def test_edited_and_foreign_files_need_force(gcs, tmp_path, name):
    try_build(tmp_path, SMALL, "--out", OUT).passes()
    built = output(gcs)
    edited = {**json.loads(built[MANIFEST]), "root": "/edited"}
    gcs.objects[f"bucket/out/model_repository/{name}"] = json.dumps(edited).encode()
    before = output(gcs)
    try_build(tmp_path, SMALL, "--out", OUT).fails(1, OUT, name, "--force")
    assert output(gcs) == before
    try_build(tmp_path, SMALL, "--out", OUT, "--force").passes()
    assert output(gcs) == built


@pytest.mark.slow
def test_an_upload_cut_at_any_point_is_whole_or_has_no_manifest(gcs, tmp_path):
    old, new, third = (build(tmp_path / name, {**SMALL, "name": name}).parent for name in ("old", "new", "third"))
    target = storage.locate(OUT)
    for writes in range(100):
        gcs.objects.clear()
        put(gcs, old, "bucket/out")
        gcs.writes_left = writes
        try:
            transfer.upload_output(new, target, force=False)
            break
        except Error:
            left = {name: data for name, data in output(gcs).items() if name != transfer.JOURNAL}
            assert MANIFEST not in left or left in (named(old), named(new))
        gcs.writes_left = None
        transfer.upload_output(third, target, force=False)
        assert output(gcs) == named(third)
    assert 8 < writes < 99


def test_an_unfinished_upload_is_refused_and_still_guards_edits(gcs, tmp_path):
    gcs.writes_left = len(contents(build(tmp_path, SMALL).parent))  # the journal, and all but the manifest
    try_build(tmp_path, SMALL, "--out", OUT).fails(1, "The upload is unfinished")
    with pytest.raises(Error, match="not a complete repository"), transfer.local_copy(OUT):
        pass
    gcs.writes_left = None
    gcs.objects["bucket/out/model_repository/request.json"] = b"edited"
    try_build(tmp_path, SMALL, "--out", OUT).fails(1, "request.json", "--force")


def test_a_large_file_goes_both_ways(gcs, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/manifest.json").write_bytes(np.random.default_rng(0).bytes(6 << 20))
    target = storage.locate(OUT)
    transfer.upload_repository(tmp_path / "a", target)
    storage.download(target, target.files(), tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_local_copy_is_verified(gcs, tmp_path):
    repository = build(tmp_path, SMALL)
    put(gcs, repository.parent, "bucket/out")
    for location in (OUT, f"{OUT}/model_repository/", str(repository), f"file://{repository}"):
        with transfer.local_copy(location) as path:
            assert contents(path) == contents(repository)
    del gcs.objects["bucket/out/model_repository/request.json"]
    with pytest.raises(Error, match=f"{OUT}/model_repository: .*missing.*request.json"), transfer.local_copy(OUT):
        pass


class Folders(LocalFileSystem):
    """A store with real folders, as over SFTP."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("folders://"))


@pytest.mark.parametrize("protocol", ["memory", "file", "folders"])
def test_other_stores(tmp_path, protocol):
    fsspec.register_implementation("folders", Folders, clobber=True)
    url = f"{protocol}://{tmp_path}/{uuid.uuid4()}"
    store, path = fsspec.core.url_to_fs(url)
    store.put(str(CRITEO / "workflow"), f"{path}/workflow", recursive=True)
    workflow = {**SMALL["workflow"], "path": f"{url}/workflow"}
    for spec in (SMALL, RENAMED):
        try_build(tmp_path, {**spec, "workflow": workflow}, "--out", f"{url}/out").passes()
    with transfer.local_copy(f"{url}/out/model_repository") as copy:
        assert contents(copy) == contents(build(tmp_path, RENAMED))
    assert not store.exists(f"{path}/out/model_repository/small_ens")


def test_commands_take_a_repository_at_a_url(tmp_path):
    (tmp_path / "spec.yaml").write_text(json.dumps(criteo_spec()))
    url = f"memory://{tmp_path.name}/out"
    cli("build", tmp_path / "spec.yaml", "--out", url).passes()
    cli("check", f"{url}/model_repository").passes()
    assert "100 rows in" in cli("predict", f"{url}/model_repository", CRITEO / "input.parquet").passes().err
