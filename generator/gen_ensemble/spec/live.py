"""The keys of `tables.NAME.feast`, and the rules that span them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gen_ensemble.errors import Key, Problem
from gen_ensemble.sections import ColumnType, OneOrMore, Section, Text, matching


def _list_type(value: object) -> object:
    """`list[int64]` may be written as Python does."""
    return [found[1]] if isinstance(value, str) and (found := re.fullmatch(r"list[\[<](\w+)[\]>]", value)) else value


Reference = Annotated[Text, matching(r"[^:]+:[^:]+", "write a feature as VIEW:FEATURE")]
FeatureType = Annotated[
    ColumnType | Annotated[list[ColumnType], Field(min_length=1, max_length=1)], BeforeValidator(_list_type)
]
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
# As in Feast, an age of 0 is no limit.
_NO_LIMIT = 0


def _seconds(age: object) -> int:
    if age == "none":
        return _NO_LIMIT
    found = re.fullmatch(r"([0-9]{1,9}) ?([smhd]?)", str(age))
    if not found:
        raise ValueError(f"{age!r} is no age: write whole seconds, a time such as 90m, 36h or 7d, or `none`")
    return int(found[1]) * _SECONDS[found[2] or "s"]


def _ages(value: object) -> object:
    if isinstance(value, dict):
        return {column: _seconds(age) for column, age in value.items()}
    return None if value is None else _seconds(value)


MaxAge = Annotated[
    int | dict[str, int] | None, BeforeValidator(_ages, json_schema_input_type=int | str | dict[str, int | str] | None)
]


class FeastSpec(Section):
    url: Text
    """Feast's feature server, as http://HOST:PORT. `GEN_ENSEMBLE_FEAST_URL_NAME` overrides it when served."""
    features: list[Reference] = []
    """The features, each as VIEW:FEATURE. A column is named after its feature, and also VIEW__FEATURE."""
    service: Text | None = None
    """A feature service, in place of `features`."""
    repo: Text | None = None
    """The folder with `feature_store.yaml`, whose registry tells the features' types and `ttl`."""
    types: dict[Text, FeatureType] = {}
    """By column: its type, or that in brackets for a list. Default: the registry's, the workflow's or the sample's."""
    max_age: MaxAge = None
    """An older value is null, as in training: seconds, a time such as `36h` or `7d`, or `none`. It is for all columns,
    or given by column. Default: the `ttl` of each feature's view in the registry."""
    entity: OneOrMore | None = None
    """Feast's join key, or one for each key. Default: the table's `key`."""
    timeout_ms: Annotated[int, Field(ge=1, le=600_000)] = 200
    """How long a call may take before it fails its request."""
    instances: Annotated[int, Field(ge=1, le=1024)] = 4
    """How many calls run at once, each in a process of its own. Tables that are read side by side take the largest."""


def _key_rules(keys: object, others: dict[Key, object], spec_path: Key) -> Iterator[Problem]:
    """`others` are the settings that name one column for each key."""
    count = len(keys) if isinstance(keys, list) else 1
    if isinstance(keys, list) and len(set(map(str, keys))) < count:
        yield Problem("a column is listed twice", "List it once.", key=(*spec_path, "key"))
    for place, names in others.items():
        if names is not None and (given := len(names) if isinstance(names, list) else 1) != count:
            cause = f"it names {given} column{'' if given == 1 else 's'}, and `key` {count}"
            yield Problem(cause, "Name one for each key, in the same order.", key=(*spec_path, *place))


def table_rules(table: dict[Any, Any], spec_path: Key) -> Iterator[Problem]:
    feast = table.get("feast")
    entity = feast.get("entity") if isinstance(feast, dict) else None
    yield from _key_rules(table.get("key"), {("by",): table.get("by"), ("feast", "entity"): entity}, spec_path)
    if feast is None and table.get("path") is None:
        yield Problem(
            "this key is required", "The table's file. Or give `feast` for a live one.", key=(*spec_path, "path")
        )
    if not isinstance(feast, dict):
        return
    if table.get("path") is not None:
        yield Problem("a table is either a file or live", "Remove `path` or `feast`.", key=(*spec_path, "path"))
    if bool(feast.get("features")) == (feast.get("service") is not None):
        yield Problem(
            "a live table needs either `features` or a `service`", "Give just one.", key=(*spec_path, "feast")
        )
    if feast.get("service") is not None and feast.get("repo") is None and not feast.get("types"):
        yield Problem("nothing tells its features", "Add `repo` or `types`.", key=(*spec_path, "feast", "service"))
    # The address is not repeated, since it may hold a password.
    if isinstance(url := feast.get("url"), str) and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
        remedy = "A token goes into the server's environment, as GEN_ENSEMBLE_FEAST_TOKEN."
        yield Problem("expected http://HOST:PORT or https://HOST:PORT", remedy, key=(*spec_path, "feast", "url"))
