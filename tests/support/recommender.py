"""A small random cinema, random specs for it, and what each spec means in plain pandas."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd

from tests.support.retrieval import onnx_model

ITEMS, USERS, WIDTH = 40, 7, 3
GENRES = list("abcde")


def _dot(left, right):
    return float(np.dot(left, right)) if len(left) and len(right) else np.nan


def _cosine(left, right):
    lengths = np.linalg.norm(np.float64(left)) * np.linalg.norm(np.float64(right))
    return _dot(left, right) / lengths if lengths else _dot(left, right)


def _distinct(values):
    return {value for value in values if not pd.isna(value)}


def _jaccard(left, right):
    return len(_distinct(left) & _distinct(right)) / max(len(_distinct(left) | _distinct(right)), 1)


# By name: the spec's expression, and the same for one pair of a user and an item.
FEATURES = {
    "dear": ("price > 3", lambda pair: pair.price > 3),
    "allowance": ("budget + mood", lambda pair: pair.budget + pair.mood),
    "change": ("allowance - price", lambda pair: pair.allowance - pair.price),
    "main_genre": ("genres[0]", lambda pair: pair.genres[0] if pair.genres else None),
    "shared": (
        "overlap(genres, watched_genres)",
        lambda pair: len(_distinct(pair.genres) & _distinct(pair.watched_genres)),
    ),
    "alike": ("floor(jaccard(genres, wanted) * 4)", lambda pair: np.floor(_jaccard(pair.genres, pair.wanted) * 4)),
    "affinity": ("dot(user_vec, item_vec)", lambda pair: _dot(pair.user_vec, pair.item_vec)),
    "aligned": ("cosine(user_vec, item_vec) > 0.31", lambda pair: _cosine(pair.user_vec, pair.item_vec) > 0.31),
    "repeats": (
        "list_count(watched_brand, brand)",
        lambda pair: sum(brand == pair.brand for brand in pair.watched_brand),
    ),
    "watched_at": (
        "list_index(history, item)",
        lambda pair: pair.history.index(pair.item) if pair.item in pair.history else np.nan,
    ),
}
USER_CONDITIONS = {
    "known(user)": lambda pairs: pairs["known"],
    "not known(user)": lambda pairs: ~pairs["known"],
    "allowance > 2": lambda pairs: pairs["allowance"] > 2,
}
CONDITIONS = {
    "views < 8": lambda pairs: pairs["views"] < 8,
    "not dear": lambda pairs: ~pairs["dear"],
    "change >= 0 and views > 0": lambda pairs: (pairs["change"] >= 0) & (pairs["views"] > 0),
    "shared > 0 or len(history) < 4": lambda pairs: (pairs["shared"] > 0) | (pairs["history"].map(len) < 4),
    "'a' not in genres": lambda pairs: ~pairs["genres"].map(lambda genres: "a" in genres),
}
TERMS = {
    "price": lambda pairs: pairs["price"],
    "shared": lambda pairs: pairs["shared"],
    "alike": lambda pairs: pairs["alike"],
    "repeats": lambda pairs: pairs["repeats"],
    "liking.fillna(0)": lambda pairs: pairs["liking"].fillna(0),
    "affinity.fillna(1)": lambda pairs: pairs["affinity"].fillna(1),
    "aligned * 2": lambda pairs: pairs["aligned"] * 2,
    "watched_at.fillna(-1)": lambda pairs: pairs["watched_at"].fillna(-1),
    "change.fillna(0)": lambda pairs: pairs["change"].fillna(0),
}


class Cinema:
    """All its numbers are small integers, so that there are many ties and no sum is rounded."""

    def __init__(self, folder, rng, text_ids):
        def holes(values):
            return pd.Series(values).mask(rng.random(len(values)) < 0.15)

        def lists(rows, choices, longest):
            return [
                [choices[at] for at in rng.integers(0, len(choices), size)] for size in rng.integers(0, longest, rows)
            ]

        def vectors(rows):
            return [rng.integers(-2, 3, WIDTH * (rng.random() > 0.15)).astype(np.float32) for _ in range(rows)]

        ids = [f"film-é{number}" if text_ids else int(number) * 2**40 for number in rng.permutation(ITEMS + 5)]
        self.items = pd.DataFrame(
            {
                "item": ids[:ITEMS],
                "brand": holes(rng.choice(list("xyzw"), ITEMS)),
                "price": holes(rng.integers(1, 6, ITEMS).astype(float)),
                "views": holes(rng.integers(0, 12, ITEMS)).astype("Int64"),
                "genres": lists(ITEMS, GENRES, 4),
                "item_vec": vectors(ITEMS),
            }
        )
        self.users = pd.DataFrame(
            {
                "user": range(USERS),
                "budget": holes(rng.integers(1, 6, USERS).astype(float)),
                "history": lists(USERS, ids, 12),
                "user_vec": vectors(USERS),
            }
        )
        tastes = pd.MultiIndex.from_product([range(USERS), GENRES], names=["user", "main_genre"]).to_frame(index=False)
        self.tastes = tastes.assign(liking=rng.integers(1, 5, len(tastes)).astype(float)).sample(
            frac=0.6, random_state=0
        )
        neighbors = pd.DataFrame({"item": lists(1, ids, 2)[0] + ids * 4}).assign(
            neighbor=lambda rows: [ids[at] for at in rng.integers(0, len(ids), len(rows))]
        )
        self.neighbors = neighbors.drop_duplicates().assign(score=lambda rows: rng.integers(-1, 4, len(rows)))
        self.sent = pd.DataFrame(
            {
                "user": [*range(USERS), USERS + 1, 0],
                "mood": rng.integers(-1, 3, USERS + 2).astype(np.float32),
                "basket": lists(USERS + 2, ids, 5),
                "offers": lists(USERS + 2, ids, 9),
                "wanted": lists(USERS + 2, GENRES, 4),
            }
        )
        self.items.rename(columns={"item": "filmId"}).to_parquet(folder / "items.parquet")
        self.items[self.items["item_vec"].map(len) > 0][["item", "item_vec"]][::-1].to_parquet(
            folder / "vectors.parquet"
        )
        for name in ("users", "tastes", "neighbors", "sent"):
            getattr(self, name).to_parquet(folder / f"{name}.parquet", index=False)
        self.folder = folder

    def spec(self, sources, top_k=None, **retrieve):
        items = {"path": "items.parquet", "key": "item", "rename": {"filmId": "item"}}
        return {
            "name": "cinema",
            "sample": "sent.parquet",
            "tables": {
                "users": {"path": "users.parquet", "key": "user"},
                "items": items,
                "watched": items | {"by": "history", "prefix": "watched_"},
                "tastes": {"path": "tastes.parquet", "key": ["user", "main_genre"]},
            },
            "features": {name: text for name, (text, _) in FEATURES.items()},
            "retrieve": {"item": "item", "sources": sources, **retrieve},
            "top_k": {"k": 6, "over": "candidates", **(top_k or {})},
        }

    def random_spec(self, rng):
        def pick(choices):
            return list(choices)[rng.integers(len(choices))]

        def some(choices, share):
            return [
                choice for choice in (list(choices)[at] for at in rng.permutation(len(choices))) if rng.random() < share
            ]

        def searched():
            return {"embeddings": pick(["vectors.parquet", {"column": "item_vec"}]), "metric": pick(["dot", "l2"])}

        kinds = {
            "als": {"query": "user_vec", **searched()},
            "similar": {"like": "history", **searched()},
            "together": {"like": "basket", "neighbors": "neighbors.parquet"},
            "popular": {"sort": "views"},
            "cheap": {"sort": "-price"},
            "offered": {"column": "offers"},
        }
        sources = {name: kinds[name] | {"k": int(rng.integers(1, 12))} for name in some(kinds, 0.6) or ["als"]}
        for name, source in sources.items():
            if rng.random() < 0.2:
                source["when"] = pick(USER_CONDITIONS)
            if rng.random() < 0.35:
                source["where"] = pick([*CONDITIONS, f"{name}_rank > 1"])
        first = next(iter(sources))
        retrieve = {"exclude": some(["history", "basket"], 0.4)}
        conditions = some([pick(CONDITIONS), f"{first}_rank.fillna(0) != 2"], 0.4)

        k = int(rng.integers(1, 10))
        positions = (rng.permutation(k) + 1).tolist()
        pinned = some(sources, 0.3)[: (k + 1) // 2]
        top_k = {
            "k": k,
            "max_per": {name: int(rng.integers(1, 4)) for name in some(["brand", "genres"], 0.35)},
            "pin": {name: positions[2 * at : 2 * at + rng.integers(1, 3)] for at, name in enumerate(pinned)},
            "fallback": some(sources, 0.3),
        }
        ranks = [f"{name}_rank.fillna(0)" for name in some(sources, 0.4)]
        has_ranker = rng.random() < 0.5
        competing = [name for name in sources if name not in (*pinned, *top_k["fallback"], "offered")]
        if len(competing) > 1 or rng.random() < 0.6 or has_ranker:
            top_k["score"] = " + ".join([*ranks, *some(TERMS, 0.3), "appeal" if has_ranker else "mood"])
            if rng.random() < 0.4:
                retrieve["shortlist"] = {
                    "k": int(rng.integers(1, 9)),
                    "score": " + ".join(some(TERMS, 0.3) or ["price"]),
                }
        if has_ranker and rng.random() < 0.3:
            conditions.append("appeal != 0")
        if conditions:
            retrieve["where"] = " and ".join(f"({condition})" for condition in conditions)
        keep = [f"{first}_rank", *some(["change", "genres", "shared", "dear"], 0.4), *["appeal"] * has_ranker]
        spec = self.spec(sources, top_k, **retrieve) | {"keep": keep, "serving": {"fuse": bool(rng.random() < 0.7)}}
        if has_ranker:
            signature = f"(float[rows] {first}_rank, float[rows] shared, float[rows] mood) => (float[rows] appeal)"
            body = f"is_null = IsNaN({first}_rank) rank = Where(is_null, mood, {first}_rank) appeal = Sub(shared, rank)"
            spec["model"] = onnx_model(self.folder, "ranker", signature, body)
        return spec

    def pairs(self, number):
        """One user with every item, in the catalogue's order, and all the features."""
        user = self.sent[number : number + 1].merge(self.users, "left").iloc[0].to_dict()
        user |= {name: [] for name in ("history", "user_vec") if isinstance(user[name], float)}
        watched = self.items.set_index("item").reindex(user["history"])
        user["watched_brand"] = watched["brand"].dropna().tolist()
        user["watched_genres"] = [genre for genres in watched["genres"].dropna() for genre in genres]
        user["known"] = user["user"] < USERS
        pairs = self.items.astype({"views": float}).assign(**{name: [value] * ITEMS for name, value in user.items()})
        rows = [SimpleNamespace(**row) for row in pairs.to_dict("records")]
        for name, (_, compute) in FEATURES.items():
            for row in rows:
                setattr(row, name, compute(row))
        pairs = pd.DataFrame(map(vars, rows))
        return pairs.merge(self.tastes, "left", on=["user", "main_genre"])


