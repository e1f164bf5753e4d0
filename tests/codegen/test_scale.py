"""Tables too large to copy into each instance, and fused steps."""

import json
from string import ascii_letters

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import helper

from gen_ensemble.codegen import stacking
from gen_ensemble.codegen.evaluate import Evaluator
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.kernels import cuckoo, lookup, perfect, texts
from gen_ensemble.runtime.server import Server
from tests.support import CRITEO, ROOT, build, cli, criteo_spec, predict
from tests.support.fitting import fit, nvt, transform
from tests.support.parity import assert_same, through_triton

pytestmark = pytest.mark.graph
KEYS = 2000


@pytest.fixture
def mapped(monkeypatch):
    """As if these tables were large."""
    monkeypatch.setattr(lookup, "_INLINE_KEYS", 0)
    monkeypatch.setattr(texts, "_MOST_LONG", 5)


def keys(rng, count):
    numbers = rng.integers(-(2**62), 2**62, count)
    words = [f"{number:x}é"[: 3 + row % 13] + str(row) for row, number in enumerate(numbers)]
    words[:4] = ["", "東京" * 300, "a", "a" * 33]
    return pd.DataFrame({"wide": numbers, "dense": 7 + np.arange(count), "float": numbers % 2**40 * 1.0, "text": words})


# With 97, keys are placed in many chunks, the last one short, and every table is built in a file.
@pytest.mark.parametrize("chunk", [cuckoo.CHUNK, 97])
def test_mapped_vocabularies_and_joins_match_nvtabular(tmp_path, monkeypatch, mapped, chunk):
    monkeypatch.setattr(cuckoo, "CHUNK", chunk)
    assert isinstance(cuckoo.empty_cells(KEYS), np.memmap) == (chunk == 97)
    rng = np.random.default_rng(0)
    known = keys(rng, KEYS)
    side = known[["wide"]].assign(title=known["text"][::-1].to_numpy())
    encoded = list(known) >> nvt.ops.Categorify()
    workflow = fit(tmp_path, encoded + (["wide"] >> nvt.ops.JoinExternal(side, "wide"))["title"], known)
    repository = build(tmp_path, {"name": "w", "workflow": {"path": "workflow"}})
    near = known[:50].assign(float=known["float"][:50] + 0.5, text=known["text"][:50] + "x", dense=np.arange(-40, 10))
    rows = pd.concat([known, keys(rng, 50), near], ignore_index=True)
    rows.loc[9, ["float", "text"]] = [np.nan, None]
    assert_same(predict(repository, pa.table(rows)), transform(workflow, rows))
    assert len(predict(repository, pa.table(rows)[:0])) == 0
    assert b"LabelEncoder" not in (repository / "w_nvt/1/model.onnx").read_bytes()


@pytest.mark.parametrize("placeable", [True, False])
def test_int32_columns_share_one_large_table(tmp_path, monkeypatch, placeable):
    monkeypatch.setattr(stacking, "_CACHED_KEYS", KEYS)
    monkeypatch.setattr(perfect, "_SALTS", perfect._SALTS if placeable else [0])
    rng = np.random.default_rng(0)
    wide = rng.integers(-(2**31), 2**31, KEYS)
    wide[:3] = -(2**31) + 1, -1, 2**31 - 1
    columns = {"wide": wide, "again": wide[::-1], "dense": np.arange(KEYS), "spaced": np.arange(KEYS) << 16}
    known = pd.DataFrame(columns).astype("int32")
    workflow = fit(tmp_path, list(known) >> nvt.ops.Categorify(), known)
    repository = build(tmp_path, {"name": "w", "workflow": {"path": "workflow"}})
    # Known keys, their neighbours, and other columns' keys.
    rows = pd.concat([known, known[3:-3] + 1, known.set_axis(np.roll(list(known), 1), axis=1)], ignore_index=True)
    assert_same(predict(repository, pa.table(rows)), transform(workflow, rows))
    assert len(predict(repository, pa.table(rows)[:0])) == 0
    nodes = onnx.load(repository / "w_nvt/1/model.onnx").graph.node
    assert [node.op_type for node in nodes].count("LabelEncoder") == (0 if placeable else 1)


@pytest.mark.parametrize(("letters", "longest"), [("01", 9), ("0123456789abcdef", 40), ("aé東😀" + ascii_letters, 150)])
def test_stored_texts_come_back_whole(monkeypatch, letters, longest):
    """The alphabets lead to pieces of several sizes, some of which end inside a character."""
    monkeypatch.setattr(texts, "_MOST_LONG", 5)
    monkeypatch.setattr(texts, "_CHUNK", 700)
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list(letters), size)) for size in rng.integers(0, longest, 6000)], object)
    words[7], order = letters * 200, rng.permutation(len(words))
    found = texts.Texts.of(words).at(Graph().input("rows", order.dtype, [-1]))
    assert Evaluator([found])({"rows": order})[0].tolist() == words[order].tolist()


