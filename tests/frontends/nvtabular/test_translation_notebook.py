"""Functions, Filters and operators as users write them, fitted by NVTabular and built from a spec with only the path."""

import contextlib
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import CASES, build, cli, predict, try_build
from tests.support.fitting import events, fit, transform
from tests.support.parity import assert_same

SPEC = {"name": "w", "workflow": {"path": "workflow"}, "inputs": {"city": {"null_value": "<null>"}}}
NOTEBOOK = CASES / "functions" / "notebook.txt"


@pytest.fixture
def notebook():
    names = {"__name__": "__main__", "__file__": "features.py"}
    exec(compile(NOTEBOOK.read_text(), "features.py", "exec", dont_inherit=True), names)
    return names


def test_what_is_ordinary_is_translated(tmp_path, notebook):
    workflow, rows = fit(tmp_path, notebook["ordinary"](), events(0)), events(1, spread=1.5)
    repository = build(tmp_path, SPEC)
    assert_same(predict(repository, pa.Table.from_pandas(rows)), transform(workflow, rows))


def test_filters_and_what_verify_says_of_them(tmp_path, notebook):
    workflow, rows = fit(tmp_path, notebook["filtered"](), events(0)), events(1, spread=1.5)
    repository = build(tmp_path, {"name": "w", "workflow": {"path": "workflow", "drop_rows": True}})
    expected = transform(workflow, rows)
    assert 0 < len(expected) < len(rows)
    assert_same(predict(repository, pa.Table.from_pandas(rows)), expected)
    pq.write_table(pa.Table.from_pandas(rows), tmp_path / "rows.parquet")
    report = cli("verify", repository, tmp_path / "rows.parquet", "--against", "nvtabular", "--json").passes()
    assert any("against NVTabular, and so the translations filter" in one for one in json.loads(report.out)["checked"])


def test_each_refusal_ends_and_names_its_column_line_and_cause(tmp_path, notebook):
    workflow = fit(tmp_path, notebook["refused"](), events(0))
    notebook.update(FOREVER=True, MARK=str(tmp_path / "mark"))
    with contextlib.chdir(tmp_path):
        workflow.save(str(tmp_path / "workflow"))
    message = (
        try_build(tmp_path, {"name": "w", "workflow": {"path": "workflow"}})
        .fails(2, "functions:", "engine: nvtabular")
        .err
    )
    causes = [line for line in message.splitlines() if line.lstrip().startswith("for ")]
    assert len(causes) == len(notebook["REFUSED"])
    for cause, (column, _, phrase) in zip(causes, notebook["REFUSED"].values(), strict=True):
        assert f"for {column}: " in cause
        assert "in features.py at line " in cause
        assert phrase in cause
    assert "replace_text" not in message
    assert not (tmp_path / "mark").exists()


def test_nothing_that_the_pickle_names_is_imported_and_no_code_is_made_of_it(tmp_path, notebook):
    fit(tmp_path, notebook["ordinary"](), events(0, rows=30))
    script = """
import sys
from gen_ensemble.cli.main import run
def watch(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] in ("nvtabular", "merlin", "dask"):
        print("IMPORTED", arguments[0])
    if event == "pickle.find_class" or (event == "code.__new__" and arguments[1] in ("features.py", "<dynamic-code>")):
        print("LOADED", arguments)
sys.addaudithook(watch)
run(["inspect", "workflow"])
"""
    shown = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert "haversine_score" in shown.partition("Translations")[2]
    assert "IMPORTED" not in shown
    assert "LOADED" not in shown
