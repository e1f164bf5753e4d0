"""What a value means for clients. Front ends note these on the graph, and the contract follows from the live ones.

Columns go by their raw names. None is a computed one. Only those that the request carries can be traced.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from gen_ensemble.data.columns import Field
from gen_ensemble.data.contract import BatchingConstraints

Names = tuple[str | None, ...]


@dataclass(frozen=True)
class Grouped:
    """Rows that agree in the keys make one row."""

    keys: Names
    sorted_by: Names
    of_groups: bool


@dataclass(frozen=True)
class Lagged:
    """A row reads the one at this distance, if they agree in the partition's columns."""

    distance: int
    partition: Names
    after_dropping: bool


@dataclass(frozen=True)
class Shared:
    """All the rows of a request must agree in these columns."""

    columns: Names


@dataclass(frozen=True)
class Limited:
    """A request has at most so many results."""

    most: int


@dataclass(frozen=True)
class Length:
    """Each list of this column holds just so many values."""

    column: str
    length: int


def one_at_a_time(facts: Iterable[object]) -> bool:
    """Whether a model takes one user, or one item, for each call."""
    return any(isinstance(fact, Shared) and fact.columns for fact in facts)


def cohesion(facts: Iterable[object], sent: Collection[str]) -> BatchingConstraints:
    def traced(names: Names) -> tuple[str, ...]:
        return tuple(name for name in names if name and name in sent)

    facts = list(facts)
    most = min((fact.most for fact in facts if isinstance(fact, Limited)), default=0)
    known = BatchingConstraints(max_results=most)
    for fact in facts:
        match fact:
            case Grouped(keys, _, of_groups):
                untraceable = traced(keys) != keys or of_groups or known.grouped_by not in ((), traced(keys))
                known = replace(known, grouped_by=traced(keys), indivisible=known.indivisible or untraceable)
            case Lagged(distance, partition, after_dropping):
                common = tuple(key for key in traced(partition) if not known.reach or key in known.partitioned_by)
                # Lags may be chained, so they add up.
                known = replace(known, reach=known.reach + distance, partitioned_by=common)
                known = replace(known, indivisible=known.indivisible or after_dropping)
            case Shared(columns):
                if most == 1:  # one result's rows have nothing to disagree with
                    columns = traced(columns)
                shared = tuple(dict.fromkeys([*known.shared, *traced(columns)]))
                known = replace(known, shared=shared, indivisible=known.indivisible or traced(columns) != columns)
    return known


def ordered_by(facts: Iterable[object], sent: Collection[str]) -> tuple[str, ...] | None:
    """The columns that put a group's rows in order."""
    last = [(), *(fact.sorted_by for fact in facts if isinstance(fact, Grouped))][-1]
    return tuple(map(str, last)) if all(name in sent for name in last) else None


def with_lengths(fields: Iterable[Field], facts: Sequence[object]) -> tuple[Field, ...]:
    lengths = {fact.column: fact.length for fact in facts if isinstance(fact, Length)}
    return tuple(replace(field, length=lengths.get(field.name)) for field in fields)
