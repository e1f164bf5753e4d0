"""One runner for each Triton backend name. Each runs a model folder from its config, as that backend would.

This package is copied into repositories and servers where gen-ensemble is not installed. It imports nothing
from outside itself but NumPy and the framework in use, and runs on Python 3.8.
"""

from __future__ import annotations

import importlib
from typing import Any

from .base import ModelLocation, Runner, Unloadable

BACKENDS = ("onnxruntime", "hugectr", "pytorch", "tensorflow")
# Names the runner of a Python step, for images that lack the native backend.
RUNNER_PARAMETER = "gen_ensemble_runner"
# The runner of a live table.
LIVE = "feast"


def runner_name(config: dict[str, Any]) -> str:
    return str(config.get("parameters", {}).get(RUNNER_PARAMETER, {}).get("string_value") or config.get("backend"))


def open_runner(config: dict[str, Any], location: ModelLocation) -> Runner:
    backend = runner_name(config)
    if backend not in (*BACKENDS, "nvtabular", LIVE):
        raise Unloadable(f"the backend {backend!r} cannot be run without a server")
    runner: Runner = importlib.import_module(f"{__name__}.{backend}_runner").load(config, location)
    return runner
