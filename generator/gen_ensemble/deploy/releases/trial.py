"""Tries a release in a Triton of its own, so that one which crashes a server does not crash the one that serves.

This module also runs in the serving image, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import contextlib
import secrets
import subprocess
import tempfile
from pathlib import Path
from typing import IO

from gen_ensemble.deploy.releases import config_text
from gen_ensemble.deploy.releases.layout import REQUEST
from gen_ensemble.errors import Error
from gen_ensemble.runtime.triton_api import LOOPBACK, TritonApi, Unreachable, restricting_flags, wait_until
from gen_ensemble.runtime.triton_process import Triton, describe_exit, reserve_port

# A large release may take this long to load.
LOAD_SECONDS = 3600
# A request that takes longer than this is no use to anyone, and must not hold up later releases.
_ANSWER_SECONDS = 120
_START_SECONDS = 120


def try_release(triton: Triton, repository: Path, entry: str) -> None:
    """Raises an error unless the build in `repository` loads, and answers its sample request."""
    token = secrets.token_hex(16)
    with reserve_port() as holder, tempfile.TemporaryFile() as log:
        port = holder.getsockname()[1]
        flags = [
            f"--model-repository={repository}",
            "--model-control-mode=explicit",
            *restricting_flags(token),
            f"--http-address={LOOPBACK}",
            f"--http-port={port}",
            "--allow-grpc=false",
            "--allow-metrics=false",
            "--pinned-memory-pool-byte-size=0",
        ]
        with triton.running(flags, log) as process:
            _prefer_for_oom_killer(process)
            api = TritonApi(f"{LOOPBACK}:{port}", LOAD_SECONDS, token)
            try:
                wait_until(lambda: process.poll() is not None or api.is_live(), _START_SECONDS)
                api.load(config_text.step_names((repository / entry / config_text.CONFIG).read_bytes().decode()))
                api.load([entry])
                api.timeout = _ANSWER_SECONDS
                api.try_request(entry, (repository / REQUEST).read_bytes())
            except Unreachable as error:
                raise _ended(process, log, error) from error


def _prefer_for_oom_killer(process: subprocess.Popen[bytes]) -> None:
    """If memory runs out, the kernel should end the trial rather than the server."""
    with contextlib.suppress(OSError):
        Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")


def _ended(process: subprocess.Popen[bytes], log: IO[bytes], error: Unreachable) -> Error:
    try:
        status = process.wait(5)
    except subprocess.TimeoutExpired:
        return Error(f"the Triton that tried it gave no answer: {error.reason}")
    log.seek(0)
    last_lines = log.read().decode(errors="replace").splitlines()[-3:]
    return Error(f"the Triton that tried it stopped {describe_exit(status)}", "\n".join(last_lines))
