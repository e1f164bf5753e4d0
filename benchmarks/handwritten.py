"""Prepares and starts the hand-written service of `handwritten_app.py`. gen-ensemble builds none of its files."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pandas as pd
import torch

from benchmarks.common import CORES
from benchmarks.shop import ITEM_FEATURES, USER_FEATURES, Shop, tensors
from gen_ensemble.runtime.triton_api import LOOPBACK

STARTUP_SECONDS = 120


def save_files(shop: Shop, folder: Path) -> None:
    def encoded(workflow: Any, rows: pd.DataFrame, names: Sequence[str]) -> dict[str, torch.Tensor]:
        return tensors(workflow.transform(rows.reset_index(drop=True))[list(names)])

    folder.mkdir()
    users = encoded(shop.user_workflow, shop.users, USER_FEATURES)
    items = encoded(shop.item_workflow, shop.items, ITEM_FEATURES)
    np.savez(folder / "user_features.npz", **users)
    np.savez(folder / "item_features.npz", **items)
    np.save(folder / "user_ids.npy", shop.users["user_id"])
    np.save(folder / "item_ids.npy", shop.items["item_id"])
    np.save(folder / "brands.npy", shop.items["brand"])
    faiss.write_index(shop.index, str(folder / "items.faiss"))
    for name, model, features in (("tower", shop.tower, users), ("ranker", shop.ranker, users | items)):
        torch.onnx.export(
            model,
            tuple(values[:2] for values in features.values()),
            folder / f"{name}.onnx",
            input_names=list(features),
            dynamic_axes={feature: {0: "rows"} for feature in features},
            dynamo=False,
        )


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[list[str]]:
    """Starts a worker for each core, and yields their addresses.

    Workers that share a port get uneven numbers of connections, which would make this service look worse than it is.
    """
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(_worker(folder)) for _ in range(CORES)]


@contextlib.contextmanager
def _worker(folder: Path) -> Iterator[str]:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "uvicorn", "handwritten_app:app", f"--app-dir={Path(__file__).parent}"]
    command += [f"--host={LOOPBACK}", f"--port={port}", "--workers=1"]
    command += ["--loop=uvloop", "--http=httptools", "--no-access-log", "--no-proxy-headers"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    log = folder / f"{port}.log"
    with log.open("wb") as file, subprocess.Popen(command, cwd=folder, env=environment, stderr=file) as process:
        try:
            deadline = time.monotonic() + STARTUP_SECONDS
            while "Uvicorn running" not in log.read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The hand-written service did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield f"{LOOPBACK}:{port}"
        finally:
            process.terminate()
