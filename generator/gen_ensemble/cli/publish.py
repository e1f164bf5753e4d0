from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gen_ensemble.cli import terminal

if TYPE_CHECKING:
    from gen_ensemble.deploy.releases.publish import Outcome

Destination = Annotated[
    str, Argument(metavar="DEST", help="The repository that a server watches: a folder or a bucket.")
]
Urls = Annotated[
    list[str] | None,
    Option("--url", metavar="URL", help="Wait until this server answers with it. Repeat it for each replica."),
]
Timeout = Annotated[float, Option(min=0.1, metavar="SECONDS", help="How long a server may take to load or switch.")]


def publish(
    repo: terminal.Repo,
    destination: Destination,
    urls: Urls = None,
    keep: Annotated[int, Option(min=1, metavar="N", help="How many releases to keep, this one included.")] = 3,
    force: Annotated[bool, Option("--force", help="Publish although clients would break or lose scores.")] = False,
    timeout: Timeout = 600,
) -> None:
    """Add a build to the repository that a server watches, and switch to it. Safe to run again."""
    from gen_ensemble.deploy.releases import publish
    from gen_ensemble.repository.manifest import find_repository

    _report(publish.publish(find_repository(Path(repo)), destination, urls or (), keep, force, timeout))


def rollback(
    destination: Destination,
    name: Annotated[str | None, Option(metavar="NAME", help="The pipeline, where there are several.")] = None,
    urls: Urls = None,
    timeout: Timeout = 600,
) -> None:
    """Switch back to the previous release."""
    from gen_ensemble.deploy.releases import publish

    _report(publish.rollback(destination, name, urls or (), timeout))


def _report(outcome: Outcome) -> None:
    if not outcome.confirmed:
        terminal.note("No server was asked. One in poll mode switches by itself, and one in explicit mode needs --url.")
    print(f"{outcome.entry}: release {outcome.release.number}, build {outcome.release.build[:12]}")
