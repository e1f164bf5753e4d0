"""Keeps a running Triton on the current release of each pipeline in a published folder.

Triton never sees that folder. It serves a private one, into which a release goes only after its hashes were checked and
it passed a trial. So whatever happens to the published folder, the release that is being served stays.

This module also runs in the serving image, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import json
import logging
import shutil
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from gen_ensemble.deploy.copying import build_id, copy_build, stored_manifest
from gen_ensemble.deploy.releases import config_text, layout
from gen_ensemble.deploy.releases.config_text import CONFIG
from gen_ensemble.deploy.releases.placeholder import write_placeholder
from gen_ensemble.deploy.releases.trial import try_release
from gen_ensemble.deploy.stores import ReadableStore, read
from gen_ensemble.errors import Error
from gen_ensemble.repository.instances import scaled_configs
from gen_ensemble.runtime.triton_api import TritonApi, parameter
from gen_ensemble.runtime.triton_process import Triton

log = logging.getLogger(__name__)
# The follower has no port of its own. It reports in the config of this model, which anyone can ask Triton for.
STATUS_MODEL = "gen_ensemble_follower"
_STATUS_PARAMETER = "refusals"
# A request that has found the old ensemble takes hold of its steps a moment later.
HANDOVER_SECONDS = 0.25
# Without this the server would call itself unready while the next release loads, and for good if that failed.
LENIENT_READINESS = "--strict-readiness=false"
_LONGEST_PAUSE_SECONDS = 300


@dataclass(frozen=True)
class ReleaseRefusal:
    """Why a follower does not serve the release that the published config names."""

    serial: int
    release: int | None
    reason: str


def reported_refusals(api: TritonApi) -> dict[str, ReleaseRefusal] | None:
    """Returns a server's refusals by pipeline, or None if the server is not a follower."""
    config = api.config(STATUS_MODEL)
    if config is None:
        return None
    return {
        entry: ReleaseRefusal(**values) for entry, values in json.loads(parameter(config, _STATUS_PARAMETER)).items()
    }


class Follower:
    """The Triton that it serves with must be in explicit mode, and load all of `models` as it starts."""

    def __init__(self, store: ReadableStore, folder: Path, triton: Triton, cycle_seconds: float) -> None:
        """`folder` is an empty folder for the follower's own use, and `triton` is what releases are tried in."""
        self._store = store
        self.models = folder / "models"
        self.models.mkdir()
        self._incoming = folder / "incoming"
        self._triton = triton
        self._cycle_seconds = cycle_seconds
        self._pipelines: dict[str, _Pipeline] = {}
        self._api: TritonApi | None = None
        self._reported: str | None = None
        self._complaint = ""

    def prepare(self) -> None:
        """Puts the current releases in `models` before Triton starts, so that a server with open ports answers."""
        self._cycle()

    def follow(self, api: TritonApi, stop: threading.Event) -> None:
        while not api.is_live():
            if stop.wait(0.1):
                return
        self._api = api
        while not stop.wait(self._cycle_seconds):
            self._cycle()

    def _cycle(self) -> None:
        try:
            configs = layout.ensemble_configs(self._store)
            for entry, version in configs.items():
                if entry not in self._pipelines:
                    self._pipelines[entry] = _Pipeline(entry, self._store, self.models, self._incoming, self._triton)
                self._pipelines[entry].update(version, self._api, self._cycle_seconds)
            absent = [entry for entry in self._pipelines if entry not in configs]
            if absent:
                self._complain(f"{self._store.location} no longer holds {', '.join(absent)}. What is loaded serves on.")
            else:
                self._complain("" if configs else f"Waiting for the first release in {self._store.location}.")
        except Exception as error:  # Nothing may end the follower, or the server would silently stay behind.
            self._complain(f"Cannot read {self._store.location}. What is loaded serves on. {_reason(error)}")
        try:
            self._report()
        except (Error, OSError) as error:
            log.warning("The follower's status cannot be shown. %s", error)

    def _complain(self, message: str) -> None:
        """Logs a lasting state once, not in every cycle."""
        if message and message != self._complaint:
            log.warning("%s", message)
        self._complaint = message

    def _report(self) -> None:
        refusals = {entry: asdict(pipeline.refusal) for entry, pipeline in self._pipelines.items() if pipeline.refusal}
        report = json.dumps(refusals)
        if report != self._reported:
            write_placeholder(self.models / STATUS_MODEL, parameters={_STATUS_PARAMETER: report})
            if self._api:
                self._api.load([STATUS_MODEL])
            self._reported = report


@dataclass(frozen=True)
class _Served:
    number: int
    build: str
    config: str

    @property
    def steps(self) -> set[str]:
        return set(config_text.step_names(self.config))


