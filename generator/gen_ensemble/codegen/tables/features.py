"""Emits a feature of the spec on the fewest rows that decide it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions.compile import compile_tree
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.lookup import find_keys, rounded_like
from gen_ensemble.codegen.resolver import Resolver
from gen_ensemble.codegen.typecheck import TypeCheck
from gen_ensemble.data.columns import STRING
from gen_ensemble.errors import Key, SpecError, located_at
from gen_ensemble.ir.expressions.formulas import formula
from gen_ensemble.ir.expressions.tree import Tree
from gen_ensemble.ir.suppliers import Feature, Known


def emit_feature(feature: Feature, read: Callable[[str], Column], resolver: Resolver) -> Column:
    """`read` gives a raw column as it arrives, on the rows of whatever supplies it."""
    return emit_expression(feature.tree, feature.reads, feature.spec_key, read, resolver)


def emit_expression(
    tree: Tree, reads: Sequence[str], spec_key: Key, read: Callable[[str], Column], resolver: Resolver
) -> Column:
    with formula(str(tree), spec_key), located_at(spec_key):
        columns = {name: read(name) for name in reads}
        types = TypeCheck()
        placeholders = {name: types.like(column) for name, column in columns.items()}
        may_refuse = types.may_refuse(compile_tree(tree, lambda name: placeholders.get(name.name)))
        columns = dict(zip(columns, resolver.aligned(list(columns.values()), not may_refuse), strict=True))
        return compile_tree(tree, lambda name: columns.get(name.name))


def emit_known(known: Known, column: Column, found: Sequence[Column], resolver: Resolver) -> Column:
    """`found` tells, for each table that the column keys, whether it has the row's key."""
    if column.offsets:
        cause = f"{known.column} is a list, and `known` tells of one value"
        raise SpecError(cause, f"For an empty list, write `len({known.column}) == 0`.", key=known.spec_key)
    vocabularies = [keys for keys in known.vocabularies() if (keys.dtype == STRING) == (column.dtype == STRING)]
    if not (found or vocabularies):
        cause = f"no table or vocabulary is keyed by {known.column}, so nothing could know it"
        raise SpecError(cause, f"To test for null, write `notna({known.column})`.", key=known.spec_key)
    places = (find_keys(rounded_like(column, keys), keys, 0, -1, -1) for keys in vocabularies)
    masks = [*found, *(column.computed(place >= 0) for place in places)]
    masks = resolver.aligned(masks, at_build=False)
    return replace(masks[0], values=functools.reduce(Value.__and__, (mask.values for mask in masks)))
