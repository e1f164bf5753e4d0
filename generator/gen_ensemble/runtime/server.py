"""A real `tritonserver` on loopback, with our runners in place of any native backend that it is not given."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gen_ensemble import extras
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.repository.config import CONFIG, config_bytes, read_config
from gen_ensemble.repository.instances import link_with_configs, scaled_configs
from gen_ensemble.repository.manifest import find_repository, is_ours, read_manifest
from gen_ensemble.repository.write import write_content
from gen_ensemble.runtime.bundle import runner_files
from gen_ensemble.runtime.runners import BACKENDS
from gen_ensemble.runtime.triton_api import LOOPBACK, TritonApi, control_token, restricting_flags
from gen_ensemble.runtime.triton_process import Triton, describe_exit, reserve_port

# Triton's own modes of model control.
_CONTROL = {
    "none": [],
    "poll": ["--model-control-mode=poll", "--repository-poll-secs=1"],
    "explicit": ["--model-control-mode=explicit", "--load-model=*"],
}
BACKENDS_VARIABLE = "GEN_ENSEMBLE_BACKENDS"
_ROUTINE = re.compile(r"I\d{4} |[+|]|$")
# Triton gives its requests 30 seconds to finish.
_DRAIN_SECONDS = 35


def triton_home() -> Path:
    return Path(extras.locate("pytriton", "serve")).parent / "tritonserver"


def native_backends(location: str | None = None) -> list[Path]:
    """Returns the folders of Triton's own backends in `location`, or else in the one that the environment names."""
    location = location or os.environ.get(BACKENDS_VARIABLE)
    if not location:
        return []
    found = [library.parent for library in Path(location).glob("*/libtriton_*.so")]
    if not found:
        remedy = "Give a folder like Triton's own `backends`, with files such as onnxruntime/libtriton_onnxruntime.so."
        raise SpecError("this folder holds no backend of Triton's", remedy, where=location)
    # Another release's Python backend would not match this server's stub.
    return sorted({backend.resolve() for backend in found if backend.name != "python"})


def write_backends(folder: Path, native: Sequence[Path] = ()) -> None:
    # Copied, because Triton refuses a backend that a link leads out of this folder.
    home = triton_home()
    python = f"{sys.version_info[0]}.{sys.version_info[1]}"
    shutil.copytree(home / "backends" / "python", folder / "python")
    shutil.copy(home / "python_backend_stubs" / python / "triton_python_backend_stub", folder / "python")
    for path in native:
        (folder / path.name).symlink_to(path)
    for backend in set(BACKENDS) - {path.name for path in native}:
        for name, content in runner_files(backend).items():
            write_content(content, folder / backend / name)


def local_triton(backends: Path, root: str | None = None, native: str | None = None) -> Triton:
    """Returns the `serve` extra's server, after writing its backends to a new folder.

    Those in the folder `native` take the place of our runners.
    """
    home = triton_home()
    if not np.__version__.startswith("1."):
        raise Error("this Triton corrupts tensors under NumPy 2. Run: pip install 'numpy<2' 'pyarrow<21'")
    write_backends(backends, native_backends(native))
    libraries = [home.parent.parent / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AIP_")}
    # The Python backend finds its packages through the first Python on PATH.
    for name, first in (("PATH", [Path(sys.executable).parent]), ("LD_LIBRARY_PATH", libraries)):
        environment[name] = os.pathsep.join(str(part) for part in [*first, os.environ.get(name)] if part)
    if root:
        environment["GEN_ENSEMBLE_ROOT"] = root
    return Triton([str(home / "bin" / "tritonserver"), f"--backend-directory={backends}"], environment)


class Server:
    """Serves for the length of a `with` block. Without a port it takes free ones."""

    def __init__(
        self,
        repository: str | os.PathLike[str],
        port: int | None = None,
        flags: Sequence[str] = (),
        control: str = "none",
        metrics: bool = False,
        backends: str | None = None,
    ) -> None:
        self.repository = find_repository(Path(repository)).resolve()
        self._held = [reserve_port(port + step if port else 0) for step in range(3 if metrics else 2)]
        self._ports = [holder.getsockname()[1] for holder in self._held]
        self._control = control
        self.http = f"{LOOPBACK}:{self._ports[0]}"
        self.grpc = f"{LOOPBACK}:{self._ports[1]}"
        self.metrics = f"{LOOPBACK}:{self._ports[2]}" if metrics else None
        self.notes: list[str] = []
        self._flags = flags
        self._backends = backends
        self._startup_lines = 0

    def __enter__(self) -> Server:
        with contextlib.ExitStack() as stack:
            for holder in self._held:
                stack.enter_context(holder)
            self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gen-ensemble-")))
            root = read_manifest(self.repository).root if is_ours(self.repository) else None
            triton = local_triton(self._scratch / "backends", root, self._backends)
            log = stack.enter_context((self._scratch / "log").open("wb"))
            self.process = stack.enter_context(triton.running(self._all_flags(), log, _DRAIN_SECONDS))
            api = TritonApi(self.http, timeout=5)
            while not api.is_ready():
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

    def _all_flags(self) -> list[str]:
        metrics = ["--allow-metrics=false"]
        if self.metrics:
            metrics = [f"--metrics-address={LOOPBACK}", f"--metrics-port={self._ports[2]}"]
        return [
            f"--model-repository={self._runnable_repository()}",
            f"--http-address={LOOPBACK}",
            f"--http-port={self._ports[0]}",
            f"--grpc-address={LOOPBACK}",
            f"--grpc-port={self._ports[1]}",
            *metrics,
            *_CONTROL[self._control],
            *restricting_flags(control_token()),
            *self._flags,
        ]

    def _runnable_repository(self) -> Path:
        """Returns links to the repository, with the configs that suit this machine."""
        # Triton hands a Python model's path to a shell unquoted, so it never sees the user's own.
        for path in self.repository.iterdir():
            if path.is_dir() and shlex.quote(path.name) != path.name:
                raise Error("a model's name may hold only letters, digits, `_`, `.` and `-`", "Rename it.", where=path)
        links = self._scratch / "repository"
        if not any(flag.startswith("--model-control-mode") for flag in (*_CONTROL[self._control], *self._flags)):
            link_with_configs(self.repository, scaled_configs(self.repository) | self._without_gpus(), links)
        else:  # Links to its files would not show what is published later.
            links.symlink_to(self.repository)
        return links

    def _without_gpus(self) -> dict[str, bytes]:
        """Returns configs for the CPU, for the steps that ask for a GPU that is not there."""
        configs = {}
        for path in () if os.path.exists("/dev/nvidiactl") else self.repository.glob(f"*/{CONFIG}"):
            with contextlib.suppress(Error):  # Triton reports it
                config = read_config(path.parent)
                if any(group.kind == group.KIND_GPU for group in config.instance_group):
                    for group in config.instance_group:
                        group.kind = group.KIND_CPU
                        group.ClearField("gpus")
                    step = path.parent.name
                    configs[step] = config_bytes(config)
                    self.notes.append(f"{step} asks for a GPU and there is none, so a temporary copy runs on the CPU.")
        return configs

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
        return Error(f"Triton stopped {describe_exit(status)}", details, where=self.repository)
