"""Decides which release `publish` and `rollback` switch to, and which ones are kept."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

from gen_ensemble.deploy.releases import layout, vetting
from gen_ensemble.deploy.releases.destination import (
    Destination,
    LocalRelease,
    build_of,
    choose_pipeline,
    published_pipelines,
)
from gen_ensemble.deploy.releases.layout import History
from gen_ensemble.deploy.releases.migration import migrate
from gen_ensemble.deploy.releases.places import open_place
from gen_ensemble.deploy.releases.servers import connect
from gen_ensemble.deploy.releases.switching import Switch
from gen_ensemble.errors import Error
from gen_ensemble.repository import transfer
from gen_ensemble.repository.manifest import read_manifest


@dataclass(frozen=True)
class Audience:
    """The servers that read a published folder."""

    # The servers that must be seen to switch.
    urls: Sequence[str]
    timeout: float
    # How often a Triton that polls the folder itself looks at it, or 0 if none does.
    poll_seconds: float


@dataclass(frozen=True)
class Publication:
    entry: str
    number: int
    build: str
    # Whether this rollback only repeated the one before it.
    repeated: bool = False


def publish(repository: Path, location: str, audience: Audience, keep: int, force: bool) -> Publication:
    transfer.verify(repository)
    manifest = read_manifest(repository)
    destination = Destination(open_place(location), manifest.entry)
    vetting.refuse_unwatched(destination.place)
    servers = [connect(url, audience.timeout) for url in audience.urls]
    vetting.refuse_unswitchable(repository, manifest)
    rehearsed = vetting.rehearse(repository, manifest, location, bool(servers), force)
    with destination.locked():
        history = migrate(destination)
        if not force:
            vetting.refuse_breaking(destination, history, manifest)
        release = LocalRelease(_number_for(build_of(manifest), destination, history), repository, manifest)
        repaired = destination.store(release)
        vet = None if rehearsed else functools.partial(vetting.vet_answer, manifest.contract)
        switch = Switch(destination, history, servers, audience.poll_seconds)
        switch.to(release, _after_publishing(history, release.number, keep), repaired, vet)
    return Publication(manifest.entry, release.number, release.build)


def rollback(location: str, name: str | None, audience: Audience, number: int | None = None) -> Publication:
    place = open_place(location)
    destination = Destination(place, choose_pipeline(place, published_pipelines(place), name))
    servers = [connect(url, audience.timeout) for url in audience.urls]
    with destination.locked():
        history = migrate(destination)
        repeated = number is None and history.rolled_back
        if number is None:
            number = history.numbers[0] if repeated else _previous(destination, history)
        with destination.fetched(number, destination.path_of(number, history)) as release:
            switch = Switch(destination, history, servers, audience.poll_seconds)
            switch.to(release, _after_rolling_back(history, number))
    return Publication(destination.entry, number, release.build, repeated)


def _number_for(build: str, destination: Destination, history: History) -> int:
    """A build keeps its number for as long as its archive is kept."""
    archives = destination.archives()
    for number, archive in archives.items():
        if archive == layout.archive_name(destination.entry, number, build):
            return number
    return max([history.highest, *archives]) + 1


def _previous(destination: Destination, history: History) -> int:
    if len(history.numbers) < 2:
        cause = f"no release of {destination.entry} before release {history.current} is kept"
        raise Error(cause, "Publish an earlier build instead.", where=destination.place.location)
    return history.numbers[1]


def _after_publishing(history: History, number: int, keep: int) -> History:
    numbers = list(dict.fromkeys([number, *history.numbers]))[:keep]
    withdrawn = [other for other in history.withdrawn if other != number][: keep - len(numbers)]
    return _listing(history, numbers, withdrawn, rolled_back=False)


def _after_rolling_back(history: History, number: int) -> History:
    if number == history.current:
        return history
    if number in history.numbers:
        position = history.numbers.index(number)
        withdrawn = [*history.numbers[:position], *history.withdrawn]
        return _listing(history, history.numbers[position:], withdrawn, rolled_back=True)
    # Returning to a release that was withdrawn is a step forward, which a plain rollback undoes.
    withdrawn = [other for other in history.withdrawn if other != number]
    return _listing(history, [number, *history.numbers], withdrawn, rolled_back=False)


def _listing(history: History, numbers: list[int], withdrawn: list[int], rolled_back: bool) -> History:
    times = {key: time for key, time in history.times.items() if int(key) in (*numbers, *withdrawn)}
    if numbers[0] != history.current:
        times.setdefault(str(numbers[0]), datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"))
    return replace(history, numbers=numbers, withdrawn=withdrawn, rolled_back=rolled_back, times=times)
