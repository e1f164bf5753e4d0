"""Results go to standard output and everything else to standard error, styled only on a terminal."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Annotated

import typer

from gen_ensemble.errors import Error


def _download(context: typer.Context, location: str) -> str:
    if "://" not in location or context.resilient_parsing:
        return location
    from gen_ensemble.deploy.storage import local_copy

    return str(context.with_resource(local_copy(location, need_manifest=context.info_name != "check")))


def one_build(context: typer.Context, location: str) -> str:
    """Where releases are published, it is the present one."""
    from gen_ensemble.deploy.releases.present import present_release

    return location if context.resilient_parsing else _download(context, present_release(location))


_REPO = "A model_repository folder, or its URL."
Repo = Annotated[str, typer.Argument(metavar="REPO", help=_REPO, callback=one_build)]
WholeRepo = Annotated[str, typer.Argument(metavar="REPO", help=_REPO, callback=_download)]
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
