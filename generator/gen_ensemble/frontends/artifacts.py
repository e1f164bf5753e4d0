"""Opens what a spec names: its workflow, its encoders, its sample and its tables."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from gen_ensemble.data.columns import TypeHint
from gen_ensemble.data.inference import FIRST_ROWS, Contents, infer_types
from gen_ensemble.errors import Key, Problems
from gen_ensemble.frontends.ambiguity import refuse_ambiguous_names, refuse_sent_retrieval_columns
from gen_ensemble.frontends.column_names import (
    asked_columns,
    compared_columns,
    compared_together,
    feature_inputs,
    formula_columns,
    id_lists,
    parsed_formulas,
    returned_columns,
)
from gen_ensemble.frontends.encoders.encoder import SpecEncoders
from gen_ensemble.frontends.encoders.entries import ExpressionEntry, coded_types, computed_from, read_entries
from gen_ensemble.frontends.features import read_suppliers
from gen_ensemble.frontends.inputs import Inputs, declared_types
from gen_ensemble.frontends.local_times import refuse_unstated_zones
from gen_ensemble.frontends.nvtabular.encoder import WorkflowEncoder
from gen_ensemble.frontends.nvtabular.read import read_workflow
from gen_ensemble.frontends.tables.files import Reading, located, open_table
from gen_ensemble.frontends.tables.live import open_live
from gen_ensemble.ir.artifacts import Encoder, TableSource
from gen_ensemble.ir.expressions.tree import Tree
from gen_ensemble.ir.suppliers import Supplier
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import Spec


@dataclass(frozen=True)
class Artifacts:
    spec: Spec
    # The folder that the spec's relative paths start from.
    folder: Path
    column_types: Inputs
    sample: str | None
    tables: Mapping[str, TableSource]
    encoder: Encoder | None
    # The tables again, with the features.
    suppliers: tuple[Supplier, ...]


def open_artifacts(spec: Spec, folder: Path) -> Artifacts:
    workflow = read_workflow(resolve(folder, spec.workflow.path)) if spec.workflow else None
    has_files = spec.sample or any(table.path for table in spec.tables.values())
    entries = read_entries(spec, folder)
    encoded = {*(workflow.inputs if workflow else ()), *(entry.column for entry in entries.values())}
    formulas = parsed_formulas(spec)
    read_by_formulas = formula_columns(formulas)
    asked = {*asked_columns(spec, formulas, folder), *encoded, *computed_from(entries)} if has_files else ()
    reading = Reading(asked, read_by_formulas | computed_from(entries), spec.inputs)
    sample_location = located(folder, spec.sample) if spec.sample else None
    sample = _read_sample(spec, sample_location, reading)

    tables = {}
    first_rows = []
    problems = Problems()
    for name, table in spec.tables.items():
        with problems.gather():
            if table.path:
                tables[name], head = open_table(name, table, folder, reading)
                first_rows.append(head)
            else:
                tables[name] = open_live(name, spec, folder)
    problems.raise_any()

    stored = [column for table in tables.values() for column in table.schema]
    shown = {**sample.types, **{name: kind for table in tables.values() for name, kind in table.schema.items()}}
    declared = coded_types(entries, lambda column: shown.get(column, TypeHint()))
    declared |= declared_types(workflow, sample.types) if workflow else {}
    column_types = Inputs(
        spec.inputs,
        declared,
        sample.types,
        [*stored, *spec.features],
        returned_columns(spec),
        feature_inputs(formulas) | computed_from(entries),
        _never_rounded(spec, formulas, tables, declared),
        read_by_formulas | returned_columns(spec),
        unprefixed={
            column: column.removeprefix(spec.tables[name].prefix)
            for name, table in tables.items()
            for column in table.columns
            if spec.tables[name].prefix
        },
        likely_lists=id_lists(spec) & {column for table in tables.values() for column in table.by},
    )
    encoder: Encoder | None = None
    if workflow:
        encoder = WorkflowEncoder(workflow, spec, folder, column_types, [*first_rows, sample.head])
    if entries:
        encoder = SpecEncoders(entries, column_types, encoder)
    refuse_ambiguous_names(spec, tables, asked)
    refuse_sent_retrieval_columns(spec, sample.types, read_by_formulas)
    expressions: dict[Key, Tree] = {
        ("encoders", name): entry.tree for name, entry in entries.items() if isinstance(entry, ExpressionEntry)
    }
    refuse_unstated_zones(formulas | expressions, column_types, shown)
    suppliers = read_suppliers(spec, tables, column_types.names, encoder.vocabularies if encoder else lambda column: [])
    return Artifacts(spec, folder, column_types, sample_location, tables, encoder, suppliers)


def _never_rounded(
    spec: Spec, formulas: Mapping[Key, Tree], tables: Mapping[str, TableSource], declared: Mapping[str, TypeHint]
) -> set[str]:
    """Returns the compared columns that are not sent as float32 just because an artifact takes that.

    The two sides of `price <= budget` must be rounded alike, so a column follows the table's column that it meets.
    Otherwise a workflow's type stands, since training had it.
    """
    stored = {name: shown.type for table in tables.values() for name, shown in table.schema.items()}
    comparisons = compared_together(formulas)

    def meeting(float_type: str) -> set[str]:
        return {name for columns in comparisons if float_type in map(stored.get, columns) for name in columns}

    return (compared_columns(spec, formulas) - declared.keys() - meeting("float32")) | meeting("float64")


def _read_sample(spec: Spec, location: str | None, reading: Reading) -> Contents:
    if location is None:
        return Contents({}, pa.table({}))
    separator = Inputs(spec.inputs, {}, {}).separator
    # Without `expected`, only the first rows are used.
    most_rows = math.inf if spec.expected else FIRST_ROWS
    return reading.settled(infer_types(location, reading.asked, None, separator, most_rows))
