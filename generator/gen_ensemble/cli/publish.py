from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gen_ensemble.cli import terminal

if TYPE_CHECKING:
    from gen_ensemble.deploy.releases.publish import Publication

Destination = Annotated[
    str, Argument(metavar="DEST", help="The repository that a server watches: a folder or a bucket.")
]
Urls = Annotated[
    list[str] | None,
    Option("--url", metavar="URL", help="Wait until this server answers with it. Repeat it for each replica."),
]
Timeout = Annotated[float, Option(min=0.1, metavar="SECONDS", help="How long a server may take to load or switch.")]
Name = Annotated[str | None, Option(metavar="NAME", help="The pipeline, where there are several.")]
PollSeconds = Annotated[
    float,
    Option(
        min=0,
        metavar="SECONDS",
        envvar="GEN_ENSEMBLE_POLL_SECONDS",
        help="How often a Triton of your own polls DEST, which is waited for without --url. Give 0 if none does.",
    ),
]
# This is Triton's default.
_POLL_SECONDS = 15


def publish(
    repo: terminal.Repo,
    destination: Destination,
    urls: Urls = None,
    keep: Annotated[int, Option(min=1, metavar="N", help="How many releases to keep, this one included.")] = 3,
    force: Annotated[bool, Option("--force", help="Publish although existing clients would break.")] = False,
    timeout: Timeout = 600,
    poll_seconds: PollSeconds = _POLL_SECONDS,
) -> None:
    """Add a build to the repository that a server watches, and switch to it. Safe to run again."""
    from gen_ensemble.deploy.releases import publish

    audience = publish.Audience(urls or (), timeout, poll_seconds)
    _report(publish.publish(Path(repo), destination, audience, keep, force), urls)


def rollback(
    destination: Destination,
    to: Annotated[int | None, Option(min=1, metavar="N", help="The release. Default: the one before.")] = None,
    name: Name = None,
    urls: Urls = None,
    timeout: Timeout = 600,
    poll_seconds: PollSeconds = _POLL_SECONDS,
) -> None:
    """Switch back to the previous release, or to any that is kept. Safe to run again."""
    from gen_ensemble.deploy.releases import publish

    outcome = publish.rollback(destination, name, publish.Audience(urls or (), timeout, poll_seconds), to)
    if outcome.repeated:
        terminal.note(f"It was already rolled back to release {outcome.number}. To go further back, pass --to N.")
    _report(outcome, urls)


def releases(
    destination: Destination,
    name: Name = None,
    urls: Annotated[
        list[str] | None, Option("--url", metavar="URL", help="Also show what this server has. It can be repeated.")
    ] = None,
    as_json: terminal.Json = False,
) -> None:
    """List the releases that are kept, and which one each server answers with."""
    from gen_ensemble.deploy.releases.overview import list_releases, page

    pipelines = list_releases(destination, name, urls or ())
    print(json.dumps(pipelines, indent=2, ensure_ascii=False) if as_json else page(pipelines))


def _report(outcome: Publication, urls: list[str] | None) -> None:
    if not urls:
        terminal.note("No server was asked. One in poll mode switches by itself, and one in explicit mode needs --url.")
    print(f"{outcome.entry}: release {outcome.number}, build {outcome.build[:12]}")
