"""Recognises a file that PyTorch cannot load because it needs another library, as TorchRec's need FBGEMM."""

from __future__ import annotations

import contextlib
import re
import zipfile
from pathlib import Path

import torch

from gen_ensemble.errors import Error, listing

# TorchScript's code and an archive's JSON both write a call in this way.
_OPERATOR = re.compile(r"\bops\.(\w+)\.(\w+)")


def refuse_foreign_operators(path: Path) -> None:
    code = ""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith((".py", ".json"))]
        code = "\n".join(archive.read(name).decode(errors="replace") for name in members)
    missing = {
        f"{library}::{name}"
        for library, name in _OPERATOR.findall(code)
        if library not in ("aten", "prim") and not hasattr(getattr(torch.ops, library), name)
    }
    if missing:
        raise Error(
            f"the model calls {listing(sorted(missing), 4)}, which PyTorch and Triton's images do not have",
            "The file is intact, but needs another library. Export the model with PyTorch's own operators only.\n"
            "For TorchRec, wrap it in a module that takes plain tensors and calls its `EmbeddingBag`s directly.",
            where=path,
        )
