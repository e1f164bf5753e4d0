"""Workflows whose functions are translated from their bytecode, against what NVTabular gave."""

import json

import pyarrow.parquet as pq
import pytest
import yaml

import gen_ensemble
from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, cli, predict, try_build
from tests.support.parity import assert_same

SAVED = [f"functions/python-3.{minor}" for minor in (8, 10, 11)]
SAVED += [
    f"workflows/23.08-{name}" for name in ("custom-operator", "movielens", "t4r-getting-started", "t4r-end-to-end")
]


def case(name, **workflow):
    rows, expected = (pq.read_table(CASES / name / f"{file}.parquet") for file in ("input", "expected"))
    if "day_index" in expected.column_names:  # it subtracts the batch's minimum
        expected = expected.drop_columns("day_index")
        workflow["columns"] = expected.column_names
    return {"name": "w", "workflow": {"path": str(CASES / name / "workflow"), **workflow}}, rows, expected


def inputs_of(repository):
    return {field.name for field in gen_ensemble.load(repository).manifest.contract.inputs}


@pytest.mark.slow
@pytest.mark.graph
@pytest.mark.parametrize("name", SAVED)
@pytest.mark.ci_cases(2)
def test_a_spec_needs_only_the_path_and_what_inspect_shows_can_be_pasted(tmp_path, name):
    spec, rows, expected = case(name)
    repository = build(tmp_path / "translated", spec)
    assert_same(predict(repository, rows), expected)
    shown = cli("inspect", repository).out.partition("Translations\n")[2].partition("\n\n")[0]
    shown = yaml.safe_load("\n".join(line for line in shown.splitlines() if line.startswith("  ")))
    assert shown == json.loads(cli("inspect", CASES / name / "workflow", "--json").out)["translations"]
    pasted = build(tmp_path / "pasted", case(name, functions=shown)[0])
    assert_same(predict(pasted, rows), predict(repository, rows), tolerance=0)
    assert inputs_of(pasted) == inputs_of(repository)


@pytest.mark.server
def test_through_triton(tmp_path):
    spec, rows, expected = case("functions/python-3.10")
    repository = build(tmp_path, spec)
    with Server(repository) as server:
        assert_same(predict(repository, rows, "--url", server.http), expected)


@pytest.mark.parametrize(
    ("column", "phrases"),
    [
        ("above_least", ["score", "`min`", "depended on the batch", "line 14"]),
        ("running", ["clicks", "`cumsum`", "depended on the batch", "line 14"]),
        ("noisy", ["flat", "random", "line 15"]),
        ("coded", ["store", "codes", "depended on the batch", "line 15"]),
    ],
)
def test_what_reads_other_rows_or_chance_is_refused(tmp_path, column, phrases):
    spec = case("functions/across-rows", columns=[column, "flipped"])[0]
    try_build(tmp_path, spec).fails(2, "1 user function ", "definition.py", "functions:", "engine: nvtabular", *phrases)


def test_a_function_that_no_output_needs_is_not_looked_at_and_an_entry_wins(tmp_path):
    spec, rows, expected = case("functions/across-rows", columns=["flipped"])
    assert_same(predict(build(tmp_path, spec), rows), expected, ["flipped"])
    spec["workflow"]["functions"] = {"lambda_label": "x"}
    assert predict(build(tmp_path, spec), rows)["flipped"].to_pylist() == rows["label"].to_pylist()
