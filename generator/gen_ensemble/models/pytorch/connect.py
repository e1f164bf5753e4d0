"""Connects a PyTorch model, after telling a TorchScript file from a `torch.export` archive."""

from __future__ import annotations

import zipfile

from gen_ensemble import extras
from gen_ensemble.codegen.model_interface import Connected, Context
from gen_ensemble.errors import Error
from gen_ensemble.models.framework import TensorKeys
from gen_ensemble.models.other_formats import refuse_other_format
from gen_ensemble.models.wiring import wire
from gen_ensemble.repository.check.backends import is_torchscript


def connect(context: Context, keys: TensorKeys) -> Connected:
    path = context.path
    members = []
    if path.is_file() and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = [name.rpartition("/")[2] for name in archive.namelist()]
    exported = "archive_format" in members or "serialized_exported_program.json" in members
    if not exported and not (members and is_torchscript(path)):
        remedy = "Save the model with `torch.jit.script(model).save(PATH)`, `torch.jit.trace` or `torch.export.save`."
        if path.is_file():
            refuse_other_format(path, remedy)
        raise Error("this is truncated, or no model file", remedy, where=path)
    extras.locate("torch", "torch")
    from gen_ensemble.models.pytorch.exported import Exported
    from gen_ensemble.models.pytorch.script import Script

    if exported:
        return wire(context, keys, Exported(path, context.scratch, [*context.described, *keys.inputs], context.outputs))
    return wire(context, keys, Script(path, context.scratch, keys))
