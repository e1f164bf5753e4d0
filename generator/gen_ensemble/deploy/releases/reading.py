"""Lets a published folder stand for one of its releases, wherever a build is asked for."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gen_ensemble.deploy.releases.destination import Destination, choose_pipeline, published_pipelines
from gen_ensemble.deploy.releases.places import open_place
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.repository import transfer
from gen_ensemble.repository.manifest import find_repository

_PIPELINE = re.compile(r"(?:(?P<top>.*[^:/])/)?(?P<entry>[^/]+_ens)(?:/(?P<number>\d+)(?:/repository)?)?/*")


@dataclass(frozen=True)
class Build:
    repository: Path
    # The folder that messages name. It holds the build's request.json, even where `repository` is a temporary copy.
    location: str


@contextlib.contextmanager
def open_build(location: str, entry: str | None = None) -> Iterator[Build]:
    """Opens a build's folder or URL, the current release of DEST or of DEST/NAME_ens, or release DEST/NAME_ens/N.

    `entry` chooses among the pipelines of DEST.
    """
    if (published := _find_release(location, entry)) is None:
        with transfer.local_copy(location) as folder:
            repository = find_repository(folder)
            yield Build(repository, str(repository))
        return
    destination, number, path = published
    with destination.fetched(number, path) as release:
        yield Build(release.repository, f"{destination.place.location}/{destination.entry}/{number}")


def current_releases(location: str) -> dict[str, int]:
    """Returns the location and the number of each release that a published folder, or a pipeline in one, stands for."""
    if _PIPELINE.fullmatch(location):
        pipelines = [location]
    else:
        pipelines = [f"{location.rstrip('/')}/{entry}" for entry in published_pipelines(open_place(location))]
    found = filter(None, (_find_release(pipeline, None) for pipeline in pipelines))
    return {f"{destination.place.location}/{destination.entry}/{number}": number for destination, number, _ in found}


def names_one_release(location: str) -> bool:
    match = _PIPELINE.fullmatch(location)
    return bool(match and match["number"])


def _find_release(location: str, entry: str | None) -> tuple[Destination, int, str] | None:
    if match := _PIPELINE.fullmatch(location):
        destination = Destination(open_place(match["top"] or "."), match["entry"])
        if history := destination.history():
            number = int(match["number"] or history.numbers[0])
            return destination, number, destination.path_of(number, history)
    place = open_place(location)
    if not (found := published_pipelines(place)):
        return None
    if entry is None and len(found) > 1:
        remedy = f"Give one's folder, as in {place.location}/{found[0]}."
        raise SpecError(f"it has several pipelines: {listing(found)}", remedy, where=place.location)
    return _find_release(f"{location.rstrip('/')}/{choose_pipeline(place, found, entry)}", None)
