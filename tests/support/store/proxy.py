"""Stands between a client and the real store, to count its calls and to slow or spoil the answers."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.store import HOST, ask


@dataclass
class Call:
    path: str
    body: dict
    token: str | None
    client_port: int


class Proxy(ThreadingHTTPServer):
    def __init__(self, store, tls=None):
        super().__init__((HOST, 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.store, self.url = store, f"http{'s' if tls else ''}://{HOST}:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def reset(self):
        self.calls, self.status, self.drips, self.hangs_up = [], None, False, False
        # It changes the store's answer in place, or returns bytes to send instead.
        self.edit = lambda answer: None

    def __exit__(self, *failure):
        self.shutdown()
        self.socket.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        proxy, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        proxy.calls.append(Call(self.path, body, self.headers["Authorization"], self.client_address[1]))
        edit, drips, self.close_connection = proxy.edit, proxy.drips, proxy.hangs_up
        status, answer = ask(proxy.store + self.path, body)
        data = edited if isinstance(edited := edit(answer), bytes) else json.dumps(answer).encode()
        with contextlib.suppress(OSError):  # the client has given up
            self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n" % (proxy.status or status, len(data)))
            while drips and data:
                self.wfile.write(data[:1])
                data = data[1:]
                time.sleep(0.05)
            self.wfile.write(data)

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()
