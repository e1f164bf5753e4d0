"""Connects any model that maps tensors to tensors, and checks on a sample that it can be served.

`wire` binds columns to the model's inputs (`binding`), finds the types and shapes that its file leaves open
(`signature_inference`), and checks that rows do not affect each other (`stability`) and that extreme inputs do no harm
(`boundary_cases`, `id_checks`). Then it emits the nodes that feed the model (`glue`), and packages the model as a step.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gen_ensemble.codegen.column import Column, RowSpace, common_rows
from gen_ensemble.codegen.facts import Shared
from gen_ensemble.codegen.model_interface import Connected, Context
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.models import batch_size, boundary_cases, id_checks, signature_inference, stability
from gen_ensemble.models.binding import Binding, bind
from gen_ensemble.models.framework import TensorKeys
from gen_ensemble.models.gaps import Gaps
from gen_ensemble.models.glue import GUESSES, Feed, Glue
from gen_ensemble.models.lists import Fit
from gen_ensemble.models.lookups import finish_lookups
from gen_ensemble.models.mismatch_diagnosis import diagnose_mismatch
from gen_ensemble.models.probe import ModelSample, Trial
from gen_ensemble.models.rebatched import Rebatched, declared_batch_size
from gen_ensemble.models.signature import Checks, ConversionCrashed, Packaged, TensorModel, Tensors
from gen_ensemble.models.worker import Failed, ModelCrashed
from gen_ensemble.repository.steps import Tensor


def wire(context: Context, keys: TensorKeys, model: TensorModel) -> Connected:
    """Return the model's step, with the values that feed it. The model is closed afterwards."""
    with contextlib.closing(model):
        return _wire(context, keys, model)


def _wire(context: Context, keys: TensorKeys, model: TensorModel) -> Connected:
    rows, trials = _first_run(context, keys, model)
    trial = trials[0]
    try:
        output_names = list(signature_inference.output_shapes(trial))
        stability.refuse_noise(trial, output_names)
        trial = batch_size.mended(trial, keys)
        notes = list(dict.fromkeys([*model.notes, *trial.model.notes]))
        # Where the spec gives expected answers, those show whether the guess is right.
        if not context.has_expected:
            signature_inference.refuse_ambiguity(trials)
        trial = boundary_cases.find_vectors(trial)
        trial = boundary_cases.require_stored_vectors(trial, context.origins)
        _limit_list_lengths(context, trial.bindings)
        if keys.rows_interact:
            rows.count.graph.note(rows.count, Shared((None,)))
        elif stability.needs_padding([trial, *_generated_trials(context, trial, rows)], output_names):
            trial = replace(trial, padded=True)
            notes.append("The model's answers depend on the longest list in a call, so each is padded to its limit.")
        trial, empty_list_notes = boundary_cases.guard_empty_lists(trial)
        notes += [*_describe_defaults(trial), *empty_list_notes, *id_checks.check_vocabularies(trial)]
        trial = id_checks.find_valid_ids(trial, context.origins)
        if not model.is_original:
            trial = id_checks.guard_negative_ids(trial)
        outputs = signature_inference.output_shapes(trial)
        checks = _record_answers(trial)
        try:
            feeds, gaps, packaged = _package(context, trial, rows, outputs, checks)
        except ConversionCrashed:
            # ONNX Runtime can crash on an empty list that the original takes.
            if not (lists := boundary_cases.may_be_empty(trial)):
                raise
            trial, empty_list_notes = boundary_cases.refuse_empty(trial, lists)
            notes += empty_list_notes
            feeds, gaps, packaged = _package(context, trial, rows, outputs, _record_answers(trial))
    except Failed as failure:
        raise _explain(context, failure, trial) from failure
    _, sample_answers = checks[0]
    if left_out := [name for name in sample_answers if name not in outputs]:
        notes.append(f"The model's {listing(left_out)} has no entry for each row, and is left out.")

    unchecked_ids = _unchecked_id_columns(trial, feeds)
    step = packaged.step
    takes_any_rows = all(tensor.shape[:1] == (-1,) for tensor in (*step.inputs, *step.outputs))
    can_batch = packaged.can_batch_requests and all(feed.batches for feed in feeds.values())
    if takes_any_rows and can_batch and not keys.rows_interact:
        step = replace(step, max_batch_size=context.serving.max_rows, dynamic_batching=not unchecked_ids)
    return Connected(
        step,
        {packaged.inputs[name]: feed.value for name, feed in feeds.items() if name in packaged.inputs},
        rows,
        notes=tuple(notes),
        names={step_name: name for name, step_name in packaged.outputs.items()},
        observed={name: tensor.shape for name, tensor in outputs.items()},
        suspects=functools.partial(diagnose_mismatch, trial, rows),
        answers=sample_answers,
        raw_ids=tuple(column.source for column in unchecked_ids.values() if column.source),
        unanswered=gaps.unanswered(keys.rows_interact),
    )


