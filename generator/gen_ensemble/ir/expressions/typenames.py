"""How people and libraries spell types."""

from __future__ import annotations

import contextlib

import numpy as np

from gen_ensemble.data.columns import type_name

TYPES = (
    "bool",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "float",
    "float32",
    "float64",
    "str",
)


def column_type(name: str) -> str | None:
    """Our name for a type as NumPy, pandas or Merlin spell it. None if it has no tensor type."""
    name = {"str": "O", "string": "O", "boolean": "bool", "bool_": "bool", "object_": "O"}.get(name, name)
    for spelling in (name, name.lower()):
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            dtype = np.dtype(spelling)
            return type_name(dtype) if dtype.kind in "biufOUM" else None
    return None
