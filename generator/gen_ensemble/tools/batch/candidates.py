"""Lists each user's candidates with their features, as the rows on which to train the ranker."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.compiler.build import Built, build
from gen_ensemble.data.cells import Dialect
from gen_ensemble.data.columns import Field
from gen_ensemble.data.contract import ROW_INDEX, Contract, Output
from gen_ensemble.data.source import NUMBER
from gen_ensemble.errors import SpecError
from gen_ensemble.frontends.planner import plan_candidates
from gen_ensemble.runtime.scoring import Send
from gen_ensemble.runtime.splitting.parts import InputPart
from gen_ensemble.spec.document import read_document
from gen_ensemble.tools.batch.job import Job
from gen_ensemble.tools.batch.scorer import ScoredPart, Scorer
from gen_ensemble.tools.batch.targets import by_label, label_field, one_row_per_request

LABEL = "label"
# A part's candidates are all held at once, and a user has hundreds.
_USERS_PER_PART = 1024


def build_candidates(spec: Path, overrides: Sequence[str], out: Path) -> Built:
    """Builds a spec up to its ranker, whose file need not exist yet."""
    document = read_document(spec)
    for assignment in overrides:
        document.override(assignment)
    values = document.values
    if values.get("retrieve") is None:
        raise SpecError("it has no `retrieve`, so there are no candidates", "Add that section.", where=spec)
    without_ranker = ["model=null", "expected=null", "serving.model={}"]
    # Without a ranker or a score, a list source would become a fallback, which a shortlist never drops.
    if values.get("top_k") is None:
        without_ranker.append("top_k={k: 1, over: candidates, score: ranker}")
    elif isinstance(values["top_k"], dict) and not values["top_k"].get("score"):
        without_ranker.append("top_k.score=ranker")
    planner = functools.partial(plan_candidates, has_ranker=values.get("model") is not None)
    return build(spec, out, root=None, overrides=[*overrides, *without_ranker], force=True, planner=planner)


def item_output(contract: Contract) -> Output:
    """The item comes after `row_index` and the keys of a user's group."""
    return contract.outputs[1 + len(contract.cohesion.grouped_by)]


def target_field(label: str, contract: Contract, source: str, dialect: Dialect) -> Field:
    if LABEL in (output.name for output in contract.outputs):
        raise SpecError(f"the rows already have a column named {LABEL}", "Rename that one.", where="--label")
    return label_field(label, contract, item_output(contract), source, dialect)


@dataclass(frozen=True)
class LabellingScorer(Scorer):
    """Adds `label`, which is 1 where the candidate is among the user's items in this column."""

    label: str = ""

    def __call__(self, part: InputPart, send: Send | None = None) -> ScoredPart:
        contract = self.manifest.contract
        labelled = by_label(part.table, contract, self.label)
        is_whole = len(labelled.requests) == len(part.table)
        scored = super().__call__(part if is_whole else InputPart.without_neighbours(labelled.requests), send)
        results = scored.results
        keys = contract.cohesion.grouped_by
        targets = dict(zip(_users(labelled.users, keys or [NUMBER]), labelled.targets, strict=True))
        pairs = zip(_users(results, keys or [ROW_INDEX]), results[item_output(contract).name].to_pylist(), strict=True)
        labels = np.fromiter((item in targets.get(user, ()) for user, item in pairs), np.int8, len(results))
        return replace(scored, results=results.append_column(LABEL, pa.array(labels)))


def _users(table: pa.Table, keys: Sequence[str]) -> Iterator[tuple[object, ...]]:
    return zip(*(table[name].to_pylist() for name in keys), strict=True)


class CandidatesJob(Job):
    def parts(self, max_rows: int | None = None, tables: Iterable[pa.Table] | None = None) -> Iterator[InputPart]:
        """A user who is written once for each held-out item is one user, or each item would be the others' negative."""
        scorer = self.scorer
        contract = scorer.manifest.contract
        label = scorer.label if isinstance(scorer, LabellingScorer) else None
        if label and not contract.cohesion.combines_rows:
            tables = one_row_per_request(self.source, contract.inputs, label)
        return super().parts(_USERS_PER_PART, tables)
