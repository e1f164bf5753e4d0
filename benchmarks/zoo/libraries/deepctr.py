"""deepctr-torch's models, which take one float matrix of ids, numbers, padded lists and their lengths."""

import functools
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import gen_ensemble
from benchmarks.zoo import data
from benchmarks.zoo.case import Case
from benchmarks.zoo.libraries import _encoded
from benchmarks.zoo.libraries._encoded import DENSE, ENCODERS, EXPORTED_ROWS, SPARSE, TRAINING, WIDTH

# On import, the library calls this module to ask PyPI for its latest version. That is all that the module does.
sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)

from deepctr_torch import inputs, models  # noqa: E402

_LAYERS = {"dnn_hidden_units": (16, 8)}
_TASKS = {"task_names": ["label", "buy"], "task_types": ["binary", "binary"], "tower_dnn_hidden_units": (4,)}
_EXPERTS = {**_TASKS, "expert_dnn_hidden_units": (8,), "gate_dnn_hidden_units": (4,)}


def _feature_columns(has_history: bool) -> list:
    columns = [inputs.SparseFeat(name, _encoded.cardinality(name) + has_history, 4) for name in SPARSE]
    columns += [inputs.DenseFeat(name, 1) for name in DENSE]
    if has_history:
        items = inputs.SparseFeat("hist_item_id", _encoded.cardinality("item_id") + 1, 4, embedding_name="item_id")
        columns.append(inputs.VarLenSparseFeat(items, WIDTH, length_name="seq_length"))
    return columns


def _features(rows: pd.DataFrame, has_history: bool) -> dict[str, np.ndarray]:
    """With a history, 0 is its padding, and so codes start at 1."""
    features = _encoded.encoded(rows, first=int(has_history))
    if has_history:
        features["hist_item_id"] = _encoded.padded_history(rows, "right")
        features["seq_length"] = np.count_nonzero(features["hist_item_id"], axis=1)
    return features


def _case(kind: str, options: dict, folder: Path) -> Case:
    torch.manual_seed(0)
    has_history = kind in ("DIN", "DIEN")
    targets = options.get("task_names", ["label"])
    columns = _feature_columns(has_history)
    arguments = [columns, ["item_id"]] if has_history else [columns] if len(targets) > 1 else [columns, columns]
    model = getattr(models, kind)(*arguments, **options)
    _encoded.enlarge_weights(model)
    model.compile("adam", ["binary_crossentropy"] * 2 if len(targets) > 1 else "binary_crossentropy")
    model.fit(_features(TRAINING, has_history), TRAINING[targets].to_numpy(), batch_size=300, verbose=0)

    rows = TRAINING[:EXPORTED_ROWS]
    features = _features(rows, has_history)
    batch = torch.tensor(np.column_stack([features[name] for name in inputs.get_feature_names(columns)])).float()
    spec = gen_ensemble.export(folder, model, rows=rows, inputs=batch, encoders=ENCODERS)

    read = [*SPARSE, *DENSE, *["history"] * has_history]
    unseen = data.unseen()
    answers = model.predict(_features(unseen, has_history))
    return Case(spec, "export", unseen[read], answers, _encoded.unknown_ids(unseen[read], read))


LIBRARY = "deepctr-torch"
MODELS = {
    name: functools.partial(_case, name.partition("-")[0], options)
    for name, options in {
        "DeepFM": _LAYERS,
        "xDeepFM": {**_LAYERS, "cin_layer_size": (8, 4)},
        "DCN": _LAYERS,
        "AutoInt": _LAYERS,
        "FiBiNET": _LAYERS,
        "DIN": {**_LAYERS, "att_weight_normalization": True},
        "DIEN-AUGRU": {**_LAYERS, "gru_type": "AUGRU"},
        "DIEN-GRU": _LAYERS,
        "MMOE": _EXPERTS,
        "PLE": _EXPERTS,
    }.items()
}
