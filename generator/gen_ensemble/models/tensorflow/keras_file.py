"""Exports a `.keras` file as a SavedModel, without running any code that is stored in it."""

from __future__ import annotations

import importlib
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gen_ensemble import extras
from gen_ensemble.errors import Error, listing
from gen_ensemble.models.tensorflow import child

_EXPORT = "Where the model was trained, call `model.export(FOLDER)`, and give that folder as `model.path`."
# TensorFlow cannot save an input with such a character in its name.
_UNSAVABLE = re.compile(r"[^A-Za-z0-9_./-]")


def export(path: Path, target: Path) -> Path:
    try:
        with zipfile.ZipFile(path) as archive:
            config, metadata = (json.loads(archive.read(f"{name}.json")) for name in ("config", "metadata"))
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise Error("this is not a whole `.keras` file", f"Copy it again. Or: {_EXPORT}", where=path) from error
    if lambdas := list(_lambdas(config)):
        cause = f"its Lambda layer {listing(lambdas)} is Python code, which Keras's safe mode does not load"
        raise Error(cause, _EXPORT, where=path)
    library = "tf_keras" if str(metadata.get("keras_version")).startswith("2.") else "keras"
    extras.locate(library, "tensorflow")
    try:
        child.run("keras_file", library, path, target)
    except child.JobFailed as error:
        # Keras wraps a cause in the config of each layer around it.
        cause = str(error).rpartition("Exception encountered: ")[2].partition(" Make sure")[0]
        cause = " ".join(cause.split())
        raise Error(f"Keras cannot load and export it in safe mode: {cause[:400]}", _EXPORT, where=path) from error
    return target


def _lambdas(config: Any) -> Iterator[str]:
    """Yield the names of the Lambda layers that hold Python code, at any depth of a Keras config."""
    if isinstance(config, dict):
        if config.get("class_name") == "Lambda" and '"__lambda__"' in json.dumps(config):
            yield config["config"]["name"]
        config = list(config.values())
    if isinstance(config, list):
        for inner in config:
            yield from _lambdas(inner)


def job(library: str, path: str, target: str) -> None:
    """Load the file with Keras and export it. This runs in the child process."""
    keras = importlib.import_module(library)
    tf = importlib.import_module("tensorflow")
    model = keras.models.load_model(path, compile=False, safe_mode=True)

    def spec(tensor: Any) -> Any:
        return tf.TensorSpec(tensor.shape, tensor.dtype, _UNSAVABLE.sub("_", tensor.name))

    if library == "keras" and any(
        _UNSAVABLE.search(model_input.name) for model_input in getattr(model, "inputs", None) or ()
    ):
        model.export(target, input_signature=[keras.tree.map_structure(spec, model.input)])
    else:
        model.export(target)
    # Nothing needs it, and it differs from run to run.
    Path(target, "fingerprint.pb").unlink(missing_ok=True)
