"""Tries a model on extreme but valid inputs, which a sample rarely holds.

These are the largest and the reserved ids, and empty and long lists. Trying them finds a list that crashes the model,
or a conversion that answers otherwise, during the build instead of on a server.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from gen_ensemble.codegen.model_interface import InputOrigins
from gen_ensemble.errors import Error, listing
from gen_ensemble.models.id_checks import largest_ids
from gen_ensemble.models.id_probe import with_ids
from gen_ensemble.models.lists import Fit
from gen_ensemble.models.probe import Trial
from gen_ensemble.models.signature import Tensors
from gen_ensemble.models.worker import Failed, ModelCrashed

_MANY_ROWS = 67
# The length at which a list that has no limit is tried.
_LONG_LIST = 40
# NVTabular uses these ids for padding, nulls and unknown values, in an order that depends on its version.
_RESERVED_IDS = (0, 1, 2)


def _variable_lists(trial: Trial) -> dict[str, list[Fit]]:
    """Return the fits of each column whose lists vary in length."""
    fits_by_column = defaultdict(list)
    for binding in trial.bindings:
        for name, fit in binding.fits.items():
            fits_by_column[name].append(fit)
    return {
        name: fits
        for name, fits in fits_by_column.items()
        if not trial.columns[name].padded and all(fit.form != "vector" for fit in fits)
    }


def _with_lengths(trial: Trial, names: Iterable[str], *lengths: int) -> Trial:
    """Return the trial with these columns' rows cycling through `lengths`, so that they stay as long as each other."""
    row_lengths = np.resize(lengths, trial.sample.rows).tolist()
    return trial.with_cells({name: trial.sample.cells[name].resized(row_lengths) for name in names})


def _refitted(trial: Trial, names: Iterable[str], change: Callable[[Fit], Fit]) -> Trial:
    names = set(names)
    bindings = [
        replace(binding, fits={name: change(fit) if name in names else fit for name, fit in binding.fits.items()})
        for binding in trial.bindings
    ]
    return replace(trial, bindings=bindings)


def _accepts_lengths(trial: Trial, names: Iterable[str], *lengths: int) -> bool:
    """Return whether lists of these lengths are harmless: the model takes them, or they are refused before it."""
    with contextlib.suppress(Error):
        return trial.works(_with_lengths(trial, names, *lengths).inputs(trial.rows))
    return True


def find_vectors(trial: Trial) -> Trial:
    """Return the trial with a float list marked as a vector if the model takes it only in the sample's length."""
    open_lists = [name for name, fits in _variable_lists(trial).items() if all(fit == Fit() for fit in fits)]
    lengths = {name: np.unique(np.diff(np.asarray(trial.sample.cells[name].offsets))) for name in open_lists}
    for name in _supplied(trial).intersection(open_lists):  # An unknown key's empty list tells of no length.
        lengths[name] = lengths[name][1:] if lengths[name][0] == 0 < lengths[name][-1] else lengths[name]
    for name in open_lists:
        column = trial.columns[name]
        length = int(lengths[name][-1])
        if column.dtype.kind != "f" or column.of_events or len(lengths[name]) > 1:
            continue
        # Sequences that go together can only grow together.
        alike = [other for other in open_lists if lengths[other][-1] == length]
        if not _accepts_lengths(trial, alike, length + 1) and not _accepts_lengths(trial, [name], length + 1):
            trial = _refitted(trial, [name], lambda fit, length=length: replace(fit, width=length, form="vector"))  # type: ignore[misc]
    return trial


def require_stored_vectors(trial: Trial, origins: InputOrigins) -> Trial:
    """Return the trial with a table's vectors marked as never empty, since padding would make zeros of a missing one.

    A list is left alone if the model is told its length, or the spec says how to cut it or what to pad it with.
    """
    described = {name for binding in trial.bindings if binding.part for name in binding.columns}
    vectors = [
        name
        for name, fits in _variable_lists(trial).items()
        if name not in described
        and all(fit.truncate is None and fit.pad_value is None for fit in fits)
        and origins.holds_vectors(trial.columns[name])
    ]
    return _refitted(trial, vectors, lambda fit: replace(fit, may_be_empty=False))


