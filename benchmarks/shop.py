"""The recommender's artifacts and spec, and the same recommender written with NVTabular, Faiss and PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import nvtabular as nvt
import pandas as pd
import torch
from merlin.dag.ops.subgraph import Subgraph
from torch import Tensor, nn

from benchmarks.search import K
from gen_ensemble.data.columns import Array

USERS, ITEMS, WIDTH, SEEN, BEST, PER_BRAND = 100_000, 100_000, 64, 20, 10, 2
REQUESTS = 64
USER_FEATURES = ("user_id", "country", "segment", "age")
ITEM_FEATURES = ("item_id", "category", "brand", "price")
LIBRARIES = "NVTabular, Faiss and PyTorch"


class Side(nn.Module):
    """Three ids and a number."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.first, self.second, self.third = (nn.Embedding(size, 32) for size in sizes)

    def forward(self, first: Tensor, second: Tensor, third: Tensor, number: Tensor) -> Tensor:
        return torch.cat([self.first(first), self.second(second), self.third(third), number.unsqueeze(1)], 1)


def layers(sides: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(97 * sides, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, outputs))


class QueryTower(nn.Module):
    def __init__(self, user: Side) -> None:
        super().__init__()
        self.user, self.layers = user, layers(1, WIDTH)

    def forward(self, user_id: Tensor, country: Tensor, segment: Tensor, age: Tensor) -> Tensor:
        return self.layers(self.user(user_id, country, segment, age))


class Ranker(nn.Module):
    def __init__(self, user: Side, item: Side) -> None:
        super().__init__()
        self.user, self.item, self.layers = user, item, layers(2, 1)

    def forward(
        self,
        user_id: Tensor,
        country: Tensor,
        segment: Tensor,
        age: Tensor,
        item_id: Tensor,
        category: Tensor,
        brand: Tensor,
        price: Tensor,
    ) -> Tensor:
        both = [self.user(user_id, country, segment, age), self.item(item_id, category, brand, price)]
        return torch.sigmoid(self.layers(torch.cat(both, 1)))


def tensors(frame: pd.DataFrame) -> dict[str, Tensor]:
    return {name: torch.tensor(one.to_numpy("f4" if one.dtype.kind == "f" else "i8")) for name, one in frame.items()}


class Shop:
    """Saves its artifacts, and recommends with the original libraries. The weights are random."""

    def __init__(self, scratch: Path) -> None:
        rng, ops = np.random.default_rng(0), nvt.ops
        torch.manual_seed(0)
        users = pd.DataFrame({"user_id": rng.permutation(USERS) * 7 + 10**6, "age": rng.uniform(18, 80, USERS)})
        users = users.assign(country=rng.integers(50, size=USERS), segment=rng.integers(200, size=USERS))
        items = pd.DataFrame({"item_id": rng.permutation(ITEMS) * 3 + 10**7, "price": rng.lognormal(3, 1, ITEMS)})
        items = items.assign(category=rng.integers(300, size=ITEMS), brand=rng.integers(1000, size=ITEMS))
        items["stock"] = rng.integers(20, size=ITEMS)
        users.to_parquet(scratch / "users.parquet")
        items.to_parquet(scratch / "items.parquet")

        user_ids, item_ids = ["user_id", "country", "segment"], ["item_id", "category", "brand"]
        user = (user_ids >> ops.Categorify(out_path=str(scratch / "user"))) + (["age"] >> ops.Normalize())
        item = item_ids >> ops.Categorify(out_path=str(scratch / "item"))
        item += ["price"] >> ops.LogOp() >> ops.Normalize()
        workflow = nvt.Workflow(Subgraph("user", user) + Subgraph("item", item))
        workflow.fit(nvt.Dataset(users.join(items), cpu=True))
        self.user_workflow, self.item_workflow = map(workflow.get_subworkflow, ("user", "item"))
        encoded = tensors(self.item_workflow.transform(items.copy()))
        workflow.save(str(scratch / "workflow"))

        user_side, item_side = Side([USERS + 3, 53, 203]), Side([ITEMS + 3, 303, 1003])
        self.tower = torch.jit.script(QueryTower(user_side).eval())
        self.ranker = torch.jit.script(Ranker(user_side, item_side).eval())
        self.tower.save(scratch / "tower.pt")
        self.ranker.save(scratch / "ranker.pt")
        vectors = layers(1, WIDTH)(item_side(*(encoded[name] for name in (*item_ids, "price"))))
        vectors = nn.functional.normalize(vectors - vectors.mean(0)).numpy()
        items[["item_id"]].assign(embedding=list(vectors)).to_parquet(scratch / "embeddings.parquet")

        self.users = users.set_index("user_id", drop=False)
        self.items, self.vectors = items[items["stock"] > 0], vectors[items["stock"] > 0]
        self.index = faiss.IndexFlatIP(WIDTH)
        self.index.add(self.vectors)
        # What the last recommendation gave the tower, the index and the ranker.
        self.fed: tuple[Any, ...] = ()

    def recommend(self, user_id: int, seen: Array) -> Array:
        user = tensors(self.user_workflow.transform(self.users.loc[[user_id]].reset_index(drop=True)))
        query = self.tower(**user).numpy()
        found = self.items.iloc[self.index.search(query, K + len(seen))[1][0]]
        found = found[~found["item_id"].isin(seen)][:K].reset_index(drop=True)
        pairs = {name: one.repeat(K) for name, one in user.items()}
        pairs |= tensors(self.item_workflow.transform(found.copy()))
        ranked = found.iloc[np.argsort(-self.ranker(**pairs).numpy().ravel())]
        self.fed = (user, query, pairs)
        return ranked.groupby("brand").head(PER_BRAND)["item_id"].to_numpy()[:BEST]

    def visits(self) -> list[tuple[int, Array]]:
        """Users, each with the items that they have seen. Half of those would have been recommended."""
        rng = np.random.default_rng(1)
        visits = []
        for user in rng.choice(self.users["user_id"], REQUESTS).tolist():
            best = self.recommend(user, np.array([], int))
            others = rng.integers(ITEMS, size=SEEN - BEST) * 3 + 10**7
            visits.append((user, np.append(best, others)))
        return visits


def spec_of(name: str, **serving: Any) -> dict[str, Any]:
    """Without settings, the spec has no `serving` key."""
    tower, ranker = ({"framework": "pytorch", "path": f"{one}.pt", "runtime": "onnx"} for one in ("tower", "ranker"))
    return {
        "name": name,
        "workflow": {"path": "workflow"},
        "tables": {f"{one}s": {"path": f"{one}s.parquet", "key": f"{one}_id"} for one in ("user", "item")},
        "retrieve": {
            "item": "item_id",
            "sources": {"taste": {"model": tower, "embeddings": "embeddings.parquet", "k": K}},
            "exclude": ["seen"],
            "where": "stock > 0",
        },
        "model": ranker,
        "top_k": {"k": BEST, "over": "candidates", "max_per": {"brand": PER_BRAND}},
        **({"serving": serving} if serving else {}),
    }


def request_tensors(user_id: int, seen: Array) -> dict[str, Array]:
    offsets = np.array([0, len(seen)], np.int32)
    return {"user_id": np.array([[user_id]]), "seen__values": seen, "seen__offsets": offsets}
