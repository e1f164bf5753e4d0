"""What `predict` writes for a spreadsheet, and what it says of columns that it does not use."""

import csv
import io
import json
import shutil
import warnings

import pandas as pd
import pytest

import gen_ensemble
from gen_ensemble.runtime.server import Server
from tests.support import build, cli, save_identity

# The first characters that OWASP lists for CSV injection.
FORMULAS = ["=1+1", "+49 170", "-2+3", "@SUM(A1)", "\tx", "\r=1", "  =1", "\uff1d1", "-5\n=1"]
HARMLESS = ["a=b", "-5", "-1.5e3", "", "'quoted"]


def cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    keys = {"inputs": {"=note": {"dtype": "string"}}, "keep": ["=note"]}
    return build(folder, {"name": "m", "model": save_identity(folder), **keys})


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_text_stays_text_in_a_spreadsheet(echo, tmp_path, name):
    pd.DataFrame({"x": -1.5, "=note": FORMULAS + HARMLESS}).to_parquet(rows := tmp_path / "rows.parquet")
    said = cli("predict", echo, rows, "-o", tmp_path / name).passes().err
    written = cells(tmp_path / name)
    assert list(written[0]) == ["y", "'=note"]
    assert [row["'=note"] for row in written] == [f"'{text}" for text in FORMULAS] + HARMLESS
    assert {row["y"] for row in written} == {"-1.5"}
    assert "--raw-text" in said
    cli("predict", echo, rows, "-o", tmp_path / name, "--raw-text").passes()
    assert [row["=note"] for row in cells(tmp_path / name)] == FORMULAS + HARMLESS


def test_rejects_hold_no_formula(echo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"x": ["1", "a,=1+1"], "=note": "n"}).to_csv("=rows.csv", index=False)
    cli("predict", echo, "=rows.csv", "--rejects", "bad.csv").passes()
    (rejected,) = cells(tmp_path / "bad.csv")
    assert (rejected["row"], rejected["column"]) == ("2", "x")
    assert "a,=1+1" in rejected["error"]
    assert not any(cell.startswith("=") for cell in rejected.values())


@pytest.fixture(scope="module")
def with_table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    pd.DataFrame({"item": [1, 2], "x": [0.25, 0.75], "unread": 0}).to_parquet(folder / "items.parquet")
    tables = {"items": {"path": "items.parquet", "key": "item"}}
    return build(folder, {"name": "m", "model": save_identity(folder), "tables": tables})


NOTE = "The input's x is not used, since the packaged table items supplies it"
ROWS = pd.DataFrame({"item": [1, 2], "x": 9.0, "unread": 1, "label": [0, 1]})


def test_commands_name_a_column_that_a_table_overrides(with_table, tmp_path, monkeypatch):
    ROWS.rename(columns=str.upper).to_csv(tmp_path / "rows.csv", index=False)
    assert NOTE in cli("predict", with_table, tmp_path / "rows.csv").passes().err
    assert NOTE in cli("evaluate", with_table, tmp_path / "rows.csv").passes().err
    monkeypatch.setattr("sys.stdin", io.StringIO(ROWS.to_json(orient="records", lines=True)))
    assert cli("predict", with_table, "-").passes().err.count(NOTE) == 1
    ROWS.drop(columns="x").to_parquet(tmp_path / "rows.parquet")
    assert "not used" not in cli("predict", with_table, tmp_path / "rows.parquet").passes().err


def test_python_warns_of_a_column_that_a_table_overrides(with_table):
    pipeline = gen_ensemble.load(with_table)
    for rows in (ROWS, iter(ROWS.to_dict("records"))):
        with pytest.warns(UserWarning, match=NOTE):
            assert pipeline.predict(rows)["y"].to_pylist() == [0.25, 0.75]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        pipeline.predict(ROWS.drop(columns="x"))


def test_a_manifest_that_lists_no_packaged_columns_still_tells(with_table, tmp_path):
    older = shutil.copytree(with_table, tmp_path / "older")
    manifest = json.loads((older / "manifest.json").read_text())
    del manifest["packaged"]
    (older / "manifest.json").write_text(json.dumps(manifest))
    with pytest.warns(UserWarning, match=NOTE):
        gen_ensemble.load(older).predict(ROWS)


@pytest.mark.server
def test_a_client_without_the_repository_warns_too(with_table):
    with Server(with_table) as server, pytest.warns(UserWarning, match=NOTE):
        gen_ensemble.connect(f"http://{server.http}").predict(ROWS)
