import json
import struct

import numpy as np
import pyarrow.parquet as pq
import pytest

from gen_ensemble.codegen.emit import ranked_response, unpivot
from gen_ensemble.codegen.kernels import topk
from gen_ensemble.frontends.nvtabular.read import read_workflow
from gen_ensemble.runtime.server import Server
from tests.support import CRITEO, ROOT, build, cli, copy_case, criteo_spec, save_identity
from tests.support.saved_workflows import EXPRESSIONS, case

AGAINST = ("--against", "nvtabular")


def verify(repository, *flags):
    result = cli("verify", repository, "--json", *flags)
    assert result.out, result.err
    report = json.loads(result.out)
    assert result.status == (not report["ok"])
    return report


def first(report):
    return report["differences"][0]["stage"], report["differences"][0]["column"]


@pytest.fixture
def example(tmp_path):
    folder = copy_case(ROOT / "examples/criteo", tmp_path)
    return folder, build(tmp_path, criteo_spec(folder))


def test_a_sound_build_passes_and_an_edited_file_does_not(example):
    folder, repository = example
    report = verify(repository, *AGAINST)
    assert (report["differences"], report["skipped"]) == ([], [])
    assert "against the hugectr runner" in " ".join(report["checked"])
    assert verify(repository, folder / "rows.parquet")["ok"]
    (repository / "deepfm/config.pbtxt").write_text("")
    assert first(verify(repository)) == ("files", "deepfm/config.pbtxt")


@pytest.mark.parametrize("flags", [(), AGAINST])
@pytest.mark.ci_cases(1)
def test_a_changed_vocabulary_is_found(example, flags):
    path = example[0] / "workflow/categories/unique.C5.parquet"
    table = pq.read_table(path)
    pq.write_table(table.take([*range(len(table) - 2), len(table) - 1, len(table) - 2]), path)
    assert first(verify(example[1], *flags)) == ("workflow", "C5")


def test_a_changed_mean_is_found_with_its_row(example):
    folder, repository = example
    (mean,) = (
        node.options["means"]["I4"] for node in read_workflow(folder / "workflow").nodes if "means" in node.options
    )
    path = folder / "workflow/workflow.pkl"
    path.write_bytes(path.read_bytes().replace(struct.pack(">d", mean), struct.pack(">d", mean * 1.001)))
    assert (
        "DIFFERENT: workflow: I4, row 0 of the input"
        in cli("verify", repository, folder / "rows.parquet", *AGAINST).fails(1).out
    )


def test_changed_weights_are_found_in_the_model_stage(example):
    (path,) = example[0].glob("model/deepfm_dense_*.model")
    path.write_bytes(path.read_bytes()[:-4] + struct.pack("<f", 1.5))
    assert first(verify(example[1]))[0] == "model"


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("23.08-movielens", {"lambda_rating": "x >= 3"}),
        ("23.08-custom-operator", {"Scale_score": "x * 2.4"}),
        ("23.08-t4r-getting-started", {"filter": "`item_id-count` > 2"}),
    ],
)
@pytest.mark.ci_cases(1)
def test_a_wrong_expression_is_found(tmp_path, name, wrong):
    assert verify(build(tmp_path, case(name, functions=EXPRESSIONS[name])[0]), *AGAINST)["differences"] == []
    assert first(verify(build(tmp_path, case(name, functions=wrong)[0]), *AGAINST))[0] == "workflow"


@pytest.mark.parametrize(
    "name", ["target-encoding-kfold", "bucketize-hash", "list-slice", "target-stats", "lag-dropna"]
)
@pytest.mark.ci_cases(2)
def test_intended_differences_are_listed_and_pass(tmp_path, name):
    report = verify(build(tmp_path, case(f"23.08-{name}", hash="murmur3")[0]), *AGAINST)
    assert (report["differences"], bool(report["intended"])) == ([], name != "lag-dropna")


