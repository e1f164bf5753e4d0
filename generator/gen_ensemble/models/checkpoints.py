"""Recognises the checkpoints and pickles that training leaves behind, and says how to export each.

Nothing is unpickled. A pickle has the names of its modules as plain text, so its bytes are only searched.
"""

from __future__ import annotations

import bz2
import glob
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gen_ensemble.errors import Error

# The outermost object's class comes first in a pickle, and a checkpoint's keys are not far behind.
_SEARCHED_BYTES = 1 << 22
_PICKLE = rb"\x80[\x02-\x05]"
# Before 1.6, `torch.save` wrote a plain pickle, which begins with this number.
_OLD_TORCH = rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x78[\x01\x5e\x9c\xda]|\x1f\x8b": lambda: zlib.decompressobj(zlib.MAX_WBITS | 32),
    rb"BZh": bz2.BZ2Decompressor,
    rb"\xfd7zXZ|\x5d\x00\x00": lzma.LZMADecompressor,
}

_EXPORT_NETWORK = (
    "# raw: a DataFrame of a few hundred rows. batch: what training feeds the model for those rows.",
    'gen_ensemble.export("serving", model, rows=raw, inputs=batch, encoders={"item_id": item_encoder})',
)
_EXPORT_ESTIMATOR = ('gen_ensemble.export("serving", model, rows=raw)  # raw: a DataFrame of a few hundred rows',)
_EXPORT_FACTORS = (
    "# user_ids, item_ids: the id of each row and column of user_items. raw: a DataFrame with some user_id values.",
    'ids = {"user_id": user_ids, "item_id": item_ids}',
    'gen_ensemble.export("serving", model, rows=raw, inputs=user_items, encoders=ids)',
)
_CONSTRUCT = "model = MyModel(...)  # as in training"
_SCRIPT_IT = "Or save it with `torch.jit.script(model).save(PATH)` or `torch.export.save`."


@dataclass(frozen=True)
class _Kind:
    description: str
    # The Python that loads the file and exports its model. `PATH` stands for the file.
    lines: tuple[str, ...]
    # Another way to serve it.
    alternative: str = ""


def _pickled(library: str, export: tuple[str, ...], alternative: str = "") -> _Kind:
    description = f"a pickle or a joblib file of {library}, which a build never loads"
    return _Kind(description, ("model = joblib.load(PATH)", *export), alternative)


def _booster(library: str, save: str) -> _Kind:
    return _pickled(library, _EXPORT_ESTIMATOR, f"Or save it with `{save}`, and give `framework: {library.lower()}`.")


def _weights(description: str, *loading: str, alternative: str = "") -> _Kind:
    lines = (_CONSTRUCT, *loading, *_EXPORT_NETWORK)
    return _Kind(f"{description}: it has the weights, but not the code that runs them", lines, alternative)


# By the package that a pickle names first.
_PICKLES = {
    "sklearn": _pickled("scikit-learn", _EXPORT_ESTIMATOR),
    "xgboost": _booster("XGBoost", 'model.save_model("model.json")'),
    "lightgbm": _booster("LightGBM", 'booster.save_model("model.txt")'),
    "catboost": _booster("CatBoost", 'model.save_model("model.cbm")'),
    "implicit": _pickled("implicit", _EXPORT_FACTORS),
    "keras": _pickled("Keras", _EXPORT_NETWORK),
    "torch": _pickled("PyTorch", _EXPORT_NETWORK, _SCRIPT_IT),
}
# A module's name follows one of two opcodes. A pickle that names only scikit-learn's encoders holds no model.
_MODULE = rb"(?s)(?:c|\x8c.)(%b)\.(?!preprocessing|impute)[a-z_]" % "|".join(_PICKLES).encode()
_RECBOLE = _Kind(
    "a RecBole checkpoint: it has the weights, but not the code that runs them",
    (
        "config, model, dataset, *_ = recbole.quick_start.load_data_and_model(PATH)",
        "ids = {field: dataset.field2token_id[field] for field in (dataset.uid_field, dataset.iid_field)}",
        "# raw: a DataFrame of a few hundred rows. batch: the Interaction that holds those rows.",
        'gen_ensemble.export("serving", model, rows=raw, inputs=batch, encoders=ids, method="predict")',
    ),
)
_LIGHTNING = _Kind(
    "a Lightning checkpoint: it has the weights, but not the code that runs them",
    ('model = MyModule.load_from_checkpoint(PATH, map_location="cpu")', *_EXPORT_NETWORK),
    _SCRIPT_IT,
)
_WHOLE_MODULE = _Kind(
    "a PyTorch model that `torch.save` pickled, which a build never loads",
    ('model = torch.load(PATH, map_location="cpu", weights_only=False)', *_EXPORT_NETWORK),
    _SCRIPT_IT,
)
_SAFETENSORS = _weights("a safetensors file", "safetensors.torch.load_model(model, PATH)", alternative=_SCRIPT_IT)
_KERAS_WEIGHTS = _weights("a file of Keras weights", "model.load_weights(PATH)")
_KERAS_MODEL = _Kind(
    "a Keras model in the HDF5 format, which a build never loads",
    ("model = keras.models.load_model(PATH, compile=False)", *_EXPORT_NETWORK),
)
_TENSORFLOW_CHECKPOINT = _weights("a TensorFlow checkpoint", 'model.load_weights(PATH.removesuffix(".index"))')
# By a setting that only that class saves.
_IMPLICIT_CLASSES = {
    "use_cg.npy": "als.AlternatingLeastSquares",
    "verify_negative_samples.npy": "bpr.BayesianPersonalizedRanking",
    "neg_prop.npy": "lmf.LogisticMatrixFactorization",
}


