"""Workflows with user code: by expressions, and on the real library."""

import importlib
import json
import pickle
import re
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from tritonclient.utils import InferenceServerException

from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, copy_case, infer, predict, try_build, try_predict
from tests.support.fitting import events, fit, nvt, transform
from tests.support.parity import assert_same, request_tensors, through_triton
from tests.support.saved_workflows import EXPRESSIONS, WORKFLOWS, case


@pytest.mark.parametrize("engine", ["compiled", "nvtabular"])
@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.ci_cases(3)
def test_cases_in_process_and_through_triton(tmp_path, name, engine):
    spec, rows, expected = case(name, engine=engine)
    if engine == "compiled":  # day_index subtracts the batch's minimum
        expected = expected.select([column for column in expected.column_names if column != "day_index"])
        spec["workflow"] |= {"functions": EXPRESSIONS[name], "columns": expected.column_names}
    repository = build(tmp_path, spec)
    assert_same(predict(repository, rows), expected)
    with Server(repository) as server:
        tensors = request_tensors(repository, rows)
        short = list(tensors)[-1]
        with pytest.raises(InferenceServerException, match="must have as many rows"):
            infer(server.http, "w_ens", tensors | {short: tensors[short][:1]})
        assert_same(through_triton(server, repository, rows), expected)


def test_the_error_names_what_is_left_and_its_remedy_can_be_pasted(tmp_path):
    spec = case("23.08-t4r-end-to-end")[0]
    error = try_build(tmp_path, spec).fails(2, "1 user function ", "engine: nvtabular", "`min`", "at line 38").err
    block = re.search(r"  workflow:\n    functions:\n(      .*\n)+", error)[0]
    pasted = yaml.safe_load(block)["workflow"]
    assert set(pasted["functions"]) == {"lambda_event_time-first"}
    try_build(tmp_path, case("23.08-t4r-end-to-end", **pasted)[0]).fails(2, "write the expression")
    try_build(tmp_path, case("23.08-movielens", functions={"lamda_rating": "x"})[0]).fails(
        2, "Did you mean 'lambda_rating'"
    )


def test_functions_that_no_output_needs_are_pruned(tmp_path):
    spec, rows, expected = case("23.08-movielens", columns=["userId", "genres"])
    assert_same(predict(build(tmp_path, spec), rows.drop_columns("rating")), expected, ["userId", "genres"])


def frame(seed):
    rows = events(seed, 80)
    seconds = np.random.default_rng(seed).integers(-(10**9), 4 * 10**9, len(rows))
    seconds[:3] = [951782400, 951868799, 4107542399]  # around leap days
    tokens = rows["dest"] + np.array(["", "\tb", "\t\tç", "\tx y\tz\tw"])[rows["shop"] % 4]
    text = pd.to_datetime(seconds, unit="s").strftime("%Y-%m-%d %H:%M:%S")
    return rows.assign(seconds=seconds, text=text, tokens=tokens, mean=rows["score"].fillna(0))


def _weekday(x):
    return pd.to_datetime(x, unit="s").dt.weekday


