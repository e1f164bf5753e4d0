"""Reads the Triton config beside a model that Merlin exported, so that `init` can draft the model's inputs."""

from __future__ import annotations

from pathlib import Path

from gen_ensemble import extras
from gen_ensemble.data.columns import OFFSETS, VALUES
from gen_ensemble.repository.check.model import read_model, type_name


def pytorch_inputs(model: Path) -> dict[str, dict[str, object]]:
    """Return the type and shape of each input that is not part of a list. TorchScript records neither."""
    folder = model.absolute().parent.parent
    if model.suffix != ".pt" or not (folder / "config.pbtxt").is_file():
        return {}
    exported = read_model(folder)
    used_names = read_tensors(model)
    batch_axis = [-1] if exported.config.max_batch_size else []
    return {
        tensor.name: {
            "dtype": type_name(tensor).removeprefix("TYPE_").lower().replace("fp", "float"),
            "shape": [*batch_axis, *(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)],
        }
        for tensor in exported.config.input
        if tensor.name in used_names and not tensor.name.endswith((VALUES, OFFSETS))
    }


def read_tensors(model: Path) -> set[str]:
    """Return the names that a model reads. Its config lists more: every output of the workflow, even labels."""
    torch = extras.require("torch", "torch")
    from gen_ensemble.models.pytorch.arguments import read_parameters

    try:
        module = torch.jit.load(model, "cpu")
    except RuntimeError:  # the build says what is wrong with the file
        return set()
    return {
        name
        for parameter in read_parameters(module)
        for name in ([parameter.name] if parameter.is_tensor else parameter.keys)
    }
