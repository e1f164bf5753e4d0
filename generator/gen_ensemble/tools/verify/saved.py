"""Answers kept in a file, to compare with later and without the artifacts."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable

import numpy as np

from gen_ensemble.data.columns import STRING, Array
from gen_ensemble.errors import Error
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.verify.report import Report, VerifyOptions
from gen_ensemble.tools.verify.stages import as_columns


def _packed(array: Array) -> Array:
    """Text becomes one JSON string, since NumPy would pad every string to the longest."""
    return np.array(json.dumps([array.shape, array.ravel().tolist()])) if array.dtype == STRING else array


def _unpacked(array: Array) -> Array:
    if array.dtype.kind != "U":
        return array
    if array.ndim:  # an earlier release saved the strings themselves
        return array.astype(STRING)
    shape, texts = json.loads(array.item())
    return np.array(texts, STRING).reshape(shape)


def saved_answers(
    options: VerifyOptions, answers: list[tuple[Tensors, Tensors]], send: Callable[[Tensors], Tensors], report: Report
) -> None:
    if options.expect:
        saved: dict[str, tuple[Tensors, Tensors]] = {}
        try:
            with np.load(options.expect) as file:
                for key, array in file.items():
                    number, side, name = key.split("/", 2)
                    saved.setdefault(number, ({}, {}))[int(side)][name] = _unpacked(array)
        except (ValueError, zipfile.BadZipFile, EOFError) as error:
            raise Error(
                "this is not a file of saved answers", "Write one with --save.", where=options.expect
            ) from error
        for number, (request, answer) in saved.items():
            if set(request) != set(answers[-1][0]):
                raise Error("these answers are for other inputs", "Save them again.", where=options.expect)
            # A new output changes nothing for a client that was content with the saved ones.
            served = {name: tensor for name, tensor in send(request).items() if name in answer}
            report.compare("saved answers", as_columns(served), as_columns(answer), f"request {number}")
        report.checked.append(f"{len(saved)} saved answers")
    if options.save and not report.differences:
        arrays = {
            f"{number}/{side}/{name}": _packed(array)
            for number, pair in enumerate(answers)
            for side, tensors in enumerate(pair)
            for name, array in tensors.items()
        }
        with options.save.open("wb") as target:
            np.savez_compressed(target, **arrays)
