"""The features of a Feast repository, from the registry file that `feast apply` writes. None of its code is run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from google.protobuf import empty_pb2, unknown_fields
from google.protobuf.message import DecodeError

from gen_ensemble.errors import Error
from gen_ensemble.graph.resolver import Wanted

_SCALARS = {2: "string", 3: "int32", 4: "int64", 5: "float64", 6: "float32", 7: "bool", 8: "timestamp"}
# By the numbers of Feast's ValueType. Sets come as lists, and UUIDs as text.
_TYPES = {
    **{number: Wanted(kind, False) for number, kind in _SCALARS.items()},
    **{number + step: Wanted(kind, True) for number, kind in _SCALARS.items() for step in (10, 21)},
    **{number: Wanted("string", number > 37) for number in range(36, 42)},
    48: Wanted("timestamp", False),
}
# In the message Registry: the field of each kind of view, and that of the features in its spec. Then that of services.
_VIEWS, _SERVICES = {6: 4, 8: 3, 14: 4}, 7
_TYPES_INSTEAD = "Or give `types` in place of `repo`."
# By name. None is a type that has no tensor.
Features = dict[str, Wanted | None]


@dataclass(frozen=True)
class Registry:
    views: dict[str, Features]
    services: dict[str, Features]


def _fields(data: bytes) -> dict[int, list[Any]]:
    """A message by the numbers of its fields, which needs none of Feast's classes."""
    found = defaultdict(list)
    for one in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data)):
        found[one.field_number].append(one.data)
    return found


def _features(messages: list[bytes]) -> Features:
    return {one[1][0].decode(): _TYPES.get([*one[2], 0][0]) for one in map(_fields, messages)}


def read_registry(folder: Path) -> Registry:
    settings = folder / "feature_store.yaml"
    try:
        store = yaml.safe_load(settings.read_bytes())
        project, location = store["project"].encode(), store.get("registry", "data/registry.db")
        location = location["path"] if isinstance(location, dict) else location
        path = folder / location.removeprefix("file://")
    except (OSError, yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        raise Error("this is not a Feast repository's feature_store.yaml", _TYPES_INSTEAD, where=settings) from error
    if not path.is_file():  # a database's address is not repeated, since it may hold a password
        raise Error("its registry is not a file here", f"Run `feast apply`. {_TYPES_INSTEAD}", where=settings)
    try:
        registry = _fields(path.read_bytes())

        def specs(kind: int) -> dict[str, dict[int, list[Any]]]:
            found = (_fields(_fields(one)[1][0]) for one in registry[kind])
            return {one[1][0].decode(): one for one in found if one[2] == [project]}

        views = {name: _features(one[field]) for kind, field in _VIEWS.items() for name, one in specs(kind).items()}
        services = {
            name: _features([feature for view in one[3] for feature in _fields(view)[2]])
            for name, one in specs(_SERVICES).items()
        }
    except (DecodeError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise Error("this is not a registry of Feast's", f"Run `feast apply`. {_TYPES_INSTEAD}", where=path) from error
    return Registry(views, services)
