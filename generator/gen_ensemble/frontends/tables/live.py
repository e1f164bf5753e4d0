"""Opens the spec's `tables` that a feature store holds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from gen_ensemble.data.columns import TypeHint
from gen_ensemble.errors import Key, SpecError, listing, suggest
from gen_ensemble.frontends.tables.feast_registry import Features, read_registry
from gen_ensemble.frontends.tables.supplied import supplied_columns
from gen_ensemble.ir.artifacts import FeatureStore, TableSource
from gen_ensemble.runtime.runners.feast_client import variable
from gen_ensemble.spec.live import FeastSpec
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import Spec


def open_live(name: str, spec: Spec, folder: Path) -> TableSource:
    table, place = spec.tables[name], ("tables", name, "feast")
    feast = table.feast
    assert feast
    for other, own in spec.tables.items():
        if own.feast and other != name and (setting := variable("URL", other)) == variable("URL", name):
            cause = f"{setting} would send both this table and {other} to one store"
            raise SpecError(cause, "Give them names that differ in ASCII letters or digits.", key=("tables", name))
    columns = [one.partition(":")[2] for one in feast.features]
    for column, count in Counter([table.key, *columns]).items():
        if count > 1:
            cause = f"two columns of this table would be named {column}"
            raise SpecError(cause, "Keep one of them.", key=(*place, "features"))
    registered = _registered(feast, folder, place) if feast.repo else {}
    found: dict[str, TypeHint | None] = {column: feature.wanted for column, feature in registered.items()}
    found = found or dict.fromkeys(columns or feast.types, TypeHint())
    for column, kind in feast.types.items():
        if column not in (*found, table.key):
            raise SpecError("the table has no such feature", suggest(column, found), key=(*place, "types", column))
        found[column] = TypeHint(kind, False) if isinstance(kind, str) else TypeHint(kind[0], True)
    for column in columns:
        if found[column] is None:
            raise SpecError(f"Feast's type of {column} has no tensor", "Leave it out.", key=(*place, "features"))
    entity = feast.entity or table.key
    key_types = (feature.join_keys.get(entity) for feature in registered.values())
    # A file's own keys tell better how clients send them, and Feast converts those to its entity's type.
    keys_a_file = any(other.path and other.key == table.key for other in spec.tables.values())
    key_type = TypeHint() if keys_a_file else next(filter(None, key_types), TypeHint())
    shown = {table.key: key_type, **{column: one for column, one in found.items() if one}}
    max_ages = _max_ages(feast, [column for column in table.columns or shown if column != table.key], registered, place)
    slug = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    step = f"{spec.name}_live_{slug if slug == name else list(spec.tables).index(name)}"
    references = dict(zip(columns, feast.features, strict=True))
    store = FeatureStore(
        feast.url, entity, references, feast.service, max_ages, feast.timeout_ms, feast.instances, step
    )
    location = f"the live table {name}"
    supplied = supplied_columns(name, table, location, shown)
    return TableSource(name, location, table.key, supplied, shown, table.missing == "refuse", store)


def _max_ages(feast: FeastSpec, columns: Collection[str], registered: Features, place: Key) -> dict[str, int | None]:
    """By column: the spec's, or else the registry's."""
    if isinstance(feast.max_age, dict):
        stated = feast.max_age
    else:
        stated = {} if feast.max_age is None else dict.fromkeys(columns, feast.max_age)
    for column in stated:
        if column not in columns:
            raise SpecError("the table has no such column", suggest(column, columns), key=(*place, "max_age", column))
    for column, feature in registered.items():
        if column in columns and feature.expiring_sources and stated.get(column) != 0:
            raise SpecError(
                f"Feast computes {column} on demand from {listing(feature.expiring_sources)}, whose values have a ttl. "
                "Its Python server uses expired ones too, where training saw null, and does not tell their age",
                "Read that view's own features, and compute this one in the workflow. If its values never get that "
                f"old, add `max_age: {{{column!r}: none}}`.",
                key=place,
            )
    ttls = {column: feature.ttl for column, feature in registered.items()}
    return {column: stated.get(column, ttls.get(column)) for column in columns}


def _registered(feast: FeastSpec, folder: Path, place: Key) -> Features:
    registry = read_registry(resolve(folder, str(feast.repo)))
    if feast.service:
        if feast.service not in registry.services:
            remedy = suggest(feast.service, registry.services) or "Run `feast apply`."
            raise SpecError(f"the registry has no service {feast.service}", remedy, key=(*place, "service"))
        return dict(registry.services[feast.service])
    known = {f"{view}:{name}": one for view, features in registry.views.items() for name, one in features.items()}
    for at, reference in enumerate(feast.features):
        if reference not in known:
            remedy = suggest(reference, known) or "Run `feast apply`."
            raise SpecError(f"the registry has no feature {reference}", remedy, key=(*place, "features", at))
    return {reference.partition(":")[2]: known[reference] for reference in feast.features}
