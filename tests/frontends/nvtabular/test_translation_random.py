"""Random functions, as the bytecode of every Python, against what pandas makes of them."""

import functools
import json
import lzma

import cloudpickle
import pyarrow as pa
import pytest

from gen_ensemble.frontends.nvtabular.inert import read_records
from gen_ensemble.frontends.nvtabular.python.objects import TranslationError
from tests.support import CASES, build, predict
from tests.support.differential import FAILED, FRAME, compared, defined, original, served, translation
from tests.support.fitting import fit, nvt

FOLDER = CASES / "bytecode"
VERSIONS = [f"3.{minor}" for minor in range(8, 14)]
CASES = json.loads(lzma.decompress((FOLDER / "functions.json.xz").read_bytes()))


def places(kind):
    return [place for place, case in enumerate(CASES) if case["kind"] == kind]


@functools.cache
def translations(version):
    python, records = read_records(lzma.decompress((FOLDER / f"{version}.pickle.xz").read_bytes()))
    assert python == version
    return [translation(record, case["column"], python) for record, case in zip(records, CASES, strict=True)]


@functools.cache
def outcome(place, expression):
    """Most versions come to the same expression, which is then run once."""
    answers = served(expression, CASES[place]["column"])
    return answers, *compared(defined(CASES[place]["source"]), CASES[place]["column"], answers)


def equal_ones(version, kind):
    for place in places(kind):
        if not isinstance(expression := translations(version)[place], TranslationError):
            _, count, wrong = outcome(place, expression)
            assert not wrong, f"{CASES[place]['source']}\n{expression}"
            if count > len(FRAME) / 2:
                yield place


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.ci_cases(3)
def test_each_random_function_is_equal_or_refused(version):
    assert len(list(equal_ones(version, "random"))) >= 0.85 * len(places("random"))


@pytest.mark.parametrize("version", VERSIONS)
def test_rarer_constructs_are_translated(version):
    assert [
        str(one) for place in places("constructs") if isinstance(one := translations(version)[place], TranslationError)
    ] == []
    assert list(equal_ones(version, "constructs")) == places("constructs")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_refusal_has_the_line(version):
    for place in places("refused"):
        source = CASES[place]["source"]
        line = source[: source.index("# here")].count("\n") + 1
        assert translations(version)[place].location[::2] == ("features.py", line), source


def test_as_one_workflow(tmp_path):
    """Those that take every row, fitted by NVTabular and built, with the types that fitting saw."""
    functions, branches = {}, []
    for place in equal_ones("3.11", "random"):
        function, own = defined(CASES[place]["source"]), CASES[place]["column"]
        fails = any(answer is FAILED for answer in outcome(place, translations("3.11")[place])[0])
        if not fails and len(functions) < 60 and original(function, own, list(range(len(FRAME)))):
            functions[f"out{place}"] = function, own
            operator = nvt.ops.LambdaOp(function, dependency=[name for name in FRAME if name != own])
            branches.append([own] >> operator >> nvt.ops.Rename(name=f"out{place}"))
    assert len(functions) == 60
    fit(tmp_path, sum(branches[1:], branches[0]), FRAME)
    # The usual markers of a null are among the values.
    inputs = {"s": {"null_value": "<null>"}} | {name: {"null_value": "none"} for name in ("u", "big", "mid", "n")}
    repository = build(tmp_path, {"name": "w", "workflow": {"path": "workflow"}, "inputs": inputs})
    answers = predict(repository, pa.Table.from_pandas(FRAME))
    for name, (function, own) in functions.items():
        assert compared(function, own, answers[name].to_pylist()) == (len(FRAME), []), name


def test_what_pandas_2_changed_follows_the_saved_version():
    def translated(body, own, pandas):
        function = defined(f"def f(col, df):\n    return {body}")
        return str(translation(read_records(cloudpickle.dumps(function)), own, pandas=pandas))

    for pandas, expected in (("1.5.3", "--"), ("2.1.4", "ab")):
        answers = served(translated("col.str.replace('[ab]', '-')", "u", pandas), "u")
        assert answers[FRAME.u.tolist().index("ab")] == expected
    assert "own unit" in translated("col.astype('int64')", "t", "2.1.4")
