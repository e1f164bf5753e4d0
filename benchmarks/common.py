"""What the benchmarks share."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import yaml

import gen_ensemble
from gen_ensemble.runtime.server import native_backends

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "gen_ensemble", "--quiet"]
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        return self.value <= self.at_most if self.at_most is not None else self.value >= (self.at_least or 0)

    def __str__(self) -> str:
        if self.at_most is None and self.at_least is None:
            return f"| {self.what} | {self.value:,.2f} | no target | |"
        target = f"at most {self.at_most:g}" if self.at_most is not None else f"at least {self.at_least:g}"
        return f"| {self.what} | {self.value:,.2f} | {target} | {'met' if self.met else '**missed**'} |"


def onnx_is_native() -> bool:
    return any(backend.name == "onnxruntime" for backend in native_backends())


def write_spec(spec: dict[str, Any], scratch: Path) -> Path:
    path = scratch / f"{spec['name']}.yaml"
    path.write_text(yaml.safe_dump(spec))
    return path


def build(spec: dict[str, Any], scratch: Path) -> Path:
    return Path(gen_ensemble.build(write_spec(spec, scratch), force=True))


def median_seconds(*actions: Callable[[], object], repeats: int) -> list[float]:
    """The actions take turns, after one round of warm-up."""
    times = np.zeros((repeats + 1, len(actions)))
    for turn, number in np.ndindex(times.shape):
        start = time.perf_counter()
        actions[number]()
        times[turn, number] = time.perf_counter() - start
    return list(np.median(times[1:], axis=0))


def private_megabytes(process: psutil.Process) -> float:
    """Anonymous memory. Mapped files are left out, since the kernel shares and reclaims them."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def server_megabytes(pid: int) -> float:
    """The private memory of Triton, where native backends run, and of its children, where Python backends do."""
    triton = psutil.Process(pid)
    return sum(map(private_megabytes, [triton, *triton.children(recursive=True)]))


def watched(command: Sequence[object]) -> tuple[float, float]:
    """A command's seconds, and its peak private megabytes. Its children are not counted."""
    start, peak = time.perf_counter(), 0.0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, private_megabytes(process))
            time.sleep(0.02)
    if child.returncode:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, peak


# A child starts with its parent's high-water mark, so a small process stands between them.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def peak_resident(command: Sequence[object]) -> tuple[float, float]:
    """A command's seconds, and the kernel's figure for its peak megabytes, mapped files included."""
    start = time.perf_counter()
    kibibytes = int(subprocess.check_output([sys.executable, "-c", _MEASURE, *map(str, command)]))
    return time.perf_counter() - start, kibibytes * 1024 / 1e6
