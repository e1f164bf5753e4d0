"""What `export` does to the folder that it is given, and what `init` makes of it."""

import errno
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn

import gen_ensemble
from tests.support import cli, contents
from tests.support.exporting import ITEMS, JOBS, USERS, Weighing, assert_serves, clicks, matrix, padded, served

ROWS = clicks()


def export(folder, seed=0, with_jobs=True, **options):
    """Returns the scores. Each seed stands for another night's training, with its own weights and scaler."""
    scaler = StandardScaler().fit(clicks(seed=seed)[["price"]])
    inputs = matrix(scaler.transform(ROWS[["price"]]), ROWS.job.map(JOBS.index) if with_jobs else ROWS.age)
    encoders = {"price": scaler, "job": JOBS} if with_jobs else {"price": scaler}
    gen_ensemble.export(folder, Weighing(seed), rows=ROWS, inputs=inputs, encoders=encoders, **options)
    return Weighing(seed)(inputs)


def test_a_second_export_replaces_the_first_and_keeps_edits(tmp_path):
    spec = tmp_path / "spec.yaml"
    (tmp_path / "notes.txt").write_text("mine")
    export(tmp_path)
    edits = "\n# For the logs.\nkeep: [label]\n"
    spec.write_text(spec.read_text().replace("name: model", "name: shop  # clients know this") + edits)
    scores = export(tmp_path, seed=1, with_jobs=False)
    assert "name: shop  # clients know this" in spec.read_text()
    assert spec.read_text().endswith(edits)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "vocabularies").exists()
    assert_serves(served(spec, "keep=[]"), ROWS, scores)

    spec.write_text(spec.read_text().replace("encoders:\n", "encoders:\n  other: age + 1\n"))
    before = contents(tmp_path)
    with pytest.raises(gen_ensemble.Error, match="you edited encoders, which this export would change"):
        export(tmp_path, seed=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["spec.yaml", "model.pt", "vocabularies/mine.json"])
@pytest.mark.ci_cases(1)
def test_a_file_of_the_users_is_never_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(gen_ensemble.Error, match=f"files that it did not write, or that were edited since: {name}"):
        export(tmp_path)
    assert contents(tmp_path) == before


def test_a_failed_build_names_the_call_and_leaves_the_last_export(tmp_path):
    export(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(gen_ensemble.SpecError, match=r"^export: name: 'my shop' is not allowed"):
        export(tmp_path, seed=1, name="my shop")
    assert contents(tmp_path) == before
    with pytest.raises(gen_ensemble.Error, match=r"spec\.yaml: File exists"):
        export(tmp_path / "spec.yaml")


@pytest.mark.thorough
def test_an_interrupted_swap_leaves_no_spec_and_the_next_export_finishes_it(tmp_path, monkeypatch):
    spec = tmp_path / "spec.yaml"
    export(tmp_path)
    spec.write_text(spec.read_text() + "keep: [label]\n")
    rename = Path.rename

    def failing(path, target):
        if target == tmp_path / "sample.parquet":
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(gen_ensemble.Error, match="Input/output error"):
        patch.setattr(Path, "rename", failing)
        export(tmp_path, seed=1)
    assert not spec.exists()
    scores = export(tmp_path, seed=2)
    assert "keep: [label]" in spec.read_text()
    assert_serves(served(spec, "keep=[]"), ROWS, scores)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 4)

    def forward(self, ids, number):
        return self.table(ids).sum(1) + number / 20


def test_init_joins_towers_and_a_ranker_that_encode_columns_differently(tmp_path):
    torch.manual_seed(0)
    query_tower, item_tower, ranker = Tower(), Tower(), Weighing()
    items = ROWS[:30][["item_id", "price"]]
    items.to_parquet(tmp_path / "items.parquet")
    scaler = StandardScaler().fit(ROWS[["price"]])

    def of_users(rows):
        return padded([[ITEMS.index(item) + 1 for item in one] for one in rows.history], 4), matrix(rows.age)

    def of_items(rows):
        return matrix(rows.item_id.map(ITEMS.index) + 1).long(), matrix(rows.price)

    def of_pairs(rows):
        codes = rows.user_id.map(USERS.index), rows.item_id.map(ITEMS[::-1].index)
        return matrix(*codes, scaler.transform(rows[["price"]]), rows.job == "dev")

    folder = tmp_path / "serving"
    encoders = {("item_id", "history"): ITEMS}
    gen_ensemble.export(folder, query_tower, rows=ROWS, inputs=of_users(ROWS), encoders=encoders, role="query_tower")
    gen_ensemble.export(folder, item_tower, rows=items, inputs=of_items(items), encoders=encoders, role="item_tower")
    encoders = {"user_id": USERS, "item_id": ITEMS[::-1], "price": scaler, "codes": "job == 'dev'"}
    gen_ensemble.export(folder, ranker, rows=ROWS, inputs=of_pairs(ROWS), encoders=encoders, role="ranker")
    cli("init", folder, "--table", f"{tmp_path}/items.parquet:item_id", "-o", tmp_path / "spec.yaml").passes()

    users = clicks(10, seed=1)[["user_id", "age", "job", "history"]]
    results = served(tmp_path / "spec.yaml", "retrieve.sources.nearest.k=8", "top_k.k=3").predict(users)
    nearest = (query_tower(*of_users(users)) @ item_tower(*of_items(items)).T).topk(8).indices.numpy()
    for user, candidates, result in zip(users.itertuples(), nearest, results.to_pylist(), strict=True):
        pairs = pd.DataFrame(items.iloc[candidates]).assign(user_id=user.user_id, job=user.job)
        best = ranker(of_pairs(pairs)).detach().topk(3)
        assert result["item_ids"] == pairs.item_id.iloc[best.indices].tolist()
        np.testing.assert_allclose(result["scores"], best.values, atol=1e-5)
    assert "export wrote this folder" in cli("init", folder / "ranker", "-o", tmp_path / "other.yaml").err
