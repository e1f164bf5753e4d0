"""Publishing under traffic, on a real Triton."""

import contextlib
import json
import os
import shutil
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import gen_ensemble
from gen_ensemble.deploy.releases import places
from gen_ensemble.deploy.releases.stand_in import stand_in
from gen_ensemble.runtime.server import Server
from tests.killing import kills
from tests.nightly import ITEMS, train
from tests.support import cli, post

pytestmark = pytest.mark.server
REQUEST = json.dumps({"inputs": [{"name": "item", "shape": [4, 1], "datatype": "INT64", "data": ITEMS.tolist()}]})
POLL_SECONDS = 1
# A switch takes seconds, and most writes go to copies that no server reads. A rename completes each file.
SWITCHES, WRITES = (20, "") if os.environ.get("GEN_ENSEMBLE_THOROUGH") else (2, r"^os.rename|^\S+ /(?!shop_ens/\d)")
_PYTHON_MODEL = """import time
class TritonPythonModel:
    def execute(self, requests): pass
    def {method}(self, *arguments): {body}
"""


def put_python_model(folder, name, method, body):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "1/model.py").write_text(_PYTHON_MODEL.format(method=method, body=body))
    (folder / "config.pbtxt").write_bytes(stand_in(name)[1].replace(b"onnxruntime", b"python"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    return [train(tmp_path_factory.mktemp("night"), night) for night in range(3)]


class Site:
    """A server that began with a plain build."""

    def __init__(self, server, folder, nights):
        self.server, self.folder, self.nights = server, folder, nights
        self.url = f"http://{server.http}"

    def ask(self):
        """The release that answered, and the night whose scores it gave. Or else what went wrong."""
        status, answer = post(f"{self.url}/v2/models/shop_ens/infer", REQUEST.encode())
        for night, (_, scores) in enumerate(self.nights if status == 200 else []):
            if np.allclose(answer["outputs"][0]["data"], scores, atol=1e-6):
                return int(answer["model_version"]), night
        return json.dumps(answer)

    def publish(self, night, *flags):
        return cli("publish", self.nights[night][0], self.folder, "--url", self.url, "--timeout", 60, *flags)

    def loaded(self):
        models = post(f"{self.url}/v2/repository/index", b'{"ready": true}')[1]
        return sorted(one["name"] for one in models)

    def is_ready(self):
        try:
            return urllib.request.urlopen(f"{self.url}/v2/health/ready").status == 200
        except urllib.error.HTTPError:
            return False

    def assert_ready(self):
        assert self.is_ready(), self.server.log[-5000:]

    def memory(self):
        """In kB, with the processes of the steps, once those that were unloaded have ended."""
        deadline = time.monotonic() + 30
        while len(sizes := self._sizes()) > len(self.loaded()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return sum(sizes)

    def _sizes(self):
        sizes = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError):
                if int((process / "stat").read_text().rpartition(")")[2].split()[2]) == self.server.process.pid:
                    sizes.append(int((process / "status").read_text().split("RssAnon:")[1].split()[0]))
        return sizes

    @contextlib.contextmanager
    def traffic(self):
        """Every answer must be one night's, and a release must always mean the same night."""
        seen, stop = set(), threading.Event()

        def client():
            while not stop.wait(0.1):
                try:
                    seen.add(self.ask())
                except Exception as error:
                    seen.add(repr(error))

        clients = [threading.Thread(target=client) for _ in range(8)]
        for one in clients:
            one.start()
        try:
            yield seen
        finally:
            stop.set()
            for one in clients:
                one.join()
        assert seen
        assert [one for one in seen if isinstance(one, str)] == []
        assert len(dict(seen)) == len(seen)


@pytest.fixture(scope="module", params=["explicit", "poll"])
def site(request, tmp_path_factory, nights):
    folder = shutil.copytree(nights[0][0], tmp_path_factory.mktemp("site") / "models")
    with Server(folder, control=request.param, metrics=True) as server:
        yield Site(server, folder, nights)


def test_switches_fail_no_request_and_leak_nothing(site):
    memory, loaded = [site.memory()], site.loaded()
    client = gen_ensemble.connect(site.url, "shop")
    with site.traffic() as seen:
        for _ in range(SWITCHES // 2):
            printed = site.publish(1).passes().out
            number, night = site.ask()
            assert night == 1
            assert client.predict([{"item": 11}])["score"].to_pylist() == site.nights[1][1][:1]
            assert client.release.number == number
            assert f"release {number}," in printed
            cli("rollback", site.folder, "--url", site.url).passes()
            assert site.ask() == (1, 0)
            memory.append(site.memory())
    assert {night for _, night in seen} == {0, 1}
    assert site.loaded() == loaded
    print("kB after each rollback:", memory)
    assert memory[-1] < 1.5 * memory[0]  # a release that stayed would nearly double it
    assert b'model="shop_ens"' in urllib.request.urlopen(f"http://{site.server.metrics}/metrics").read()


def test_a_publish_that_is_killed_at_each_write_harms_no_request(site):
    def visible():
        return sorted(site.folder.iterdir()), (site.folder / "shop_ens/config.pbtxt").read_bytes()

    before, writes, count = visible(), [], len(site.loaded())
    with site.traffic():
        for write in kills(
            site.folder, WRITES, "publish", site.nights[2][0], site.folder, "--url", site.url, "--keep", 1
        ):
            writes.append(write)
            if before != (before := visible()):
                time.sleep(1.2 * POLL_SECONDS)  # so that the server meets this state
    assert "os.rename /shop_ens/.config.pbtxt.draft" in writes
    assert site.ask()[1] == 2
    assert site.loaded() == sorted(one.name for one in site.folder.iterdir() if one.is_dir())
    assert len(site.loaded()) == count
    print(len(writes), "kills")
    site.assert_ready()


def test_a_release_that_cannot_load_leaves_the_old_one_and_a_ready_server(site, monkeypatch):
    copy, show = places.Folder.copy, places.Folder.show

    def damaging(self, source, target):
        self.write(target, b"damaged") if source.endswith("repository/shop/1/model.onnx") else copy(
            self, source, target
        )

    def with_a_later_failure(self, model, files, config, scratch):
        """The server is still loading this step when it reports the other."""
        if model.startswith("shop_out") and b"stand_in" not in config:
            put_python_model(site.folder / scratch, model, "initialize", "time.sleep(2); raise ValueError")
            (site.folder / scratch).rename(site.folder / model)
        else:
            show(self, model, files, config, scratch)

    answer, loaded = site.ask(), site.loaded()
    with site.traffic() as seen, monkeypatch.context() as patch:
        patch.setattr(places.Folder, "copy", damaging)
        patch.setattr(places.Folder, "show", with_a_later_failure)
        site.publish(1).fails(1, "the server cannot load shop_", "is still served")
        site.assert_ready()
    assert (seen, site.loaded()) == ({answer}, loaded)
    site.publish(1).passes()
    assert site.ask()[1] == 1
    site.assert_ready()


def test_a_release_for_a_gpu_that_the_server_lacks_is_taken_back(site, tmp_path):
    repository, _ = train(tmp_path, 0, model={"device": "gpu"})
    answer, loaded = site.ask(), site.loaded()
    cli("publish", repository, site.folder, "--url", site.url, "--timeout", 10).fails(1, "shop_", "is still served")
    assert (site.ask(), site.loaded()) == (answer, loaded)
    site.assert_ready()


def test_a_server_that_was_busy_when_a_publish_began_is_ready_when_it_ends(site, tmp_path):
    night = site.ask()[1]
    put_python_model(tmp_path / "slow", "slow", "finalize", "time.sleep(2)")
    (tmp_path / "slow").rename(site.folder / "slow")
    # A server that polls refuses both orders, and finds the changes by itself.
    post(f"{site.url}/v2/repository/models/slow/load", b"{}")
    wait_until(lambda: "slow" in site.loaded())
    (site.folder / "slow").rename(tmp_path / "slow")
    post(f"{site.url}/v2/repository/models/slow/unload", b"{}")
    wait_until(lambda: not site.is_ready())
    site.publish(night).passes()
    site.assert_ready()
