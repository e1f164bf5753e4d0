"""Starts and stops a `tritonserver` process, so that neither it nor its steps' processes outlive this one.

This module also runs in the serving image, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Iterator, Mapping, Sequence

from gen_ensemble.errors import Error
from gen_ensemble.runtime.triton_api import LOOPBACK

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Triton:
    """An installed server: its executable with the flags that find and configure its backends, and its environment."""

    command: Sequence[str]
    environment: Mapping[str, str]

    @contextlib.contextmanager
    def running(
        self, flags: Sequence[str], log: IO[bytes] | None = None, drain_seconds: float = 0
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Runs it for the length of the block. It then has `drain_seconds` to finish its requests."""
        memory_prefix = f"gen-ensemble-{uuid.uuid4().hex[:12]}_"
        prctl = ctypes.CDLL(None).prctl
        process = subprocess.Popen(
            [*self.command, *flags, f"--backend-config=python,shm-region-prefix-name={memory_prefix}"],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # It gets its own group, so that Ctrl-C reaches the steps' processes only through an orderly stop.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        threading.Thread(target=_kill_steps_after_exit, args=(process,), daemon=True).start()
        try:
            yield process
        finally:
            try:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(drain_seconds)
            finally:  # This also runs on a second Ctrl-C.
                _kill_group(process)
                for region in Path("/dev/shm").glob(f"{memory_prefix}*"):
                    region.unlink(missing_ok=True)


def _kill_steps_after_exit(process: subprocess.Popen[bytes]) -> None:
    """Python steps inherit Triton's sockets. If they outlived a crash, its callers would wait for good."""
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    # A container's first process inherits the steps' processes, which stay as zombies until it waits for them.
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-process.pid, 0)


def describe_exit(status: int) -> str:
    return f"on signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"


def reserve_port(port: int = 0) -> socket.socket:
    """While the socket is open, nobody who asks for a free port is given this one. A server can still listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    try:
        holder.bind((LOOPBACK, port))
    except OSError as error:
        holder.close()
        raise Error(f"cannot listen on port {port}: {error.strerror}", "Choose another with --port.") from error
    return holder
