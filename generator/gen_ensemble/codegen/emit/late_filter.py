"""The parts of `retrieve.where` that read what only the candidates have.

A source's column or a model's output is meant to apply after the sources' `k`. A live table, or one that the pair keys,
is merely read too late, and an ensemble cannot go back for more. So a condition on that is accepted only where no
source's `k` has cut off an item that could have passed it.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Collection, Sequence

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.emit.relation import Relation, Retrieval
from gen_ensemble.codegen.emit.scores import FormulaScope
from gen_ensemble.codegen.expressions.terms import truth
from gen_ensemble.codegen.graph import Value
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.ir.expressions.formulas import formula, unknown_column
from gen_ensemble.ir.expressions.tree import BUILT_IN, Call, Constant, Reference, Tree
from gen_ensemble.ir.plan import Filter, Plan
from gen_ensemble.ir.suppliers import features_among

_KEY = ("retrieve", "where")
# Above so many items, reading them all from the store for each request is poor advice.
_FEW_ITEMS = 10_000


def late_verdicts(scope: FormulaScope, conditions: Sequence[Tree], score: str | None) -> dict[str, Value]:
    """Returns, by the text of each condition, whether each row meets it, as a 1-D mask."""
    relation = scope.relation

    def find(reference: Reference) -> Column | None:
        if reference.name in scope.known:
            return relation.raw_column(reference.name, _KEY)
        if reference.name in BUILT_IN:
            return None
        raise unknown_column(reference.name, scope.known, _KEY)

    verdicts = {}
    for condition in conditions:
        with formula(str(condition), _KEY):
            verdicts[str(condition)] = truth(relation.compile(condition, find)).reshape(-1)
    origin = relation.pairs.origin if relation.pairs else None
    if isinstance(origin, Retrieval) and origin.cut_short:
        for_any_item = [part for part in conditions if not set(part.columns()).intersection(relation.own_columns)]
        if for_any_item:
            raise _starves(origin, _all_of(for_any_item), scope.formula(score))
    return verdicts


def awaits_a_model(condition: Tree, relation: Relation) -> bool:
    """Returns whether the condition reads a name that nothing has given so far, itself or through a feature."""
    return not {*relation.known_columns, *relation.computed}.issuperset(_reads(condition, relation))


def refuse_reads_of_either_model(plan: Plan, relation: Relation, outputs: Collection[str]) -> None:
    """`outputs` are those of a model that follows `relation`. An earlier model may have outputs of the same names."""
    for feature in features_among(relation.request_tables.features.values()):
        if shared := [name for name in feature.reads if name in outputs and name in relation.computed]:
            raise SpecError(
                f"the shortlist's model and the ranker both give {listing(shared)}, so this could mean either",
                "For the ranker's, write the expression in `top_k.score`. For the other, read `shortlist_score`.",
                key=feature.spec_key,
            )
    conditions = (condition for node in plan.nodes(Filter) for condition in node.conditions)
    read = {name for condition in conditions for name in _reads(condition, relation)}
    if shared := [name for name in outputs if name in read and name in relation.computed]:
        raise SpecError(
            f"the shortlist's model and the ranker both give {listing(shared)}, so this could mean either",
            "For the ranker's, move the condition into `top_k.score`, as in `where(CONDITION, SCORE, nan)`. For the "
            "other, move it into the shortlist's `score` in the same way.",
            key=_KEY,
        )


def _reads(condition: Tree, relation: Relation) -> list[str]:
    features = relation.request_tables.features
    names = condition.columns()
    for name in names:
        names += [read for read in (features[name].reads if name in features else ()) if read not in names]
    return names


def _all_of(conditions: Sequence[Tree]) -> Tree:
    return functools.reduce(lambda left, right: Call("and", (left, right)), conditions)


def _starves(retrieval: Retrieval, condition: Tree, score: Tree) -> SpecError:
    live = listing(name for name in condition.columns() if name in retrieval.candidates.late_columns)
    if not live:  # The condition waited for a model's output, and the model turned out to take that column instead.
        sent = [name for name in condition.columns() if name in retrieval.request.fields]
        return SpecError(
            f"only the model tells of {listing(sent)}, too late for `{condition}` to apply before the sources' `k`",
            "Give the type of each under `inputs`, as in `{dtype: float64}`, or give a `sample`.",
            key=_KEY,
        )
    remedies = []
    if all(count is None or count <= _FEW_ITEMS for count in retrieval.cut_short.values()):
        changes = (
            f"remove the `k` of {name}" if count is None else f"set `k: {count}` for {name}"
            for name, count in retrieval.cut_short.items()
        )
        remedies.append(f"Make every item a candidate: {listing(changes)}.")
    is_live = bool(retrieval.candidates.late.live)
    if is_live:
        remedies.append(f"Take {live} from a table with a `path`, and build again when it changes.")
    remedies += [
        "Keep the ids that fail in one live list, keyed by the shop or the region, and name that list in `exclude`."
        if is_live
        else "Give each user a list of the values that pass, and test it with `in`.",
        "If a short result is acceptable, raise `k`, take this part out of `where`, and set `top_k.score` to "
        + json.dumps(str(Call("where", (condition, score, Constant(math.nan)))), ensure_ascii=False),
    ]
    table = "a live table" if is_live else "a table that the pair keys"
    return SpecError(
        f"{table} gives {live} only for the candidates, so `{condition}` would apply after the `k` of "
        f"{listing(retrieval.cut_short)}, and could leave a user with nothing while other items meet it",
        "Do one of these:\n" + "\n".join(f"- {remedy}" for remedy in remedies),
        key=_KEY,
    )
