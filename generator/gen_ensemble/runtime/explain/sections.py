"""Runs a repository's `explain.onnx` on what its served steps computed for a request."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from gen_ensemble.data.columns import INT64, Array
from gen_ensemble.errors import Error
from gen_ensemble.repository.explanation import ASKED_ITEMS, ASKED_USER, EXPLANATION, METADATA_KEY, ExplainLayout
from gen_ensemble.repository.stages import Stage
from gen_ensemble.runtime.ensemble import Ensemble, Tensors
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session
from gen_ensemble.runtime.stages import TracedRequest, Tracer

_INPUTS = "inputs"


class ExplainSection:
    """Some columns of one length, and some settings that each have one value."""

    def __init__(self, columns: Mapping[str, Tensors], times: list[str]) -> None:
        self._columns = columns
        self._times = times
        self.names = list(columns)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]["values"].ravel()

    def cell(self, name: str, row: int) -> Any:
        """Returns a plain value, a list of them, or None for null."""
        parts = self._columns[name]
        cells = slice(*parts["offsets"][row : row + 2]) if "offsets" in parts else row
        values = parts["values"][cells].ravel()
        nulls = parts["null"][cells].ravel() if "null" in parts else np.zeros(len(values), bool)
        if name in self._times:
            values = np.datetime_as_string(values.astype("M8[ns]"), "auto", "UTC")
        plain = [None if null or _is_nan(value) else value for value, null in zip(values.tolist(), nulls, strict=True)]
        return plain if "offsets" in parts or len(plain) != 1 else plain[0]

    def without(self, *names: str) -> ExplainSection:
        return ExplainSection({name: parts for name, parts in self._columns.items() if name not in names}, self._times)

    def failures(self, row: int) -> list[str]:
        """Returns the names of the conditions that are false in this row."""
        return [name for name in self.names if not self[name][row]]


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


class Sections:
    def __init__(self, sections: Mapping[str, Mapping[str, Tensors]], times: list[str]) -> None:
        self._sections = sections
        self._times = times
        self.names = list(sections)

    def __call__(self, *path: str) -> ExplainSection:
        """A section that the graph lacks is empty."""
        return ExplainSection(self._sections.get(":".join(path), {}), self._times)


class ExplanationGraph:
    def __init__(self, repository: Path, ensemble: Ensemble) -> None:
        if not (repository / EXPLANATION).is_file():
            raise Error(
                "an earlier gen-ensemble built it, without what `explain` reads", "Build it again.", where=repository
            )
        self._session = open_session(str((repository / EXPLANATION).resolve()))
        metadata = self._session.get_modelmeta().custom_metadata_map[METADATA_KEY]
        self._layout = TypeAdapter(ExplainLayout).validate_python(json.loads(metadata))
        probes = {name: {"values": probe} for name, probe in self._layout.inputs.items()}
        self.trace = Tracer(repository, ensemble, [Stage(_INPUTS, probes)])

    def sections(self, traced: TracedRequest, user: int, items: Array) -> Sections:
        """`items` are rows of the catalog. There is at least one, since some kernels crash on none."""
        given = {name: parts["values"] for name, parts in traced.stages[_INPUTS].items()}
        given |= {ASKED_USER: np.array([user], INT64), ASKED_ITEMS: np.asarray(items, INT64)}
        names = [output.name for output in self._session.get_outputs()]
        inputs = {argument.name: given[argument.name] for argument in self._session.get_inputs()}
        outputs = dict(zip(names, self._session.run(names, inputs), strict=True))
        return Sections(
            {
                section: {
                    name: {part: outputs[output] for part, output in parts.items()} for name, parts in columns.items()
                }
                for section, columns in self._layout.sections.items()
            },
            self._layout.times,
        )
