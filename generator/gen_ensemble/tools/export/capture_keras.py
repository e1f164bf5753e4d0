"""Saves a live Keras or TensorFlow model as a SavedModel.

TensorFlow cannot run after a fork, so the model is called in the user's process. Its graph is read first, and a model
that would draw random numbers or write to its variables is refused before it has run.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gen_ensemble.errors import Error, listing
from gen_ensemble.models.signature import TensorModel, Tensors
from gen_ensemble.models.tensorflow.connect import SavedModel
from gen_ensemble.models.tensorflow.keys import TensorFlowKeys
from gen_ensemble.models.worker import Failed
from gen_ensemble.runtime.runners.tensorflow_runner import reason, tf
from gen_ensemble.tools.export.capture_checks import Batch, LiveAnswers, record
from gen_ensemble.tools.export.capture_choice import Captured, Exporter, choose
from gen_ensemble.tools.export.capture_inputs import InputLayout, as_array, call_with, named_parts

_DRAWS = re.compile(r"Random|Multinomial|TruncatedNormal|CandidateSampler|^Rng")
_WRITES = re.compile(r"^Assign\w*VariableOp$|^Resource(Scatter|StridedSliceAssign)|^LookupTable(Insert|Remove)")
# These methods of Keras loop over batches in Python, and return what a call of the model gives.
_PLAIN_CALLS = (None, "predict", "predict_on_batch", "call", "__call__")


def capture_keras(
    model: Any, method: str | None, layout: InputLayout, batches: Sequence[Tensors], folder: Path
) -> Captured:
    if hasattr(model, "layers") and not getattr(model, "built", True) and not model.weights:
        raise Error("the model has no weights yet", "Train it, or load its weights, before you export it.")
    if _is_of_keras_3(model) and (backend := sys.modules["keras"].backend.backend()) != "tensorflow":
        remedy = "Save it as a `.keras` file, and load that in a process with `KERAS_BACKEND=tensorflow`."
        raise Error(f"a Keras model cannot be exported from the backend {backend}", remedy)
    call = _flat_call(model, method, layout)
    _refuse_side_effects(call, layout.arrays)
    reference = record(functools.partial(_answer, call), batches)

    def exporter(how: str, saved_call: Callable[..., Any], rows: int | None = None) -> Exporter:
        save = functools.partial(_save, saved_call, reference, rows)
        return Exporter(f"tf.saved_model.save{how}", "model", save, _open)

    exporters = [exporter("", call)]
    # Flat lists cannot be cut into batches of one size.
    if not reference.batch.flat_lists():
        sizes = dict.fromkeys([1, 2, reference.batch.rows])
        exporters += [exporter(f" for a batch of {rows}", call, rows) for rows in sizes]
    elif _fails_if_all_lists_are_empty(call, reference.batch):
        exporters.insert(0, exporter(" with a spare row", _with_spare_row(call, reference)))
    return choose("tensorflow", [[one] for one in exporters], reference, folder)


def _is_of_keras_3(model: Any) -> bool:
    return any(base.__module__.startswith("keras.src.") for base in type(model).__mro__)


def _flat_call(model: Any, method: str | None, layout: InputLayout) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Return a function from the flattened inputs to the named outputs."""
    is_keras = hasattr(model, "layers") and hasattr(model, "call")
    is_own_method = method is not None and not getattr(model, method).__module__.startswith(("keras.", "tf_keras."))
    if is_keras and method in _PLAIN_CALLS and (method == "call" or not is_own_method):
        function = model
        parameters = _call_parameters(model)
    else:
        function = _method_of(model, method)
        parameters = _parameters(function)
    # Keras calls a model for inference unless it is told otherwise, but a method may have its own default.
    if any(parameter.name == "training" for parameter in parameters):
        function = functools.partial(function, training=False)
    signature = inspect.Signature([parameter for parameter in parameters if parameter.name != "training"])
    return lambda tensors: dict(_named(call_with(function, signature, layout.make(tensors)), ()))


