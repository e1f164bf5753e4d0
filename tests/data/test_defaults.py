"""`inputs.NAME.default`: rows may leave a column out."""

import datetime
import json

import pandas as pd
import pyarrow as pa
import pytest

import gen_ensemble
from gen_ensemble.repository.changes import breaking_changes
from gen_ensemble.repository.manifest import read_manifest
from gen_ensemble.runtime.server import Server
from tests.support import build, predict, save_identity, try_build, try_predict

INPUTS = {
    "wanted": {"dtype": "string", "default": ["new", "é"]},
    "limit": {"dtype": "int64", "default": 5},
    "city": {"dtype": "string", "default": None},
    "since": {"dtype": "timestamp", "default": datetime.date(2024, 3, 1)},
}
DEFAULTS = {"wanted": ["new", "é"], "limit": 5, "city": None, "since": pd.Timestamp("2024-03-01")}
RECORDS = [{"x": 1}, {"x": 2, "limit": None, "wanted": []}, {"x": 3, "limit": 7, "city": "Oslo"}]


def spec(folder, **inputs):
    return {"name": "m", "inputs": INPUTS | inputs, "model": save_identity(folder), "keep": list(INPUTS)}


def kept(results):
    return results.select(list(INPUTS)).to_pylist()


def filled(records):
    return [{name: record.get(name, default) for name, default in DEFAULTS.items()} for record in records]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    return build(folder, spec(folder))


def test_a_file_may_lack_the_column_and_a_json_row_the_key(repository, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    assert kept(predict(repository, tmp_path / "rows.jsonl")) == filled(RECORDS)
    (tmp_path / "rows.csv").write_text("x,Limit\n1,\n2,3\n")
    expected = filled([{"limit": None}, {"limit": 3}])
    assert kept(predict(repository, tmp_path / "rows.csv")) == expected
    assert kept(predict(repository, pa.table({"x": [1.0, 2.0], "limit": [None, 3]}))) == expected
    try_predict(repository, pa.table({"limit": [1]})).fails(1, "lacks the column x")


@pytest.mark.server
def test_load_and_connect_fill_in_defaults(repository):
    with Server(repository) as server:
        for pipeline in (gen_ensemble.load(repository), gen_ensemble.connect(server.http)):
            assert kept(pipeline.predict(RECORDS)) == filled(RECORDS)
            assert kept(pipeline.predict(pd.DataFrame({"x": [1.0, 2.0]}))) == filled([{}, {}])


@pytest.mark.parametrize("slip", ["limt", "limits"])
def test_a_misspelt_name_does_not_get_the_default(repository, tmp_path, slip):
    rows = [{"x": 1.0, slip: 2}]
    (tmp_path / "rows.jsonl").write_text(json.dumps(rows[0]))
    for given in (tmp_path / "rows.jsonl", pa.Table.from_pylist(rows)):
        try_predict(repository, given).fails(1, f"lacks limit, and has {slip}")
    for given in (rows, pd.DataFrame(rows)):
        with pytest.raises(gen_ensemble.Error, match=f"lacks limit, and has {slip}"):
            gen_ensemble.load(repository).predict(given)


def test_the_contract_has_the_defaults_and_losing_one_breaks_it(repository, tmp_path):
    inputs = json.loads((repository / "manifest.json").read_text())["inputs"]
    stated = {column["name"]: column["default"] for column in inputs if "default" in column}
    assert stated == DEFAULTS | {"since": "2024-03-01"}
    old = read_manifest(repository).contract
    new = read_manifest(build(tmp_path, spec(tmp_path, limit={"dtype": "int64"}))).contract
    assert breaking_changes(old, new) == ["The input limit has no default, where it had the default 5."]
    assert not breaking_changes(new, old)


@pytest.mark.parametrize(
    "rule",
    [
        {"dtype": "int64", "default": "many"},
        {"dtype": "int64", "default": 1.5},
        {"dtype": "int64", "list": True, "default": 1},
        {"dtype": "bool", "default": None},
    ],
)
def test_a_default_of_another_type_is_refused(tmp_path, rule):
    try_build(tmp_path, spec(tmp_path, limit=rule)).fails(2, "inputs.limit.default", "cannot be a value of limit")


def test_a_tables_column_has_no_default(tmp_path):
    (tmp_path / "limits.csv").write_text("id,limit\n1,2\n")
    tables = {"limits": {"path": "limits.csv", "key": "id"}}
    try_build(tmp_path, spec(tmp_path) | {"tables": tables}).fails(2, "a table supplies limit", "fillna")
