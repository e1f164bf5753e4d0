"""Recognises an intact model file that was given to the wrong framework, so that nobody is told to copy it again."""

from __future__ import annotations

import re
from pathlib import Path

from gen_ensemble.errors import Error

# How each format begins, what to call it, and the way to serve it. With none, the framework's own advice applies.
_FORMATS: tuple[tuple[bytes, str, str | None], ...] = (
    (rb"\x80[\x02-\x05]", "a pickle or a joblib file, which a build never loads", None),
    (
        rb"\x78[\x01\x5e\x9c\xda]|\x1f\x8b|BZh|\xfd7zXZ|\x5d\x00\x00|\x04\x22\x4d\x18",
        "a compressed file, such as a pickle that joblib wrote, which a build never loads",
        None,
    ),
    (rb"CBM1", "a CatBoost model", "Give `framework: catboost`."),
    (rb"PK\x03\x04", "a zip archive, such as PyTorch, Keras and `numpy.savez` write", None),
    (rb"\x89HDF", "an HDF5 file, such as Keras's `.h5`", None),
)


def refuse_other_format(path: Path, remedy: str) -> None:
    """Raise if the file is in a known format. `remedy` says how to write a file that the framework reads."""
    with path.open("rb") as file:
        start = file.read(64)
    for pattern, description, own_remedy in _FORMATS:
        if re.match(pattern, start, re.DOTALL):
            raise Error(f"this is {description}", own_remedy or remedy, where=path)
