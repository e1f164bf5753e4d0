"""The part of Vertex AI's REST API that deploying and predicting use, on loopback."""

import json
import re
import urllib.error
import urllib.request
from urllib.parse import unquote

from tests.support.fakes.storage import Loopback, failure

TYPES = "type.googleapis.com/google.cloud.aiplatform.v1."


class FakeVertex(Loopback):
    """Nothing exists until its operation ends, and a request that is sent twice takes effect twice."""

    def __init__(self):
        self.models = {}  # id -> versions, oldest first
        self.endpoints = {}
        self.operations = {}
        self.requests = []  # (method, decoded path, Authorization header)
        # For "upload", "create" and "deploy": how many polls the operation takes, and what the next calls meet. That
        # is a status, "lost" (it starts, but no answer comes) or "failed" (it ends in an error).
        self.polls = {}
        self.faults = {}
        self.fail_next = 0  # answer this many requests of any kind with 503
        self.hide_operations = False
        self._pending = {}

    def answer(self, method, path, query, headers, body):
        path = unquote(path)
        self.requests.append((method, path, headers.get("Authorization")))
        if self.fail_next > 0:
            self.fail_next -= 1
            return failure(503, "The service is currently unavailable.")
        parent, rest = re.fullmatch(r"/(?:v1|ui)/(projects/[^/]+/locations/[^/]+)/(.*)", path).groups()
        body = json.loads(body or "{}")
        if "/operations/" in rest:
            return 200, self._poll(f"{parent}/{rest}")
        if rest.endswith("/operations"):
            return self._list(f"{parent}/{rest}/", int(query.get("pageToken") or 0))
        if rest == "models:upload":
            return self._upload(parent, body)
        if rest == "endpoints":
            if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?|[1-9]\d{0,8}", query["endpointId"]):
                return failure(400, "Invalid endpoint id.")
            return self._create(parent, query["endpointId"], body)
        kind, name = rest.split("/")
        if kind == "models":
            name, _, alias = name.partition("@")
            found = [one for one in self.models.get(name, []) if not alias or alias in one["versionAliases"]]
            return (200, found[-1]) if found else failure(404, "The Model does not exist.")
        endpoint = self.endpoints.get(name.removesuffix(":deployModel"))
        if endpoint is None:
            return failure(404, "The Endpoint does not exist.")
        if method == "POST":
            return self._deploy(endpoint, body)
        if method == "PATCH":
            if query["updateMask"] != "trafficSplit" or sum(body["trafficSplit"].values()) != 100:
                return failure(400, "Invalid traffic split.")
            endpoint["trafficSplit"] = body["trafficSplit"]
        return 200, endpoint

    def _list(self, prefix, start):
        if self.hide_operations:
            return failure(403, "Permission denied.")
        found = [operation for name, operation in self.operations.items() if name.startswith(prefix)]
        return 200, {"operations": found[start : start + 1], "nextPageToken": str(start + 1) * (start + 1 < len(found))}

    def _upload(self, parent, body):
        name = body.get("modelId") or body["parentModel"].rpartition("/")[2]
        if "modelId" in body and name in self.models:
            return failure(409, "The Model already exists.")

        def finish():
            versions = self.models.setdefault(name, [])
            versions.append({**body["model"], "name": f"{parent}/models/{name}", "versionId": str(len(versions) + 1)})

        return self._start("upload", f"{parent}/models/{name}", "UploadModelResponse", finish)

    def _create(self, parent, name, body):
        if name in self.endpoints:
            return failure(409, "The Endpoint already exists.")
        endpoint = {**body, "name": f"{parent}/endpoints/{name}", "deployedModels": [], "trafficSplit": {}}
        if body.get("dedicatedEndpointEnabled"):
            endpoint["dedicatedEndpointDns"] = f"{name}.prediction.invalid"
        return self._start("create", endpoint["name"], "Endpoint", lambda: self.endpoints.update({name: endpoint}))

    def _deploy(self, endpoint, body):
        deployed, split = body["deployedModel"], body["trafficSplit"]
        known = {"0", *(one["id"] for one in endpoint["deployedModels"])}
        if sum(split.values()) != 100 or set(split) - known or not re.fullmatch(r"\d{1,10}", deployed["id"]):
            return failure(400, "Invalid deployment.")

        def finish():
            endpoint["deployedModels"].append(deployed)
            endpoint["trafficSplit"] = {deployed["id"] if key == "0" else key: share for key, share in split.items()}

        return self._start("deploy", endpoint["name"], "DeployModelResponse", finish)

    def _start(self, action, resource, response, finish):
        fault = self.faults[action].pop(0) if self.faults.get(action) else None
        if isinstance(fault, int):
            return failure(fault, "Refused by the fake.")
        name = f"{resource}/operations/{len(self.operations) + 1}"
        self.operations[name] = {"name": name}
        self._pending[name] = [action, 0, response, None if fault == "failed" else finish]
        return None if fault == "lost" else (200, self.operations[name])

    def _poll(self, name):
        if name in self._pending:
            self._pending[name][1] += 1
            action, polls, response, finish = self._pending[name]
            if polls >= self.polls.get(action, 1):
                del self._pending[name]
                if finish:
                    finish()
                    self.operations[name] |= {"done": True, "response": {"@type": TYPES + response}}
                else:
                    self.operations[name] |= {"done": True, "error": {"code": 9, "message": "Model server exited."}}
        return self.operations[name]


class FakeEndpoint(Loopback):
    """Passes `:rawPredict` on to a real Triton, within a shared endpoint's limits. The errors' wording is ours."""

    NAME = "projects/p/locations/europe-west4/endpoints/e"
    LIMIT = 1_500_000

    def __init__(self, route):
        self.route = route
        self.faults = []  # what the next requests meet: an answer, or None for a lost connection
        self.statuses = []
        self.authorizations = set()

    def answer(self, method, path, query, headers, body):
        self.authorizations.add(headers.get("Authorization"))
        answer = self.faults.pop(0) if self.faults else self._forward(method, path, headers, body)
        self.statuses.append(answer and answer[0])
        return answer

    def _forward(self, method, path, headers, body):
        if (method, path) != ("POST", f"/v1/{self.NAME}:rawPredict"):
            return failure(404, "The Endpoint does not exist.")
        if len(body) > self.LIMIT:
            return failure(413, "The request is over the limit.")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(urllib.request.Request(self.route, body, dict(headers)), timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            content = response.read()
        if len(content) > self.LIMIT:
            return failure(400, "Response size too large.")
        kept = {name: value for name, value in response.headers.items() if name != "Content-Length"}
        return response.status, content, kept
