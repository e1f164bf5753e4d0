"""Predicts on a server that says what it takes, and whose pipeline may be replaced at any time."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from gen_ensemble.data.contract import RELEASE, Contract
from gen_ensemble.data.rows import conform
from gen_ensemble.errors import Error, SpecError, listing, suggest
from gen_ensemble.repository.changes import breaking_changes
from gen_ensemble.repository.identity import BUILD_PARAMETER, CONTRACT_PARAMETER
from gen_ensemble.repository.manifest import parse_contract
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.packaged import warn_of_ignored_columns
from gen_ensemble.runtime.remote import PATIENTLY, Calling, NoAnswer, Remote
from gen_ensemble.runtime.scoring import Send, score
from gen_ensemble.runtime.triton_api import parameter

T = TypeVar("T")

ENTRY = "_ens"
_ATTEMPTS = 5


@dataclass(frozen=True)
class Release:
    # The `model_version` of its responses.
    number: int
    build: str
    contract: Contract = field(repr=False)
    # About how many values one result has.
    cells: int = field(repr=False)


class _Replaced(Exception):
    """The answers so far cannot be used."""


class Client:
    """A pipeline on a server. Threads may share one."""

    def __init__(self, url: str, name: str | None = None, calling: Calling = PATIENTLY) -> None:
        self.entry = _entry(url, name, calling)
        self._remote = Remote(url, self.entry, calling=calling)
        # The one that answered last, or that was being served on connecting.
        self.release = _current(self._remote)

    def predict(self, rows: Any) -> pa.Table:
        """Predicts as `Pipeline.predict` does. One release gives all the results, and the table's metadata names it."""
        rows = rows if hasattr(rows, "columns") or isinstance(rows, Mapping) else list(rows)
        warn_of_ignored_columns(self.release.contract, rows)
        scored, release = self.run(lambda contract, send: score(conform(rows, contract.inputs), contract, send))
        named = {"gen_ensemble_release": str(release.number), BUILD_PARAMETER: release.build}
        return scored.results.replace_schema_metadata(named)

    def refresh(self) -> Release:
        """Asks the server which release it serves."""
        if self._remote.versions() != [str(self.release.number)] or not self._holds(self.release):
            self.release = _current(self._remote)
        return self.release

    def _holds(self, release: Release) -> bool:
        """A server that was started again may have another build under the same number."""
        return parameter(self._remote.config(str(release.number)) or {}, BUILD_PARAMETER) == release.build

    def run(self, job: Callable[[Contract, Send], T]) -> tuple[T, Release]:
        """Runs a job that sends requests, and starts it again if another release begins to answer them."""
        for _ in range(_ATTEMPTS):
            assumed = self.release
            try:
                return self._run(job, assumed)
            except _Replaced:
                continue
            except NoAnswer:
                raise
            except Error:
                with contextlib.suppress(Error):
                    self.refresh()
                if _alike(self.release, assumed):
                    raise
        raise _restless(self._remote)

    def _run(self, job: Callable[[Contract, Send], T], assumed: Release) -> tuple[T, Release]:
        answering: list[Release] = []

        def send(request: Tensors) -> Tensors:
            response, version = self._remote.answer(request)
            release = answering[0] if answering else assumed
            if version and version != str(release.number):
                found = _release(self._remote, version)
                self.release = release = found or _current(self._remote)
                # Under another contract the same tensors may be taken, and mean something else.
                if answering or not found or not _alike(release, assumed):
                    raise _Replaced
            answering[:] = [release]
            return response

        result = job(assumed.contract, send)
        return result, answering[0] if answering else assumed


class Following:
    """Sends a long job's requests under one contract, for as long as the server's releases honour it."""

    def __init__(self, remote: Remote, contract: Contract, release: int | None = None) -> None:
        """`release` is the one that stated the contract, if any. Every other must then state one too."""
        self._remote = remote
        self._contract = contract
        self._stated = release is not None
        self._admitted = {"", str(release)}

    def __call__(self, request: Tensors) -> Tensors:
        for _ in range(_ATTEMPTS):
            response, version = self._remote.answer(request)
            if version not in self._admitted and not self._remote.hides_config:
                config = self._remote.config(version)
                if self._stated and config is None:  # it has been replaced already
                    continue
                if config and (self._stated or parameter(config, CONTRACT_PARAMETER)):
                    self._admit(_described(self._remote, version, config))
                self._admitted.add(version)
            return response | {RELEASE: np.array([version])} if version else response
        raise _restless(self._remote)

    def _admit(self, release: Release) -> None:
        if changes := breaking_changes(self._contract, release.contract):
            raise Error(
                f"the server went on to release {release.number}, whose contract differs: {' '.join(changes)}",
                "Run again, to have that release answer all the rows.",
                where=self._remote.url,
            )


def _alike(release: Release, other: Release) -> bool:
    # NaN, the usual null marker, is not equal to itself.
    return release is other or repr(release.contract) == repr(other.contract)


def _restless(remote: Remote) -> Error:
    return Error(
        f"the release that answers changed in each of {_ATTEMPTS} tries",
        "Try again once every server behind this address holds the same one.",
        where=remote.url,
    )


def _entry(url: str, name: str | None, calling: Calling) -> str:
    routed = re.search(r"/v2/models/([^/]+)(/versions/\d+)?/infer/?$", url)
    if routed and name and routed[1] not in (name, name + ENTRY):
        raise SpecError(f"this address is that of {routed[1]}, not of {name}", "Leave one of them out.", where=url)
    if routed:
        return routed[1]
    models = Remote(url, "", calling=calling).models()
    if models is None:
        if not name:
            raise SpecError("this server does not list its models", "Give the pipeline's name.", where=url)
        return name.removesuffix(ENTRY) + ENTRY
    pipelines = sorted(model for model in models if model.endswith(ENTRY))
    names = [model.removesuffix(ENTRY) for model in pipelines]
    if found := [model for model in pipelines if not name or model in (name, name + ENTRY)]:
        if not name and len(found) > 1:
            raise SpecError(f"this server has several pipelines: {listing(names)}", "Name one of them.", where=url)
        return found[-1]
    cause = f"this server has no pipeline {f'named {name} ' if name else ''}that is ready"
    raise Error(cause, suggest(name, names) or "Check the address, and the server's log.", where=url)


def _current(remote: Remote) -> Release:
    for _ in range(_ATTEMPTS):  # a release may go between the two questions
        if (versions := remote.versions()) and (release := _release(remote, max(versions, key=int))):
            return release
    raise Error(
        f"the server does not show a config for {remote.entry}, which is where its contract would be",
        "Check the name. Behind a gateway that passes only predictions, use `predict REPO INPUT --url URL`.",
        where=remote.url,
    )


def _release(remote: Remote, version: str) -> Release | None:
    config = remote.config(version)
    return _described(remote, version, config) if config else None


def _described(remote: Remote, version: str, config: dict[str, Any]) -> Release:
    if not (text := parameter(config, CONTRACT_PARAMETER)):
        raise Error(
            f"the config of {remote.entry} carries no contract, so an earlier gen-ensemble or another tool built it",
            "Build it again, or give its repository: `predict REPO INPUT --url URL`.",
            where=remote.url,
        )
    cells = sum(abs(math.prod(map(int, output.get("dims", ())))) for output in config.get("output", ()))
    return Release(int(version), parameter(config, BUILD_PARAMETER), parse_contract(text, remote.url), cells)