def _unchecked_id_columns(trial: Trial, feeds: Mapping[str, Feed]) -> dict[str, Column]:
    """Return the integer columns whose range is not known. A bad id in one could fail every request of its batch."""
    return {
        name: column
        for binding in trial.bindings
        for name, column in binding.columns.items()
        if binding.holds_elements
        and feeds[binding.name].value.dtype.kind in "iu"
        and (name not in trial.bounds or id_checks.is_shifted_below_zero(column))
        and binding.options.value is None
    }


def _package(
    context: Context, trial: Trial, rows: RowSpace, outputs: Mapping[str, Tensor], checks: Checks
) -> tuple[dict[str, Feed], Gaps, Packaged]:
    """Emit the value that feeds each input, and package the model as a step that takes those values."""
    pad_to_limit = rows.count.graph.constant([True]) if trial.padded else None
    glue = Glue(rows, trial.guess, trial.bounds, pad_to_limit)
    feeds = {binding.name: glue.feed(binding) for binding in trial.bindings}
    inputs = [Tensor(name, feed.value.dtype, feed.shape) for name, feed in feeds.items()]
    packaged = trial.model.package(context.name, inputs, list(outputs.values()), checks)
    if not packaged.converted:
        return feeds, glue.gaps, packaged
    input_names = {step_name: name for name, step_name in packaged.inputs.items()}
    encoded = [binding.name for binding in trial.bindings if _holds_only_codes(binding)]
    never_negative = [step_name for step_name, name in input_names.items() if name in encoded]
    return feeds, glue.gaps, replace(packaged, step=finish_lookups(packaged.step, input_names, never_negative))


def _holds_only_codes(binding: Binding) -> bool:
    """Return whether an input takes nothing but an encoder's codes, none of them negative.

    A list does not count: its padding may be negative.
    """
    columns = binding.columns.values()
    return bool(columns) and all(
        column.encoding and not (column.offsets or column.null or column.negative_unknown) for column in columns
    )


def _first_run(context: Context, keys: TensorKeys, model: TensorModel) -> tuple[RowSpace, list[Trial]]:
    """Return the model's rows, and a trial for each way of feeding it that works.

    A failure may reveal another input, or the size of batch that the model needs, so this can take several rounds.
    """
    size = declared_batch_size(model)
    while True:
        served = Rebatched(model, size) if size else model
        bindings = bind(context, served.arguments, keys.inputs)
        if size:
            batch_size.refuse_unless_divisible(keys, bindings, size)
        columns = {name: column for binding in bindings for name, column in binding.columns.items()}
        if not columns:
            raise SpecError("no column feeds the model", "Name them under `model.inputs`.", key=("model", "inputs"))
        _limit_list_lengths(context, bindings)
        rows = common_rows(columns)
        _share_fixed_inputs(context, bindings, rows)
        sample = ModelSample.of(bindings, rows, context.sample())
        if not sample.rows:
            raise SpecError("the workflow drops every row of the sample", "Give rows that it keeps.", key=("sample",))
        trial = Trial(served, bindings, sample, context.bounds(columns), GUESSES[0])
        try:
            if trials := signature_inference.working_guesses(trial):
                return rows, trials
        except Failed as failure:
            if not size and (size := batch_size.size_that_runs(trial)):
                continue
            # An embedding table that is too small is a likely cause, and has a better message.
            id_checks.check_vocabularies(id_checks.with_small_ids(trial))
            raise _explain(context, failure, trial) from failure


