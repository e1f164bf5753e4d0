"""Memory is bounded in bytes, however wide the rows are."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import build
from tests.support.fitting import fit, nvt

# The kernel's count of a child's peak starts from its parent's size, so the child reads its own.
MEASURED = """
import atexit, pathlib
from gen_ensemble.cli.main import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
main()
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def peak_megabytes(repository, rows, output):
    command = [sys.executable, "-c", MEASURED, "predict", repository, rows, "-o", output]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return int(result.stdout) / 1024


@pytest.mark.parametrize(("name", "count"), [("rows.parquet", 30_000), ("rows.jsonl", 12_000)])
@pytest.mark.ci_cases(1)
def test_long_lists(tmp_path, name, count):
    fit(tmp_path, ["seen"] >> nvt.ops.ListSlice(-1), pd.DataFrame({"seen": [[1, 2], [3]]}))
    repository = build(tmp_path, {"name": "w", "workflow": {"path": "workflow"}})
    if name.endswith("parquet"):
        seen = pa.ListArray.from_arrays(np.arange(count + 1) * 1500, np.repeat(np.arange(count), 1500))
        pq.write_table(pa.table({"seen": seen}), tmp_path / name)
    else:
        start = json.dumps({"seen": [1000] * 1000})[:-2]
        (tmp_path / name).write_text("".join(f"{start}, {row}]}}\n" for row in range(count)))
    assert peak_megabytes(repository, tmp_path / name, tmp_path / "out.parquet") < 500
    assert pq.read_table(tmp_path / "out.parquet")["seen"].to_pylist() == [[row] for row in range(count)]


@pytest.mark.thorough
def test_sessions_with_long_text_are_sorted_on_disk(tmp_path):
    rng, count = np.random.default_rng(0), 100_000
    texts = pa.array([f"{number}{'x' * 4000}" for number in range(5)])
    frame = pd.DataFrame({"s": rng.integers(0, 5000, count), "text": rng.integers(0, 5, count)})
    grouped = ["s", "text"] >> nvt.ops.Groupby("s", aggs={"text": "nunique"})
    fit(tmp_path, grouped, frame[:20].astype({"text": str}))
    repository = build(tmp_path, {"name": "w", "workflow": {"path": "workflow"}})
    rows = pa.table({"s": frame["s"], "text": pa.DictionaryArray.from_arrays(frame["text"].to_numpy(), texts)})
    pq.write_table(rows, tmp_path / "rows.parquet", store_schema=False)
    assert peak_megabytes(repository, tmp_path / "rows.parquet", tmp_path / "out.parquet") < 600
    served, expected = pq.read_table(tmp_path / "out.parquet"), frame.groupby("s")["text"].nunique()
    assert (served["s"].to_pylist(), served["text_nunique"].to_pylist()) == (list(expected.index), list(expected))
