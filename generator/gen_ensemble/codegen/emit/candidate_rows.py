"""Emits `SelectCandidates`: the rows on which to train a ranker, from the very nodes that will feed it."""

from __future__ import annotations

import functools
from dataclasses import replace

from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.late_filter import awaits_a_model, late_verdicts
from gen_ensemble.codegen.emit.relation import Relation, Retrieval
from gen_ensemble.codegen.emit.response import Response, as_kept
from gen_ensemble.codegen.emit.scores import FormulaScope
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import Field
from gen_ensemble.data.contract import ROW_INDEX
from gen_ensemble.errors import Problems, listing
from gen_ensemble.ir import plan
from gen_ensemble.ir.expressions.tree import Reference, Tree
from gen_ensemble.ir.suppliers import columns_of


def add_candidate_rows(context: EmitContext, node: plan.SelectCandidates, response: Response) -> Relation:
    source = context.relation(node.input)
    pairs = source.pairs
    assert pairs and isinstance(pairs.origin, Retrieval)
    known = replace(source, described=[*source.described, *source.own_columns, *pairs.origin.candidates.late_columns])

    def waits(tree: Tree) -> bool:
        return node.has_ranker and awaits_a_model(tree, known)

    conditions = [condition for condition in source.conditions if not waits(condition)]
    kept = [name for name in node.keep if not waits(Reference(name))]
    if left_out := [*filter(waits, source.conditions), *(name for name in node.keep if name not in kept)]:
        context.notes.append(f"Only the ranker could give what these read, so they are left out: {listing(left_out)}.")
    masks = late_verdicts(FormulaScope(source), conditions, None).values()
    rows = source.known_rows.where(functools.reduce(Value.__and__, masks)) if masks else source.known_rows

    response.add(Field(ROW_INDEX, "int64"), rows.request_rows().unsqueeze(1), [-1, 1])
    for name, key in pairs.users.keys.items():
        response.add_column(name, key.within(rows))
    catalog = pairs.origin.catalog
    response.add_column(catalog.item, catalog.at(catalog.ids, pairs.items.within(rows)))
    problems = Problems()
    features = columns_of(source.request_tables.features.values())
    for name in dict.fromkeys([*source.computed, *kept]):
        with problems.gather():
            if name not in response.outputs:
                column = source.raw_column(name, ("features", name) if name in features else ("keep",))
                response.add_column(name, as_kept(column.within(rows)))
    problems.raise_any()
    if encoded := [name for name in response.outputs if source.features and name in source.features.outputs]:
        context.notes.append(
            f"The file holds {listing(encoded)} raw, while a model's input of such a name is served encoded. "
            f"To train on a raw one, give it another name, as in `features: {{raw_{encoded[-1]}: {encoded[-1]}}}`."
        )
    return replace(source, rows=rows, pairs=None)
