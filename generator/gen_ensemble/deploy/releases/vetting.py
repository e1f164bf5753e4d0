"""What is asked of a build before a server sees it."""

from __future__ import annotations

import importlib.util
import logging
from pathlib import Path

from gen_ensemble.errors import Error
from gen_ensemble.repository.check import check_repository
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.repository.write import PARAMETER_SERVER
from gen_ensemble.runtime.ensemble import EXTRAS, Ensemble, runners
from gen_ensemble.runtime.tensors import sample_request

log = logging.getLogger(__name__)


def refuse_unswitchable(repository: Path, manifest: Manifest) -> None:
    if PARAMETER_SERVER in manifest.files:
        raise Error(
            f"native HugeCTR cannot be switched live: its backend reads {PARAMETER_SERVER} once, as the server starts",
            "Build with `runtime: onnx`, or replace the server.",
            where=repository,
        )
    if problems := check_repository(repository):
        raise Error.of(problems)


def rehearse(repository: Path, manifest: Manifest) -> None:
    """With no server to ask, the release is loaded and run here. Triton drops an ensemble whose step does not load."""
    for library in filter(None, map(EXTRAS.get, runners(repository, manifest.entry))):
        if importlib.util.find_spec(library) is None:
            log.warning("%s is not installed here, so nothing shows that this release loads. --url would.", library)
            return
    ensemble = Ensemble(repository, manifest.entry, manifest.root)
    if not manifest.contract.live:  # a store may be reachable only from the server
        ensemble(sample_request(repository, manifest.contract))