def _parameters(function: Any) -> list[inspect.Parameter]:
    """Python sees only `*args` and `**kwargs` in a concrete function, such as a signature of a loaded SavedModel."""
    is_concrete = isinstance(function, tf.types.experimental.ConcreteFunction)
    signature = function.function_type if is_concrete else inspect.signature(function)
    return list(signature.parameters.values())


def _call_parameters(model: Any) -> list[inspect.Parameter]:
    """Keras fills in `mask` unless it is given by name, so an item of a tuple must not be taken for it."""
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY) if parameter.name == "mask" else parameter
        for parameter in _parameters(model.call)
    ]
    return sorted(parameters, key=lambda parameter: parameter.kind)


def _method_of(model: Any, method: str | None) -> Any:
    if method is None and not callable(model):
        methods = [name for name in dir(model) if not name.startswith("_") and not hasattr(tf.Module, name)]
        methods = [name for name in methods if callable(getattr(model, name, None))]
        remedy = f"Name the one to serve as `method`. It has {listing(methods) or 'none'}."
        raise Error("the model has no `__call__` method", remedy)
    return model if method is None else getattr(model, method)


def _fails_if_all_lists_are_empty(call: Callable[..., Any], batch: Batch) -> bool:
    """A recurrent layer does, although it answers for an empty list that is beside a longer one."""
    inputs = batch.take([0])
    for name, (divider, _) in batch.flat_lists().items():
        inputs[name] = inputs[name][:0]
        inputs[divider] = np.zeros_like(inputs[divider])
    try:
        _answer(call, inputs)
    except Failed:
        return True
    return False


def _with_spare_row(call: Callable[..., Any], reference: LiveAnswers) -> Callable[..., Any]:
    """Return a call that adds a row whose lists have elements to each batch, and drops its answer."""
    batch = reference.batch
    # The shortest such row costs the least time.
    rows = [batch.take([row]) for row in batch.by_length()]
    spare = next((row for row in rows if all(array.size for array in row.values())), rows[-1])
    growing = [name for name, shape in reference.input_shapes.items() if shape[:1] == (-1,)]

    def call_with_spare_row(tensors: Mapping[str, Any]) -> dict[str, Any]:
        longer = {name: tf.concat([tensors[name], spare[name]], axis=0) for name in growing}
        return {name: answers[:-1] for name, answers in call({**tensors, **longer}).items()}

    return call_with_spare_row


def _named(result: Any, path: tuple[str | int, ...]) -> Iterator[tuple[str, Any]]:
    """Yield a result's tensors under their keys, or else as `output_0` and so on, as in Keras's own export."""
    if parts := result if isinstance(result, Mapping) else named_parts(result):
        for key, item in parts.items():
            yield from _named(item, (*path, str(key)))
    elif isinstance(result, list | tuple):
        for position, item in enumerate(result):
            yield from _named(item, (*path, position))
    elif isinstance(result, tf.Tensor):
        label = path if path and isinstance(path[0], str) else ("output", *(path or (0,)))
        yield "_".join(map(str, label)), result


def _type_of(array: Any) -> Any:
    return tf.string if array.dtype == object else tf.as_dtype(array.dtype)


def _graph_of(call: Callable[..., Any], arrays: Tensors, shapes: Mapping[str, Sequence[int | None]]) -> Any:
    """Return the call as a concrete function, which takes the tensors in `shapes` by their names."""
    specs = [tf.TensorSpec(shape, _type_of(arrays[name]), name) for name, shape in shapes.items()]
    unread = {name: array for name, array in arrays.items() if name not in shapes}

    def serve(*tensors: Any) -> Any:
        constants = {name: tf.constant(array, _type_of(array)) for name, array in unread.items()}
        return call(constants | dict(zip(shapes, tensors, strict=True)))

    return tf.function(serve).get_concrete_function(*specs)


