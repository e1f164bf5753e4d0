"""Tries a model at the edges of what its columns can hold, which a sample rarely reaches."""

from __future__ import annotations

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from gen_ensemble.errors import Error, Problems, SpecError, listing
from gen_ensemble.models.lists import Fit
from gen_ensemble.models.probe import Trial
from gen_ensemble.models.signature import Tensors
from gen_ensemble.models.worker import Crashed, Failed

_MANY_ROWS = 67
# For a list that nothing limits.
_LONG = 40
# Padding, null and unknown, in one layout or another.
_RESERVED = (0, 1, 2)


def _largest_ids(trial: Trial) -> dict[str, int]:
    """That the workflow can really give. A saved cardinality may count more."""
    largest = {}
    for name, column in trial.columns.items():
        if name in trial.bounds:
            encoding, bound = column.encoding, trial.bounds[name]
            largest[name] = min(bound, encoding.first + len(encoding.keys) - 1) if encoding else bound
    return largest


def _with_ids(trial: Trial, ids: Mapping[str, int]) -> Trial:
    cells = trial.sample.cells
    return trial.with_cells(
        {name: replace(cells[name], values=np.full_like(cells[name].values, one)) for name, one in ids.items()}
    )


def with_small_ids(trial: Trial) -> Trial:
    """Such as any table has, so that one column's ids can be tried at a time."""
    return _with_ids(trial, dict.fromkeys(_largest_ids(trial), 1))


def _taker(trial: Trial, name: str) -> Callable[[int], bool] | None:
    """Tells whether the model takes an id in this column. None if the column reaches it with no element."""
    ones, twos = (_with_ids(trial, {name: one}).inputs(trial.rows) for one in (1, 2))
    cells = {key: array != twos[key] for key, array in ones.items() if array.dtype.kind in "iuf"}
    cells = {key: mask for key, mask in cells.items() if mask.any()}

    def takes(one: int) -> bool:
        changed = {key: np.where(mask, one, ones[key]).astype(ones[key].dtype) for key, mask in cells.items()}
        return trial.works(ones | changed)

    return takes if cells and takes(1) else None


def check_vocabularies(trial: Trial) -> list[str]:
    """A table's size shows in the first id that the model fails on. Returns notes for the user."""
    problems, larger = Problems(), []
    for name, largest in _largest_ids(trial).items():
        takes, size = _taker(trial, name), trial.bounds[name] + 1
        if takes is None:
            continue
        if not takes(largest):
            problems.add(
                SpecError(
                    f"the workflow gives {name} ids up to {largest}, but the model fails from "
                    f"{_first_refused(takes, 1, largest)} on, where its embedding table ends",
                    "The model was trained with another workflow, or this column feeds the wrong input.",
                    key=("model", "path"),
                )
            )
        elif takes(size) and not takes(far := 16 * size + 1024):
            larger.append(f"{name} has {size:,} ids and {_first_refused(takes, size, far):,} rows")
    problems.raise_any()
    if not larger:
        return []
    return [f"Embedding tables are larger than their vocabularies, as after another fit: {listing(larger, 6)}."]


def _first_refused(takes: Callable[[int], bool], low: int, high: int) -> int:
    return low + bisect.bisect_left(range(low, high), True, key=lambda one: not takes(one))


def _lists(trial: Trial) -> dict[str, list[Fit]]:
    """The columns whose lists vary in length."""
    found = defaultdict(list)
    for one in trial.bindings:
        for name, fit in one.fits.items():
            found[name].append(fit)
    return {
        name: fits
        for name, fits in found.items()
        if not trial.columns[name].padded and all(fit.form != "vector" for fit in fits)
    }


def _with_lengths(trial: Trial, names: Iterable[str], *lengths: int) -> Trial:
    """Lists that go together stay as long as each other."""
    each = np.resize(lengths, trial.sample.rows).tolist()
    return trial.with_cells({name: trial.sample.cells[name].resized(each) for name in names})


def _refitted(trial: Trial, names: Iterable[str], change: Callable[[Fit], Fit]) -> Trial:
    names = set(names)
    bindings = [
        replace(one, fits={name: change(fit) if name in names else fit for name, fit in one.fits.items()})
        for one in trial.bindings
    ]
    return replace(trial, bindings=bindings)


def _takes_lengths(trial: Trial, names: Iterable[str], *lengths: int) -> bool:
    """Also true where the request would be refused before it reached the model."""
    with contextlib.suppress(Error):
        return trial.works(_with_lengths(trial, names, *lengths).inputs(trial.rows))
    return True


