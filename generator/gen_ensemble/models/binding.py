"""Finds the columns that feed each input of a model."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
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

# Merlin's names for the parts of a ragged list.
_PART = re.compile(r"(.+)__(values|offsets|lengths|nnzs)")
_FLAT_PARTS = ("values", "starts", "offsets")


@dataclass(frozen=True)
class Binding:
    name: str
    argument: Argument
    options: ModelInput
    columns: Mapping[str, Column] = field(default_factory=dict)
    # Which part of a list the tensor is, unless it is the whole.
    part: str = ""
    # For each column that is a list.
    fits: Mapping[str, Fit] = field(default_factory=dict)
    # A tensor that is the same for all rows, and so has no axis for them.
    shared: Value | None = None

    @property
    def key(self) -> Key:
        return ("model", "inputs", self.name)

    @property
    def holds_elements(self) -> bool:
        return self.part in ("", "values")


def bind(context: Context, arguments: Mapping[str, Argument], given: Mapping[str, ModelInput]) -> list[Binding]:
    problems = Problems()
    for name in given:
        if name not in arguments:
            key = ("model", "inputs", name)
            problems.add(SpecError(f"the model has no input {name}", suggest(name, arguments), key=key))
    if all(argument.shape is not None and argument.shape[:1] != (-1,) for argument in arguments.values()):
        shapes = listing(f"{name} {list(argument.shape or ())}" for name, argument in arguments.items())
        remedy = "Export it with a dynamic first axis."
        raise SpecError(f"no input of the model takes any number of rows: {shapes}", remedy, key=("model", "path"))
    chosen, fixed = [], [name for name in arguments if name in given and given[name].value is not None]
    for name, argument in arguments.items():
        with problems.gather():
            chosen += [] if name in fixed else _choose(context, name, argument, given.get(name, ModelInput()))
    lists = {name for one, names in chosen if one.part or one.options.shapes_a_list for name in names}
    bindings = {}
    # Only a list's elements can tell its type, so they go first.
    for one, names in sorted(chosen, key=lambda pair: (pair[0].part != "values", not pair[0].holds_elements)):
        with problems.gather():
            bindings[one.name] = _read(context, one, names, lists)
    problems.raise_any()
    for column in [column for one in bindings.values() for column in one.columns.values()][:1]:
        bindings |= {
            name: _fixed(name, _as_stated(arguments[name], given[name]), given[name], column.rows) for name in fixed
        }
    return _aligned(fitted([bindings[name] for name in arguments if name in bindings]))


def _as_stated(argument: Argument, options: ModelInput) -> Argument:
    if options.shape is not None:
        argument = replace(argument, shape=tuple(options.shape), traced=False)
    return replace(argument, dtype=storage(options.dtype)) if options.dtype and argument.dtype is None else argument


def _fixed(name: str, argument: Argument, options: ModelInput, rows: RowSpace) -> Binding:
    """The same value in every row."""
    value, shape, key = options.value, argument.shape or (-1,), ("model", "inputs", name, "value")
    assert value is not None
    dtype = argument.dtype or storage(type_name(np.asarray(value).dtype))
    inner = (shape[1:] if shape[0] == -1 else shape) or (1,)
    if not holds(dtype, value):
        raise SpecError(f"the model takes {name} as {type_name(dtype)}", "Choose a value of that type.", key=key)
    if -1 in inner or _PART.fullmatch(name):
        raise SpecError(f"{name} varies in length, so one value cannot fill it", "Feed it from a column.", key=key)
    values = rows.count.graph.constant([value], dtype).op("Expand", rows.count.append(list(inner)))
    return Binding(name, argument, options, {f"{name} = {value!r}": Column(values, rows, inner=inner)})


def _aligned(bindings: list[Binding]) -> list[Binding]:
    """Flat values without offsets of their own, such as a bag's weights, are cut into rows by another list's."""
    cutters = {name: one for one in bindings if one.part in ("starts", "offsets", "lengths") for name in one.columns}
    if len(cutters) != 1:
        return bindings
    ((leader, cutter),) = cutters.items()
    offsets, done = cutter.columns[leader].offsets, []
    for one in bindings:
        columns = dict(one.columns)
        for name, column in one.columns.items():
            follows = one.part == "values" and name != leader and one.fits[name] == cutter.fits[leader]
            if follows and column.offsets and offsets:
                message = f"a row of {name} must be as long as that of {leader}, whose offsets the model uses for both"
                columns[name] = replace(column, values=column.values.unless(~column.offsets.equals(offsets), message))
        done.append(replace(one, columns=columns))
    return done


def _spelling(name: str) -> str:
    """Python and TensorFlow cannot keep a name such as `Item_id-list`."""
    return re.sub(r"\W", "_", name).lower()


def spelled_like(name: str, columns: Collection[str]) -> str | None:
    alike = {column for column in columns if _spelling(column) == _spelling(name)}
    return name if name in columns else alike.pop() if len(alike) == 1 else None


def _choose(context: Context, name: str, argument: Argument, options: ModelInput) -> list[tuple[Binding, list[str]]]:
    """The input, unless it is left out, with the names of its columns. None means a tensor of the request."""
    key = ("model", "inputs", name)
    argument = _as_stated(argument, options)
    if options.stack:
        return [(Binding(name, argument, options), options.stack)]
    stem, part = options.column or name, ""
    for spelled in (stem, name):
        if not part and spelled not in context.outputs and (match := _PART.fullmatch(spelled)):
            stem, part = match[1] if spelled == stem else stem, match[2].replace("nnzs", "lengths")
    binding = Binding(name, argument, options, part=options.part or part)
    if found := stem if options.column else spelled_like(stem, context.outputs):
        return [(binding, [found])]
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


def _read(context: Context, binding: Binding, names: Sequence[str], lists: set[str]) -> Binding:
    dtype = binding.argument.dtype
    kind = type_name(dtype) if dtype is not None and binding.holds_elements else None
    if not names and binding.name not in lists:
        return _own_tensor(context, binding, kind)
    columns = {
        name: context.column(name, TypeHint(kind, True if name in lists else None), binding.key)
        for name in names or [binding.name]
    }
    for name, column in columns.items():
        if column.offsets is None and binding.part:
            raise SpecError(f"the model takes {binding.name}, but {name} is not a list", key=binding.key)
        if column.offsets is None and binding.options.shapes_a_list:
            raise SpecError(f"{name} is not a list, so it cannot be padded or measured", key=(*binding.key, "pad"))
    return replace(binding, columns=columns)


def _own_tensor(context: Context, binding: Binding, kind: str | None) -> Binding:
    """The request carries the model's input under its own name, in its own shape."""
    request, name, shape = context.request, binding.name, binding.argument.shape
    described = request.describe(name, TypeHint(kind, shape=shape))
    if described.per_row:
        return replace(binding, columns={name: context.raw(name, TypeHint(kind, shape=shape))})
    if math.prod(shape or ()) < 1 or -1 in (shape or ()):
        raise SpecError(f"{name} has the shape {list(shape or ())}; only its first size may vary", key=binding.key)
    return replace(binding, shared=request.shared(described))


