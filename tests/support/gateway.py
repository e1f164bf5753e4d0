"""Runs `gen-ensemble gateway`, and a small recommender for it to serve."""

import contextlib
import os
import subprocess
import sys

import pandas as pd
import pytest

from gen_ensemble.deploy.wheel import NOT_FOR_THE_GATEWAY
from tests.support import COMMAND, build

httpx = pytest.importorskip("httpx")

LARGE = 2**53 + 1
AS_IN_THE_IMAGE = [
    sys.executable,
    "-c",
    f"import sys; sys.modules.update(dict.fromkeys({NOT_FOR_THE_GATEWAY})); "
    "from gen_ensemble.cli.main import main; main()",
]


@contextlib.contextmanager
def gateway(*arguments, key=None, **popen):
    """Gives an HTTP client for it. With only a URL, it lacks the packages that its image does."""
    environment = os.environ | {"GEN_ENSEMBLE_API_KEY": key or ""}
    command = [
        *(AS_IN_THE_IMAGE if arguments[0] == "--url" else COMMAND),
        "gateway",
        *map(str, arguments),
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, **popen) as process:
        try:
            ready, url = process.stdout.readline().split()[:2]
            assert ready == "Ready:"
            with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
                yield client
        finally:
            process.terminate()
    assert process.returncode == 0


def films(folder, name="films", ids=(1, 2, 3, 4), boost=1, **more):
    """User 1 likes the first film best. User 2 has seen them all, and any other user gets the popular ones."""
    folder.mkdir(parents=True, exist_ok=True)
    released = pd.to_datetime(["1979-05-25", "1985-02-20 10:30:00.000000001", None, "2021-09-03"])
    columns = {
        "film": ids,
        "views": [1, 2, 3, 4],
        "vector": [[4.0], [3.0], [2.0], [1.0]],
        "price": [9.5, None, 1.0, 2.0],
        "released": released,
        "genres": [["a", "b"], [], ["<b>"], ["é"]],
    }
    pd.DataFrame(columns).to_parquet(folder / "films.parquet")
    pd.DataFrame({"user": [1, 2], "taste": [[1.0], [1.0]], "seen": [[], ids]}).to_parquet(folder / "users.parquet")
    spec = {
        "name": name,
        "inputs": {"hidden": {"dtype": "int64", "list": True, "default": []}},
        "tables": {
            "users": {"path": "users.parquet", "key": "user"},
            "films": {"path": "films.parquet", "key": "film"},
        },
        "retrieve": {
            "item": "film",
            "sources": {
                "near": {"query": "taste", "embeddings": {"column": "vector"}, "k": 4},
                "popular": {"sort": "views", "k": 4},
            },
            "exclude": ["seen", "hidden"],
        },
        "top_k": {"k": 3, "over": "candidates", "score": f"near_similarity * {boost}", "fallback": ["popular"]},
        "keep": ["price", "released", "genres"],
    }
    return build(folder, spec | more)
