"""TorchRec's DLRM, unsharded, which takes a matrix of numbers and a keyed jagged tensor of ids."""

from pathlib import Path

import pandas as pd
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import gen_ensemble
from benchmarks.zoo import data
from benchmarks.zoo.case import Case, Unknown

LIBRARY = "TorchRec"
_USERS = {user: code for code, user in enumerate(data.users()["user_id"].tolist())}
_ITEMS = {item: code for code, item in enumerate(data.items()["item_id"])}
_ENCODERS = {"user_id": _USERS, "item_id": _ITEMS, "history": _ITEMS}
_NUMBERS = ["age", "price"]


def _rows(impressions: pd.DataFrame) -> pd.DataFrame:
    """A bag may be empty, so every fifth history is."""
    histories = [history if number % 5 else [] for number, history in enumerate(impressions["history"])]
    return impressions[[*_ENCODERS, *_NUMBERS]].assign(history=histories)


def _batch(rows: pd.DataFrame) -> tuple[torch.Tensor, KeyedJaggedTensor]:
    bags = [
        [codes[value] for value in (cell if isinstance(cell, list) else [cell])]
        for name, codes in _ENCODERS.items()
        for cell in rows[name]
    ]
    sparse = KeyedJaggedTensor.from_lengths_sync(
        keys=list(_ENCODERS),
        values=torch.tensor([code for bag in bags for code in bag]),
        lengths=torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
    )
    return torch.tensor(rows[_NUMBERS].to_numpy(), dtype=torch.float32), sparse


def _dlrm(folder: Path) -> Case:
    torch.manual_seed(0)
    tables = [
        EmbeddingBagConfig(name=f"{name}_table", embedding_dim=8, num_embeddings=len(codes), feature_names=[name])
        for name, codes in _ENCODERS.items()
    ]
    model = DLRM(EmbeddingBagCollection(tables), len(_NUMBERS), [16, 8], [16, 1])
    impressions = data.impressions()
    labels = torch.tensor(impressions["label"].to_numpy(), dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(20):
        optimizer.zero_grad()
        logits = model(*_batch(_rows(impressions))).squeeze(1)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()

    rows = _rows(impressions[:300])
    spec = gen_ensemble.export(folder / "serving", model, rows=rows, inputs=_batch(rows), encoders=_ENCODERS)
    unseen = _rows(data.unseen())
    with torch.no_grad():
        answers = model.eval()(*_batch(unseen)).numpy()
    known = unseen[:1]
    unknown = pd.concat([known.assign(user_id=data.UNKNOWN_USER), known.assign(history=[[data.UNKNOWN_ITEM]])])
    return Case(spec, "export", unseen, answers, [Unknown(unknown)])


MODELS = {"DLRM": _dlrm}
