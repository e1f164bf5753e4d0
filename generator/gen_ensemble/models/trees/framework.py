"""Defines `framework: xgboost` and `framework: lightgbm`, which differ only in how their files are read."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gen_ensemble.errors import Error, Problem
from gen_ensemble.models.framework import Drafting, Framework, Signs
from gen_ensemble.models.trees.keys import TreeKeys

if TYPE_CHECKING:
    from gen_ensemble.codegen.model_interface import Connected, Context
    from gen_ensemble.models.trees.connect import Reader
    from gen_ensemble.models.trees.forest import Forest


def tree_rules(values: Mapping[Any, Any], has_workflow: bool) -> Iterator[Problem]:
    inputs = values.get("inputs")
    if isinstance(inputs, dict) and inputs:
        is_one_list = list(inputs) == ["features"] and isinstance(inputs["features"], list)
        if not is_one_list or any(isinstance(entry, dict) for entry in inputs["features"]):
            remedy = "Write `inputs: {features: [...]}`."
            yield Problem("trees take one list of columns", remedy, key=("model", "inputs"))
    if isinstance(categories := values.get("categories"), dict) and [] in categories.values():
        yield Problem("a list of categories is empty", "Fill it, or remove it.", key=("model", "categories"))


def _reader(library: str) -> tuple[Reader, str]:
    """Return a library's reader, and the line of Python that saves a file for it."""
    module = importlib.import_module(f"{__package__}.{library}_file")
    return getattr(module, f"read_{library}"), module.SAVE


def _connect(library: str, context: Context, keys: TreeKeys) -> Connected:
    from gen_ensemble.models.trees.connect import connect

    return connect(context, keys, *_reader(library))


def _read(library: str, path: Path, iterations: str | None) -> Forest | None:
    from gen_ensemble.models.trees.connect import read_forest

    try:
        return read_forest(path, *_reader(library), iterations)
    except Error:  # the build says why
        return None


def _names(library: str, path: Path) -> list[str]:
    forest = _read(library, path, "all")
    return forest.names if forest else []


def _draft(library: str, drafting: Drafting) -> list[str]:
    lines = []
    forest = _read(library, drafting.path, "all")
    if forest and not forest.names:
        lines.append(f"inputs: {{features: }}  # its {forest.width} columns, in training order, as [a, b]")
    if forest and not _read(library, drafting.path, None):
        lines.append(
            "iterations:  # it stopped early: `best` as in scikit-learn's predict, or `all` as in Booster.predict"
        )
    return lines


def _begins(pattern: bytes, path: Path) -> bool:
    with (path / "model.json" if path.is_dir() else path).open("rb") as file:
        return re.match(pattern, file.read(256), re.DOTALL) is not None


def _framework(
    library: str, start: bytes, suffixes: tuple[str, ...], contents: tuple[str, ...] = ()
) -> Framework[TreeKeys]:
    return Framework(
        name=library,
        keys=TreeKeys,
        connect=functools.partial(_connect, library),
        rules=tree_rules,
        found_by=Signs(suffixes, (), functools.partial(_begins, start)),
        named_by=Signs((), contents, functools.partial(_begins, start)),
        draft=functools.partial(_draft, library),
        reads=functools.partial(_names, library),
    )


XGBOOST = _framework("xgboost", rb"\s*\{.{0,32}learner", (".json", ".ubj", ".model", ".bst", ".xgb"), ("model.json",))
LIGHTGBM = _framework("lightgbm", rb"tree\r?\nversion=", (".txt", ".model", ".lgb"))
