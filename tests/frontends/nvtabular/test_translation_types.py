"""Large integers beside nulls, and the classes of values, against pandas and NVTabular."""

import cloudpickle
import mmh3
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gen_ensemble.frontends.nvtabular.inert import read_records
from gen_ensemble.frontends.nvtabular.python.objects import TranslationError
from tests.support import build, cli, predict, try_build, try_predict
from tests.support.differential import FRAME, defined, original, served, translation
from tests.support.fitting import fit, nvt, transform
from tests.support.parity import assert_same

ops = nvt.ops
SPEC = {"name": "w", "workflow": {"path": "workflow"}}
# Neighbours, so that no float tells them apart.
IDS = [2**61 + 1 + step for step in range(12)]
SUCCESSORS = {known: known + 1 for known in IDS}


# Defined as in a notebook, so that the pickle holds its code.
ASSIGNED = defined("def f(col):\n    col = col.copy()\n    col[col < 0] = float('nan')\n    return col")

# Each makes a null, or a fraction, only of the id -1.
KEEPING_IDS = {
    "where": lambda col: col.where(col >= 0),
    "mask": lambda col: col.mask(col < 0),
    "none": lambda col: col.where(col >= 0, None),
    "assigned": ASSIGNED,
    "replace": lambda col: col.replace(-1, np.nan),
    "map": lambda col: col.map(SUCCESSORS),
    "get": lambda col: col.apply(lambda value: SUCCESSORS.get(value)),
    "get_nan": lambda col: col.apply(lambda value: SUCCESSORS.get(value, np.nan)),
    "if_none": lambda col: col.apply(lambda value: value if value >= 0 else None),
    "if_nan": lambda col: col.apply(lambda value: value if value >= 0 else np.nan),
    "if_float": lambda col: col.apply(lambda value: value if value >= 0 else -1.0),
    "listed": lambda col: pd.Series([value if value >= 0 else None for value in col]),
    "added": lambda col: col.where(col >= 0) + 1,
    "remainder": lambda col: col.where(col >= 0) % 1000,
    "filled": lambda col: col.where(col >= 0).fillna(0).astype("int64"),
    "filled_nan": lambda col: col.where(col >= 0).fillna(np.nan),
    "compared": lambda col: (col.where(col >= 0) == IDS[3]).astype("int64"),
    "clipped": lambda col: col.clip(0, np.inf),
}


def branches(functions, column="id"):
    nodes = [[column] >> ops.LambdaOp(function) >> ops.Rename(name=name) for name, function in functions.items()]
    return sum(nodes[1:], nodes[0])


def test_an_id_stays_exact_through_whatever_can_make_it_null(tmp_path):
    training = pd.DataFrame({"id": IDS})
    kept = branches(KEEPING_IDS)
    encoded = branches(KEEPING_IDS) >> ops.Rename(postfix="_code") >> ops.Categorify()
    workflow = fit(tmp_path, kept + encoded, training)
    repository = build(tmp_path, SPEC)
    # A row that becomes null changes no other row's answer.
    answers = predict(repository, pa.table({"id": [*IDS, -1]}))
    assert_same(answers.slice(0, len(IDS)), transform(workflow, training), tolerance=0)
    assert {answers[name].type for name in KEEPING_IDS} == {pa.int64()}
    for name, function in KEEPING_IDS.items():
        assert_same(answers.slice(len(IDS)), pa.table({name: pa.array(function(pd.Series([-1])), from_pandas=True)}))


