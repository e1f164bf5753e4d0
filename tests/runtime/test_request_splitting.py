"""An answer depends on the rows alone: not on their files, parts, requests or workers, nor on how groups interleave."""

import json

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gen_ensemble
from gen_ensemble.data import formats
from gen_ensemble.data.columns import Field
from gen_ensemble.data.contract import BatchingConstraints, Contract
from gen_ensemble.errors import Refused
from gen_ensemble.runtime.splitting.requests import requests
from tests.support import build, predict, try_predict
from tests.support.fitting import fit, nvt, transform
from tests.support.parity import assert_same

MAX_ROWS = 12
SERVING = {"max_rows": MAX_ROWS}
# With fewer rows than a request holds, and with many parts.
SIZES = [9, 40, 150]
# Each key's marker, and its other values. The marker sorts among them.
KEYS = {
    "int64": (-1, [-3, 0, 2, 2**60]),
    "string": ("<null>", ["", "0", "al", "東京"]),
    "float32": (0.1, [-2.5, 0.0, 7.0]),
}


def adder(folder, user_shape, **extra):
    """A spec whose model gives `x + user`, for one user a call unless that has a row axis."""
    tensors = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in {"x": ["rows", 1], "user": user_shape, "y": ["rows", 1]}.items()
    ]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Add", ["x", "user"], ["y"])], "g", tensors[:2], tensors[2:])
    folder.mkdir(exist_ok=True)
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), folder / "m"
    )
    return {"name": "m", "model": {"framework": "onnx", "path": "m"}, "serving": SERVING, **extra}


def draw(rng, size, users=3):
    """Few distinct values, so that scores tie."""
    return pd.DataFrame({"x": rng.integers(0, 5, size), "user": rng.integers(0, users, size)}).astype("float32")


def with_nulls(rng, values, marker):
    """The column as it is meant, and as a file has it: some nulls as nulls, and some as the marker."""
    meant = [None if rng.random() < 0.3 else value for value in values]
    return meant, [marker if value is None and rng.random() < 0.5 else value for value in meant]


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """The answer from Python, and from the command for several ways to store and cut the rows."""

    def each(repository, rows, rng):
        rows = rows if isinstance(rows, pa.Table) else pa.Table.from_pandas(rows, preserve_index=False)
        yield gen_ensemble.load(repository).predict(rows)
        for part_rows, workers in ((32_768, 1), (5, 1), (int(rng.integers(14, 40)), 2)):
            (folder := tmp_path / f"in{len(list(tmp_path.iterdir()))}").mkdir()
            for number, places in enumerate(np.split(np.arange(len(rows)), np.sort(rng.integers(0, len(rows), 2)))):
                if rng.random() < 0.5:
                    pq.write_table(rows.take(places), folder / f"{number}.parquet")
                else:
                    lines = map(json.dumps, rows.take(places).to_pylist())
                    (folder / f"{number}.jsonl").write_text("\n".join(lines))
            monkeypatch.setattr(formats, "ROWS", part_rows)
            # So that a sort has several runs to merge.
            monkeypatch.setattr(formats, "BYTES", 16 << 20 if part_rows > 100 else 1200, raising=False)
            # Text takes processes, which are slow to start.
            threads = workers if pa.string() not in rows.schema.types else 1
            yield predict(repository, folder, "--workers", threads)

    return each


@pytest.mark.parametrize(
    ("kind", "user_shape"), [("int64", ["rows", 1]), ("string", ["rows", 1]), ("int64", [1, 1]), ("float32", [1, 1])]
)
@pytest.mark.ci_cases(1)
def test_ranking_groups(tmp_path, answers, kind, user_shape):
    marker, keys = KEYS[kind]
    top_k, inputs = {"k": 4, "over": "rows", "group": "g"}, {"g": {"dtype": kind, "null_value": marker}}
    repository = build(tmp_path, adder(tmp_path, user_shape, top_k=top_k, inputs=inputs))
    for size in SIZES:
        rng = np.random.default_rng(size)
        frame = draw(rng, size)
        meant, written = with_nulls(rng, [keys[place] for place in rng.integers(0, len(keys), size)], marker)
        ranked = (frame["x"] + frame["user"]).sort_values(ascending=False, kind="stable")
        expected = [
            {"g": key, "row_index": best, "scores": list(ranked[best])}
            for key in [*keys, None]
            if (best := [row for row in ranked.index if meant[row] == key][:4])
        ]
        rows = pa.table({**frame, "g": pa.array(written, kind)})
        for served in answers(repository, rows, rng):
            assert_same(served, pa.Table.from_pylist(expected))


def test_interleaved_users_get_their_own_scores_in_input_order(tmp_path, answers):
    repository = build(tmp_path, adder(tmp_path, [1, 1]))
    for size in SIZES:
        frame = draw(rng := np.random.default_rng(size), size)
        frame.loc[rng.random(size) < 0.1, "user"] = np.nan
        for served in answers(repository, frame, rng):
            np.testing.assert_array_equal(served["y"], frame["x"] + frame["user"])


def test_rows_that_interact_meet_all_of_their_users_rows_and_no_others(tmp_path):
    class Centred(torch.nn.Module):
        def forward(self, x, user):
            return x - x.mean() + user

    torch.jit.script(Centred()).save(tmp_path / "m.pt")
    inputs = {"x": {"dtype": "float32", "shape": [-1, 1]}, "user": {"dtype": "float32", "shape": [1, 1]}}
    model = {"framework": "pytorch", "path": "m.pt", "inputs": inputs, "rows_interact": True}
    repository = build(tmp_path, {"name": "m", "model": model, "serving": SERVING})
    frame = draw(np.random.default_rng(0), 10)
    expected = frame["x"] - frame.groupby("user")["x"].transform("mean") + frame["user"]
    np.testing.assert_allclose(predict(repository, pa.table({**frame}))[0], expected, atol=1e-6)
    try_predict(repository, pa.table({**draw(np.random.default_rng(0), 90)})).fails(1, "cannot be split")


