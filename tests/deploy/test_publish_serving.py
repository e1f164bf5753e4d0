"""Publishing under traffic, to a real Triton that reads the published folder itself."""

import contextlib
import shutil
import time
import urllib.request
from pathlib import Path

import pytest

import gen_ensemble
from gen_ensemble.deploy.releases import places
from gen_ensemble.deploy.releases.placeholder import is_placeholder, write_placeholder
from gen_ensemble.runtime.server import Server
from tests.support import cli, post
from tests.support.killing import kills
from tests.support.nightly import train
from tests.support.releasing import CYCLE_SECONDS, THOROUGH, Site, status, wait_until

pytestmark = pytest.mark.server
# A switch takes seconds. A rename completes each file, and no server loads from a folder that is being put together.
SWITCHES, WRITES = (20, "") if THOROUGH else (2, r"^os.rename (?!/shop_ens/.incoming/)")
_PYTHON_MODEL = """import time
class TritonPythonModel:
    def execute(self, requests): pass
    def {method}(self, *arguments): {body}
"""


def put_python_model(folder, method, body):
    write_placeholder(folder)
    (folder / "1/model.py").write_text(_PYTHON_MODEL.format(method=method, body=body))
    config = (folder / "config.pbtxt").read_text()
    (folder / "config.pbtxt").write_text(config.replace("onnxruntime", "python").replace("gen_ensemble", "some"))


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    return [train(tmp_path_factory.mktemp("night"), night) for night in range(3)]


class DirectSite(Site):
    """A server that began with a plain build."""

    def __init__(self, server, folder, nights, control):
        super().__init__(f"http://{server.http}", folder, nights)
        self.server = server
        self.control = control
        self.asked = ("--url", self.url, "--timeout", 60)

    def is_ready(self):
        return status(f"{self.url}/v2/health/ready") == 200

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


@pytest.fixture(scope="module", params=["explicit", "poll"])
def site(request, tmp_path_factory, nights):
    folder = shutil.copytree(nights[0][0], tmp_path_factory.mktemp("site") / "models")
    with Server(folder, control=request.param, metrics=True) as server:
        yield DirectSite(server, folder, nights, request.param)


