"""Specs and repositories of each released format keep working."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from gen_ensemble.repository.manifest import FORMAT_VERSION
from gen_ensemble.runtime.server import Server
from tests.support import CASES, CRITEO, build, cli, criteo_spec, predict

SPECS = sorted(CASES.glob("format-*/*.yaml"))


def assert_answers(repository, spec, *flags):
    if spec.stem == "t4rec":
        served = predict(repository, CASES / "t4rec/input.parquet", *flags).select(["session_id", "item_ids"])
        assert served.to_pylist() == json.loads((CASES / "t4rec/expected_top10.json").read_text())
    else:
        served = predict(repository, pq.read_table(CRITEO / "input.parquet"), *flags)
        np.testing.assert_allclose(served["OUTPUT0"], np.load(CRITEO / "expected_scores.npy"), atol=1e-5)


def test_the_current_format_is_kept():
    """Every format up to the current one has specs, and for each spec a frozen repository that is in that format."""
    for version in range(1, FORMAT_VERSION + 1):
        folder = CASES / f"format-{version}"
        specs = sorted(folder.glob("*.yaml"))
        assert specs, f"{folder} has no specs. CONTRIBUTING.md says how to freeze a format."
        with tarfile.open(folder / "repositories.tar.xz") as archive:
            frozen = {
                Path(member.name).parent.name: json.load(archive.extractfile(member))["format_version"]
                for member in archive
                if Path(member.name).name == "manifest.json"
            }
        assert frozen == {spec.stem: version for spec in specs}


@pytest.mark.server
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.parent.name}/{spec.stem}")
def test_an_old_repository_serves_and_its_spec_replaces_it(tmp_path, spec):
    def interface():
        manifest = json.loads((repository / "manifest.json").read_text())
        tensors = json.loads((repository / "request.json").read_text())["inputs"]
        return manifest["entry"], [(one["name"], one["datatype"]) for one in tensors]

    shutil.unpack_archive(spec.with_name("repositories.tar.xz"), tmp_path / "old")
    repository = shutil.copytree(tmp_path / "old" / spec.stem, tmp_path / "out/model_repository")
    before = interface()
    for command in (["check"], ["inspect"], ["relocate", "--root", "/elsewhere"], ["check"]):
        cli(*command, repository).passes()
    assert_answers(repository, spec)
    with Server(repository) as server:
        assert_answers(repository, spec, "--url", server.http)
    cli("build", spec, "--out", tmp_path / "out").passes()
    assert interface() == before
    assert_answers(repository, spec)


def test_an_old_repository_is_verified_against_a_new_compilation(tmp_path):
    folder = CASES / "format-1"
    shutil.unpack_archive(folder / "repositories.tar.xz", tmp_path)
    assert "the ranking" in cli("verify", tmp_path / "t4rec", "--spec", folder / "t4rec.yaml").passes().out
    verify = ("verify", tmp_path / "criteo-onnx", "--spec", folder / "criteo-onnx.yaml")
    cli(*verify).passes()
    assert "DIFFERENT: answer: OUTPUT0" in cli(*verify, "--set", "model.dense=['I{13..1}']").fails(1).out


def test_an_old_ranking_is_still_merged_across_requests(tmp_path):
    """Format 1 has no `merge`, so its manifest is made here from that of a new build."""
    rows = pq.read_table(CRITEO / "input.parquet")
    repository = build(tmp_path, criteo_spec(top_k={"k": 5, "over": "rows"}, serving={"max_rows": 9}))
    values = json.loads((repository / "manifest.json").read_text())
    del values["merge"], values["stages"]
    (repository / "manifest.json").write_text(json.dumps(values | {"format_version": 1, "ranked_within": None}))
    best = np.argsort(-np.load(CRITEO / "expected_scores.npy"), kind="stable")[:5]
    assert predict(repository, rows)["row_index"].to_pylist() == [best.tolist()]
