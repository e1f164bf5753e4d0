"""Connects any model that maps tensors to tensors, and proves on a sample that it can be served."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gen_ensemble.codegen.codes import final_values
from gen_ensemble.codegen.column import Column, RowSpace, common_rows
from gen_ensemble.codegen.facts import Shared
from gen_ensemble.codegen.model_interface import Connected, Context
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.models import boundary_cases, signature_inference, stability
from gen_ensemble.models.binding import Binding, bind
from gen_ensemble.models.framework import TensorKeys
from gen_ensemble.models.glue import GUESSES, Feed, Glue
from gen_ensemble.models.lists import Fit
from gen_ensemble.models.lookups import finish_lookups
from gen_ensemble.models.mismatch_diagnosis import suspects
from gen_ensemble.models.one_row import OneRow, takes_one_row
from gen_ensemble.models.probe import Sample, Trial
from gen_ensemble.models.signature import Checks, ConversionCrashed, Packaged, TensorModel, Tensors
from gen_ensemble.models.worker import Crashed, Failed
from gen_ensemble.repository.steps import Tensor


def wire(context: Context, keys: TensorKeys, model: TensorModel) -> Connected:
    with contextlib.closing(model):
        return _wire(context, keys, model)


def _wire(context: Context, keys: TensorKeys, model: TensorModel) -> Connected:
    if context.is_tower and takes_one_row(model):
        model = OneRow(model)
    rows, trials = _first_run(context, keys, model)
    trial, notes = trials[0], list(model.notes)
    try:
        names = list(signature_inference.output_shapes(trial))
        stability.refuse_noise(trial, names)
        if not context.has_expected:  # which settles it
            signature_inference.refuse_doubt(trials)
        trial = boundary_cases.find_vectors(trial)
        _fix_lengths(context, trial.bindings)
        if keys.rows_interact or isinstance(model, OneRow):
            rows.count.graph.note(rows.count, Shared((None,)))
        elif stability.needs_padding([trial, *_generated(context, trial, rows)], names):
            trial = replace(trial, padded=True)
            notes.append("The model's answers depend on the longest list in a call, so each is padded to its limit.")
        trial, guards = boundary_cases.guard_empty_lists(trial)
        notes += [*_decisions(trial), *guards, *boundary_cases.check_vocabularies(trial)]
        outputs, checks = signature_inference.output_shapes(trial), _checks(trial)
        try:
            feeds, packaged = _package(context, trial, rows, outputs, checks)
        except ConversionCrashed:
            # ONNX Runtime can crash on an empty list that the original takes.
            if not (lists := boundary_cases.may_be_empty(trial)):
                raise
            trial, guards = boundary_cases.refuse_empty(trial, lists)
            notes += guards
            feeds, packaged = _package(context, trial, rows, outputs, _checks(trial))
    except Failed as failure:
        raise _explain(context, failure, trial) from failure
    if left_out := [name for name in checks[0][1] if name not in outputs]:
        notes.append(f"The model's {listing(left_out)} has no entry for each row, and is left out.")

    # An id that nothing has validated could fail the other requests of its batch.
    unchecked = {
        name: column
        for one in trial.bindings
        for name, column in one.columns.items()
        if one.holds_elements
        and feeds[one.name].value.dtype.kind in "iu"
        and (name not in trial.bounds or _may_be_negative(column))
        and one.options.value is None
    }
    step = packaged.step
    dynamic = all(tensor.shape[:1] == (-1,) for tensor in (*step.inputs, *step.outputs))
    if dynamic and packaged.joins and all(feed.batches for feed in feeds.values()) and not keys.rows_interact:
        step = replace(step, max_batch_size=context.serving.max_rows, dynamic_batching=not unchecked)
    return Connected(
        step,
        {packaged.inputs[name]: feed.value for name, feed in feeds.items() if name in packaged.inputs},
        rows,
        notes=tuple(notes),
        names={own: name for name, own in packaged.outputs.items()},
        observed={name: tensor.shape for name, tensor in outputs.items()},
        suspects=functools.partial(suspects, trial, rows),
        answers=checks[0][1],
        raw_ids=tuple(column.source for column in unchecked.values() if column.source),
    )


def _package(
    context: Context, trial: Trial, rows: RowSpace, outputs: Mapping[str, Tensor], checks: Checks
) -> tuple[dict[str, Feed], Packaged]:
    stretch = rows.count.graph.constant([True]) if trial.padded else None
    glue = Glue(rows, trial.guess, trial.bounds, stretch)
    feeds = {binding.name: glue.feed(binding) for binding in trial.bindings}
    inputs = [Tensor(name, feed.value.dtype, feed.shape) for name, feed in feeds.items()]
    packaged = trial.model.package(context.name, inputs, list(outputs.values()), checks)
    if not packaged.converted:
        return feeds, packaged
    input_names = {own: name for name, own in packaged.inputs.items()}
    encoded = [binding.name for binding in trial.bindings if _holds_only_codes(binding)]
    never_negative = [own for own, name in input_names.items() if name in encoded]
    return feeds, replace(packaged, step=finish_lookups(packaged.step, input_names, never_negative))


def _may_be_negative(column: Column) -> bool:
    """Return whether a shift takes the code of a null or of an unknown value below zero."""
    values = final_values(column.codes) if column.codes and column.codes.changes else None
    return values is not None and bool(values[1:].min(initial=0) < 0)


def _holds_only_codes(binding: Binding) -> bool:
    """Lists are left out, since their padding may be negative."""
    columns = binding.columns.values()
    return bool(columns) and all(column.encoding and not column.offsets and not column.null for column in columns)


def _first_run(context: Context, keys: TensorKeys, model: TensorModel) -> tuple[RowSpace, list[Trial]]:
    """Each way in which the model runs. A failure may reveal another input, so this may take several rounds."""
    while True:
        bindings = bind(context, model.arguments, keys.inputs)
        columns = {name: column for one in bindings for name, column in one.columns.items()}
        if not columns:
            raise SpecError("no column feeds the model", "Name them under `model.inputs`.", key=("model", "inputs"))
        _fix_lengths(context, bindings)
        rows = common_rows(columns)
        _share_fixed_inputs(context, bindings, rows)
        sample = Sample.of(bindings, rows, context.sample())
        if not sample.rows:
            raise SpecError("the workflow drops every row of the sample", "Give rows that it keeps.", key=("sample",))
        trial = Trial(model, bindings, sample, context.bounds(columns), GUESSES[0])
        try:
            if trials := signature_inference.working(trial):
                return rows, trials
        except Failed as failure:
            boundary_cases.check_vocabularies(boundary_cases.with_small_ids(trial))
            raise _explain(context, failure, trial) from failure


def _share_fixed_inputs(context: Context, bindings: Sequence[Binding], rows: RowSpace) -> None:
    """An input with no axis for the rows makes a request one user's: all its rows agree in what that is made from."""
    shared: list[str | None] = []
    for one in bindings:
        if one.shared:
            shared.append(one.name)
        elif not one.part and one.argument.shape is not None and one.argument.shape[:1] != (-1,):
            for column in one.columns.values():
                if column.source in context.request.fields:
                    shared.append(column.source)
                else:  # a group's rows need not agree in what its features are made from
                    shared += [None] if rows.keys else context.request.origins(column)
    rows.count.graph.note(rows.count, Shared(tuple(shared)))


