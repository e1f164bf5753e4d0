"""Compares one function's translation with what pandas makes of the function, row by row.

For a wider search than the suite's: python -m tests.differential FIRST_SEED LAST_SEED
"""

import collections
import sys
import tempfile
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import onnxruntime
import pandas as pd
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.expressions.compile import Compiler, compile_tree
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.frontends.nvtabular.inert import read_records
from gen_ensemble.frontends.nvtabular.python.objects import TranslationError
from gen_ensemble.frontends.nvtabular.python.translate import translate
from gen_ensemble.frontends.nvtabular.saved import Node
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.steps import in_steps
from tests.support import random_functions

FRAME = random_functions.rows()
PYTHON = "{}.{}".format(*sys.version_info)
FAILED = "a failed request"


def defined(source):
    names = {"__name__": "__main__"}
    with warnings.catch_warnings(action="ignore"):
        exec(compile(source, "notebook.py", "exec"), names)
    return names["f"]


def _tensors(frame):
    tensors = {}
    for name, series in frame.items():
        if name in ("s", "t"):
            tensors[f"{name} null"] = series.isna().to_numpy()
        values = series.fillna("").to_numpy() if name == "s" else series.to_numpy()
        tensors[name] = values.view("int64") if name == "t" else values
    return {name: values[:, None] for name, values in tensors.items()}


_TENSORS = _tensors(FRAME)


def _columns(graph, own):
    sent = {name: graph.input(name, values.dtype, [-1, 1]) for name, values in _TENSORS.items()}
    rows = RowSpace(sent["n"].size())
    columns = {
        name: Column(sent[name], rows, None, sent.get(f"{name} null"), timestamp=name == "t", source=name)
        for name in FRAME
    }
    return lambda reference: columns.get(own if reference.own else reference.name)


def translation(record, own, python=PYTHON, pandas=pd.__version__):
    """The expression, or the `TranslationError`."""
    versions = {"python": python, "pandas": pandas}
    node = Node("UDF", {"f": record, "_param_count": 2}, (), (), (own,), {}, {own: None}, {})
    try:
        return in_steps(translate(node, own, list(FRAME), versions, Compiler(_columns(Graph(), own), True, {})))
    except TranslationError as refusal:
        return refusal


def served(expression, own):
    """A value for each row. If the request fails, each row is sent alone."""
    graph = Graph()
    column = compile_tree(parse(expression, steps=True), _columns(graph, own))
    graph.output("values", column.values, [-1, 1])
    if column.null:
        graph.output("null", column.null, [-1, 1])
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with tempfile.TemporaryDirectory() as folder:
        graph.whole().save(Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)

    def run(rows):
        try:
            values, *null = session.run(None, {one.name: _TENSORS[one.name][rows] for one in session.get_inputs()})
        except (Fail, InvalidArgument, RuntimeException):
            return [FAILED] if len(rows) == 1 else [run([row])[0] for row in rows]
        return [None if null and null[0][at, 0] else value for at, value in enumerate(values[:, 0])]

    return run(list(range(len(FRAME))))


def original(function, own, rows):
    """By row, what pandas gives for them as one batch. Empty if it raises."""
    frame = FRAME.iloc[rows].reset_index(drop=True).copy()
    try:
        with warnings.catch_warnings(action="ignore"):
            result = pd.DataFrame({own: function(frame[own], frame)})[own]
    except Exception:
        return {}
    return dict(zip(rows, result.tolist(), strict=True))


def _equal(ours, theirs):
    if pd.isna(ours) or pd.isna(theirs):
        return pd.isna(ours) and pd.isna(theirs)
    if isinstance(ours, str) or isinstance(theirs, str):
        return ours == theirs
    if isinstance(ours, np.floating) and type(theirs) is int and abs(ours) > 127 and (float(ours) - theirs) % 256 == 0:
        return True  # pandas widens an integer column only once a row needs it, and until then it wraps around
    if isinstance(ours, np.floating) or isinstance(theirs, float):
        tolerance = 2e-3 if isinstance(ours, np.float16) else 1e-6
        return bool(np.isclose(float(ours), float(theirs), tolerance, 1e-7))
    return int(ours) == theirs


def compared(function, own, answers):
    """How many rows were compared, and those that differ.

    pandas' types depend on the batch, so a row may have its answer in the batch or its answer alone. A request may
    fail only with an extreme in it, which a function can take beyond 64 bits.
    """
    everything = list(range(len(FRAME)))
    expected = original(function, own, everything)
    if not expected:
        alone = {row: value for one in everything for row, value in original(function, own, [one]).items()}
        expected = alone | original(function, own, list(alone)) if alone else {}
    is_extreme = (FRAME[["big", "mid", "f", "g"]].astype(float).abs() > 1000).any(axis=1)
    rows = [row for row in expected if not (answers[row] is FAILED and is_extreme[row])]
    wrong = [
        f"row {row}: served {answers[row]!r}, expected {expected[row]!r}"
        for row in rows
        if not _equal(answers[row], expected[row])
        and not _equal(answers[row], original(function, own, [row]).get(row, expected[row]))
    ]
    return len(rows), wrong


def search(seeds):
    counts = collections.Counter()
    for seed in seeds:
        source, own = random_functions.source(seed), random_functions.own_column(seed)
        function = defined(random_functions.PRELUDE + source)
        expression = translation(read_records(cloudpickle.dumps(function)), own)
        if isinstance(expression, TranslationError):
            counts[f"refused: {expression}"[:150] if original(function, own, [0, 1, 2]) else "both refuse"] += 1
            continue
        count, wrong = compared(function, own, served(expression, own))
        counts["WRONG" if wrong else "equal" if count else "pandas raises"] += 1
        if wrong:
            row = FRAME.iloc[int(wrong[0].split()[1][:-1])].drop("t").to_dict()
            print(f"# {seed}, on {own}\n{source}{expression[:300]}\n{wrong[0]}, of {len(wrong)}: {row}\n", flush=True)
    for outcome, count in counts.most_common():
        print(count, outcome)


if __name__ == "__main__":
    search(range(int(sys.argv[1]), int(sys.argv[2]) + 1))
