"""The parts of `retrieve.where` that read a live table of the items.

That table is read only for the candidates, and an ensemble cannot go back for more. So such a part is accepted only
where no source's `k` has cut off an item that could have passed it.
"""

from __future__ import annotations

import functools
import json
import math

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.emit.relation import Retrieval
from gen_ensemble.codegen.emit.scores import FormulaScope
from gen_ensemble.codegen.expressions.terms import truth
from gen_ensemble.codegen.graph import Value
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.ir.expressions.formulas import formula, unknown_column
from gen_ensemble.ir.expressions.tree import BUILT_IN, Call, Constant, Reference, Tree

_KEY = ("retrieve", "where")
# Above so many items, reading them all from the store for each request is poor advice.
_FEW_ITEMS = 10_000


def late_verdicts(scope: FormulaScope, score: str | None) -> Value | None:
    """Returns whether each row meets the relation's conditions, as a 1-D mask, or None if there are none."""
    relation = scope.relation
    if not relation.conditions:
        return None
    condition = functools.reduce(lambda left, right: Call("and", (left, right)), relation.conditions)

    def find(reference: Reference) -> Column | None:
        if reference.name in scope.known:
            return relation.raw_column(reference.name, _KEY)
        if reference.name in BUILT_IN:
            return None
        raise unknown_column(reference.name, scope.known, _KEY)

    with formula(str(condition), _KEY):
        verdicts = truth(scope.compile(condition, find, {})).reshape(-1)
    origin = relation.pairs.origin if relation.pairs else None
    if isinstance(origin, Retrieval) and origin.cut_short:
        raise _starves(origin, condition, scope.formula(score))
    return verdicts


def _starves(retrieval: Retrieval, condition: Tree, score: Tree) -> SpecError:
    live = listing(name for name in condition.columns() if name in retrieval.candidates.late_columns)
    remedies = []
    if all(count is None or count <= _FEW_ITEMS for count in retrieval.cut_short.values()):
        changes = (
            f"remove the `k` of {name}" if count is None else f"set `k: {count}` for {name}"
            for name, count in retrieval.cut_short.items()
        )
        remedies.append(f"Make every item a candidate: {listing(changes)}.")
    remedies += [
        f"Take {live} from a table with a `path`, and build again when it changes.",
        "Keep the ids that fail in one live list, keyed by the shop or the region, and name that list in `exclude`.",
        "If a short result is acceptable, raise `k`, take this part out of `where`, and set `top_k.score` to "
        + json.dumps(str(Call("where", (condition, score, Constant(math.nan)))), ensure_ascii=False),
    ]
    return SpecError(
        f"a live table gives {live} only for the candidates, so `{condition}` would apply after the `k` of "
        f"{listing(retrieval.cut_short)}, and could leave a user with nothing while other items meet it",
        "Do one of these:\n" + "\n".join(f"- {remedy}" for remedy in remedies),
        key=_KEY,
    )