def _fix_lengths(context: Context, bindings: Sequence[Binding]) -> None:
    for one in bindings:
        for name, fit in one.fits.items():
            if fit.width:
                context.request.limit_length(name, one.columns[name], fit.width, exact=fit.form == "vector")


def _generated(context: Context, trial: Trial, rows: RowSpace) -> Iterator[Trial]:
    """The generated rows vary in length, which a user's sample may not."""
    if context.has_sample and context.has_workflow:
        with contextlib.suppress(Error, Failed):
            other = replace(trial, sample=Sample.of(trial.bindings, rows, context.sample(True)))
            if other.sample.rows and signature_inference.output_shapes(other):
                yield other


def _checks(trial: Trial) -> Checks:
    checks = [(inputs, trial.call(inputs)) for inputs in map(trial.inputs, [*trial.batches, [0]])]
    for inputs in boundary_cases.edge_inputs(trial):
        try:
            checks.append((inputs, trial.call(inputs)))
        except Crashed as crash:
            raise SpecError(
                f"the model would take a server down: {crash} on a valid request",
                f"It was given: {_describe(inputs)}.\nIf a list was too long for it, set `pad` under `model.inputs`.",
                key=("model", "path"),
            ) from crash
        except Failed:
            continue
    return checks


def _decisions(trial: Trial) -> list[str]:
    """What was settled without the spec's word."""
    renamed, padded, vectors = [], [], []
    for one in trial.bindings:
        for name in one.columns:
            if not (
                one.options.value is not None or one.options.column or one.options.stack or one.name.startswith(name)
            ):
                renamed.append(f"{one.name} from {name}")
        for name, fit in one.fits.items() if not one.part and not one.options.shapes_a_list else ():
            if fit.form == "vector":
                vectors.append(f"{name} {fit.width}")
            elif not one.columns[name].padded:
                padded.append(name)
    unfed = [name for name in trial.model.arguments if name not in [one.name for one in trial.bindings]]
    notes = {
        "Inputs are fed from columns of a like name: {}.": renamed,
        "No column is named like {}, so the model's own default applies.": unfed,
        "Lists are padded on the right with zeros: {}. `side` and `pad_value` change that.": padded,
        "Vectors must have just their length: {}. `pad` would accept shorter ones.": vectors,
    }
    return signature_inference.decided(trial) + [
        text.format(listing(names, 6)) for text, names in notes.items() if names
    ]


def _describe(inputs: Tensors) -> str:
    return listing((f"{name} {array.dtype} {list(array.shape)}" for name, array in inputs.items()), 40)


def _explain(context: Context, failure: Failed, trial: Trial) -> Error:
    if batch_size := signature_inference.fixed_batch_size(trial):
        return SpecError(
            f"the model answers only a batch of {batch_size}, as when a trace has recorded its example's size",
            "In `forward`, avoid `len(x)`, `int(x.shape[0])` and Python loops over the rows, which a trace turns into\n"
            "constants, and export it again. `torch.jit.script` keeps such code as it is.",
            key=("model", "path"),
        )
    given = _describe(trial.inputs(trial.rows))
    remedy = "Check `model.inputs`, which can also set an input's `dtype` and `shape`"
    if any(one.part == "offsets" for one in trial.bindings):
        remedy += ", or `part: starts` for offsets that leave out the end, as EmbeddingBag's do"
    if any(fit == Fit() for one in trial.bindings for fit in one.fits.values()):
        remedy += ", or a list's `length` or `pad`"
    remedy += "." if context.has_sample else ", or give real request rows with `sample`."
    cause = f"the model fails on the sample: {failure}"
    return SpecError(cause, f"It was given: {given}.\n{remedy}", key=("model", "path"))