def refuse_checkpoint(path: Path, last_resort: str = "") -> None:
    """Raise if the path is a file that only the user's own code can turn into a model."""
    kind = _kind_of(path) if path.is_file() else None
    if kind:
        code = [f"  {line}".replace("PATH", repr(str(path))) for line in kind.lines]
        task = "Run this where the model was trained, and then build serving/spec.yaml:"
        remedy = "\n".join(filter(None, [task, *code, kind.alternative, last_resort]))
        raise Error(f"this is {kind.description}", remedy, where=path)


def _kind_of(path: Path) -> _Kind | None:
    with path.open("rb") as file:
        start = file.read(_SEARCHED_BYTES)
    if start.startswith(b"PK\x03\x04"):
        return _kind_of_archive(path)
    # Its header is JSON, after the length of that.
    if re.match(rb'.{4}\x00{4}\{\s*"', start, re.DOTALL) and b'"data_offsets"' in start:
        return _SAFETENSORS
    if start.startswith(b"\x89HDF"):
        return _kind_of_hdf5(start)
    if path.suffix == ".index" and any(path.parent.glob(f"{glob.escape(path.stem)}.data-*")):
        return _TENSORFLOW_CHECKPOINT
    if re.match(_OLD_TORCH, start, re.DOTALL):
        return _kind_of_torch_pickle(start)
    content = _decompressed(start)
    module = re.search(_MODULE, content) if re.match(_PICKLE, content) else None
    return _PICKLES[module[1].decode()] if module else None


def _kind_of_hdf5(start: bytes) -> _Kind | None:
    """Tell Keras's files from data, which pandas saves in this format too."""
    if b"model_config" in start:
        return _KERAS_MODEL
    return _KERAS_WEIGHTS if re.search(rb"layer_names|\x00vars\x00", start) else None


def _decompressed(start: bytes) -> bytes:
    """Return the start of what joblib compressed, or else the bytes as they are."""
    for pattern, decompressor in _DECOMPRESSORS.items():
        if re.match(pattern, start):
            try:
                return decompressor().decompress(start, _SEARCHED_BYTES)
            except (zlib.error, lzma.LZMAError, OSError):
                break
    return start


def _kind_of_archive(path: Path) -> _Kind | None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2]: name for name in archive.namelist()}
            # TorchScript and `torch.export` write such a pickle too, beside their code.
            if "data.pkl" in members and members.keys().isdisjoint(("constants.pkl", "archive_format")):
                with archive.open(members["data.pkl"]) as pickle:
                    return _kind_of_torch_pickle(pickle.read(_SEARCHED_BYTES))
    except (zipfile.BadZipFile, zlib.error, RuntimeError):  # the model's framework reports a damaged file
        return None
    if "user_factors.npy" not in members:
        return None
    name = next((name for key, name in _IMPLICIT_CLASSES.items() if key in members), _IMPLICIT_CLASSES["use_cg.npy"])
    lines = (f"model = implicit.cpu.{name}.load(PATH)", *_EXPORT_FACTORS)
    return _Kind("a model of implicit: it has the factors, but not the ids that they belong to", lines)


def _kind_of_torch_pickle(content: bytes) -> _Kind:
    if b"recbole.config" in content:
        return _RECBOLE
    if b"pytorch-lightning_version" in content:
        return _LIGHTNING
    if b"_forward_hooks" in content:
        return _WHOLE_MODULE
    # A checkpoint is often a dict, with the weights under one of these keys, each of which follows its length.
    keys = ("model_state_dict", "state_dict", "model_state", "model", "net")
    part = next((f'["{key}"]' for key in keys if b"X%c\0\0\0%b" % (len(key), key.encode()) in content), "")
    loading = f'model.load_state_dict(torch.load(PATH, map_location="cpu"){part})'
    return _weights("a PyTorch state_dict", loading, alternative=_SCRIPT_IT)