def _refuse_side_effects(call: Callable[..., Any], arrays: Tensors) -> None:
    try:
        function = _graph_of(call, arrays, {name: array.shape for name, array in arrays.items()})
    except Exception:  # from the user's model, and reported when it is run or saved
        return
    definition = function.graph.as_graph_def()
    nodes = [*definition.node, *(node for inner in definition.library.function for node in inner.node_def)]
    operations = sorted({node.op for node in nodes})
    if draws := list(filter(_DRAWS.search, operations)):
        raise Error(
            f"the model draws random numbers ({listing(draws)}), so a request would get another answer each time",
            "Do not force `training=True` on a layer. Draw any other numbers once, and keep them in the model.",
        )
    if writes := list(filter(_WRITES.search, operations)):
        raise Error(
            f"the model changes its own state ({listing(writes)}), so one request would affect the next",
            "Leave the code that writes to its variables or tables out of what is served.",
        )


def _answer(call: Callable[..., Any], inputs: Tensors) -> Tensors:
    with _as_failure():
        outputs = call({name: tf.constant(array, _type_of(array)) for name, array in inputs.items()})
    return {name: as_array(tensor, name) for name, tensor in outputs.items()}


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from the user's model
        # A `tf.function` prints every value of the arguments that it refuses.
        raise Failed(reason(error).partition(" Received args: ")[0]) from error


def _save(call: Callable[..., Any], reference: LiveAnswers, rows: int | None, path: Path) -> None:
    """`rows` is the only size of batch that the file takes, or None if it takes any."""
    arrays = reference.batch.arrays
    shapes = {
        name: [size if size >= 0 else None if axis else rows for axis, size in enumerate(shape)]
        for name, shape in reference.input_shapes.items()
    }

    def shaped(tensors: Mapping[str, Any]) -> dict[str, Any]:
        """This gives flat scores their rows, and a lone row the axis that `squeeze` took."""
        answers = call(tensors)
        return {
            name: answers[name] if -1 in shape[1:] else tf.reshape(answers[name], shape)
            for name, shape in reference.output_shapes.items()
        }

    with _as_failure():
        function = _graph_of(shaped, arrays, shapes)
        fed = function.inputs[: len(shapes)]
        needed = _ancestors(function)
        read = {name: shape for (name, shape), tensor in zip(shapes.items(), fed, strict=True) if tensor.op in needed}
        if read != shapes:
            function = _graph_of(shaped, arrays, read)
        tf.saved_model.save(_holder_of(function), str(path), {"serving_default": function})
    # Nothing needs it, and it differs from run to run.
    (path / "fingerprint.pb").unlink(missing_ok=True)


def _ancestors(function: Any) -> set[Any]:
    """Return the operations that a function's outputs are computed from."""
    found = set()
    pending = [tensor.op for tensor in function.outputs]
    while pending:
        if (operation := pending.pop()) not in found:
            found.add(operation)
            pending += [tensor.op for tensor in operation.inputs]
    return found


def _holder_of(function: Any) -> Any:
    """Return an object that holds just the variables and tables that a function reads.

    Saving the model itself would save its optimizer too, and leave traced functions on it.
    """
    holder = tf.Module()
    holder.weights = list(function.variables)
    captured = {id(tensor) for tensor in function.captured_inputs}
    holder.tables = [table for table in _live_tables() if id(table._resource_handle) in captured]
    return holder


def _live_tables() -> list[Any]:
    """A graph does not tell which tables it reads, and Keras does not track all of a model's."""
    return [
        resource
        for resource in gc.get_objects()
        if issubclass(type(resource), tf.saved_model.experimental.TrackableResource)
    ]


def _open(path: Path, scratch: Path) -> TensorModel:
    return SavedModel(path, scratch, TensorFlowKeys(path=path.name, runtime="onnx"))
