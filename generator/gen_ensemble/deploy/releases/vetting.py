"""What is asked of a build before a server sees it."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gen_ensemble.data.contract import Contract
from gen_ensemble.deploy.releases.destination import Destination
from gen_ensemble.deploy.releases.layout import History
from gen_ensemble.deploy.releases.places import WritableStore
from gen_ensemble.deploy.releases.reading import open_build
from gen_ensemble.deploy.stores import read
from gen_ensemble.errors import Error
from gen_ensemble.repository.changes import breaking_changes
from gen_ensemble.repository.check import check_repository
from gen_ensemble.repository.config import CONFIG
from gen_ensemble.repository.manifest import MANIFEST, REPOSITORY, Manifest, read_manifest
from gen_ensemble.repository.write import PARAMETER_SERVER
from gen_ensemble.runtime.ensemble import EXTRAS, Ensemble, StoreOutOfReach, Tensors, runners
from gen_ensemble.runtime.score_counts import ScoreCounts, count_scores, invalid_share, never_finite, score_stages
from gen_ensemble.runtime.stages import TracedRequest, Tracer
from gen_ensemble.runtime.tensors import sample_request

log = logging.getLogger(__name__)


def refuse_unwatched(place: WritableStore) -> None:
    """Refuses the folders above and below a repository, where a release would be published and never served."""
    if read(place, f"{REPOSITORY}/{MANIFEST}") is not None:
        raise Error(
            f"this is a build's output folder, and a server that is given it reads only its {REPOSITORY}",
            f"Publish to a folder of its own, or take over from that build with {place.location}/{REPOSITORY}.",
            where=place.location,
        )
    if read(place, CONFIG) is not None:
        raise Error("this is one model's folder", "Give the folder that holds it.", where=place.location)


def refuse_breaking(destination: Destination, history: History, new: Manifest) -> None:
    if history.current is None:
        return
    try:
        old = destination.manifest_at(destination.path_of(history.current, history))
    except Error as error:
        raise error.with_remedy("To publish without comparing with the current release, pass --force.") from error
    if changes := breaking_changes(old.contract, new.contract):
        remedy = "Nothing was published. Pass --force once the clients are ready, or choose another `name`."
        raise Error(f"this build would break the clients of {new.entry}", "\n".join([*changes, remedy]))


def refuse_unswitchable(repository: Path, manifest: Manifest) -> None:
    if PARAMETER_SERVER in manifest.files:
        raise Error(
            f"native HugeCTR cannot be switched live: its backend reads {PARAMETER_SERVER} once, as the server starts",
            "Build with `runtime: onnx`, or replace the server.",
            where=repository,
        )
    if problems := check_repository(repository):
        raise Error.of(problems)


def rehearse(repository: Path, manifest: Manifest, destination: str, has_server: bool, force: bool) -> bool:
    """Runs the release on its sample request, and refuses it if its scores are no numbers. False if it did not run.

    With no server to ask, it must also load here, since Triton drops an ensemble whose step does not load.
    """
    for library in filter(None, map(EXTRAS.get, runners(repository, manifest.entry))):
        if importlib.util.find_spec(library) is None:
            if not has_server:
                log.warning("%s is not installed here, so nothing shows that this release works. --url would.", library)
            return False
    try:
        tracer = _tracer(repository, manifest)
        request = sample_request(repository, manifest.contract)
        counts = count_scores(manifest.contract, tracer(request))
    except Error as error:
        # A server may have what this machine lacks, and a store may be reachable only from there.
        if not has_server and not isinstance(error, StoreOutOfReach):
            raise
        log.warning("The release's sample request cannot be scored here: %s", error)
        return False
    _refuse_never_finite(counts)
    if not force and any(count["invalid"] for count in counts.values()):
        _refuse_lost_scores(counts, _present_counts(destination, manifest, request), manifest.contract)
    return True


def vet_answer(contract: Contract, answer: Mapping[str, Any]) -> None:
    """Judges a server's JSON answer to the sample request, for a release that could not be rehearsed."""
    response = {output["name"]: np.reshape(output["data"], output["shape"]) for output in answer["outputs"]}
    _refuse_never_finite(count_scores(contract, TracedRequest(response, {})))


def _tracer(repository: Path, manifest: Manifest) -> Tracer:
    return Tracer(repository, Ensemble(repository, manifest.entry, manifest.root), score_stages(manifest))


def _refuse_never_finite(counts: ScoreCounts) -> None:
    if names := never_finite(counts):
        raise Error(
            f"{names[0]} is NaN or infinite throughout the release's sample request",
            "Check that training did not diverge. If the rows of request.json are to blame, give a real `sample`.",
        )


def _present_counts(destination: str, new: Manifest, request: Tensors) -> ScoreCounts:
    """The scores of the release that is served, if there is one that takes the same request."""
    with contextlib.suppress(Error), open_build(destination, new.entry) as current:
        old = read_manifest(current.repository)
        if old.entry == new.entry and not breaking_changes(old.contract, new.contract):
            return count_scores(old.contract, _tracer(current.repository, old)(request))
    return {}


def _refuse_lost_scores(new: ScoreCounts, old: ScoreCounts, contract: Contract) -> None:
    for name in filter(old.__contains__, new):
        before, after = invalid_share(old[name]), invalid_share(new[name])
        # Each build retrieves other candidates, so in a few rows a share that is already above 0 rises by chance.
        if after > before and not (before and contract.top_k == "candidates"):
            raise Error(
                f"{name} is NaN or infinite for {after:.0%} of the sample request, and for {before:.0%} "
                "in the present release",
                "Nothing was published. Check the model and its tables, or pass --force if this is meant.",
            )
