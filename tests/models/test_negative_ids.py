"""A negative id never gets another id's embedding. Expected values are those of eager PyTorch."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from tests.support import build, predict, try_build, try_predict

ROWS = 5
FROM_THE_END = "the model would count it from the end of its table"


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, 2)

    def forward(self, ids):
        return self.table(ids)


class Offset(Embedded):
    def forward(self, ids):
        return self.table(ids + 1)


class Clamped(Embedded):
    def forward(self, ids):
        return self.table(ids.clamp(max=ROWS - 1))


class Marked(Embedded):
    def forward(self, ids):
        return self.table(ids.masked_fill(ids == -1, 0))


class Stacked(Embedded):
    def forward(self, ids):
        return self.table(ids[:, 0].long()) * ids[:, 1:]


class Wrapped(Embedded):
    """It counts from the end as Keras 3 does."""

    def forward(self, ids):
        return self.table(torch.where(ids < 0, ids + ROWS, ids))


class Indexed(Embedded):
    def forward(self, ids):
        return self.table.weight[ids]


class Previous(Embedded):
    def forward(self, ids):
        return self.table.weight[ids - 1]


class Bagged(Embedded):
    def forward(self, ids):
        return nn.functional.embedding_bag(ids, self.table.weight)


class Summed(Embedded):
    def forward(self, ids):
        return self.table.weight[ids].sum(1)


class Masked(Embedded):
    def forward(self, ids):
        return (self.table.weight[ids] * (ids >= 0)[..., None]).sum(1)


def exported(folder, model, example=(0, 1, 2), any_rows=True, **keys):
    """Exports the model as a user would, and returns a spec."""
    axes = {"ids": {0: "rows"}, "y": {0: "rows"}} if any_rows else None
    names = {"input_names": ["ids"], "output_names": ["y"], "dynamic_axes": axes}
    torch.onnx.export(model.eval(), (torch.tensor(example),), folder / "m.onnx", dynamo=False, **names)
    return {"name": "m", "model": {"framework": "onnx", "path": "m.onnx", **keys}}


def traced(folder, model):
    torch.jit.trace(model.eval(), torch.tensor([0, 1, 2])).save(folder / "m.pt")
    return {"name": "m", "model": {"framework": "pytorch", "path": "m.pt"}}


def assert_serves(repository, model, sent, fed=None):
    results = predict(repository, pa.table({"ids": sent})).columns[-1].to_pylist()
    np.testing.assert_allclose(results, model(torch.tensor(fed or sent)).detach(), atol=1e-6)


@pytest.mark.graph
@pytest.mark.parametrize(
    ("model_class", "valid", "negative", "any_rows"),
    [
        (Embedded, [0, 4], -1, True),
        (Bagged, [[0, 4], [1, 1]], [2, -1], True),
        (Embedded, [0, 4], -1, False),
        (Offset, [-1, 3], -2, True),
        (Clamped, [0, 99], -1, True),
        (Marked, [-1, 4], -2, True),
    ],
)
@pytest.mark.ci_cases(6, older=1)
def test_an_onnx_file_refuses_the_id_that_its_original_fails_on(tmp_path, model_class, valid, negative, any_rows):
    model = model_class()
    repository = build(tmp_path, exported(tmp_path, model, valid, any_rows))
    assert_serves(repository, model, valid)
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.tensor([negative]))
    try_predict(repository, pa.table({"ids": [negative]})).fails(1, FROM_THE_END)


def test_an_onnx_file_that_counts_from_the_end_itself_is_guarded_too(tmp_path):
    try_predict(build(tmp_path, exported(tmp_path, Wrapped())), pa.table({"ids": [-1]})).fails(1, FROM_THE_END)


def test_only_the_ids_of_a_stack_are_guarded(tmp_path):
    model = Stacked()
    pq.write_table(pa.table({"user": [0.0, 3.0], "age": [-1.5, 2.0]}), tmp_path / "sample.parquet")
    spec = exported(tmp_path, model, [[0.0, 1.0]] * 2, inputs={"ids": ["user", "age"]})
    repository = build(tmp_path, spec | {"sample": "sample.parquet"})
    results = predict(repository, pa.table({"user": [4.0], "age": [-0.5]}))
    np.testing.assert_allclose(results["y"].to_pylist(), model(torch.tensor([[4, -0.5]])).detach(), atol=1e-6)
    try_predict(repository, pa.table({"user": [-1.0], "age": [0.5]})).fails(1, "an id in user is below 0")


def test_an_id_that_the_model_computes_may_count_from_the_end(tmp_path):
    model = Previous()
    assert_serves(build(tmp_path, exported(tmp_path, model)), model, [0, 1])


def test_a_model_that_masks_negative_ids_gets_them(tmp_path):
    model = Masked()
    assert_serves(build(tmp_path, exported(tmp_path, model, [[0, 1, 2]])), model, [[3, -1, -2]])


def test_an_encoder_can_say_that_counting_from_the_end_is_meant(tmp_path):
    model = Indexed()
    spec = exported(tmp_path, model) | {"encoders": {"ids": "where(x < 0, x + 5, x)"}}
    assert_serves(build(tmp_path, spec | {"inputs": {"ids": {"dtype": "int64"}}}), model, [-1, -2, 0])


def test_a_list_may_be_padded_with_a_negative_id(tmp_path):
    model = Summed()
    spec = exported(tmp_path, model, [[0, 1, 2]], inputs={"ids": {"pad": 3, "pad_value": -1}})
    assert_serves(build(tmp_path, spec), model, [[3], [1, 2]], fed=[[3, -1, -1], [1, 2, -1]])


def with_encoder(folder, spec, values):
    (folder / "ids.json").write_text(json.dumps(list(values)))
    return spec | {"encoders": {"ids": {"vocabulary": "ids.json", "unknown": -1}}}


@pytest.mark.parametrize(
    ("save", "model_class", "effect"),
    [
        (traced, Embedded, "fails on"),
        (traced, Indexed, "counts from the end of its table, and takes for the code 4"),
        (exported, Embedded, "counts from the end of its table, and takes for the code 4"),
    ],
)
def test_an_unknown_code_of_minus_one_is_not_served_as_the_last_value(tmp_path, save, model_class, effect):
    spec = with_encoder(tmp_path, save(tmp_path, model_class()), "abcde")
    try_build(tmp_path, spec).fails(2, "encoders.ids.unknown", f"gets the code -1, which the model {effect}")


@pytest.mark.parametrize(
    ("save", "model_class"), [(traced, Indexed), (exported, Indexed), (traced, Offset), (exported, Marked)]
)
def test_an_unknown_code_of_minus_one_may_have_a_row_of_its_own(tmp_path, save, model_class):
    model = model_class()
    repository = build(tmp_path, with_encoder(tmp_path, save(tmp_path, model), "abcd"))
    assert_serves(repository, model, ["d", "stranger"], fed=[3, -1])


def test_the_unknown_code_of_a_candidates_column_is_checked_too(tmp_path):
    spec = with_encoder(tmp_path, traced(tmp_path, Embedded()), "abcde")
    pq.write_table(pa.table({"item": range(100), "ids": ["a"] * 99 + ["stranger"]}), tmp_path / "items.parquet")
    spec |= {
        "tables": {"items": {"path": "items.parquet", "key": "item"}},
        "retrieve": {"item": "item", "sources": {"offered": {"column": "offers"}}},
        "top_k": {"k": 2, "over": "candidates", "score": "OUTPUT__0[0]"},
    }
    try_build(tmp_path, spec).fails(2, "encoders.ids.unknown", "which the model fails on")
