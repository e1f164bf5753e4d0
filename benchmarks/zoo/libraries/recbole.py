"""RecBole's general, context-aware and sequential models. They read local files, and log to no service."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.interaction import Interaction
from recbole.utils import get_model, get_trainer, init_seed

import gen_ensemble
from benchmarks.zoo import data
from benchmarks.zoo.case import Case, Unknown

LIBRARY = "RecBole"
_EXPORTED_ROWS = 300
_COMMON = {"log_wandb": False, "use_gpu": False, "show_progress": False, "epochs": 1, "embedding_size": 8}
_CONTEXT_AWARE = {
    "load_col": {
        "inter": ["user_id", "item_id", "rating"],
        "user": ["user_id", "gender", "job"],
        "item": ["item_id", "genre"],
    },
    "threshold": {"rating": 4},
    "train_neg_sample_args": None,
    "eval_args": {"mode": "labeled", "group_by": None},
    "metrics": ["AUC"],
    "valid_metric": "AUC",
}
_SEQUENTIAL = {
    "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
    "MAX_ITEM_LIST_LENGTH": data.LONGEST_HISTORY,
    "train_neg_sample_args": None,
    "hidden_size": 16,
    "inner_size": 16,
    "n_layers": 1,
}

# LightGCN fills its graph through this private method, which SciPy has since removed.
scipy.sparse.dok_matrix._update = lambda matrix, cells: matrix._dict.update(cells)


def _write_atomic_files(folder: Path) -> None:
    folder.mkdir(parents=True)
    tables = {
        "inter": data.impressions()[["user_id", "item_id", "rating", "timestamp"]],
        "user": data.users()[["user_id", "gender", "job"]],
        "item": data.items()[["item_id", "genre"]],
    }
    for ending, table in tables.items():
        header = [f"{name}:{'float' if name in ('rating', 'timestamp') else 'token'}" for name in table]
        table.to_csv(folder / f"{folder.name}.{ending}", sep="\t", index=False, header=header)


def _train(name: str, settings: dict[str, Any], folder: Path) -> tuple[Any, Any]:
    """Returns the model, still in training mode, and its dataset."""
    _write_atomic_files(folder / "data" / "shop")
    paths = {"data_path": str(folder / "data"), "checkpoint_dir": str(folder / "checkpoints")}
    config = Config(model=name, dataset="shop", config_dict={**_COMMON, **paths, **settings})
    init_seed(0, reproducibility=True)
    dataset = create_dataset(config)
    loader, _, _ = data_preparation(config, dataset)
    model = get_model(name)(config, loader._dataset)
    # With RecBole's own tiny weights, a wrong id would change a score by less than the tolerance.
    for table in model.modules():
        if isinstance(table, torch.nn.Embedding):
            torch.nn.init.normal_(table.weight, std=0.3)
    get_trainer(config["MODEL_TYPE"], name)(config, model).fit(loader, saved=False, verbose=False)
    return model, dataset


def _pair_scorer(name: str, fields: list[str], settings: dict[str, Any], folder: Path) -> Case:
    model, dataset = _train(name, settings, folder)

    def batch(rows: pd.DataFrame) -> Interaction:
        return Interaction({field: dataset.token2id(field, rows[field].tolist()) for field in fields})

    # RecBole's tokens are text.
    rows = data.impressions(_EXPORTED_ROWS)[fields].astype(str)
    unseen = data.unseen()[fields].astype(str)
    encoders = {field: dataset.field2token_id[field] for field in fields}
    spec = gen_ensemble.export(
        folder / "serving", model, rows=rows, inputs=batch(rows), encoders=encoders, method="predict"
    )
    with torch.no_grad():
        answers = model.eval().predict(batch(unseen)).numpy()
    unknown = pd.concat(
        [unseen[:1].assign(user_id=str(data.UNKNOWN_USER)), unseen[:1].assign(item_id=data.UNKNOWN_ITEM)]
    )
    return Case(spec, "export", unseen, answers, [Unknown(unknown)])


def _next_item(name: str, folder: Path) -> Case:
    model, dataset = _train(name, _SEQUENTIAL, folder)

    def batch(rows: pd.DataFrame) -> Interaction:
        codes = [dataset.token2id("item_id", history) for history in rows["history"]]
        padded = np.array([np.pad(row, (0, data.LONGEST_HISTORY - len(row))) for row in codes])
        return Interaction({"item_id_list": padded, "item_length": np.array([len(row) for row in codes])})

    rows = data.impressions(_EXPORTED_ROWS)[["history"]]
    unseen = data.unseen()[["history"]]
    spec = gen_ensemble.export(
        folder / "serving",
        model,
        rows=rows,
        inputs=batch(rows),
        encoders={"history": dataset.field2token_id["item_id"]},
        method="full_sort_predict",
        truncate="keep_last",
    )
    with torch.no_grad():
        answers = model.eval().full_sort_predict(batch(unseen)).numpy()
    unknown = pd.DataFrame({"history": [[*unseen["history"][0][:2], data.UNKNOWN_ITEM]]})
    return Case(spec, "export", unseen, answers, [Unknown(unknown)])


_IDS = ["user_id", "item_id"]
MODELS = {
    "BPR": functools.partial(_pair_scorer, "BPR", _IDS, {}),
    "LightGCN": functools.partial(_pair_scorer, "LightGCN", _IDS, {}),
    "NeuMF": functools.partial(_pair_scorer, "NeuMF", _IDS, {"mlp_hidden_size": [16, 8]}),
    "DeepFM": functools.partial(_pair_scorer, "DeepFM", [*_IDS, "gender", "job", "genre"], _CONTEXT_AWARE),
    **{name: functools.partial(_next_item, name) for name in ("SASRec", "GRU4Rec", "BERT4Rec")},
}