@pytest.mark.parametrize("kind", ["int64", "string"])
def test_sessions(tmp_path, answers, kind):
    marker = KEYS[kind][0]

    def events(rng, size):
        keys = rng.permutation(np.arange(size) // 4 - 9) * 2
        return pd.DataFrame({"s": keys.astype(str) if kind == "string" else keys, "t": rng.permutation(size)})

    grouped = ["s", "t"] >> nvt.ops.Groupby("s", sort_cols="t", aggs={"t": ["list", "count"]})
    workflow = fit(tmp_path, grouped, events(np.random.default_rng(0), 40))
    spec = {"name": "w", "workflow": {"path": "workflow"}, "inputs": {"s": {"null_value": marker}}, "serving": SERVING}
    repository = build(tmp_path, spec)
    for size in SIZES:
        frame = events(rng := np.random.default_rng(size), size)
        meant, written = with_nulls(rng, frame["s"].tolist(), marker)
        expected = transform(workflow, frame[pd.notna(meant)])
        rows = pa.table({"s": written, "t": frame["t"]})
        for served in answers(repository, rows, rng):
            assert_same(served, expected)
        assert f" {meant.count(None)} dropped" in try_predict(repository, rows).passes().err


def behind(folder, output, frame):
    """The adder for one user a call, behind a workflow. Also the workflow."""
    workflow = fit(folder, output, frame)
    frame.assign(user=frame["user"][0])[:MAX_ROWS].to_parquet(folder / "sample.parquet")
    spec = adder(folder, [1, 1], workflow={"path": "workflow"}, sample="sample.parquet")
    return spec, workflow


def test_interleaved_sessions_of_several_users(tmp_path, answers):
    def events(rng, size):
        sessions = rng.permutation(np.arange(size) // 3)
        return draw(rng, size).assign(user=(sessions % 4).astype("float32"), s=sessions)

    grouped = ["user", "s", "x"] >> nvt.ops.Groupby(["s", "user"], aggs={"x": "sum"})
    spec, workflow = behind(tmp_path, grouped, events(np.random.default_rng(0), 40))
    spec["model"]["inputs"] = {"x": "x_sum"}
    repository = build(tmp_path, spec)
    for size in SIZES:
        frame = events(rng := np.random.default_rng(size), size)
        sums = transform(workflow, frame).to_pandas()
        for served in answers(repository, frame, rng):
            assert_same(served, pa.table({"s": sums["s"], "y": sums["x_sum"] + sums["user"]}))


def test_lags(tmp_path, answers):
    lags = ["x"] >> nvt.ops.DifferenceLag(["user"], shift=[2, -1])
    workflow = fit(tmp_path, lags, draw(np.random.default_rng(0), 40))
    spec = {"name": "w", "workflow": {"path": "workflow"}, "inputs": {"user": {"null_value": -1}}, "serving": SERVING}
    repository = build(tmp_path, spec)
    for size in SIZES:
        frame = draw(rng := np.random.default_rng(size), size, users=2)
        meant, written = with_nulls(rng, frame["user"].tolist(), -1.0)
        expected = transform(workflow, frame.assign(user=np.array(meant, "float32")))
        for served in answers(repository, frame.assign(user=np.array(written, "float32")), rng):
            assert_same(served, expected)


def test_lags_for_one_user_a_call(tmp_path, answers):
    lags = ["x"] >> nvt.ops.DifferenceLag(["user"], shift=2) >> nvt.ops.FillMissing(9)
    spec, workflow = behind(tmp_path, lags + ["user"], draw(np.random.default_rng(0), 40))  # noqa: RUF005
    spec["model"]["inputs"] = {"x": "x_difference_lag_2"}
    repository = build(tmp_path, spec)
    for size in SIZES:
        frame = draw(rng := np.random.default_rng(size), size).sort_values("user", ignore_index=True)
        lagged = transform(workflow, frame).to_pandas()
        for served in answers(repository, frame, rng):
            np.testing.assert_array_equal(served["y"], lagged["x_difference_lag_2"] + lagged["user"])
    # The third row reads the first, across a row that no request can hold with them.
    try_predict(repository, pa.table({"x": [1.0, 2.0, 4.0], "user": [0.0, 1.0, 0.0]})).fails(1, "one value of user")


def beside_the_workflow(**cohesion):
    """The user is a tensor of the model's own, which a request holds once."""
    inputs = Field("x", "float32"), Field("user", "float32", shape=(1,))
    return Contract(MAX_ROWS, inputs, (), BatchingConstraints(shared=("user",), **cohesion))


@pytest.mark.parametrize("size", SIZES)
def test_a_row_travels_with_its_neighbours_and_its_own_user(size):
    frame, answered = draw(np.random.default_rng(size), size), []
    for piece in requests(pa.table({**frame}), beside_the_workflow(reach=2)):
        for row in piece.numbers[piece.own]:
            assert piece.tensors["user"].tolist() == [frame["user"][row]]
            assert set(range(size)[max(row - 2, 0) : row + 3]) <= set(piece.numbers)
            answered.append(row)
    assert answered == list(range(size))


def test_a_session_of_two_users_is_refused():
    rows = pa.table({"x": [5.0, 6.0, 5.0], "user": [0.0, 0.0, 1.0]})
    with pytest.raises(Refused, match=r"x 5.* differ in user"):
        list(requests(rows, beside_the_workflow(grouped_by=("x",))))
