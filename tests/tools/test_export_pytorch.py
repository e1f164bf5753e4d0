"""`export` saves a live PyTorch model, whatever form it has. Expected values are the eager model's, on other rows."""

import copy
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import yaml
from torch import nn

import gen_ensemble
from tests.support import build, predict, try_predict

ITEMS = {f"sku-{number}": number for number in range(1, 30)}
WIDTH = 5


def impressions(count, seed, shortest=1):
    rng = np.random.default_rng(seed)
    histories = [list(rng.choice(list(ITEMS), length)) for length in rng.integers(shortest, WIDTH + 1, count)]
    return pd.DataFrame({"item": rng.choice(list(ITEMS), count), "history": histories, "price": rng.random(count)})


ROWS = impressions(60, 0)
UNSEEN = impressions(25, 1)


def tensors(rows):
    histories = [[ITEMS[item] for item in history] for history in rows["history"]]
    return {
        "item": torch.tensor(rows["item"].map(ITEMS).to_numpy()),
        "history": torch.tensor([history + [0] * (WIDTH - len(history)) for history in histories]),
        "length": torch.tensor([len(history) for history in histories]),
        "price": torch.tensor(rows["price"].to_numpy()).float(),
    }


def export(folder, model, feed=tensors, method=None, rows=ROWS):
    encoders = {"item": ITEMS, "history": ITEMS}
    return gen_ensemble.export(
        folder / "serving", model, rows=rows, inputs=feed(rows), encoders=encoders, method=method, truncate="keep_last"
    )


def built(spec):
    return build(spec.parent, yaml.safe_load(spec.read_text()))


def assert_serves(spec, eager, rows=UNSEEN):
    with torch.no_grad():
        expected = eager(rows).reshape(len(rows), -1).numpy()
    pipeline = gen_ensemble.load(built(spec))
    for count in (1, len(rows)):
        served = np.array(pipeline.predict(rows[:count]).columns[-1].to_pylist()).reshape(count, -1)
        np.testing.assert_allclose(served, expected[:count], atol=1e-5)


def model_keys(spec):
    return yaml.safe_load(spec.read_text())["model"]


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(31, 4)
        self.head = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 1))


class Interaction:
    """A batch that is like a dict without being a mapping, as RecBole's is."""

    def __init__(self, fields):
        self.fields = fields
        self.columns = list(fields)

    def __getitem__(self, name):
        return self.fields[name]


class GraphNetwork(Base):
    """Like LightGCN, it spreads its embeddings by a sparse matrix, caches them, and gives all scores flat."""

    def __init__(self):
        super().__init__()
        self.neighbours = (torch.rand(31, 31) * (torch.rand(31, 31) < 0.2)).to_sparse()
        self.cache = None

    def full_sort_predict(self, batch):
        assert isinstance(batch, Interaction)
        self.cache = torch.sparse.mm(self.neighbours, self.table.weight)
        return (self.head(self.cache[batch["item"]]) * self.cache[:, 0]).view(-1)


def test_another_method_is_served_and_the_model_is_left_as_it_was(tmp_path):
    def feed(rows):
        return Interaction({**tensors(rows), "label": torch.arange(len(rows)) % 7})

    model = GraphNetwork().train()
    weights = copy.deepcopy(model.state_dict())
    attributes = set(vars(model))
    states = (torch.get_rng_state(), np.random.get_state()[1:3], random.getstate(), torch.get_num_threads())
    spec = export(tmp_path, model, feed, "full_sort_predict")

    assert all(part.training for part in model.modules())
    assert model.cache is None and set(vars(model)) == attributes
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    now = (torch.get_rng_state(), np.random.get_state()[1:3], random.getstate(), torch.get_num_threads())
    np.testing.assert_equal([np.array(now[0]), *now[1:]], [np.array(states[0]), *states[1:]])
    assert model_keys(spec)["runtime"] == "onnx"
    assert list(model_keys(spec)["inputs"]) == ["item"]
    assert_serves(spec, lambda rows: model.eval().full_sort_predict(feed(rows)))


class LoopsOverRows(Base):
    """Like BERT4Rec, it puts a mask token after each history in a Python loop."""

    def forward(self, batch):
        history = nn.functional.pad(batch["history"], (0, 1))
        for row, length in enumerate(batch["length"]):
            history[row][length] = 30
        return self.head(self.table(history).mean(1))


class NumpyPositions(Base):
    """Like torch-rechub's SASRec, it makes its positions in NumPy, and squeezes a lone row away."""

    def forward(self, batch):
        history = batch["history"]
        positions = torch.LongTensor(np.tile(np.arange(WIDTH), [history.shape[0], 1]))
        return self.head((self.table(history) * self.table(positions)).squeeze().permute(1, 0, 2).sum(0))


class MeanOfHistory(Base):
    def forward(self, history, length, **others):
        return self.head((self.table(history) * (history > 0)[:, :, None]).sum(1) / length[:, None]).squeeze()


class PackedHistory(Base):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 4, batch_first=True)

    def forward(self, batch):
        packed = nn.utils.rnn.pack_padded_sequence(self.table(batch["history"]), batch["length"], True, False)
        steps, _ = nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)
        return self.head[-1](steps.sum(1))


class Unconvertible(Base):
    def forward(self, batch):
        return torch.special.i0e(self.head(self.table(batch["item"])))


