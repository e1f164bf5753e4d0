"""Trees from a DataFrame of raw columns, against each library's own predict: one thread each, in CPU time."""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import xgboost

import gen_ensemble
from benchmarks.common import Figure, build

TREES, DEPTH, NUMBERS = 500, 8, 18
# By rows: the target, and how many calls are timed.
SIZES = {1: (1, 200), 100: (1, 60), 10_000: (1.2, 7)}


def shoppers(rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(rows, NUMBERS))
    codes = {"country": rng.integers(0, 12, rows), "device": rng.integers(0, 3, rows)}
    signal = np.sin(numbers).sum(1) / 2 + numbers[:, 0] * numbers[:, 1] + codes["country"] % 3 - codes["device"]
    frame = pd.DataFrame(np.where(rng.random(numbers.shape) < 0.05, np.nan, numbers)).add_prefix("n")
    for name, own in codes.items():
        frame[name] = pd.Categorical.from_codes(own, [f"{name} {code}" for code in range(12)])
    return frame, signal + rng.normal(size=rows) > 0


def milliseconds(
    actions: list[Callable[[pd.DataFrame], object]], rows: pd.DataFrame, size: int, calls: int
) -> np.ndarray:
    """Medians. They take turns, and each turn has new rows."""
    times = np.zeros((calls + 1, len(actions)))
    for call, number in np.ndindex(times.shape):
        part = rows[(start := call * size % len(rows)) : start + size]
        began = time.process_time()
        actions[number](part)
        times[call, number] = time.process_time() - began
    return np.median(times[1:], axis=0) * 1e3


def run(scratch: Path) -> Iterator[Figure]:
    (frame, clicked), rows, figures = shoppers(30_000, 0), shoppers(20_000, 1)[0], []
    first = xgboost.XGBClassifier(n_estimators=TREES, max_depth=DEPTH, learning_rate=0.05, enable_categorical=True)
    second = lightgbm.LGBMClassifier(
        n_estimators=TREES, max_depth=DEPTH, num_leaves=2**DEPTH, learning_rate=0.05, verbose=-1
    )
    boosted, light = first.fit(frame, clicked).get_booster(), second.fit(frame, clicked).booster_
    boosted.set_param("nthread", 1)
    for library, booster, name, theirs in (
        ("xgboost", boosted, "model.json", boosted.inplace_predict),
        ("lightgbm", light, "model.txt", lambda part: light.predict(part, num_threads=1)),
    ):
        (folder := scratch / library).mkdir()
        booster.save_model(folder / name)
        spec = {"name": "trees", "model": {"framework": library, "path": name}, "serving": {"model": {"threads": 1}}}
        ours = gen_ensemble.load(build(spec, folder)).predict
        if not np.allclose(ours(rows[:500])["prediction"], theirs(rows[:500]), atol=1e-5, rtol=0):
            sys.exit("wrong predictions")
        for size, (target, calls) in SIZES.items():
            mine, other = milliseconds([ours, theirs], rows, size, calls)
            print(f"{library}, {size:,} rows: {mine:.2f} ms, and the library {other:.2f} ms.")
            figures.append(Figure(f"{library}, {size:,} rows: times the library", mine / other, at_most=target))
    print()
    yield from figures
