"""How much memory one request needs. Run it in a new process, since an old one reuses memory that it has freed."""

import re
from pathlib import Path

from gen_ensemble.data.columns import Array
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session


def _status(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def working_megabytes(graph: str, warm_up: dict[str, Array], request: dict[str, Array]) -> float:
    """The peak private memory during `request`, beyond that after `warm_up`."""
    session = open_session(graph, threads=1)
    session.run(None, warm_up)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before = _status("RssAnon")
    session.run(None, request)
    return _status("VmHWM") - _status("RssFile") - _status("RssShmem") - before
