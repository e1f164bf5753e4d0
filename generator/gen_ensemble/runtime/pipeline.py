"""The Python API for predicting."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from gen_ensemble.repository.manifest import find_repository, read_manifest
from gen_ensemble.runtime.ensemble import Ensemble
from gen_ensemble.runtime.remote import Remote
from gen_ensemble.runtime.rows import conform
from gen_ensemble.runtime.scoring import Send, score


class Pipeline:
    """A built repository, loaded into this process."""

    def __init__(self, repository: str | os.PathLike[str], url: str | None = None) -> None:
        self.repository = find_repository(Path(repository))
        self.manifest = read_manifest(self.repository)
        self._send: Send = Remote(url, self.manifest.entry) if url else self.ensemble

    @functools.cached_property
    def ensemble(self) -> Ensemble:
        return Ensemble(self.repository, self.manifest.entry, self.manifest.root)

    def predict(self, rows: Any) -> pa.Table:
        """One row per result, from a DataFrame, an Arrow table or any iterable of dicts."""
        contract = self.manifest.contract
        return score(conform(rows, contract.inputs), contract, self._send).results