# The tests below go on from the state that this one leaves the server in.
@pytest.mark.ci_cases(1)
def test_switches_fail_no_request_and_leak_nothing(site):
    memory, loaded = [site.memory()], site.loaded()
    client = gen_ensemble.connect(site.url, "shop")
    with site.traffic() as answers:
        for _ in range(SWITCHES // 2):
            printed = site.publish(1, *site.asked).passes().out
            number, night = site.ask()
            assert night == 1
            assert client.predict([{"item": 11}])["score"].to_pylist() == site.nights[1][1][:1]
            assert client.release.number == number
            assert f"release {number}," in printed
            site.rollback(*site.asked).passes()
            assert site.ask() == (1, 0)
            memory.append(site.memory())
    assert {night for _, night in answers} == {0, 1}
    assert len(site.loaded()) == len(loaded)
    print("kB after each rollback:", memory)
    assert memory[-1] < 1.5 * memory[0]  # a release that stayed would nearly double it
    assert b'model="shop_ens"' in urllib.request.urlopen(f"http://{site.server.metrics}/metrics").read()


@pytest.mark.ci_cases(1)
def test_quick_switches_without_a_url_fail_no_request(site):
    unasked = ("--poll-seconds", CYCLE_SECONDS)
    with site.traffic():
        for night in (0, 1, 2):
            site.publish(night, *unasked).passes()
        earliest = min(release["number"] for release in site.overview()["releases"])
        site.rollback(*unasked).passes()
        site.rollback("--to", earliest, *unasked).passes()
        if site.control == "poll":
            site.await_night(0)
        # This is what the note of a rollback without a URL asks for, and it goes no further back.
        assert "already rolled back" in site.rollback(*site.asked).passes().err
        assert site.ask() == (earliest, 0)


def test_steps_whose_folders_went_while_the_server_was_not_told_are_unloaded_once_it_is(tmp_path, nights):
    folder = shutil.copytree(nights[0][0], tmp_path / "models")
    with Server(folder, control="explicit") as server:
        site = DirectSite(server, folder, nights, "explicit")
        first = set(site.loaded())
        for night in (1, 2):
            site.publish(night, "--poll-seconds", 0).passes()
        assert not first <= {path.name for path in folder.iterdir()}
        site.publish(2, *site.asked).passes()
        assert site.ask()[1] == 2
        assert first.intersection(site.loaded()) == {"shop_ens"}


@pytest.mark.ci_cases(1)
def test_a_publish_that_is_killed_at_each_write_harms_no_request(site):
    def visible():
        return sorted(site.destination.iterdir()), (site.destination / "shop_ens/config.pbtxt").read_bytes()

    before, writes, count = visible(), [], len(site.loaded())
    with site.traffic():
        for write in kills(
            site.destination, WRITES, "publish", site.nights[2][0], site.destination, *site.asked, "--keep", 1
        ):
            writes.append(write)
            if before != (before := visible()) and site.control == "poll":
                time.sleep(1.2 * CYCLE_SECONDS)  # so that the server meets this state
    assert "os.rename /shop_ens/.config.pbtxt.draft" in writes
    assert site.ask()[1] == 2
    assert site.loaded() == sorted(path.name for path in site.destination.iterdir() if path.is_dir())
    assert len(site.loaded()) == count
    print(len(writes), "kills")
    site.assert_ready()


@pytest.mark.ci_cases(1)
def test_a_release_that_cannot_load_leaves_the_old_one_and_a_ready_server(site, monkeypatch):
    add_model = places.Folder.add_model

    def add_failing_model(self, model, scratch):
        """The server is still loading the last step when it reports the other."""
        if not is_placeholder((model / "config.pbtxt").read_bytes()) and (model / "1/model.onnx").exists():
            (model / "1/model.onnx").unlink()
            if model.name.startswith("shop_out"):
                put_python_model(model, "initialize", "time.sleep(2); raise ValueError")
            else:
                (model / "1/model.onnx").write_bytes(b"damaged")
        add_model(self, model, scratch)

    answer, loaded = site.ask(), site.loaded()
    with site.traffic() as answers, monkeypatch.context() as patch:
        patch.setattr(places.Folder, "add_model", add_failing_model)
        site.publish(1, *site.asked).fails(1, "the server cannot load shop_", "is still served")
        site.assert_ready()
    assert (set(answers), site.loaded()) == ({answer}, loaded)
    site.publish(1, *site.asked).passes()
    assert site.ask()[1] == 1
    site.assert_ready()


@pytest.mark.ci_cases(1)
def test_a_release_for_a_gpu_that_the_server_lacks_is_taken_back_and_keeps_its_number(site, tmp_path):
    repository, _ = train(tmp_path, 0, model={"device": "gpu"})
    answer, loaded = site.ask(), site.loaded()
    cli("publish", repository, site.destination, "--url", site.url, "--timeout", 10).fails(
        1, "shop_", "is still served"
    )
    assert (site.ask(), site.loaded()) == (answer, loaded)
    site.assert_ready()
    refused = site.overview()["releases"][0]
    assert refused["state"] == "unused"
    assert f"release {refused['number'] + 1}," in site.publish(0, *site.asked).passes().out


def test_a_step_that_is_half_copied_to_a_bucket_is_not_loaded(site, tmp_path):
    write_placeholder(tmp_path / "half")
    (tmp_path / "half/config.pbtxt").write_bytes(places.INCOMPLETE)
    (tmp_path / "half").rename(site.destination / "half")
    post(f"{site.url}/v2/repository/models/half/load", b"{}")
    wait_until(lambda: "Poll failed for model directory 'half'" in site.server.log)
    assert "half" not in site.loaded()
    site.assert_ready()
    shutil.rmtree(site.destination / "half")


@pytest.mark.ci_cases(1)
def test_a_server_that_was_busy_when_a_publish_began_is_ready_when_it_ends(site, tmp_path):
    night = site.ask()[1]
    put_python_model(tmp_path / "slow", "finalize", "time.sleep(2)")
    (tmp_path / "slow").rename(site.destination / "slow")
    # A server that polls refuses both orders, and finds the changes by itself.
    post(f"{site.url}/v2/repository/models/slow/load", b"{}")
    wait_until(lambda: "slow" in site.loaded())
    (site.destination / "slow").rename(tmp_path / "slow")
    post(f"{site.url}/v2/repository/models/slow/unload", b"{}")
    wait_until(lambda: not site.is_ready())
    site.publish(night, *site.asked).passes()
    site.assert_ready()
