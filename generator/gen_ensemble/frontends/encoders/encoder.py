"""The spec's `encoders` as a plan's encoder. A workflow beside them gives the columns that they do not."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gen_ensemble.codegen.column import Column, Encoding
from gen_ensemble.codegen.features import BoundEncoder
from gen_ensemble.codegen.request import Request
from gen_ensemble.codegen.resolver import Resolver
from gen_ensemble.codegen.tables.features import emit_expression
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.data.columns import Array, Field, TypeHint
from gen_ensemble.errors import Key, SpecError, listing, located_at
from gen_ensemble.frontends.encoders.codes import emit_codes, encoding_of
from gen_ensemble.frontends.encoders.entries import Coded, Entry, ExpressionEntry
from gen_ensemble.frontends.encoders.vocabulary import Vocabulary
from gen_ensemble.frontends.inputs import Inputs
from gen_ensemble.ir.artifacts import Encoder


@dataclass(frozen=True)
class SpecEncoders:
    entries: Mapping[str, Entry]
    column_types: Inputs
    workflow: Encoder | None

    def __post_init__(self) -> None:
        for name in self.entries:
            if self.workflow and name in self.workflow.outputs:
                remedy = "Remove this encoder, or give it another name and a `column`."
                raise SpecError(f"the workflow gives {name} too", remedy, key=("encoders", name))

    @property
    def outputs(self) -> Collection[str]:
        return [*(self.workflow.outputs if self.workflow else ()), *self.entries]

    @property
    def groups_rows(self) -> bool:
        return bool(self.workflow and self.workflow.groups_rows)

    @property
    def takes_only_requests(self) -> bool:
        return bool(self.workflow and self.workflow.takes_only_requests)

    def bind(self, request: Request, request_tables: JoinedTables) -> EncodedFeatures:
        return EncodedFeatures(self, self.workflow.bind(request, request_tables) if self.workflow else None)

    def coded(self, column: str) -> dict[str, Coded]:
        """Returns the encoders that look this raw column up."""
        entries = self.entries.items()
        return {name: entry for name, entry in entries if isinstance(entry, Coded) and entry.column == column}

    def vocabularies(self, column: str) -> list[Array]:
        found = list(self.workflow.vocabularies(column)) if self.workflow else []
        for entry in self.coded(column).values():
            vocabulary = self._as_sent(entry)
            found.append(vocabulary.keys[vocabulary.codes != entry.unknown])
        return found

    def item_encoding(self, item: str, key: Key) -> Encoding | None:
        coded = self.coded(item)
        if not coded:
            return self.workflow.item_encoding(item, key) if self.workflow else None
        if item not in coded and len(coded) > 1:
            cause = f"{item} has the vocabularies {listing(coded)}, and any could be the model's"
            raise SpecError(cause, f"Name the one that numbers the items {item}.", key=key)
        entry = coded.get(item) or next(iter(coded.values()))
        vocabulary = self._as_sent(entry)
        if not vocabulary.is_consecutive:
            code = vocabulary.codes[np.flatnonzero(np.diff(vocabulary.codes) != 1)[0]]
            cause = f"the codes of {item} skip or repeat a number after {code}, so they cannot be turned into items"
            raise SpecError(cause, "Give each number from the first code to the last one value.", key=key)
        return encoding_of(entry, vocabulary)

    def _as_sent(self, entry: Coded) -> Vocabulary:
        return entry.vocabulary.for_column(entry.column, self.column_types.describe(entry.column, TypeHint()).type)


class EncodedFeatures:
    """The encoders' outputs in one graph. Only those that something asks for are compiled."""

    def __init__(self, encoders: SpecEncoders, workflow: BoundEncoder | None) -> None:
        self._encoders = encoders
        self._workflow = workflow
        self._served: set[str] = set()
        self.outputs = encoders.outputs
        self.groups_rows = encoders.groups_rows
        self.lets_raw_columns_pass = workflow is None

    def column(self, name: str, wanted: TypeHint, key: Key, raw: Resolver) -> Column:
        entry = self._encoders.entries.get(name)
        if entry is None:
            assert self._workflow
            return self._workflow.column(name, wanted, key, raw)
        self._served.add(name)
        if isinstance(entry, ExpressionEntry):
            return raw.broadcast(self._computed(name, entry, raw))
        with located_at(("encoders", name)):
            column = raw.column(entry.column, TypeHint(is_list=wanted.is_list))
            return raw.broadcast(emit_codes(name, entry, column, raw))

    def _computed(self, name: str, entry: ExpressionEntry, raw: Resolver) -> Column:
        def read(column: str) -> Column:
            # Any other name that no artifact tells of is more likely misspelt than a number.
            return raw.column(column, TypeHint(fallback="float64" if column == entry.column else None))

        types = self._encoders.column_types
        reads = entry.tree.columns([entry.column, *types.names, *types.stored])
        return emit_expression(entry.tree, reads, ("encoders", name), read, raw)

    def _coded(self) -> dict[str, Coded]:
        return {name: entry for name, entry in self._encoders.entries.items() if isinstance(entry, Coded)}

    @property
    def cardinalities(self) -> dict[str, int]:
        sizes = {name: entry.size for name, entry in self._coded().items()}
        return {**(self._workflow.cardinalities if self._workflow else {}), **sizes}

    def encoding(self, item: str, key: Key) -> Encoding | None:
        if self._workflow and not self._encoders.coded(item):
            return self._workflow.encoding(item, key)
        return self._encoders.item_encoding(item, key)

    def check(self) -> None:
        if self._workflow:
            self._workflow.check()

    @property
    def assumptions(self) -> Sequence[str]:
        notes = list(self._workflow.assumptions) if self._workflow else []
        for name, entry in self._coded().items():
            sharing = entry.vocabulary.values.take(np.flatnonzero(entry.vocabulary.codes == entry.unknown))
            if len(sharing) and name in self._served:
                notes.append(
                    f"An unknown {entry.column} gets the code {entry.unknown}, and so is taken for "
                    f"{sharing[0].as_py()!r}. If that is a real value, check `first` and `unknown` of encoders.{name}."
                )
        return notes

    @property
    def differences(self) -> Mapping[str, list[str]]:
        return self._workflow.differences if self._workflow else {}

    @property
    def excused(self) -> Sequence[str]:
        return self._workflow.excused if self._workflow else ()

    def serving_notes(self, image: str, sent: Sequence[Field]) -> Sequence[str]:
        notes = list(self._workflow.serving_notes(image, sent)) if self._workflow else []
        # A vocabulary that no model reads may still turn codes back into items.
        unread = [name for name, entry in self._encoders.entries.items() if isinstance(entry, ExpressionEntry)]
        if unread := [name for name in unread if name not in self._served]:
            notes.append(f"No model reads the encoders {listing(unread)}.")
        return notes

    def summary(self, read_columns: Collection[str]) -> dict[str, Any]:
        summary = self._workflow.summary(read_columns) if self._workflow else {}
        sizes = {name: entry.size for name, entry in self._coded().items() if name in self._served}
        pruned = [name for name in self._encoders.entries if name not in self._served]
        return summary | {
            "vocabularies": summary.get("vocabularies", {}) | sizes,
            "pruned_outputs": [*summary.get("pruned_outputs", ()), *pruned],
        }
