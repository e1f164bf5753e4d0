"""Decides how each request column travels: the spec first, then its reader, then the sample."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from gen_ensemble.codegen.expressions.zones import named_zone
from gen_ensemble.data.columns import STRING, Field, Scalar, TypeHint, default_marker, storage
from gen_ensemble.data.inference import Inferred
from gen_ensemble.data.rows import default_column
from gen_ensemble.errors import Error, Key, Problems, SpecError, suggest
from gen_ensemble.frontends.nvtabular.saved import Traits, Workflow
from gen_ensemble.frontends.nvtabular.traits import SPEC
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.spec.schema import InputSpec


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def declared_types(workflow: Workflow, sampled: Mapping[str, TypeHint]) -> dict[str, TypeHint]:
    """Where the schema lost a type, the sample's wins over the stored keys', provided that it can match them."""
    declared = {}
    for name, column in workflow.inputs.items():
        kind, shown = column.type, sampled.get(name, TypeHint())
        # Text does not tell floats from the integers of a column that has nulls.
        seen = None if shown.guessed and shown.type == "float64" else shown.type
        if name in workflow.proven and workflow.saved_inputs[name].type is None and seen:
            clash = (seen == "string") != (kind == "string") or seen == "timestamp"
            kind = kind if clash else seen
        declared[name] = TypeHint(kind, column.is_list)
    return declared


@dataclass(frozen=True)
class Inputs:
    rules: Mapping[str, InputSpec]
    # What the workflow's input schema and the sample say.
    declared: Mapping[str, TypeHint]
    sampled: Mapping[str, TypeHint]
    # The tables' columns and the features, which a misspelt name may mean.
    stored: Collection[str] = ()
    # The columns whose values leave as they came, so that no float may round their integers.
    exact: Collection[str] = ()
    # The columns that features are computed from. These keep their own type, so that no model's type changes a feature.
    feature_inputs: Collection[str] = ()
    # The columns that rules compare, or that identify rows. A reader that takes one as float32 gets a rounded copy.
    compared: Collection[str] = ()
    # The columns that any rule reads or returns. No client sends a table's column, so there they are all treated so.
    read_by_rules: Collection[str] = ()
    # By a table's column that has a prefix: its name without that, whose rule it follows too.
    unprefixed: Mapping[str, str] = field(default_factory=dict)
    # The columns that are lists unless an artifact or a rule tells otherwise.
    likely_lists: Collection[str] = ()
    # By column: how a guess at its type changed the way that it is written.
    notes: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.declared, *self.sampled, *self.rules]

    def _chosen(self, name: str, setting: str) -> tuple[Any, Key]:
        for pattern, rule in reversed(list(self.rules.items())):
            if _matches(name, pattern) and getattr(rule, setting) is not None:
                return getattr(rule, setting), ("inputs", pattern, setting)
        return None, ()

    def separator(self, name: str) -> str | None:
        chosen: str | None = self._chosen(name, "separator")[0]
        return chosen

    def _type(self, name: str, wanted: TypeHint) -> str | None:
        if chosen := self._chosen(name, "dtype")[0]:
            return str(chosen)
        shown = self.sampled.get(name, TypeHint())
        declared = self.declared.get(name, TypeHint()).type
        wanted_type = wanted.type
        # Digits in a text file are text if their reader wants that.
        if name in self.feature_inputs and shown.type and wanted.type != "string":
            wanted_type = None
        if name in self.compared and (wanted_type or declared) in ("float16", "float32"):
            # A list is most likely a vector, which would double in size.
            widened = wanted_type if wanted.is_list else "float64"
            # A few cells of text do not show that a column has only whole numbers.
            wanted_type = shown.type if shown.type and not shown.guessed else widened
        if taken := wanted_type or declared:
            return shown.type if name in self.exact and _would_round(shown, taken) else taken
        # Digits that are matched with text keys are text.
        if shown.guessed and wanted.fallback == "string":
            return "string"
        if not isinstance(shown, Inferred):
            return shown.type or wanted.fallback
        if shown.doubtful and wanted.fallback:
            return wanted.fallback
        if shown.respelled and shown.type != "string":
            self.notes[name] = (
                f"{name} is read as {shown.type}, since its cells are like {shown.respelled!r}. "
                f"To keep them as they are written, add `inputs: {{{name!r}: {{dtype: string}}}}`."
            )
        return shown.type or wanted.fallback

    def describe(self, name: str, wanted: TypeHint) -> Field:
        for pattern, rule in reversed(list(self.rules.items())):
            # Unlike other settings, this one may be null.
            if _matches(name, pattern) and "default" in rule.model_fields_set:
                column = self._without_default(name, wanted, isinstance(rule.default, list))
                return _with_default(column, rule.default, ("inputs", pattern, "default"))
        return self._without_default(name, wanted, likely_list=False)

    def _without_default(self, name: str, wanted: TypeHint, likely_list: bool) -> Field:
        known = [wanted, self.declared.get(name, TypeHint()), self.sampled.get(name, TypeHint())]
        kind = self._type(name, wanted)
        separator, separator_key = self._chosen(name, "separator")
        if kind is None and separator:
            kind = "string"
        if kind is None and self._chosen(name, "timezone")[0]:
            kind = "timestamp"
        if kind is None and name in self.declared:
            raise SpecError(
                f"no artifact tells the type of the column {name}: NVTabular saves none for a category, a time "
                "with a zone or a duration, and it has no vocabulary",
                f"Give a `sample`, or add `inputs: {{{name!r}: {{dtype: TYPE}}}}` with string, int64 or timestamp.",
            )
        if kind is None:
            near = suggest(name, [*self.declared, *self.sampled, *self.stored])
            raise SpecError(
                f"no artifact tells the type of the column {name}",
                f"{near}\nTo send such a column, add `inputs: {{{name!r}: {{dtype: int64}}}}`, with its type.".strip(),
            )
        is_list, key = self._chosen(name, "list")
        if separator and is_list is False:
            raise SpecError(f"{name} has a `separator`, so it is a list", "Remove one of these keys.", key=key)
        if separator:
            is_list, key = True, separator_key
        needed = next((hint.is_list for hint in known[:2] if hint.is_list is not None), None)
        if None not in (is_list, needed) and is_list != needed:
            raise SpecError(f"{name} is {'' if needed else 'not '}a list where it is used", "Remove this key.", key=key)
        if wanted.shape is not None and not is_list:
            own = Field(name, kind if wanted.shape[:1] == (-1,) else wanted.type or kind, shape=wanted.shape)
            return replace(own, null=_marker(name, kind, *self._chosen(name, "null_value"))) if own.per_row else own
        choices = (is_list, needed, known[2].is_list, likely_list or name in self.likely_lists)
        is_list = next(choice for choice in choices if choice is not None)
        marker = _marker(name, kind, *self._chosen(name, "null_value"))
        return Field(name, kind, is_list, marker, separator=separator)

    def says_list(self, name: str, default: bool) -> bool:
        chosen = self._chosen(name, "list")[0]
        return bool(self.separator(name)) or (default if chosen is None else bool(chosen))

    def describe_stored(self, name: str, wanted: TypeHint, shown: TypeHint) -> Field:
        """A table's column. Globs are about what clients send, so only a rule with its very name applies."""
        if name in self.rules and "default" in self.rules[name].model_fields_set:
            cause = f"a table supplies {name}, and a default is for what clients leave out"
            remedy = f"To fill its nulls, add a feature such as `{name}.fillna(0)`."
            raise SpecError(cause, remedy, key=("inputs", name, "default"))
        ruled_as = [key for key in (self.unprefixed.get(name, name), name) if key in self.rules]
        settings = {setting: value for key in ruled_as for setting, value in self.rules[key] if value is not None}
        own = Inputs(
            {name: InputSpec.model_construct(**settings)},
            self.declared,
            {name: shown if shown.type else self.sampled.get(name, shown)},
            exact=[name],
            feature_inputs=self.feature_inputs,
            compared={*self.compared, *self.read_by_rules},
            notes=self.notes,
        )
        column = own._without_default(name, wanted, likely_list=False)
        return column if own._chosen(name, "null_value")[0] not in (None, "none") else replace(column, null=None)

    def traits(self, name: str) -> Traits:
        (zone, key), order = self._chosen(name, "timezone"), self._chosen(name, "order")[0]
        try:
            if zone:
                named_zone(zone)
        except (Invalid, ValueError) as error:
            raise SpecError(str(error), key=key) from error
        return Traits(SPEC, zone, () if order == "value" else order and tuple(order))

    def refuse_unused(self, used: Collection[str]) -> None:
        problems, names = Problems(), [*used, *self.declared]
        names += [self.unprefixed[name] for name in names if name in self.unprefixed]
        for pattern in self.rules:
            if not any(_matches(name, pattern) for name in names):
                key = ("inputs", pattern)
                problems.add(SpecError("this matches no request column", suggest(pattern, names), key=key))
        problems.raise_any()


