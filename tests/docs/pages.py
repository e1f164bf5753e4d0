"""Runs a page of the manual as a reader would, and compares the output that it shows.

- `sh` blocks run in order, in one shell and one folder.
- A `text` block directly after one is an excerpt of its output, in whole lines. An ellipsis stands for any part of a
  line. If the excerpt starts with `error:`, the command must fail.
- A `python` or `yaml` block whose first line is a comment with only a file's name is saved as that file.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
_FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\n")
# These need a cloud, a Docker engine or a package index, or are the test and benchmark commands themselves.
_ELSEWHERE = re.compile(r"gcloud|gs://|deploy vertex|docker |pip install|scripts/|-m benchmarks|googleapis")
_DRY_RUN = re.compile(r"gen-ensemble deploy vertex \S+ --dry-run(?:\\\n|[^\n])*")


@dataclass
class Step:
    script: str
    shown_output: str = ""


def steps_of(text):
    steps = []
    for language, body, shown_output in _BLOCK.findall(text):
        if language == "sh" and not _ELSEWHERE.search(_DRY_RUN.sub("", body)):
            steps.append(Step(body, shown_output))
        elif language in ("python", "yaml") and (name := _FILE_NAME.match(body)):
            steps.append(Step(f"printf %s {shlex.quote(body)} > {name[1]}\n"))
    return steps


def shows(shown, output):
    """Whether `shown` is a run of whole lines of `output`."""
    pattern = ".+".join(map(re.escape, shown.rstrip("\n").split("…")))
    return re.search(f"^{pattern}$", output, re.MULTILINE) is not None


def run_steps(steps, folder):
    """Runs the steps in `folder`, and returns what each one printed. The logs are kept beside the folder."""
    logs = [folder.parent / f"step-{number}.log" for number in range(len(steps))]
    script = ""
    for step, log in zip(steps, logs, strict=True):
        command = f"{{\n{step.script}}} > {shlex.quote(str(log))} 2>&1"
        script += f"if {command}; then exit 1; fi\n" if step.shown_output.startswith("error:") else f"{command}\n"

    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with subprocess.Popen(
        ["bash", "-ec", script + "wait"], cwd=folder, env=environment, start_new_session=True
    ) as shell:
        if shell.wait() != 0:
            # A step may have left a server in the background.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)

    outputs = [log.read_text() for log in logs if log.exists()]
    assert shell.returncode == 0, f"{steps[len(outputs) - 1].script}\n{outputs[-1]}"
    return outputs
