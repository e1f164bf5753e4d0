"""Has the features that a table alone decides computed at build time."""

from __future__ import annotations

from dataclasses import replace

from gen_ensemble.ir.plan import Join, Plan, PlanNode, Project, Scan, Union
from gen_ensemble.ir.suppliers import is_live


def precompute_tables(plan: Plan) -> Plan:
    """The server then holds ready features, and none of their vocabularies."""
    if any(project.encoder.takes_only_requests for project in plan.nodes(Project)):
        return plan

    def rule(node: PlanNode) -> PlanNode:
        if isinstance(node, Scan):
            return replace(node, precomputed=True)
        # What is joined to the candidates takes its keys from a store or from the pair.
        if isinstance(node, Join) and not isinstance(node.input, Union):
            return replace(node, precomputed=not all(map(is_live, node.suppliers)))
        return node

    return plan.rewritten(rule)
