"""The synthetic impressions that the zoo's models learn from. Ids are raw: text, or integers with gaps."""

import numpy as np
import pandas as pd

USERS = 60
ITEMS = 80
LONGEST_HISTORY = 8
# Training sees neither of these. The user's id lies between two known ones.
UNKNOWN_USER = 5003
UNKNOWN_ITEM = "sku-new"
_WORDS = ["amber", "harbor", "winter", "garden", "signal", "paper", "last", "silent", "road", "moon"]


def users() -> pd.DataFrame:
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "user_id": 5000 + 11 * rng.permutation(USERS),
            "gender": rng.choice(["F", "M"], USERS),
            "job": rng.choice(["baker", "clerk", "nurse", "pilot", "tutor"], USERS),
            "age": rng.integers(18, 70, USERS).astype(float),
        }
    )


def items() -> pd.DataFrame:
    rng = np.random.default_rng(2)
    return pd.DataFrame(
        {
            "item_id": [f"sku-{number}" for number in rng.choice(1000, ITEMS, replace=False)],
            "title": [" ".join(rng.choice(_WORDS, rng.integers(1, 4))).title() for _ in range(ITEMS)],
            "genre": rng.choice(["crime", "family", "music", "travel"], ITEMS),
        }
    )


def impressions(count: int = 1200, seed: int = 0) -> pd.DataFrame:
    """Returns rows of a user, an item, `price`, `timestamp`, `history` and the targets `label`, `buy` and `rating`.

    Every seed has the same users and items, and the first 80 rows hold them all.
    """
    rng = np.random.default_rng(seed)
    user_numbers = np.concatenate([rng.permutation(USERS) for _ in range(count // USERS + 1)])[:count]
    item_numbers = np.concatenate([rng.permutation(ITEMS) for _ in range(count // ITEMS + 1)])[:count]
    catalog = items()
    rows = users().iloc[user_numbers].reset_index(drop=True).join(catalog.iloc[item_numbers].reset_index(drop=True))
    rows["price"] = rng.uniform(1, 40, count).round(2)
    rows["timestamp"] = 1_600_000_000 + rng.integers(0, 10**7, count)
    lengths = rng.integers(1, LONGEST_HISTORY + 1, count)
    rows["history"] = [rng.choice(catalog["item_id"], length, replace=False).tolist() for length in lengths]
    suits = user_numbers % 3 == item_numbers % 3
    appeal = 2 * suits + (rows["genre"] == "music") - (rows["job"] == "pilot") * 1.0 - rows["price"] / 25
    chance = 1 / (1 + np.exp(-appeal))
    rows["label"] = (rng.random(count) < chance).astype("int64")
    rows["buy"] = rows["label"] * rng.integers(0, 2, count)
    rows["rating"] = rng.binomial(4, chance).astype("float32") + 1
    return rows


def unseen(count: int = 100) -> pd.DataFrame:
    """Returns impressions that neither training nor `export` is given."""
    return impressions(count, seed=99)
