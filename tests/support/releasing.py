"""A server under traffic, and the trials that its releases must withstand."""

import contextlib
import json
import os
import subprocess
import threading
import time
import urllib.error
import urllib.request

import numpy as np
import pytest

from gen_ensemble.deploy.copying import write_archive
from gen_ensemble.deploy.releases import destination
from tests.support import COMMAND, cli, free_port, post
from tests.support.killing import kills
from tests.support.nightly import ITEMS

THOROUGH = bool(os.environ.get("GEN_ENSEMBLE_THOROUGH"))
BUCKET = "gs://bucket/models"
CYCLE_SECONDS = 1
REQUEST = json.dumps({"inputs": [{"name": "item", "shape": [4, 1], "datatype": "INT64", "data": ITEMS.tolist()}]})


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def status(url):
    try:
        return urllib.request.urlopen(url, timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code


@contextlib.contextmanager
def serve(location, log, control="poll"):
    """Runs `gen-ensemble serve`, and gives its URL."""
    port = free_port(2)
    command = [*COMMAND, "serve", str(location), "--control", control, "--port", str(port)]
    with log.open("w") as errors, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process:
        try:
            assert process.stdout.readline().startswith(b"Ready"), log.read_text()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


class Site:
    """A server of the pipeline in nightly.py, and the place that it is published to."""

    def __init__(self, url, destination, nights):
        self.url = url
        self.destination = destination
        self.nights = nights

    def ask(self):
        """Returns the release that answered and the night whose scores it gave, or else what went wrong."""
        code, answer = post(f"{self.url}/v2/models/shop_ens/infer", REQUEST.encode())
        for night, (_, scores) in enumerate(self.nights if code == 200 else []):
            if np.allclose(answer["outputs"][0]["data"], scores, atol=1e-6):
                return int(answer["model_version"]), night
        return json.dumps(answer)

    def publish(self, night, *flags):
        return cli("publish", self.nights[night][0], self.destination, *flags)

    def rollback(self, *flags):
        return cli("rollback", self.destination, *flags)

    def overview(self):
        return json.loads(cli("releases", self.destination, "--url", self.url, "--json").passes().out)[0]

    def await_night(self, night):
        expected = self.overview()["current"], night
        wait_until(lambda: self.ask() == expected)

    def loaded(self):
        return sorted(model["name"] for model in post(f"{self.url}/v2/models/stats", None)[1]["model_stats"])

    @contextlib.contextmanager
    def traffic(self, pause=0.1):
        """Eight clients send throughout. Every answer must be one night's, and a release must always mean one night."""
        answers = []
        stop = threading.Event()

        def client():
            while not stop.wait(pause):
                try:
                    answers.append(self.ask())
                except Exception as error:
                    answers.append(repr(error))

        clients = [threading.Thread(target=client) for _ in range(8)]
        for thread in clients:
            thread.start()
        try:
            yield answers
        finally:
            stop.set()
            for thread in clients:
                thread.join()
        print(len(answers), "answers from the releases", sorted({answer[0] for answer in answers}, key=str))
        assert answers
        assert {answer for answer in answers if isinstance(answer, str)} == set()
        assert len(dict(answers)) == len(set(answers))


@contextlib.contextmanager
def damaged_archives():
    """Each archive that is published meanwhile has one wrong byte in its largest graph."""

    def write_damaged(repository, names, target):
        write_archive(repository, names, target)
        graph = max((path.read_bytes() for path in repository.glob("*/*/model.onnx")), key=len)
        target.write_bytes(target.read_bytes().replace(graph, graph[:-1] + bytes([graph[-1] ^ 1])))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(destination, "write_archive", write_damaged)
        yield


@contextlib.contextmanager
def missing(site, storage):
    if storage:
        objects = storage.objects
        storage.objects = {}
        yield
        storage.objects = objects
    else:
        moved = site.destination.rename(site.destination.with_name("moved"))
        yield
        moved.rename(site.destination)


def publish_killed_at_each_write(site, storage, night):
    """Yields after each run that died. The last run ends by itself."""
    if not storage:
        # A rename completes each file, so the other writes leave nothing new that a server reads.
        yield from kills(
            site.destination, "" if THOROUGH else "^os.rename", "publish", site.nights[night][0], site.destination
        )
        return
    for writes in range(1, 1000, 1 if THOROUGH else 3):
        storage.writes_left = writes
        result = site.publish(night)
        storage.writes_left = None
        # The dead publisher's lock would run out after 15 seconds.
        storage.objects.pop("bucket/models/.shop_ens.lock", None)
        if result.status == 0:
            return
        yield writes


def withstand_bad_nights(site, storage, read_log):
    """The server begins with night 0, and no command is told its URL. `storage` is the fake bucket, if it reads one."""
    models = len(site.loaded())
    with site.traffic(0.02 if THOROUGH else 0.1):
        with damaged_archives():
            site.publish(1).passes()
        wait_until(lambda: "hash differs" in str(site.overview()["servers"][0]["error"]))
        assert site.ask() == (1, 0)
        assert "release 2 is refused" in read_log()
        site.publish(1).passes()
        site.await_night(1)

        with missing(site, storage):
            time.sleep(10 if THOROUGH else 2 * CYCLE_SECONDS)
            wait_until(lambda: "no longer holds shop_ens" in read_log())

        deaths = 0
        for _ in publish_killed_at_each_write(site, storage, 2):
            deaths += 1
            time.sleep(CYCLE_SECONDS if THOROUGH else 0)
        print(deaths, "publishers died")
        assert deaths >= 3
        site.await_night(2)

        random = np.random.default_rng(0)
        for _ in range(8 if THOROUGH else 1):
            for night in (0, 1, 2):
                site.publish(night, "--keep", 2).passes()
                time.sleep(random.random() * CYCLE_SECONDS)
            site.rollback().passes()
            site.publish(0).passes()
            site.rollback().passes()
            site.rollback().passes()
            site.await_night(1)
        assert status(f"{site.url}/v2/health/ready") == 200
    wait_until(lambda: len(site.loaded()) == models)
