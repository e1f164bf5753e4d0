"""Make the example's artifacts: a fitted NVTabular workflow, a TorchScript next-item model and held-out clicks."""

import contextlib
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import nvtabular as nvt
import pandas as pd
import torch
from torch import Tensor, nn

HERE = Path(__file__).resolve().parent
SEED = 0
ITEMS = 150
AISLE = 15
TRAINING_SESSIONS = 4_000
HELD_OUT_SESSIONS = 1_000
SAVED_SESSIONS = 28
HISTORY = 10
WIDTH = 32
EPOCHS = 25
BATCH = 256
K = 5


class NextItem(nn.Module):
    """Right-padded ids [rows, 10] in, one logit per id out."""

    def __init__(self, id_count: int) -> None:
        super().__init__()
        self.latest = nn.Embedding(id_count, WIDTH)
        self.context = nn.Embedding(id_count, WIDTH)
        self.head = nn.Linear(WIDTH, id_count)

    def forward(self, history: Tensor) -> Tensor:
        # Categorify never gives the id 0, so it can only be padding.
        real = history != 0
        lengths = real.sum(1, keepdim=True).clamp(min=1)
        mean = (self.context(history) * real.unsqueeze(2)).sum(1) / lengths
        last = history.gather(1, lengths - 1).squeeze(1)
        return self.head(self.latest(last) + mean)


def generate(sessions: int) -> tuple[pd.DataFrame, pd.Series]:
    """The clicks, and by session the item that came next."""
    random = np.random.default_rng(SEED)
    clicks, following = [], []
    for session in range(sessions):
        item, time, walk = int(random.integers(ITEMS)), 1_700_000_000 + 60 * session, []
        for _ in range(random.integers(3, 15)):
            time += int(random.integers(5, 300))
            walk.append((session, time, f"SKU-{item:04d}"))
            # The planted signal: most clicks move one to three places along the same aisle.
            nearby = item - item % AISLE + (item + int(random.integers(1, 4))) % AISLE
            item = nearby if random.random() < 0.8 else int(random.integers(ITEMS))
        clicks += walk[:-1]
        following.append(walk[-1][2])
    frame = pd.DataFrame(clicks, columns=["session_id", "timestamp", "item_id"])
    # Shuffled, so that the workflow has real grouping and sorting to do.
    return frame.sample(frac=1, random_state=SEED).reset_index(drop=True), pd.Series(following)


def fit_workflow(clicks: pd.DataFrame) -> nvt.Workflow:
    items = ["item_id"] >> nvt.ops.Categorify()
    group = nvt.ops.Groupby(groupby_cols=["session_id"], sort_cols=["timestamp"], aggs={"item_id": ["list"]})
    keys = ["session_id", "timestamp"]
    sessions = items + keys >> group
    history = sessions["item_id_list"] >> nvt.ops.ListSlice(-HISTORY)
    return nvt.Workflow(sessions["session_id"] + history).fit(nvt.Dataset(clicks, cpu=True))


def encode(workflow: nvt.Workflow, clicks: pd.DataFrame) -> Tensor:
    """Each session's padded history, in order of session_id."""
    frame = workflow.transform(nvt.Dataset(clicks, cpu=True)).compute().sort_values("session_id")
    return torch.tensor(np.stack([np.pad(ids, (0, HISTORY - len(ids))) for ids in frame["item_id_list"]]))


def train(histories: Tensor, targets: Tensor, id_count: int) -> NextItem:
    model = NextItem(id_count)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=1e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(targets)).split(BATCH):
            loss = nn.functional.cross_entropy(model(histories[batch]), targets[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model.eval()


def save(model: NextItem, path: Path) -> None:
    """Save as TorchScript, less the debug records, which hold this machine's paths."""
    torch.jit.script(model).save("model.pt")
    with zipfile.ZipFile("model.pt") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))


def main() -> None:
    torch.manual_seed(SEED)
    torch.set_num_threads(1)  # The order of a parallel sum depends on the number of cores.
    clicks, following = generate(TRAINING_SESSIONS + HELD_OUT_SESSIONS)

    # NVTabular pickles the paths it is given, so give it relative ones.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        workflow = fit_workflow(clicks[clicks.session_id < TRAINING_SESSIONS])
        histories = encode(workflow, clicks)
        # A session of one click is the workflow's own encoding of that item.
        singles = pd.DataFrame({"session_id": following.index, "timestamp": 0, "item_id": following})
        targets = encode(workflow, singles)[:, 0]
        id_count = int(histories.max()) + 1
        model = train(histories[:TRAINING_SESSIONS], targets[:TRAINING_SESSIONS], id_count)

        save(model, HERE / "model.pt")
        workflow.save("workflow")
        shutil.rmtree(HERE / "workflow", ignore_errors=True)
        shutil.copytree("workflow", HERE / "workflow")

    saved = clicks.session_id.between(TRAINING_SESSIONS, TRAINING_SESSIONS + SAVED_SESSIONS - 1)
    clicks[saved].to_parquet(HERE / "rows.parquet", index=False)
    with torch.no_grad():
        best = model(histories[TRAINING_SESSIONS:]).topk(K).indices
    hit_rate = (best == targets[TRAINING_SESSIONS:, None]).any(1).float().mean()
    print(f"Hit rate at {K} on {HELD_OUT_SESSIONS:,} held-out sessions: {hit_rate:.3f}")


if __name__ == "__main__":
    main()
