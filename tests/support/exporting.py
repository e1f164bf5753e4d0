"""Raw rows, small live models, and what is served once they are exported."""

import numpy as np
import pandas as pd
import torch
from torch import nn

import gen_ensemble

ITEMS = [f"sku-{number * 7 % 31}" for number in range(30)]
USERS = [1000 + 7 * number for number in range(20)]
JOBS = ["art", "dev", "law", "med"]


def clicks(count=60, seed=0, longest=9):
    """The first 30 rows hold every user and item."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user_id": np.resize(rng.permutation(USERS), count),
            "item_id": np.resize(rng.permutation(ITEMS), count).astype(object),
            "job": rng.choice(JOBS, count).astype(object),
            "age": rng.integers(18, 70, count),
            "price": rng.uniform(1, 40, count).round(2),
            "history": [rng.choice(ITEMS, size).tolist() for size in rng.integers(1, longest + 1, count)],
            "label": rng.integers(0, 2, count),
        }
    )


def padded(lists, width, side="right", keep="last", value=0):
    cut = [list(one[-width:] if keep == "last" else one[:width]) for one in lists]
    filling = [[value] * (width - len(one)) for one in cut]
    pairs = zip(cut, filling, strict=True) if side == "right" else zip(filling, cut, strict=True)
    return torch.tensor([first + second for first, second in pairs])


def matrix(*columns):
    return torch.cat([torch.tensor(np.array(one, float)).reshape(len(one), -1) for one in columns], 1).float()


class Weighing(nn.Module):
    """Gives each cell of its inputs a weight of its own, so that any mistake in the wiring changes the score."""

    def __init__(self, seed=0):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(200, generator=torch.Generator().manual_seed(seed)) / 50)

    def forward(self, batch):
        tensors = [batch] if torch.is_tensor(batch) else [batch[key] for key in batch if key != "label"]
        cells = torch.cat([(one if one.dim() == 2 else one[:, None]).float() for one in tensors], 1)
        return cells @ self.weights[: cells.shape[1]]


def served(spec, *overrides):
    return gen_ensemble.load(gen_ensemble.build(spec, spec.parent / "built", overrides=overrides))


def assert_serves(pipeline, rows, expected):
    answers = pipeline.predict(rows).column(0).to_pylist()
    np.testing.assert_allclose(np.ravel(answers), expected.detach().numpy().ravel(), atol=1e-5)
