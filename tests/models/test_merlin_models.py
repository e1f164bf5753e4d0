"""Models trained with NVIDIA's Merlin Models, from a spec with only the two paths."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, predict
from tests.support.parity import through_triton

FOLDERS = sorted((CASES / "merlin-models").iterdir())
WITH_LISTS = CASES / "merlin-models/mmoe-lists"


def assert_expected(served, case):
    expected = pq.read_table(case / "expected.parquet")
    for name in expected.column_names:
        ours, theirs = (np.ravel(table[name].to_pylist()) for table in (served, expected))
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0, err_msg=f"{case.name}: {name}")


@pytest.mark.parametrize(
    ("runtime", "cases"),
    [
        pytest.param("onnx", FOLDERS, id="onnx"),
        pytest.param("native", [WITH_LISTS], id="native with lists"),
        pytest.param("native", FOLDERS, id="native", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.ci_cases(-1)
def test_in_process_and_through_triton(runtime, cases, tmp_path):
    built = {}
    for case in cases:
        model = {"framework": "tensorflow", "path": str(case / "model"), "runtime": runtime}
        spec = {"name": case.name, "workflow": {"path": str(case / "workflow")}, "model": model}
        built[case] = build(tmp_path / case.name, spec)
        assert_expected(predict(built[case], case / "input.parquet"), case)
        shutil.copytree(built[case], tmp_path / "all", dirs_exist_ok=True)
    with Server(tmp_path / "all") as server:
        for case, repository in built.items():
            assert_expected(through_triton(server, repository, pq.read_table(case / "input.parquet")), case)
