"""The tests' feature repository. It runs in Feast's environment. As a script, it writes files' rows to their views."""

import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
from feast import Entity, FeatureService, FeatureStore, FeatureView, Field, FileSource, ValueType
from feast.on_demand_feature_view import on_demand_feature_view
from feast.types import Array, Bool, Bytes, Float32, Float64, Int32, Int64, String, UnixTimestamp


def view(name, *entities, ttl=timedelta(0), **features):
    source = FileSource(name=name, path="unused.parquet", timestamp_field="written")
    keys = [Field(name=one.join_key, dtype=String if one.value_type == ValueType.STRING else Int64) for one in entities]
    schema = [*keys, *(Field(name=feature, dtype=kind) for feature, kind in features.items())]
    return FeatureView(name=name, entities=list(entities), schema=schema, source=source, ttl=ttl)


user, brand, account = (Entity(name=name, value_type=ValueType.INT64) for name in ("user", "brand", "account"))
item = Entity(name="item", value_type=ValueType.STRING)
scalars = {
    "i32": Int32,
    "i64": Int64,
    "f32": Float32,
    "f64": Float64,
    "text": String,
    "flag": Bool,
    "at": UnixTimestamp,
}

users = view("users", user, budget=Float64, owned=Array(String), liked=Array(String))
stock = view("stock", item, price=Float32, brand=Int64)
brands = view("brands", brand, rating=Float64)
kinds = view("kinds", account, open=Bool, **scalars, **{f"{name}_list": Array(kind) for name, kind in scalars.items()})
blobs = view("blobs", account, blob=Bytes)
profile = FeatureService(name="profile", features=[users])
today = view("today", user, ttl=timedelta(days=1), clicks=Int64, viewed=Array(String))
lifetime = view("lifetime", user, orders=Int64)
pairs = view("pairs", user, item, price=Float32)
offers = FeatureService(name="offers", features=[stock.with_name("list"), pairs])
activity = FeatureService(name="activity", features=[today, lifetime])


@on_demand_feature_view(sources=[today], schema=[Field(name="twice", dtype=Int64)], mode="python")
def derived(inputs):
    return {"twice": [None if clicks is None else 2 * clicks for clicks in inputs["clicks"]]}


if __name__ == "__main__":
    store = FeatureStore(".")
    for path in map(Path, sys.argv[1:]):
        rows = pq.read_table(path).to_pylist()
        # Feast makes floats of the integers in a column that has a null.
        for part in ([row for row in rows if (None in row.values()) == nulls] for nulls in (False, True)):
            if part:
                store.write_to_online_store(path.stem, pd.DataFrame(part).assign(written=datetime.now(UTC)))
