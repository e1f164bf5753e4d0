"""Lets the place where releases are published stand for the one that is served."""

from __future__ import annotations

from gen_ensemble.deploy.releases.history import Releases, is_published, only_pipeline, pipelines
from gen_ensemble.deploy.releases.places import open_place
from gen_ensemble.errors import SpecError, listing


def present_release(location: str, entry: str | None = None) -> str:
    """Where DEST, or DEST/NAME_ens, keeps its present release as it was built. Any other location stays as it is."""
    above, _, last = location.rstrip("/").rpartition("/")
    if last.endswith("_ens") and not above.endswith(":/") and is_published(open_place(above or "."), last):
        return _present(above or ".", last)
    if not (found := pipelines(place := open_place(location))):
        return location
    if entry is None and len(found) > 1:
        remedy = f"Give one's folder, as in {place.location}/{found[0]}."
        raise SpecError(f"it has several pipelines: {listing(found)}", remedy, where=place.location)
    return _present(location.rstrip("/"), only_pipeline(place, found, entry))


def _present(destination: str, entry: str) -> str:
    releases = Releases(open_place(destination), entry)
    history = releases.history()
    assert history
    return f"{destination}/{releases.folder(releases.numbered(history.numbers[0]))}"
