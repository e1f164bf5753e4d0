"""Decides which columns feed each input of a model.

An input is matched to a column by its name, unless `model.inputs` in the spec says otherwise. A list column may feed
several inputs, such as its values and its offsets. They share one `Fit`, which says how the list is padded or cut.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.model_interface import Context
from gen_ensemble.data.columns import TypeHint, holds, storage, type_name
from gen_ensemble.errors import Key, Problems, SpecError, listing, suggest
from gen_ensemble.models.lists import Fit
from gen_ensemble.models.signature import Argument
from gen_ensemble.sections import ModelInput

# Merlin's names for the parts of a ragged list, such as `genres__offsets`.
_PART = re.compile(r"(.+)__(values|offsets|lengths|nnzs)")
# A model that takes one of these parts reads the list flat, not as a padded matrix.
_FLAT_PARTS = ("values", "starts", "offsets")


@dataclass(frozen=True)
class Binding:
    """One input of a model, with the columns that feed it and what the spec says about it."""

    name: str
    argument: Argument
    options: ModelInput
    columns: Mapping[str, Column] = field(default_factory=dict)
    # The part of a list that the input takes, such as "offsets" or "mask". It is empty for a whole column.
    part: str = ""
    # How each list column is padded or cut, by the column's name.
    fits: Mapping[str, Fit] = field(default_factory=dict)
    # This is set instead of `columns` for a request tensor that serves all rows, and so has no axis for them.
    shared: Value | None = None
    # The columns that the server looks up or computes. A row that lacks one gets no answer, and is not refused.
    supplied: Collection[str] = ()
    # For columns of raw ids that may be unknown, the ids that the model takes. Any other gets no answer either.
    valid_ids: Mapping[str, range] = field(default_factory=dict)
    # For other columns whose negative ids the model would take for other ids, the lowest that a request may have.
    lowest_ids: Mapping[str, int] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        return ("model", "inputs", self.name)

    @property
    def holds_elements(self) -> bool:
        """Return whether the input takes a column's values, rather than a list's offsets, lengths or mask."""
        return self.part in ("", "values")

    @property
    def pieces(self) -> list[Binding]:
        """Return a binding for each entry of a stack whose entries have keys of their own, or else just this one."""
        argument = replace(self.argument, shape=None)
        pieces = []
        for entry in self.options.entries:
            name = str(entry.column)
            own = {name: self.columns[name]} if name in self.columns else {}
            pieces.append(replace(self, argument=argument, options=entry, columns=own, part=entry.part or ""))
        return pieces or [self]


def bind(context: Context, arguments: Mapping[str, Argument], given: Mapping[str, ModelInput]) -> list[Binding]:
    """Return a binding for each input that is fed, in the model's order. `given` is the spec's `model.inputs`."""
    problems = Problems()
    for name in given:
        if name not in arguments:
            key = ("model", "inputs", name)
            problems.add(SpecError(f"the model has no input {name}", suggest(name, arguments), key=key))
    if all(argument.shape is not None and argument.shape[:1] != (-1,) for argument in arguments.values()):
        shapes = listing(f"{name} {list(argument.shape or ())}" for name, argument in arguments.items())
        remedy = "Export it with a dynamic first axis."
        raise SpecError(f"no input of the model takes any number of rows: {shapes}", remedy, key=("model", "path"))
    fixed_names = [name for name in arguments if name in given and given[name].value is not None]
    chosen: list[tuple[Binding, list[str]]] = []
    for name, argument in arguments.items():
        if name not in fixed_names:
            with problems.gather():
                chosen += _choose_columns(context, name, argument, given.get(name, ModelInput()))
    list_names = {name for binding, names in chosen for name in _read_as_lists(binding, names)}
    bindings = {}
    # Only a list's elements can tell its type, so they go first.
    for binding, names in sorted(chosen, key=lambda pair: (pair[0].part != "values", not pair[0].holds_elements)):
        with problems.gather():
            bindings[binding.name] = _read_columns(context, binding, names, list_names)
    problems.raise_any()
    bindings = {name: _check_equal_lengths(context, binding) for name, binding in bindings.items()}
    columns = [column for binding in bindings.values() for column in binding.columns.values()]
    if columns:
        for name in fixed_names:
            argument = _with_stated_type(arguments[name], given[name])
            bindings[name] = _bind_fixed_value(name, argument, given[name], columns[0].rows)
    in_order = [_with_origins(context, bindings[name]) for name in arguments if name in bindings]
    return _check_shared_offsets(fit_lists(in_order))


def _read_as_lists(binding: Binding, names: Sequence[str]) -> Iterator[str]:
    for piece in binding.pieces:
        if piece.part or piece.options.shapes_a_list:
            yield from names if piece is binding else [str(piece.options.column)]
        yield from piece.options.as_long_as


def _check_equal_lengths(context: Context, binding: Binding) -> Binding:
    """Refuse a request in which a list differs in length from those that `as_long_as` names."""
    columns = dict(binding.columns)
    for piece in binding.pieces:
        for name, other_name in itertools.product(piece.columns, piece.options.as_long_as):
            offsets = columns[name].offsets
            other = context.column(other_name, TypeHint(None, True), binding.key).offsets
            if offsets is None or other is None:
                raise SpecError(f"{name} and {other_name} must both be lists", key=(*binding.key, "as_long_as"))
            message = f"a row of {other_name} must be as long as that of {name}, whose length the model uses for both"
            columns[name] = replace(columns[name], offsets=offsets.unless(~offsets.equals(other), message))
    return replace(binding, columns=columns)


def _with_origins(context: Context, binding: Binding) -> Binding:
    supplied = [name for name, column in binding.columns.items() if context.origins.is_supplied(name, column)]
    return replace(binding, supplied=supplied)


def _with_stated_type(argument: Argument, options: ModelInput) -> Argument:
    """Return the argument with the shape that the spec states, and with the spec's type if the file gives none."""
    if options.shape is not None:
        argument = replace(argument, shape=tuple(options.shape), traced=False)
    return replace(argument, dtype=storage(options.dtype)) if options.dtype and argument.dtype is None else argument


