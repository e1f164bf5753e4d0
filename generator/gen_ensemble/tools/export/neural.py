"""Exports a PyTorch, Keras or TensorFlow model, and finds how the rows become its inputs."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from typing import Any

import numpy as np

from gen_ensemble.data.columns import Array, blank
from gen_ensemble.errors import Error, Problems, SpecError, listing, suggest
from gen_ensemble.tools.export.capture import Captured, capture, flatten_inputs
from gen_ensemble.tools.export.capture_checks import FailsOnInputs
from gen_ensemble.tools.export.capture_inputs import as_array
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
    if trained.inputs is None:
        inputs, captured = _capture_with_rows(trained)
    else:
        inputs = trained.inputs
        captured = capture(trained.model, trained.method, [inputs], trained.folder)
    tensors = flatten_inputs(inputs)
    readings = {}
    problems = Problems()
    # Only the saved file tells which inputs are read. The others, such as labels, need no explanation.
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


def _capture_with_rows(trained: Trained) -> tuple[dict[str, Array], Captured]:
    """Saves a model that takes the rows' columns as they are, and also returns those as its inputs."""
    remedy = "Give as `inputs` what training feeds the model for these rows: a tensor, a tuple or a dict."
    if trained.encoders:
        raise SpecError("a model with `encoders` does not take the rows as they are", remedy, where="inputs")
    inputs = {}
    blanked = []
    for name in trained.table.column_names:
        try:
            inputs[name] = as_array(trained.table[name].to_numpy(), name)
        except Error:
            # The column does no harm unless the model reads it, so blank text holds its place until that is known.
            inputs[name] = np.full(trained.table.num_rows, "", object)
            blanked.append(name)

    def refusal(names: list[str]) -> SpecError:
        cause = (
            f"the model cannot be given {listing(names)} as in the rows, since no tensor holds lists, times or nulls"
        )
        return SpecError(cause, f"{remedy}\nOr leave out of `rows` what the model does not read.", where="inputs")

    try:
        captured = capture(trained.model, trained.method, [inputs], trained.folder)
    except FailsOnInputs as error:
        if not blanked:
            raise
        raise Error.of([*error.problems, *refusal(blanked).problems]) from error
    if read := [name for name in blanked if name in captured.inputs]:
        raise refusal(read)
    return inputs, captured