def test_mapped_ids_are_decoded(tmp_path, mapped):
    known = keys(np.random.default_rng(0), KEYS)
    fit(tmp_path, ["text"] >> nvt.ops.Categorify(), known)
    # Each row scores its own item highest.
    constants = [
        onnx.numpy_helper.from_array(np.array(KEYS + 3), "depth"),
        onnx.numpy_helper.from_array(np.float32([-np.inf, 1]), "levels"),
    ]
    sides = (
        [helper.make_tensor_value_info("text", onnx.TensorProto.INT64, [None])],
        [helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, [None, KEYS + 3])],
    )
    graph = helper.make_graph(
        [helper.make_node("OneHot", ["text", "depth", "levels"], ["out"])], "g", *sides, constants
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), tmp_path / "model.onnx")
    spec = {
        "name": "w",
        "workflow": {"path": "workflow"},
        "model": {"framework": "onnx", "path": "model.onnx"},
        "top_k": {"k": 2, "over": "catalog", "item": "text"},
    }
    for fuse in (False, True):
        served = predict(
            build(tmp_path, spec | {"serving": {"fuse": fuse}}), pa.table({"text": [*known["text"], "unknown"]})
        )
        assert served["item_ids"].to_pylist() == [*([text] for text in known["text"]), []]


@pytest.mark.server
def test_a_fused_repository_has_the_same_interface_and_answers(tmp_path):
    rows, spec = (
        pq.read_table(CRITEO / "input.parquet"),
        criteo_spec(top_k={"k": 5, "over": "rows", "group": "C2"}, keep=["I1"]),
    )
    apart, fused = build(tmp_path / "apart", spec), build(tmp_path / "fused", spec, "--set", "serving.fuse=true")
    assert sorted(path.name for path in fused.iterdir() if path.is_dir()) == ["deepfm", "deepfm_ens"]
    interfaces = [json.loads((one / "manifest.json").read_text()) for one in (apart, fused)]
    assert all(interfaces[0][key] == interfaces[1][key] for key in ("entry", "inputs", "outputs"))
    scored = rows.to_pandas().assign(score=np.load(CRITEO / "expected_scores.npy"))
    best = scored.sort_values("score", ascending=False, kind="stable").groupby("C2", dropna=False).head(5)
    with Server(fused) as server:
        served = through_triton(server, fused, rows)
    assert_same(served, predict(apart, rows))
    wanted = best.reset_index().groupby("C2", dropna=False).agg(list)
    assert len(served) == len(wanted)
    for result, (_, group) in zip(served.to_pylist(), wanted.iterrows(), strict=True):
        # By score, since some rows tie.
        np.testing.assert_allclose(scored["score"][result["row_index"]], group["score"], atol=1e-5)
        np.testing.assert_allclose(result["scores"], group["score"], atol=1e-5)
    cli("verify", fused).passes()


def test_a_converted_pytorch_model_fuses(tmp_path):
    torch, example = pytest.importorskip("torch"), ROOT / "examples/next-item"
    rows = pd.read_parquet(example / "rows.parquet")
    sessions = transform(nvt.Workflow.load(str(example / "workflow")), rows)
    histories = torch.tensor([(ids + [0] * 10)[:10] for ids in sessions["item_id_list"].to_pylist()])
    logits = torch.jit.load(example / "model.pt")(histories).detach().numpy()
    vocabulary = pd.read_parquet(example / "workflow/categories/unique.item_id.parquet")["item_id"]
    scores = logits[:, vocabulary.index]
    best = np.argsort(-scores, axis=1)[:, :5]
    flags = "--set", "model.runtime=onnx", "--set", "serving.fuse=true"
    cli("build", example / "spec.yaml", "--out", tmp_path / "out", *flags).passes()
    served = predict(tmp_path / "out/model_repository", example / "rows.parquet")
    assert not (tmp_path / "out/model_repository/next_item_nvt").exists()
    assert served["session_id"].to_pylist() == sessions["session_id"].to_pylist()
    assert served["item_ids"].to_pylist() == vocabulary.to_numpy()[best].tolist()
    np.testing.assert_allclose(served["scores"].to_pylist(), np.take_along_axis(scores, best, 1), atol=1e-4)
