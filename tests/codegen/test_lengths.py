"""Long texts and lists: they cost memory in proportion, and are refused past the limits.

Expected values come from Python's own string methods.
"""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import nvtabular as nvt
import pandas as pd
import pyarrow as pa
import pytest

from gen_ensemble import load
from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.evaluate import Evaluator
from gen_ensemble.codegen.expressions.compile import compile_tree
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.kernels import texts
from gen_ensemble.codegen.kernels.lookup import gather
from gen_ensemble.data.columns import INT64, STRING
from gen_ensemble.errors import Error
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.runtime.server import Server
from tests.support import build, infer, predict

TEXT_FUNCTIONS = {
    "x.lower()": str.lower,
    "x.upper()": str.upper,
    "x.strip()": str.strip,
    "x[:5]": lambda x: x[:5],
    "x[2:-3]": lambda x: x[2:-3],
    "x.zfill(8)": lambda x: x.zfill(8),
    "len(x)": len,
    "x.count('a')": lambda x: x.count("a"),
    "len(x.split())": lambda x: len(x.split()),
    "x.split()[0]": lambda x: x.split()[0],
    "x.split(None, 1)[-1]": lambda x: x.split(None, 1)[-1],
    "x.split('a')[0]": lambda x: x.split("a")[0],
    "x.split('a')[-1]": lambda x: x.split("a")[-1],
    "'_'.join(x.split()[:2])": lambda x: "_".join(x.split()[:2]),
    "'_'.join(x.split('a')[:40])": lambda x: "_".join(x.split("a")[:40]),
    "x.str.replace('a', 'bc')": lambda x: x.replace("a", "bc"),
    "x.str.replace('', '-')": lambda x: x.replace("", "-"),
    "x.str.replace('[a ]+', '-', regex=True)": lambda x: re.sub("[a ]+", "-", x),
    "x.str.contains('a.é')": lambda x: bool(re.search("a.é", x)),
}
# Runs each model on one request, and prints by how many megabytes the process's peak memory has grown after each.
MEASURE = """
import json, pickle, re, sys, onnxruntime

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

request = pickle.load(open(sys.argv[1], "rb"))
sessions = [onnxruntime.InferenceSession(path) for path in sys.argv[2:]]
before, growth = peak(), []
while sessions:
    sessions.pop(0).run(None, request)
    growth.append(peak() - before)
print(json.dumps(growth))
"""


def random_texts(lengths):
    """None is only spaces, so each has a first word."""
    rng = random.Random(0)
    return ["Q" + "".join(rng.choices("aaB  éΣ東😀\n", k=length - 1)) for length in lengths]


def compiled(expression):
    values = Graph().input("x", STRING, [-1, 1])
    return compile_tree(parse(expression), lambda _: Column(values, RowSpace(values.size()))).values


def peak_growth(folder, results, request):
    """In megabytes, after each of the results has been computed."""
    paths = [folder / str(number) / "model.onnx" for number in range(len(results))]
    for path, result in zip(paths, results, strict=True):
        path.parent.mkdir()
        result.graph.output("y", result, [])
        result.graph.whole().save(path)
    pd.to_pickle(request, folder / "request.pkl")
    command = [sys.executable, "-c", MEASURE, folder / "request.pkl", *paths]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.graph
@pytest.mark.parametrize("expression", TEXT_FUNCTIONS)
def test_texts_of_mixed_lengths_keep_their_values_and_order(expression):
    evaluate = Evaluator([compiled(expression)])
    mixed = [3, 33_000, 1, 33, 129, 7, 600, 2049, 5000, 2] + [20, 200] * 100
    for lengths in ([], [5], [3000], [4] * 2100, mixed):
        rows = random_texts(lengths)
        (answers,) = evaluate({"x": np.array(rows, STRING).reshape(-1, 1)})
        assert answers.ravel().tolist() == list(map(TEXT_FUNCTIONS[expression], rows))


@pytest.mark.graph
def test_a_long_text_pads_no_other_in_any_function(tmp_path):
    request = {"x": np.array(random_texts([2] * 1023 + [15_000]), STRING)[:, None]}
    growth = peak_growth(tmp_path, list(map(compiled, TEXT_FUNCTIONS)), request)
    assert growth[-1] < 50, dict(zip(TEXT_FUNCTIONS, growth, strict=True))


