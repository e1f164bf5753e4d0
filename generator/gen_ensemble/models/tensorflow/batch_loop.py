"""Puts a SavedModel inside a loop that gives it batches of the size that it takes. See `models/rebatched.py`.

It runs as a child process: see `child.py`.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gen_ensemble.runtime.runners.tensorflow_runner import arguments, tf


def job(source: str, signature: str, target: str, settings: str) -> None:
    """Write at `target` a SavedModel whose signature takes any number of rows. `settings` is JSON."""
    loop = json.loads(settings)
    loaded = tf.saved_model.load(source)
    function = loaded.signatures[signature]
    specs = [
        tf.TensorSpec(tensor.shape if name in loop["shared"] else [None, *loop["inputs"][name]], tensor.dtype, name)
        for name, tensor in arguments(function).items()
    ]

    def serve(*tensors: Any) -> dict[str, Any]:
        inputs = dict(zip(arguments(function), tensors, strict=True))
        rows = next(tf.shape(tensor)[0] for name, tensor in inputs.items() if name not in loop["shared"])

        def call(positions: Any) -> dict[str, Any]:
            index = positions % rows
            batch = {
                name: tensor if name in loop["shared"] else tf.gather(tensor, index) for name, tensor in inputs.items()
            }
            answers = function(**batch)
            return {name: answers[name] for name in loop["outputs"]}

        if loop["is_minimum"]:
            results = call(tf.range(tf.maximum(rows, loop["rows"])))
        else:
            calls = (rows + loop["rows"] - 1) // loop["rows"]
            types = {name: function.structured_outputs[name].dtype for name in loop["outputs"]}
            positions = tf.reshape(tf.range(calls * loop["rows"]), [-1, loop["rows"]])
            stacks = tf.map_fn(call, positions, fn_output_signature=types)
            results = {
                name: stack if name in loop["squeezed"] else _merge_first_axes(stack) for name, stack in stacks.items()
            }
        return {name: tf.ensure_shape(results[name][:rows], [None, *sizes]) for name, sizes in loop["outputs"].items()}

    holder = tf.Module()
    holder.model = loaded
    tf.saved_model.save(holder, target, {signature: tf.function(serve).get_concrete_function(*specs)})
    # Nothing needs it, and it differs from run to run.
    Path(target, "fingerprint.pb").unlink(missing_ok=True)


def _merge_first_axes(stack: Any) -> Any:
    """Turn `[calls, rows of a call, ...]` into `[rows, ...]`."""
    return tf.reshape(stack, tf.concat([[-1], tf.shape(stack)[2:]], 0))
