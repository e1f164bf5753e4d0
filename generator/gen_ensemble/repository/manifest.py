"""`manifest.json`: what the configs cannot say about a repository."""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from gen_ensemble.data.columns import Field, is_nan
from gen_ensemble.data.contract import Contract
from gen_ensemble.errors import Error
from gen_ensemble.repository.lineage import Part
from gen_ensemble.repository.lookups import Lookup
from gen_ensemble.repository.migrations import migrated
from gen_ensemble.repository.relocation import digest as digest
from gen_ensemble.repository.relocation import manifest_text
from gen_ensemble.repository.stages import Probe, Stage
from gen_ensemble.version import __version__

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
REPOSITORY = "model_repository"


@dataclass(frozen=True)
class Manifest:
    entry: str
    root: str
    image: str
    contract: Contract
    notes: tuple[str, ...] = ()
    # By workflow output: how it is meant to differ from NVTabular's offline transform.
    differences: dict[str, list[str]] = field(default_factory=dict)
    # The operators and vocabularies in use, and the columns that were pruned.
    summary: dict[str, Any] = field(default_factory=dict)
    # SHA-256 by relative path.
    files: dict[str, str] = field(default_factory=dict)
    # Identifies the build wherever it is moved. The first release wrote none.
    build: str = ""
    # In running order. None in format 1.
    stages: tuple[Stage, ...] | None = None
    # Where each column comes from. Empty where an earlier release built it.
    lineage: tuple[Part, ...] = ()
    # Where keys are looked up. None where an earlier release built it.
    lookups: tuple[Lookup[Probe], ...] | None = None
    # The printed logical plan, as `planned` and as `optimized`. It is empty where an earlier release built it.
    plans: dict[str, str] = field(default_factory=dict)

    def write(self, repository: Path) -> None:
        values = {
            "format_version": FORMAT_VERSION,
            "generator": f"gen-ensemble {__version__}",
            **asdict(self),
        }
        values |= values.pop("contract")
        values["files"] = values.pop("files")
        (repository / MANIFEST).write_bytes(manifest_text(_for_json(values)))


def _columns(values: dict[str, Any]) -> list[dict[str, Any]]:
    live = (field for table in values.get("live", ()) for field in table["fields"])
    return [*live, *values["inputs"], *values["outputs"], *(values.get("merge") or {}).get("contenders", ())]


def _for_json(values: dict[str, Any]) -> dict[str, Any]:
    for column in _columns(values):
        column["null"] = "NaN" if is_nan(column["null"]) else column["null"]
        if column["separator"] is None:
            del column["separator"]
        if (default := column.pop("default")) is not None:
            column["default"] = json.loads(default)
    return values


def _from_json(values: dict[str, Any]) -> dict[str, Any]:
    for column in _columns(values):
        if column["null"] == "NaN" and Field("", column["type"]).dtype.kind == "f":
            column["null"] = math.nan
        if "default" in column:
            column["default"] = json.dumps(column["default"])
    return values


def contract_text(contract: Contract) -> str:
    return json.dumps(_for_json({"format_version": FORMAT_VERSION, **asdict(contract)}), separators=(",", ":"))


def parse_contract(text: str, where: str) -> Contract:
    try:
        values = json.loads(text)
        if values["format_version"] > FORMAT_VERSION:
            raise Error("a newer gen-ensemble built this model", "Upgrade gen-ensemble.", where=where)
        return TypeAdapter(Contract).validate_python(_from_json(values))
    except (ValueError, LookupError, TypeError) as error:
        raise Error("the contract in this model's config is damaged", "Build it again.", where=where) from error


def file_hash(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.hexdigest()


def files_in(folder: Path) -> list[str]:
    """Returns relative paths, in a fixed order. Python's caches appear by themselves and are left out."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.as_posix() for path in paths if "__pycache__" not in path.parts)


def find_repository(path: Path) -> Path:
    """Accepts a build's output folder for the repository in it."""
    if not path.is_dir():
        raise Error("there is no such folder", f"Give a built {REPOSITORY} folder.", where=path)
    return path / REPOSITORY if (path / REPOSITORY).is_dir() else path


def read_manifest(repository: Path) -> Manifest:
    path = repository / MANIFEST
    if not path.is_file():
        raise Error(
            f"there is no {MANIFEST}, so this is not a complete repository from gen-ensemble",
            f"Give the {REPOSITORY} folder that `gen-ensemble build` wrote.",
            where=repository,
        )
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise Error(
                f"it has format {values['format_version']}, and this gen-ensemble reads up to {FORMAT_VERSION}",
                "Upgrade gen-ensemble, or build again.",
                where=path,
            )
        values = _from_json(migrated(values))
        return TypeAdapter(Manifest).validate_python({**values, "contract": values})
    except (ValueError, LookupError, TypeError) as error:
        raise Error("this manifest is damaged", "Build again, with --force.", where=path) from error


def is_ours(repository: Path) -> bool:
    """Other tools also write files named manifest.json."""
    return (repository / MANIFEST).is_file() and b'"format_version"' in (repository / MANIFEST).read_bytes()
