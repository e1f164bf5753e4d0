"""The part of the Cloud Storage JSON API that gcsfs and the container's fetch use, on loopback."""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class Loopback:
    """A server on a free port. Subclasses answer one request at a time."""

    latency = 0  # the seconds that each call takes

    def __enter__(self):
        fake, lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                parts = urlsplit(self.path)
                body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                time.sleep(fake.latency)
                with lock:
                    answer = fake.answer(self.command, parts.path, dict(parse_qsl(parts.query)), self.headers, body)
                if answer is None:
                    return  # the connection closes without a response
                status, content, headers = (*answer, {})[:3]
                if not isinstance(content, bytes):
                    content, headers = json.dumps(content).encode(), {"Content-Type": "application/json", **headers}
                self.send_response(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self._server.request_queue_size = 128
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def failure(status, message):
    return status, {"error": {"code": status, "message": message}}


class FakeStorage(Loopback):
    """Every bucket exists."""

    def __init__(self, page_size=1000):
        self.page_size = page_size
        self.objects = {}  # "bucket/name" -> bytes
        self.fail_next = 0  # answer this many requests with 503
        self.corrupt = set()  # objects that are served with wrong bytes
        self.writes_left = None  # refuse uploads and deletes after this many
        self.requests = []  # (method, decoded path, Authorization header)
        self.written = []
        self._sessions = []

    def answer(self, method, path, query, headers, body):
        self.requests.append((method, unquote(path), headers.get("Authorization")))
        if self.fail_next > 0:
            self.fail_next -= 1
            return failure(503, "Service Unavailable")
        route = re.fullmatch(r"(/download|/upload)?/storage/v1/b/([^/]+)(/o)?(?:/(.*))?", path)
        if not route:
            return failure(404, "Not Found")
        service, bucket, objects, name = route.groups()
        if service == "/upload":
            return self._upload(bucket, query, headers, body)
        if not objects:
            return 200, {"kind": "storage#bucket", "name": bucket}
        if not name:
            return 200, self._list(bucket, query)
        name, _, copy = name.partition("/rewriteTo/b/")
        key = f"{bucket}/{unquote(name)}"
        if key not in self.objects:
            return failure(404, f"No such object: {key}")
        if copy:
            status, written = self._write(unquote(copy.replace("/o/", "/", 1)), self.objects[key])
            return status, {"done": True, "resource": written} if status == 200 else written
        if method == "DELETE":
            return self._write(key, None)
        return self._download(key, headers) if query.get("alt") == "media" else (200, self._describe(key))

    def _describe(self, key):
        bucket, name = key.split("/", 1)
        return {
            "kind": "storage#object",
            "bucket": bucket,
            "name": name,
            "generation": "1",
            "size": str(len(self.objects[key])),
            "md5Hash": base64.b64encode(hashlib.md5(self.objects[key]).digest()).decode(),
        }

    def _list(self, bucket, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        entries = set()
        for key in list(self.objects):
            if key.startswith(f"{bucket}/{prefix}"):
                rest = key.removeprefix(f"{bucket}/{prefix}")
                folded = bool(delimiter and delimiter in rest)
                entries.add((prefix + (rest.split(delimiter)[0] + delimiter if folded else rest), folded))
        start = int(query.get("pageToken", 0))
        end = start + min(self.page_size, int(query.get("maxResults", self.page_size)))
        page = sorted(entries)[start:end]
        listed = {
            "kind": "storage#objects",
            "items": [self._describe(f"{bucket}/{name}") for name, folded in page if not folded],
            "prefixes": [name for name, folded in page if folded],
            "nextPageToken": str(end) if end < len(entries) else "",
        }
        # The real service leaves empty fields out.
        return {name: value for name, value in listed.items() if value}

    def _download(self, key, headers):
        content = self.objects[key]
        if key in self.corrupt:
            content = bytes(byte ^ 1 for byte in content) or b"?"
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", "")):
            return 206, content[int(span[1]) : int(span[2]) + 1 if span[2] else None]
        return 200, content, {"X-Goog-Hash": f"md5={self._describe(key)['md5Hash']}"}

    def _upload(self, bucket, query, headers, body):
        if "upload_id" in query:
            key, content = self._sessions[int(query["upload_id"])]
            span = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", headers["Content-Range"])
            content[int(span[1] or len(content)) :] = body
            if span[2] == str(len(content)):
                return self._write(key, bytes(content))
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
        if query["uploadType"] == "resumable":
            self._sessions.append((f"{bucket}/{query.get('name') or json.loads(body)['name']}", bytearray()))
            return (
                200,
                b"",
                {"Location": f"{self.url}/upload/storage/v1/b/{bucket}/o?upload_id={len(self._sessions) - 1}"},
            )
        boundary = re.escape(headers.get_boundary().encode())
        part = rb"--%s\r?\n.*?\r?\n\r?\n(.*?)\n" % boundary
        metadata, content = re.search(part + part + rb"--%s--" % boundary, body, re.DOTALL).groups()
        key = f"{bucket}/{json.loads(metadata)['name']}"
        if query.get("ifGenerationMatch") == "0" and key in self.objects:
            return failure(412, "At least one of the pre-conditions you specified did not hold.")
        return self._write(key, content)

    def _write(self, key, content):
        if self.writes_left is not None:
            if not self.writes_left:
                return failure(403, "Permission denied")
            self.writes_left -= 1
        if content is None:
            del self.objects[key]
            return 204, b""
        self.objects[key] = content
        self.written.append(key)
        return 200, self._describe(key)
