"""A table whose rows are read from a feature store for each request."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.evaluate import Stub
from gen_ensemble.codegen.graph import Graph, StepCall
from gen_ensemble.codegen.tables.reading import row_of_nulls
from gen_ensemble.data.columns import BOOL, INT32, INT64, Field, default_marker, is_nan, storage
from gen_ensemble.errors import SpecError
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.repository.steps import Step, Tensor
from gen_ensemble.runtime.bundle import runner_files
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.runners import LIVE, RUNNER_PARAMETER
from gen_ensemble.runtime.runners.feast_runner import SETTINGS
from gen_ensemble.runtime.tensors import Encoded


class LiveTable:
    def __init__(
        self,
        source: TableSource,
        find_keys: Callable[[], Sequence[Column]],
        examples: Callable[[list[Field]], pa.Table],
        graph: Graph,
        place: str,
    ) -> None:
        """`examples` stand in for the store's rows, so that a build neither needs one nor depends on what it holds.

        `place` is empty where it is read for the request's rows, and else marks its step and tensors.
        """
        assert source.store
        self.name = source.name
        self.store = source.store
        self.source = source
        self.key_name = " and ".join(source.reads)
        self.graph = graph
        self.place = place
        self._refuses = source.refuses_unknown_keys
        self._find_keys = find_keys
        self._examples = examples
        # The columns that have been asked for, as they travel.
        self.fields: dict[str, Field] = {}
        self._columns: dict[str, Column] = {}

    @property
    def step_name(self) -> str:
        return f"{self.store.step_name}_{self.place}" if self.place else self.store.step_name

    @property
    def inputs(self) -> list[str]:
        """Its step's names for each key column and its nulls, in turn. That step may hold other tables too."""
        numbers = range(len(self.source.keys))
        return [f"{self.step_name}:{part}{number or ''}" for number in numbers for part in ("keys", "null")]

    @functools.cached_property
    def keys(self) -> list[Column]:
        return list(map(self._as_sent_to_store, self.source.reads, self._find_keys()))

    def _as_sent_to_store(self, name: str, key: Column) -> Column:
        if key.offsets or key.inner != (1,) or key.timestamp or key.dtype.kind not in "iuOf":
            cause = f"{name} must be one integer or text for each row, to be a key of Feast's"
            remedy = "Only a packaged table can be looked up `by` a list." if key.offsets else ""
            raise SpecError(cause, remedy, key=("tables", self.name, "by" if self.source.by else "key"))
        if key.dtype.kind != "f":
            return key
        # pandas makes floats of ids that have nulls.
        whole = key.values.replace(key.values.is_nan(), 0)
        return key.computed(whole.cast(INT64), key.values.is_nan() | ~whole.cast(INT64).cast(whole.dtype).equals(whole))

    @functools.cached_property
    def _call(self) -> StepCall:
        keys = self.keys
        call = self.graph.call(f"live {self.name} {self.place}".strip(), self._step)
        self.graph.annotate(Stub(call.node.name, self.stand_in))
        for key, values, nulls in zip(keys, self.inputs[::2], self.inputs[1::2], strict=True):
            null = key.null or self.graph.constant([False]).op("Expand", key.rows.count.append([1]))
            call.feed(values, key.values, [-1, 1])
            call.feed(nulls, null, [-1, 1])
        return call

    def _tensors(self, field: Field) -> list[str]:
        return [f"{self.place}:{name}" if self.place else name for name in field.tensors()]

    def own(self, field: Field) -> Column:
        """Over its key's rows."""
        if field.name not in self._columns:
            # Any column may be null, for which only some types have a marker.
            wire = (
                field.type
                if default_marker(field.dtype) is not None
                else "int32"
                if field.dtype.itemsize < 4
                else "int64"
            )
            self.fields[field.name] = sent = Field(field.name, wire, field.is_list, default_marker(storage(wire)))
            names = self._tensors(sent)
            values = self._call.result(names[0], sent.dtype, [-1] if field.is_list else [-1, 1])
            offsets = self._call.result(names[1], INT32, [-1]).cast(INT64) if field.is_list else None
            null = None if sent.dtype.kind == "f" or sent.null is None else values.equals(sent.null)
            values = values.cast(BOOL) if field.dtype == BOOL else values
            self._columns[field.name] = Column(
                values, self.keys[0].rows, offsets, null, timestamp=wire == "timestamp", source=field.name
            )
        return self._columns[field.name]

    def needed(self) -> list[Field]:
        """Those that the finished graph reads."""
        if not self.fields:
            return []
        read, results = {name for node in self.graph.live_nodes() for name in node.input}, self._call.outputs
        return [field for field in self.fields.values() if any(results[name] in read for name in self._tensors(field))]

    def stand_in(self, inputs: Tensors) -> Tensors:
        fields, count = list(self.fields.values()), len(inputs[self.inputs[0]])
        rows = self._examples(fields)
        return self._encoded(rows.take(np.arange(count) % len(rows)), fields)

    def for_unknown_keys(self, inputs: Tensors) -> Tensors:
        """What the store would give if it had none of the keys."""
        fields, count = list(self.fields.values()), len(inputs[self.inputs[0]])
        return self._encoded(pa.table(row_of_nulls(fields)).take(np.zeros(count, INT64)), fields)

    def results(self, rows: pa.Table) -> Tensors:
        """By their names in the graph, if the store held these."""
        return {self._call.outputs[own]: array for own, array in self._encoded(rows, self.needed()).items()}

    def _encoded(self, rows: pa.Table, fields: list[Field]) -> Tensors:
        tensors = Encoded(rows, fields).request(0, len(rows))
        return {
            own: tensors[name]
            for field in fields
            for own, name in zip(self._tensors(field), field.tensors(), strict=True)
        }

    def _step(self) -> Step:
        store, fields, value = self.store, self.needed(), self.graph.value
        stored = dict.fromkeys(self.source.stored_name(field.name) for field in fields)
        asked: dict[str, object] = (
            {"feature_service": store.service}
            if store.service
            else {"features": [store.references[name] for name in stored]}
        )
        if store.full_names:
            asked["full_feature_names"] = True
        settings = {
            "table": self.name,
            "key": self.key_name,
            "inputs": self.inputs,
            "refuses": self._refuses,
            "url": store.url,
            "entity": store.entities,
            "asked": asked,
            "timeout_ms": store.timeout_ms,
            "columns": [self._described(field) for field in fields],
        }
        given = {own: self._call.outputs[own] for field in fields for own in self._tensors(field)}
        inputs, outputs = (
            tuple(Tensor(own, value(shared).dtype, value(shared).shape) for own, shared in side.items())
            for side in (self._call.inputs, given)
        )
        files = {**runner_files(LIVE), self.step_name + SETTINGS: json.dumps(settings, indent=2).encode()}
        parameters = {RUNNER_PARAMETER: LIVE}
        return Step(
            self.step_name,
            "python",
            inputs,
            outputs,
            files,
            instances=store.instances,
            parameters=parameters,
            role="live",
        )

    def max_age(self, column: str) -> int | None:
        return self.store.max_ages.get(self.source.stored_name(column))

    def _described(self, field: Field) -> dict[str, object]:
        whole = field.dtype.kind == "i"
        return {
            "name": self.source.stored_name(field.name),
            "type": field.type,
            "dtype": field.dtype.name,
            "is_list": field.is_list,
            "tensors": self._tensors(field),
            "max_age": self.max_age(field.name),
            "null": None if is_nan(field.null) else field.null,
            # The least of the type is its marker.
            **({"least": int(np.iinfo(field.dtype).min) + 1, "most": int(np.iinfo(field.dtype).max)} if whole else {}),
        }
