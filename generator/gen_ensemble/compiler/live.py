"""The spec's live tables, as offers of columns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from gen_ensemble.columns import Field
from gen_ensemble.errors import Key, SpecError, suggest
from gen_ensemble.graph.resolver import Wanted
from gen_ensemble.runtime.runners.feast_client import variable
from gen_ensemble.spec.live import FeastSpec
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import Spec
from gen_ensemble.tables.live import Store
from gen_ensemble.tables.lookups import Offer
from gen_ensemble.tables.registry import Features, read_registry


def open_live(name: str, spec: Spec, folder: Path, examples: Callable[[list[Field]], pa.Table]) -> Offer:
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
    found = _registered(feast, folder, place) if feast.repo else dict.fromkeys(columns or feast.types, Wanted())
    for column, kind in feast.types.items():
        if column not in (*found, table.key):
            raise SpecError("the table has no such feature", suggest(column, found), key=(*place, "types", column))
        found[column] = Wanted(kind, False) if isinstance(kind, str) else Wanted(kind[0], True)
    for column in columns:
        if found[column] is None:
            raise SpecError(f"Feast's type of {column} has no tensor", "Leave it out.", key=(*place, "features"))
    shown = {table.key: Wanted(), **{column: one for column, one in found.items() if one}}
    slug = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    step = f"{spec.name}_live_{slug if slug == name else list(spec.tables).index(name)}"
    references = dict(zip(columns, feast.features, strict=True))
    entity = feast.entity or table.key
    store = Store(feast.url, entity, references, feast.service, feast.timeout_ms, feast.instances, step, examples)
    return Offer(f"the live table {name}", table.key, table.columns, table.missing == "refuse", shown, store)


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
