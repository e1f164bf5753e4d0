"""PyTorch models that take lists, against their own eager output."""

import json
import shutil

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import Tensor, nn

from gen_ensemble.runtime.server import Server
from tests.support import build, cli, predict, try_build, try_predict
from tests.support.fitting import fit, nvt, transform
from tests.support.parity import through_triton
from tests.support.pytorch_tutorials import VECTOR, Bag, Bags, Causal, Packed, Pretrained, Transformer, save


def rows_of(*lengths):
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "history": pa.array([rng.integers(1, 9, length) for length in lengths], pa.list_(pa.int64())),
            "dwell": pa.array([rng.random(length, np.float32) for length in lengths], pa.list_(pa.float32())),
            "embedding": list(rng.random((len(lengths), VECTOR), np.float32)),
            "shop": rng.integers(0, 5, len(lengths)),
        }
    )


FULL, SPARSE = rows_of(2, 4, 3, 1, 9, 6), rows_of(0, 2, 0, 0, 9, 0)
# Sizes 0 and 1 are those that an archive's guards exclude.
REQUESTS = [FULL, rows_of(1), rows_of(1, 1)]
EMPTIES = [SPARSE, rows_of(0), rows_of(0, 0)]


def prepared(folder, kind, form, **extra):
    """The model, and a spec for it."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    model = kind().eval()
    spec = {"name": "m", "model": save(model, form, model.collate(FULL[:3].to_pydict()), folder), **extra}
    if form.startswith("script") and "workflow" not in extra:
        pq.write_table(FULL, folder / "sample.parquet")
        spec["sample"] = "sample.parquet"
    return model, spec


def assert_eager(served, model, features):
    expected = model(*model.collate(features.to_pydict())).detach().reshape(len(features), -1)
    assert expected.isfinite().all()
    np.testing.assert_allclose(np.reshape(served.columns[-1].to_pylist(), expected.shape), expected, atol=1e-5, rtol=0)


def assert_serves(repository, model, requests):
    for rows in requests:
        assert_eager(predict(repository, rows), model, rows)
    assert len(predict(repository, FULL[:0])) == 0


@pytest.fixture(scope="module")
def workflow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    output = (["history", "shop"] >> nvt.ops.Categorify()) + (["embedding"] >> nvt.ops.LogOp()) + ["dwell"]
    return fit(folder, output, FULL.to_pandas()), {"path": str(folder / "workflow")}


@pytest.mark.graph
@pytest.mark.parametrize("form", ["script-onnx", "trace-onnx", "export"])
@pytest.mark.ci_cases(3, older=1)
def test_bags_convert_without_a_loop(tmp_path, form):
    model, spec = prepared(tmp_path, Bags, form)
    repository = build(tmp_path, spec)
    assert_serves(repository, model, REQUESTS + EMPTIES)
    assert "Loop" not in onnx.printer.to_text(onnx.load(repository / "m/1/model.onnx"))


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        (Bag, "trace"),
        (Bag, "export"),
        (Bag, "legacy"),
        (Bags, "script"),
        (Transformer, "trace"),
        (Causal, "script"),
        (Causal, "export"),
        (Pretrained, "script-onnx"),
    ],
)
@pytest.mark.ci_cases(4)
def test_each_form_gives_the_eager_answer(tmp_path, kind, form):
    model, spec = prepared(tmp_path, kind, form)
    assert_serves(build(tmp_path, spec), model, REQUESTS + EMPTIES)


@pytest.mark.parametrize(("kind", "form"), [(Packed, "script"), (Packed, "trace-onnx"), (Transformer, "script")])
@pytest.mark.ci_cases(1)
def test_an_empty_list_that_the_model_cannot_take_is_a_bad_request(tmp_path, kind, form):
    model, spec = prepared(tmp_path, kind, form)
    repository = build(tmp_path, spec)
    assert_serves(repository, model, REQUESTS)
    try_predict(repository, SPARSE).fails(1, "row 1", "history must not be empty")


@pytest.mark.server
@pytest.mark.thorough
def test_through_triton_with_and_without_a_workflow(tmp_path, workflow):
    forms = {Bag: "script-onnx", Packed: "trace-onnx", Transformer: "trace", Pretrained: "trace-onnx"}
    # Fused, since each step costs the server a process.
    cases = []
    for kind, form in forms.items():
        for extra, features in (({}, FULL), ({"workflow": workflow[1]}, transform(workflow[0], FULL.to_pandas()))):
            folder = tmp_path / f"m{len(cases)}"
            model, spec = prepared(folder, kind, form, name=folder.name, serving={"fuse": True}, **extra)
            repository = build(folder, spec)
            assert_eager(predict(repository, FULL), model, features)
            shutil.copytree(repository, tmp_path / "all", dirs_exist_ok=True)
            cases.append((repository, model, features))
    with Server(tmp_path / "all") as server:
        for repository, model, features in cases:
            assert_eager(through_triton(server, repository, FULL), model, features)
            assert_eager(through_triton(server, repository, FULL[3:4]), model, features[3:4])


def test_a_form_that_cannot_convert_names_one_that_can(tmp_path, capfd):
    try_build(tmp_path, prepared(tmp_path, Packed, "script-onnx")[1]).fails(2, "aten::cpu", "torch.jit.trace")
    assert "Torch IR graph" not in capfd.readouterr().out


def test_an_answer_of_nan_for_an_empty_list_is_reported(tmp_path):
    built = try_build(tmp_path, prepared(tmp_path, Transformer, "legacy")[1]).passes()
    assert "NaN or infinity for an empty history" in built.out + built.err


def test_weights_must_line_up_with_their_bag(tmp_path):
    repository = build(tmp_path, prepared(tmp_path, Bags, "trace")[1])
    shifted = rows_of(1, 3).set_column(1, "dwell", rows_of(3, 1)["dwell"])
    try_predict(repository, shifted).fails(1, "dwell must be as long as that of history")
    cli("verify", repository).passes()


def test_a_mask_cannot_disagree_with_its_list(tmp_path):
    spec = prepared(tmp_path, Transformer, "trace")[1]
    try_build(tmp_path, spec, "--set", "model.inputs.padding.side=right").fails(2, "padding describes history")


class Counted(nn.Module):
    def forward(self, lengths: Tensor):
        return lengths * 2


def test_lengths_alone_count_no_padding(tmp_path):
    torch.jit.script(Counted()).save(tmp_path / "model.pt")
    inputs = {"lengths": {"column": "history", "part": "lengths", "pad": 4, "truncate": "keep_last"}}
    model = {"framework": "pytorch", "path": "model.pt", "inputs": inputs}
    repository = build(tmp_path, {"name": "m", "model": model, "inputs": {"history": {"dtype": "int64"}}})
    assert predict(repository, SPARSE)["OUTPUT__0"].to_pylist() == [0, 4, 0, 0, 8, 0]


@pytest.mark.parametrize("told", ["by the spec", "by the trace"])
@pytest.mark.ci_cases(1)
def test_a_vectors_length_is_known_behind_an_operator(tmp_path, workflow, told):
    _, spec = prepared(tmp_path, Pretrained, "script" if told == "by the spec" else "trace", workflow=workflow[1])
    if told == "by the trace":
        spec["model"]["inputs"] = {"vector": "embedding"}
    repository = build(tmp_path, spec)
    fields = {one["name"]: one for one in json.loads((repository / "manifest.json").read_text())["inputs"]}
    assert fields["embedding"]["length"] == VECTOR
    request = json.loads(next(repository.parent.rglob("request.json")).read_text())
    offsets = next(one["data"] for one in request["inputs"] if one["name"] == "embedding__offsets")
    assert set(np.diff(offsets)) == {VECTOR}
    try_predict(repository, FULL.set_column(2, "embedding", FULL["dwell"])).fails(1, f"must hold {VECTOR} values")
    cli("verify", repository).passes()


def test_rows_are_generated_for_a_vector_that_the_workflow_cuts(tmp_path):
    longer = FULL.set_column(2, "embedding", pa.array(list(np.arange(48, dtype=np.float32).reshape(6, 8))))
    fitted = fit(tmp_path, (["embedding"] >> nvt.ops.ListSlice(0, VECTOR)) + ["shop"], longer.to_pandas())
    model, spec = prepared(tmp_path, Pretrained, "trace", workflow={"path": "workflow"})
    assert_eager(predict(build(tmp_path, spec), longer), model, transform(fitted, longer.to_pandas()))


class Squeezed(Pretrained):
    def forward(self, shop, vector):
        return self.fc(torch.cat([self.shops(shop), vector], dim=1))[:, :1].squeeze()


@pytest.mark.parametrize("form", ["trace", "trace-onnx", "export", "legacy"])
@pytest.mark.ci_cases(2)
def test_a_final_squeeze_keeps_a_lone_row(tmp_path, form):
    model, spec = prepared(tmp_path, Squeezed, form)
    repository = build(tmp_path, spec)
    for rows in REQUESTS:
        assert_eager(predict(repository, rows.append_column("vector", rows["embedding"])), model, rows)
    cli("verify", repository).passes()


def test_an_integer_is_narrowed_for_the_model_if_it_fits(tmp_path):
    fit(tmp_path, ["shop"] >> nvt.ops.Rename(name="lengths"), FULL.to_pandas())
    torch.jit.trace(Counted(), torch.ones(3, dtype=torch.int32)).save(tmp_path / "model.pt")
    spec = {"name": "m", "workflow": {"path": "workflow"}, "model": {"framework": "pytorch", "path": "model.pt"}}
    repository = build(tmp_path, spec)
    assert predict(repository, pa.table({"shop": [-3, 7]}))["OUTPUT__0"].to_pylist() == [-6, 14]
    try_predict(repository, pa.table({"shop": [2**32 + 1]})).fails(1, "must fit the model's int32")


ODD = ["C3", "c3", "user/age", "item:0", "a-b c"]


class Spelled(nn.Module):
    def forward(self, userId: Tensor, batch: dict[str, Tensor]):
        total = userId + 2 * batch["C3"] + 3 * batch["c3"] + 5 * batch["user/age"] + 7 * batch["item:0"]
        return {"Click/p:0": total, "click/p:0": -total, "a-b out": total * batch["a-b c"]}


@pytest.mark.parametrize("form", ["script", "script-onnx", "export", "onnx"])
@pytest.mark.ci_cases(2)
def test_names_survive(tmp_path, form):
    torch.manual_seed(0)
    user, batch = torch.rand(4), {name: torch.rand(4) for name in ODD}
    expected, model = Spelled()(user, batch), {"framework": "pytorch", "path": "model.pt"}
    if form == "export":
        rows = {0: torch.export.Dim("rows")}
        program = torch.export.export(Spelled(), (user, batch), dynamic_shapes=(rows, dict.fromkeys(ODD, rows)))
        torch.export.save(program, tmp_path / "model.pt2")
        model |= {"path": "model.pt2", "inputs": {"userId": {"dtype": "float32"}}}
    elif form == "onnx":
        names, model = ["userId", *ODD], {"framework": "onnx", "path": "model.onnx"}
        torch.onnx.export(
            Spelled(), (user, batch, {}), tmp_path / "model.onnx", input_names=names, output_names=list(expected),
            dynamic_axes={name: {0: "rows"} for name in [*names, *expected]}, dynamo=False,
        )  # fmt: skip
    else:
        torch.jit.script(Spelled()).save(tmp_path / "model.pt")
        model["runtime"] = "onnx" if form == "script-onnx" else "native"
    repository = build(tmp_path, {"name": "m", "model": model, "inputs": {"*": {"dtype": "float32"}}})
    fields = json.loads((repository / "manifest.json").read_text())["inputs"]
    assert {one["name"] for one in fields} == {"userId", *ODD}
    rows = pa.table({name: values.numpy() for name, values in (batch | {"userId": user}).items()})
    answers = [predict(repository, rows)]
    if form == "onnx":
        with Server(repository) as server:
            answers.append(through_triton(server, repository, rows))
    if form == "export":
        model["inputs"] = {"userid": "userId"}
        answers.append(predict(build(tmp_path, {"name": "m", "model": model}), rows))
        unnamed = build(tmp_path, {"name": "m", "model": model | {"inputs": {}}})
        assert '"userid"' in (unnamed / "request.json").read_text()
    for served in answers:
        for name, values in expected.items():
            np.testing.assert_allclose(np.ravel(served[name].to_pylist()), values, atol=1e-5)
