"""A small PyTorch model behind a saved workflow, and the scores that PyTorch gives for it."""

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from tests.support import CASES

CASE = CASES / "workflows/main-mixed"
ROWS, FEATURES = (pq.read_table(CASE / f"{name}.parquet") for name in ("input", "expected"))
ITEM, PRICE = torch.tensor(FEATURES["item"].to_numpy()), torch.tensor(FEATURES["price"].to_numpy()).float()
ITEMS = pq.read_table(next(CASE.glob("workflow/**/unique.item.parquet")))["item"].to_pylist()
WIDTH = 3 + len(ITEMS)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.dropout = nn.Embedding(40, 4, padding_idx=0), nn.Linear(5, 1), nn.Dropout()
        self.names = ["item", "price"]

    def score(self, item: Tensor, price: Tensor) -> Tensor:
        return self.head(self.dropout(torch.cat([self.table(item), price[:, None]], 1)))


class Positional(Base):
    def forward(self, item: Tensor, price: Tensor):
        return self.score(item, price)


EXPECTED = Positional().eval()(ITEM, PRICE).detach().numpy().ravel()


def spec_for(folder, module, workflow=True, **model):
    folder.mkdir(exist_ok=True)
    (module if isinstance(module, torch.jit.ScriptModule) else torch.jit.script(module.eval())).save(
        folder / "model.pt"
    )
    spec = {"name": "m", "model": {"framework": "pytorch", "path": "model.pt", **model}}
    return spec | ({"workflow": {"path": str(CASE / "workflow")}} if workflow else {})


def assert_scores(column, expected=EXPECTED):
    np.testing.assert_allclose(np.ravel(column.to_pylist()), np.ravel(expected), atol=1e-5)
