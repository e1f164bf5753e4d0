"""Records a live model's answers to batches of several sizes, which a saved file must then reproduce."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error, listing
from gen_ensemble.models.signature import Checks, Tensors
from gen_ensemble.models.worker import Failed

# This many rows are also tried one at a time, besides those with the shortest and the longest lists.
_LONE_ROWS = 8


@dataclass(frozen=True)
class Batch:
    """The flattened inputs of some rows."""

    arrays: Tensors
    rows: int

    def take(self, chosen: Sequence[int]) -> Tensors:
        """Return the inputs of some of the rows. A tensor that has no axis for them is kept whole."""
        taken = {name: array[list(chosen)] if self._has_rows(name) else array for name, array in self.arrays.items()}
        for name, (divider, offsets) in self.flat_lists().items():
            taken[name] = np.concatenate([self.arrays[name][offsets[row] : offsets[row + 1]] for row in chosen])
            lengths = np.diff(offsets)[list(chosen)]
            own = self.arrays[divider]
            if not _are_lengths(divider, own, offsets):
                new_offsets = np.cumsum([0, *lengths]).astype(own.dtype)
                taken[divider] = new_offsets[:-1] if len(own) == self.rows else new_offsets
        return taken

    def _has_rows(self, name: str) -> bool:
        return self.arrays[name].shape[:1] == (self.rows,) and not name.endswith("__values")

    def flat_lists(self) -> dict[str, tuple[str, Array]]:
        """Return, for each tensor of all rows' elements, the input that divides it into rows, and their offsets."""
        found = {}
        for name, values in self.arrays.items():
            if values.ndim and not self._has_rows(name):
                stem = name.removesuffix("values")
                # Weights have no lengths of their own, and share those of the list that they are named for.
                own = [key for key in self.arrays if key.startswith((stem, stem.replace("_weights__", "__")))]
                if divided := self._divide(len(values), [key for key in (*own, *self.arrays) if key != name]):
                    found[name] = divided
        dividers = {divider for divider, _ in found.values()}
        return {name: divided for name, divided in found.items() if name not in dividers}

    def _divide(self, total: int, names: Sequence[str]) -> tuple[str, Array] | None:
        for name in names:
            array = self.arrays[name]
            if array.ndim != 1 or array.dtype.kind not in "iu" or name.endswith("__values"):
                continue
            # The input may hold the lists' lengths, their offsets, or only their starts.
            for offsets in (np.cumsum([0, *array]), array, np.append(array, total)):
                is_ordered = len(offsets) == self.rows + 1 and (np.diff(offsets) >= 0).all()
                if is_ordered and offsets[0] == 0 and offsets[-1] == total:
                    return name, offsets
        return None

    def by_length(self) -> list[int]:
        """Return the rows from the one with the shortest lists to that with the longest, taking zeros for padding."""
        lengths = np.zeros(self.rows)
        for name, array in self.arrays.items():
            if self._has_rows(name) and array.ndim > 1:
                lengths += np.count_nonzero(array.reshape(self.rows, -1), axis=1)
        for _, offsets in self.flat_lists().values():
            lengths += np.diff(offsets)
        return [int(row) for row in np.argsort(lengths, kind="stable")]

    def selections(self) -> list[list[int]]:
        """Return the sets of rows to try: of several sizes, in another order, and with only short or long lists."""
        order = self.by_length()
        several = [order[:2], order[:3], order[-3:], order[::-2], [*order, *order[:3]]]
        lone = dict.fromkeys([order[0], order[-1], *range(min(self.rows, _LONE_ROWS))])
        return [*several, *([row] for row in lone)]


def _are_lengths(name: str, divider: Array, offsets: Array) -> bool:
    return name.endswith("__lengths") or np.array_equal(divider, np.diff(offsets))


@dataclass(frozen=True)
class LiveAnswers:
    """What a live model answers."""

    # The user's own batch, and the answers to it.
    batch: Batch
    outputs: Tensors
    checks: Checks
    # The shape of each input and output, with -1 for the rows and for any other size that varies.
    input_shapes: dict[str, tuple[int, ...]]
    output_shapes: dict[str, tuple[int, ...]]

    def example(self, rows: int) -> Tensors:
        """Return inputs to export the model with. Their lists are long, since an exporter treats 0 and 1 apart."""
        return self.batch.take(np.resize(self.batch.by_length()[::-1], rows).tolist())


