"""Exports a PyTorch, Keras or TensorFlow model, and finds how the rows become its inputs."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from typing import Any

import numpy as np

from gen_ensemble.data.columns import Array, blank
from gen_ensemble.errors import Problems, SpecError, suggest
from gen_ensemble.tools.export.capture import capture, flatten_inputs
from gen_ensemble.tools.export.draft import Draft, Trained
from gen_ensemble.tools.export.features import read_features
from gen_ensemble.tools.export.matching import match_tensor
from gen_ensemble.tools.export.wiring import Encoders, Wiring, add_item_vocabularies


def draft(trained: Trained) -> Draft:
    table = trained.table
    for name in trained.truncate if isinstance(trained.truncate, Mapping) else ():
        if name not in table.column_names:
            raise SpecError(f"the rows have no column {name}", suggest(name, table.column_names), where="truncate")
    features = read_features(table, trained.encoders)
    inputs = _rows_as_inputs(trained) if trained.inputs is None else trained.inputs
    tensors = flatten_inputs(inputs)
    # Only the saved file tells which inputs are read. The others, such as labels, need no explanation.
    captured = capture(trained.model, trained.method, [inputs], trained.folder)
    readings = {}
    problems = Problems()
    for name in captured.inputs:
        with problems.gather():
            readings[name] = match_tensor(name, tensors[name], features, table.num_rows)
    problems.raise_any()
    encoders = Encoders(trained.folder, table.column_names)
    wired = Wiring(readings, encoders, trained.truncate).inputs()
    if wider := _padded_further(tensors, wired):
        # The file has fixed the width of the rows' longest list, so it is saved again with that left open.
        saved = trained.folder / captured.section["path"]
        if saved.is_dir():
            shutil.rmtree(saved)
        saved.unlink(missing_ok=True)
        captured = capture(trained.model, trained.method, [inputs, tensors | wider], trained.folder)
    model = {**captured.section, "inputs": wired}
    add_item_vocabularies(encoders, features, readings, captured.outputs)
    sections = {"encoders": encoders.section, "model": model}
    return Draft({key: section for key, section in sections.items() if section}, dict(captured.outputs))


def _padded_further(tensors: Mapping[str, Array], wired: Mapping[str, Mapping[str, Any]]) -> dict[str, Array]:
    """Returns the lists that are padded to the longest in each batch, and their masks, with more padding."""
    sides = {entry["column"]: entry["side"] for entry in wired.values() if "side" in entry and "pad" not in entry}
    wider = {}
    for name, entry in wired.items():
        array = tensors[name]
        part = entry.get("part")
        if entry.get("column") in sides and part in (None, "mask", "padding"):
            filler = part == "padding" if part else entry.get("pad_value", blank(array.dtype))
            padding = np.full((len(array), 3, *array.shape[2:]), filler, array.dtype)
            wider[name] = np.hstack([padding, array] if sides[entry["column"]] == "left" else [array, padding])
    return wider


def _rows_as_inputs(trained: Trained) -> dict[str, Any]:
    if trained.encoders:
        remedy = "Give what training feeds the model for these rows: a tensor, a tuple or a dict."
        raise SpecError("a model with `encoders` does not take the rows as they are", remedy, where="inputs")
    return {name: trained.table[name].to_numpy() for name in trained.table.column_names}