@pytest.mark.parametrize(
    ("kind", "runtime"),
    [
        (LoopsOverRows, "onnx"),
        (NumpyPositions, "onnx"),
        (MeanOfHistory, "onnx"),
        (PackedHistory, "onnx"),
        (Unconvertible, "native"),
    ],
)
@pytest.mark.ci_cases(2)
def test_a_model_is_served_for_any_number_of_rows(tmp_path, kind, runtime):
    model = kind().eval()
    spec = export(tmp_path, model)
    assert model_keys(spec)["runtime"] == runtime
    assert_serves(spec, lambda rows: model(**tensors(rows)) if kind is MeanOfHistory else model(tensors(rows)))


class SumOfHistory(Base):
    def forward(self, history):
        return self.head((self.table(history) * (history > 0)[:, :, None]).sum(1))


def test_lists_that_are_padded_to_the_longest_may_be_longer_than_any_row_had(tmp_path):
    def feed(rows):
        histories = [torch.tensor([ITEMS[item] for item in history]) for history in rows["history"]]
        return nn.utils.rnn.pad_sequence(histories, batch_first=True)

    model = SumOfHistory().eval()
    spec = gen_ensemble.export(
        tmp_path / "serving", model, rows=ROWS, inputs=feed(ROWS), encoders={"history": ITEMS}, truncate="never"
    )
    assert_serves(spec, lambda rows: model(feed(rows)), pd.DataFrame({"history": [list(ITEMS), ["sku-2"]]}))


class Bags(Base):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(31, 4)

    def forward(self, values, starts):
        return self.head(self.bag(values, starts))


def flat_history(rows):
    fed = tensors(rows)
    return fed["history"][fed["history"] > 0], fed["length"].cumsum(0) - fed["length"]


def test_flat_lists_are_served(tmp_path):
    model = Bags().eval()
    spec = export(tmp_path, model, flat_history)
    assert_serves(spec, lambda rows: model(*flat_history(rows)), impressions(25, 2, shortest=0))


class Jagged:
    """The part of TorchRec's JaggedTensor that its modules use."""

    def __init__(self, values, lengths, weights=None, offsets=None):
        self.values = lambda: values
        self.lengths = lambda: lengths
        self.weights_or_none = lambda: weights
        self.offsets = lambda: nn.functional.pad(lengths.cumsum(0), (1, 0)) if offsets is None else offsets


class KeyedJagged(Jagged):
    """Like TorchRec's, it splits its values by Python integers, unless it is given the parts."""

    def __init__(self, keys, values, lengths, weights=None, length_per_key=None, jt_dict=None):
        super().__init__(values, lengths, weights)
        self.keys = lambda: keys
        self.length_per_key = length_per_key or lengths.view(len(keys), -1).sum(1).tolist()
        self.parts = jt_dict or dict(
            zip(keys, map(Jagged, values.split(self.length_per_key), lengths.view(len(keys), -1)), strict=True)
        )

    def __getitem__(self, key):
        return self.parts[key]


class BagCollection(Base):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(31, 4, mode="sum", include_last_offset=True)

    def forward(self, dense, sparse):
        item, history = (self.bag(sparse[key].values(), sparse[key].offsets()) for key in ("item", "history"))
        return self.head(item * history) * dense[:, None]


def test_keyed_jagged_tensors_are_served(tmp_path):
    def feed(rows):
        fed = tensors(rows)
        values = torch.cat([fed["item"], flat_history(rows)[0]])
        lengths = torch.cat([torch.ones_like(fed["length"]), fed["length"]])
        return fed["price"], KeyedJagged(["item", "history"], values, lengths)

    model = BagCollection().eval()
    spec = export(tmp_path, model, feed)
    assert_serves(spec, lambda rows: model(*feed(rows)), impressions(25, 2, shortest=0))


class CapsPrices(Base):
    def forward(self, price):
        if price.max() > 10:
            price = price.clamp(max=10)
        return price * 2


class CapsPricesUnscriptably(CapsPrices):
    def forward(self, price, **options):
        return super().forward(price)


def prices(rows):
    return torch.tensor(rows["price"].to_numpy()).float()


def test_a_branch_that_no_row_took_is_kept(tmp_path):
    spec = export(tmp_path, CapsPrices(), prices)
    assert_serves(spec, lambda rows: CapsPrices()(prices(rows)), pd.DataFrame({"price": [50.0, 1.0]}))


def test_a_branch_that_cannot_be_kept_refuses_its_requests(tmp_path):
    repository = built(export(tmp_path, CapsPricesUnscriptably(), prices))
    assert predict(repository, pa.table({"price": [4.0]})).columns[-1].to_pylist() == [8.0]
    try_predict(repository, pa.table({"price": [50.0]})).fails(1, "a path that was not saved")


class Computes(Base):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, price):
        return self.function(price)


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda price: price + torch.randn(1), "draws random numbers"),
        (lambda price: price * (random.random() > 1e-9), "draws random numbers"),
        (lambda price: price + np.random.default_rng().random(), "two different answers"),
        (lambda price: price.softmax(0), "depends on the other rows"),
        (lambda price: price.sum(), "no output with an entry for each of 60 rows"),
        (lambda price: price[:, 0], "fails on `inputs`: too many indices"),
        (lambda price: torch.from_numpy(np.sqrt(price.numpy())), "no exporter saves"),
    ],
)
@pytest.mark.ci_cases(4)
def test_what_cannot_be_served_is_refused(tmp_path, function, phrase):
    with pytest.raises(gen_ensemble.Error, match=phrase):
        export(tmp_path, Computes(function), prices)
    assert not (tmp_path / "serving").exists()


def test_a_misspelt_method_gets_the_right_one(tmp_path):
    with pytest.raises(gen_ensemble.Error, match="full_sort_predict"):
        export(tmp_path, GraphNetwork(), method="full_sort_predicts")
