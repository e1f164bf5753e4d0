"""The Python API for predicting."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gen_ensemble.data.rows import column_names, conform
from gen_ensemble.repository.manifest import find_repository, read_manifest
from gen_ensemble.runtime.direct import Direct
from gen_ensemble.runtime.ensemble import Ensemble
from gen_ensemble.runtime.live import with_given
from gen_ensemble.runtime.packaged import warn_of_ignored_columns
from gen_ensemble.runtime.scoring import score
from gen_ensemble.runtime.tensors import decode

if TYPE_CHECKING:
    from gen_ensemble.runtime.explain.explainer import Explainer


class Pipeline:
    """A built repository, loaded into this process."""

    def __init__(self, repository: str | os.PathLike[str]) -> None:
        self.repository = find_repository(Path(repository))
        self.manifest = read_manifest(self.repository)
        self.ensemble = Ensemble(self.repository, self.manifest.entry, self.manifest.root)
        self._direct = Direct(self.manifest.contract)

    @functools.cached_property
    def _explainer(self) -> Explainer:
        from gen_ensemble.runtime.explain.explainer import Explainer  # It needs onnx, which `predict` does without.

        return Explainer(self.repository, self.ensemble, self.manifest.contract)

    def explain(self, rows: Any, items: Sequence[Any] = ()) -> list[dict[str, Any]]:
        """Returns, for each user, how many items each stage kept, and the fate of each result and each of `items`."""
        contract = self.manifest.contract
        rows = rows if hasattr(rows, "columns") or isinstance(rows, Mapping) else list(rows)
        warn_of_ignored_columns(contract, rows)
        if contract.live:
            contract = with_given(contract, column_names(rows))[0]
        return self._explainer.explain(
            conform(rows, contract.inputs), contract, [items] if isinstance(items, str) else items
        )

    def predict(self, rows: Any) -> pa.Table:
        """Returns one row per result, from a DataFrame, an Arrow table or any iterable of dicts."""
        contract = self.manifest.contract
        rows = rows if hasattr(rows, "columns") or isinstance(rows, Mapping) else list(rows)
        warn_of_ignored_columns(contract, rows)
        if contract.live:
            contract = with_given(contract, column_names(rows))[0]
        elif request := self._direct.request(rows):
            return decode(self.ensemble(request), contract.outputs)
        return score(conform(rows, contract.inputs), contract, self.ensemble).results
