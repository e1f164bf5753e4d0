"""What `releases` shows: the releases that a published folder keeps, and which of them each server has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gen_ensemble.deploy.releases import layout
from gen_ensemble.deploy.releases.destination import Destination, build_of, choose_pipeline, published_pipelines
from gen_ensemble.deploy.releases.follower import reported_refusals
from gen_ensemble.deploy.releases.layout import History
from gen_ensemble.deploy.releases.places import open_place
from gen_ensemble.errors import Error
from gen_ensemble.repository.identity import BUILD_PARAMETER
from gen_ensemble.runtime.triton_api import TritonApi, parameter

Overview = dict[str, Any]
_TIMEOUT_SECONDS = 10


def list_releases(location: str, name: str | None, urls: Sequence[str]) -> list[Overview]:
    """Returns one overview for each pipeline, or for the one that is named."""
    place = open_place(location)
    entries = published_pipelines(place)
    if name or not entries:
        entries = [choose_pipeline(place, entries, name)]
    servers = [TritonApi(url, _TIMEOUT_SECONDS) for url in urls]
    return [_pipeline(Destination(place, entry), servers) for entry in entries]


def _pipeline(destination: Destination, servers: Sequence[TritonApi]) -> Overview:
    history = destination.history() or History()
    stored = layout.stored_releases(destination.place, destination.entry, history)
    numbers = sorted({*stored, *history.numbers, *history.withdrawn}, reverse=True)
    return {
        "pipeline": destination.entry,
        "current": history.current,
        "releases": [_release(destination, history, number) for number in numbers],
        "servers": [_server(api, destination.entry) for api in servers],
    }


def _release(destination: Destination, history: History, number: int) -> Overview:
    if number in history.numbers:
        state = "current" if number == history.current else "earlier"
    else:
        state = "rolled back" if number in history.withdrawn else "unused"
    release = {"number": number, "state": state, "published": history.times.get(str(number))}
    try:
        return release | {
            "build": build_of(destination.manifest_at(destination.path_of(number, history))),
            "error": None,
        }
    except Error as error:
        return release | {"build": None, "error": error.problems[0].cause}


def _server(api: TritonApi, entry: str) -> Overview:
    server: Overview = {"url": api.url, "release": None, "build": None, "error": None}
    try:
        if versions := api.versions(entry):
            server["release"] = max(map(int, versions))
            server["build"] = parameter(api.config(entry) or {}, BUILD_PARAMETER) or None
        if refusal := (reported_refusals(api) or {}).get(entry):
            server["error"] = f"it refuses release {refusal.release}: {refusal.reason.splitlines()[0]}"
    except Error as error:
        server["error"] = error.problems[0].cause
    return server


def page(pipelines: Sequence[Overview]) -> str:
    lines = []
    for pipeline in pipelines:
        lines.append(pipeline["pipeline"])
        for release in pipeline["releases"]:
            build = f"build {release['build'][:12]}" if release["build"] else release["error"]
            line = f"  release {release['number']:<4} {release['state']:<11}  {build}  {release['published'] or ''}"
            lines.append(line.rstrip())
        for server in pipeline["servers"]:
            facts = [f"serves release {server['release']}" if server["release"] else "", server["error"] or ""]
            lines.append(f"  {server['url']}: {'; '.join(filter(None, facts)) or 'does not serve it'}")
    return "\n".join(lines)
