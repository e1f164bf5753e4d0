"""A warm-up for the model's step, from the sample. Triton's own random data would be invalid ids."""

from __future__ import annotations

from pathlib import Path

from tritonclient.utils import serialize_byte_tensor

from gen_ensemble.data.columns import STRING
from gen_ensemble.repository.config import read_config, write_config
from gen_ensemble.repository.steps import Wired
from gen_ensemble.repository.write import write_content
from gen_ensemble.runtime.ensemble import Tensors


def add_warmup(repository: Path, model: Wired, traced: Tensors) -> None:
    folder = repository / model.step.name
    config = read_config(folder)
    arrays = [traced[model.inputs[tensor.name]] for tensor in config.input]
    # Triton has no way to write an empty warm-up tensor.
    if config.model_warmup or not all(array.size for array in arrays):
        return
    sample = config.model_warmup.add(name="sample", batch_size=1)
    for number, (tensor, array) in enumerate(zip(config.input, arrays, strict=True)):
        array = array[:1] if config.max_batch_size else array
        given = sample.inputs[tensor.name]
        given.data_type, given.input_data_file = tensor.data_type, f"input_{number}"
        given.dims.extend(array.shape[config.max_batch_size > 0 :] or [1])
        data = serialize_byte_tensor(array).item() if array.dtype == STRING else array.tobytes()
        write_content(data, folder / "warmup" / given.input_data_file)
    write_config(config, folder)
