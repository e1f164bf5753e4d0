"""Switches a pipeline from one release to another, so that each request is answered wholly by one."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from gen_ensemble.deploy.releases import config_text
from gen_ensemble.deploy.releases.destination import Destination, LocalRelease
from gen_ensemble.deploy.releases.follower import HANDOVER_SECONDS
from gen_ensemble.deploy.releases.layout import History
from gen_ensemble.deploy.releases.migration import remove_adopted_files
from gen_ensemble.deploy.releases.servers import ControlledServer, DirectServer
from gen_ensemble.errors import Error

log = logging.getLogger(__name__)
# A poll cycle is Triton's pause, and the time that it takes to read the folder.
_SCAN_SECONDS = 2


class Switch:
    def __init__(
        self, destination: Destination, before: History, servers: Sequence[ControlledServer], poll_seconds: float
    ) -> None:
        self._destination = destination
        self._before = before
        self._old_config = destination.read_ensemble_config()
        self._servers = servers
        self._direct = [server for server in servers if isinstance(server, DirectServer)]
        self._poll_seconds = poll_seconds

    def to(
        self, release: LocalRelease, planned: History, repaired: bool = False, vet: Callable[[Any], None] | None = None
    ) -> None:
        """`planned` lists the releases to keep. `vet` judges each server's answer to the sample request."""
        destination = self._destination
        entry = destination.entry
        written = None
        try:
            steps_are_new = destination.add_steps(release)
            destination.add_version(release.number, release.request)
            self._try_on_direct_servers(release, vet)
            after = self._completed(planned, release, steps_are_new)
            # A server that follows tries again at once when the ensemble's config is written anew.
            if after != self._before or repaired or self._servers:
                written = after = replace(after, serial=after.serial + 1)
                destination.write_ensemble_config(release.ensemble_config, after)
            for server in self._servers:
                log.info("Waiting for %s to answer with release %d", server.api.url, release.number)
                server.switch(entry, release.number, release.steps, after.serial)
                if vet and not isinstance(server, DirectServer):
                    vet(server.api.try_request(entry, release.request))
        except Error as error:
            raise error.with_remedy(self._undo(release, written)) from error
        self._retire_all_except({*release.steps, *after.draining}, after)
        if after.current != self._before.current or not after.draining:
            previous = self._before.numbers[:1] if after.draining else []
            destination.remove_versions_except({release.number, *previous})
        destination.remove_archives_except({*after.numbers, *after.withdrawn}, after)
        remove_adopted_files(destination)

    def _try_on_direct_servers(self, release: LocalRelease, vet: Callable[[Any], None] | None) -> None:
        if self._direct:
            self._destination.add_trial(release)
        for server in self._direct:
            log.info("Waiting for %s to load release %d", server.api.url, release.number)
            server.load(release.steps)
            answer = server.try_out(release.trial, release.request)
            if vet:
                vet(answer)

    def _completed(self, planned: History, release: LocalRelease, steps_are_new: bool) -> History:
        """Waits as long as a polling Triton needs, and returns the history that the new config is to hold."""
        before = self._before
        old_steps = config_text.step_names(self._old_config)
        in_use = [*old_steps, *before.draining]
        if self._direct:  # They will be seen to switch.
            draining = []
        elif self._servers and set(old_steps) != set(release.steps):
            draining = old_steps
        elif old_steps and not self._servers and (steps_are_new or not set(release.steps).issubset(in_use)):
            # A poll lists the folders first and reads the configs later. If it met a config that names steps which
            # it had not listed, Triton would unload the pipeline. The same wait lets earlier releases drain.
            self._wait_for_a_poll()
            draining = old_steps
        else:
            draining = in_use
        present = self._destination.models(before)
        return replace(
            planned,
            highest=max(before.highest, *self._destination.archives()),
            draining=[step for step in dict.fromkeys(draining) if step not in release.steps],
            adopted_steps=[step for step in before.adopted_steps if step in present],
        )

    def _wait_for_a_poll(self) -> None:
        if self._poll_seconds:
            seconds = self._poll_seconds + _SCAN_SECONDS
            log.info("Waiting %g seconds for any Triton that polls this folder itself. See --poll-seconds.", seconds)
            time.sleep(seconds)

    def _undo(self, release: LocalRelease, written: History | None) -> str:
        """Goes back to what was served, and returns a sentence on how things stand.

        The release's archive stays, so that its number is never given to another build.
        """
        destination = self._destination
        before = self._before
        if before.current == release.number:
            self._retire_quietly({*release.steps, *before.draining, *config_text.step_names(self._old_config)})
            return f"Release {release.number} is still the current one. `rollback` leaves it."
        try:
            if written and before.current:
                restored = replace(before, highest=written.highest, serial=written.serial + 1)
                destination.write_ensemble_config(self._old_config, restored)
                for server in self._servers:
                    server.switch(destination.entry, before.current, (), restored.serial)
            elif written:
                destination.remove_ensemble_config()
                for server in self._direct:
                    server.unload([destination.entry])
        except Error as error:
            return f"Going back was not confirmed either, so run `releases` with --url. {error}"
        self._retire_quietly({*config_text.step_names(self._old_config), *before.draining})
        if before.current:
            return f"Release {before.current} is still served."
        return "Nothing is served."

    def _retire_quietly(self, kept: Collection[str]) -> None:
        try:
            self._retire_all_except(kept, self._before)
            if not self._before.current:
                self._destination.place.remove(self._destination.entry)
        except Error as error:  # A step that vanished as it loaded would leave the server unready for good.
            log.warning("Its steps are left for the next publish to load or remove. %s", error)

    def _retire_all_except(self, kept: Collection[str], history: History) -> None:
        in_folder = self._destination.models(history).difference(kept)
        self._forget_failures(in_folder)
        models = in_folder.union(*(server.replaced_steps for server in self._direct)).difference(kept)
        if models and self._direct:
            time.sleep(HANDOVER_SECONDS)
        # A trial goes first, since Triton logs an error for an ensemble that loses a step.
        ordered = sorted(models, key=lambda name: not name.startswith(f"{self._destination.entry}_trial"))
        for server in self._direct:
            server.unload(ordered)
        for model in filter(in_folder.__contains__, ordered):
            self._destination.remove_model(model)
        for server in self._direct:
            try:
                server.await_unloaded(models)
            except Error as error:  # What is served is settled by now, and another pipeline may be the cause.
                log.warning("%s", error)

    def _forget_failures(self, models: Collection[str]) -> None:
        """Triton stays unready over a model that failed, even one that is unloaded or gone, until that name loads."""
        remaining = set(models)
        # A server that polls may meet the release's other steps only as it looks for the placeholders.
        while failed := self._failed_versions(remaining):
            for model, version in failed.items():
                self._destination.add_placeholder(model, version)
            for server in self._direct:
                server.load_again(failed)
            remaining -= set(failed)

    def _failed_versions(self, models: Collection[str]) -> dict[str, str]:
        return {name: version for server in self._direct for name, version in server.failed_versions(models).items()}
