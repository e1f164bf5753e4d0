"""A formula never reads the UTC calendar of a time that pandas would read by its local clock."""

import pandas as pd
import pytest

import gen_ensemble
from tests.support import build, try_build

TIMES = pd.Series(pd.to_datetime(["2024-03-02 06:00", "2024-03-04 22:00"])).dt.tz_localize("Asia/Tokyo")
LOCAL = "added.dt.tz_convert('Asia/Tokyo').dt.tz_localize(None)"


def spec_of(folder, features, times=TIMES, **keys):
    pd.DataFrame({"item": [1, 2], "added": times}).to_parquet(folder / "items.parquet")
    return {
        "name": "shop",
        "tables": {"items": {"path": "items.parquet", "key": "item"}},
        "features": features,
        "retrieve": {"item": "item", "sources": {"all": {"sort": "-item", "k": 2}}, "exclude": ["seen"]},
        "top_k": {"k": 2, "over": "candidates"},
        "keep": ["value"],
        **keys,
    }


@pytest.mark.parametrize(
    "features",
    [
        {"value": "added.dt.hour"},
        {"value": "added > '2024-03-02'"},
        {"value": "added.dt.tz_localize(None)"},
        {"value": "later.dt.day", "later": "added + timedelta(1)"},
    ],
)
def test_the_clock_must_be_named(tmp_path, features):
    try_build(tmp_path, spec_of(tmp_path, features)).fails(2, "features.value", "Asia/Tokyo")


def test_a_zone_that_the_spec_states_counts_too(tmp_path):
    stated = {"added": {"timezone": "Asia/Tokyo"}}
    spec = spec_of(tmp_path, {"value": "added.dt.hour"}, TIMES.dt.tz_convert(None), inputs=stated)
    try_build(tmp_path, spec).fails(2, LOCAL)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"value": f"{LOCAL}.dt.hour"}, TIMES.dt.hour),
        ({"value": f"{LOCAL} > '2024-03-02'"}, TIMES > "2024-03-02"),
        ({"value": "local.dt.hour", "local": "added.dt.tz_convert('Asia/Tokyo')"}, TIMES.dt.hour),
        ({"value": "local.dt.hour + len(seen)", "local": "added.dt.tz_convert('Asia/Tokyo')"}, TIMES.dt.hour),
        ({"value": "added.dt.tz_convert(None).dt.hour"}, TIMES.dt.tz_convert(None).dt.hour),
        ({"value": "added.dt.second"}, TIMES.dt.second),
        ({"value": "epoch(added, 's')"}, TIMES.map(pd.Timestamp.timestamp)),
    ],
)
def test_a_named_clock_gives_what_pandas_does(tmp_path, features, expected):
    (result,) = gen_ensemble.load(build(tmp_path, spec_of(tmp_path, features))).predict([{"seen": []}]).to_pylist()
    assert result["value"] == expected.tolist()


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_an_offset_in_a_text_file_counts_too(tmp_path, suffix):
    spec = spec_of(tmp_path, {"value": "added.dt.hour"}, tables={"items": {"path": f"items.{suffix}", "key": "item"}})
    items = pd.DataFrame({"item": [1, 2], "added": TIMES.astype(str)})
    items.to_csv(tmp_path / "items.csv", index=False)
    items.to_json(tmp_path / "items.jsonl", orient="records", lines=True)
    advised = "added.dt.tz_convert('+09:00').dt.tz_localize(None)"
    try_build(tmp_path, spec).fails(2, advised)
    repository = build(tmp_path, spec | {"features": {"value": f"{advised}.dt.hour"}})
    (result,) = gen_ensemble.load(repository).predict([{"seen": []}]).to_pylist()
    assert result["value"] == TIMES.dt.hour.tolist()


def test_the_zone_of_a_list_counts_too(tmp_path):
    spec = spec_of(tmp_path, {"value": "added[0].dt.hour"}, [[time] for time in TIMES])
    try_build(tmp_path, spec).fails(2, "Asia/Tokyo")
