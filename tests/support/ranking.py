"""The rules of ranking, in plain pandas."""

from collections import Counter

import pandas as pd


def walk(rows, k, caps):
    """The labels of the winners. `rows` are in the order that settles ties."""
    taken, shares = [], Counter()
    for label, row in rows.dropna(subset="score").sort_values("score", ascending=False, kind="stable").iterrows():
        cells = [(name, row[name]) for name in caps if not pd.isna(row[name])]
        if len(taken) < k and all(shares[cell] < caps[cell[0]] for cell in cells):
            shares.update(cells)
            taken.append(label)
    return taken