@pytest.mark.graph
@pytest.mark.parametrize("long_texts", [3, 30])
def test_long_texts_in_a_table_pad_no_other(tmp_path, monkeypatch, long_texts):
    """A few are stored whole, and more than that in pieces."""
    monkeypatch.setattr(texts, "_MOST_LONG", 5)
    stored = np.array([f"item {number}" for number in range(100_001)], STRING)
    stored[:long_texts] = [f"{number} é" * 2000 for number in range(long_texts)]
    found = gather(stored, Graph().input("rows", INT64, [-1]), "")
    rows = np.random.default_rng(0).permutation(10_000)
    assert peak_growth(tmp_path, [found], {"rows": rows})[0] < 50
    evaluate = Evaluator([found])
    for wanted in (rows, rows[:0], np.array([500]), np.array([1, 1])):
        assert evaluate({"rows": wanted})[0].tolist() == stored[wanted].tolist()


@pytest.fixture(scope="module")
def workflow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workflow")
    title = ["title"] >> nvt.ops.LambdaOp(lambda column: column.str.lower())
    frame = pd.DataFrame({"title": ["A", "b"], "brand": ["c", "d"], "history": [[1, 2], [3]], "tags": [["e"], ["f"]]})
    others = ["brand", "history", "tags"]
    outputs = title + others >> nvt.ops.Categorify(out_path=str(folder / "categories"))
    nvt.Workflow(outputs).fit(nvt.Dataset(frame, cpu=True)).save(str(folder / "saved"))
    return str(folder / "saved")


def table_with(**changes):
    """Three rows, of which the second has these values."""
    usual = {"title": "A", "brand": "c", "history": [1], "tags": ["e"]}
    return pa.Table.from_pylist([usual, usual | changes, usual])


@pytest.mark.parametrize(
    ("serving", "characters", "elements"),
    [
        pytest.param({"max_text_length": 6, "max_list_length": 3}, 6, 3, marks=pytest.mark.graph),
        ({"max_text_length": 300_099, "max_list_length": 100_001}, 300_099, 100_001),
    ],
)
def test_the_limits_are_exact_and_name_their_column_and_key(tmp_path, workflow, serving, characters, elements):
    pipeline = load(build(tmp_path, {"name": "shop", "workflow": {"path": workflow}, "serving": serving}))
    fullest = table_with(brand="é" * characters, history=[1] * elements, tags=["😀" * characters])
    assert len(pipeline.predict(fullest)["history"][1]) == elements
    long_text = f"holds at most {characters} characters (serving.max_text_length)"
    long_list = f"holds at most {elements} elements (serving.max_list_length)"
    for column, value, message in [
        ("title", "a" * (characters + 1), long_text),
        ("brand", "é" * (characters + 1), long_text),
        ("tags", ["e", "\n" * (characters + 1)], long_text),
        ("history", [1] * (elements + 1), long_list),
        ("tags", ["e"] * (elements + 1), long_list),
    ]:
        with pytest.raises(Error, match=re.escape(f"{column} {message}")):
            pipeline.predict(table_with(**{column: value}))


def test_predict_sets_a_row_past_a_limit_aside(tmp_path, workflow):
    repository = build(tmp_path, {"name": "shop", "workflow": {"path": workflow}})
    fullest = table_with(brand="é" * 250_000, history=[1] * 100_000)
    rows = pa.concat_tables([table_with(title="a" * 250_001), table_with(history=[1] * 100_001), fullest])
    results = predict(repository, rows, "--rejects", tmp_path / "rejects.jsonl")
    assert results["row_index"].to_pylist() == [0, 2, 3, 5, 6, 7, 8]
    first, second = (tmp_path / "rejects.jsonl").read_text().splitlines()
    assert "serving.max_text_length" in first
    assert "serving.max_list_length" in second


def peak_megabytes(server):
    """Of Triton and of the processes that run its steps."""
    processes = [server.process.pid]
    for children in Path(f"/proc/{server.process.pid}/task").glob("*/children"):
        processes += children.read_text().split()
    statuses = [Path(f"/proc/{process}/status").read_text() for process in processes]
    return sum(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) / 1024


@pytest.mark.server
def test_a_server_takes_memory_in_proportion_and_refuses_the_rest(tmp_path, workflow):
    spec = {"name": "shop", "workflow": {"path": workflow, "columns": ["title"]}}

    def codes(last):
        titles = np.array([["A"]] * 1023 + [[last]], STRING)
        return infer(server.http, "shop_ens", {"title": titles})["title__out"].ravel().tolist()

    with Server(build(tmp_path, spec)) as server:
        usual = codes("unknown")
        before = peak_megabytes(server)
        assert codes("X" * 15_000) == usual
        assert peak_megabytes(server) - before < 20
        assert codes("X" * 150_000) == usual
        assert peak_megabytes(server) - before < 100
        # Triton's own backend gives every failed graph the status 500.
        status = 500 if os.environ.get("GEN_ENSEMBLE_BACKENDS") else 400
        with pytest.raises(Exception, match=rf"\[{status}\].*title holds at most 250000 characters"):
            codes("X" * 5_000_000)
        assert peak_megabytes(server) - before < 200
        assert codes("unknown") == usual
