"""The features of a Feast repository, from the registry file that `feast apply` writes. None of its code is run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from google.protobuf import duration_pb2, empty_pb2, unknown_fields
from google.protobuf.message import DecodeError

from gen_ensemble.data.columns import TypeHint
from gen_ensemble.errors import Error

_SCALARS = {2: "string", 3: "int32", 4: "int64", 5: "float64", 6: "float32", 7: "bool", 8: "timestamp"}
# By the numbers of Feast's ValueType. Sets come as lists, and UUIDs as text.
_TYPES = {
    **{number: TypeHint(kind, False) for number, kind in _SCALARS.items()},
    **{number + step: TypeHint(kind, True) for number, kind in _SCALARS.items() for step in (10, 21)},
    **{number: TypeHint("string", number > 37) for number in range(36, 42)},
    48: TypeHint("timestamp", False),
}
# The numbers of fields in the message Registry.
_ENTITIES = 1
_ON_DEMAND_VIEWS = 8
_SERVICES = 7
_TYPES_INSTEAD = "Or give `types` in place of `repo`."
# A message, by the numbers of its fields.
_Message = dict[int, list[Any]]


class _Layout(NamedTuple):
    """The numbers of fields in the spec of a stored view."""

    features: int
    join_keys: int
    ttl: int


# Feature views and stream feature views, by their field in the Registry.
_STORED_VIEWS = {6: _Layout(features=4, join_keys=12, ttl=6), 14: _Layout(features=4, join_keys=5, ttl=9)}


@dataclass(frozen=True)
class FeastFeature:
    # None if its type has no tensor.
    wanted: TypeHint | None
    # The types of its view's join keys.
    join_keys: dict[str, TypeHint | None]
    # The seconds after which a value is null in training data. 0 is never.
    ttl: int = 0
    # For a feature that is computed on demand: the views with a ttl that it may read.
    expiring_sources: tuple[str, ...] = ()


Features = dict[str, FeastFeature]


@dataclass(frozen=True)
class Registry:
    views: dict[str, Features]
    # A service's features have their full names.
    services: dict[str, Features]


def full_name(view: str, feature: str) -> str:
    return f"{view}__{feature}"


def _fields(data: bytes) -> _Message:
    """A message by the numbers of its fields, which needs none of Feast's classes."""
    found = defaultdict(list)
    for unknown in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data)):
        found[unknown.field_number].append(unknown.data)
    return found


def _name(message: _Message) -> str:
    return str(message[1][0].decode())


def _types(messages: list[bytes]) -> dict[str, TypeHint | None]:
    """Of features or entities, both of which begin with a name and a type."""
    return {_name(message): _TYPES.get([*message[2], 0][0]) for message in map(_fields, messages)}


def _specs(registry: _Message, kind: int, project: bytes, project_field: int = 2) -> dict[str, _Message]:
    specs = (_fields(_fields(entry)[1][0]) for entry in registry[kind])
    return {_name(spec): spec for spec in specs if spec[project_field] == [project]}


def _stored_view(spec: _Message, layout: _Layout, entities: dict[str, _Message]) -> Features:
    # A view lists a join key only where its schema or its source showed it. The entity may tell the type too.
    own_entities = [entities[name.decode()] for name in spec[3] if name.decode() in entities]
    join_keys = {entity[4][0].decode(): _TYPES.get([*entity[2], 0][0]) for entity in own_entities}
    join_keys |= _types(spec[layout.join_keys])
    ttl = duration_pb2.Duration.FromString(b"".join(spec[layout.ttl])).seconds
    return {name: FeastFeature(wanted, join_keys, ttl) for name, wanted in _types(spec[layout.features]).items()}


def _on_demand_view(spec: _Message, views: dict[str, Features]) -> Features:
    sources = {name: views.get(name, {}).values() for name in (_name(_fields(entry)) for entry in spec[4])}
    join_keys = {key: kind for read in sources.values() for feature in read for key, kind in feature.join_keys.items()}
    is_stored = any(spec[12])  # write_to_online_store
    expiring = tuple(name for name, read in sorted(sources.items()) if any(feature.ttl for feature in read))
    return {
        name: FeastFeature(wanted, join_keys, expiring_sources=() if is_stored else expiring)
        for name, wanted in _types(spec[3]).items()
    }


def _service(spec: _Message, views: dict[str, Features]) -> Features:
    features = {}
    for projection in map(_fields, spec[3]):
        aliases = {_name(entry): entry[2][0].decode() for entry in map(_fields, projection[4])}  # join_key_map
        view = b"".join(projection[3]).decode() or _name(projection)  # feature_view_name_alias
        for name, wanted in _types(projection[2]).items():
            feature = views.get(_name(projection), {}).get(name, FeastFeature(wanted, {}))
            join_keys = {aliases.get(key, key): kind for key, kind in feature.join_keys.items()}
            features[full_name(view, name)] = replace(feature, join_keys=join_keys)
    return features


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
        entities = _specs(registry, _ENTITIES, project, project_field=9)
        views = {
            name: _stored_view(spec, layout, entities)
            for kind, layout in _STORED_VIEWS.items()
            for name, spec in _specs(registry, kind, project).items()
        }
        for name, spec in _specs(registry, _ON_DEMAND_VIEWS, project).items():
            views[name] = _on_demand_view(spec, views)
        services = {name: _service(spec, views) for name, spec in _specs(registry, _SERVICES, project).items()}
    except (DecodeError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise Error("this is not a registry of Feast's", f"Run `feast apply`. {_TYPES_INSTEAD}", where=path) from error
    return Registry(views, services)
