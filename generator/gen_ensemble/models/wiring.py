"""Connects any model that maps tensors to tensors, and proves on a sample that it can be served."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.graph.column import Rows, common_rows
from gen_ensemble.models.base import Connected, Context
from gen_ensemble.models.binding import Binding, bind
from gen_ensemble.models.glue import GUESSES, Glue, Guess
from gen_ensemble.models.probe import Sample, depends_on_company, differ
from gen_ensemble.models.signature import TensorModel, Tensors
from gen_ensemble.plan.steps import Tensor
from gen_ensemble.spec.schema import ModelSpec

_PATH = ("model", "path")


class _Failed(Exception):
    """The model raised, or gave nothing for each row."""


@dataclass(frozen=True)
class _Trial:
    model: TensorModel
    sample: Sample
    guess: Guess
    padded: bool = False

    def inputs(self, rows: Sequence[int]) -> Tensors:
        return self.sample.tensors(self.guess, rows, [True] if self.padded else None)

    def call(self, inputs: Tensors) -> Tensors:
        try:
            return self.model.run(inputs)
        except Error:
            raise
        except Exception as error:  # from the user's model
            raise _Failed((str(error).strip() or repr(error)).splitlines()[-1]) from error

    def run(self, rows: Sequence[int]) -> Tensors:
        return self.call(self.inputs(rows))

    @property
    def batches(self) -> list[list[int]]:
        """Two sizes, so that an axis which merely happens to match one is not taken for the rows."""
        rows = list(range(self.sample.count))
        return [rows, [*rows[-2:], *rows]]

    def shapes(self) -> dict[str, Tensor]:
        """The outputs that have one entry for each row."""
        first, second = (self.run(rows) for rows in self.batches)
        found = {}
        for name, array in first.items():
            other = second[name].shape
            if (array.shape[:1], other[:1]) == tuple((len(rows),) for rows in self.batches) and len(
                other
            ) == array.ndim:
                shape = tuple(size if size == again else -1 for size, again in zip(array.shape, other, strict=True))
                found[name] = Tensor(name, array.dtype, shape)
        if not found:
            sizes = listing(f"{name} {list(array.shape)}" for name, array in first.items())
            raise _Failed(f"no output has one entry for each of {self.sample.count} rows: {sizes}")
        return found


def wire(context: Context, spec: ModelSpec, model: TensorModel) -> Connected:
    bindings, rows, trial, outputs = _first_run(context, spec, model)
    notes = list(model.notes)
    try:
        trial = _make_stable(context, spec, trial, list(outputs), notes)
        outputs = trial.shapes()
        checks = [(inputs, trial.call(inputs)) for inputs in map(trial.inputs, [*trial.batches, [0]])]
    except _Failed as failure:
        raise _explain(context, failure, trial) from failure
    left_out = [name for name in checks[0][1] if name not in outputs]
    notes += [f"The model's {listing(left_out)} has no entry for each row, and is left out."] * bool(left_out)

    stretch = rows.count.graph.constant([True]) if trial.padded else None
    feeds = {one.name: Glue(rows, trial.guess, trial.sample.bounds, stretch).feed(one) for one in bindings}
    for one in bindings:
        if not one.part and not feeds[one.name].batches:
            context.request.share([one.name] if one.shared else [column.source for column in one.columns.values()])
    inputs = [Tensor(name, feed.value.dtype, feed.shape) for name, feed in feeds.items()]
    packaged = model.package(context.spec.name, inputs, list(outputs.values()), checks)
    step = packaged.step
    dynamic = all(tensor.shape[:1] == (-1,) for tensor in (*step.inputs, *step.outputs))
    if dynamic and all(feed.batches for feed in feeds.values()) and not spec.rows_interact:
        # An id that nothing has validated could fail the other requests of its batch.
        columns = [pair for one in bindings if feeds[one.name].value.dtype.kind in "iu" for pair in one.columns.items()]
        validated = all(name in trial.sample.bounds for name, _ in columns)
        step = replace(step, max_batch_size=context.spec.serving.max_rows, dynamic_batching=validated)
    return Connected(
        step,
        {packaged.inputs[name]: feed.value for name, feed in feeds.items() if name in packaged.inputs},
        rows,
        notes=tuple(notes),
        names={own: name for name, own in packaged.outputs.items()},
        observed={name: tensor.shape for name, tensor in outputs.items()},
    )


def _first_run(
    context: Context, spec: ModelSpec, model: TensorModel
) -> tuple[list[Binding], Rows, _Trial, dict[str, Tensor]]:
    while True:
        bindings = bind(context, model.arguments, spec.inputs)
        columns = {name: column for one in bindings for name, column in one.columns.items()}
        if not columns:
            raise SpecError("no column feeds the model", "Name them under `model.inputs`.", key=("model", "inputs"))
        rows, bounds = common_rows(columns), context.bounds(columns)
        sample = Sample.of(bindings, rows, context.sample(), bounds)
        if not sample.count:
            raise SpecError("the workflow drops every row of the sample", "Give rows that it keeps.", key=("sample",))
        failures, tried = [], []
        for guess in GUESSES:
            trial = _Trial(model, sample, guess)
            try:
                kinds = [(array.dtype, array.shape) for array in trial.inputs([0]).values()]
                if kinds not in tried:
                    tried.append(kinds)
                    return bindings, rows, trial, trial.shapes()
            except _Failed as failure:
                failures.append(failure)
        if not any(model.learn(failure) for failure in failures):
            raise _explain(context, failures[0], _Trial(model, sample, GUESSES[0])) from failures[0]


def _explain(context: Context, failure: _Failed, trial: _Trial) -> Error:
    fed = trial.inputs(trial.batches[0])
    given = listing((f"{name} {array.dtype} {list(array.shape)}" for name, array in fed.items()), 40)
    remedy = "Check `model.inputs`, which can also set an input's `dtype` and `shape`"
    remedy += "." if context.spec.sample else ", or give real request rows with `sample`."
    return SpecError(f"the model fails on the sample: {failure}", f"It was given: {given}.\n{remedy}", key=_PATH)


def _make_stable(context: Context, spec: ModelSpec, trial: _Trial, names: list[str], notes: list[str]) -> _Trial:
    """A trial whose answers depend on nothing but the row."""
    count = trial.sample.count
    inputs = trial.inputs(range(count))
    first, *later = (trial.call(inputs) for _ in range(3))
    for name in names:
        if any(differ(first[name], again[name]) for again in later):
            raise SpecError(
                f"the model's {name} varies between calls with the same input, as when dropout is active",
                "It was probably traced or exported in training mode. Call `model.eval()` and export it again.",
                key=_PATH,
            )
    if spec.rows_interact:
        context.request.share([None])
        return trial
    # The generated rows vary in length, which a user's sample may not.
    trials = [trial]
    if context.spec.sample and context.spec.workflow:
        with contextlib.suppress(Error, _Failed):
            rows = next(column.rows for one in trial.sample.bindings for column in one.columns.values())
            other = replace(
                trial, sample=Sample.of(trial.sample.bindings, rows, context.sample(True), trial.sample.bounds)
            )
            trials += [other] if other.sample.count and other.shapes() else []
    unstable = next(filter(None, (depends_on_company(one.run, one.sample.count, names) for one in trials)), None)
    if unstable is None:
        return trial
    if all(_padding_mends(one, names) for one in trials):
        notes.append("The model's answers depend on the longest list in a call, so every list is padded to its limit.")
        return replace(trial, padded=True)
    raise SpecError(
        f"the model's {unstable} for a row depends on the other rows in the call, and padding does not mend that",
        "If it normalises over the batch, call `model.eval()` and export it again. If it depends on the lists'\n"
        "length, set `pad` under `model.inputs`. If rows are meant to interact, set `model.rows_interact: true`.",
        key=_PATH,
    )


def _padding_mends(trial: _Trial, names: list[str]) -> bool:
    """It must also give what the model's own padding does when a list of full length is in the call."""
    padded, rows = replace(trial, padded=True), list(range(trial.sample.count))
    if depends_on_company(padded.run, len(rows), names):
        return False
    ours = padded.run(rows)
    own = trial.call(trial.sample.tensors(trial.guess, [0, *rows], [True] + [False] * len(rows)))
    return not any(differ(ours[name], own[name][1:]) for name in names)
