"""Runs the gateway's app under uvicorn."""

from __future__ import annotations

import socket

import uvicorn
from starlette.types import ASGIApp

from gen_ensemble.errors import Error

# Load balancers keep an idle connection for up to 10 minutes, and lose a request if the other side closes it first.
_KEEP_ALIVE_SECONDS = 620


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = f"cannot listen on {host}, port {port}: {error.strerror}"
        raise Error(cause, "Choose another with --host or --port.") from error


def run(app: ASGIApp, listener: socket.socket, timeout: float) -> None:
    """On SIGTERM or Ctrl-C it answers the requests that it has, and then passes the signal on."""
    # Its connections inherit this. Without it, a response's body would wait for the header to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(2 * timeout) + 1,
    )
    uvicorn.Server(config).run([listener])
