"""Converting a HugeCTR model with a very large table."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common import COMMAND, Figure, watched, write_spec

WIDTH = 16


def _build(gigabytes: int, folder: Path) -> tuple[float, float]:
    keys, table = gigabytes * 2**30 // (4 * WIDTH), folder / "model/big0_sparse_0.model"
    table.mkdir(parents=True)
    rng = np.random.default_rng(0)
    rng.permutation(keys).tofile(table / "key")
    block = rng.standard_normal(2**22, np.float32).tobytes()
    with (table / "emb_vector").open("wb") as file:
        file.writelines([block] * (gigabytes * 2**30 // len(block)))
    (folder / "model/big_dense_0.model").write_bytes(block[: 4 * (2 * WIDTH + 1)])
    embedding = {"combiner": "sum", "embedding_vec_size": WIDTH}
    layers = [
        {
            "type": "Data",
            "dense": {"top": "d", "dense_dim": 0},
            "sparse": [{"top": "s", "slot_num": 2, "nnz_per_slot": 1}],
        },
        {"type": "DistributedSlotSparseEmbeddingHash", "bottom": "s", "top": "e", "sparse_embedding_hparam": embedding},
        {"type": "Reshape", "bottom": "e", "top": "flat", "leading_dim": 2 * WIDTH},
        {"type": "InnerProduct", "bottom": "flat", "top": "logit", "fc_param": {"num_output": 1}},
        {"type": "BinaryCrossEntropyLoss", "bottom": ["logit", "label"], "top": "loss"},
    ]
    (folder / "model/big.json").write_text(json.dumps({"layers": layers}))
    model = {
        "framework": "hugectr",
        "path": "model",
        "runtime": "onnx",
        "sparse": ["a", "b"],
        "slot_size_array": [keys // 2] * 2,
    }
    measured = watched([*COMMAND, "build", write_spec({"name": "big", "model": model}, folder)])
    shutil.rmtree(folder)
    return measured


def run(scratch: Path) -> Iterator[Figure]:
    (small, _), (large, memory) = (_build(size, scratch / str(size)) for size in (1, 4))
    print(f"1 GB builds in {small:.1f} s, and 4 GB in {large:.1f} s.\n")
    yield Figure("A 4 GB HugeCTR table: peak private MB of the build", memory, at_most=1000)
    yield Figure("The same: times the build time of 1 GB (linear is 4)", large / small, at_most=5)
