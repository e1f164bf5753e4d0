"""Make the example's artifacts: a fitted NVTabular workflow, a trained DeepFM, rows and their scores."""

import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import nvtabular as nvt
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from clicks import DENSE, LABEL, SPARSE, generate
from deepfm import DeepFM, dump
from torch import Tensor

HERE = Path(__file__).resolve().parent
SEED = 0
TRAINING_ROWS = 60_000
HELD_OUT_ROWS = 20_000
SAVED_ROWS = 200
EPOCHS = 4
BATCH = 512


class Features(NamedTuple):
    dense: Tensor
    keys: Tensor
    labels: Tensor


def fit_workflow(rows: pa.Table) -> nvt.Workflow:
    sparse = SPARSE >> nvt.ops.Categorify()
    dense = DENSE >> nvt.ops.FillMissing() >> nvt.ops.Clip(min_value=0) >> nvt.ops.Normalize()
    workflow = nvt.Workflow(sparse + dense + [LABEL])
    workflow.fit(nvt.Dataset(rows.to_pandas(), cpu=True))
    return workflow


def encode(workflow: nvt.Workflow, rows: pa.Table, slot_sizes: list[int]) -> Features:
    frame = workflow.transform(nvt.Dataset(rows.to_pandas(), cpu=True)).compute()
    # HugeCTR's Parquet reader shifts each slot's ids, so that all slots share one table.
    offsets = np.cumsum([0, *slot_sizes[:-1]])
    return Features(
        dense=torch.tensor(frame[DENSE].to_numpy(np.float32)),
        keys=torch.tensor(frame[SPARSE].to_numpy(np.int64) + offsets),
        labels=torch.tensor(frame[LABEL].to_numpy(np.float32)),
    )


def train(features: Features, key_count: int) -> DeepFM:
    model = DeepFM(key_count)
    # Decay keeps rare keys from overfitting. On the hidden layers it would silence the deep branch.
    undecayed = [weights for weights in model.parameters() if weights is not model.table]
    groups = [{"params": [model.table], "weight_decay": 3e-4}, {"params": undecayed}]
    optimizer = torch.optim.Adam(groups, lr=2e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(features.labels)).split(BATCH):
            logits = model(features.dense[batch], features.keys[batch])
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, features.labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model.eval()


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a click outscores a non-click, from the clicks' mean rank."""
    ranks = pd.Series(scores).rank().to_numpy()[labels == 1]
    return float((ranks.mean() - (len(ranks) + 1) / 2) / (len(labels) - len(ranks)))


def main() -> None:
    torch.manual_seed(SEED)
    torch.set_num_threads(1)  # The order of a parallel sum depends on the number of cores.
    rows = generate(TRAINING_ROWS + HELD_OUT_ROWS, SEED)
    training_rows, held_out_rows = rows[:TRAINING_ROWS], rows[TRAINING_ROWS:]

    # NVTabular pickles the paths it is given, so give it relative ones.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        workflow = fit_workflow(training_rows)
        sizes = nvt.ops.get_embedding_sizes(workflow)
        slot_sizes = [sizes[name][0] for name in SPARSE]
        training = encode(workflow, training_rows, slot_sizes)
        held_out = encode(workflow, held_out_rows, slot_sizes)

        model = train(training, sum(slot_sizes))
        met = training.keys.unique()
        model.keep_only(met)

        workflow.save("workflow")
        dump(model, met[torch.randperm(len(met))], Path("model"))  # HugeCTR's keys are unsorted.
        for name in ("workflow", "model"):
            shutil.rmtree(HERE / name, ignore_errors=True)
            shutil.copytree(name, HERE / name)

    with torch.no_grad():
        scores = model(held_out.dense, held_out.keys).sigmoid().numpy()
    pq.write_table(held_out_rows[:SAVED_ROWS], HERE / "rows.parquet")
    np.save(HERE / "expected_scores.npy", scores[:SAVED_ROWS])
    held_out_auc = auc(held_out.labels.numpy(), scores)
    print(f"{len(met):,} keys; AUC on {HELD_OUT_ROWS:,} held-out rows: {held_out_auc:.3f}")


if __name__ == "__main__":
    main()
