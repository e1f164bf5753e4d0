from __future__ import annotations

import enum
import shlex
from contextlib import AbstractContextManager
from typing import Annotated

import typer

from gen_ensemble.cli import terminal


class Control(str, enum.Enum):
    none = "none"
    poll = "poll"
    explicit = "explicit"


def serve(
    context: typer.Context,
    repo: Annotated[str, typer.Argument(metavar="REPO", help="A model_repository or published folder, or its URL.")],
    port: Annotated[int, typer.Option(min=1, max=65534, metavar="N", help="HTTP on N, gRPC on N+1.")] = 8000,
    control: Annotated[
        Control, typer.Option(help="Whether it picks up what is published: by itself, or when asked.")
    ] = Control.none,
    metrics: Annotated[bool, typer.Option("--metrics", help="Prometheus metrics on N+2.")] = False,
    backends: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            help="Triton's own backends, which take the place of the local runners. Default: GEN_ENSEMBLE_BACKENDS.",
        ),
    ] = None,
) -> None:
    """Run a real Triton on loopback, without Docker."""
    from gen_ensemble.deploy.releases.local import following_server
    from gen_ensemble.repository.manifest import is_ours, read_manifest
    from gen_ensemble.runtime.server import Server

    serving: AbstractContextManager[Server]
    if control is Control.poll:
        serving = following_server(repo, port, metrics, backends)
    else:
        serving = Server(
            terminal.whole_repository(context, repo), port, control=control.value, metrics=metrics, backends=backends
        )
    try:
        with serving as server:
            for note in server.notes:
                terminal.note(note)
            measured = f", metrics on {server.metrics}" if server.metrics else ""
            print(f"Ready: HTTP on {server.http}, gRPC on {server.grpc}{measured}", flush=True)
            if is_ours(server.repository):
                url = f"http://{server.http}/v2/models/{read_manifest(server.repository).entry}/infer"
                body = shlex.quote(f"@{server.repository / 'request.json'}")
                terminal.say(f"Try: curl --data-binary {body} {url}\nCtrl-C stops the server.")
            server.wait()
    except terminal.Interrupted:
        terminal.say("Stopped.")
