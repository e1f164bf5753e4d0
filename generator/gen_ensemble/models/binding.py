"""Finds the columns that feed each input of a model."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gen_ensemble.columns import storage, type_name
from gen_ensemble.errors import Key, Problems, SpecError, listing, suggest
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.column import Column
from gen_ensemble.graph.request import Wanted
from gen_ensemble.models.base import Context
from gen_ensemble.models.signature import Argument
from gen_ensemble.spec.schema import ModelInput

# Merlin's names for the parts of a ragged list.
_PART = re.compile(r"(.+)__(values|offsets|lengths|nnzs)")


@dataclass(frozen=True)
class Binding:
    name: str
    argument: Argument
    options: ModelInput
    columns: Mapping[str, Column]
    # Which part of a ragged list the tensor is, if any.
    part: str = ""
    # A tensor that is the same for all rows, and so has no axis for them.
    shared: Value | None = None

    @property
    def key(self) -> Key:
        return ("model", "inputs", self.name)


def bind(context: Context, arguments: Mapping[str, Argument], given: Mapping[str, ModelInput]) -> list[Binding]:
    problems, bindings = Problems(), {}
    for name in given:
        if name not in arguments:
            key = ("model", "inputs", name)
            problems.add(SpecError(f"the model has no input {name}", suggest(name, arguments), key=key))
    if all(argument.shape is not None and argument.shape[:1] != (-1,) for argument in arguments.values()):
        shapes = listing(f"{name} {list(argument.shape or ())}" for name, argument in arguments.items())
        remedy = "Export it with a dynamic first axis."
        raise SpecError(f"no input of the model takes any number of rows: {shapes}", remedy, key=("model", "path"))
    # Only a list's values can tell its type, so they go first.
    for name in sorted(arguments, key=lambda name: not name.endswith("__values")):
        with problems.gather():
            bindings[name] = _bind(context, name, arguments[name], given.get(name, ModelInput()))
    problems.raise_any()
    return list(filter(None, map(bindings.get, arguments)))


def _spelling(name: str) -> str:
    """Python and TensorFlow cannot keep a name such as `Item_id-list`."""
    return re.sub(r"\W", "_", name).lower()


def _column_named(context: Context, name: str) -> str | None:
    alike = [column for column in context.outputs if _spelling(column) == _spelling(name)]
    return name if name in context.outputs else alike[0] if len(alike) == 1 else None


def _bind(context: Context, name: str, argument: Argument, options: ModelInput) -> Binding | None:
    key, ragged = ("model", "inputs", name), _PART.fullmatch(name)
    if options.column and options.stack:
        raise SpecError("`column` and `stack` exclude each other", "Keep one.", key=key)
    if options.shape is not None:
        argument = replace(argument, shape=tuple(options.shape), traced=False)
    if options.dtype and argument.dtype is None:
        argument = replace(argument, dtype=storage(options.dtype))
    names = options.stack or ([options.column] if options.column else [])
    if names and (aimed := _PART.fullmatch(names[0])) and names[0] not in context.outputs:
        ragged, names = aimed, [aimed[1]]
    part = ragged[2] if ragged and name not in context.outputs and not options.stack else ""
    stem, has_workflow = ragged[1] if ragged and part else name, context.spec.workflow is not None
    found = _column_named(context, stem)
    if not names and not found and argument.optional:
        return None
    if not names and not found and has_workflow and not argument.bypasses:
        raise SpecError(
            f"the model takes {name}, but the workflow has no such output",
            f"{suggest(stem, context.outputs)}\nSay what feeds it, as in `model: {{inputs: {{{name!r}: COLUMN}}}}`.",
            key=key,
        )
    kind = type_name(argument.dtype) if argument.dtype is not None and part in ("", "values") else None
    if not names and not found and not part and not options.pad:
        return _own_tensor(context, Binding(name, argument, options, {}), kind)
    wanted = Wanted(kind, True if part or options.pad else None)
    columns = {column: context.column(column, wanted, key) for column in names or [found or stem]}
    return Binding(name, argument, options, columns, part)


def _own_tensor(context: Context, binding: Binding, kind: str | None) -> Binding:
    """The request carries the model's input under its own name, in its own shape."""
    request, name, shape = context.request, binding.name, binding.argument.shape
    field = request.describe(name, Wanted(kind, shape=shape))
    if field.per_row:
        return replace(binding, columns={name: request.column(name, Wanted(kind, shape=shape))})
    if math.prod(shape or ()) < 1 or -1 in (shape or ()):
        raise SpecError(f"{name} has the shape {list(shape or ())}; only its first size may vary", key=binding.key)
    return replace(binding, shared=request.shared(field))
