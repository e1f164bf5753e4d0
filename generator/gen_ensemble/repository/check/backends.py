"""Whether the image has a model's backend, and the model has the files that it needs."""

from __future__ import annotations

import ast
import shlex
import zipfile
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from gen_ensemble.errors import Problem, suggest
from gen_ensemble.repository import images
from gen_ensemble.repository.check.model import MODEL_FILES, ModelFolder, type_name

# The highest IR version and opset, up to each release whose ONNX Runtime is known.
_ONNX_LIMITS = {"25.02": (10, 21), "26.07": (13, 26)}


def check_backend(model: ModelFolder, reference: str) -> Iterator[Problem]:
    image = images.known_image(reference)
    backend = model.backend
    own_library = any(model.folder.glob(f"**/libtriton_{backend}.so"))
    if image and backend and backend not in image.backends and not own_library:
        other = images.default_image([backend])
        found = images.known_image(other)
        remedy = f"Use {other}." if found and backend in found.backends else suggest(backend, sorted(image.backends))
        yield model.problem(f"{reference} has no {backend} backend", remedy)
    if backend == "python" and shlex.quote(model.folder.name) != model.folder.name:
        yield model.problem("Triton passes this folder's name to a shell unquoted", "Use letters, digits and `_`.")
    if image and model.config.runtime and image.release < "24.01":
        yield model.problem("`runtime` is unknown before release 24.01", "Remove it, or use a newer image.")
    if backend == "onnxruntime" and model.config.max_batch_size and any(t.optional for t in model.config.input):
        yield model.problem("a batching ONNX model cannot have optional inputs", "Remove `optional`.")
    yield from _mixed_up_strings(model)
    defaults = [name for name, owner in MODEL_FILES.items() if owner == backend]
    names = [model.config.default_model_filename] if model.config.default_model_filename else defaults
    for folder in model.loaded if names and not model.config.runtime else ():
        path = next((folder / name for name in names if (folder / name).exists()), None)
        if path is None:
            yield Problem(
                "the model's file is missing", "Put it there, or set default_model_filename.", str(folder / names[0])
            )
        else:
            for cause, remedy in _file_faults(backend, path, image):
                yield Problem(cause, remedy, str(path))


def _mixed_up_strings(model: ModelFolder) -> Iterator[Problem]:
    """libtorch copies each request's strings from the start of the whole batch's list."""
    config = model.config
    native = model.backend == "pytorch" and config.runtime != "model.py"
    if native and config.max_batch_size > 1 and config.HasField("dynamic_batching"):
        for tensor in config.output:
            if type_name(tensor) == "TYPE_STRING":
                yield model.problem(
                    f"with dynamic batching, the pytorch backend gives one caller another's strings in {tensor.name}",
                    "Turn `dynamic_batching` off.",
                )


def _file_faults(backend: str, path: Path, image: images.Image | None) -> Iterator[tuple[str, str]]:
    if backend == "python":
        yield from _script_faults(path)
    elif backend == "onnxruntime":
        yield from _onnx_faults(path / "model.onnx" if path.is_dir() else path, image)
    elif backend == "pytorch" and path.suffix == ".pt" and not is_torchscript(path):
        yield "this is not TorchScript", "Save the model with `torch.jit.script(model).save(...)`."
    elif backend == "tensorflow" and path.is_dir() and not any(path.glob("saved_model.pb*")):
        yield "there is no saved_model.pb", "Copy the whole SavedModel folder here."


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _script_faults(path: Path) -> Iterator[tuple[str, str]]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError) as error:
        yield f"Python cannot parse it: {error}", "Mend that line."
        return
    names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "asname", "id")}
    if not names & {"TritonPythonModel", "*"}:
        yield "it defines no TritonPythonModel", "Name the model's class so."


def external_files(model: onnx.ModelProto) -> set[str]:
    tensors = onnx.external_data_helper._get_all_tensors(model)
    return {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}


def _onnx_faults(path: Path, image: images.Image | None) -> Iterator[tuple[str, str]]:
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except (OSError, DecodeError):
        model = onnx.ModelProto()
    if not model.graph.output:
        yield "this is not a whole ONNX model", "Export or copy it again."
    for name in sorted(external_files(model)):
        if name.startswith("/") or ".." in name.split("/") or not (path.parent / name).is_file():
            yield f"its data file {name} is not beside it", "Copy it there, under that relative name."
    limits = next((pair for release, pair in _ONNX_LIMITS.items() if image and image.release <= release), None)
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if limits and (model.ir_version > limits[0] or opset > limits[1]):
        yield (
            f"it has IR version {model.ir_version} and opset {opset}, above the image's {limits[0]} and {limits[1]}",
            "Export it with an older ir_version and opset, or use a newer image.",
        )
