"""Writes down what a spec means, as a plan. It emits no ONNX, and leaves it to the passes to make the plan cheap."""

from __future__ import annotations

from pathlib import Path

from gen_ensemble.frontends.artifacts import Artifacts
from gen_ensemble.frontends.models import SpecModel
from gen_ensemble.frontends.ranking import plan_ranking, plan_shortlist
from gen_ensemble.frontends.retrieval.planner import plan_retrieval
from gen_ensemble.ir.plan import Input, Join, Plan, PlanNode, Predict, Project, Select, SelectCandidates
from gen_ensemble.repository.stages import WORKFLOW


def plan_pipeline(artifacts: Artifacts, scratch: Path) -> Plan:
    """`scratch` is a folder that lasts until the repository is written."""
    spec = artifacts.spec
    rows = plan_request(artifacts)
    if spec.retrieve:
        rows = plan_retrieval(spec.retrieve, rows, artifacts, scratch)
        rows = plan_shortlist(spec.retrieve, rows, artifacts)
    if spec.model:
        rows = Predict(rows, SpecModel(spec.model, spec.name, ("model",), artifacts))
    if spec.top_k:
        rows = plan_ranking(spec.top_k, rows, artifacts)
    features: tuple[str, ...] = ()
    if artifacts.encoder and not (spec.model or spec.retrieve):
        features = tuple((spec.workflow and spec.workflow.columns) or artifacts.encoder.outputs)
    output = Select(rows, features, tuple(dict.fromkeys(spec.keep)))
    return Plan(spec.name, output, artifacts.column_types, artifacts.sample)


def plan_candidates(artifacts: Artifacts, scratch: Path, has_ranker: bool) -> Plan:
    """Plans the same as `plan_pipeline` up to the ranker, and returns what that would get."""
    spec = artifacts.spec
    assert spec.retrieve
    rows = plan_retrieval(spec.retrieve, plan_request(artifacts), artifacts, scratch)
    rows = plan_shortlist(spec.retrieve, rows, artifacts)
    output = SelectCandidates(rows, keep=tuple(dict.fromkeys([*spec.features, *spec.keep])), has_ranker=has_ranker)
    return Plan(spec.name, output, artifacts.column_types, artifacts.sample)


def plan_request(artifacts: Artifacts) -> PlanNode:
    """Returns the request's rows, with the tables' columns and the encoder's features."""
    rows: PlanNode = Input(artifacts.spec.serving.max_rows)
    if artifacts.suppliers:
        rows = Join(rows, artifacts.suppliers)
    return Project(rows, artifacts.encoder, WORKFLOW) if artifacts.encoder else rows
