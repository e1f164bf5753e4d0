"""The liveness probe. Triton never restarts a Python step whose process has died, and goes on calling it ready.

The probe looks for those processes rather than sending a request, so neither a long queue nor a feature store that is
down makes it fail.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any, Iterator

from gen_ensemble.deploy.entrypoint.settings import http_address
from gen_ensemble.deploy.releases.follower import STATUS_MODEL
from gen_ensemble.errors import Error
from gen_ensemble.runtime.triton_api import TritonApi

_STUB = "triton_python_backend_stub"
_TIMEOUT_SECONDS = 8


def check_alive() -> None:
    # The container's first process has Triton's flags, whether it is Triton or the follower.
    api = TritonApi(http_address(_arguments(Path("/proc/1"))), _TIMEOUT_SECONDS)
    api.call("v2/health/live")
    models = (api.ready_models() or set()) - {STATUS_MODEL}
    configs = [config for config in map(api.config, sorted(models)) if config and _runs_in_python(config)]
    stubs = list(_stubs())
    for config in configs:
        for group in config["instance_group"]:
            instance = re.compile(rf"{re.escape(group['name'])}(_\d+)?")
            running = sum(any(map(instance.fullmatch, arguments)) for arguments in stubs)
            # A step that a release has just replaced is gone too, but is no longer ready.
            if running < group["count"] * max(len(group.get("gpus", ())), 1) and api.is_ready(config["name"]):
                raise Error(f"a process of the Python step {config['name']} has died", "Restart the container.")


def _runs_in_python(config: dict[str, Any]) -> bool:
    return config.get("backend") == "python" or config.get("runtime") == "model.py"


def _stubs() -> Iterator[list[str]]:
    """Yields the arguments of each Python step's process. One that has died has none."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            arguments = _arguments(process)
            if arguments[0].endswith(_STUB):
                yield arguments


def _arguments(process: Path) -> list[str]:
    return os.fsdecode((process / "cmdline").read_bytes()).split("\0")
