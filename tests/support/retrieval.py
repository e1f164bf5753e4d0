"""A small random shop with its ONNX models, and the rules of retrieval in plain pandas."""

import numpy as np
import onnx
import pandas as pd
from onnx import parser

WIDTH, ITEMS, USERS = 3, 60, 9


def onnx_model(folder, name, signature, body):
    onnx.save(
        parser.parse_model(f'<ir_version: 9, opset_import: ["": 21]> model {signature} {{ {body} }}'),
        folder / f"{name}.onnx",
    )
    return {"framework": "onnx", "path": f"{name}.onnx"}


def save_sum(folder, *names):
    """A model that adds up its float32 inputs. Returns its section of a spec."""
    inputs = ", ".join(f"float[n, 1] {name}" for name in names)
    return onnx_model(folder, names[0], f"({inputs}) => (float[n, 1] total)", f"total = Sum({', '.join(names)})")


def tower(folder, name="tower", column="taste", rows="rows"):
    return onnx_model(
        folder,
        name,
        f"(float[{rows}, {WIDTH}] {column}) => (float[{rows}, {WIDTH}] vector)",
        f"vector = Identity({column})",
    )


def ranker(folder, rows="rows"):
    return onnx_model(
        folder,
        "ranker",
        f"(float[{rows}] mood, float[rows] price) => (float[rows] appeal)",
        "appeal = Mul(mood, price)",
    )


class Shop:
    def __init__(self, folder, rng, text_ids=True):
        def holes(values):
            return pd.Series(values).mask(rng.random(len(values)) < 0.15)

        def lists(rows, longest):
            return [[ids[at] for at in rng.integers(0, len(ids), size)] for size in rng.integers(0, longest, rows)]

        ids = [f"sku-é{n}" if text_ids else int(n) * 2**40 for n in rng.permutation(ITEMS + 8)]
        self.items = pd.DataFrame(
            {
                "item": ids[:ITEMS],
                "brand": holes(rng.integers(0, 7, ITEMS)).astype("Int64"),
                "shelf": holes(rng.choice(list("abc"), ITEMS)),
                "price": holes(rng.integers(1, 6, ITEMS).astype(np.float32)),
                "look": list(rng.integers(-2, 3, (ITEMS, WIDTH)).astype(np.float32)),
            }
        )
        self.brands = pd.DataFrame({"brand": range(6), "rating": rng.integers(1, 6, 6).astype(float)})
        self.users = pd.DataFrame(
            {"user": range(USERS), "budget": holes(rng.integers(1, 6, USERS).astype(float)), "owned": lists(USERS, 30)}
        )
        self.embedded = pd.DataFrame(
            {"item": ids[4:], "vector": list(rng.integers(-2, 3, (ITEMS + 4, WIDTH)).astype(np.float32))}
        ).sample(frac=1, random_state=0)
        self.sent = pd.DataFrame(
            {
                "user": rng.integers(0, USERS + 2, 14),
                "taste": list(rng.integers(-2, 3, (14, WIDTH)).astype(np.float32)),
                "mood": rng.integers(-1, 3, 14).astype(np.float32),
                "wish": holes(rng.choice(list("abz"), 14)),
                "seen": lists(14, 25),
                "offers": lists(14, 12),
            }
        )
        self.sent.at[3, "taste"] = np.full(WIDTH, np.nan, np.float32)
        for name in ("items", "brands", "users", "embedded"):
            getattr(self, name).to_parquet(folder / f"{name}.parquet")
        self.folder, self.id_type = folder, "string" if text_ids else "int64"

    def spec(self, sources=None, top_k=None, **retrieve):
        sources = sources or {"near": {"model": tower(self.folder), "embeddings": "embedded.parquet", "k": 5}}
        kinds = {"wish": {"dtype": "string"}, "seen": {"dtype": self.id_type, "list": True}}
        return {
            "name": "shop",
            "tables": {name: {"path": f"{name}.parquet", "key": name[:-1]} for name in ("users", "items", "brands")},
            "inputs": {name: kind for name, kind in kinds.items() if name in retrieve.get("where", "")},
            "retrieve": {"item": "item", "sources": sources, **retrieve},
            "top_k": {"k": 4, "over": "candidates", **(top_k or {})},
        }

    def pairs(self, number):
        """One user with every item, in the catalogue's order."""
        user = self.sent[number : number + 1].merge(self.users, "left")
        pairs = (
            self.items.merge(self.brands.astype({"brand": "Int64"}), "left")
            .merge(self.embedded, "left")
            .merge(user, "cross")
        )
        return pairs, {name: value if isinstance(value, list) else [] for name, value in user.iloc[0].items()}


CONDITIONS = {
    "price > 1": lambda pairs: pairs["price"] > 1,
    "rating >= 2 and price <= budget": lambda pairs: (pairs["rating"] >= 2) & (pairs["price"] <= pairs["budget"]),
    "(shelf == wish) | (price * 2 > budget + rating)": lambda pairs: (
        (pairs["shelf"] == pairs["wish"]) | (pairs["price"] * 2 > pairs["budget"] + pairs["rating"])
    ),
    "budget > 2": lambda pairs: pairs["budget"] > 2,
    "item not in seen and 2 in look": lambda pairs: pairs.apply(
        lambda one: one["item"] not in one["seen"] and 2 in one["look"], axis=1
    ),
    "budget in look": lambda pairs: pairs.apply(lambda one: one["budget"] in one["look"], axis=1),
    "": lambda pairs: pairs["item"].notna(),
}
SIMILARITY = {"dot": lambda query, vector: query @ vector, "l2": lambda query, vector: -((query - vector) ** 2).sum()}


def proposed(pairs, lists, source):
    if "column" in source:
        wanted = [item for item in dict.fromkeys(lists[source["column"]]) if item in set(pairs["item"])]
        return pd.Series(np.nan, pairs.index[pairs["item"].isin(wanted[: source["k"]])])
    if source["metric"] == "dot" and not any(taste.any() for taste in pairs["taste"]):
        return pd.Series([], dtype=float)
    vectors = pairs["look" if "item_model" in source else "vector"].dropna()
    similarity = pd.Series(
        [SIMILARITY[source["metric"]](pairs["taste"][at], one) for at, one in vectors.items()], vectors.index, float
    )
    return similarity.dropna().sort_values(ascending=False, kind="stable")[: source["k"]]