# The column, the expression, and the function that it stands for.
IDIOMS = [
    ("price", "x > 3", lambda x: (x > 3).astype("int8")),
    ("clicks", "0 if x == 4 else 1", lambda x: x.map(lambda value: 0 if value == 4 else 1)),
    ("clicks", "x.astype('int32')", lambda x: x.astype("int32")),
    ("score", "float32(x)", lambda x: x.astype("float32")),
    ("item", "x", lambda x: x),
    ("seconds", "to_datetime(x, unit='s')", lambda x: pd.to_datetime(x, unit="s")),
    ("text", "pd.to_datetime(x)", lambda x: pd.to_datetime(x)),
    *[
        ("seconds", f"x.astype('datetime64[s]').dt.{part}", lambda x, *, part=part: getattr(pd.to_datetime(x, unit="s").dt, part))
        for part in ("year", "quarter", "month", "day", "dayofyear", "weekday", "hour", "minute", "second")
    ],
    ("seconds", "sin(2 * pi * (weekday(to_datetime(x, 's')) + 1 + 1e-6) / 7)", lambda x: np.sin(2 * np.pi * (_weekday(x) + 1 + 1e-6) / 7)),
    ("seconds", "np.cos(2 * np.pi * (weekday(to_datetime(x, 's')) + 1 + 1e-6) / 7)", lambda x: np.cos(2 * np.pi * (_weekday(x) + 1 + 1e-6) / 7)),
    ("price", "where(mean > 0, (x - mean) / (mean + 1e-5), 0)", lambda x, df: ((x - df["mean"]) / (df["mean"] + 1e-5)).where(df["mean"] > 0, 0)),
    ("when", "(x - day).dt.days", lambda x, df: (x - df["day"]).dt.days),
    ("when", "(day - x).dt.total_seconds().clip(upper=0)", lambda x, df: (df["day"] - x).dt.total_seconds().clip(upper=0)),
    ("when", "x.astype('datetime64[D]')", lambda x: x.astype("datetime64[D]")),
    ("when", "x.astype('int64')", lambda x: x.astype("int64")),
    ("text", "epoch(to_datetime(x), 'h')", lambda x: pd.to_datetime(x).astype("int64") // (3600 * 10**9)),
    ("city", "x.str[:2]", lambda x: x.str[:2]),
    ("tokens", "prefix(x, 5)", lambda x: x.str[:5]),
    ("tokens", r"x.str.count('\t') + 1", lambda x: x.str.count("\t") + 1),
    ("tokens", r"'_'.join(x.split('\t')[:2])", lambda x: x.map(lambda text: "_".join(text.split("\t")[:2]))),
    ("tokens", r"x.str.split('\t').str[1]", lambda x: x.str.split("\t").str[1]),
    ("city", "x + '/' + dest", lambda x, df: x + "/" + df["dest"]),
    ("item", "str(x)", lambda x: x.astype(str)),
    ("dest", "x.startswith('O') or x in ['東京', '']", lambda x: x.str.startswith("O") | x.isin(["東京", ""])),
    ("item", "x // 7 % 1000 - 3", lambda x: x // 7 % 1000 - 3),
    ("tiny", "abs(-x) ** 2 + sign(x)", lambda x: (-x).abs() ** 2 + np.sign(x)),
    ("score", "x // 0.7 + x % -1.5", lambda x: x // 0.7 + x % -1.5),
    ("item", "x % (shop + 2)", lambda x, df: x % (df["shop"] + 2)),
    ("clicks", "shop / x", lambda x, df: df["shop"] / x),
    ("zone", "(x != 2) & ~(1 < x <= 4) | x.isna()", lambda x: (x != 2) & ~((x > 1) & (x <= 4)) | x.isna()),
    ("score", "x.fillna(9).round(1)", lambda x: x.fillna(9).round(1)),
    *[
        ("score", f"{name}(x)", lambda x, *, name=name: getattr(np, name)(x))
        for name in ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "tan", "tanh", "floor", "ceil", "trunc", "rint")
    ],
]  # fmt: skip


@pytest.fixture(scope="module")
def idioms(tmp_path_factory):
    folder, output = tmp_path_factory.mktemp("idioms"), nvt.ColumnSelector(["order"])
    for number, (column, _, function) in enumerate(IDIOMS):
        if function.__code__.co_argcount == 2:
            op = nvt.ops.LambdaOp(
                function,
                dependency=[name for name in function.__code__.co_consts if name in ("mean", "day", "shop", "dest")],
            )
        else:
            op = nvt.ops.LambdaOp((lambda call: lambda x: call(x))(function))
        output = output + ([column] >> nvt.ops.Rename(name=f"c{number}") >> op)
    workflow = fit(folder, output, frame(1))
    functions = {f"lambda_c{number}": text for number, (_, text, _) in enumerate(IDIOMS)}
    repository = build(folder, {"name": "w", "workflow": {"path": "workflow", "functions": functions}})
    return repository, predict(repository, pa.table(frame(2))), transform(workflow, frame(2))


@pytest.mark.graph
@pytest.mark.parametrize("number", range(len(IDIOMS)), ids=[text for _, text, _ in IDIOMS])
def test_expressions_agree_with_pandas(idioms, number):
    assert_same(idioms[1], idioms[2], [f"c{number}"])


@pytest.mark.graph
def test_expressions_take_no_rows_and_refuse_impossible_dates(idioms):
    assert len(predict(idioms[0], pa.table(frame(2))[:0])) == 0
    for text in ("2023-02-29 00:00:00", "yesterday"):
        try_predict(idioms[0], pa.table(frame(2).assign(text=text))).fails(1, "text must be written like")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("__import__('os').system('touch ran')", "no function system"),
        ("open('ran', 'w')", "no function open"),
        ("[y for y in x]", "not in the language"),
        ("x >", "invalid syntax"),
        ("x - x.min()", "no function min"),
        ("ratng > 3", "Did you mean 'rating'"),
        ("x + 'a'", "text does not combine"),
        ("9 ** 9 ** 9 ** 9 + x", "do not fit"),
        ("str(int32(x)).str.count('.')", "as a pattern"),
        ("3", "for each row"),
        ("-" * 1900 + "x", "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_expression_is_explained_and_never_run(tmp_path, monkeypatch, text, phrase):
    monkeypatch.chdir(tmp_path)
    try_build(tmp_path, case("23.08-movielens", functions={"lambda_rating": text})[0]).fails(
        2, "functions.lambda_rating", phrase
    )
    assert not (tmp_path / "ran").exists()


def test_after_a_gpu_fit_a_time_becomes_a_number_only_in_a_named_unit(tmp_path):
    workflow = fit(tmp_path, ["when"] >> nvt.ops.LambdaOp(lambda x: x.astype("int64") // 10**6), frame(1))
    metadata = json.loads((tmp_path / "workflow/metadata.json").read_text())
    metadata["versions"]["cudf"] = "23.04.00"
    (tmp_path / "workflow/metadata.json").write_text(json.dumps(metadata))

    def spec(text):
        return {"name": "w", "workflow": {"path": "workflow", "functions": {"lambda_when": text}}}

    for text in ("x.astype('int64')", "float64(x) / 2"):
        try_build(tmp_path, spec(text)).fails(2, "any unit", "epoch(x, 's')")
    repository = build(tmp_path, spec("int64(epoch(x.astype('datetime64[ms]'), 'ms'))"))
    assert_same(predict(repository, pa.table(frame(2))), transform(workflow, frame(2)))


def test_an_expression_writes_a_null_as_text_as_pandas_does(tmp_path):
    rows = pd.DataFrame({"city": ["Oslo", None, "Lima"]})
    workflow = fit(tmp_path, ["city"] >> nvt.ops.LambdaOp(lambda x: x.astype(str).str.lower()), rows)
    for text in ("x.astype(str).str.lower()", "lower(str(x))", "x.fillna('None').lower()"):
        spec = {"name": "w", "workflow": {"path": "workflow", "functions": {"lambda_city": text}}}
        assert_same(predict(build(tmp_path, spec), pa.table(rows)), transform(workflow, rows))


def test_the_number_that_fills_a_text_is_no_null(tmp_path):
    ops, training = nvt.ops, pd.DataFrame({"city": ["Oslo", "0", "Lima"]})

    def filled(name, *operators):
        node = ["city"] >> ops.FillMissing()
        for operator in operators:
            node = node >> operator
        return node >> ops.Rename(name=name)

    output = filled("encoded") >> ops.Categorify()
    output += filled("spelled", ops.LambdaOp(lambda x: x.astype(str)))
    output += filled("lower", ops.LambdaOp(lambda x: x.str.lower()))
    output += filled("twice", ops.FillMissing("Oslo")) >> ops.Categorify()
    workflow, rows = fit(tmp_path, output, training), pd.DataFrame({"city": ["Oslo", None, "0"]})
    spec = {"name": "w", "workflow": {"path": "workflow"}}
    assert_same(predict(build(tmp_path, spec), pa.table(rows)), transform(workflow, rows))
    fit(tmp_path / "tested", filled("absent", ops.LambdaOp(lambda x: x.isna())), training)
    assert "gets the number 0" in try_predict(build(tmp_path / "tested", spec), pa.table(rows)).err


def test_a_column_named_x_and_a_direction_for_each_sort_column(tmp_path):
    ops, (first, second) = nvt.ops, (frame(seed).assign(x=lambda rows: rows["mean"]) for seed in (1, 2))
    apart = ["price"] >> ops.LambdaOp(lambda own, df: own - df["x"], dependency=["x"])
    grouped = ops.Groupby("shop", ["dest", "order"], {"price": ["list", "first", "last"]}, ascending=[True, False])
    workflow = fit(tmp_path, apart + ["shop", "dest", "order"] >> grouped, first)  # noqa: RUF005
    spec = {"name": "w", "workflow": {"path": "workflow", "functions": {"lambda_price": "x - df['x']"}}}
    assert_same(predict(build(tmp_path, spec), pa.table(second)), transform(workflow, second))


def test_a_known_key_cannot_mark_null_before_a_fill(tmp_path):
    fit(tmp_path, ["shop"] >> nvt.ops.FillMissing(-1) >> nvt.ops.Categorify(), pd.DataFrame({"shop": [0, 1, 2]}))
    spec = {"name": "w", "workflow": {"path": "workflow"}, "inputs": {"shop": {"null_value": 0}}}
    try_build(tmp_path, spec).fails(2, "also a known key")


def test_a_numpy_function_stored_by_name_needs_no_expression(tmp_path):
    op = nvt.ops.LambdaOp(lambda x: x)
    op.f = np.log1p
    workflow = fit(tmp_path, ["price"] >> op, frame(1))
    repository = build(tmp_path, {"name": "w", "workflow": {"path": "workflow"}})
    assert_same(predict(repository, pa.table(frame(2))), transform(workflow, frame(2)))


def test_a_pickle_that_would_write_a_file_is_built_without_it(tmp_path):
    writes_file = f"cbuiltins\nopen\n(V{tmp_path}/written\nVw\ntR".encode()
    path = copy_case(WORKFLOWS / "23.08-criteo", tmp_path) / "workflow/workflow.pkl"
    path.write_bytes(writes_file + pickle.POP + path.read_bytes())
    build(tmp_path, {"name": "w", "workflow": {"path": str(path.parent)}})
    assert not (tmp_path / "written").exists()
    pickle.loads(writes_file + pickle.STOP).close()
    assert (tmp_path / "written").exists()


def test_the_engine_bundles_modules_and_feeds_a_model(tmp_path, monkeypatch):
    (tmp_path / "my_features.py").write_text("def shout(column):\n    return column.str.upper()\n")
    with monkeypatch.context() as patched:
        patched.syspath_prepend(tmp_path)
        shout = importlib.import_module("my_features").shout
        workflow = fit(tmp_path, (["city"] >> nvt.ops.LambdaOp(shout)) + (["shop"] >> nvt.ops.Categorify()), frame(1))
    del sys.modules["my_features"]
    spec = {"name": "w", "workflow": {"path": "workflow", "engine": "nvtabular"}}
    try_build(tmp_path, spec).fails(1, "needs my_features", "workflow.modules")
    repository = build(tmp_path, spec, "--set", "workflow.modules=[my_features.py]")
    (tmp_path / "my_features.py").unlink()
    assert_same(predict(repository, pa.table(frame(2))), transform(workflow, frame(2)))
    assert predict(repository, pa.table({"city": [None], "shop": [None]})).to_pylist() == [{"city": None, "shop": 1}]
    assert "nvtabular==23.8.0" in (repository.parent / "Dockerfile.triton").read_text()

    t4rec = CASES / "t4rec"
    spec = {
        "name": "w",
        "workflow": {"path": str(t4rec / "workflow"), "engine": "nvtabular"},
        "model": {"framework": "pytorch", "path": str(t4rec / "model.pt")},
        "top_k": {"k": 10, "over": "catalog", "item": "item_id"},
    }
    served = predict(build(tmp_path, spec), t4rec / "input.parquet").select(["session_id", "item_ids"])
    assert served.to_pylist() == json.loads((t4rec / "expected_top10.json").read_text())


def test_the_engine_explains_mismatched_versions(tmp_path):
    try_build(tmp_path, case("1.1.1-criteo", engine="nvtabular")[0]).fails(2, "saved by 1.1.1", "compiled engine")
    assert "Docker build will stop" in try_build(tmp_path, case("23.08-movielens", engine="nvtabular")[0]).passes().err
    metadata = copy_case(WORKFLOWS / "23.08-movielens", tmp_path) / "workflow/metadata.json"
    metadata.write_text(metadata.read_text().replace('"3.11', '"3.8'))
    spec = case("23.08-movielens", engine="nvtabular", path=str(metadata.parent))[0]
    try_build(tmp_path, spec).fails(2, "bytecode for Python 3.8")


def test_conditions_add_as_in_pandas_and_a_missing_cast_is_not_guessed(tmp_path):
    either = ["score"] >> nvt.ops.LambdaOp(lambda x: ((x > 0) + (x > 1)) * 1)
    count = ["price"] >> nvt.ops.LambdaOp(lambda x: (x > 0).astype("int64") + (x > 1))
    workflow = fit(tmp_path, either + count, frame(1))
    functions = {"lambda_score": "((x > 0) + (x > 1)) * 1", "lambda_price": "(x > 0) + (x > 1)"}
    spec = {"name": "w", "workflow": {"path": "workflow", "functions": functions}}
    try_build(tmp_path, spec).fails(2, "lambda_price", "int64(a) + b")
    functions["lambda_price"] = "int64(x > 0) + (x > 1)"
    assert_same(predict(build(tmp_path, spec), pa.table(frame(2))), transform(workflow, frame(2)))