def _with_default(column: Field, default: object, key: Key) -> Field:
    try:
        # YAML reads a time as one, and JSON writes it as text.
        column = replace(column, default=json.dumps(default, allow_nan=False, default=lambda time: time.isoformat()))
        default_column(column, 1)
    except (Error, ValueError, TypeError, AttributeError) as error:
        kind = f"{'a list of ' if column.is_list else ''}{column.type}"
        remedy = "Choose a finite value of that type, or null." if default is not None else "Give it a `null_value`."
        raise SpecError(f"{default!r} cannot be a value of {column.name}, which is {kind}", remedy, key=key) from error
    return column


def _would_round(shown: TypeHint, kind: str) -> bool:
    if not isinstance(shown, Inferred) or "int" not in str(shown.type) or not kind.startswith("float"):
        return False
    return bool(shown.largest > 2 ** (np.finfo(kind).nmant + 1))


def _marker(name: str, kind: str, chosen: Scalar | None, key: Key) -> Scalar | None:
    dtype = storage(kind)
    if chosen is None:
        return default_marker(dtype)
    if chosen == "none":
        return None
    if dtype == STRING and isinstance(chosen, str) and "\0" not in chosen:
        return chosen
    if dtype.kind in "iu" and type(chosen) is int and np.iinfo(dtype).min <= chosen <= np.iinfo(dtype).max:
        return chosen
    if dtype.kind == "f" and not isinstance(chosen, bool):
        try:
            number = float(chosen)  # YAML reads -1e9 as text
        except (ValueError, OverflowError):
            number = math.inf
        if not abs(number) > float(np.finfo(dtype).max):
            return float(dtype.type(number))
    raise SpecError(
        f"{chosen!r} cannot be a value of {name}, which is sent as {kind}",
        "Choose a finite value of that type, or `none`.",
        key=key,
    )
