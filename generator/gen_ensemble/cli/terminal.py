"""Results go to standard output and everything else to standard error, styled only on a terminal."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Annotated

import typer

from gen_ensemble.errors import Error


def one_build(context: typer.Context, location: str) -> str:
    """Returns a build's local folder. Where releases are published, that is a copy of the current one."""
    from gen_ensemble.deploy.releases.reading import open_build

    return location if context.resilient_parsing else str(context.with_resource(open_build(location)).repository)


def whole_repository(context: typer.Context, location: str) -> str:
    """Returns a local folder with all the models that a location has."""
    from gen_ensemble.deploy.releases.reading import names_one_release
    from gen_ensemble.repository.transfer import local_copy

    if context.resilient_parsing or names_one_release(location):
        return one_build(context, location)
    return str(context.with_resource(local_copy(location, need_manifest=context.info_name != "check")))


_REPO = "A model_repository folder, or its URL."
Repo = Annotated[str, typer.Argument(metavar="REPO", help=_REPO, callback=one_build)]
WholeRepo = Annotated[str, typer.Argument(metavar="REPO", help=_REPO, callback=whole_repository)]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a spec key, as in top_k.k=20.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass
class Settings:
    quiet: bool = False
    debug: bool = False


settings = Settings()


class Interrupted(BaseException):
    """Unlike KeyboardInterrupt, the command-line library lets this through."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def interrupt(signal: int, frame: object) -> None:
    raise Interrupted(signal)


def styled() -> bool:
    return sys.stdout.isatty() and "NO_COLOR" not in os.environ


def say(message: str) -> None:
    if not settings.quiet:
        typer.echo(message, err=True)


def note(message: str) -> None:
    say(f"{typer.style('note:', fg='yellow', bold=True)} {message}")


def report(error: Error) -> None:
    for problem in error.shown:
        typer.echo(f"{typer.style('error:', fg='red', bold=True)} {problem}", err=True)
