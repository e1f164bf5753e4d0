"""HugeCTR's DeepFM in PyTorch, and its export in the format that HugeCTR dumps."""

import json
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

DENSE_WIDTH = 13
SLOTS = 26
FACTORS = 10
# Each key's vector holds its factors, then its first-order weight.
VECTOR = FACTORS + 1
FIELDS_WIDTH = (SLOTS + DENSE_WIDTH) * FACTORS
HIDDEN = [16, 16, 16]
DROPOUT = 0.5

Layer = dict[str, object]


class DeepFM(nn.Module):
    def __init__(self, key_count: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.01 * torch.randn(key_count, VECTOR))
        self.dense_factors = nn.Parameter(0.01 * torch.randn(DENSE_WIDTH, FACTORS))
        self.dense_weights = nn.Parameter(torch.zeros(DENSE_WIDTH))
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise([FIELDS_WIDTH, *HIDDEN]))
        self.head = nn.Linear(HIDDEN[-1], 1)

    def forward(self, dense: Tensor, keys: Tensor) -> Tensor:
        """Logits `[rows]`. The keys already include their slots' offsets."""
        vectors = nn.functional.embedding(keys, self.table)
        fields = torch.cat([vectors[..., :FACTORS], dense[..., None] * self.dense_factors], dim=1)
        first_order = vectors[..., FACTORS].sum(1) + dense @ self.dense_weights
        second_order = 0.5 * (fields.sum(1).square() - fields.square().sum(1)).sum(1)
        deep = fields.flatten(1)
        for linear in self.hidden:
            deep = nn.functional.dropout(linear(deep).relu(), DROPOUT, self.training)
        return self.head(deep)[:, 0] + second_order + first_order

    @torch.no_grad()
    def keep_only(self, keys: Tensor) -> None:
        """HugeCTR stores only the keys it trained on, and gives any other a zero vector."""
        kept = self.table[keys]
        self.table.zero_()
        self.table[keys] = kept


def dump(model: DeepFM, keys: Tensor, folder: Path) -> None:
    table = folder / "deepfm0_sparse_0.model"
    table.mkdir(parents=True)
    (table / "key").write_bytes(keys.numpy().astype("<i8").tobytes())
    (table / "emb_vector").write_bytes(_float_bytes(model.table[keys]))

    blocks: list[Tensor] = [model.dense_factors, model.dense_weights]
    for linear in [*model.hidden, model.head]:
        blocks += [linear.weight.T, linear.bias]
    (folder / "deepfm_dense_0.model").write_bytes(b"".join(map(_float_bytes, blocks)))

    graph = {"layers": [*_input_layers(len(model.table)), *_dense_layers()]}
    (folder / "deepfm.json").write_text(json.dumps(graph, indent=2, sort_keys=True) + "\n")


def _float_bytes(values: Tensor) -> bytes:
    return values.detach().numpy().astype("<f4").tobytes()


def _layer(kind: str, bottom: str | list[str], top: str | list[str], **fields: object) -> Layer:
    return {"type": kind, "bottom": bottom, "top": top, **fields}


def _input_layers(key_count: int) -> list[Layer]:
    sparse = {
        "type": "DistributedSlot",
        "top": "data1",
        "slot_num": SLOTS,
        # An upper bound. HugeCTR's Criteo models declare 2 and send one key per slot.
        "nnz_per_slot": [2] * SLOTS,
        "is_fixed_length": False,
    }
    table = {
        "combiner": "sum",
        "embedding_vec_size": VECTOR,
        "max_vocabulary_size_global": key_count,
        "workspace_size_per_gpu_in_mb": 1,
    }
    return [
        {
            "type": "Data",
            "label": {"top": "label", "label_dim": 1},
            "dense": {"top": "dense", "dense_dim": DENSE_WIDTH},
            "sparse": [sparse],
        },
        _layer("DistributedSlotSparseEmbeddingHash", "data1", "sparse_embedding1", sparse_embedding_hparam=table),
    ]


def _dense_layers() -> list[Layer]:
    layers = [
        _layer("Reshape", "sparse_embedding1", "reshape1", leading_dim=VECTOR, time_step=0),
        _layer("Slice", "reshape1", ["slice11", "slice12"], ranges=[[0, FACTORS], [FACTORS, VECTOR]]),
        _layer("Reshape", "slice11", "reshape2", leading_dim=SLOTS * FACTORS, time_step=0),
        _layer("Reshape", "slice12", "reshape3", leading_dim=SLOTS, time_step=0),
        _layer("Slice", "dense", ["slice21", "slice22"], ranges=[[0, DENSE_WIDTH]] * 2),
        _layer("WeightMultiply", "slice21", "weight_multiply1", weight_dims=[DENSE_WIDTH, FACTORS]),
        _layer("WeightMultiply", "slice22", "weight_multiply2", weight_dims=[DENSE_WIDTH, 1]),
        _layer("Concat", ["reshape2", "weight_multiply1"], "concat1", axis=1),
        _layer("Slice", "concat1", ["slice31", "slice32"], ranges=[[0, FIELDS_WIDTH]] * 2),
    ]
    deep = "slice31"
    for number, width in enumerate(HIDDEN, start=1):
        layers += [
            _layer("InnerProduct", deep, f"fc{number}", fc_param={"num_output": width}),
            _layer("ReLU", f"fc{number}", f"relu{number}"),
            _layer("Dropout", f"relu{number}", f"dropout{number}", rate=DROPOUT),
        ]
        deep = f"dropout{number}"
    head = f"fc{len(HIDDEN) + 1}"
    return [
        *layers,
        _layer("InnerProduct", deep, head, fc_param={"num_output": 1}),
        _layer("FmOrder2", "slice32", "fmorder2", out_dim=FACTORS),
        _layer("ReduceSum", "fmorder2", "reducesum1", axis=1),
        _layer("Concat", ["reshape3", "weight_multiply2"], "concat2", axis=1),
        _layer("ReduceSum", "concat2", "reducesum2", axis=1),
        _layer("Add", [head, "reducesum1", "reducesum2"], "add"),
        _layer("BinaryCrossEntropyLoss", ["add", "label"], "loss"),
    ]
