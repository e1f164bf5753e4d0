"""A real `feast serve` over a real Redis, on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.request import Request

import pyarrow as pa

from tests.support import ROOT, free_port, post

HOST = "127.0.0.1"


def feast_environment(home):
    """With Feast's Python and Redis first on the path."""
    programs = subprocess.check_output([ROOT / "scripts/setup-feast"], text=True).strip()
    # NVTabular asks for the slow implementation of Protocol Buffers.
    own = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PROTOCOL_BUFFERS"))}
    return own | {"HOME": str(home), "PATH": f"{programs}:{os.environ['PATH']}"}


def kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def wait_until(ready, process, log):
    deadline = time.monotonic() + 120
    while True:
        with contextlib.suppress(OSError):
            if ready():
                return
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)


def ask(url, body):
    return post(Request(url, headers={"Content-Type": "application/json"}), json.dumps(body).encode())


class Store:
    """It has the views of `definitions.py`. `folder` becomes its feature repository."""

    def __init__(self, folder):
        self.folder, self._ports = folder, {"redis": free_port(), "feast": free_port()}
        self.url, self._running = f"http://{HOST}:{self._ports['feast']}", {}
        self._environment, self._log = feast_environment(folder), folder / "log"

    def __enter__(self):
        shutil.copy(Path(__file__).with_name("definitions.py"), self.folder)
        settings = {
            "project": "tests",
            "registry": "registry.db",
            "provider": "local",
            "online_store": {"type": "redis", "connection_string": f"{HOST}:{self._ports['redis']}"},
            "entity_key_serialization_version": 3,
        }
        (self.folder / "feature_store.yaml").write_text(json.dumps(settings))
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self.start("redis")
            assert self._run("feast", "apply", "--skip-source-validation").wait() == 0, self._log.read_text()
            self.start("feast")
            stack.pop_all()
        return self

    def __exit__(self, *failure):
        for name in list(self._running):
            self.kill(name)

    def _run(self, *command):
        with self._log.open("ab") as log:
            return subprocess.Popen(
                command, cwd=self.folder, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )

    def start(self, name):
        port = str(self._ports[name])
        if name == "redis":
            process = self._run("redis-server", "--bind", HOST, "--port", port, "--appendonly", "yes")
        else:
            process = self._run("feast", "serve", "--host", HOST, "--port", port, "--max-requests", "0")
        self._running[name] = process
        wait_until(self._answers if name == "feast" else self._listens, process, self._log)

    def _listens(self):
        with socket.create_connection((HOST, self._ports["redis"])) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(16).startswith(b"+PONG")

    def _answers(self):
        return (
            ask(f"{self.url}/get-online-features", {"features": ["users:budget"], "entities": {"user": [0]}})[0] == 200
        )

    def kill(self, name):
        kill(self._running.pop(name))

    def write(self, view, rows, age=timedelta(0)):
        """Redis keeps a row only if it is newer than the last."""
        columns = pa.table(rows).to_pydict()
        columns["written"] = [(datetime.now(UTC) - age).isoformat()] * len(next(iter(columns.values())))
        status, answer = ask(f"{self.url}/write-to-online-store", {"feature_view_name": view, "df": columns})
        assert status == 200, answer

    def load(self, *paths):
        """From Parquet files named after their views. JSON and pandas' guesses would change some values."""
        assert self._run("python", "definitions.py", *paths).wait() == 0, self._log.read_text()
