"""An ensemble cannot loop, so the ranker takes all of a request's candidates in one call. That bounds its users."""

from __future__ import annotations

from dataclasses import replace

from gen_ensemble.errors import SpecError
from gen_ensemble.ir.plan import Input, Plan, PlanNode, Project, Union

_DEFAULT_CANDIDATES = 65_536
# The limit on users expects this many items of a list that has no `k`. A request with more in all is told to split.
_USUAL_LIST = 64


def bound_request_size(plan: Plan) -> Plan:
    unions = plan.nodes(Union)
    if not unions:
        return plan
    (request,) = plan.nodes(Input)
    max_users, max_candidates = _limits(unions[0], request.max_rows)
    rows_are_users = not any(project.encoder.groups_rows for project in plan.nodes(Project))

    def rule(node: PlanNode) -> PlanNode:
        if isinstance(node, Union):
            return replace(node, max_users=max_users, max_candidates=max_candidates)
        if node is request and rows_are_users and max_users < request.max_rows:
            return Input(max_users, "retrieve.max_candidates")
        return node

    return plan.rewritten(rule)


def _limits(union: Union, max_rows: int) -> tuple[int, int]:
    """Returns the most users and the most candidates in a request."""
    sizes = [source.k for source in union.sources]
    certain = sum(filter(None, sizes))
    per_user = sum(size or _USUAL_LIST for size in sizes)
    max_candidates = union.max_candidates or max(_DEFAULT_CANDIDATES, per_user)
    if max_candidates < certain:
        cause = f"one user alone may have {certain:,}"
        raise SpecError(cause, "Raise it, or lower the sources' `k`.", key=("retrieve", "max_candidates"))
    max_users = min(max(max_candidates // per_user, 1), max_rows)
    return max_users, max_users * per_user if all(sizes) else max_candidates
