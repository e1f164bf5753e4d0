"""Runs a made-up unknown user through a repository with `retrieve`, to say in the build's notes what such users get."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.generate import Generated
from gen_ensemble.data.columns import Array, Field, Scalar
from gen_ensemble.data.contract import ITEM_IDS
from gen_ensemble.data.rows import arrow_type, default_column
from gen_ensemble.errors import Error, listing
from gen_ensemble.repository.stages import SOURCE
from gen_ensemble.runtime.ensemble import Ensemble
from gen_ensemble.runtime.stages import Tracer
from gen_ensemble.runtime.tensors import Encoded, decode
from gen_ensemble.spec.schema import Spec

_REMEDY = "To give such a user popular items, add a `sort` source and name it in `top_k.fallback`."


def describe_cold_start(
    spec: Spec, generated: Generated, sample: pa.Table, repository: Path, ensemble: Ensemble
) -> list[str]:
    """Returns a note, unless nothing in a request could be unknown. `sample` has rows that the repository takes."""
    assert generated.retrieval
    changed = dict(_unknown_cells(generated))
    if not changed:
        return []
    sources = generated.retrieval.request_tables.sources
    refusing = [
        table.name
        for table in generated.tables.live
        if not table.place and sources[table.name].refuses_unknown_keys and changed.keys() & table.source.reads
    ]
    if refusing:
        return [f"An unknown user is refused, since the table {refusing[0]} has `missing: refuse`."]
    fields = generated.contract.inputs
    changed |= {field.name: default_column(field, 1) for field in fields if field.default and field.name not in changed}
    user = pa.table({field.name: changed.get(field.name, sample[field.name][:1]) for field in fields})
    try:
        count, names = _recommend(generated, user, repository, ensemble)
    except Error as error:
        return [f"An unknown user is refused: {error.problems[0].cause.rstrip('.')}."]
    others = [field.name for field in fields if field.name not in changed]
    who = f"An unknown user, with {listing(others, 4)} as in request.json," if others else "An unknown user"
    if not count:
        has_fallback = spec.top_k and spec.top_k.fallback
        return [
            f"{who} gets no items, even from `top_k.fallback`." if has_fallback else f"{who} gets no items. {_REMEDY}"
        ]
    return [f"{who} gets {count:,} item{'s' * (count > 1)}, from {listing(names)}."]


def _unknown_cells(generated: Generated) -> Iterator[tuple[str, pa.Array]]:
    """Yields an empty list for each list that may be one, and a new value for each column that is looked up."""
    assert generated.retrieval
    tables = generated.retrieval.request_tables
    models = [*generated.retrieval.towers.values(), *filter(None, [generated.model])]
    looked_up = {*tables.keys, *(lookup.column for lookup in generated.lookups)}
    # Where a table tells which column is the user's id, a model's other raw ids are context, such as the hour.
    if not any(field.name in tables.keys for field in generated.contract.inputs):
        looked_up.update(name for model in models for name in model.raw_ids)
    for field in generated.contract.inputs:
        if field.is_list and not field.length:
            yield field.name, pa.array([[]], pa.list_(arrow_type(field)))
        elif field.name in looked_up and not field.is_list and field.inner == (1,):
            stored = [
                keys
                for table in tables.used().values()
                for name, keys in zip(table.source.reads, table.key_columns, strict=True)
                if name == field.name
            ]
            if (key := _new_key(field, stored)) is not None:
                yield field.name, pa.array([key]).cast(arrow_type(field))


def _new_key(field: Field, stored: Collection[Array]) -> Scalar | None:
    """Returns a value that no table has. It is so unusual that no vocabulary or embedding table will have it either."""
    choices: Iterator[Scalar]
    if field.type == "string":
        choices = (f"gen-ensemble's unknown key {number}" for number in itertools.count())
    elif field.dtype.kind in "iuf" and field.type != "timestamp":
        # A model may take the id as int32 or as float32, and these fit both.
        largest = min(2**31 - 128, np.iinfo(field.dtype).max) if field.dtype.kind != "f" else 2**24
        choices = iter(range(largest, 0, -128 if largest > 2**24 else -1))
    else:
        return None
    return next((key for key in choices if key != field.null and not any((keys == key).any() for keys in stored)), None)


def _recommend(generated: Generated, user: pa.Table, repository: Path, ensemble: Ensemble) -> tuple[int, list[str]]:
    """Returns how many items the user gets, and the sources that proposed them."""
    assert generated.retrieval
    ensemble = copy.copy(ensemble)
    ensemble.stand_ins = ensemble.stand_ins | {
        table.inputs[0]: table.for_unknown_keys for table in generated.tables.live if not table.place
    }
    stages = {f"{SOURCE} {name}": name for name in generated.retrieval.source_columns}
    tracer = Tracer(repository, ensemble, [stage for stage in generated.stages if stage.name in stages])
    traced = tracer(Encoded(user, generated.contract.inputs).request(0, 1))
    results = decode(traced.tensors, generated.contract.outputs)[ITEM_IDS].to_pylist()
    returned = {item for items in results for item in items}
    names = []
    for stage, columns in traced.stages.items():
        proposed = generated.retrieval.catalog.keys[columns["item"]["values"]].tolist() if "item" in columns else []
        if returned.intersection(proposed):
            names.append(stages[stage])
    return len(returned), names
