"""The servers that `--url` names, as a publisher sees them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from gen_ensemble.deploy.releases.follower import reported_refusals
from gen_ensemble.errors import Error, listing
from gen_ensemble.runtime.triton_api import (
    ControlDisabled,
    LoadFailed,
    ModelState,
    TritonApi,
    control_token,
    wait_until,
)

# Triton itself gives its models this long to unload when it stops.
_UNLOAD_SECONDS = 30


def connect(url: str, timeout: float) -> ControlledServer:
    """A server that cannot be reached or controlled fails now, before anything is written."""
    api = TritonApi(url, timeout, control_token())
    if reported_refusals(api) is not None:
        return FollowingServer(api)
    api.index()
    return DirectServer(api)


class ControlledServer:
    def __init__(self, api: TritonApi) -> None:
        self.api = api

    def switch(self, entry: str, number: int, steps: Collection[str], serial: int) -> None:
        """Returns once requests that name no version go to the release that the config of this `serial` names."""
        raise NotImplementedError

    def _answers_with(self, entry: str, number: int, steps: Collection[str]) -> bool:
        served = self._served_steps(entry)
        return self.api.versions(entry) == [str(number)] and served.issuperset(steps)

    def _served_steps(self, entry: str) -> set[str]:
        config = self.api.config(entry) or {}
        return {step["model_name"] for step in config.get("ensemble_scheduling", {}).get("step", ())}

    def _wait(self, condition: Callable[[], bool], failure: str) -> None:
        if not wait_until(condition, self.api.timeout):
            raise Error(
                f"after {self.api.timeout:g} seconds, {failure}",
                "Check that the server watches this folder in poll or explicit mode, and read its log. "
                "For a slow load, raise --timeout.",
                where=self.api.url,
            )


class FollowingServer(ControlledServer):
    """It copies, tries and loads a release by itself, so there is only its verdict to wait for."""

    def switch(self, entry: str, number: int, steps: Collection[str], serial: int) -> None:
        def has_switched() -> bool:
            if self._answers_with(entry, number, steps):
                return True
            refusal = (reported_refusals(self.api) or {}).get(entry)
            if refusal and (refusal.serial, refusal.release) == (serial, number):
                cause, _, remedy = refusal.reason.partition("\n  ")
                raise Error(f"it refuses release {number}: {cause}", remedy, where=self.api.url)
            return False

        self._wait(has_switched, f"the server does not answer with release {number}")


class DirectServer(ControlledServer):
    """A Triton that reads the published folder itself. In explicit mode it takes orders, and in poll mode it looks."""

    def __init__(self, api: TritonApi) -> None:
        super().__init__(api)
        # Those of the releases that it was switched away from. A publish that was not told of this server may have
        # removed their folders, and then nothing else shows that they are still loaded.
        self.replaced_steps: set[str] = set()

    def load(self, models: Collection[str]) -> None:
        with contextlib.suppress(ControlDisabled):
            self.api.load(models)

        def are_ready() -> bool:
            states = self._states(models)
            for model in states:
                if model.has_failed:
                    raise LoadFailed(model.name, model.reason, self.api.url)
            return _all_ready(states, models)

        self._wait(are_ready, f"the server has not loaded {listing(models)}")

    def try_out(self, trial: str, request: bytes) -> Any:
        self.load([trial])
        return self.api.try_request(trial, request)

    def switch(self, entry: str, number: int, steps: Collection[str], serial: int) -> None:
        served_before = self._served_steps(entry)
        with contextlib.suppress(ControlDisabled):
            self.api.load([entry])
        failure = f"the server does not answer with release {number}"
        self._wait(lambda: self._answers_with(entry, number, steps), failure)
        self.replaced_steps |= served_before

    def failed_versions(self, models: Collection[str]) -> dict[str, str]:
        """Returns the version of each model that did not load. It waits for those that are still loading."""
        states: list[ModelState] = []

        def have_settled() -> bool:
            states[:] = self._states(models)
            return all(model.state != "LOADING" for model in states)

        self._wait(have_settled, f"the server is still loading {listing(models)}")
        return {model.name: model.version for model in states if model.has_failed}

    def load_again(self, models: Collection[str]) -> None:
        """The index goes on showing the earlier failure until the server has looked again."""
        with contextlib.suppress(ControlDisabled, LoadFailed):
            self.api.load(models)
        self._wait(lambda: _all_ready(self._states(models), models), f"the server still holds {listing(models)}")

    def unload(self, models: Collection[str]) -> None:
        with contextlib.suppress(ControlDisabled):
            listed = {model.name for model in self._states(models) if model.state}
            self.api.unload(listed | self.replaced_steps.intersection(models))

    def await_unloaded(self, models: Collection[str]) -> None:
        """The index leaves out a model whose folder is gone, so only the server's readiness tells that it has ended."""

        def broken() -> list[str]:
            return [model.name for model in self.api.index() if model.has_failed]

        self._wait(lambda: not any(map(self.api.is_ready, models)), f"the server still holds {listing(models)}")
        if not wait_until(lambda: self.api.is_ready() or bool(broken()), min(self.api.timeout, _UNLOAD_SECONDS)):
            raise Error("the server does not report ready", "Its log names the model at fault.", where=self.api.url)
        if others := broken():
            raise Error(f"the server is not ready, since it cannot load {listing(others)}", where=self.api.url)

    def _states(self, models: Collection[str]) -> list[ModelState]:
        return [model for model in self.api.index() if model.name in models]


def _all_ready(states: Collection[ModelState], models: Collection[str]) -> bool:
    return {model.name for model in states if model.state == "READY"}.issuperset(models)
