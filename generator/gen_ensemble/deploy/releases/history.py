"""A pipeline's releases in a published repository.

    NAME_ens/config.pbtxt       the switch: it names one release's steps, and lists the releases before it
    NAME_ens/N/repository/      release N, as it was built
    NAME_ens/N/release.json     written once that copy is whole
    STEP_HASH/                  a step of a release that is loaded; it never changes

So one file holds all that is decided, and whatever else a killed run left is finished or removed by the next.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gen_ensemble.deploy import storage
from gen_ensemble.deploy.releases.places import Place
from gen_ensemble.deploy.releases.stand_in import is_stand_in, stand_in
from gen_ensemble.errors import Error, SpecError, listing, suggest
from gen_ensemble.repository.config import CONFIG, Config, config_bytes, parse_config
from gen_ensemble.repository.identity import BUILD_PARAMETER, CONTRACT_PARAMETER
from gen_ensemble.repository.manifest import MANIFEST, Manifest, contract_text, digest, read_manifest

HISTORY_PARAMETER = "gen_ensemble_releases"
_RECORD, _COPY, _SCRATCH = "release.json", "repository", "scratch"


@dataclass(frozen=True)
class History:
    # The present release first, then those that `rollback` goes back to.
    numbers: list[int] = field(default_factory=list)
    # The one that answered before the last switch.
    replaced: int = 0
    # So that no number ever means two releases.
    highest: int = 0


@dataclass(frozen=True)
class Release:
    number: int
    build: str
    # What its steps' names end in. Empty for a build that was there before anything was published.
    suffix: str


def build_of(manifest: Manifest) -> str:
    """The first format has no name for a build."""
    return manifest.build or digest(manifest.files)


def is_published(place: Place, name: str) -> bool:
    return name.endswith("_ens") and HISTORY_PARAMETER.encode() in (place.read(f"{name}/{CONFIG}") or b"")


def pipelines(place: Place) -> list[str]:
    return [name for name in place.children("") if is_published(place, name)]


def only_pipeline(place: Place, found: list[str], name: str | None) -> str:
    chosen = [one for one in found if name in (None, one, one.removesuffix("_ens"))]
    if not found:
        raise Error("nothing has been published here", "Give the DEST of `publish`.", where=place.location)
    if not chosen:
        names = [one.removesuffix("_ens") for one in found]
        raise SpecError(f"it has no pipeline {name}", suggest(name, names), where=place.location)
    if name is None and len(found) > 1:
        raise SpecError(f"it has several pipelines: {listing(found)}", "Choose one with --name.", where=place.location)
    return chosen[-1]


class Releases:
    def __init__(self, place: Place, entry: str) -> None:
        self.place, self.entry = place, entry

    def served_config(self) -> bytes | None:
        return self.place.read(f"{self.entry}/{CONFIG}")

    def history(self) -> History | None:
        """None if a model of this name is there that was not published."""
        if (data := self.served_config()) is None:
            return History()
        parameters = parse_config(data, f"{self.place.location}/{self.entry}/{CONFIG}").parameters
        if HISTORY_PARAMETER not in parameters:
            return None
        return History(**json.loads(parameters[HISTORY_PARAMETER].string_value))

    def kept(self) -> dict[int, Release]:
        """Those whose copies are whole."""
        records = (
            self.place.read(f"{self.entry}/{name}/{_RECORD}")
            for name in self.place.children(self.entry)
            if name.isdecimal()
        )
        return {one.number: one for one in (Release(**json.loads(record)) for record in records if record)}

    def numbered(self, number: int) -> Release:
        if (record := self.place.read(f"{self.entry}/{number}/{_RECORD}")) is None:
            where = f"{self.place.location}/{self.entry}/{number}"
            raise Error("the copy of this release is missing", "Publish a build, with --force.", where=where)
        return Release(**json.loads(record))

    def folder(self, release: Release) -> str:
        return f"{self.entry}/{release.number}/{_COPY}"

    def manifest(self, release: Release | None) -> Manifest:
        """With None, that of a plain build at the top."""
        name = f"{self.folder(release)}/{MANIFEST}" if release else MANIFEST
        with storage.scratch(f"{self.place.location}/{name}".removesuffix(f"/{MANIFEST}")) as folder:
            (folder / MANIFEST).write_bytes(self.place.read(name) or b"")
            return read_manifest(folder)

    def _config(self, release: Release, model: str) -> Config:
        name = f"{self.folder(release)}/{model}/{CONFIG}"
        if (data := self.place.read(name)) is None:
            raise Error(
                "this file of a kept release is missing", "Publish a new build.", where=f"{self.place.location}/{name}"
            )
        return parse_config(data, name)

    def steps(self, release: Release) -> dict[str, str]:
        """By the name that the server knows: the name that it was built with."""
        steps = self._config(release, self.entry).ensemble_scheduling.step
        return {step.model_name + release.suffix: step.model_name for step in steps}

    def store(self, release: Release, repository: Path | None, manifest: Manifest) -> None:
        """A copy of a build. With None, of the one at the top."""
        self.place.remove(self.folder(release))
        for name in (*manifest.files, MANIFEST):
            target = f"{self.folder(release)}/{name}"
            self.place.write(target, repository / name) if repository else self.place.copy(name, target)
        self.place.write(f"{self.entry}/{release.number}/{_RECORD}", json.dumps(asdict(release)).encode())

    def show_steps(self, release: Release) -> None:
        names = self.manifest(release).files
        for step, built in self.steps(release).items():
            shown = self.place.read(f"{step}/{CONFIG}")
            if shown is None or is_stand_in(shown):
                self.place.hide(step, self._scratch(release))
                config = self._config(release, built)
                config.name = step
                own = (name.removeprefix(f"{built}/") for name in names if name.startswith(f"{built}/"))
                files = {name: f"{self.folder(release)}/{built}/{name}" for name in own if name != CONFIG}
                self.place.show(step, files, config_bytes(config), self._scratch(release))

    def show_stand_in(self, release: Release, step: str, version: str) -> None:
        """A model that any server loads, in place of one that it could not."""
        graph, config = stand_in(step)
        self.place.write(source := f"{self.entry}/{release.number}/stand-in.onnx", graph)
        self.place.hide(step, self._scratch(release))
        self.place.show(step, {f"{version}/model.onnx": source}, config, self._scratch(release))

    def hide_steps(self, release: Release) -> None:
        for step in self.steps(release):
            self.place.hide(step, self._scratch(release))

    def _scratch(self, release: Release) -> str:
        return f"{self.entry}/{release.number}/{_SCRATCH}"

    def switch(self, release: Release, history: History) -> None:
        config, manifest = self._config(release, self.entry), self.manifest(release)
        for step in config.ensemble_scheduling.step:
            versions = (name.split("/")[1] for name in manifest.files if name.startswith(f"{step.model_name}/"))
            step.model_version = max(int(one) for one in versions if one.isdecimal())
            step.model_name += release.suffix
        # Each response names the version that gave it.
        config.version_policy.specific.versions.append(release.number)
        config.parameters[BUILD_PARAMETER].string_value = manifest.build
        config.parameters[CONTRACT_PARAMETER].string_value = contract_text(manifest.contract)
        config.parameters[HISTORY_PARAMETER].string_value = json.dumps(asdict(history))
        self.place.write(f"{self.entry}/{CONFIG}", config_bytes(config))

    def delete(self, number: int) -> None:
        """Its steps must be hidden."""
        self.place.remove(f"{self.entry}/{number}/{_RECORD}")
        self.place.remove(f"{self.entry}/{number}")
