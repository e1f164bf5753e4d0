"""Workflows that the real NVTabular fitted on each type of pandas column, built from nothing but their path."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.support import build, predict, try_build
from tests.support.fitting import fit, nvt, transform
from tests.support.parity import assert_same

ops = nvt.ops
TRAINING, LATER = [0, 1, 1, 2, 2, 2, 3, None], [2, 0, 5, None, 1, 3]


def column(make, dtype=object, nulls=True):
    return lambda numbers: pd.Series(
        [make(n or 0) if n is not None or not nulls else None for n in numbers], dtype=dtype
    )


def moment(number):
    """Nine hours apart, so that a time in Tokyo taken for one in UTC is another known key."""
    return pd.Timestamp("2024-03-01", tz="UTC") + pd.Timedelta(hours=9 * number)


COLUMNS = {
    "text_category": column("é{}".format, "category"),
    "digit_category": column("00{}".format, "category"),
    "int_category": column(lambda n: 2**60 + n, "category", nulls=False),
    "float_category": column(lambda n: n / 4, "category", nulls=False),
    "tokyo": column(moment, "datetime64[ns, Asia/Tokyo]"),
    "utc": column(moment, "datetime64[ns, UTC]"),
    "naive": column(lambda n: moment(n).tz_localize(None), "datetime64[ns]"),
    "date": column(lambda n: datetime.date(2024, 2, 20 + n)),
    "duration": column(lambda n: pd.Timedelta(seconds=n), "timedelta64[ns]"),
    "decimal": column(decimal.Decimal),
    "bytes": column(lambda n: f"é{n}".encode()),
    "object_int": column(int, nulls=False),
    "object_bool": column(lambda n: n % 2 == 0),
    "boolean": column(lambda n: n % 2 == 0, "boolean", nulls=False),
    **{name: column(str, name) for name in ("string", "string[pyarrow]")},
    **{name: column(int, name) for name in ("Int32", "Int64", "Float32", "Float64", "int64[pyarrow]")},
    **{name: column(int, name, nulls=False) for name in ("Int8", "UInt16", "uint8", "uint32", "uint64")},
}


def frame(numbers):
    rows = pd.DataFrame({name.replace("[pyarrow]", "_arrow"): make(numbers) for name, make in COLUMNS.items()})
    return rows.assign(label=np.arange(len(rows)) % 3)


def spec(**workflow):
    return {"name": "w", "workflow": {"path": "workflow", **workflow}}


@pytest.mark.parametrize("engine", ["compiled", "nvtabular"])
@pytest.mark.ci_cases(1)
def test_every_type_is_encoded_as_nvtabular_does(tmp_path, engine):
    names = list(frame(TRAINING).drop(columns="label"))
    workflow = fit(
        tmp_path, names >> ops.AddTags(["a"]) >> ops.Rename(postfix="_id") >> ops.Categorify(), frame(TRAINING)
    )
    assert "tokyo is sent as timestamp" in try_build(tmp_path, spec(engine=engine)).passes().err
    assert_same(predict(tmp_path / "out/model_repository", pa.table(frame(LATER))), transform(workflow, frame(LATER)))


@pytest.mark.parametrize("engine", ["compiled", "nvtabular"])
def test_statistics_and_combined_keys_tell_types_too(tmp_path, engine):
    output = ["text_category", "tokyo"] >> ops.TargetEncoding("label", kfold=1)
    output += ["int_category"] >> ops.JoinGroupby(["label"], stats=["sum"])
    output += [["date", "utc"]] >> ops.Categorify(encode_type="combo")
    workflow, rows = fit(tmp_path, output, frame(TRAINING[:-1])), frame([2, 0, 5, 1])
    assert_same(predict(build(tmp_path, spec(engine=engine)), pa.table(rows)), transform(workflow, rows))


def test_narrow_nullable_types_take_nulls_when_sent_wider(tmp_path):
    rows = pd.DataFrame({"a": pd.array([True, None, False, True]), "b": pd.array([1, 1, None, 2], "Int8")})
    workflow = fit(tmp_path, ["a", "b"] >> ops.Categorify(), rows)
    repository = build(tmp_path, spec() | {"inputs": {"*": {"dtype": "int32"}}})
    assert_same(predict(repository, pa.table(rows)), transform(workflow, rows))


def test_keys_that_no_tensor_holds_are_refused(tmp_path):
    fit(tmp_path, ["a"] >> ops.Categorify(), pd.DataFrame({"a": [decimal.Decimal("1.5"), decimal.Decimal("2.5")]}))
    try_build(tmp_path, spec()).fails(1, "decimal128", "fit again")


@pytest.mark.graph
@pytest.mark.parametrize("zone", ["America/St_Johns", "+05:30"])
def test_the_calendar_of_a_zoned_time_is_local_and_its_zone_is_never_guessed(tmp_path, zone):
    changes = [pd.date_range(day, periods=200, freq="17min", tz="UTC") for day in ("2006-04-01", "2024-11-02")]
    times = pd.Series(changes[0].append(changes[1]).tz_convert(zone))
    rows = pd.DataFrame({"a": times, "b": times})
    clock = (
        ["a", "b"]
        >> ops.LambdaOp(lambda x: x.dt.hour * 60 + x.dt.minute, dtype=np.int64)
        >> ops.Rename(postfix="_clock")
    )
    workflow = fit(tmp_path, clock + (["a"] >> ops.Categorify()), rows)
    plain = "x.dt.hour * 60 + x.dt.minute"
    typed = {"inputs": {"b": {"dtype": "timestamp"}}}
    try_build(tmp_path, spec(functions={"lambda_a_b": plain})).fails(2, "column b", "time with a zone")
    try_build(tmp_path, spec(functions={"lambda_a_b": plain}) | typed).fails(2, "does not record which", "tz_convert")
    try_build(tmp_path, spec(engine="nvtabular") | typed).fails(2, "reads the calendar")
    functions = {"lambda_a_b": {"a": plain, "b": plain.replace("x.dt", f"x.dt.tz_convert({zone!r}).dt")}}
    assert_same(predict(build(tmp_path, spec(functions=functions) | typed), pa.table(rows)), transform(workflow, rows))