def _holds(condition, pairs):
    if condition in CONDITIONS or condition in USER_CONDITIONS:
        return (CONDITIONS | USER_CONDITIONS)[condition](pairs)
    return pairs.eval(condition, engine="python")


def _sum(score, pairs):
    terms = score.split(" + ")
    return sum(
        (TERMS[term](pairs) if term in TERMS else pairs.eval(term, engine="python")).astype(float) for term in terms
    )


def _similarities(cinema, pairs, source):
    """A value for each item that the source could propose, which is larger for those that it prefers."""
    user = pairs.iloc[0]
    if "column" in source:
        listed = list(dict.fromkeys(user[source["column"]]))
        return -pairs["item"].map({item: position for position, item in enumerate(listed)}).dropna()
    if "sort" in source:
        return pairs.eval(source["sort"], engine="python").dropna()
    is_liked = pairs["item"].isin(user[source["like"]] if "like" in source else [])
    if "neighbors" in source:
        rows = cinema.neighbors[cinema.neighbors["item"].isin(pairs["item"][is_liked])]
        return pairs["item"].map(rows.groupby("neighbor")["score"].sum())[~is_liked].dropna()
    vectors = pairs["item_vec"][pairs["item_vec"].map(len) > 0]
    liked = vectors[is_liked].tolist()
    query = np.float64(
        user["user_vec"] if "query" in source else np.float32(np.mean(np.float64(liked), 0)) if liked else []
    )
    if not len(query) or (source["metric"] == "dot" and not query.any()):
        return pd.Series([], dtype=float)
    measure = (
        (lambda vector: query @ vector)
        if source["metric"] == "dot"
        else (lambda vector: -((query - vector) ** 2).sum())
    )
    return vectors[~is_liked].map(measure).astype(np.float32)


