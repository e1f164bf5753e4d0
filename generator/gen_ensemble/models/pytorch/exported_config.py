"""What the Triton config beside an exported model knows, and the model's own file does not."""

from __future__ import annotations

from pathlib import Path

from gen_ensemble import extras
from gen_ensemble.data.columns import OFFSETS, VALUES
from gen_ensemble.repository.check.model import read_model, type_name


def pytorch_inputs(model: Path) -> dict[str, dict[str, object]]:
    """The type and shape of each tensor that is no list. TorchScript records neither."""
    folder = model.absolute().parent.parent
    if model.suffix != ".pt" or not (folder / "config.pbtxt").is_file():
        return {}
    exported = read_model(folder)
    read, batch = read_tensors(model), [-1] if exported.config.max_batch_size else []
    return {
        tensor.name: {
            "dtype": type_name(tensor).removeprefix("TYPE_").lower().replace("fp", "float"),
            "shape": [*batch, *(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)],
        }
        for tensor in exported.config.input
        if tensor.name in read and not tensor.name.endswith((VALUES, OFFSETS))
    }


def read_tensors(model: Path) -> set[str]:
    """A config lists the workflow's every output, labels too."""
    torch = extras.require("torch", "torch")
    from gen_ensemble.models.pytorch.arguments import read_parameters

    try:
        module = torch.jit.load(model, "cpu")
    except RuntimeError:  # the build says what is wrong with the file
        return set()
    return {name for one in read_parameters(module) for name in ([one.name] if one.is_tensor else one.keys)}
