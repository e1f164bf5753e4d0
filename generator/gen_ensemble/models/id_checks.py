"""Holds the ids that can reach a model against its embedding tables.

A table that is too small then fails the build, and an id that the model would take for another never reaches it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gen_ensemble.codegen.codes import final_values
from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.model_interface import InputOrigins
from gen_ensemble.errors import Problems, SpecError, listing
from gen_ensemble.models.id_probe import BEYOND_TABLES, IdProbe, first_refused, with_ids
from gen_ensemble.models.probe import Trial


def largest_ids(trial: Trial) -> dict[str, int]:
    """Return the largest id that the workflow can really give in each column. A saved cardinality may count more."""
    largest = {}
    for name, column in trial.columns.items():
        if name in trial.bounds:
            encoding = column.encoding
            bound = trial.bounds[name]
            largest[name] = min(bound, encoding.first + len(encoding.keys) - 1) if encoding else bound
    return largest


def with_small_ids(trial: Trial) -> Trial:
    """Return the trial with the id 1 everywhere. Any table has it, so one column's ids can then be tried at a time."""
    return with_ids(trial, dict.fromkeys(largest_ids(trial), 1))


def check_vocabularies(trial: Trial) -> list[str]:
    """Refuse a model whose embedding table is smaller than its vocabulary, and return a note if one is larger.

    A table's size shows in the first id that the model fails on.
    """
    problems = Problems()
    larger_tables = []
    for name, largest in largest_ids(trial).items():
        probe = IdProbe.of(trial, [name])
        size = trial.bounds[name] + 1
        if probe is None:
            continue
        if unknown := trial.columns[name].negative_unknown:
            with problems.gather():
                _check_negative_unknown(probe, name, unknown, largest)
        if not probe.accepts(largest):
            problems.add(
                SpecError(
                    f"{name} is encoded with ids up to {largest}, but the model fails from "
                    f"{first_refused(probe.accepts, 1, largest)} on, where its embedding table ends",
                    "The model was trained with another vocabulary, or this column feeds the wrong input.",
                    key=("model", "path"),
                )
            )
        elif probe.accepts(size) and not probe.accepts(huge_id := 16 * size + 1024):
            larger_tables.append(f"{name} has {size:,} ids and {first_refused(probe.accepts, size, huge_id):,} rows")
    problems.raise_any()
    if not larger_tables:
        return []
    return [f"Embedding tables are larger than their vocabularies, as after another fit: {listing(larger_tables, 6)}."]


def _check_negative_unknown(probe: IdProbe, name: str, unknown: int, largest: int) -> None:
    """Counting from the end is right only where it leads to a spare row that follows the known values' rows."""
    if not probe.accepts(unknown):
        effect = "fails on"
    elif (alias := probe.alias(unknown)) not in (None, largest + 1):
        effect = f"counts from the end of its table, and takes for the code {alias}"
    else:
        return
    raise SpecError(
        f"an unknown value of {name} gets the code {unknown}, which the model {effect}",
        "Set `unknown` to the row of the embedding table that training kept for unknown values, or else remove it.",
        key=("encoders", name, "unknown"),
    )


def find_valid_ids(trial: Trial, origins: InputOrigins) -> Trial:
    """Return the trial with the range of each raw id that may be unknown, where the model looks it up in a table."""
    fed = trial.inputs(trial.rows)
    bindings = []
    for binding in trial.bindings:
        is_wide_integer = fed[binding.name].dtype.kind == "i" and fed[binding.name].itemsize >= 4
        raw_ids = [
            name
            for name, column in binding.columns.items()
            if is_wide_integer and column.dtype.kind in "iu" and origins.may_be_unknown(column)
        ]
        valid_ids = {name: valid for name in raw_ids if (valid := _valid_ids(trial, name))}
        bindings.append(replace(binding, valid_ids=valid_ids))
    return replace(trial, bindings=bindings)


def _valid_ids(trial: Trial, name: str) -> range | None:
    probe = IdProbe.of(trial, [name])
    if probe is None or probe.end is None or not probe.accepts(0):
        return None
    return range(-BEYOND_TABLES if probe.start is None else probe.start, probe.end)


def guard_negative_ids(trial: Trial) -> Trial:
    """Return the trial with a lowest id for each column that the model would count from the end of a table."""
    names = [
        name
        for binding in trial.bindings
        for name, column in binding.columns.items()
        if binding.holds_elements and binding.options.value is None and name not in binding.valid_ids
        if column.dtype.kind in "if" and (column.codes is None or is_shifted_below_zero(column))
    ]
    lowest_ids = dict(_lowest_ids(trial, list(dict.fromkeys(names))))
    return replace(trial, bindings=[replace(binding, lowest_ids=lowest_ids) for binding in trial.bindings])


def _lowest_ids(trial: Trial, names: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Few of a wide model's columns are ids, so they are tried in halves rather than one by one."""
    probe = IdProbe.of(trial, names) if names else None
    if len(names) > 1 and (probe is None or not probe.accepts(-BEYOND_TABLES)):
        middle = len(names) // 2
        yield from _lowest_ids(trial, names[:middle])
        yield from _lowest_ids(trial, names[middle:])
    elif len(names) == 1 and probe and probe.start is not None and probe.counts_from_the_end:
        yield names[0], probe.start


def is_shifted_below_zero(column: Column) -> bool:
    """Return whether a shift takes the code of a null or of an unknown value below zero."""
    values = final_values(column.codes) if column.codes and column.codes.changes else None
    return values is not None and bool(values[1:].min(initial=0) < 0)