def _bind_fixed_value(name: str, argument: Argument, options: ModelInput, rows: RowSpace) -> Binding:
    """Feed an input with the spec's `value`, repeated in every row."""
    value = options.value
    shape = argument.shape or (-1,)
    key = ("model", "inputs", name, "value")
    assert value is not None
    dtype = argument.dtype or storage(type_name(np.asarray(value).dtype))
    inner = (shape[1:] if shape[0] == -1 else shape) or (1,)
    if not holds(dtype, value):
        raise SpecError(f"the model takes {name} as {type_name(dtype)}", "Choose a value of that type.", key=key)
    if -1 in inner or _PART.fullmatch(name):
        raise SpecError(f"{name} varies in length, so one value cannot fill it", "Feed it from a column.", key=key)
    values = rows.count.graph.constant([value], dtype).op("Expand", rows.count.append(list(inner)))
    return Binding(name, argument, options, {f"{name} = {value!r}": Column(values, rows, inner=inner)})


def _check_shared_offsets(bindings: list[Binding]) -> list[Binding]:
    """Refuse a request in which lists that share one offsets input differ in length.

    Flat values without offsets of their own, such as an EmbeddingBag's weights, are cut into rows by another list's.
    """
    offset_bindings = {
        name: binding
        for binding in bindings
        if binding.part in ("starts", "offsets", "lengths")
        for name in binding.columns
    }
    if len(offset_bindings) != 1:
        return bindings
    ((leader, offset_binding),) = offset_bindings.items()
    offsets = offset_binding.columns[leader].offsets
    checked = []
    for binding in bindings:
        columns = dict(binding.columns)
        for name, column in binding.columns.items():
            follows = binding.part == "values" and name != leader and binding.fits[name] == offset_binding.fits[leader]
            if follows and column.offsets and offsets:
                message = f"a row of {name} must be as long as that of {leader}, whose offsets the model uses for both"
                columns[name] = replace(column, values=column.values.unless(~column.offsets.equals(offsets), message))
        checked.append(replace(binding, columns=columns))
    return checked


