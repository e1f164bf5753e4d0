"""One pipeline's files in a published folder: its config, its archives and its steps. `layout` describes them."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gen_ensemble.data import storage
from gen_ensemble.deploy.copying import copy_build, stored_manifest, write_archive
from gen_ensemble.deploy.releases import config_text, layout
from gen_ensemble.deploy.releases.layout import REQUEST, History
from gen_ensemble.deploy.releases.placeholder import is_placeholder, write_placeholder
from gen_ensemble.deploy.releases.places import INCOMPLETE, WritableStore
from gen_ensemble.deploy.stores import read
from gen_ensemble.errors import Error, SpecError, listing, suggest
from gen_ensemble.repository.config import CONFIG
from gen_ensemble.repository.identity import BUILD_PARAMETER, CONTRACT_PARAMETER
from gen_ensemble.repository.manifest import MANIFEST, Manifest, contract_text, digest, read_manifest


@dataclass(frozen=True)
class LocalRelease:
    """A numbered build, in a local folder."""

    number: int
    repository: Path
    manifest: Manifest

    @property
    def build(self) -> str:
        return build_of(self.manifest)

    @property
    def suffix(self) -> str:
        return layout.step_suffix(self.build)

    @property
    def request(self) -> bytes:
        return (self.repository / REQUEST).read_bytes()

    @property
    def steps(self) -> list[str]:
        """The names that a server knows its steps by."""
        return config_text.step_names(self.ensemble_config)

    @property
    def trial(self) -> str:
        """The name under which it is tried before clients get it."""
        return f"{self.manifest.entry}_trial{self.suffix}"

    @property
    def ensemble_config(self) -> str:
        config = (self.repository / self.manifest.entry / CONFIG).read_bytes().decode()
        config = config_text.with_version(config_text.with_step_suffix(config, self.suffix), self.number)
        # A build of the first format has neither of these.
        identity = {BUILD_PARAMETER: self.manifest.build, CONTRACT_PARAMETER: contract_text(self.manifest.contract)}
        return config_text.with_parameters(config, identity)


def build_of(manifest: Manifest) -> str:
    """The first format records no name for a build, so its files stand in."""
    return manifest.build or digest(manifest.files)


def published_pipelines(place: WritableStore) -> list[str]:
    return [entry for entry in sorted(layout.ensemble_configs(place)) if Destination(place, entry).history()]


def choose_pipeline(place: WritableStore, found: list[str], name: str | None) -> str:
    if not found:
        raise Error("nothing has been published here", "Give the DEST of `publish`.", where=place.location)
    chosen = [entry for entry in found if name in (None, entry, entry.removesuffix("_ens"))]
    if not chosen:
        names = [entry.removesuffix("_ens") for entry in found]
        raise SpecError(f"it has no pipeline {name}", suggest(name, names), where=place.location)
    if name is None and len(found) > 1:
        raise SpecError(f"it has several pipelines: {listing(found)}", "Choose one with --name.", where=place.location)
    return chosen[-1]


class Destination:
    def __init__(self, place: WritableStore, entry: str) -> None:
        self.place = place
        self.entry = entry
        self._config_path = f"{entry}/{CONFIG}"
        self._scratch = f"{entry}/.incoming"

    def locked(self) -> contextlib.AbstractContextManager[None]:
        # The lock is a file, since Triton would take a folder for a model.
        return self.place.locked(f".{self.entry}.lock")

    def read_ensemble_config(self) -> str:
        """Returns the ensemble's config, or the empty text if there is none."""
        return (read(self.place, self._config_path) or b"").decode(errors="replace")

    def write_ensemble_config(self, config: str, history: History) -> None:
        self.place.write(self._config_path, history.written_into(config).encode())

    def remove_ensemble_config(self) -> None:
        self.place.remove(self._config_path)

    def history(self) -> History | None:
        """Returns None unless something was published under this name."""
        return layout.read_history(self.read_ensemble_config(), f"{self.place.location}/{self._config_path}")

    def archives(self) -> dict[int, str]:
        return layout.archives(self.place, self.entry)

    def path_of(self, number: int, history: History) -> str:
        stored = layout.stored_releases(self.place, self.entry, history)
        if number not in stored:
            remedy = f"The kept releases are {listing(sorted(stored))}." if stored else ""
            raise Error(f"release {number} of {self.entry} is not kept here", remedy, where=self.place.location)
        return stored[number]

    def manifest_at(self, path: str) -> Manifest:
        with storage.scratch(f"{self.place.location}/{path}".rstrip("/")) as folder:
            (folder / MANIFEST).write_bytes(stored_manifest(self.place, path))
            return read_manifest(folder)

    @contextlib.contextmanager
    def fetched(self, number: int, path: str) -> Iterator[LocalRelease]:
        """Copies a stored release to a temporary folder, and checks its hashes."""
        with storage.scratch(f"{self.place.location}/{self.entry}/{number}") as folder:
            copy_build(self.place, path, folder)
            yield LocalRelease(number, folder, read_manifest(folder))

    def store(self, release: LocalRelease) -> bool:
        """Writes the release's archive, unless it is there and intact. Tells whether it wrote."""
        name = layout.archive_name(self.entry, release.number, release.build)
        with tempfile.TemporaryDirectory(prefix="gen-ensemble-") as folder:
            archive = Path(folder, name)
            write_archive(release.repository, release.manifest.files, archive)
            if self.place.holds(name, archive):
                return False
            self.place.write(name, archive)
        return True

    def add_version(self, number: int, request: bytes) -> None:
        name = f"{self.entry}/{number}/{REQUEST}"
        if read(self.place, name) != request:
            self.place.write(name, request)

    def add_steps(self, release: LocalRelease) -> bool:
        """Copies the steps that are not there yet. Tells whether there were any."""
        missing = [step for step in release.steps if not self._has_model(step)]
        for step in missing:
            built = step.removesuffix(release.suffix)
            with self._new_model(step) as folder:
                for name in release.manifest.files:
                    if name.startswith(f"{built}/") and name != f"{built}/{CONFIG}":
                        link = folder / name.removeprefix(f"{built}/")
                        link.parent.mkdir(parents=True, exist_ok=True)
                        link.symlink_to((release.repository / name).resolve())
                config = (release.repository / built / CONFIG).read_bytes().decode()
                (folder / CONFIG).write_bytes(config_text.renamed(config, step).encode())
        return bool(missing)

    def add_trial(self, release: LocalRelease) -> None:
        """Adds the release's ensemble under a name that no client calls."""
        if self._has_model(release.trial):
            return
        with self._new_model(release.trial) as folder:
            (folder / str(release.number)).mkdir()
            (folder / str(release.number) / REQUEST).write_bytes(release.request)
            (folder / CONFIG).write_bytes(config_text.renamed(release.ensemble_config, release.trial).encode())

    def add_placeholder(self, model: str, version: str) -> None:
        with self._new_model(model) as folder:
            write_placeholder(folder, version)

    @contextlib.contextmanager
    def _new_model(self, name: str) -> Iterator[Path]:
        """Gives an empty local folder, and publishes what it holds at the end of the block."""
        with tempfile.TemporaryDirectory(prefix="gen-ensemble-") as parent:
            folder = Path(parent, name)
            folder.mkdir()
            yield folder
            self.place.add_model(folder, self._scratch)

    def _has_model(self, name: str) -> bool:
        config = read(self.place, f"{name}/{CONFIG}")
        return config is not None and config != INCOMPLETE and not is_placeholder(config)

    def models(self, history: History) -> set[str]:
        """Returns the steps and trials at the top that are this pipeline's."""
        suffixes = tuple(map(layout.archive_suffix, self.archives().values()))
        return {name for name in self.place.children("") if name.endswith(suffixes) or name in history.adopted_steps}

    def remove_model(self, name: str) -> None:
        self.place.remove_model(name, self._scratch)

    def remove_versions_except(self, numbers: set[int]) -> None:
        for folder in self.place.children(self.entry):
            if not folder.isdecimal():
                continue
            if int(folder) not in numbers:
                self.place.remove(f"{self.entry}/{folder}")
                continue
            # The first layout kept the whole release here.
            for name in self.place.children(f"{self.entry}/{folder}"):
                if name != REQUEST:
                    self.place.remove(f"{self.entry}/{folder}/{name}")

    def remove_archives_except(self, numbers: set[int], history: History) -> None:
        """An archive outlives its steps, since its name is what tells that they are this pipeline's."""
        models = self.models(history)
        for number, archive in self.archives().items():
            if number not in numbers and not any(name.endswith(layout.archive_suffix(archive)) for name in models):
                self.place.remove(archive)
        for name in self.place.find(f".{self.entry}.*.draft"):
            self.place.remove(name)
