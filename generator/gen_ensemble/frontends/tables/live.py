"""Opens the spec's `tables` that a feature store holds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from gen_ensemble.data.columns import TypeHint
from gen_ensemble.errors import Key, SpecError, listing, suggest
from gen_ensemble.frontends.tables.feast_registry import FeastFeature, Features, full_name, read_registry
from gen_ensemble.frontends.tables.supplied import renamed, table_source
from gen_ensemble.ir.artifacts import FeatureStore, TableSource
from gen_ensemble.runtime.runners.feast_client import variable
from gen_ensemble.sections import as_tuple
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
    features = _features(feast, table.keys, folder, place)
    full_names = _needs_full_names(features, place)
    answering = _names_of(features)
    location = f"the live table {name}"
    # A column's stored name is the one under which Feast's answer has it.
    answered = {full: full if full_names else _short(full) for full in features}
    before_rename = {new: old for old, new in table.rename.items()}
    own_keys = [before_rename.get(key, key) for key in table.keys]
    for key in own_keys:
        if key in answering:
            cause = f"two columns of this table would be named {key}"
            raise SpecError(cause, "Keep one of them.", key=(*place, "features"))
    entities = as_tuple(feast.entity) or tuple(own_keys)

    types: dict[str, TypeHint | None] = {full: feature.wanted for full, feature in features.items()}
    for key, read, entity in zip(table.keys, table.by_columns or table.keys, entities, strict=True):
        # A file's own keys tell better how clients send them, and Feast converts those to its entity's type.
        keys_a_file = any(other.path and read in (other.by_columns or other.keys) for other in spec.tables.values())
        registered = (feature.join_keys.get(entity) for feature in features.values())
        types[key] = TypeHint() if keys_a_file else next(filter(None, registered), TypeHint())
    for column, kind in feast.types.items():
        if column not in (*answering, *table.keys):
            raise SpecError("the table has no such feature", suggest(column, answering), key=(*place, "types", column))
        stated = TypeHint(kind, False) if isinstance(kind, str) else TypeHint(kind[0], True)
        types[answering.get(column, column)] = stated
    for full in features if feast.features else ():
        if types[full] is None:
            raise SpecError(f"Feast's type of {_short(full)} has no tensor", "Leave it out.", key=(*place, "features"))

    present = [*own_keys, *(column for column, full in answering.items() if types[full])]
    meant = {column: answering.get(own, column) for column, own in renamed(name, table, location, present).items()}
    if table.columns is not None:
        aliases = [meant[column] for column in table.columns if meant.get(column) in meant]
        table = table.model_copy(update={"columns": list(dict.fromkeys([*table.columns, *aliases]))})
    source = table_source(
        name,
        table,
        location,
        {column: answered.get(full, full) for column, full in meant.items()},
        {column: types[full] or TypeHint() for column, full in meant.items()},
    )
    stored = {source.stored_name(column) for column in source.columns}
    supplied = {full: feature for full, feature in features.items() if answered[full] in stored}
    max_ages = {answered[full]: age for full, age in _max_ages(feast, supplied, place).items()}
    slug = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    step = f"{spec.name}_live_{slug if slug == name else list(spec.tables).index(name)}"
    references = {answered[full_name(*reference.split(":"))]: reference for reference in feast.features}
    store = FeatureStore(
        feast.url, entities, references, feast.service, max_ages, feast.timeout_ms, feast.instances, step, full_names
    )
    ambiguous = {
        table.prefix + short: [table.prefix + full for full in _sharing(short, features)]
        for short in map(_short, supplied)
        if short not in answering and table.columns is None and not table.rename.keys() & _sharing(short, features)
    }
    return replace(source, store=replace(store, ambiguous=ambiguous))


def _short(name: str) -> str:
    """Feast allows no `__` in a view's name."""
    return name.split("__", 1)[-1]


def _sharing(short: str, features: Collection[str]) -> list[str]:
    return [full for full in features if _short(full) == short]


def _names_of(features: Collection[str]) -> dict[str, str]:
    """Returns the full name of each feature, by itself and by its short name if no other has that."""
    counts = Counter(map(_short, features))
    return {_short(full): full for full in features if counts[_short(full)] == 1} | {full: full for full in features}


def _needs_full_names(features: Collection[str], place: Key) -> bool:
    if len(set(map(_short, features))) == len(features):
        return False
    if short := [name for name in features if name == _short(name)]:
        cause = "two features have one name, so Feast answers with full names"
        raise SpecError(cause, f"Write {listing(short)} as VIEW__FEATURE.", key=(*place, "types"))
    return True


def _max_ages(feast: FeastSpec, features: Features, place: Key) -> dict[str, int | None]:
    """By feature: the spec's, or else the registry's."""
    if isinstance(feast.max_age, dict):
        names = _names_of(features)
        for column in feast.max_age:
            if column not in names:
                remedy = suggest(column, names)
                raise SpecError("the table has no such column", remedy, key=(*place, "max_age", column))
        stated = {names[column]: age for column, age in feast.max_age.items()}
    else:
        stated = {} if feast.max_age is None else dict.fromkeys(features, feast.max_age)
    for full, feature in features.items():
        if feature.expiring_sources and stated.get(full) != 0:
            column = _short(full)
            raise SpecError(
                f"Feast computes {column} on demand from {listing(feature.expiring_sources)}, whose values have a ttl. "
                "Its Python server uses expired ones too, where training saw null, and does not tell their age",
                "Read that view's own features, and compute this one in the workflow. If its values never get that "
                f"old, add `max_age: {{{column!r}: none}}`.",
                key=place,
            )
    return {full: stated.get(full, feature.ttl if feast.repo else None) for full, feature in features.items()}


def _features(feast: FeastSpec, keys: Collection[str], folder: Path, place: Key) -> Features:
    """By full name, or as `types` has it where nothing tells the view."""
    listed = [full_name(*reference.split(":")) for reference in feast.features]
    for full, count in Counter(listed).items():
        if count > 1:
            cause = f"two columns of this table would be named {_short(full)}"
            raise SpecError(cause, "Keep one of them.", key=(*place, "features"))
    if not feast.repo:
        return dict.fromkeys(listed or [name for name in feast.types if name not in keys], FeastFeature(TypeHint(), {}))
    registry = read_registry(resolve(folder, feast.repo))
    if feast.service:
        if feast.service not in registry.services:
            remedy = suggest(feast.service, registry.services) or "Run `feast apply`."
            raise SpecError(f"the registry has no service {feast.service}", remedy, key=(*place, "service"))
        return dict(registry.services[feast.service])
    known = {
        f"{view}:{name}": feature for view, features in registry.views.items() for name, feature in features.items()
    }
    for at, reference in enumerate(feast.features):
        if reference not in known:
            remedy = suggest(reference, known) or "Run `feast apply`."
            raise SpecError(f"the registry has no feature {reference}", remedy, key=(*place, "features", at))
    return {full: known[reference] for full, reference in zip(listed, feast.features, strict=True)}
