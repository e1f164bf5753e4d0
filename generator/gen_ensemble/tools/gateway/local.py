"""Pipelines that run in the gateway's own process, and follow their folders."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import gen_ensemble
from gen_ensemble.data import storage
from gen_ensemble.data.contract import Contract
from gen_ensemble.deploy.releases.reading import current_releases
from gen_ensemble.errors import SpecError, TooLarge
from gen_ensemble.repository.config import versions
from gen_ensemble.repository.manifest import MANIFEST, find_repository
from gen_ensemble.runtime.client import ENTRY, Release
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.pipeline import Pipeline
from gen_ensemble.runtime.scoring import Send
from gen_ensemble.runtime.tensors import sample_request
from gen_ensemble.tools.gateway.pipelines import no_such_pipeline
from gen_ensemble.tools.gateway.workers import Workers

T = TypeVar("T")

POLL_SECONDS = 2
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    """One build. A request keeps it, and so its files, until it has been answered."""

    pipeline: Pipeline
    release: Release
    workers: Workers

    def refresh(self) -> Release:
        return self.release

    def run(self, job: Callable[[Contract, Send], T]) -> tuple[T, Release]:
        return job(self.release.contract, self.pipeline.ensemble), self.release

    async def try_request(self, request: Tensors, release: Release) -> Tensors | None:
        try:
            return await self.workers.in_turn(lambda: self.pipeline.ensemble(request))
        except TooLarge:
            return None


@dataclass(frozen=True)
class _Version:
    """What a location holds now. It differs whenever that has to be loaded again."""

    location: str
    number: int | None
    stamp: object = None


class LocalPipelines:
    def __init__(self, locations: Sequence[str], workers: Workers) -> None:
        """Each location is a built repository, a published folder, or a pipeline or a release in one."""
        self._locations = locations
        self._workers = workers
        self._loaded: dict[_Version, Loaded] = {}
        self._by_name: dict[str, Loaded] = {}
        self.reload()

    def names(self) -> list[str]:
        return sorted(self._by_name)

    async def get(self, name: str) -> Loaded:
        if found := self._by_name.get(name):
            return found
        raise no_such_pipeline(name, self.names())

    def reload(self) -> None:
        """Switches to what the locations hold now, but only once all of it has loaded."""
        current = [version for location in self._locations for version in _versions(location)]
        loaded = {version: self._loaded.get(version) or _load(version, self._workers) for version in current}
        by_name = {build.pipeline.manifest.entry.removesuffix(ENTRY): build for build in loaded.values()}
        if len(by_name) < len(loaded):
            raise SpecError("two of these pipelines have one name", "Build one with `--set name=OTHER`.", where="REPO")
        for name, build in by_name.items():
            if self._by_name and build is not self._by_name.get(name):
                _log.info("Now serving release %d of %s.", build.release.number, name)
        self._loaded = loaded
        self._by_name = by_name

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        stop = threading.Event()
        threading.Thread(target=self._follow, args=[stop], daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def _follow(self, stop: threading.Event) -> None:
        failures = 0
        while not stop.wait(POLL_SECONDS * 2 ** min(failures, 4)):
            try:
                self.reload()
                failures = 0
            except Exception as error:  # Whatever went wrong, the loaded builds can serve on.
                _log.warning("The pipelines stay as they were, since reloading failed: %s", error)
                failures += 1


def _versions(location: str) -> list[_Version]:
    if releases := current_releases(location):
        return [_Version(release, number) for release, number in releases.items()]
    folder = storage.local_path(location)
    manifest = find_repository(folder) / MANIFEST if folder else None
    return [_Version(location, None, manifest.stat().st_mtime_ns if manifest and manifest.exists() else None)]


def _load(version: _Version, workers: Workers) -> Loaded:
    pipeline = gen_ensemble.load(version.location)
    manifest = pipeline.manifest
    # A first request shows that the build works, and does what a runner leaves until then. A store may be away.
    if not manifest.contract.live:
        pipeline.ensemble(sample_request(pipeline.repository, manifest.contract))
    number = version.number or int(versions(pipeline.repository / manifest.entry)[-1].name)
    return Loaded(pipeline, Release(number, manifest.build, manifest.contract, cells=0), workers)
