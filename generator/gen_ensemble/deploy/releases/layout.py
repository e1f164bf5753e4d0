"""What a published folder holds, and how to read it.

    NAME_ens/config.pbtxt       The ensemble's config. It names the current release's steps, and holds the `History`.
    NAME_ens/N/request.json     The version folder that Triton needs, for the current release and the one before.
    NAME_ens.N.BUILD.tar        Release N as it was built. Triton does not look into a file, as it would into a folder.
    STEP_BUILD/                 A step of a release, for a Triton that reads this folder itself. It never changes.

One file holds all that is decided, and whatever else a killed run left is finished or removed by the next.
In the first layout, release N was the folder NAME_ens/N/repository/, and NAME_ens/N/release.json marked it as whole.

This module also runs in the serving image, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Iterable

from gen_ensemble.deploy.copying import ARCHIVE_SUFFIX
from gen_ensemble.deploy.releases import config_text
from gen_ensemble.deploy.releases.config_text import CONFIG
from gen_ensemble.deploy.stores import ReadableStore
from gen_ensemble.errors import Error

LAYOUT = 2
HISTORY_PARAMETER = "gen_ensemble_releases"
REQUEST = "request.json"
FIRST_LAYOUT_RECORD = "release.json"
_BUILD_DIGITS = 10


@dataclass(frozen=True)
class History:
    # The current release, and then those that came before it, latest first.
    numbers: list[int] = field(default_factory=list)
    # The releases that a rollback left, latest first.
    withdrawn: list[int] = field(default_factory=list)
    # Whether the last change of release was a rollback. A plain `rollback` then has nothing more to do.
    rolled_back: bool = False
    # The highest number that was ever given out.
    highest: int = 0
    # When each release was first served, by number.
    times: dict[str, str] = field(default_factory=dict)
    # Counts the writes of the ensemble's config, so that a server's report can say which one it is about.
    serial: int = 0
    # The steps of earlier releases, which a polling Triton may still be answering with.
    draining: list[str] = field(default_factory=list)
    # The first publish to a folder that holds a plain build adopts that build as a release. These are its steps,
    # whose names have no suffix to know them by.
    adopted_steps: list[str] = field(default_factory=list)
    layout: int = LAYOUT

    @property
    def current(self) -> int | None:
        return self.numbers[0] if self.numbers else None

    def written_into(self, config: str) -> str:
        return config_text.with_parameters(config, {HISTORY_PARAMETER: json.dumps(asdict(self))})


def read_history(config: str, where: str) -> History | None:
    """Returns None for the config of an ensemble that was not published."""
    try:
        text = config_text.parameters(config).get(HISTORY_PARAMETER)
        if text is None:
            return None
        values = {"layout": 1, **json.loads(text)}
        if values["layout"] > LAYOUT:
            raise Error("a newer gen-ensemble published this", "Upgrade gen-ensemble and its image.", where=where)
        return History(**{known.name: values[known.name] for known in fields(History) if known.name in values})
    except (ValueError, TypeError) as error:
        raise Error("the list of releases in this file is damaged", "Restore the file.", where=where) from error


def ensemble_configs(store: ReadableStore) -> dict[str, str]:
    """Returns the name of each ensemble, with a text that changes whenever its config does. This is one listing."""
    return {name.partition("/")[0]: version for name, version in store.find(f"*_ens/{CONFIG}").items()}


def step_suffix(build: str) -> str:
    return f"_{build[:_BUILD_DIGITS]}"


def archive_name(entry: str, number: int, build: str) -> str:
    return f"{entry}.{number}.{build[:_BUILD_DIGITS]}{ARCHIVE_SUFFIX}"


def archive_suffix(archive: str) -> str:
    """Returns what the names of an archived release's steps end in."""
    return step_suffix(archive.split(".")[-2])


def archives(store: ReadableStore, entry: str) -> dict[int, str]:
    pattern = re.compile(rf"{re.escape(entry)}\.(\d+)\.[0-9a-f]+{re.escape(ARCHIVE_SUFFIX)}")
    found = map(pattern.fullmatch, store.find(f"{entry}.*{ARCHIVE_SUFFIX}"))
    return {int(match[1]): match[0] for match in found if match}


def first_layout_copies(store: ReadableStore, entry: str) -> dict[int, str]:
    numbers = (name.split("/")[1] for name in store.find(f"{entry}/*/{FIRST_LAYOUT_RECORD}"))
    return {int(number): f"{entry}/{number}/repository/" for number in numbers if number.isdecimal()}


def stored_releases(store: ReadableStore, entry: str, history: History) -> dict[int, str]:
    """Returns the path of each kept release, as `copy_build` takes it."""
    return first_layout_copies(store, entry) if history.layout == 1 else archives(store, entry)


def built_version(entry: str, files: Iterable[str]) -> int:
    """Returns the version that a build gave its ensemble, which is its number if it is served as it lies."""
    folders = (name.split("/") for name in files)
    return next(int(parts[1]) for parts in folders if parts[0] == entry and parts[1].isdecimal())
