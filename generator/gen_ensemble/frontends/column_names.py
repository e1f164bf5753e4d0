"""The raw columns that a spec and its artifacts ask for, by which the columns of files are recognised."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gen_ensemble.data.columns import OFFSETS, VALUES
from gen_ensemble.errors import Error, Key
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import COMPARING_FUNCTIONS, Tree, known_column
from gen_ensemble.models.registry import FRAMEWORKS
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import Spec


def parsed_formulas(spec: Spec) -> dict[Key, Tree]:
    formulas = {}
    for key, text in spec.formulas().items():
        with contextlib.suppress(Invalid):  # compiling it reports that
            formulas[key] = parse(text)
    return formulas


def _raw_columns(trees: Iterable[Tree]) -> set[str]:
    return {known_column(name) or name for tree in trees for name in tree.columns()}


def formula_columns(formulas: Mapping[Key, Tree]) -> set[str]:
    return _raw_columns(formulas.values())


def feature_inputs(formulas: Mapping[Key, Tree]) -> set[str]:
    return _raw_columns(tree for key, tree in formulas.items() if key[0] == "features")


def _comparisons(tree: Tree) -> list[Tree]:
    return [call for function in COMPARING_FUNCTIONS for call in tree.calls(function)]


def compared_together(formulas: Mapping[Key, Tree]) -> list[set[str]]:
    """Returns the columns of each comparison."""
    return [_raw_columns([comparison]) for tree in formulas.values() for comparison in _comparisons(tree)]


def compared_columns(spec: Spec, formulas: Mapping[Key, Tree]) -> set[str]:
    """Returns the columns of which a rounded value would not just round a score, but give other items or ids."""
    trees: list[Tree] = []
    for key, tree in formulas.items():
        is_score = key[0] != "features" and key[-1] == "score"
        trees += _comparisons(tree) if is_score else [tree]
    identifying = [spec.top_k.item, spec.top_k.group, *spec.top_k.max_per] if spec.top_k else []
    return {*_raw_columns(trees), *filter(None, identifying)}


def returned_columns(spec: Spec) -> set[str]:
    ranked = [spec.top_k.item, spec.top_k.group] if spec.top_k else []
    return {*spec.keep, *filter(None, ranked)}


def id_lists(spec: Spec) -> set[str]:
    """Returns the columns that `retrieve` takes for lists of ids, unless something tells otherwise."""
    if not spec.retrieve:
        return set()
    of_sources = (name for source in spec.retrieve.sources.values() for name in (source.column, source.like) if name)
    # `like` takes one id too, so there a rule under `inputs` says which is sent.
    declared_likes = {source.like for source in spec.retrieve.sources.values() if source.like in spec.inputs}
    return {*spec.retrieve.exclude, *of_sources} - {spec.retrieve.item, *declared_likes}


def asked_columns(spec: Spec, formulas: Mapping[Key, Tree], folder: Path) -> set[str]:
    names = {*spec.inputs, *formula_columns(formulas), *returned_columns(spec)}
    for table in spec.tables.values():
        names |= {*(table.by_columns or table.keys), *(table.prefix + column for column in table.columns or ())}
    if spec.top_k:
        names |= {*spec.top_k.max_per, *([spec.top_k.explore.seed] if spec.top_k.explore else [])}
    if spec.retrieve:
        names |= {spec.retrieve.item, *spec.retrieve.exclude}
        for source in spec.retrieve.sources.values():
            names.update(filter(None, [source.column, source.query, source.like, source.embeddings_column]))
    for model in spec.models().values():
        names.update(_texts(model.model_dump(include={"inputs", "dense", "sparse"}, exclude_unset=True)))
        with contextlib.suppress(Error):  # connecting the model reports that
            tensors = FRAMEWORKS[model.framework].reads(resolve(folder, model.path))
            names |= {name.removesuffix(VALUES).removesuffix(OFFSETS) for name in tensors}
    return names


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)
