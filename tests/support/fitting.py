"""Fitting workflows with the real NVTabular."""

import contextlib
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import dask
    import nvtabular as nvt

dask.config.set(scheduler="synchronous")
CITIES = np.array(["oslo", "Oslo", "東京", "", "são paulo", "lima", "a b", "kyiv", "rome", "quito"], object)


def events(seed, rows=120, spread=1.0):
    """A column of each kind. A larger `spread` brings keys and values that a smaller one lacks."""
    rng = np.random.default_rng(seed)

    def ids(count):
        return rng.integers(0, int(count * spread), rows)

    def with_nulls(values, null=np.nan):
        return np.where(rng.random(rows) < 0.12, null, values)

    def lists(make):
        return [make(length) for length in rng.integers(1, 7, rows)]

    return pd.DataFrame(
        {
            "session": 2**53 + ids(20),
            "item": 2**62 - 3 * ids(25),
            "shop": ids(8).astype(np.int32),
            "tiny": (ids(60) - 30).astype(np.int8),
            "zone": with_nulls(ids(6).astype(float)),
            "city": with_nulls(CITIES[ids(6)], None),
            "dest": CITIES[ids(6)],
            "flag": rng.random(rows) < 0.5,
            "when": pd.Timestamp("2024-02-27") + pd.to_timedelta(rng.permutation(rows) * 7001, "s"),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(ids(5), "D"),
            "order": rng.permutation(rows) + 3_000_000_000,
            "price": with_nulls(rng.lognormal(1, spread, rows)).astype(np.float32),
            "score": with_nulls(rng.normal(0, 3 * spread, rows)),
            "clicks": ids(40) - 3,
            "label": rng.integers(0, 2, rows),
            "history": lists(lambda length: rng.integers(0, int(12 * spread), length)),
            "dwell": lists(lambda length: rng.random(length).astype(np.float32)),
        }
    )


def fit(folder, output, training):
    """Saves the workflow as `folder/workflow`."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        workflow = nvt.Workflow(output).fit(nvt.Dataset(training.copy(), cpu=True))
        workflow.transform(training.copy())
        workflow.save(str(folder / "workflow"))
    return workflow


def transform(workflow, rows):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        frame = workflow.transform(rows.copy())
    return pa.table({name: pa.array(frame[name], from_pandas=True) for name in workflow.output_schema.column_names})
