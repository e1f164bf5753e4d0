"""Registers two feature views, and fills them from the shop's files."""

import pandas as pd
from feast import Entity, FeatureStore, FeatureView, Field, FileSource
from feast.types import Array, Float32, Int64, String

VIEWS = {
    "users": ("user_id", Int64, "../users.parquet", {"country": String, "age": Float32, "bought": Array(String)}),
    "stock": ("item_id", String, "../items.parquet", {"stock": Int64}),
}

store = FeatureStore(".")
for name, (key, key_type, path, features) in VIEWS.items():
    entity = Entity(name=key, value_type=key_type.to_value_type())
    schema = [Field(name=column, dtype=kind) for column, kind in {key: key_type, **features}.items()]
    source = FileSource(name=name, path=path, timestamp_field="written")
    store.apply([entity, FeatureView(name=name, entities=[entity], schema=schema, source=source)])
    store.write_to_online_store(name, pd.read_parquet(path).assign(written=pd.Timestamp("2024-01-01", tz="UTC")))
