"""The section that describes a model, derived from the frameworks' own keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from gen_ensemble.errors import Key, Problem
from gen_ensemble.models.framework import ModelKeys, placed
from gen_ensemble.models.registry import FRAMEWORKS
from gen_ensemble.sections import Section


def _all_keys() -> dict[str, FieldInfo]:
    """Lists the keys in the manual's order: every model's, each framework's own, and those that several share."""
    fields: dict[str, FieldInfo] = {}
    takers: Counter[str] = Counter()
    for framework in FRAMEWORKS.values():
        for name, field in framework.keys.model_fields.items():
            first = fields.setdefault(name, field)
            if (first.rebuild_annotation(), first.default) != (field.rebuild_annotation(), field.default):
                raise TypeError(f"{framework.name} gives the key {name} another type or default than it already has")
            takers[name] += 1
    order = sorted(fields, key=lambda name: (name not in ModelKeys.model_fields, takers[name] > 1))
    return {name: fields[name] for name in order}


_KEYS = _all_keys()

if TYPE_CHECKING:

    class ModelSpec(ModelKeys):
        """Any other key is read through `Framework.own_keys`."""

        framework: str

else:
    ModelSpec = create_model(
        "ModelSpec",
        __base__=Section,
        framework=(Literal[tuple(FRAMEWORKS)], Field(description="What trained the model.")),
        **{
            name: (field.rebuild_annotation(), Field(field.default, description=field.description))
            for name, field in _KEYS.items()
        },
    )


def model_rules(model: dict[Any, Any], spec_path: Key, has_workflow: bool) -> Iterator[Problem]:
    """Yields what is wrong with the raw values of the model at this path in the spec."""
    framework = FRAMEWORKS.get(str(model.get("framework")))
    if framework is None:
        return
    for name, value in model.items():
        if name not in _KEYS or name in framework.keys.model_fields:
            continue
        # Spelling out a default's name is harmless.
        if not (isinstance(value, str) and value == _KEYS[name].default):
            yield Problem(f"{framework.name} models do not take this key", "Remove it.", key=(*spec_path, name))
    for problem in framework.rules(model, has_workflow):
        yield placed(problem, spec_path)