def test_joins_hashes_and_expressions_get_the_exact_id(tmp_path):
    training = pd.DataFrame({"id": IDS, "small": np.arange(len(IDS), dtype=np.int16), "label": np.arange(len(IDS))})
    kept = ["id"] >> ops.LambdaOp(KEEPING_IDS["where"])
    external = pd.DataFrame({"id": IDS, "rank": np.arange(len(IDS))})
    hashed = (kept + (["small"] >> ops.LambdaOp(KEEPING_IDS["mask"]))) >> ops.HashBucket(1000)
    output = kept >> ops.JoinExternal(external, on="id")
    output += kept >> ops.TargetEncoding("label", kfold=1)
    workflow = fit(tmp_path, output + (hashed >> ops.Rename(postfix="_hash")), training)
    for functions in ({}, {"lambda_id": "x.mask(x < 0)"}):
        spec = {"name": "w", "workflow": {"path": "workflow", "hash": "murmur3", "functions": functions}}
        answers = predict(build(tmp_path, spec), pa.table(training))
        assert_same(answers, transform(workflow, training), ["id", "rank", "TE_id_label"])
        for name in ("id", "small"):
            expected = [mmh3.hash(value.tobytes(), signed=False) % 1000 for value in training[name].to_numpy()]
            assert answers[f"{name}_hash"].to_pylist() == expected


def test_ids_that_training_rounded_are_rounded_alike(tmp_path):
    training = pd.DataFrame({"id": [*np.random.default_rng(0).integers(2**60, 2**62, 20), -1]})
    functions = {name: KEEPING_IDS[name] for name in ("where", "if_none", "filled")}
    functions["numpy"] = lambda col: pd.Series(np.where(col >= 0, col, np.nan))
    workflow = fit(tmp_path, branches(functions) >> ops.Categorify(), training)
    assert_same(predict(build(tmp_path, SPEC), pa.table(training)), transform(workflow, training))


def test_narrow_integers_beside_nulls_do_not_wrap_around(tmp_path):
    functions = {
        "where": lambda col: col.where(col >= 0) * 100,
        "replace": lambda col: col.replace(-1, np.nan) * 100,
        "power": lambda col: col.where(col >= 0) ** 12,
    }
    training = pd.DataFrame({"age": np.int8([-1, 30, 127])})
    workflow = fit(tmp_path, branches(functions, "age"), training)
    assert_same(predict(build(tmp_path, SPEC), pa.table(training)), transform(workflow, training))


@pytest.mark.parametrize(
    "operator",
    [ops.LambdaOp(lambda col: col.where(col >= 0, 0.5)), ops.Clip(min_value=0.5), ops.FillMissing(0.5)],
    ids=["function", "clip", "fill"],
)
def test_large_ids_among_fractions_are_refused(tmp_path, operator):
    fit(tmp_path / "encoded", ["id"] >> operator >> ops.Categorify(), pd.DataFrame({"id": IDS}))
    try_build(tmp_path / "encoded", SPEC).fails(1, "fractions", "whole numbers")
    workflow = fit(tmp_path, ["id"] >> operator, small := pd.DataFrame({"id": [1, 2, 3]}))
    repository = build(tmp_path, SPEC)
    assert_same(predict(repository, pa.table(small)), transform(workflow, small))
    assert "beyond 2**53" in try_predict(repository, pa.table({"id": IDS})).err


def test_verify_compares_large_ids_exactly_and_each_by_its_own_row(tmp_path):
    fit(tmp_path, branches({"kept": KEEPING_IDS["where"]}), pd.DataFrame({"id": IDS}))
    pq.write_table(pa.table({"id": [*IDS, -1]}), tmp_path / "rows.parquet")
    cli("verify", build(tmp_path, SPEC), tmp_path / "rows.parquet", "--against", "nvtabular").passes()
    pq.write_table(pa.table({"id": IDS}), tmp_path / "rows.parquet")
    lossy = {"lambda_id": "int64(float64(x.mask(x < 0)))"}
    repository = build(tmp_path, {"name": "w", "workflow": {"path": "workflow", "functions": lossy}})
    assert cli("verify", repository, tmp_path / "rows.parquet", "--against", "nvtabular").status == 1


PRELUDE = """
import numbers
import numpy as np
import pandas as pd
TOP, RATE, FLAG = np.int64(3), np.float32(0.1), np.True_
EDGES, LIMITS, STORED = np.array([1, 5]), pd.Series({"n": 4}), {1: np.int64(7), 2: np.int64(8)}
"""


def translated(body, own):
    function = defined(f"{PRELUDE}def f(col, df):\n    return {body}")
    return function, translation(read_records(cloudpickle.dumps(function)), own)


