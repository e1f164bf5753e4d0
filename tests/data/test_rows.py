"""Rows that are given in Python."""

import pandas as pd

from gen_ensemble.data.columns import Field
from gen_ensemble.data.rows import conform


def test_times_as_text_may_each_have_a_zone_or_none():
    texts = ["2024-03-15T09:30:00.000000007Z", "2024-03-15 10:30:00+01:00", "2024-03-15T04:00-0530", "2024-03-15", None]
    table = conform([{"time": text} for text in texts], [Field("time", "timestamp", null=-(2**63))])
    expected = [pd.to_datetime(text, utc=True).value if text else None for text in texts]
    assert table["time"].cast("int64").to_pylist() == expected


def test_a_frame_may_have_numbers_for_names():
    table = conform(pd.DataFrame([[1.5, "a"]]), [Field("1", "string"), Field("0", "float64")])
    assert table.to_pylist() == [{"1": "a", "0": 1.5}]
