"""Switches a pipeline from one release to another, so that each request is answered wholly by one."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gen_ensemble.deploy import storage
from gen_ensemble.deploy.releases.control import Control
from gen_ensemble.deploy.releases.history import History, Release, Releases, build_of, only_pipeline, pipelines
from gen_ensemble.deploy.releases.places import open_place
from gen_ensemble.deploy.releases.vetting import refuse_unswitchable, rehearse, vet_answer
from gen_ensemble.errors import Error
from gen_ensemble.repository.changes import breaking_changes
from gen_ensemble.repository.config import CONFIG
from gen_ensemble.repository.manifest import MANIFEST, Manifest, read_manifest

log = logging.getLogger(__name__)
# A request that has found the old ensemble takes hold of its steps a moment later.
_DRAIN_SECONDS = 0.25


@dataclass(frozen=True)
class Outcome:
    entry: str
    release: Release
    # Whether a server was seen to answer with it.
    confirmed: bool


def publish(repository: Path, destination: str, urls: Sequence[str], keep: int, force: bool, timeout: float) -> Outcome:
    storage.verify(repository)
    manifest, servers = read_manifest(repository), [Control(url, timeout) for url in urls]
    refuse_unswitchable(repository, manifest)
    rehearsed = rehearse(repository, manifest, destination, bool(servers), force)
    releases = Releases(open_place(destination), manifest.entry)
    with _locked(releases):
        history = releases.history() or _adopt(releases)
        kept, build = releases.kept(), build_of(manifest)
        if history.numbers and not force:
            _refuse_breaking(releases.manifest(releases.numbered(history.numbers[0])), manifest)
        release = next((one for one in kept.values() if one.build == build), None)
        if release is None:
            release = Release(max([history.highest, *kept]) + 1, build, f"_{build[:10]}")
            releases.store(release, repository, manifest)
        numbers = list(dict.fromkeys([release.number, *history.numbers]))[:keep]
        _Switch(releases, servers, history, vets_answer=not rehearsed).to(release, numbers)
    return Outcome(manifest.entry, release, bool(servers))


def rollback(destination: str, name: str | None, urls: Sequence[str], timeout: float) -> Outcome:
    place, servers = open_place(destination), [Control(url, timeout) for url in urls]
    releases = Releases(place, only_pipeline(place, pipelines(place), name))
    with _locked(releases):
        history = releases.history()
        assert history
        if len(history.numbers) < 2:
            cause = f"no release of {releases.entry} before release {history.numbers[0]} is kept"
            raise Error(cause, "Publish an earlier build instead.", where=place.location)
        release = releases.numbered(history.numbers[1])
        _Switch(releases, servers, history).to(release, history.numbers[1:])
    return Outcome(releases.entry, release, bool(servers))


def _locked(releases: Releases) -> contextlib.AbstractContextManager[None]:
    # A file, since Triton would take a folder for a model.
    return releases.place.locked(f".{releases.entry}.lock")


def _adopt(releases: Releases) -> History:
    """A plain build that a server already runs becomes the first release, under the names that it has."""
    place = releases.place
    manifest = releases.manifest(None) if place.read(MANIFEST) else None
    if manifest is None or manifest.entry != releases.entry:
        raise Error(
            "a model of this name is there, which gen-ensemble did not build or which lacks its manifest.json",
            "Move it away, or give the spec another `name`.",
            where=f"{place.location}/{releases.entry}",
        )
    number = next(
        int(name.split("/")[1])
        for name in manifest.files
        if name.startswith(f"{releases.entry}/") and name.count("/") > 1
    )
    release = Release(number, build_of(manifest), "")
    if releases.kept().get(number) != release:
        releases.store(release, None, manifest)
    # From here on its version is pinned. Otherwise Triton would move to the folder of the next release as it appears.
    releases.switch(release, history := History([number], 0, number))
    return history


def _refuse_breaking(old: Manifest, new: Manifest) -> None:
    if changes := breaking_changes(old.contract, new.contract):
        raise Error(
            f"this build would break the clients of {new.entry}",
            "\n".join(
                [*changes, "Nothing was published. Pass --force once the clients are ready, or choose another `name`."]
            ),
        )


@dataclass(frozen=True)
class _Switch:
    releases: Releases
    servers: Sequence[Control]
    before: History
    vets_answer: bool = False

    def to(self, release: Release, numbers: list[int]) -> None:
        """`numbers` are the releases to keep, this one first."""
        releases, before, config = self.releases, self.before, self.releases.served_config()
        present = before.numbers[0] if before.numbers else 0
        replaced = before.replaced if present == release.number else present
        after, manifest = History(numbers, replaced, max(before.highest, release.number)), releases.manifest(release)
        try:
            releases.show_steps(release)
            for server in self.servers:
                log.info("Waiting for %s to load release %d", server.url, release.number)
                server.load_steps(releases.steps(release), releases.place.shows_whole)
            if after != before:
                releases.switch(release, after)
            # A live table's store may be down, which is no fault of the release.
            request = (
                None if manifest.contract.live else releases.place.read(f"{releases.folder(release)}/request.json")
            )
            for server in self.servers:
                server.switch(releases.entry, release.number, manifest.build)
                if request:
                    answer = server.try_out(releases.entry, request)
                    if self.vets_answer:
                        vet_answer(manifest.contract, answer)
        except Error as error:
            if present == release.number:
                raise
            self._undo(release, config)
            outcome = f"Release {present} is still served." if present else "Nothing is served."
            raise Error.of(replace(one, remedy=f"{one.remedy}\n{outcome}".strip()) for one in error.problems) from error
        self._clear_up(after)

    def _undo(self, release: Release, config: bytes | None) -> None:
        releases, before, entry = self.releases, self.before, self.releases.entry
        if releases.served_config() != config:
            releases.place.write(f"{entry}/{CONFIG}", config) if config else releases.place.remove(f"{entry}/{CONFIG}")
            for server in self.servers:
                if before.numbers:
                    server.switch(
                        entry, before.numbers[0], releases.manifest(releases.numbered(before.numbers[0])).build
                    )
                else:
                    server.unload([entry])
        try:
            self._retire([release])
        except Error as error:  # a step that vanished as it loaded would leave the server unready for good
            log.warning("Release %d is left for the next publish to load or remove. %s", release.number, error)
            return
        if release.number not in before.numbers:
            releases.delete(release.number)
        if not before.numbers:
            releases.place.remove(entry)

    def _forget_failures(self, release: Release) -> None:
        """Triton stays unready over a model that failed, even one that is unloaded or gone, until that name loads."""
        steps = set(self.releases.steps(release))
        # A server that polls may meet the release's other steps only as it looks for the stand-ins.
        while failed := {step: version for server in self.servers for step, version in server.failed(steps).items()}:
            for step, version in failed.items():
                self.releases.show_stand_in(release, step, version)
            for server in self.servers:
                server.load_again(failed)
            steps -= set(failed)

    def _retire(self, old: Sequence[Release]) -> None:
        for release in old:
            self._forget_failures(release)
        steps = [step for release in old for step in self.releases.steps(release)]
        time.sleep(_DRAIN_SECONDS if steps and self.servers else 0)
        for server in self.servers:
            server.unload(steps)
        for release in old:
            self.releases.hide_steps(release)
        for server in self.servers:
            try:
                server.await_unloaded(steps)
            except Error as error:  # what is served is settled by now, and another pipeline may be the cause
                log.warning("%s", error)

    def _clear_up(self, history: History) -> None:
        """Unless a server was seen to switch, it may still need the steps of the release that was replaced."""
        releases, place = self.releases, self.releases.place
        loaded = {history.numbers[0], *([] if self.servers else [history.replaced])}
        self._retire([one for one in releases.kept().values() if one.number not in loaded])
        for name in place.children(releases.entry):
            if name.isdecimal() and int(name) not in (*loaded, *history.numbers):
                releases.delete(int(name))
        # What an adopted build had at the top now describes only its own copy.
        if place.read(MANIFEST) and (plain := releases.manifest(None)).entry == releases.entry:
            for name in [*(name for name in plain.files if "/" not in name), MANIFEST]:
                place.remove(name)
