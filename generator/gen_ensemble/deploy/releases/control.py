"""A Triton's model repository API, in poll mode and in explicit mode."""

from __future__ import annotations

import http.client
import json
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.repository.identity import BUILD_PARAMETER

# Triton says this in its mode `none` too.
_NOT_EXPLICIT = "not allowed if polling is enabled"
_PAUSE = 0.1
# As long as Triton itself gives its models to unload when it stops.
_UNLOAD_SECONDS = 30


def _has_failed(entry: dict[str, str]) -> bool:
    return entry.get("state") == "UNAVAILABLE" and entry.get("reason") != "unloaded"


def _all_ready(index: list[dict[str, str]], models: Collection[str]) -> bool:
    return {one["name"] for one in index if one.get("state") == "READY"} >= set(models)


def _happens(done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE)
    return True


class Control:
    def __init__(self, url: str, timeout: float) -> None:
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.netloc:
            raise SpecError(f"{url} is not a server's HTTP address", "Give http://HOST:PORT.", where="--url")
        self.url, self._timeout = parts.geturl().rstrip("/"), timeout
        self._index()  # a server that cannot be reached fails now, before anything is written

    def _call(self, path: str, body: bytes | None = None) -> tuple[str | None, Any]:
        """The server's error, or else its answer."""
        try:
            with urllib.request.urlopen(f"{self.url}/v2/{path}", body, timeout=self._timeout) as response:
                return None, json.loads(response.read() or b"null")
        except urllib.error.HTTPError as error:
            text = error.read().decode(errors="replace")
            try:
                return str(json.loads(text)["error"]), None
            except (ValueError, LookupError, TypeError):
                return f"HTTP {error.code} {text[:200]}".strip(), None
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise Error(
                f"no answer: {error}", "Check that the server is running, and run this again.", where=self.url
            ) from error

    def _index(self) -> list[dict[str, str]]:
        failure, models = self._call("repository/index", b"{}")
        if failure or not isinstance(models, list):
            remedy = "Give Triton's own HTTP address, or leave out --url."
            raise Error(f"it does not list its models: {failure}", remedy, where=self.url)
        return models

    def _command(self, model: str, verb: str) -> str | None:
        """A server that polls takes no orders, and finds the change by itself."""
        failure = self._call(f"repository/models/{model}/{verb}", b"{}")[0]
        return None if failure and _NOT_EXPLICIT in failure else failure

    def _wait(self, done: Callable[[], bool], what: str) -> None:
        if not _happens(done, self._timeout):
            raise Error(
                f"after {self._timeout:g} seconds, {what}",
                "Check that the server watches this repository in poll or explicit mode, and read its log. "
                "For a slow load, raise --timeout.",
                where=self.url,
            )

    def _unloadable(self, model: str, reason: str) -> Error:
        cause = " ".join(reason.partition("\n\nAt:")[0].split())
        return Error(f"the server cannot load {model}: {cause}", where=self.url)

    def load_steps(self, steps: Collection[str], appeared_whole: bool) -> None:
        """A server that polls may have failed on a step that was half copied. It then tries again."""
        with ThreadPoolExecutor() as pool:
            failures = list(pool.map(lambda step: self._command(step, "load"), steps))
        for step, failure in zip(steps, failures, strict=True):
            if failure:
                raise self._unloadable(step, failure)

        stale = [] if appeared_whole else self._index()

        def ready() -> bool:
            index = self._index()
            for one in index:
                if one["name"] in steps and _has_failed(one) and one not in stale:
                    raise self._unloadable(one["name"], one.get("reason", ""))
            return _all_ready(index, steps)

        self._wait(ready, f"the server has not loaded {listing(steps)}")

    def switch(self, entry: str, number: int, build: str) -> None:
        """Returns once requests that name no version go to this one."""
        if failure := self._command(entry, "load"):
            raise self._unloadable(entry, failure)

        def switched() -> bool:
            versions = (self._call(f"models/{entry}")[1] or {}).get("versions")
            parameters = (self._call(f"models/{entry}/config")[1] or {}).get("parameters", {})
            return versions == [str(number)] and parameters.get(BUILD_PARAMETER, {}).get("string_value", "") == build

        self._wait(switched, f"the server does not answer with release {number}")

    def try_out(self, entry: str, request: bytes) -> Any:
        failure, answer = self._call(f"models/{entry}/infer", request)
        if failure:
            raise Error(f"the release fails its own sample request: {failure}", where=self.url)
        return answer

    def failed(self, models: Collection[str]) -> dict[str, str]:
        """The version of each that the server could not load. It waits for those that are loading, or being retried."""
        entries: list[dict[str, str]] = []

        def settled() -> bool:
            entries[:] = [one for one in self._index() if one["name"] in models]
            return all(one.get("state") != "LOADING" for one in entries)

        self._wait(settled, f"the server is still loading {listing(models)}")
        return {one["name"]: one["version"] for one in entries if _has_failed(one)}

    def load_again(self, steps: Collection[str]) -> None:
        """The list goes on showing the earlier failure until the server has looked again."""
        for step in steps:
            self._command(step, "load")
        self._wait(lambda: _all_ready(self._index(), steps), f"the server has not let go of {listing(steps)}")

    def unload(self, models: Collection[str]) -> None:
        for model in {one["name"] for one in self._index() if one["name"] in models and one.get("state")}:
            self._command(model, "unload")

    def await_unloaded(self, models: Collection[str]) -> None:
        """The list leaves out a model whose folder is gone, so only the server's readiness tells that it has ended."""

        def taken_out() -> bool:
            return all(self._call(f"models/{model}/ready")[0] for model in models)

        def ready() -> bool:
            return self._call("health/ready")[0] is None

        def broken() -> list[str]:
            return [one["name"] for one in self._index() if _has_failed(one)]

        self._wait(taken_out, f"the server still holds {listing(models)}")
        if not _happens(lambda: ready() or bool(broken()), min(self._timeout, _UNLOAD_SECONDS)):
            raise Error("the server does not report ready", "Its log names the model at fault.", where=self.url)
        if others := broken():
            raise Error(f"the server is not ready, since it cannot load {listing(others)}", where=self.url)
