"""Building the example, against merely importing NVTabular."""

import functools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import COMMAND, ROOT, Figure, median_seconds


def run(scratch: Path) -> Iterator[Figure]:
    commands = [
        [sys.executable, "-c", "import nvtabular"],
        [*COMMAND, "build", ROOT / "spec.yaml", "--out", scratch],
        [*COMMAND, "--help"],
    ]
    actions = (functools.partial(subprocess.run, command, check=True, capture_output=True) for command in commands)
    importing, building, helping = median_seconds(*actions, repeats=3)
    print(f"import nvtabular: {importing:.2f} s; build: {building:.2f} s; --help: {helping:.2f} s.\n")
    yield Figure("Building the example: times `import nvtabular`", building / importing, at_most=1)
