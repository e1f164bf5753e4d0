"""The gateway's direct conversions give what `predict`'s way through Arrow gives, or leave the rows to it."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from gen_ensemble.data.columns import Field, default_marker, storage
from gen_ensemble.data.contract import BatchingConstraints, Contract, Output
from gen_ensemble.errors import Refused
from gen_ensemble.runtime.tensors import Encoded, decode

pytest.importorskip("fastapi")
from gen_ensemble.tools.gateway.direct import DirectCodec
from gen_ensemble.tools.gateway.results import ResultModel, columns_of
from gen_ensemble.tools.gateway.rows import RowModel, as_table

VALUES = {
    "bool": [True, False],
    "int8": [-128, -1, 127],
    "int32": [-(2**31), -1, 7],
    "int64": [-(2**63), -1, 2**53 + 1],
    "uint64": [0, 2**64 - 1],
    "float32": [0.1, -1.0, 3, -0.0, 1e-50, float(np.finfo("f4").min)],
    "float64": [0.1, -1.0, 1e300],
    "string": ["", "é|b", "<null>", "[1]"],
    "timestamp": ["1969-12-31T23:59:59.000000001Z", "2024-03-15"],
}
SHAPES = [None, None, None, (-1,), (-1, 1), (-1, 3), (-1, -1), (-1, 2, 1), (2,), (1,), (1, 2)]


def random_field(rng, name):
    kind = rng.choice(list(VALUES))
    dtype = storage(kind)
    markers = [None, default_marker(dtype), *([-1] if dtype.kind in "if" and kind != "timestamp" else [])]
    is_list = rng.random() < 0.3
    field = Field(name, kind, is_list, rng.choice(markers), None if is_list else rng.choice(SHAPES))
    if is_list and kind == "string" and rng.random() < 0.5:
        return replace(field, separator="|", default='"a| b"')
    return replace(field, default=json.dumps(random_cell(rng, field))) if rng.random() < 0.3 else field


def random_cell(rng, field):
    def nested(shape):
        if shape:
            return [nested(shape[1:]) for _ in range(abs(shape[0]) + (shape[0] < 0))]
        takes_null = field.null is not None or field.dtype.kind == "f"
        return None if takes_null and rng.random() < 0.2 else rng.choice(VALUES[field.type])

    if field.is_list:
        return None if rng.random() < 0.2 else nested([rng.randrange(3)])
    return nested(field.inner if field.inner != (1,) else ())


@pytest.mark.parametrize("seed", range(4))
def test_rows_become_the_same_tensors(seed):
    rng = random.Random(seed)
    compared = 0
    for _ in range(100):
        fields = (Field("id", "int64"), random_field(rng, "x"))
        rows = [{"id": 1, "x": random_cell(rng, fields[1])} for _ in range(rng.randint(1, 3))]
        if fields[1].default:
            del rows[0]["x"]
        rows, _ = RowModel(fields, {}).parse(json.dumps(rows).encode())
        request = DirectCodec(Contract(8, fields, ())).encode(rows)
        try:
            expected = Encoded(as_table(rows, fields), fields).request(0, len(rows))
        except Refused:
            continue
        assert request.keys() == expected.keys()
        for name, tensor in expected.items():
            np.testing.assert_array_equal(request[name], tensor, strict=True, err_msg=f"{fields[1]} {rows}")
        compared += 1
    assert compared > 80


@pytest.mark.parametrize(
    ("field", "cells"),
    [
        (Field("x", "int8"), [128]),
        (Field("x", "int64"), [1.5]),
        (Field("x", "int64"), ["7"]),
        (Field("x", "int64"), [None]),
        (Field("x", "int64"), [[1]]),
        (Field("x", "bool"), [2]),
        (Field("x", "string"), ["a\0"]),
        (Field("x", "string", is_list=True), ["ab"]),
        (Field("x", "int64", shape=(-1, -1)), [[1], [1, 2, 3]]),
        (Field("x", "int64", shape=(-1, 2)), [[1, 2, 3]]),
        (Field("x", "int64"), [1, 1, 1]),
        (Field("shared", "int64"), [1, 2]),
    ],
)
def test_rows_that_are_wrong_or_need_several_requests_are_left_alone(field, cells):
    contract = Contract(2, (field,), (), BatchingConstraints(shared=("shared",)))
    assert DirectCodec(contract).encode([{field.name: cell} for cell in cells]) is None


def random_tensor(rng, output, *shape):
    values = [0, 5] if output.type == "timestamp" else VALUES[output.type]
    values = [*values, *([] if output.null is None else [output.null]), *([math.inf] * (output.dtype.kind == "f"))]
    return np.array(rng.choices(values, k=math.prod(shape)), output.dtype).reshape(shape)


@pytest.mark.parametrize("seed", range(4))
def test_responses_become_the_same_results(seed):
    rng = random.Random(seed)
    k = 3
    for _ in range(100):
        field = random_field(rng, "x")
        ranked = rng.random() < 0.5
        scalar = ranked or field.is_list or rng.random() < 0.5
        output = Output("x", field.type, field.is_list, field.null, ranked=ranked, scalar=scalar)
        counts = [rng.randint(0, k) for _ in range(rng.randint(0, 3))]
        response = {"count": np.array(counts, np.int32).reshape(-1, 1)}
        if output.is_list:
            lengths = [rng.randrange(3) * (place < count) for count in counts for place in range(k if ranked else 1)]
            response["x__out__values"] = random_tensor(rng, output, sum(lengths))
            response["x__out__offsets"] = np.cumsum([0, *lengths], dtype=np.int32)
        else:
            response["x__out"] = random_tensor(
                rng, output, len(counts), *([k] if ranked else [1] if scalar else [2, 1])
            )
        contract = Contract(8, (), (output, Output("count", "int32", suffix="")), top_k="rows" if ranked else None)
        convert = ResultModel(contract).convert
        expected = convert(columns_of(decode(response, contract.outputs)))
        assert convert(DirectCodec(contract).decode(response)) == expected, output
