"""The quick-start example under default settings, which fuse it, against the floor plus the model's own compute."""

import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
import yaml

import gen_ensemble
from benchmarks import report
from benchmarks.common import ROOT, Figure, build, median_seconds
from benchmarks.contenders import add_floor, add_ours
from benchmarks.criteo import Columns
from benchmarks.load import Connection, measure
from gen_ensemble.runtime.server import Server

EXAMPLE = ROOT / "examples" / "criteo"


def example_spec(name: str, **serving: Any) -> dict[str, Any]:
    """The root spec, with the given `serving` settings in place of its own."""
    spec = yaml.safe_load((ROOT / "spec.yaml").read_text())
    for section in ("workflow", "model"):
        spec[section]["path"] = str(ROOT / spec[section]["path"])
    return spec | {"name": name, "output": None, "serving": serving}


def example_rows(chosen: np.ndarray) -> Columns:
    frame = pd.read_parquet(EXAMPLE / "rows.parquet").drop(columns="label").iloc[chosen]
    return {
        name: frame[name].to_numpy(float if name[0] == "I" else np.int32, na_value=np.nan if name[0] == "I" else 0)
        for name in frame
    }


def run(scratch: Path) -> Iterator[Figure]:
    repository, rng = scratch / "models", np.random.default_rng(0)
    choices = [rng.permutation(200)[:64] for _ in range(32)]
    samples, expected = list(map(example_rows, choices)), np.load(EXAMPLE / "expected_scores.npy")
    apart = build(example_spec("apart", fuse=False), scratch)
    traced = gen_ensemble.load(apart).ensemble.trace({name: one[:, None] for name, one in samples[0].items()})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(apart / "apart/1/model.onnx", options)
    fed = {name: traced[f"to_model:{name}"] for name in ("dense", "keys")}
    (compute,) = median_seconds(lambda: session.run(None, fed), repeats=500)

    fused = add_ours(repository, example_spec("fused"), scratch, "default")
    steps = add_ours(repository, example_spec("steps", fuse=False), scratch, "three steps")
    floor = add_floor(repository, like=fused)
    with Server(repository) as server, closing(Connection(server.http)) as connection:
        for contender in (fused, steps):
            scores = connection.infer(contender.request(samples[0]))["scores"][0]
            if not np.allclose(scores, np.sort(expected[choices[0]])[::-1][:10], atol=1e-5):
                sys.exit(f"{contender.label} gives wrong scores")
        latencies = measure(connection, {c.label: [c.request(s) for s in samples] for c in (fused, steps, floor)}, 12)
    print(
        report.table({64: latencies}, baseline=floor.label), f"The model alone: {compute * 1e3:.2f} ms.\n", sep="\n\n"
    )
    least = np.median(latencies[floor.label]) + compute
    for contender, target in ((fused, 1.3), (steps, None)):
        what = f"Criteo, DeepFM and top-k, 64 rows, {contender.label}: times the floor plus the model"
        yield Figure(what, np.median(latencies[contender.label]) / least, at_most=target)
