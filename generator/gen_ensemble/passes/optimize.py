"""Runs the passes in order. Each is a function from a plan to a plan, and leaves alone what it does not apply to."""

from __future__ import annotations

from gen_ensemble.ir.plan import Plan
from gen_ensemble.passes.deferring import defer_filters, defer_joins
from gen_ensemble.passes.precompute import precompute_tables
from gen_ensemble.passes.pushdown import push_down_filters, push_down_joins, push_down_limit
from gen_ensemble.passes.request_size import bound_request_size

PASSES = (
    defer_joins,
    defer_filters,
    push_down_joins,
    push_down_filters,
    push_down_limit,
    bound_request_size,
)


def optimize(plan: Plan, precompute: bool = True) -> Plan:
    """`verify` builds without `precompute`, so that its reference computes every feature from the raw columns."""
    for rewrite in PASSES:
        plan = rewrite(plan)
    return precompute_tables(plan) if precompute else plan
