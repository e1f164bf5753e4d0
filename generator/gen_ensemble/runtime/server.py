"""A real `tritonserver` on loopback, with our runners in place of the native backends."""

from __future__ import annotations

import contextlib
import ctypes
import http.client
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gen_ensemble import extras
from gen_ensemble.errors import Error
from gen_ensemble.repository.config import CONFIG, read_config, write_config
from gen_ensemble.repository.manifest import find_repository, is_ours, read_manifest
from gen_ensemble.repository.write import write_content
from gen_ensemble.runtime.bundle import runner_files
from gen_ensemble.runtime.runners import BACKENDS

HOST = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_CONTROL = {
    "none": [],
    "poll": ["--model-control-mode=poll", "--repository-poll-secs=1"],
    "explicit": ["--model-control-mode=explicit", "--load-model=*"],
}
_ROUTINE = re.compile(r"I\d{4} |[+|]|$")


def triton_home() -> Path:
    return Path(extras.locate("pytriton", "serve")).parent / "tritonserver"


def write_backends(folder: Path) -> None:
    # Copied, because Triton refuses a backend that a link leads out of this folder.
    home, python = triton_home(), f"{sys.version_info[0]}.{sys.version_info[1]}"
    shutil.copytree(home / "backends" / "python", folder / "python")
    shutil.copy(home / "python_backend_stubs" / python / "triton_python_backend_stub", folder / "python")
    for backend in BACKENDS:
        for name, content in runner_files(backend).items():
            write_content(content, folder / backend / name)


