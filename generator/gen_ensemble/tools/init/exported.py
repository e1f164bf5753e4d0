"""Drafts one spec from the towers and the ranker that `export` wrote into a folder, each with a spec of its own."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.data.inference import stored_type
from gen_ensemble.data.rows import is_list
from gen_ensemble.errors import SpecError
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import Reference
from gen_ensemble.repository.manifest import file_hash
from gen_ensemble.spec.load import load_spec
from gen_ensemble.tools.export.draft import ROLES
from gen_ensemble.tools.export.features import unused_name
from gen_ensemble.tools.export.folder import SPEC, ExportRecord
from gen_ensemble.tools.init.stages import StageArtifacts

_COLUMN_KEYS = ("column", "stack", "as_long_as")


@dataclass(frozen=True)
class ExportedParts:
    # By each model's file: its keys, with paths that start at the new spec.
    models: dict[Path, dict[str, Any]] = field(default_factory=dict)
    # By role: the model's file.
    files: dict[str, Path] = field(default_factory=dict)
    # By each model's file: the raw columns that it reads.
    reads: dict[Path, set[str]] = field(default_factory=dict)
    # The top-level keys that the models share.
    sections: dict[str, dict[str, Any]] = field(default_factory=lambda: {"inputs": {}, "encoders": {}})

    def completing(self, given: StageArtifacts) -> StageArtifacts:
        """Returns the given artifacts, with the exported model of each role that they leave open."""
        models: dict[str, Any] = {role: getattr(given, role) or self.files.get(role) for role in ROLES}
        return replace(given, reads=self.reads, **models)


def find_exported(folder: Path, spec: Path) -> ExportedParts | None:
    """`spec` is where the draft will lie."""
    roles = [role for role in ROLES if ExportRecord.of(folder / role)]
    if not roles and ExportRecord.of(folder):
        remedy = f"Build {folder / SPEC}. To combine towers and a ranker, export each with a `role`."
        raise SpecError("export wrote this folder, and its spec with it", remedy, where=folder)
    if not roles:
        return None
    exported = ExportedParts()
    # What each name stands for so far: an encoder, or None for the raw column.
    meanings: dict[str, Any] = {}
    for role in roles:
        _add(exported, meanings, role, folder / role, spec.parent.resolve())
    return exported


def _add(exported: ExportedParts, meanings: dict[str, Any], role: str, folder: Path, base: Path) -> None:
    """Models that were trained apart may encode one column differently. The later one's then gets another name."""
    document = load_spec(folder / SPEC)[1].values
    model = document.get("model")
    if model is None or (role != "ranker" and "inputs" not in model):
        raise SpecError(f"this is no model that can be a {role}", "Export it without a `role`.", where=folder)
    encoders = document.get("encoders", {})
    sample = pq.read_schema(folder / document["sample"])
    path = folder / model["path"]
    exported.files[role] = path
    exported.reads[path] = set()
    exported.sections["inputs"].update(document.get("inputs", {}))

    @functools.cache
    def shared_name(name: str) -> str:
        encoder = meaning = _spelled_out(encoders, name)
        raw_columns = _raw_columns(name, encoder)
        exported.reads[path] |= raw_columns
        if isinstance(encoder, str):
            # The draft has no sample, and nothing else tells an expression the types of its columns.
            for column in sorted(raw_columns):
                exported.sections["inputs"].setdefault(column, _input_keys(sample.field(column).type))
        if isinstance(encoder, dict):
            meaning = {**encoder, "vocabulary": file_hash(folder / encoder["vocabulary"])}
            encoder = {**encoder, "vocabulary": _relative(folder / encoder["vocabulary"], base)}
        if meanings.setdefault(name, meaning) != meaning:
            encoder = {"column": name, **encoder} if isinstance(encoder, dict) else encoder or str(Reference(name))
            name = unused_name(f"{role}_{name}", [*meanings, *encoders, *sample.names])
        if encoder:
            exported.sections["encoders"].setdefault(name, encoder)
        return name

    keys = {**model, "path": _relative(path, base)}
    if "inputs" in model:
        keys["inputs"] = {name: _renamed(entry, shared_name) for name, entry in model["inputs"].items()}
    else:
        # Its own file names its columns, so they cannot be renamed. That is why the ranker comes first.
        for name in (*encoders, *sample.names):
            shared_name(name)
    exported.models[path] = keys


def _spelled_out(encoders: Mapping[str, Any], name: str) -> Any:
    """Returns a column's encoder without `same_as`, since the other may come to mean something else."""
    encoder = encoders.get(name)
    if not isinstance(encoder, dict) or "same_as" not in encoder:
        return encoder
    other = _spelled_out(encoders, encoder["same_as"])
    return {key: value for key, value in [*other.items(), *encoder.items()] if key not in ("same_as", "column")}


def _raw_columns(name: str, encoder: Any) -> set[str]:
    if isinstance(encoder, str):
        return set(parse(encoder).columns())
    return {(encoder or {}).get("column", name)}


def _input_keys(kind: pa.DataType) -> dict[str, Any]:
    return {**_input_keys(kind.value_type), "list": True} if is_list(kind) else {"dtype": stored_type(kind)}


def _renamed(entry: Any, rename: Callable[[str], str]) -> Any:
    """Returns an entry of `model.inputs` with another name for each of its columns."""
    if isinstance(entry, list):
        return [_renamed(element, rename) for element in entry]
    if isinstance(entry, dict):
        return {key: _renamed(value, rename) if key in _COLUMN_KEYS else value for key, value in entry.items()}
    return rename(entry)


def _relative(path: Path, base: Path) -> str:
    return Path(os.path.relpath(path.resolve(), base)).as_posix()