def _share_fixed_inputs(context: Context, bindings: Sequence[Binding], rows: RowSpace) -> None:
    """Record the request columns in which all the rows of a request must agree.

    An input with no axis for the rows has one value for each request, so the rows must agree in whatever it is made
    from.
    """
    shared: list[str | None] = []
    for binding in bindings:
        if binding.shared:
            shared.append(binding.name)
        elif not binding.part and binding.argument.shape is not None and binding.argument.shape[:1] != (-1,):
            for column in binding.columns.values():
                if column.source in context.request.fields:
                    shared.append(column.source)
                else:  # a group's rows need not agree in what its features are made from
                    shared += [None] if rows.keys else context.request.origins(column)
    rows.count.graph.note(rows.count, Shared(tuple(shared)))


def _limit_list_lengths(context: Context, bindings: Sequence[Binding]) -> None:
    """Tell the request how long the model lets each list be."""
    for binding in bindings:
        for name, fit in binding.fits.items():
            if fit.width:
                context.request.limit_length(name, binding.columns[name], fit.width, exact=fit.form == "vector")


def _generated_trials(context: Context, trial: Trial, rows: RowSpace) -> Iterator[Trial]:
    """Yield a trial on generated rows, if the model takes them. Their lists vary in length, as a user's may not."""
    if context.has_sample and context.has_workflow:
        with contextlib.suppress(Error, Failed):
            other = replace(trial, sample=ModelSample.of(trial.bindings, rows, context.sample(True)))
            if other.sample.rows and signature_inference.output_shapes(other):
                yield other


def _record_answers(trial: Trial) -> Checks:
    """Run the model on usual and on extreme inputs, and return its answers, which a conversion must reproduce."""
    checks = [(inputs, trial.call(inputs)) for inputs in map(trial.inputs, [*trial.batches, [0]])]
    for inputs in boundary_cases.boundary_inputs(trial):
        try:
            checks.append((inputs, trial.call(inputs)))
        except ModelCrashed as crash:
            raise SpecError(
                f"the model would take a server down: {crash} on a valid request",
                f"It was given: {_describe(inputs)}.\nIf a list was too long for it, set `pad` under `model.inputs`.",
                key=("model", "path"),
            ) from crash
        except Failed:
            continue
    return checks


def _describe_defaults(trial: Trial) -> list[str]:
    """Return notes that tell the user what was decided where the spec says nothing."""
    renamed = []
    padded = []
    vectors = []
    for binding in trial.bindings:
        options = binding.options
        source_is_stated = options.value is not None or options.column or options.stack
        for name in binding.columns:
            if not source_is_stated and not binding.name.startswith(name):
                renamed.append(f"{binding.name} from {name}")
        if binding.part or options.shapes_a_list:
            continue
        for name, fit in binding.fits.items():
            if fit.form == "vector":
                vectors.append(f"{name} {fit.width}")
            elif not binding.columns[name].padded:
                padded.append(name)
    bound_names = {binding.name for binding in trial.bindings}
    unfed = [name for name in trial.model.arguments if name not in bound_names]
    names_by_template = {
        "Inputs are fed from columns of a like name: {}.": renamed,
        "No column is named like {}, so the model's own default applies.": unfed,
        "Lists are padded on the right with zeros: {}. `side` and `pad_value` change that.": padded,
        "Vectors must have just their length: {}. `pad` would accept shorter ones.": vectors,
    }
    notes = [template.format(listing(names, 6)) for template, names in names_by_template.items() if names]
    return signature_inference.describe_guess(trial) + notes


def _describe(inputs: Tensors) -> str:
    return listing((f"{name} {array.dtype} {list(array.shape)}" for name, array in inputs.items()), 40)


def _explain(context: Context, failure: Failed, trial: Trial) -> Error:
    """Return the error for a model that fails on the sample, with the remedies that could apply."""
    given = _describe(trial.inputs(trial.rows))
    remedy = "Check `model.inputs`, which can also set an input's `dtype` and `shape`"
    if any(binding.part == "offsets" for binding in trial.bindings):
        remedy += ", or `part: starts` for offsets that leave out the end, as EmbeddingBag's do"
    if any(fit == Fit() for binding in trial.bindings for fit in binding.fits.values()):
        remedy += ", or a list's `length` or `pad`"
    remedy += "." if context.has_sample else ", or give real request rows with `sample`."
    cause = f"the model fails on the sample: {failure}"
    return SpecError(cause, f"It was given: {given}.\n{remedy}", key=("model", "path"))