class Server:
    """Serves for the length of a `with` block. Without a port it takes free ones."""

    def __init__(
        self,
        repository: str | os.PathLike[str],
        port: int | None = None,
        flags: Sequence[str] = (),
        control: str = "none",
        metrics: bool = False,
    ) -> None:
        self.repository = find_repository(Path(repository)).resolve()
        self._held = [reserve_port(port + step if port else 0) for step in range(3 if metrics else 2)]
        self._ports, self._control = [one.getsockname()[1] for one in self._held], control
        self.http, self.grpc = (f"{HOST}:{number}" for number in self._ports[:2])
        self.metrics = f"{HOST}:{self._ports[2]}" if metrics else None
        self.notes: list[str] = []
        self._flags = flags
        self._startup_lines = 0

    def __enter__(self) -> Server:
        with contextlib.ExitStack() as stack:
            for holder in self._held:
                stack.enter_context(holder)
            self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gen-ensemble-")))
            self.process = self._start()
            stack.callback(self._stop)
            while not self._ready():
                if self.process.poll() is not None:
                    raise self._failure()
                time.sleep(0.02)
            self._startup_lines = len(self.log.splitlines())
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._cleanup.close()

    @property
    def log(self) -> str:
        return (self._scratch / "log").read_text(errors="replace")

    def wait(self) -> None:
        if self.process.wait():
            raise self._failure()

    def _start(self) -> subprocess.Popen[bytes]:
        home = triton_home()
        if not np.__version__.startswith("1."):
            raise Error("this Triton corrupts tensors under NumPy 2. Run: pip install 'numpy<2' 'pyarrow<21'")
        write_backends(self._scratch / "backends")
        libraries = [home.parent.parent / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AIP_")}
        # The Python backend finds its packages through the first Python on PATH.
        for name, first in (("PATH", [Path(sys.executable).parent]), ("LD_LIBRARY_PATH", libraries)):
            environment[name] = os.pathsep.join(str(part) for part in [*first, os.environ.get(name)] if part)
        if is_ours(self.repository):
            environment["GEN_ENSEMBLE_ROOT"] = read_manifest(self.repository).root
        command = [
            str(home / "bin" / "tritonserver"),
            f"--model-repository={self._runnable_repository()}",
            f"--backend-directory={self._scratch / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={self._scratch.name}_",
            f"--http-address={HOST}",
            f"--http-port={self._ports[0]}",
            f"--grpc-address={HOST}",
            f"--grpc-port={self._ports[1]}",
            *(
                [f"--metrics-address={HOST}", f"--metrics-port={self._ports[2]}"]
                if self.metrics
                else ["--allow-metrics=false"]
            ),
            *_CONTROL[self._control],
            *self._flags,
        ]
        prctl = ctypes.CDLL(None).prctl
        with (self._scratch / "log").open("wb") as log:
            return subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Its own group, so that Ctrl-C reaches the steps' processes only through an orderly stop.
                start_new_session=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )

    def _runnable_repository(self) -> Path:
        """The repository itself, unless it asks for a GPU that is not there or would gain Python's caches."""
        configs = {}
        for path in () if os.path.exists("/dev/nvidiactl") else self.repository.glob(f"*/{CONFIG}"):
            with contextlib.suppress(Error):  # Triton reports it
                config = read_config(path.parent)
                if any(group.kind == group.KIND_GPU for group in config.instance_group):
                    configs[path.parent.name] = config
        scripted = [path.parent for path in self.repository.glob("*/*/model.py")]
        # Triton hands a Python model's path to a shell unquoted, so it never sees the user's own.
        for path in self.repository.iterdir():
            if path.is_dir() and shlex.quote(path.name) != path.name:
                raise Error("a model's name may hold only letters, digits, `_`, `.` and `-`", "Rename it.", where=path)
        copy = self._scratch / "repository"
        if self._control != "none" or not (configs or scripted):  # a copy would not show what is published
            copy.symlink_to(self.repository)
            return copy
        folders = [self.repository, *(path for path in self.repository.iterdir() if path.is_dir()), *scripted]
        for folder in folders:
            (copy / folder.relative_to(self.repository)).mkdir()
            for path in set(folder.iterdir()) - set(folders):
                (copy / path.relative_to(self.repository)).symlink_to(path)
        for name, config in configs.items():
            for group in config.instance_group:
                group.kind = group.KIND_CPU
                group.ClearField("gpus")
            (copy / name / CONFIG).unlink()
            write_config(config, copy / name)
            self.notes.append(f"{name} asks for a GPU and there is none, so a temporary copy runs on the CPU.")
        return copy

    def _ready(self) -> bool:
        with contextlib.closing(http.client.HTTPConnection(HOST, self._ports[0], timeout=5)) as connection:
            try:
                connection.request("GET", "/v2/health/ready")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def _failure(self) -> Error:
        status = self.process.returncode
        if status == -signal.SIGKILL:
            remedy = "Unless someone killed it, the machine ran out of memory."
            return Error("Triton was killed (SIGKILL)", remedy, where=self.repository)
        # What a successful start logged says nothing about a later end, and neither do its tables and progress.
        lines = [line for line in self.log.splitlines()[self._startup_lines :] if not _ROUTINE.match(line)]
        telling = [line for line in lines if line.startswith("E") and "cuda" not in line.lower()] or lines[-10:]
        # Each message is quoted, and a Python step's ends in its call stack.
        messages = ((line.partition("] ")[2] or line).strip('"').partition("\\n\\nAt:")[0] for line in telling)
        details = "\n".join(dict.fromkeys(text for text in messages if not text.startswith("ERROR: Failed to")))
        how = f"on signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
        return Error(f"Triton stopped {how}", details, where=self.repository)

    def _stop(self) -> None:
        try:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(35)
        finally:  # also on a second Ctrl-C
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            for region in Path("/dev/shm").glob(f"{self._scratch.name}_*"):
                region.unlink(missing_ok=True)


def reserve_port(port: int = 0) -> socket.socket:
    """While it is open, nobody who asks for a free port is given this one. A server can still listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    try:
        holder.bind((HOST, port))
    except OSError as error:
        holder.close()
        raise Error(f"cannot listen on port {port}: {error.strerror}", "Choose another with --port.") from error
    return holder