def test_a_pytorch_conversion_is_compared_with_pytorch(tmp_path):
    spec, runtime = ROOT / "examples/next-item/spec.yaml", ("--set", "model.runtime=onnx")
    cli("build", spec, "--out", tmp_path, *runtime).passes()
    cli("verify", tmp_path, *AGAINST).fails(2, "--spec")
    report = verify(tmp_path, "--spec", spec, *runtime, *AGAINST)
    assert (report["differences"], report["skipped"]) == ([], [])
    assert "against the pytorch runner" in " ".join(report["checked"])


def test_a_server_and_saved_answers(tmp_path):
    repository, other = (
        build(tmp_path / "a", criteo_spec()),
        build(tmp_path / "b", criteo_spec(), "--set", "model.dense=['I{13..1}']"),
    )
    assert verify(repository, "--save", tmp_path / "answers")["ok"]
    assert verify(repository, "--expect", tmp_path / "answers")["ok"]
    assert first(verify(other, "--expect", tmp_path / "answers")) == ("saved answers", "OUTPUT0")
    with Server(repository) as server:
        assert verify(repository, "--url", server.http)["differences"] == []
        assert first(verify(other, CRITEO / "input.parquet", "--url", f"grpc://{server.grpc}")) == ("server", "OUTPUT0")


def reversed_order(monkeypatch):
    original = topk._without_nan
    monkeypatch.setattr(topk, "_without_nan", lambda scores: original(scores * -1))


def shifted_ids(monkeypatch):
    original = ranked_response.gather
    monkeypatch.setattr(ranked_response, "gather", lambda keys, *rest: original(np.roll(keys, 1), *rest))


def nothing_seen(monkeypatch):
    original = unpivot._seen
    monkeypatch.setattr(unpivot, "_seen", lambda *given: tuple(one.slice(0, 0) for one in original(*given)))


def neighbours_item(monkeypatch):
    original = topk.Best.pick
    monkeypatch.setattr(
        topk.Best,
        "pick",
        lambda best, values, filler: original(best, values.slice(1).append(values.slice(0, 1)), filler),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "example", "top_k"),
    [
        (reversed_order, "", "{k: 3, over: rows}"),
        (neighbours_item, "", "{k: 3, over: rows, item: C1, group: C6}"),
        (shifted_ids, "examples/next-item", "{k: 5, over: catalog, item: item_id}"),
        (nothing_seen, "examples/next-item", "{k: 50, over: catalog, item: item_id, exclude_seen: true}"),
    ],
)
@pytest.mark.ci_cases(2)
def test_a_fault_in_the_compilers_own_ranking_is_found(tmp_path, monkeypatch, fault, example, top_k):
    """It stays in place while `verify` compiles again, so only an independent ranking can show it."""
    spec, setting = ROOT / example / "spec.yaml", ("--set", f"top_k={top_k}")
    for found in ([], ["ranking"]):
        cli("build", spec, "--out", tmp_path, *setting).passes()
        report = verify(tmp_path, "--spec", spec, *setting)
        assert [one["stage"] for one in report["differences"]][:1] == found
        fault(monkeypatch)


@pytest.mark.parametrize(
    ("setting", "said"), [("inputs.x.default=1", "sends x differently"), ("keep=[x]", "repository returns x")]
)
def test_a_spec_that_promises_clients_something_else_is_not_taken_for_the_builds(tmp_path, setting, said):
    spec = {"name": "m", "model": save_identity(tmp_path), "top_k": {"k": 2, "over": "rows"}}
    repository = build(tmp_path, spec)
    assert verify(repository)["ok"]
    cli("verify", repository, "--set", setting).fails(2, said)


def test_saved_answers_hold_for_a_build_with_more_outputs_but_not_fewer(tmp_path):
    spec = {"name": "m", "model": save_identity(tmp_path)}
    for saved, later, status in (([], ["x"], 0), (["x"], [], 1)):
        cli("verify", build(tmp_path, spec | {"keep": saved}), "--save", tmp_path / "answers").passes()
        assert cli("verify", build(tmp_path, spec | {"keep": later}), "--expect", tmp_path / "answers").status == status
