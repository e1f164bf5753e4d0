"""The `gen-ensemble` command."""

from __future__ import annotations

import functools
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from gen_ensemble.cli import (
    build,
    candidates,
    check,
    compare,
    deploy,
    evaluate,
    explain,
    gateway,
    init,
    inspect,
    predict,
    publish,
    relocate,
    serve,
    terminal,
    verify,
)
from gen_ensemble.errors import Error
from gen_ensemble.version import __version__

_ALLOCATIONS_PER_COLLECTION = 50_000

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(init.init)
app.command()(build.build)
app.command()(inspect.inspect)
app.command()(predict.predict)
app.command()(explain.explain)
app.command()(candidates.candidates)
app.command()(serve.serve)
app.command()(gateway.gateway)
app.command()(verify.verify)
app.command()(evaluate.evaluate)
app.command()(compare.compare)
app.command()(publish.publish)
app.command()(publish.rollback)
app.command()(publish.releases)
app.command()(check.check)
app.command()(relocate.relocate)
app.command()(init.schema)
app.add_typer(deploy.app, name="deploy")


class _Progress(logging.Handler):
    """The library logs its progress, so that it is silent when called from Python."""

    def emit(self, record: logging.LogRecord) -> None:
        (terminal.note if record.levelno >= logging.WARNING else terminal.say)(record.getMessage())


def _version(asked: bool) -> None:
    if asked:
        print(f"gen-ensemble {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print results and errors only.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks.")] = False,
) -> None:
    """Compile an NVTabular workflow and a recommender into a Triton model repository."""
    terminal.settings.quiet = quiet
    terminal.settings.debug = debug
    log = logging.getLogger("gen_ensemble")
    log.handlers = [_Progress()]
    log.propagate = False
    log.setLevel(logging.INFO)


def main() -> None:
    # Stop as on Ctrl-C, so that servers and staging folders are cleaned up.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, terminal.interrupt)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")
    # With Python's default of 700, a short command spends much of its time searching the libraries as they load.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        run(sys.argv[1:])
    finally:
        gc.freeze()  # or Python would search every library for garbage as it exits


@functools.cache
def _command() -> Callable[..., object]:
    return typer.main.get_command(app)


def run(arguments: list[str]) -> None:
    """Always ends in SystemExit."""
    # These belong to the program, but people write them after the command too.
    arguments = sorted(arguments, key=lambda word: word not in ("--quiet", "-q", "--debug"))
    try:
        _command()(arguments, prog_name="gen-ensemble")
    except terminal.Interrupted as stop:
        terminal.report(Error("interrupted before the work was finished"))
        sys.exit(128 + stop.signal)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        if terminal.settings.debug:
            raise
        failure = _explain(error)
        terminal.report(failure)
        sys.exit(failure.exit_status)


def _explain(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        return Error(error.strerror or str(error), where=error.filename or "")
    return Error(
        f"unexpected {type(error).__name__}: {error}",
        "This is a fault in gen-ensemble. `gen-ensemble --debug ...` shows the traceback for a report.",
    )
