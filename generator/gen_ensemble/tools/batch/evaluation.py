"""Chooses how a repository is measured, and what must be read for that."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gen_ensemble.data.cells import Dialect
from gen_ensemble.data.columns import Field, default_marker, storage
from gen_ensemble.data.contract import CATALOG, ITEM_IDS, Contract
from gen_ensemble.data.inference import input_types
from gen_ensemble.data.source import Source
from gen_ensemble.errors import SpecError
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.tools.batch import metrics, recall
from gen_ensemble.tools.batch.grouped import GroupedMetrics
from gen_ensemble.tools.batch.job import Job
from gen_ensemble.tools.batch.ranking_metrics import at_each
from gen_ensemble.tools.batch.scorer import Scorer
from gen_ensemble.tools.batch.shown import share_names
from gen_ensemble.tools.batch.targets import label_field

_DEFAULT_K = 10


@dataclass(frozen=True)
class EvaluateOptions:
    """These are the flags of `evaluate`."""

    cutoffs: Sequence[int] = ()
    label: str | None = None
    group: str | None = None
    score: str | None = None
    logits: bool = False
    by: Sequence[str] = ()


def recommends_items(contract: Contract) -> bool:
    """The other kind of pipeline scores the rows that it is sent, and is measured on clicks."""
    return contract.top_k in ("catalog", "candidates")


class EvaluationJob:
    """It refuses options that do not fit the repository before any row is scored."""

    def __init__(
        self, repository: Path, manifest: Manifest, options: EvaluateOptions, other_inputs: Sequence[Field] = ()
    ):
        """`other_inputs` are another build's. They tell users apart here too, so that both have the same users."""
        self._repository = repository
        self._manifest = manifest
        self._options = options
        self._contract = contract = manifest.contract
        self._on_items = recommends_items(contract)
        self._inputs = [field.name for field in contract.inputs]
        self._by = list(dict.fromkeys(options.by))
        self._cutoffs = sorted(set(options.cutoffs)) or [contract.k or _DEFAULT_K]
        self._label = self._item_label() if self._on_items else options.label or "label"
        self._grouped = None if self._on_items else self._grouping()
        self._group = self._grouped.by if self._grouped else options.group
        self._other_inputs = [field for field in other_inputs if self._on_items and field.name != self._label]
        self._check_options()

    def metric_names(self) -> list[str]:
        """Returns the names that a threshold may have."""
        if not self._on_items:
            return ["auc", "log_loss", *(self._grouped.names if self._grouped else ())]
        coverage = at_each(["coverage"], self._cutoffs) if (self._repository / CATALOG).exists() else []
        shares = share_names(self._manifest, self._cutoffs)
        return [*recall.metric_names(self._manifest, self._cutoffs), *coverage, *shares]

    def rows(self, source: str, dialect: Dialect, tolerant: bool) -> Source:
        fields = list(self._contract.inputs)
        if self._label and self._on_items:
            items = next(output for output in self._contract.outputs if output.name == ITEM_IDS)
            fields.append(label_field(self._label, self._contract, items, source, dialect))
        elif self._label and self._label not in self._inputs:
            fields.append(Field(self._label, "float32"))
        by_name = {field.name: field for field in fields}
        for field in self._other_inputs:
            by_name.setdefault(field.name, field)
        own_group = [self._group] if self._group and self._group != self._contract.ranked_within else []
        for name in (*own_group, *self._by):
            if name not in by_name:
                by_name[name] = _field_as_written(name, source, dialect)
            if name in self._by and (by_name[name].is_list or math.prod(by_name[name].inner) != 1):
                raise SpecError(f"{name} holds lists", "Name a column with one value in each row.", where="--by")
        return Source(source, list(by_name.values()), dialect, [] if tolerant else None)

    def run(self, rows: Source, url: str | None, advance: Callable[[int], None]) -> metrics.Evaluation:
        scorer = Scorer(self._repository, self._manifest, url, rows.rejects is not None, numbered=True)
        job = Job(rows, scorer, advance=advance)
        options = self._options
        if not self._on_items:
            return metrics.clicks(job, str(self._label), options.score, options.logits, self._grouped, self._by)
        user_columns = [*filter(None, [self._group]), *(field.name for field in self._other_inputs)]
        return recall.evaluate_items(job, self._cutoffs, self._label, user_columns, self._by)

    def _item_label(self) -> str | None:
        """Returns the column of right items, or None where each history's last item is held out."""
        label = self._options.label
        item = self._contract.item
        if self._contract.top_k == "candidates" and item not in self._inputs:
            return label or item
        if label and label != item:
            return label
        if item not in self._inputs:
            cause = f"{item} is not an input, so there is no history to hold an item out of"
            raise SpecError(cause, "Name the column of targets with --label.", where=self._repository)
        return None

    def _grouping(self) -> GroupedMetrics | None:
        contract = self._contract
        served = contract.ranked_within
        by = self._options.group or served
        if by is None:
            if self._options.cutoffs:
                cause = "this does not apply to rows that are not grouped"
                raise SpecError(cause, "Add --group COLUMN.", where="--k")
            return None
        if contract.merge and contract.merge.contenders:
            rules = "max_per or explore decides the ranking"
            if served not in (None, by):
                remedy = "Leave this out, or build with another top_k.group."
                raise SpecError(f"{rules}, within {served}", remedy, where="--group")
            if max(self._cutoffs) > contract.k:
                raise SpecError(f"{rules}, of only {contract.k} rows", "Build with a larger top_k.k.", where="--k")
        return GroupedMetrics(by, self._cutoffs)

    def _check_options(self) -> None:
        contract = self._contract
        options = self._options
        is_idle = {
            "--group": options.group and self._on_items and (not self._label or contract.cohesion.combines_rows),
            "--score": options.score and contract.top_k,
            "--logits": options.logits and self._on_items,
        }
        for flag, idle in is_idle.items():
            if idle:
                raise SpecError("this does not apply to this repository", "Leave it out.", where=flag)
        for flag, column in [("--group", self._group), *(("--by", name) for name in self._by)]:
            if column and column == self._label:
                remedy = "Name the column that tells requests or users apart."
                raise SpecError(f"{self._label} is the label", remedy, where=flag)
        if self._on_items and max(self._cutoffs) > contract.k:
            cause = f"the repository returns only {contract.k} items"
            raise SpecError(cause, "Build it with a larger top_k.k.", where="--k")


def _field_as_written(name: str, source: str, dialect: Dialect) -> Field:
    """Returns a column that the pipeline does not read, in the type that its file has."""
    column = input_types(source, [name], dialect, typed=[name]).get(name)
    kind = column.type if column and column.type and not column.guessed else "string"
    return Field(name, kind, bool(column and column.is_list), default_marker(storage(kind)))