def fitted(bindings: Sequence[Binding]) -> list[Binding]:
    """Settles how each list fits. An input that only describes a list follows the one that holds its elements."""
    done = []
    for one in bindings:
        fits = {
            name: _fit(one, name, [other for other in bindings if name in other.columns])
            for name, column in one.columns.items()
            if column.offsets
        }
        done.append(replace(one, fits=fits))
    return done


def _fit(binding: Binding, name: str, readers: Sequence[Binding]) -> Fit:
    described = any(not one.holds_elements for one in readers)
    if not binding.part:
        return _own_fit(binding, name, described)
    matrices = [one for one in readers if not one.part]
    if binding.part == "lengths" and not any(one.holds_elements or one.part in _FLAT_PARTS for one in readers):
        # No padding reaches the model, so there is none to count.
        alone = _own_fit(binding, name, described)
        return replace(alone, form="matrix") if alone.form == "filled" else alone
    flat = [one for one in readers if one.part in _FLAT_PARTS or (one.part == "lengths" and not matrices)]
    # The parts of a flat list are one thing, so what the spec says of one holds for all.
    leaders = [one for one in flat if one.options.shapes_a_list or one.options.truncate] or flat[:1]
    if binding.part not in _FLAT_PARTS:
        leaders = [*matrices, *leaders] if binding.part == "lengths" else matrices or [binding]
    fits = {one.name: _own_fit(one, name, described) for one in leaders}
    choices = {fit for fit in fits.values() if binding.part in _FLAT_PARTS or _agrees(binding.options, fit)}
    if len({(fit.width, fit.is_flat, fit.side if binding.part != "lengths" else "") for fit in choices}) != 1 or (
        binding.part in _FLAT_PARTS and len(choices) > 1
    ):
        raise SpecError(
            f"{binding.name} describes {name}, which {listing(dict.fromkeys([*fits, binding.name]))} pad or cut in "
            "different ways",
            "Put `pad`, `side` and `truncate` on the input that holds the elements. If several do, give this one the\n"
            "`pad` of the one that it describes.",
            key=binding.key,
        )
    return next(fit for fit in fits.values() if fit in choices)


def _agrees(options: ModelInput, fit: Fit) -> bool:
    """Whether all that the spec says of a describing input holds for this fit."""
    side = options.side if "side" in options.model_fields_set else None
    said = ((options.pad or options.length, fit.width), (side, fit.side), (options.truncate, fit.truncate))
    return all(own in (None, other) for own, other in said)


def _own_fit(binding: Binding, name: str, described: bool) -> Fit:
    options, column, argument = binding.options, binding.columns[name], binding.argument
    fit = Fit(options.length or options.pad, options.truncate, "matrix", options.side, options.pad_value)
    if binding.part in (*_FLAT_PARTS, "lengths"):
        if options.length:
            return replace(fit, form="vector")
        return replace(fit, width=fit.width or column.longest, form="filled" if options.pad else "flat")
    shape = argument.shape or ()
    declared = math.prod(shape[shape[:1] == (-1,) :]) if len(binding.columns) == 1 and len(shape) > 1 else -1
    if declared < 1 or (argument.traced and column.longest):
        return replace(fit, width=fit.width or column.longest, form="vector" if options.length else "matrix")
    # Floats of a fixed number are a vector, unless something shows that they are a sequence.
    sequence = described or column.longest or column.of_events or options.truncate or options.shapes_a_list
    vector = options.length or (column.dtype.kind == "f" and not sequence)
    return replace(fit, width=fit.width or declared, form="vector" if vector else "matrix")
