"""The least that any service on uvicorn adds: it passes a request's bytes to Triton, and the answer's bytes back."""

import sys

from starlette.types import Receive, Scope, Send

from gen_ensemble.runtime.wire import HEADER_LENGTH
from gen_ensemble.tools.gateway import listening
from gen_ensemble.tools.gateway.connections import Connections
from gen_ensemble.tools.gateway.workers import Limits, Workers

triton = Connections(sys.argv[1], Workers(Limits(timeout=5, body_bytes=0, requests=1)))


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    header_length = int(dict(scope["headers"])[HEADER_LENGTH.lower().encode()])
    reply = await triton.post((await receive())["body"], header_length)
    headers = [(b"content-length", b"%d" % len(reply.body))]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body})


listener = listening.listen("127.0.0.1", 0)
print(f"Ready: http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
listening.run(app, listener, timeout=5)
