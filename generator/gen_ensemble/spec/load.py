"""A document to a `Spec`, or to every problem that it has."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gen_ensemble.errors import Key, Problem, SpecError, dotted, suggest
from gen_ensemble.models.checkpoints import refuse_checkpoint
from gen_ensemble.sections import Section
from gen_ensemble.spec.document import Document, read_document
from gen_ensemble.spec.rules import broken_rules
from gen_ensemble.spec.schema import Spec

_EXPECTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a mapping of keys",
    "model_type": "a mapping of keys",
}


def load_spec(path: Path, overrides: Sequence[str] = (), root: str | None = None) -> tuple[Spec, Document]:
    refuse_checkpoint(path)
    document = read_document(path)
    for assignment in overrides:
        document.override(assignment)
    if root is not None:
        document.put(("target", "root"), root, "--root")

    problems = [*document.repeated, *broken_rules(document.values, path.parent)]
    try:
        spec = Spec.model_validate(document.values)
        if not problems:
            return spec, document
    except ValidationError as error:
        problems += map(_explain, error.errors())
    raise SpecError.of(sorted(map(document.locate, problems), key=_line))


def _line(problem: Problem) -> int:
    line = problem.where.rpartition(":")[2]
    return int(line) if line.isdecimal() else 0


def _explain(error: ErrorDetails) -> Problem:
    key: Key = tuple(part for part in error["loc"] if part != "[key]")
    kind = error["type"]
    value = error["input"]
    shown = "nothing" if value is None else reprlib.repr(value)
    if kind in ("extra_forbidden", "invalid_key"):
        return Problem("unknown key", _nearest_key(key), key=key)
    if kind == "missing":
        return Problem(
            "this key is required",
            _section_at(key[:-1]).model_fields[str(key[-1])].description or "",
            key=key,
        )
    if kind == "literal_error":
        choices = re.findall(r"'([^']+)'", error["ctx"]["expected"])
        return Problem(f"{shown} is not a valid choice", suggest(value, choices), key=key)
    if kind in _EXPECTED:
        quote = kind == "string_type" and not isinstance(value, list | dict | None)
        return Problem(f"expected {_EXPECTED[kind]}, found {shown}", "Put it in quotes." if quote else "", key=key)
    if kind == "value_error":
        return Problem(str(error["ctx"]["error"]), key=key)
    return Problem(f"{shown} {error['msg'].partition(' ')[2]}", key=key)


def _nearest_key(key: Key) -> str:
    near = suggest(key[-1], _section_at(key[:-1]).model_fields)
    homes = [dotted(path) for path in _all_keys(Spec) if path[-1] == key[-1]]
    if homes and not near.startswith("Did"):
        return f"Did you mean {homes[0]!r}? Check the indentation."
    return near


def _sections(annotation: Any) -> Iterator[type[Section]]:
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def _section_at(key: Key) -> type[Section]:
    section: type[Section] = Spec
    parts = (part for part in key if isinstance(part, str))
    for part in parts:
        annotation = section.model_fields[str(part)].annotation
        if get_origin(annotation) is dict:
            next(parts)
        section = next(_sections(annotation))
    return section


def _all_keys(section: type[Section], prefix: Key = ()) -> Iterator[Key]:
    for name, field in section.model_fields.items():
        yield (*prefix, name)
        inner = (*prefix, name, "NAME") if get_origin(field.annotation) is dict else (*prefix, name)
        for child in _sections(field.annotation):
            yield from _all_keys(child, inner)