def assert_as_pandas(body, own="n"):
    function, expression = translated(body, own)
    assert not isinstance(expression, TranslationError), f"{body}: {expression}"
    expected = original(function, own, list(range(len(FRAME))))
    assert served(expression, own) == list(expected.values()), f"{body}\n{expression}"


CLASSES = "int | float | bool | str | object | (int, (float,)) | np.integer | np.floating | numbers.Number | type(None)"


@pytest.mark.parametrize(
    "constant",
    [
        *("TOP", "RATE", "FLAG", "3", "None", "TOP + 1", "TOP / 2", "TOP > 1", "-TOP", "int(TOP)", "TOP.item()"),
        *("np.int32(3)", "np.sqrt(4)", "np.abs(-3)", "max(TOP, 1)", "sum(EDGES)", "round(RATE)", "STORED.get(1)"),
        *("EDGES[0]", "list(EDGES)[0]", "[edge for edge in EDGES][0]", "EDGES.tolist()[0]"),
        *("LIMITS['n']", "LIMITS.to_dict()['n']"),
    ],
)
def test_the_class_of_a_constant_is_pythons_answer(constant):
    tests = [f"isinstance({constant}, {name})" for name in CLASSES.split(" | ")]
    tests += [f"type({constant}) is int", f"type({constant}) == np.int_", f"type({constant}) in (float, bool)"]
    assert_as_pandas("col * 0 + " + " + ".join(f"{2**place} * ({test})" for place, test in enumerate(tests)))


@pytest.mark.parametrize(
    ("value", "own"),
    [
        *(("v", own) for own in ("n", "f", "s", "c")),
        *((value, "n") for value in ("v + TOP", "v * RATE", "v > TOP", "np.abs(v)", "int(v + TOP)", "EDGES[v % 2]")),
    ],
)
def test_the_class_of_a_rows_value_is_pythons_answer(value, own):
    tests = [f"isinstance({value}, {name})" for name in CLASSES.split(" | ")]
    tests += [f"type({value}) is int", f"type({value}) != str", f"type({value}) in (float, bool)"]
    total = " + ".join(f"{2**place} * ({test})" for place, test in enumerate(tests))
    assert_as_pandas(f"col.apply(lambda v: {total})", own)


@pytest.mark.parametrize(
    "body",
    [
        "col.apply(lambda v: int((v > TOP) + (v > EDGES[0])))",  # NumPy's booleans do not count
        "col.apply(lambda v: int(~(v > TOP)))",
        "col + (FLAG + FLAG) + (FLAG is True) + ~FLAG + ~True",
        "col + len(str(RATE)) + (np.int8(100) + np.int8(100))",
        "col.apply(lambda v, top: isinstance(top, int), args=(TOP,))",
        "col.apply(lambda v: isinstance(v, int | float))",
        "col.apply(lambda v: str(min(v, TOP)))",
        "col.clip(EDGES[0], TOP).where(col != TOP, LIMITS['n']).round(TOP)",
        "df[['n', 'mid']].apply(lambda row: isinstance(row['n'], int), axis=1)",
    ],
)
def test_numpys_scalars_keep_their_own_rules(body):
    assert_as_pandas(body)


@pytest.mark.parametrize("value", ["min(v, TOP)", "v if v > 0 else 0.5", "STORED.get(v, 0)"])
def test_a_class_that_depends_on_the_row_is_refused(value):
    assert "depends on the row" in str(translated(f"col.apply(lambda v: isinstance({value}, int))", "n")[1])


def test_an_operators_attributes_keep_their_classes(tmp_path):
    class Scaled(ops.Operator):
        def __init__(self, top, names):
            super().__init__()
            self.top, self.names = top, names

        def transform(self, col_selector, df):
            df["n"] = df["n"] + isinstance(self.top, int) + 2 * isinstance(self.names, list)
            return df

    rows = pd.DataFrame({"n": [1, 2, 3]})
    workflow = fit(tmp_path, ["n"] >> Scaled(rows.n.max(), ("n",)), rows)
    assert_same(predict(build(tmp_path, SPEC), pa.table(rows)), transform(workflow, rows))