class _Pipeline:
    """Follows one pipeline. Its methods take no `api` until Triton has started, and then only write files."""

    def __init__(self, entry: str, store: ReadableStore, models: Path, incoming: Path, triton: Triton) -> None:
        self._entry = entry
        self._store = store
        self._models = models
        self._incoming = incoming / entry
        self._triton = triton
        self._served: _Served | None = None
        self.refusal: ReleaseRefusal | None = None
        self._config_version = ""
        self._failures = 0
        self._next_try = 0.0

    def update(self, config_version: str, api: TritonApi | None, cycle_seconds: float) -> None:
        if config_version != self._config_version:
            self._config_version = config_version
            self._failures = 0
        elif self.refusal is None or time.monotonic() < self._next_try:
            return
        self.refusal = self._catch_up(api)
        if self.refusal:
            # Each try copies and loads the whole release, which takes from a server that has traffic to answer.
            pause = min(cycle_seconds * 2**self._failures, _LONGEST_PAUSE_SECONDS) if self._served else cycle_seconds
            self._failures = min(self._failures + 1, 20)
            self._next_try = time.monotonic() + pause
            state = f"Release {self._served.number} serves on" if self._served else "Nothing is served"
            log.warning("%s: %s, and the next try is in %g seconds.", self._entry, state, pause)

    def _catch_up(self, api: TritonApi | None) -> ReleaseRefusal | None:
        history = layout.History()
        try:
            name = f"{self._entry}/{CONFIG}"
            published_config = (read(self._store, name) or b"").decode()
            published = layout.read_history(published_config, f"{self._store.location}/{name}")
            if published is None:  # This is a plain build, which lies at the top.
                self._serve(None, "", {}, api)
            else:
                history = published
                self._serve_release(history.numbers[0], history, config_text.parameters(published_config), api)
            return None
        except Exception as error:
            refusal = self._refused(history, history.current, error)
        # A server that starts while the current release is bad must not stay empty, or restarts would end the service.
        for number in history.numbers[1:]:
            try:
                if self._served is None:
                    self._serve_release(number, history, {}, api)
            except Exception as error:
                self._refused(history, number, error)
        return refusal

    def _refused(self, history: layout.History, number: int | None, error: Exception) -> ReleaseRefusal:
        log.warning("%s: %s is refused: %s", self._entry, f"release {number}" if number else "it", _reason(error))
        return ReleaseRefusal(history.serial, number, _reason(error))

    def _serve_release(
        self, number: int, history: layout.History, parameters: dict[str, str], api: TritonApi | None
    ) -> None:
        path = layout.stored_releases(self._store, self._entry, history).get(number)
        if path is None:
            raise Error("its copy is missing", "Publish that build again.", where=self._store.location)
        self._serve(number, path, parameters, api)

    def _serve(self, number: int | None, path: str, parameters: dict[str, str], api: TritonApi | None) -> None:
        manifest = json.loads(stored_manifest(self._store, path))
        if manifest["entry"] != self._entry:
            raise Error("it was neither published nor built by gen-ensemble", where=self._store.location)
        if "ps.json" in manifest["files"]:
            raise Error("native HugeCTR cannot be switched live", "Serve it without model control.")
        number = number or layout.built_version(self._entry, manifest["files"])
        if self._served and (self._served.number, self._served.build) == (number, build_id(manifest)):
            return
        try:
            build = build_id(copy_build(self._store, path, self._incoming))
            for step, scaled in scaled_configs(self._incoming).items():
                (self._incoming / step / CONFIG).write_bytes(scaled)
            try_release(self._triton, self._incoming, self._entry)
            config = (self._incoming / self._entry / CONFIG).read_bytes().decode()
            config = config_text.with_step_suffix(config, layout.step_suffix(build))
            config = config_text.with_parameters(config_text.with_version(config, number), parameters)
            self._switch(_Served(number, build, config), api)
        finally:
            shutil.rmtree(self._incoming, ignore_errors=True)
        log.info("%s: release %d, build %s, is served.", self._entry, number, build[:12])

    def _switch(self, release: _Served, api: TritonApi | None) -> None:
        previous = self._served
        old_steps = previous.steps if previous else set()
        try:
            for step in release.steps - old_steps:
                self._move_in(step, release.build)
            # Triton unloads an ensemble whose step fails, so the steps must be loaded before the config names them.
            if api:
                api.load(release.steps)
            self._load_ensemble(release, api)
        except Exception:
            if previous:
                self._load_ensemble(previous, api)
            self._remove(release.steps - old_steps, api)
            raise
        self._served = release
        if previous:
            time.sleep(HANDOVER_SECONDS)
            self._remove(old_steps - release.steps, api)
            if previous.number != release.number:
                (self._models / self._entry / str(previous.number)).rmdir()

    def _move_in(self, step: str, build: str) -> None:
        folder = self._incoming / step[: -len(layout.step_suffix(build))]
        config = config_text.renamed((folder / CONFIG).read_bytes().decode(), step)
        (folder / CONFIG).write_bytes(config.encode())
        shutil.rmtree(self._models / step, ignore_errors=True)
        folder.rename(self._models / step)

    def _load_ensemble(self, release: _Served, api: TritonApi | None) -> None:
        folder = self._models / self._entry
        (folder / str(release.number)).mkdir(parents=True, exist_ok=True)
        (folder / CONFIG).write_bytes(release.config.encode())
        if api:
            api.load([self._entry])

    def _remove(self, steps: set[str], api: TritonApi | None) -> None:
        """Requests that are under way keep their steps in memory until they are answered."""
        if api:
            api.unload(steps)
        for step in steps:
            shutil.rmtree(self._models / step, ignore_errors=True)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, (Error, OSError)) else repr(error)
