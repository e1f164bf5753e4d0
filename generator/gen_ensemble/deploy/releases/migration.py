"""Brings what a server already runs into the present layout, without changing what it answers with."""

from __future__ import annotations

import json
import logging
from dataclasses import replace

from gen_ensemble.deploy.copying import DamagedBuild
from gen_ensemble.deploy.releases import config_text, layout
from gen_ensemble.deploy.releases.destination import Destination
from gen_ensemble.deploy.releases.layout import FIRST_LAYOUT_RECORD, LAYOUT, History
from gen_ensemble.deploy.stores import read
from gen_ensemble.errors import Error
from gen_ensemble.repository.config import CONFIG
from gen_ensemble.repository.manifest import MANIFEST

log = logging.getLogger(__name__)


def migrate(destination: Destination) -> History:
    """Returns the pipeline's history, which is empty if nothing of that name is there."""
    config = destination.read_ensemble_config()
    if not config:
        return History()
    history = destination.history()
    if history is None:
        return _adopt_plain_build(destination, config)
    return history if history.layout == LAYOUT else _archive_first_layout(destination, config, history)


def remove_adopted_files(destination: Destination) -> None:
    """What an adopted build had at the top describes steps that are gone, or soon will be."""
    if _has_plain_build(destination):
        top_files = [name for name in destination.manifest_at("").files if "/" not in name]
        for name in (*top_files, MANIFEST):
            destination.place.remove(name)


def _has_plain_build(destination: Destination) -> bool:
    try:
        return destination.manifest_at("").entry == destination.entry
    except DamagedBuild:
        return False


def _adopt_plain_build(destination: Destination, config: str) -> History:
    """A build that was copied here becomes the first release, under the names that its steps have."""
    if not _has_plain_build(destination):
        raise Error(
            "a model of this name is there, which gen-ensemble did not build or which lacks its manifest.json",
            "Move it away, or give the spec another `name`.",
            where=f"{destination.place.location}/{destination.entry}",
        )
    number = layout.built_version(destination.entry, destination.manifest_at("").files)
    _archive(destination, number, "")
    history = History([number], highest=number, adopted_steps=config_text.step_names(config))
    # From here on its version is pinned. Otherwise Triton would move to the next release's folder as it appears.
    destination.write_ensemble_config(config_text.with_version(config, number), history)
    return history


def _archive_first_layout(destination: Destination, config: str, history: History) -> History:
    """The folders stay until the next switch clears them away, so a server that is reading one can finish."""
    place = destination.place
    present = set(place.children(""))
    draining: list[str] = []
    adopted: list[str] = []
    for number, path in layout.first_layout_copies(place, destination.entry).items():
        suffix = json.loads(read(place, f"{destination.entry}/{number}/{FIRST_LAYOUT_RECORD}") or b"{}").get("suffix")
        config = (read(place, f"{path}{destination.entry}/{CONFIG}") or b"").decode(errors="replace")
        steps = [step for built in config_text.step_names(config) if (step := f"{built}{suffix}") in present]
        draining += steps
        # Steps without a suffix came with a plain build that was adopted as the first release.
        if not _archive(destination, number, path) or not suffix:
            adopted += steps
    history = replace(history, draining=draining, adopted_steps=adopted, layout=LAYOUT)
    destination.write_ensemble_config(config, history)
    return history


def _archive(destination: Destination, number: int, path: str) -> bool:
    """Tells whether the release could be kept. A damaged one must not stand in the way of a good one."""
    try:
        with destination.fetched(number, path) as release:
            destination.store(release)
            destination.add_version(number, release.request)
    except DamagedBuild as error:
        log.warning("Release %d cannot be kept for a rollback. %s", number, error)
        destination.add_version(number, b"{}")
        return False
    return True
