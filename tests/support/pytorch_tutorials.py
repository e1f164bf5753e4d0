"""PyTorch models as its tutorials write them, each with the collate function that training would use."""

import math
import warnings

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

IDS, WIDTH, VECTOR = 40, 6, 5


def flat(lists, dtype=torch.int64):
    return torch.tensor([one for row in lists for one in row], dtype=dtype)


def offsets_of(lists):
    return torch.tensor([0, *map(len, lists)]).cumsum(0)


def left_padded(lists):
    return torch.tensor([[0] * (WIDTH - len(row)) + row[-WIDTH:] for row in lists])


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.fc = nn.EmbeddingBag(IDS, 8), nn.Linear(8, 2)

    def forward(self, text, offsets):
        return self.fc(self.embedding(text, offsets))

    def collate(self, rows):
        return flat(rows["history"]), offsets_of(rows["history"])[:-1]


class Bags(nn.Module):
    """Every other setting of EmbeddingBag."""

    def __init__(self):
        super().__init__()
        modes = ("sum", "mean", "max")
        self.plain = nn.ModuleList(nn.EmbeddingBag(IDS, 3, mode=mode) for mode in modes)
        self.ended = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(torch.randn(IDS, 3), mode=mode, padding_idx=3, include_last_offset=True)
            for mode in modes
        )
        self.weighted = nn.EmbeddingBag(IDS, 3, mode="sum", padding_idx=4)
        self.padded = nn.EmbeddingBag(IDS, 3, padding_idx=0)

    def forward(self, text, offsets, bounds, weights, matrix):
        pooled = [self.weighted(text, offsets, weights), self.padded(matrix)]
        for bag in self.plain:
            pooled.append(bag(text, offsets))
        for bag in self.ended:
            pooled.append(bag(text, bounds))
        return torch.cat(pooled, 1)

    def collate(self, rows):
        lists, bounds = rows["history"], offsets_of(rows["history"])
        return flat(lists), bounds[:-1].clone(), bounds, flat(rows["dwell"], torch.float32), left_padded(lists)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(IDS, 8, padding_idx=0), nn.GRU(8, 8, batch_first=True)
        self.fc = nn.Linear(8, 2)

    def forward(self, seq, lengths):
        packed = pack_padded_sequence(self.embedding(seq), lengths.cpu(), batch_first=True, enforce_sorted=False)
        output, hidden = self.gru(packed)
        steps, _ = pad_packed_sequence(output, batch_first=True)
        return self.fc(hidden[-1] + steps.sum(1))

    def collate(self, rows):
        lists = [torch.tensor(row) for row in rows["history"]]
        return pad_sequence(lists, batch_first=True), torch.tensor(list(map(len, lists)))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.position = nn.Embedding(IDS, 8, padding_idx=0), nn.Embedding(WIDTH, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
        self.fc = nn.Linear(8, 2)

    def forward(self, seq, padding):
        steps = self.embedding(seq) * math.sqrt(8) + self.position(torch.arange(seq.size(1)))
        return self.fc(self.encoder(steps, src_key_padding_mask=padding)[:, -1])

    def collate(self, rows):
        return left_padded(rows["history"]), left_padded([[1] * len(row) for row in rows["history"]]) == 0


class Causal(Transformer):
    """Its padded positions may attend to nothing."""

    def forward(self, seq, mask):
        future = torch.ones(seq.size(1), seq.size(1), dtype=torch.bool).triu(1)
        steps = self.encoder(self.embedding(seq), mask=future, src_key_padding_mask=~mask, is_causal=True)
        return self.fc(steps.mean(1))

    def collate(self, rows):
        seq, padding = super().collate(rows)
        return seq, ~padding


class Pretrained(nn.Module):
    def __init__(self):
        super().__init__()
        self.shops, self.fc = nn.Embedding(IDS, 3), nn.Linear(3 + VECTOR, 2)

    def forward(self, shop, vector):
        return self.fc(torch.cat([self.shops(shop), vector], dim=1))

    def collate(self, rows):
        return torch.tensor(rows["shop"]), torch.tensor(rows["embedding"])


_BAG = {"text": {"column": "history", "part": "values"}, "offsets": {"column": "history", "part": "starts"}}
_LEFT = {"column": "history", "pad": WIDTH, "side": "left", "truncate": "keep_last"}
INPUTS = {
    Bag: _BAG,
    Bags: _BAG
    | {
        "bounds": {"column": "history", "part": "offsets"},
        "weights": {"column": "dwell", "part": "values"},
        "matrix": _LEFT,
    },
    Packed: {"seq": {"column": "history", "pad": 12}, "lengths": {"column": "history", "part": "lengths"}},
    Transformer: {"seq": _LEFT, "padding": {"column": "history", "part": "padding"}},
    Causal: {"seq": _LEFT, "mask": {"column": "history", "part": "mask"}},
    Pretrained: {"vector": {"column": "embedding", "length": VECTOR}},
}


def save(model, form, example, folder):
    """Returns the `model` section of a spec. A form that ends in `-onnx` is converted by the build."""
    kind, _, runtime = form.partition("-")
    names = model.forward.__code__.co_varnames[1 : 1 + len(example)]
    fixed = (WIDTH, VECTOR) if not isinstance(model, Packed) else ()
    axes = [[axis for axis, size in enumerate(one.shape) if axis == 0 or size not in fixed] for one in example]
    shapes = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes]
    path = folder / {"export": "model.pt2", "legacy": "model.onnx", "dynamo": "model.onnx"}.get(kind, "model.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if kind == "script":
            torch.jit.script(model).save(path)
        elif kind == "trace":
            torch.jit.trace(model, example, check_trace=False).save(path)
        elif kind == "export":
            torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes), path)
        elif kind == "dynamo":
            torch.onnx.export(model, example, path, dynamic_shapes=shapes, verbose=False)
        else:
            dynamic = dict(zip(names, axes, strict=True))
            torch.onnx.export(model, example, path, input_names=list(names), dynamic_axes=dynamic, dynamo=False)
    inputs = INPUTS.get(type(model), {})
    section = {"framework": "onnx" if path.suffix == ".onnx" else "pytorch", "path": path.name, "inputs": inputs}
    return section | ({"runtime": runtime} if runtime else {})
