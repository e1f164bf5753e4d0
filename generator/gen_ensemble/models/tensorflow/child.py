"""Runs a job in a process of its own, since the names that TensorFlow writes depend on all that a process has done."""

from __future__ import annotations

import gc
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Collection

_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONSAFEPATH": "1", "KERAS_BACKEND": "tensorflow"}
_MARK = "gen-ensemble refusal: "


class JobFailed(Exception):
    """The job failed. Its argument is the cause."""


def run(module: str, *arguments: object) -> None:
    """Call `job(*arguments)` of the named module of this package in a new process. The arguments arrive as text."""
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()", module, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | _ENVIRONMENT, capture_output=True, text=True, errors="replace")
    if done.returncode:
        _, marked, cause = done.stdout.rpartition(_MARK)
        if marked:
            raise JobFailed(json.loads(cause))
        raise JobFailed((done.stderr.strip() or "it was killed").splitlines()[-1])


def serve() -> None:
    """Run the job that the command line names. This is the child process's entry point."""
    # Looking for garbage among TensorFlow's modules, as they load and again at exit, would take a third of the time.
    gc.set_threshold(200_000)
    try:
        importlib.import_module(f"{__package__}.{sys.argv[1]}").job(*sys.argv[2:])
    except Exception as error:  # TensorFlow's and Keras's errors share no narrower base
        print(_MARK + json.dumps(str(error).strip() or repr(error)))
        raise
    finally:
        gc.freeze()


def output_name(name: str, inputs: Collection[str]) -> str:
    """Return an output's name in the converted model, where it cannot be the same as an input's."""
    return f"{name}:output" if name in inputs else name
