from __future__ import annotations

import contextlib
import importlib.util
import os
from pathlib import Path
from typing import Annotated

import typer

from gen_ensemble import extras
from gen_ensemble.cli import terminal
from gen_ensemble.errors import SpecError, suggest


def gateway(
    repos: Annotated[
        list[str] | None,
        typer.Argument(metavar="[REPO]...", help="Built or published folders, to run in this process without --url."),
    ] = None,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="The Triton server to call.")] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The port, or 0 for a free one.")] = 8080,
    log: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write what was served, as JSON Lines.")] = None,
    split: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=A:90,B:10", help="Serve /v1/NAME from several pipelines, by these weights."),
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that decides a split.")] = None,
    explore: Annotated[
        bool, typer.Option("--explore", help="Serve a page that shows and explains REPO's results for any user.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=0.01, max=3600, metavar="SECONDS", help="After this, a request gets a 504.")
    ] = 5,
    max_body: Annotated[int, typer.Option(min=1, metavar="BYTES", help="A larger body gets a 413.")] = 4 << 20,
    max_requests: Annotated[
        int, typer.Option(min=1, metavar="N", help="With this many running or waiting, a request gets a 503.")
    ] = 256,
) -> None:
    """Serve pipelines as a plain JSON API."""
    for package in ("fastapi", "uvicorn", "httptools", "prometheus_client"):
        extras.locate(package, "gateway")
    from gen_ensemble.tools.gateway import listening
    from gen_ensemble.tools.gateway.app import KEY_VARIABLE, Gateway
    from gen_ensemble.tools.gateway.log import ServedLog
    from gen_ensemble.tools.gateway.metrics import Metrics
    from gen_ensemble.tools.gateway.pipelines import Pipelines
    from gen_ensemble.tools.gateway.server import ServerPipelines
    from gen_ensemble.tools.gateway.service import Service
    from gen_ensemble.tools.gateway.split import parse_splits
    from gen_ensemble.tools.gateway.workers import Limits, Workers

    if not (repos or url):
        raise SpecError("there is nothing to serve", "Give a REPO to run in this process, or a server's --url.")
    if explore and not repos:
        raise SpecError("the page runs a repository in this process", "Give a REPO as well.", where="--explore")
    splits = parse_splits(split or (), by)
    with contextlib.suppress(terminal.Interrupted), contextlib.ExitStack() as stack:
        listener = stack.enter_context(listening.listen(host, port))
        workers = stack.enter_context(contextlib.closing(Workers(Limits(timeout, max_body, max_requests))))
        if repos and (explore or not url):
            if not importlib.util.find_spec("onnxruntime"):
                raise SpecError("this installation cannot run a REPO, as in the gateway's image", "Give only --url.")
            from gen_ensemble.tools.gateway.local import LocalPipelines

            local = LocalPipelines(repos, workers)
            stack.enter_context(local.following())
        pipelines: Pipelines
        if url:
            pipelines = ServerPipelines(url, workers)
            names = ["NAME"]
            if repos and not explore:
                terminal.note("With --url the server answers, and only --explore would use the REPO.")
        else:
            pipelines = local
            names = local.names()
            for name in (name for arms in splits.values() for name in arms.weights if name not in names):
                raise SpecError(f"there is no pipeline {name}", suggest(name, names), where="--split")
        metrics = Metrics()
        served_log = ServedLog(log, metrics.lost_log_lines.inc) if log else None
        if served_log:
            stack.enter_context(served_log.running())
        api_key = os.environ.get(KEY_VARIABLE, "").strip()
        app = Gateway(Service(pipelines, splits, workers), metrics, served_log, api_key)
        if explore:
            # The page imports what `inspect` needs, which a gateway can otherwise do without.
            from gen_ensemble.tools.gateway.explore.routes import add_page, is_loopback

            is_private = is_loopback(listener.getsockname()[0])
            add_page(app.routes, local, workers, url, loopback_only=is_private and not api_key)
            if not (is_private or api_key):
                terminal.note(f"Whoever reaches this port can read users' features. Set {KEY_VARIABLE} to stop that.")

        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"Ready: {address}", flush=True)
        routes = ", ".join(f"/v1/{name}" for name in dict.fromkeys([*splits, *names]))
        terminal.say(f"POST rows to {routes}. /openapi.json describes them. Ctrl-C stops the gateway.")
        if explore:
            terminal.say(f"The page is at {address}/explore/")
        listening.run(app, listener, timeout)
    terminal.say("Stopped.")
