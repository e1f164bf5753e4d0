"""Refuses the rules that would not mean what they seem to, where a ranking applies them to every scored item."""

from __future__ import annotations

from collections.abc import Collection

from gen_ensemble.errors import SpecError, listing
from gen_ensemble.ir import plan
from gen_ensemble.ir.expressions.formulas import parse_score
from gen_ensemble.ir.expressions.tree import ITEM, Reference

_SCORE = ("top_k", "score")


def check_item_rules(
    ranking: plan.TopK,
    outputs: Collection[str],
    item_outputs: Collection[str],
    item_columns: Collection[str],
    late_columns: Collection[str],
    event_columns: Collection[str],
) -> None:
    """`item_outputs` are the `outputs` that score every item. `event_columns` differ between a session's rows.

    `late_columns` depend on the item, but come from a feature store or depend on the user too.
    """
    formula = parse_score(ranking.score, outputs, _SCORE) if ranking.score else None
    formula_columns = [name for name in formula.columns() if name not in outputs] if formula else []
    from_a_table = f"Add a table with the key {ranking.item} that has it."

    if late := [name for name in (*ranking.caps, *formula_columns) if name in late_columns]:
        cause = f"{listing(late)} would have to be looked up for every item, in each request"
        remedy = f"Take it from a table with a `path` whose only key is {ranking.item}, or use `retrieve`."
        raise SpecError(cause, remedy, key=("top_k",))
    for name in ranking.caps:
        if name not in item_columns:
            cause = f"no table gives {name} for each item, so all of a user's items would share one value"
            raise SpecError(cause, from_a_table, key=("top_k", "max_per", name))
    for name in formula_columns:
        if name in event_columns and name not in item_columns:
            cause = f"{name} is a column of the session's events, and no table gives it for the items that are ranked"
            raise SpecError(cause, from_a_table, key=_SCORE)
    for call in formula.calls(ITEM) if formula else ():
        indexed = call.children[0]
        if isinstance(indexed, Reference) and indexed.name in item_outputs:
            cause = f"{indexed.name} means one item's own score here, so it has no positions"
            raise SpecError(cause, "Write it without brackets.", key=_SCORE)
    if ranking.explore and ranking.explore.seed in item_columns:
        cause = f"{ranking.explore.seed} means the ranked item's value here, so every user would get the same noise"
        raise SpecError(cause, "Use a column of the user or the request.", key=("top_k", "explore", "seed"))