def _supplied(trial: Trial) -> set[str]:
    return {name for binding in trial.bindings for name in binding.supplied}


def _gives_nan_when_empty(trial: Trial, names: list[str]) -> bool:
    """Return whether an output that is usually finite becomes NaN or infinite when these lists are empty."""
    with contextlib.suppress(Error, Failed):
        with_empty_rows = _with_lengths(trial, names, 0, 1)
        usual = trial.run(trial.rows)
        emptied = with_empty_rows.run(trial.rows)
        floats = [name for name, array in usual.items() if array.dtype.kind == "f" and np.isfinite(array).all()]
        return not all(np.isfinite(emptied[name]).all() for name in floats)
    return False


def _crashes(trial: Trial, names: list[str], *lengths: int) -> bool:
    """Return whether lists of these lengths crash the model's library, in several rows or in one."""
    resized = _with_lengths(trial, names, *lengths)
    for rows in (trial.rows, [0]):
        try:
            resized.run(rows)
        except ModelCrashed:
            return True
        except (Error, Failed):
            continue
    return False


def _fails_when_empty(trial: Trial, names: list[str]) -> bool:
    """Return whether the model fails when these lists are empty.

    Some models fail only if every row's list is empty, and otherwise answer with NaN. That counts as failing too.
    """
    if not _accepts_lengths(trial, names, 0, 1) or _crashes(trial, names, 0):
        return True
    return not _accepts_lengths(trial, names, 0) and _gives_nan_when_empty(trial, names)


def may_be_empty(trial: Trial) -> list[str]:
    """Return the lists that a request can leave empty."""
    lists = _variable_lists(trial)
    return [name for name, fits in lists.items() if fits[0].may_be_empty and not trial.columns[name].of_events]


def refuse_empty(trial: Trial, names: list[str]) -> tuple[Trial, list[str]]:
    """Keep these lists from the model when they are empty. Also return a note on those that a client sends."""
    sent = [name for name in names if name not in _supplied(trial)]
    notes = [f"The model fails on an empty {listing(sent)}, so such a request is refused."] if sent else []
    return _refitted(trial, names, lambda fit: replace(fit, may_be_empty=False)), notes


def guard_empty_lists(trial: Trial) -> tuple[Trial, list[str]]:
    """Make an empty list a bad request if it would fail the model, and with it the other requests of its batch.

    Return the changed trial, and notes for the user.
    """
    names = may_be_empty(trial)
    if not names:
        return trial, []
    one_element = _with_lengths(trial, names, 1)
    if _accepts_lengths(trial, names, 1) and _fails_when_empty(one_element, names):
        return refuse_empty(trial, [name for name in names if _fails_when_empty(one_element, [name])] or names)
    # One list may crash the model only beside the elements of another.
    if crashing := [name for name in names if _crashes(trial, [name], 0)]:
        return refuse_empty(trial, crashing)
    if _gives_nan_when_empty(one_element, names):
        return trial, [f"The model answers with NaN or infinity for an empty {listing(names)}."]
    return trial, []


def boundary_inputs(trial: Trial) -> Iterator[Tensors]:
    """Yield extreme inputs that a valid request can cause. The model may not take them all."""
    largest = largest_ids(trial)
    lists = _variable_lists(trial)
    variants = []
    if largest:
        for reserved in _RESERVED_IDS:
            variants.append(with_ids(trial, {name: min(reserved, bound) for name, bound in largest.items()}))
        variants.append(with_ids(trial, largest))
    if lists:
        fits = [fit for column_fits in lists.values() for fit in column_fits]
        limits = [fit.width for fit in fits if fit.width and not fit.truncate]
        limits += [longest for name in lists if (longest := trial.columns[name].longest)]
        long = min(limits) if limits else max(fit.width or _LONG_LIST for fit in fits) + 3
        variants += [_with_lengths(trial, lists, *lengths) for lengths in ([0], [0, 1, long], [long, 1], [long])]
    for variant in variants:
        with contextlib.suppress(Error):
            yield variant.inputs(trial.rows[:3])
    yield trial.inputs(np.resize(trial.rows, _MANY_ROWS).tolist())
