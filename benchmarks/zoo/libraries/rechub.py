"""torch-rechub's rankers and towers, which take a dict of tensors with codes from 1."""

import functools
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd
import torch
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import matching, multi_task, ranking

import gen_ensemble
from benchmarks.zoo import data
from benchmarks.zoo.case import Case, Unknown
from benchmarks.zoo.libraries import _encoded
from benchmarks.zoo.libraries._encoded import DENSE, ENCODERS, EXPORTED_ROWS, SPARSE, TRAINING, WIDTH

Make = Callable[[], torch.nn.Module]
_SIZE = 8
_LAYERS = {"dims": [16, _SIZE]}
_TOWER = {**_LAYERS, "activation": "prelu"}
_USER = ["user_id", "gender"]


def _sparse(*names: str) -> list[SparseFeature]:
    return [SparseFeature(name, _encoded.cardinality(name) + 1, _SIZE) for name in names]


def _dense() -> list[DenseFeature]:
    return [DenseFeature(name) for name in DENSE]


def _items(name: str, pooling: str = "concat", shared_with: str | None = "item_id") -> list[SequenceFeature]:
    return [SequenceFeature(name, _encoded.cardinality("item_id") + 1, _SIZE, pooling, shared_with)]


def _batch(rows: pd.DataFrame) -> dict[str, torch.Tensor]:
    """Returns all that training uses. No model reads it all, and `export` is left to find out which part does."""
    batch = {name: torch.tensor(values) for name, values in _encoded.encoded(rows, first=1).items()}
    batch["history"] = batch["seq"] = torch.tensor(_encoded.padded_history(rows, "left"))
    batch["negatives"] = torch.randint(1, _encoded.cardinality("item_id") + 1, (len(rows), WIDTH))
    return batch


def _trained(make: Make, mode: str | None = None) -> torch.nn.Module:
    """A few steps move the weights and the batch statistics. What they learn does not matter."""
    torch.manual_seed(0)
    model = make()
    _encoded.enlarge_weights(model)
    model.mode = mode
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(_batch(TRAINING)).square().mean().backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def _export(folder: Path, model: torch.nn.Module, role: str | None = None) -> Path:
    rows = TRAINING[:EXPORTED_ROWS]
    return gen_ensemble.export(folder, model, rows=rows, inputs=_batch(rows), encoders=ENCODERS, role=role)


def _alone(make: Make, read: Sequence[str], mode: str | None, folder: Path) -> Case:
    model = _trained(make, mode)
    spec = _export(folder, model)
    unseen = data.unseen()
    return Case(spec, "export", unseen[read], model(_batch(unseen)).numpy(), _encoded.unknown_ids(unseen[read], read))


def _towers(make: Make, folder: Path) -> Case:
    """Both towers are exported, and `init` drafts the search for each user's ten nearest items."""
    model = _trained(make)
    catalog = TRAINING.drop_duplicates("item_id")
    catalog[["item_id", "genre"]].to_parquet(folder / "items.parquet", index=False)
    unseen = data.unseen()
    model.mode = "item"
    _export(folder, model, "item_tower")
    vectors = model(_batch(catalog))
    model.mode = "user"
    _export(folder, model, "query_tower")
    nearest = (model(_batch(unseen)) @ vectors.T).topk(10).indices.numpy()
    init = [sys.executable, "-m", "gen_ensemble", "init", ".", "--table", "items.parquet:item_id", "--name", "towers"]
    subprocess.run(init, cwd=folder, check=True)
    read = [*_USER, "history"]
    answers = catalog["item_id"].to_numpy()[nearest].tolist()
    # With `retrieve`, an unknown id is not refused, so that a fallback could answer.
    unknown = [Unknown(one.rows, answers=[[]], label="no items") for one in _encoded.unknown_ids(unseen[read], read)]
    return Case(folder / "spec.yaml", "export", unseen[read], answers, unknown, ["item_ids"])


def _ranker(make: Make, read: Sequence[str]) -> Callable[[Path], Case]:
    return functools.partial(_alone, make, read, None)


def _user_tower(make: Make, read: Sequence[str]) -> Callable[[Path], Case]:
    return functools.partial(_alone, make, read, "user")


def _of_history() -> tuple[list, list, list]:
    return _sparse(*_USER), _items("history"), _sparse("item_id")


def _pooled_user() -> list:
    return _sparse(*_USER) + _items("history", "mean")


def _sasrec() -> torch.nn.Module:
    features = _items("seq", shared_with=None) + _items("pos", shared_with="seq") + _items("neg", shared_with="seq")
    return matching.SASRec(features, max_len=WIDTH, num_blocks=1)


LIBRARY = "torch-rechub"
MODELS = {
    "DeepFM": _ranker(lambda: ranking.DeepFM(_dense() + _sparse(*SPARSE), _sparse(*SPARSE), _LAYERS), SPARSE + DENSE),
    "DIN": _ranker(lambda: ranking.DIN(*_of_history(), _LAYERS, {"dims": [8]}), [*_USER, "item_id", "history"]),
    "BST": _ranker(
        lambda: ranking.BST(*_of_history(), _LAYERS, nhead=2, max_seq_len=WIDTH + 1), [*_USER, "item_id", "history"]
    ),
    "MMOE": _ranker(
        lambda: multi_task.MMOE(_dense() + _sparse(*SPARSE), ["classification"] * 2, 3, _LAYERS, [{"dims": [4]}] * 2),
        SPARSE + DENSE,
    ),
    "DSSM": functools.partial(
        _towers, lambda: matching.DSSM(_pooled_user(), _sparse("item_id", "genre"), _TOWER, _TOWER)
    ),
    "YoutubeDNN": functools.partial(
        _towers, lambda: matching.YoutubeDNN(_pooled_user(), _sparse("item_id"), _items("negatives"), _TOWER)
    ),
    # A search takes one vector for each user, and these give several. So their cases are those vectors.
    "MIND-user": _user_tower(lambda: matching.MIND(*_of_history(), _items("negatives"), WIDTH), [*_USER, "history"]),
    "ComirecSA-user": _user_tower(
        lambda: matching.ComirecSA(*_of_history(), _items("negatives"), WIDTH), [*_USER, "history"]
    ),
    "SASRec-user": _user_tower(_sasrec, ["history"]),
}