def _normalized_name(name: str) -> str:
    """Drop the case and punctuation of a name such as `Item_id-list`, which Python and TensorFlow cannot keep."""
    return re.sub(r"\W", "_", name).lower()


def spelled_like(name: str, columns: Collection[str]) -> str | None:
    """Return the column of this name, or else the only one that differs from it just in case and punctuation."""
    alike = {column for column in columns if _normalized_name(column) == _normalized_name(name)}
    if name in columns:
        return name
    return alike.pop() if len(alike) == 1 else None


def _choose_columns(
    context: Context, name: str, argument: Argument, options: ModelInput
) -> list[tuple[Binding, list[str]]]:
    """Return the input's binding with the names of its columns, or nothing for an optional input that has no column.

    An empty list of names means that the request carries the input as a tensor of its own.
    """
    key = ("model", "inputs", name)
    argument = _with_stated_type(argument, options)
    if options.stack:
        return [(Binding(name, argument, options), options.stacked_columns)]
    stem = options.column or name
    part = ""
    for spelled in (stem, name):
        if not part and spelled not in context.outputs and (match := _PART.fullmatch(spelled)):
            if spelled == stem:
                stem = match[1]
            part = match[2].replace("nnzs", "lengths")
    binding = Binding(name, argument, options, part=options.part or part)
    column_name = stem if options.column else spelled_like(stem, context.outputs)
    if column_name:
        return [(binding, [column_name])]
    if argument.optional:
        return []
    if context.has_workflow and not argument.bypasses:
        raise SpecError(
            f"the model takes {name}, but the workflow has no such output",
            f"{suggest(stem, context.outputs)}\nSay what feeds it, as in `model: {{inputs: {{{name!r}: COLUMN}}}}`, or "
            "`{column: COLUMN, part: lengths}` for a part of a list.",
            key=key,
        )
    return [(binding, [stem] if binding.part or options.shapes_a_list else [])]


def _read_columns(context: Context, binding: Binding, names: Sequence[str], list_names: set[str]) -> Binding:
    """Return the binding with its columns. `list_names` are the columns that some input reads as a list."""
    dtype = binding.argument.dtype
    type_hint = type_name(dtype) if dtype is not None and binding.holds_elements else None
    if not names and binding.name not in list_names:
        return _bind_request_tensor(context, binding, type_hint)
    columns = {
        name: context.column(name, TypeHint(type_hint, True if name in list_names else None), binding.key)
        for name in names or [binding.name]
    }
    binding = replace(binding, columns=columns)
    for piece in binding.pieces:
        for name, column in piece.columns.items():
            if column.offsets is None and piece.part:
                raise SpecError(f"the model takes {binding.name}, but {name} is not a list", key=binding.key)
            if column.offsets is None and piece.options.shapes_a_list:
                raise SpecError(f"{name} is not a list, so it cannot be padded or measured", key=(*binding.key, "pad"))
    return binding


def _bind_request_tensor(context: Context, binding: Binding, type_hint: str | None) -> Binding:
    """Feed an input from a request tensor that has the input's own name and shape."""
    request = context.request
    name = binding.name
    shape = binding.argument.shape
    request_field = request.describe(name, TypeHint(type_hint, shape=shape))
    if request_field.per_row:
        return replace(binding, columns={name: context.raw(name, TypeHint(type_hint, shape=shape))})
    if math.prod(shape or ()) < 1 or -1 in (shape or ()):
        raise SpecError(f"{name} has the shape {list(shape or ())}; only its first size may vary", key=binding.key)
    return replace(binding, shared=request.shared(request_field))


def fit_lists(bindings: Sequence[Binding]) -> list[Binding]:
    """Return the bindings with their `fits`, which say how each list column is padded or cut."""
    readers = [piece for binding in bindings for piece in binding.pieces]
    fitted = []
    for binding in bindings:
        fits: dict[str, Fit] = {}
        for piece in binding.pieces:
            for name in (name for name, column in piece.columns.items() if column.offsets):
                fit = _shared_fit(piece, name, [other for other in readers if name in other.columns])
                if fits.setdefault(name, fit) != fit:
                    remedy = "Give the second one a column of its own, under `encoders`."
                    raise SpecError(f"{binding.name} holds {name} twice, padded in two ways", remedy, key=binding.key)
        fitted.append(replace(binding, fits=fits))
    return fitted


