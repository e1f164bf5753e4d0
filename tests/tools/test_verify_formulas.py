"""`verify` evaluates `score` and `where` itself, so it finds a fault that is in the compiler."""

import ast
import json
import warnings

import numpy as np
import pandas as pd
import pytest

from gen_ensemble.codegen.expressions import functions, operators
from gen_ensemble.ir.expressions import parse
from gen_ensemble.tools.verify.formulas import formula
from gen_ensemble.tools.verify.formulas.cells import Cells
from gen_ensemble.tools.verify.formulas.formula import Formula
from tests.support import build, cli, save_identity

FRAME = pd.DataFrame(
    {
        "n": [0, 1, 2, -5, 7, 100],
        "small": np.int8([0, 1, 127, -128, 3, 9]),
        "f": np.float32([0.1, 1.5, np.nan, -2.675, 9.99, 0]),
        "flag": [True, False, True, True, False, False],
        "s": pd.Series([" Ab-c ", "x-1-2", None, "12", "ß", ""], dtype=object),
        "t": np.array(
            ["2024-02-29 23:30", "2021-01-01", None, "1969-12-31 12:00", "2020-06-30", "2023-03-26 01:30"], "M8[ns]"
        ),
    }
)
LISTS = [[1, 2], [], [2], [3, -5, 3], [0], [100, 7]]
REAL = "sqrt exp log1p log10 tan arcsin cbrt radians floor trunc rint sinc abs sign square negative isinf isfinite"
PARTS = "year quarter month day dayofyear weekday hour minute second days_in_month is_month_start is_month_end"
# Each is an expression both for pandas and for us.
LIKE_PANDAS = [
    *(f"np.{name}({column})" for name in REAL.split() for column in "nf"),
    *(f"t.dt.{name}" for name in PARTS.split()),
    *(
        f"{left} {sign} {right}"
        for sign in ("+", "-", "*", "/", "//", "%", "<=", "!=")
        for left, right in (("n", "f"), ("small", 3), ("f", 9.99), (7, "n"))
    ),
    *("n ** 2", "f ** 0.5", "-flag", "flag + (n > 0)", "~flag & (n > 0) | (f < 0)", "np.hypot(n, f)"),
    *("f.clip(0, 5)", "f.round(2)", "f.fillna(-1)", "f.where(flag, n)", "n.mask(flag)", "n.between(1, 7, 'left')"),
    *("np.minimum(f, n)", "np.fmax(f, n)", "np.select([n > 5, flag], [n, f], 3)", "np.digitize(f, [0, 2])"),
    *("pd.cut(n, [0, 2, 50], labels=False, include_lowest=True)", "pd.cut(f, [0, 1, 50], labels=['a', 'b'])"),
    *("n.isin([1, 7.0])", "s.isin(['12', None])", "s.map({'12': 1.5})", "n.replace({1: 5, 2: 6})", "s.isna()"),
    *("s.str.strip().str.upper()", "s.str[1:-1]", "s.str.zfill(4)", "s + '_' + s", "s.str.len()", "s == '12'"),
    *("s.str.contains('[a-c]-', na=False)", "s.str.startswith('x')", "s.str.isdigit()", "s.str.count('-')"),
    *("s.str.split('-').str[1]", "s.str.split('-').str[:2].str.join('+')", "s.str.replace('[0-9]+', '#', regex=True)"),
    *("n.astype('str')", "n.astype('str').astype('float64')", "f.fillna(0).astype('int32')", "f.astype('bool')"),
    *("t > '2021-01-01'", "(t - pd.to_datetime(n, unit='D')).dt.days", "(t - t.dt.normalize()).dt.seconds"),
    *(
        "(t - pd.to_datetime(f, unit='D').dt.normalize()).dt.total_seconds()",
        "t.dt.tz_localize('UTC').dt.tz_convert('Europe/Oslo').dt.hour",
    ),
]
# Ours, and the same in Python.
OTHERS = {
    # NumPy 1 widens a column to hold a constant, as we do. NumPy 2 has to be told.
    "small + 300": "small.astype('int16') + 300",
    "n in liked": "[value in row for value, row in zip(n, liked)]",
    "2 not in liked": "[2 not in row for row in liked]",
    "liked[-1]": "liked.str[-1]",
    "len(liked) + list_sum(liked * 2)": "liked.map(len) + liked.map(sum) * 2",
    "list_max(liked) - list_mean(liked)": "[max(row) - np.mean(row) if row else None for row in liked]",
    "0 < `n` <= 7 and not flag": "(0 < n) & (n <= 7) & ~flag",
    "f if flag else pi": "f.where(flag, np.pi)",
    "f in [9.99, nan]": "(f == 9.99) | f.isna()",
    "decimal_round(float64(f), 2)": "[round(float(value), 2) for value in f]",
    "epoch(t, 'h')": "(t - pd.Timestamp(0)) // pd.Timedelta(hours=1)",
    "(t - timestamp('2020-01-01')) / timedelta(10**9)": "(t - pd.Timestamp('2020-01-01')).dt.total_seconds()",
    "week(t)": "t.dt.isocalendar().week",
}


