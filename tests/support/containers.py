"""Waits for a container to be ready."""

import contextlib
import time
import urllib.request


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def await_health(container, url):
    def healthy():
        container.reload()
        assert container.status != "exited"
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(url, timeout=5).status == 200

    wait_for(healthy)
