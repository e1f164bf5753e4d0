"""The rows on which models are tried during a build: the user's sample, or else generated ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.facts import with_lengths
from gen_ensemble.codegen.request import Request
from gen_ensemble.codegen.sample import generate
from gen_ensemble.data.cells import IN_SPEC
from gen_ensemble.data.columns import Field
from gen_ensemble.data.contract import Contract
from gen_ensemble.data.source import Source, read_all
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.splitting.requests import number_users
from gen_ensemble.runtime.tensors import Encoded

_ADD_COLUMNS = (
    "A sample holds what clients send, such as the tables' keys. Add those columns to it, or to the `rows` of `export`."
)


@dataclass(frozen=True)
class SampleRows:
    request: Request
    # The user's sample and its columns, if there is one.
    location: str | None
    columns: Collection[str]
    # It raises an error while the graph holds a placeholder, and so cannot be run.
    check_runnable: Callable[[], None]

    def table(self, fields: Sequence[Field], whole: bool = False) -> pa.Table:
        """Returns the sample, or unless `whole` as much of it as a request holds."""
        if not self.location:
            return generate(self.request, fields)
        try:
            return read_all(Source(self.location, fields, IN_SPEC), None if whole else self.request.max_rows)
        except Error as error:
            problems = error.problems
            if any(field.name not in self.columns and field.default is None for field in fields):
                problems = [replace(problem, remedy=f"{problem.remedy}\n{_ADD_COLUMNS}") for problem in problems]
            raise SpecError.of(problems) from error

    def for_live_table(self, fields: list[Field]) -> pa.Table:
        """Returns the sample's columns where it has them, and else generated ones."""
        sampled = [field for field in fields if field.name in self.columns]
        rows = self.table(sampled) if sampled else pa.table({})
        if not len(rows):
            return generate(self.request, fields)
        generated = generate(self.request, [field for field in fields if field not in sampled])
        for name in generated.column_names:
            rows = rows.append_column(name, generated[name].take(np.arange(len(rows)) % len(generated)))
        return rows

    def one_request(self, generated: bool = False, max_rows: int | None = None) -> Tensors:
        """Returns a request with the columns that have been read so far."""
        fields = self._fields()
        rows = (generate(self.request, fields) if generated else self.table(fields))[:max_rows]
        # A request holds one value of a shared column, so the commonest is taken.
        users = number_users(rows, Contract(self.request.max_rows, fields, (), self.request.cohesion))
        rows = rows.filter(users == np.bincount(users, minlength=1).argmax())
        return Encoded(rows, fields).request(0, len(rows))

    def requests(self, max_rows: int, rows_each: int) -> list[Tensors]:
        """Returns several requests. Generated rows are as many as there are known keys."""
        fields = self._fields()
        rows = self.table(fields)[:max_rows] if self.location else generate(self.request, fields, max_rows)
        encoded = Encoded(rows, fields)
        return [encoded.request(start, min(start + rows_each, len(rows))) for start in range(0, len(rows), rows_each)]

    def _fields(self) -> tuple[Field, ...]:
        self.check_runnable()
        return with_lengths(self.request.fields.values(), self.request.graph.facts())
