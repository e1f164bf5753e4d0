"""`serve --control poll` follows what is published. The container suite puts the image through the same trials."""

import contextlib
import json
import shutil
from dataclasses import replace

import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import gen_ensemble
from gen_ensemble.deploy.releases.follower import Follower
from gen_ensemble.deploy.releases.local import following_server
from gen_ensemble.deploy.releases.places import open_place
from gen_ensemble.deploy.stores import open_store
from gen_ensemble.repository.config import read_config, write_config
from gen_ensemble.repository.identity import seal
from gen_ensemble.repository.manifest import read_manifest
from gen_ensemble.runtime.server import Server, local_triton
from tests.support import CASES, build, cli, post
from tests.support.fakes.storage import FakeStorage
from tests.support.nightly import save_scale, train
from tests.support.releasing import BUCKET, THOROUGH, Site, serve, status, wait_until, withstand_bad_nights

pytestmark = pytest.mark.server
TOKEN = "GEN_ENSEMBLE_CONTROL_TOKEN"
ONE = json.dumps({"inputs": [{"name": "x", "shape": [1, 1], "datatype": "FP32", "data": [1]}]}).encode()
CRASHING = """import os, signal
class TritonPythonModel:
    def initialize(self, arguments): os.kill(os.getppid(), signal.SIGKILL)
    def execute(self, requests): pass
"""


def scale(folder, factor, name="scale", **serving):
    """Builds a pipeline of one step, whose answer to 1 is `factor`."""
    folder.mkdir(parents=True)
    return build(folder, {"name": name, "model": save_scale(folder, factor), "serving": {"fuse": True, **serving}})


def answer(address, name="scale"):
    """Returns the release that answered and its factor, or None."""
    code, body = post(f"http://{address.removeprefix('http://')}/v2/models/{name}_ens/infer", ONE)
    return (int(body["model_version"]), body["outputs"][0]["data"][0]) if code == 200 else None


@pytest.fixture
def storage(monkeypatch):
    with FakeStorage() as fake:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", fake.url)
        yield fake


@pytest.mark.parametrize("kind", ["folder", "bucket"] if THOROUGH else ["folder"])
def test_no_request_fails_whatever_happens_to_the_destination(tmp_path, storage, kind):
    nights = [train(tmp_path / f"night{night}", night) for night in range(3)]
    destination = BUCKET if kind == "bucket" else tmp_path / "published"
    storage.latency = 0.03
    cli("publish", nights[0][0], destination).passes()
    with serve(destination, tmp_path / "log") as url:
        site = Site(url, destination, nights)
        withstand_bad_nights(site, storage if kind == "bucket" else None, (tmp_path / "log").read_text)


def test_it_waits_for_the_first_release_and_refuses_those_that_would_harm_it(tmp_path, monkeypatch):
    published, log = tmp_path / "not yet", tmp_path / "log"
    for_a_gpu = scale(tmp_path / "gpu", 7, model={"device": "gpu"})
    crashing = scale(tmp_path / "crashing", 8)
    config = read_config(crashing / "scale")
    config.backend, config.platform = "python", ""
    write_config(config, crashing / "scale")
    (crashing / "scale/1/model.py").write_text(CRASHING)
    (crashing / "manifest.json").rename(tmp_path / "manifest.json")
    seal(crashing, replace(read_manifest(tmp_path), build="")).write(crashing)

    monkeypatch.setenv(TOKEN, "s3cret:=\n")
    with serve(published, log) as url:
        # To wait for a follower takes no token, and neither does finding its pipeline.
        monkeypatch.delenv(TOKEN)
        assert "Waiting for the first release" in log.read_text()
        cli("publish", for_a_gpu, published, "--url", url).fails(
            1, "refuses release 1", "KIND_GPU", "Nothing is served"
        )
        cli("publish", scale(tmp_path / "good", 2), published, "--url", url).passes()
        assert answer(url) == (2, 2)
        cli("publish", crashing, published, "--url", url).fails(1, "signal 9", "Release 2 is still served")
        assert (answer(url), status(f"{url}/v2/health/ready")) == ((2, 2), 200)

        grpc = f"127.0.0.1:{int(url.rpartition(':')[2]) + 1}"
        assert post(f"{url}/v2/repository/models/scale_ens/unload", b"{}")[0] == 403
        with tritonclient.grpc.InferenceServerClient(grpc) as client, pytest.raises(InferenceServerException):
            client.unload_model("scale_ens")
        for address in (url, f"grpc://{grpc}"):
            assert gen_ensemble.connect(address).predict([{"x": 1}])["y"].to_pylist() == [2]

        assert "release 4," in cli("publish", for_a_gpu, published).passes().out
        wait_until(lambda: "serves release 2; it refuses release 4" in cli("releases", published, "--url", url).out)
    assert "s3cret" not in log.read_text()
    with following_server(str(published)) as restarted:
        assert answer(restarted.http) == (2, 2)