class FailsOnInputs(Error):
    """The live model raised an exception, so a caller that knows a likely reason may add it."""


def record(answer: Callable[[Tensors], Tensors], batches: Sequence[Tensors]) -> LiveAnswers:
    """Run the live model, and refuse it unless each row's answer depends on that row alone.

    `answer` raises `Failed` if the model does.
    """
    first, outputs = _answer_all(answer, batches[0])
    if any(differ(outputs[name], again) for name, again in _answer_all(answer, batches[0])[1].items()):
        raise Error(
            "the model gives two different answers to the same inputs",
            "It draws random numbers, or changes its own state when it is called. Take that out of what is served.",
        )
    checks = [(first.arrays, outputs)]
    for chosen in first.selections():
        inputs = first.take(chosen)
        expected = {name: values[chosen] for name, values in outputs.items()}
        # A model that squeezes its tensors often gets a lone row wrong, and is then served with a second one.
        if len(chosen) > 1:
            _refuse_interaction(answer, inputs, expected)
        checks.append((inputs, expected))
    for arrays in batches[1:]:
        try:
            checks.append((arrays, _answer_all(answer, arrays)[1]))
        except Error:
            continue  # There is nothing to reproduce where the model itself fails.
    has_rows = {name for name in first.arrays if first.take([0])[name].shape != first.take([0, 0])[name].shape}
    input_shapes = _shapes([inputs for inputs, _ in checks], has_rows | set(first.flat_lists()))
    return LiveAnswers(first, outputs, checks, input_shapes, _shapes([answers for _, answers in checks], set(outputs)))


def _answer_all(answer: Callable[[Tensors], Tensors], arrays: Tensors) -> tuple[Batch, Tensors]:
    try:
        answers = answer(arrays)
    except Failed as failure:
        remedy = "Give as `inputs` just what `method` takes. A tuple holds its arguments in order."
        raise FailsOnInputs(f"the model fails on `inputs`: {failure}", remedy) from failure
    rows = _count_rows(arrays, answers)
    if not (outputs := _by_row(answers, rows)):
        shapes = listing(f"{name} {list(values.shape)}" for name, values in answers.items()) or "no tensor"
        remedy = "Name as `method` one that returns the scores or the vectors as tensors."
        raise Error(f"the model has no output with an entry for each of {rows} rows: it gives {shapes}", remedy)
    return Batch(arrays, rows), outputs


def _count_rows(arrays: Tensors, answers: Tensors) -> int:
    """Flat lists and their offsets have sizes of their own, so the answers help to tell which size is the rows'."""
    sizes = [len(array) for name, array in arrays.items() if array.ndim and not name.endswith("__values")]
    answered = [len(values) for values in answers.values() if values.ndim]
    shared = [size for size in answered if size in sizes] or [size for size in answered if size + 1 in sizes]
    return (shared or sizes or answered or [1])[0]


def _by_row(answers: Tensors, rows: int) -> Tensors:
    """Return the outputs that have an entry for each row. RecBole gives all rows' scores in one flat tensor."""
    by_row = {name: values for name, values in answers.items() if values.shape[:1] == (rows,)}
    flat = {name: values for name, values in answers.items() if values.ndim == 1 and len(values) % rows == 0}
    return by_row or {name: values.reshape(rows, -1) for name, values in flat.items() if len(values)}


def _refuse_interaction(answer: Callable[[Tensors], Tensors], inputs: Tensors, expected: Tensors) -> None:
    try:
        answers = answer(inputs)
    except Failed:
        return  # The model takes only some sizes of batch.
    for name, values in expected.items():
        if answers[name].size != values.size or differ(values, answers[name].reshape(values.shape)):
            raise Error(
                f"the model's {name} for a row depends on the other rows in the batch",
                "A server merges and splits requests, which would change its answers. Every input needs the rows on\n"
                "its first axis. If they are meant to interact, save the model and set `model.rows_interact`.",
            )


def _shapes(calls: Sequence[Tensors], with_rows: set[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name in calls[0]:
        by_axis = zip(*(call[name].shape for call in calls), strict=True)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in by_axis)
        shapes[name] = (-1, *shape[1:]) if name in with_rows else shape
    return shapes


def size_of(check: tuple[Tensors, Tensors]) -> int:
    """Return the number of rows in a check."""
    return len(next(iter(check[1].values())))
