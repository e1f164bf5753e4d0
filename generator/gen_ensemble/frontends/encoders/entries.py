"""Reads each entry of the spec's `encoders`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gen_ensemble.data.columns import TypeHint
from gen_ensemble.errors import Problems, SpecError, suggest
from gen_ensemble.frontends.encoders.files import read_vocabulary
from gen_ensemble.frontends.encoders.vocabulary import Vocabulary
from gen_ensemble.ir.expressions.formulas import formula
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.steps import with_own_column
from gen_ensemble.ir.expressions.tree import Call, Tree
from gen_ensemble.spec.encoders import EncoderSpec
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import Spec


@dataclass(frozen=True)
class Coded:
    """Looks a raw column up in a vocabulary."""

    column: str
    vocabulary: Vocabulary
    # With `unanswered`, the code is null, and the model gives that row no answer.
    unknown: int | Literal["refuse", "unanswered"]

    @property
    def size(self) -> int:
        return max(self.vocabulary.size, self.unknown + 1 if isinstance(self.unknown, int) else 0)


@dataclass(frozen=True)
class ExpressionEntry:
    column: str
    # It names the raw columns, and has no `x`.
    tree: Tree


Entry = Coded | ExpressionEntry


def read_entries(spec: Spec, folder: Path) -> dict[str, Entry]:
    # A recommender must not fail a request for a new user, or for an item that is newer than its model.
    default: Literal["refuse", "unanswered"] = "unanswered" if spec.retrieve else "refuse"
    entries: dict[str, Entry] = {}
    problems = Problems()
    for name, options in spec.encoders.items():
        column = options.column or name
        with problems.gather():
            if options.expression:
                with formula(options.expression, ("encoders", name)):
                    tree = with_own_column(parse(options.expression), column)
                    entries[name] = ExpressionEntry(column, _with_nulls_for_refusals(tree) if spec.retrieve else tree)
            elif options.vocabulary:
                first = options.first if "first" in options.model_fields_set else None
                path = resolve(folder, options.vocabulary)
                vocabulary = read_vocabulary(path, first, [column, name], ("encoders", name, "vocabulary"))
                entries[name] = Coded(column, vocabulary, default if options.unknown is None else options.unknown)
    problems.raise_any()
    return {name: entries.get(name) or _shared(name, spec.encoders, entries) for name in spec.encoders}


def _shared(name: str, encoders: Mapping[str, EncoderSpec], entries: Mapping[str, Entry]) -> Coded:
    """Follows `same_as` to the encoder that has the vocabulary."""
    chain = [name]
    while (other := encoders[chain[-1]].same_as) in encoders and other not in chain:
        chain.append(str(other))
    entry = entries.get(chain[-1])
    if not isinstance(entry, Coded):
        wanted = encoders[chain[-1]].same_as or chain[-1]
        owners = [owner for owner, found in entries.items() if isinstance(found, Coded)]
        cause = f"no encoder named {wanted} has a vocabulary"
        raise SpecError(cause, suggest(wanted, owners), key=("encoders", name, "same_as"))
    unknown = next((stated for link in chain if (stated := encoders[link].unknown) is not None), entry.unknown)
    return replace(entry, column=encoders[name].column or name, unknown=unknown)


def _with_nulls_for_refusals(tree: Tree) -> Tree:
    """An expression that ends in `require` then gives its model no value, as a vocabulary does for an unknown one."""
    match tree:
        case Call("require", (value, condition, _)):
            return Call("mask", (value, Call("not", (condition,))))
    return tree


def computed_from(entries: Mapping[str, Entry]) -> set[str]:
    """Returns the raw columns that the expressions read."""
    return {name for entry in entries.values() if isinstance(entry, ExpressionEntry) for name in entry.tree.columns()}


def coded_types(entries: Mapping[str, Entry], shown: Callable[[str], TypeHint]) -> dict[str, TypeHint]:
    """Returns the type of each raw column that has a vocabulary. `shown` gives its type in a table or the sample."""
    coded = [entry for entry in entries.values() if isinstance(entry, Coded)]
    return {entry.column: TypeHint(entry.vocabulary.column_type(shown(entry.column))) for entry in reversed(coded)}