def test_a_refused_release_is_tried_again(tmp_path):
    published = tmp_path / "published"
    cli("publish", scale(tmp_path / "1", 1), published).passes()
    cli("publish", scale(tmp_path / "2", 2), published).passes()
    (archive,) = published.glob("scale_ens.2.*.tar")
    whole = archive.read_bytes()
    archive.write_bytes(whole[:4000])
    with following_server(str(published)) as server:
        assert answer(server.http) == (1, 1)
        archive.write_bytes(whole)
        wait_until(lambda: answer(server.http) == (2, 2))


@pytest.mark.parametrize("reader", [open_store, open_place], ids=["in the image", "under serve"])
def test_an_idle_follower_makes_one_storage_call_in_a_cycle(tmp_path, storage, reader, monkeypatch):
    for name in ("scale", "other"):
        cli("publish", scale(tmp_path / name, 1, name), BUCKET).passes()
    monkeypatch.setattr("gen_ensemble.deploy.releases.follower.try_release", lambda *arguments: None)
    follower = Follower(reader(BUCKET), tmp_path, local_triton(tmp_path / "backends"), 1)
    follower.prepare()
    assert {"scale_ens", "other_ens"} <= {path.name for path in follower.models.iterdir()}
    storage.requests.clear()
    follower.prepare()
    assert len(storage.requests) == 1


@pytest.mark.parametrize(("folder", "current"), [("published", 3), ("adopted", 2)])
@pytest.mark.ci_cases(1)
def test_a_folder_of_the_first_layout_serves_on_while_it_is_published_to(tmp_path, folder, current):
    shutil.unpack_archive(CASES / "format-2/published.tar.xz", tmp_path)
    published = tmp_path / folder
    assert gen_ensemble.load(published / "scale_ens/1/repository").predict([{"x": 1}])["y"].to_pylist() == [1]
    with contextlib.ExitStack() as stack:
        # An image of that time polls the folder itself.
        servers = [following_server(str(published)), Server(published, control="poll")]
        addresses = [stack.enter_context(server).http for server in servers]
        urls = [flag for address in addresses for flag in ("--url", address)]
        assert list(map(answer, addresses)) == [(current, current)] * 2
        cli("rollback", published, "--to", 1, *urls).passes()
        assert list(map(answer, addresses)) == [(1, 1)] * 2
        cli("publish", scale(tmp_path / "new", 9), published, "--keep", 9, *urls).passes()
        assert list(map(answer, addresses)) == [(current + 1, 9)] * 2
    assert len([path for path in published.iterdir() if path.is_dir()]) == 2
    for number in range(1, current + 1):
        kept = gen_ensemble.load(published / f"scale_ens/{number}/repository")
        assert kept.predict([{"x": 1}])["y"].to_pylist() == [number]


@pytest.mark.thorough
def test_a_plain_build_is_served_and_becomes_the_first_release(tmp_path):
    plain = scale(tmp_path / "1", 1)
    second = scale(tmp_path / "2", 2)
    cli("publish", second, plain.parent).fails(1, "a build's output folder", str(plain))
    with following_server(str(plain.parent)) as server:
        assert answer(server.http) == (1, 1)
        cli("publish", second, plain).passes()
        wait_until(lambda: answer(server.http) == (2, 2))
        cli("rollback", plain, "--url", server.http).passes()
        assert answer(server.http) == (1, 1)
