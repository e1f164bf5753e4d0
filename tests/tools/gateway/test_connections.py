"""What the gateway's connections do when the server is slower than its clients will wait."""

import asyncio

import pytest

pytest.importorskip("fastapi")
from gen_ensemble.tools.gateway.connections import Connections
from gen_ensemble.tools.gateway.failures import Failure
from gen_ensemble.tools.gateway.workers import RUNNING_REQUESTS, Limits, Workers


class HeldServer:
    """Echoes each body, but only once it is let go."""

    def __init__(self):
        self.received = 0
        self.is_let_go = asyncio.Event()

    async def serve(self, reader, writer):
        while await reader.read(1):
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.split()[-1]))
            self.received += 1
            await self.is_let_go.wait()
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        writer.close()


def run_against_a_held_server(timeout, scenario):
    async def run():
        held = HeldServer()
        async with await asyncio.start_server(held.serve, "127.0.0.1") as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/infer"
            connections = Connections(url, Workers(Limits(timeout, 100, 100)))
            abandoned = [asyncio.ensure_future(connections.post(b"old", 0)) for _ in range(RUNNING_REQUESTS)]
            while held.received < RUNNING_REQUESTS:
                await asyncio.sleep(0.01)
            for request in abandoned:
                request.cancel()
            await asyncio.wait_for(scenario(held, connections), 30)

    asyncio.run(run())


def test_a_request_that_was_given_up_keeps_its_place_and_its_reply_goes_to_nobody():
    async def scenario(held, connections):
        waiting = asyncio.ensure_future(connections.post(b"new", 0))
        await asyncio.sleep(0.2)
        assert held.received == RUNNING_REQUESTS
        held.is_let_go.set()
        assert (await waiting).body == b"new"

    run_against_a_held_server(60, scenario)


def test_places_come_back_if_no_reply_ever_does_and_whoever_waited_too_long_is_turned_away():
    async def scenario(held, connections):
        with pytest.raises(Failure, match="took too long"):
            await connections.post(b"late", 0)
        assert held.received == RUNNING_REQUESTS
        held.is_let_go.set()

    run_against_a_held_server(0.2, scenario)