def _shared_fit(binding: Binding, name: str, readers: Sequence[Binding]) -> Fit:
    """Return how the list `name` is fitted for one input. `readers` are all the inputs that read that list.

    An input that only describes the list, such as its mask, follows the input that holds the elements.
    """
    described = any(not reader.holds_elements for reader in readers)
    if not binding.part:
        return _own_fit(binding, name, described)
    matrices = [reader for reader in readers if not reader.part]
    if binding.part == "lengths" and not any(reader.holds_elements or reader.part in _FLAT_PARTS for reader in readers):
        # No padding reaches the model, so there is none to count.
        alone = _own_fit(binding, name, described)
        return replace(alone, form="matrix") if alone.form == "filled" else alone

    # The leaders are the inputs whose options decide the fit.
    flat = [reader for reader in readers if reader.part in _FLAT_PARTS or (reader.part == "lengths" and not matrices)]
    # The parts of a flat list are one thing, so what the spec says of one holds for all.
    leaders = [reader for reader in flat if reader.options.shapes_a_list or reader.options.truncate] or flat[:1]
    is_flat_part = binding.part in _FLAT_PARTS
    if binding.part == "lengths":
        leaders = [*matrices, *leaders]
    elif not is_flat_part:
        leaders = matrices or [binding]

    fits = {leader.name: _own_fit(leader, name, described) for leader in leaders}
    choices = {fit for fit in fits.values() if is_flat_part or _agrees(binding.options, fit)}
    # A list's length does not depend on the side on which it is padded.
    layouts = {(fit.width, fit.is_flat, fit.side if binding.part != "lengths" else "") for fit in choices}
    if len(layouts) != 1 or (is_flat_part and len(choices) > 1):
        raise SpecError(
            f"{binding.name} describes {name}, which {listing(dict.fromkeys([*fits, binding.name]))} pad or cut in "
            "different ways",
            "Put `pad`, `side` and `truncate` on the input that holds the elements. If several do, give this one the\n"
            "`pad` of the one that it describes.",
            key=binding.key,
        )
    return next(fit for fit in fits.values() if fit in choices)


def _agrees(options: ModelInput, fit: Fit) -> bool:
    """Return whether this fit agrees with every option that the spec sets on an input that describes a list."""
    side = options.side if "side" in options.model_fields_set else None
    comparisons = ((options.pad or options.length, fit.width), (side, fit.side), (options.truncate, fit.truncate))
    return all(stated in (None, actual) for stated, actual in comparisons)


def _own_fit(binding: Binding, name: str, described: bool) -> Fit:
    """Return the fit that an input's own options and shape ask for.

    `described` says whether some input takes the list's offsets, lengths or mask.
    """
    options = binding.options
    column = binding.columns[name]
    argument = binding.argument
    fit = Fit(options.length or options.pad, options.truncate, "matrix", options.side, options.pad_value)
    if binding.part in (*_FLAT_PARTS, "lengths"):
        if options.length:
            return replace(fit, form="vector")
        return replace(fit, width=fit.width or column.longest, form="filled" if options.pad else "flat")
    shape = argument.shape or ()
    # The model's file fixes the list's length only if the input is a matrix that one column fills.
    declared_width = -1
    if len(binding.columns) == 1 and len(shape) > 1:
        declared_width = math.prod(shape[1:] if shape[0] == -1 else shape)
    if declared_width < 1 or (argument.traced and column.longest):
        return replace(fit, width=fit.width or column.longest, form="vector" if options.length else "matrix")
    # Floats of a fixed number are a vector, unless something shows that they are a sequence.
    is_sequence = described or column.longest or column.of_events or options.truncate or options.shapes_a_list
    is_vector = options.length or (column.dtype.kind == "f" and not is_sequence)
    return replace(fit, width=fit.width or declared_width, form="vector" if is_vector else "matrix")
