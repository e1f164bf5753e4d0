"""Connects a CatBoost model: reads it, converts it to ONNX, and feeds it numbers and the hashes of categories."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gen_ensemble.codegen.calls import never_empty, onnx_step
from gen_ensemble.codegen.column import common_rows
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.model_interface import Connected, Context
from gen_ensemble.errors import Error
from gen_ensemble.models.catboost.cbm_file import MARK, read_cbm
from gen_ensemble.models.catboost.check import check_against_library
from gen_ensemble.models.catboost.city_hash import category_hashes
from gen_ensemble.models.catboost.convert import HASHES, NUMBERS, convert
from gen_ensemble.models.catboost.features import CatBoostInputs
from gen_ensemble.models.catboost.json_file import read_json
from gen_ensemble.models.catboost.model import CatBoostModel, Unsupported
from gen_ensemble.models.other_formats import refuse_other_format

if TYPE_CHECKING:
    from gen_ensemble.models.catboost.keys import CatBoostKeys

_SAVE = 'model.save_model("model.cbm")'


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    """Turn whatever a bad file leads to into an error that names it."""
    try:
        yield
    except Unsupported as error:
        cause, remedy = error.args
        raise Error(cause, remedy, where=path) from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, struct.error) as error:
        cause = "this file is damaged, or is not a CatBoost model"
        raise Error(cause, f"Save it again, with `{_SAVE}`.", where=path) from error


def read_model(path: Path) -> CatBoostModel:
    if not path.is_file():
        raise Error("this is a folder", f"Give the file that `{_SAVE}` wrote.", where=path)
    content = path.read_bytes()
    is_binary = content.startswith(MARK)
    if not is_binary:
        refuse_other_format(path, f"Save the model with `{_SAVE}`.")
    with _reporting(path):
        model = read_cbm(content) if is_binary else read_json(content)
        positions = sorted(feature.position for feature in (*model.numeric, *model.categorical))
        if not positions or positions != list(range(model.width)):
            raise ValueError("features are missing")
    return model


def connect(context: Context, keys: CatBoostKeys) -> Connected:
    model = read_model(context.path)
    features = CatBoostInputs(context, keys.inputs, model)
    with _reporting(context.path):
        graph = convert(model)
    matches_library = check_against_library(model, graph, context.path)
    rows = common_rows(features.columns)
    inputs = {}
    if features.numbers:
        inputs[NUMBERS] = never_empty(Value.append(*features.numbers, axis=1), rows)
    if features.categories:
        texts = never_empty(Value.append(*features.categories, axis=1), rows)
        inputs[HASHES] = category_hashes(texts).shaped(-1, len(features.categories))
    step = onnx_step(context.name, graph.whole(), max_batch_size=context.serving.max_rows)
    return Connected(step, inputs, rows, notes=features.notes, matches_library=matches_library)
