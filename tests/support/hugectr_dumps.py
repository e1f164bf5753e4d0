"""Writes small HugeCTR dumps whose scores are easy to compute."""

import json

import numpy as np


def write_tables(folder, kind, tables, stored=None):
    """A dump whose score is the sigmoid of the sum of its slots' vectors. Returns each slot's vector for each id.

    `tables` holds each table's slot sizes. Keys run from 0 in each, and all are stored unless `stored` picks ids.
    """
    folder.mkdir()
    random, inputs, layers, slots = np.random.default_rng(0), [], [], []
    for number, sizes in enumerate(tables):
        vectors = random.normal(size=sum(sizes)).astype("<f4")
        slots += np.split(vectors, np.cumsum(sizes)[:-1])
        ids = np.concatenate([np.arange(size) for size in sizes])
        keys = np.arange(len(ids)) if stored is None else np.flatnonzero(np.isin(ids, stored))
        table = folder / f"m{number}_sparse_0.model"
        table.mkdir()
        keys.tofile(table / "key")
        vectors[keys].tofile(table / "emb_vector")
        np.repeat(np.arange(len(sizes)), sizes)[keys].tofile(table / "slot_id")
        inputs.append({"top": f"in{number}", "slot_num": len(sizes), "nnz_per_slot": 1})
        settings = {"embedding_vec_size": 1, "combiner": "sum", "slot_size_array": sizes}
        layers.append({"type": kind, "bottom": f"in{number}", "top": f"e{number}", "sparse_embedding_hparam": settings})
    layers += [
        {"type": "Concat", "bottom": [layer["top"] for layer in layers], "top": "joined"},
        {"type": "Reshape", "bottom": "joined", "top": "flat", "leading_dim": len(slots)},
        {"type": "ReduceSum", "bottom": "flat", "top": "logit", "axis": 1},
        {"type": "BinaryCrossEntropyLoss", "bottom": ["logit", "label"], "top": "loss"},
    ]
    data = {"type": "Data", "dense": {"top": "dense", "dense_dim": 0}, "sparse": inputs}
    (folder / "m.json").write_text(json.dumps({"layers": [data, *layers]}))
    (folder / "m_dense_0.model").touch()
    return slots