def find(name):
    if name == "liked":
        return Cells.of(np.array([value for row in LISTS for value in row]), offsets=np.cumsum([0, *map(len, LISTS)]))
    if name not in FRAME:
        return None
    column = FRAME[name]
    return Cells.of((column.fillna("") if name == "s" else column).to_numpy(), column.isna().to_numpy())


def test_the_evaluator_agrees_with_pandas():
    names = {"np": np, "pd": pd, "liked": pd.Series(LISTS), **dict(FRAME.items())}
    for text, python in (dict(zip(LIKE_PANDAS, LIKE_PANDAS, strict=True)) | OTHERS).items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = [None if pd.isna(value) else value for value in eval(python, names)]
        cells = Formula.parse(text)(find)
        found = [None if null else value for value, null in zip(cells.values.tolist(), cells.null, strict=True)]
        assert found == pytest.approx(expected, abs=1e-6), text


def test_the_evaluator_has_every_function_of_the_language():
    assert set(functions.FUNCTIONS) == set(formula.FUNCTIONS)


RNG = np.random.default_rng(0)
ITEMS = pd.DataFrame(
    {
        "item": np.arange(40),
        "x": RNG.random(40, np.float32),
        "price": np.where(np.arange(40) % 9, np.arange(40) % 7, np.nan),
        "brand": RNG.choice(["a", "b", "c", None], 40),
        "added": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(40) * 5, "D"),
    }
)
USERS = pd.DataFrame({"user": [1, 2, 3], "budget": [3.0, 5, np.nan], "liked": [["a"], ["b", "c"], []]})
SCORE = "y * log1p(price.fillna(1)) + where(brand == 'a', 0.5, 0) - added.dt.month / 10"
WHERE = "price <= budget and (brand in liked or price == 0) and added.dt.day > 3"


def built(folder, over):
    ITEMS.to_parquet(folder / "items.parquet")
    USERS.to_parquet(folder / "users.parquet")
    tables = {"items": {"path": "items.parquet", "key": "item"}}
    spec = {"name": "m", "model": save_identity(folder), "top_k": {"k": 3, "over": over, "score": SCORE}}
    if over == "rows":
        rows = pd.DataFrame({"item": [*ITEMS["item"], 99]})
    else:
        tables["users"] = {"path": "users.parquet", "key": "user"}
        spec["retrieve"] = {"item": "item", "sources": {"offered": {"column": "offers"}}, "where": WHERE}
        spec["inputs"] = {"offers": {"dtype": "int64", "list": True}}
        rows = pd.DataFrame({"user": [1, 2, 3, 99], "offers": [ITEMS["item"].tolist()] * 4})
    rows.to_parquet(folder / "rows.parquet")
    return build(folder, spec | {"tables": tables})


def verified(repository):
    result = cli("verify", repository, repository.parent.parent / "rows.parquet", "--json")
    assert result.out, result.err
    report = json.loads(result.out)
    assert result.status == bool(report["differences"])
    return report


@pytest.mark.parametrize("over", ["rows", "candidates"])
@pytest.mark.ci_cases(1)
def test_right_formulas_pass(tmp_path, over):
    repository = built(tmp_path, over)
    report = verified(repository)
    assert (report["differences"], report["skipped"]) == ([], [])
    assert any("`top_k.score` against NumPy" in line for line in report["checked"])
    cli("verify", repository).passes()


FAULTS = {
    "function": ("rows", functions.FUNCTIONS, "log1p", functions.FUNCTIONS["log"], "top_k.score"),
    "sign": ("candidates", operators.OPERATORS, "-", operators.OPERATORS["+"], "top_k.score"),
    "parser": ("candidates", parse._SIGNS, ast.LtE, "<", "source offered"),
    "logic": ("candidates", operators.OPERATORS, "or", operators.OPERATORS["and"], "source offered"),
    "item condition": ("candidates", functions.FUNCTIONS, "day", functions.FUNCTIONS["month"], "source offered"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("over", "table", "name", "wrong", "stage"), FAULTS.values(), ids=FAULTS)
@pytest.mark.ci_cases(2)
def test_a_fault_in_the_compiler_is_found(tmp_path, monkeypatch, over, table, name, wrong, stage):
    """It stays in place while `verify` compiles again."""
    monkeypatch.setitem(table, name, wrong)
    assert [one["stage"] for one in verified(built(tmp_path, over))["differences"]][:1] == [stage]


def test_what_cannot_be_evaluated_is_not_called_checked(tmp_path, monkeypatch):
    monkeypatch.delitem(formula.FUNCTIONS, "day")
    monkeypatch.delitem(formula.FUNCTIONS, "month")
    report = verified(built(tmp_path, "candidates"))
    where, score = report["skipped"]
    assert "retrieve.where" in where and "no function day" in where
    assert "top_k.score" in score and "no function month" in score
    assert not any("against NumPy" in line or "the source" in line for line in report["checked"])
