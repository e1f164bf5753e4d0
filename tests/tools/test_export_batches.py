"""`export` takes a PyTorch batch that is a dataclass or a named tuple. Expected values are the eager model's."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn

import gen_ensemble
from tests.support.exporting import ITEMS, assert_serves, clicks, padded, served

CODES = {"<unk>": 0} | {item: code for code, item in enumerate(ITEMS, 1)}
ROWS = clicks()
UNSEEN = clicks(20, seed=1, longest=14)
UNSEEN.at[0, "history"] = ["new", ITEMS[0]]
UNSEEN.at[1, "history"] = []


def histories(rows):
    return padded([[CODES.get(item, 0) for item in history] for history in rows["history"]], 4)


def floats(column):
    return torch.tensor(column.to_numpy()).float()


class Scorer(nn.Module):
    def __init__(self, score):
        super().__init__()
        self.score = score

    def forward(self, batch, explain=False):
        return self.score(batch)


def export(folder, model, batch, rows=ROWS, **encoders):
    return gen_ensemble.export(folder, model, rows=rows, inputs=batch(rows), encoders={"history": CODES, **encoders})


def check(folder, model, batch, **encoders):
    assert_serves(served(export(folder, model, batch, **encoders)), UNSEEN, model(batch(UNSEEN)))


def test_what_a_dataclass_does_to_a_field_is_not_done_twice(tmp_path):
    @dataclass
    class Batch:
        price: torch.Tensor

        def __post_init__(self):
            self.price /= 10

    check(tmp_path, Scorer(lambda batch: batch.price.sin()), lambda rows: Batch(floats(rows["price"])), price="x / 10")


def test_a_field_that_a_dataclass_derives_is_derived_when_served(tmp_path):
    @dataclass
    class Batch:
        history: torch.Tensor
        mask: torch.Tensor = field(init=False)

        def __post_init__(self):
            self.mask = self.history != 0

    check(tmp_path, Scorer(lambda batch: batch.mask.sum(1).float()), lambda rows: Batch(histories(rows)))


@dataclass(frozen=True, slots=True)
class Side:
    numbers: torch.Tensor


@dataclass(frozen=True)
class Pair:
    user: Side
    item: Side
    jobs: list[str]
    device: torch.device


def pairs(rows):
    return Pair(Side(floats(rows["age"])), Side(floats(rows["price"])), list(rows["job"]), torch.device("cpu"))


def test_nested_dataclasses_may_carry_text_and_a_device_and_the_result_may_be_one(tmp_path):
    @dataclass
    class Result:
        score: torch.Tensor
        loss: Any = None

    model = Scorer(lambda batch: Result(batch.item.numbers.to(batch.device) / batch.user.numbers))
    pipeline = served(export(tmp_path, model, pairs))
    assert_serves(pipeline, UNSEEN, model(pairs(UNSEEN)).score)
    assert pipeline.predict(UNSEEN).column_names == ["score"]


def test_a_model_that_reads_text_is_refused(tmp_path):
    model = Scorer(lambda batch: batch.item.numbers * torch.tensor([job == "art" for job in batch.jobs]))
    with pytest.raises(gen_ensemble.Error, match="jobs in `inputs` is text"):
        export(tmp_path, model, pairs)


class Numbers(NamedTuple):
    age: torch.Tensor
    price: torch.Tensor


def numbers(rows):
    return Numbers(floats(rows["age"]), floats(rows["price"]))


def test_a_named_tuple_is_not_spread_over_optional_parameters(tmp_path):
    check(tmp_path, Scorer(lambda batch: batch.price / batch.age), numbers)


def test_a_named_tuple_is_spread_over_any_number_of_parameters(tmp_path):
    class Ratio(nn.Module):
        def forward(self, *features):
            return features[0] / features[1]

    assert_serves(served(export(tmp_path, Ratio(), numbers)), UNSEEN, Ratio()(*numbers(UNSEEN)))


def test_the_fields_of_a_named_tuple_go_to_the_parameters_of_their_names(tmp_path):
    class Ratio(nn.Module):
        def forward(self, price, age):
            return price / age

    assert_serves(served(export(tmp_path, Ratio(), numbers)), UNSEEN, Ratio()(**numbers(UNSEEN)._asdict()))


@pytest.mark.parametrize("part", ["mask", "length"])
def test_the_rows_must_show_whether_unknown_values_count_as_padding(tmp_path, part):
    def batch(rows):
        lengths = torch.tensor(rows["history"].map(len).to_numpy())[:, None]
        parts = {"mask": torch.arange(4) < lengths, "length": lengths.clamp(max=4)}
        return {"history": histories(rows), part: parts[part]}

    model = Scorer(lambda batch: ((batch["history"] + 1) * batch[part]).sum(1).float())
    with pytest.raises(gen_ensemble.Error, match=f"do not show whether the {part} counts it"):
        export(tmp_path, model, batch)

    rows = ROWS.copy()
    rows.at[0, "history"] = ["retired", ITEMS[1]]
    assert_serves(served(export(tmp_path, model, batch, rows)), UNSEEN, model(batch(UNSEEN)))