def _pins(pairs, pins):
    """By label, the position of each pinned item."""
    pinned = {}
    for name, positions in pins.items():
        free = [label for label in pairs[f"{name}_rank"].dropna().sort_values().index if label not in pinned]
        pinned.update(zip(free, sorted(positions), strict=False))
    return pinned


def recommend(cinema, spec, number):
    """Returns one user's result, in order, and the fate of every item of the catalogue."""
    retrieve, top_k = spec["retrieve"], spec["top_k"]
    sources, pins, fallbacks = retrieve["sources"], top_k.get("pin", {}), top_k.get("fallback", [])
    pairs = cinema.pairs(number)
    fates = pd.Series("not_retrieved", pairs.index)

    def keep_only(mask, fate):
        fates[pairs.index[~mask]] = fate
        return pairs[mask]

    conditions = retrieve["where"][1:-1].split(") and (") if "where" in retrieve else []
    is_excluded = pairs["item"].isin([item for name in retrieve.get("exclude", ()) for item in pairs[name][0]])
    passes = np.all(
        [pairs["item"].notna(), *(_holds(part, pairs) for part in conditions if part in CONDITIONS)], axis=0
    )
    fates[~passes] = "filtered"
    fates[is_excluded] = "excluded"
    for name, source in sources.items():
        where = source.get("where")
        eligible = passes & ~is_excluded
        for condition in filter(None, [source.get("when"), where if where in CONDITIONS else None]):
            eligible &= _holds(condition, pairs)
        best = _similarities(cinema, pairs, source)
        best = best[eligible[best.index]].sort_values(ascending=False, kind="stable")[: source["k"]]
        pairs[f"{name}_rank"] = pd.Series(np.arange(len(best)) + 1.0, best.index)
        pairs[f"{name}_similarity"] = best.astype(float)
        if where and where not in CONDITIONS:
            pairs.loc[~_holds(where, pairs), [f"{name}_rank", f"{name}_similarity"]] = np.nan
    pairs = pairs[pairs[[f"{name}_rank" for name in sources]].notna().any(axis=1)]
    for part in conditions:
        if "_rank" in part:
            pairs = keep_only(_holds(part, pairs), "filtered")

    if shortlist := retrieve.get("shortlist"):
        may_rank = pairs[[f"{name}_rank" for name in sources if name not in fallbacks]].notna().any(axis=1)
        scores = _sum(shortlist["score"], pairs)[may_rank & ~pairs.index.isin(_pins(pairs, pins))]
        best = scores.dropna().sort_values(ascending=False, kind="stable")[: shortlist["k"]]
        is_fallback = pairs[[f"{name}_rank" for name in fallbacks]].notna().any(axis=1)
        pairs = keep_only(pairs.index.isin([*best.index, *_pins(pairs, pins)]) | is_fallback, "not_shortlisted")
    if spec.get("model"):
        pairs = pairs.assign(appeal=pairs["shared"] - pairs[f"{next(iter(sources))}_rank"].fillna(pairs["mood"]))
    if "appeal != 0" in conditions:
        pairs = keep_only(pairs["appeal"] != 0, "filtered")

    if "score" in top_k:
        pairs = pairs.assign(score=_sum(top_k["score"], pairs))
    else:
        ranking = [name for name in sources if name not in (*pins, *fallbacks) and "column" not in sources[name]]
        fallbacks = [*fallbacks, *(name for name in sources if "column" in sources[name] and name not in pins)]
        pairs = pairs.assign(score=pairs[f"{ranking[0]}_similarity"] if ranking else np.nan)
    pinned = _pins(pairs, pins)
    competes = pairs[[f"{name}_rank" for name in sources if name not in fallbacks]].notna().any(axis=1)
    order = [
        *sorted(pinned, key=pinned.get),
        *pairs["score"][competes].dropna().sort_values(ascending=False, kind="stable").index,
        *(label for name in fallbacks for label in pairs[f"{name}_rank"].dropna().sort_values().index),
    ]
    fates[pairs.index] = "no_score"
    caps, shares, taken = top_k.get("max_per", {}), Counter(), []
    for label in dict.fromkeys(order):
        cells = [(name, value) for name in caps for value in _distinct(np.ravel(pairs[name][label]).tolist())]
        if len(taken) == top_k["k"]:
            fates[label] = "outranked"
        elif any(shares[cell] >= caps[cell[0]] for cell in cells):
            fates[label] = "capped"
        else:
            fates[label] = "returned"
            shares.update(cells)
            taken.append(label)
    result = [label for label in taken if label not in pinned]
    for label in taken:
        if label in pinned:
            result.insert(pinned[label] - 1, label)
    return pairs.loc[result], dict(zip(cinema.items["item"], fates, strict=True))