def find_vectors(trial: Trial) -> Trial:
    """A list of floats that the model takes in the sample's length alone is a vector."""
    open_lists = [name for name, fits in _lists(trial).items() if all(fit == Fit() for fit in fits)]
    lengths = {name: np.unique(np.diff(np.asarray(trial.sample.cells[name].offsets))) for name in open_lists}
    for name in open_lists:
        column, length = trial.columns[name], int(lengths[name][-1])
        if column.dtype.kind != "f" or column.of_events or len(lengths[name]) > 1:
            continue
        # Sequences that go together can only grow together.
        alike = [other for other in open_lists if lengths[other][-1] == length]
        if not _takes_lengths(trial, alike, length + 1) and not _takes_lengths(trial, [name], length + 1):
            trial = _refitted(trial, [name], lambda fit, length=length: replace(fit, width=length, form="vector"))  # type: ignore[misc]
    return trial


def _spoilt_when_empty(trial: Trial, names: list[str]) -> bool:
    with contextlib.suppress(Error, Failed):
        usual, emptied = (one.run(trial.rows) for one in (trial, _with_lengths(trial, names, 0, 1)))
        floats = [name for name, array in usual.items() if array.dtype.kind == "f" and np.isfinite(array).all()]
        return not all(np.isfinite(emptied[name]).all() for name in floats)
    return False


def _crashes(trial: Trial, names: list[str], *lengths: int) -> bool:
    """Return whether lists of these lengths crash the model's library, in several rows or in one."""
    resized = _with_lengths(trial, names, *lengths)
    for rows in (trial.rows, [0]):
        try:
            resized.run(rows)
        except Crashed:
            return True
        except (Error, Failed):
            continue
    return False


def _fails_when_empty(trial: Trial, names: list[str]) -> bool:
    """Some models fail only if every list is empty, and otherwise answer with NaN."""
    if not _takes_lengths(trial, names, 0, 1) or _crashes(trial, names, 0):
        return True
    return not _takes_lengths(trial, names, 0) and _spoilt_when_empty(trial, names)


def may_be_empty(trial: Trial) -> list[str]:
    """Return the lists that a request can leave empty."""
    lists = _lists(trial)
    return [name for name, fits in lists.items() if fits[0].may_be_empty and not trial.columns[name].of_events]


def refuse_empty(trial: Trial, names: list[str]) -> tuple[Trial, list[str]]:
    """Make it a bad request to leave one of these lists empty. Also return a note for the user."""
    note = f"The model fails on an empty {listing(names)}, so such a request is refused."
    return _refitted(trial, names, lambda fit: replace(fit, may_be_empty=False)), [note]


def guard_empty_lists(trial: Trial) -> tuple[Trial, list[str]]:
    """A list that would fail the model, and with it the other requests of its batch, becomes a bad request."""
    names = may_be_empty(trial)
    if not names:
        return trial, []
    ones = _with_lengths(trial, names, 1)
    if _takes_lengths(trial, names, 1) and _fails_when_empty(ones, names):
        return refuse_empty(trial, [name for name in names if _fails_when_empty(ones, [name])] or names)
    # One list may crash the model only beside the elements of another.
    if crashing := [name for name in names if _crashes(trial, [name], 0)]:
        return refuse_empty(trial, crashing)
    if _spoilt_when_empty(ones, names):
        return trial, [f"The model answers with NaN or infinity for an empty {listing(names)}."]
    return trial, []


def edge_inputs(trial: Trial) -> Iterator[Tensors]:
    """Valid inputs, though the model may not take them all."""
    largest, lists = _largest_ids(trial), _lists(trial)
    variants = [_with_ids(trial, {name: min(one, top) for name, top in largest.items()}) for one in _RESERVED]
    variants = [*variants, _with_ids(trial, largest)] if largest else []
    if lists:
        fits = [fit for own in lists.values() for fit in own]
        limits = [fit.width for fit in fits if fit.width and not fit.truncate]
        limits += [longest for name in lists if (longest := trial.columns[name].longest)]
        long = min(limits) if limits else max(fit.width or _LONG for fit in fits) + 3
        variants += [_with_lengths(trial, lists, *lengths) for lengths in ([0], [0, 1, long], [long, 1], [long])]
    for variant in variants:
        with contextlib.suppress(Error):
            yield variant.inputs(trial.rows[:3])
    yield trial.inputs(np.resize(trial.rows, _MANY_ROWS).tolist())
