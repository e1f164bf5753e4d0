"""A synthetic recommender with three sources, five crosses and a LightGBM ranker, and the same in pandas."""

from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd

from gen_ensemble.data.columns import Array

USERS, WIDTH, NEIGHBORS = 10_000, 64, 20
PER_SOURCE, TREES, K = 100, 300, 10
CROSSES = {
    "affinity": "dot(user_vec, item_vec)",
    "shared_genres": "overlap(genres, watched_genres)",
    "shared_tags": "jaccard(tags, watched_tags)",
    "brand_repeats": "list_count(watched_brand, brand)",
    "brand_position": "list_index(watched_brand, brand)",
}
FEATURES = [*CROSSES, "als_similarity", "together_similarity", "popular_rank", "views", "age"]
RANKER = {"framework": "lightgbm", "path": "ranker.txt"}
SPEC = {
    "name": "cinema",
    "tables": {
        "users": {"path": "users.parquet", "key": "user_id"},
        "items": {"path": "items.parquet", "key": "item_id"},
        "watched": {"path": "items.parquet", "key": "item_id", "by": "history", "prefix": "watched_"},
    },
    "inputs": {"history": {"dtype": "int64", "list": True}},
    "retrieve": {
        "item": "item_id",
        "sources": {
            "als": {"query": "user_vec", "embeddings": {"column": "item_vec"}, "k": PER_SOURCE},
            "together": {"like": "history", "neighbors": "neighbors.parquet", "k": PER_SOURCE},
            "popular": {"sort": "views", "k": PER_SOURCE},
        },
        "exclude": ["history"],
    },
    "features": CROSSES,
    "model": RANKER,
    "top_k": {"k": K, "over": "candidates"},
}


def request_tensors(user: int, history: Array) -> dict[str, Array]:
    return {
        "user_id": np.array([[user]]),
        "history__values": history,
        "history__offsets": np.array([0, len(history)], np.int32),
    }


class Cinema:
    """Writes the files that `SPEC` names. Ids are row numbers."""

    def __init__(self, folder: Path, items: int) -> None:
        rng = np.random.default_rng(0)
        self.vectors = rng.standard_normal((items, WIDTH), np.float32)
        self.items = pd.DataFrame({"item_id": range(items), "item_vec": list(self.vectors)})
        self.items["genres"] = rng.integers(20, size=(items, 3)).astype(str).tolist()
        self.items["tags"] = list(rng.integers(500, size=(items, 8)))
        self.items["brand"] = rng.integers(200, size=items).astype(str)
        self.items["views"] = rng.permutation(items)
        self.users = pd.DataFrame({"user_id": range(USERS), "age": rng.integers(18, 80, USERS)})
        self.users["user_vec"] = list(rng.standard_normal((USERS, WIDTH), np.float32))
        self.neighbors = pd.DataFrame({"item_id": np.repeat(range(items), NEIGHBORS)})
        # An item's neighbours are distinct, and their scores add up without rounding.
        steps = rng.integers(1, items // NEIGHBORS, size=(items, NEIGHBORS)).cumsum(axis=1)
        self.neighbors["neighbor"] = (self.neighbors["item_id"] + steps.ravel()) % items
        self.neighbors["score"] = rng.integers(1, 1024, items * NEIGHBORS) / 1024
        for name in ("items", "users", "neighbors"):
            getattr(self, name).to_parquet(folder / f"{name}.parquet")

        # The labels depend on every feature, so that the trees read them all.
        rows = pd.concat(self.candidates(*visit) for visit in self.visits(20, length=20, seed=1))
        labels = rows.rank(pct=True).fillna(0).sum(axis=1) + rng.normal(scale=0.3, size=len(rows))
        self.ranker = lightgbm.train({"num_threads": 1, "verbose": -1}, lightgbm.Dataset(rows, labels), TREES)
        self.ranker.save_model(folder / RANKER["path"])

    def visits(self, count: int, length: int, seed: int = 2) -> list[tuple[int, Array]]:
        """Users, each with a history of this length."""
        rng = np.random.default_rng(seed)
        return [(rng.integers(USERS), rng.choice(len(self.items), length, replace=False)) for _ in range(count)]

    def candidates(self, user: int, history: Array) -> pd.DataFrame:
        def best(scores: Any) -> pd.Series:
            return scores[~scores.index.isin(history)].nlargest(PER_SOURCE)

        affinity = pd.Series(self.vectors @ self.users["user_vec"][user])
        pairs = self.neighbors[self.neighbors["item_id"].isin(history)]
        sources = {
            "als_similarity": best(affinity),
            "together_similarity": best(pairs.groupby("neighbor")["score"].sum()),
            "popular_rank": best(self.items["views"]).rank(ascending=False),
        }
        rows = pd.DataFrame(sources).sort_index().join(self.items)

        watched = self.items.loc[history]
        genres, tags = (set(watched[name].explode()) for name in ("genres", "tags"))
        brands = watched["brand"].tolist()
        rows["affinity"] = affinity
        rows["shared_genres"] = [len(genres.intersection(own)) for own in rows["genres"]]
        rows["shared_tags"] = [len(tags.intersection(own)) / len(tags.union(own)) for own in rows["tags"]]
        rows["brand_repeats"] = rows["brand"].map(brands.count)
        rows["brand_position"] = rows["brand"].map({brand: brands.index(brand) for brand in brands})
        rows["age"] = self.users["age"][user]
        return rows[FEATURES].astype(float)

    def best_of(self, candidates: pd.DataFrame) -> list[int]:
        return pd.Series(self.ranker.predict(candidates, num_threads=1), candidates.index).nlargest(K).index.tolist()
