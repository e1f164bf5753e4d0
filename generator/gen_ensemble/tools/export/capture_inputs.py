"""Takes what training feeds a model apart into named arrays, and puts such arrays together in that form again.

A saved model takes only plain tensors. The live one may take tuples, dicts, a library's own batch class or the jagged
and ragged tensors of TorchRec and TensorFlow. Those are told by their attributes, so no library need be installed.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Error
from gen_ensemble.models.signature import Tensors

# It makes one part of the inputs from tensors, which it finds by name.
Maker = Callable[[Mapping[str, Any]], Any]
_UNNAMED = "input"


class InputLayout:
    """The form of a model's inputs, with the arrays of the batch that it was read from."""

    def __init__(self, inputs: Any, like: InputLayout | None = None) -> None:
        """`like` is the layout of an earlier batch, whose names this one must have too."""
        self.arrays: Tensors = {}
        self._like = like
        self.make = self._read(inputs, _UNNAMED)
        if not self.arrays:
            raise Error("`inputs` holds no tensor", "Give what training feeds the model: a tensor, a tuple or a dict.")

    def _read(self, value: Any, name: str) -> Maker:
        if _is_setting(value):
            return lambda tensors: value
        if hasattr(value, "length_per_key") and hasattr(value, "lengths"):
            return self._read_keyed_jagged(value)
        if hasattr(value, "lengths") and hasattr(value, "weights_or_none"):
            return self._read_jagged(value, name)
        if hasattr(value, "row_splits"):
            return self._read_ragged(value, name)
        if _is_dataclass(value):
            return self._read_dataclass(value, name)
        if isinstance(value, Mapping) or hasattr(value, "columns"):
            return self._read_mapping(value, name)
        if isinstance(value, tuple) or (isinstance(value, list) and not _is_nested_list(value)):
            return self._read_sequence(value, name)
        return self._add(name, as_array(value, name))

    def _add(self, name: str, array: Array) -> Maker:
        if name in self.arrays:
            raise Error(f"`inputs` holds two tensors named {name}", "Give each key a name of its own.")
        self.arrays[name] = array
        return lambda tensors: tensors[name]

    def _read_item(self, item: Any, key: str, holder: str) -> Maker:
        """An item is named by its key, and also by its holder if another item has that key already."""
        is_taken = key in self.arrays or f"{key}__values" in self.arrays
        return self._read(item, f"{holder}_{key}" if is_taken else key)

    def _read_dataclass(self, batch: Any, name: str) -> Maker:
        kind = type(batch)
        # What `__post_init__` derives, such as a mask, is then computed in the saved model, just as in training.
        if hasattr(batch, "__post_init__") and _constructor_reproduces(batch):
            make_arguments = self._read_mapping(_constructor_arguments(batch), name)
            return lambda tensors: kind(**make_arguments(tensors))
        make_attributes = self._read_mapping(_attributes(batch), name)
        return lambda tensors: _with_attributes(kind, make_attributes(tensors))

    def _read_mapping(self, mapping: Any, name: str) -> Maker:
        keys = list(mapping if isinstance(mapping, Mapping) else mapping.columns)
        makers = {key: self._read_item(mapping[key], str(key), name) for key in keys}
        # A data frame cannot hold tensors, and a model that takes one reads it as it would a dict.
        kind = dict if isinstance(mapping, dict) or hasattr(mapping, "dtypes") else type(mapping)
        return lambda tensors: kind({key: make(tensors) for key, make in makers.items()})

    def _read_sequence(self, items: Any, name: str) -> Maker:
        fields = getattr(items, "_fields", None)
        names = fields or [f"{name}_{position}" for position in range(len(items))]
        makers = [self._read_item(item, item_name, name) for item, item_name in zip(items, names, strict=True)]
        kind = type(items)._make if fields else type(items)
        return lambda tensors: kind(make(tensors) for make in makers)

    def _read_ragged(self, ragged: Any, name: str) -> Maker:
        values_of = self._add(f"{name}__values", as_array(ragged.values, name))
        lengths_of = self._add(f"{name}__lengths", as_array(ragged.row_lengths(), name))
        return lambda tensors: type(ragged).from_row_lengths(values_of(tensors), lengths_of(tensors), validate=False)

    def _read_jagged(self, jagged: Any, name: str) -> Maker:
        """A feature with one value in every row is named as the plain column that it comes from."""
        lengths = as_array(jagged.lengths(), name)
        is_plain = name in self._like.arrays if self._like else bool((lengths == 1).all())
        ending = "" if is_plain else "__values"
        values_of = self._add(name + ending, as_array(jagged.values(), name))
        weights = jagged.weights_or_none()
        weights_of = None if weights is None else self._add(f"{name}_weights{ending}", as_array(weights, name))
        lengths_of = None if is_plain else self._add(f"{name}__lengths", lengths)
        length_type = jagged.lengths().dtype

        def make(tensors: Mapping[str, Any]) -> Any:
            import torch

            values = values_of(tensors)
            sizes = lengths_of(tensors) if lengths_of else torch.ones(values.shape[0], dtype=length_type)
            # TorchRec would compute the offsets with an operator of FBGEMM, which no server has.
            offsets = torch.cat([torch.zeros(1, dtype=torch.int64), sizes.long().cumsum(0)]).to(length_type)
            own_weights = weights_of(tensors) if weights_of else None
            return type(jagged)(values=values, weights=own_weights, lengths=sizes, offsets=offsets)

        return make

    def _read_keyed_jagged(self, keyed: Any) -> Maker:
        makers = {key: self._read_jagged(keyed[key], key) for key in keyed.keys()}  # noqa: SIM118  (it is no dict)
        is_weighted = keyed.weights_or_none() is not None

        def make(tensors: Mapping[str, Any]) -> Any:
            import torch

            parts = {key: make_part(tensors) for key, make_part in makers.items()}
            return type(keyed)(
                keys=list(parts),
                values=torch.cat([part.values() for part in parts.values()]),
                weights=torch.cat([part.weights() for part in parts.values()]) if is_weighted else None,
                lengths=torch.cat([part.lengths() for part in parts.values()]),
                # Given these, TorchRec does not split the values again by sizes that a trace would keep as constants.
                length_per_key=[part.values().shape[0] for part in parts.values()],
                jt_dict=parts,
            )

        return make


def _is_setting(value: Any) -> bool:
    """Return whether a value holds for the whole batch, so that the saved model can keep it as a constant."""
    is_of_torch = type(value).__module__ == "torch" and type(value).__name__ in ("device", "dtype")
    return value is None or is_of_torch or isinstance(value, bool | int | float | str | enum.Enum)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _attributes(batch: Any) -> dict[str, Any]:
    """Return a dataclass's fields, and any other attributes that it has been given."""
    names = [field.name for field in dataclasses.fields(batch) if hasattr(batch, field.name)]
    return {name: getattr(batch, name) for name in (*names, *getattr(batch, "__dict__", ()))}


def _constructor_arguments(batch: Any) -> dict[str, Any]:
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch) if field.init}


def _constructor_reproduces(batch: Any) -> bool:
    """Return whether a dataclass's own fields give it again. They do not if `__post_init__` scales or shifts one."""
    try:
        # The constructor gets copies, since it may change its arguments in place.
        again = type(batch)(**copy.deepcopy(_constructor_arguments(batch)))
        np.testing.assert_equal(InputLayout(_attributes(again)).arrays, InputLayout(_attributes(batch)).arrays)
    except Exception:  # from the user's constructor, or from the comparison
        return False
    return _attributes(again).keys() == _attributes(batch).keys()


def _with_attributes(kind: Any, attributes: Mapping[str, Any]) -> Any:
    """Make an object without calling its constructor."""
    made = kind.__new__(kind)
    for name, value in attributes.items():
        # A frozen dataclass refuses a plain `setattr`.
        object.__setattr__(made, name, value)
    return made


def named_parts(value: Any) -> Mapping[Any, Any] | None:
    """Return the parts of a dict, a named tuple or a dataclass by their names, or None for anything else."""
    if isinstance(value, dict):
        return value
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    return _attributes(value) if _is_dataclass(value) else None


def _is_nested_list(value: Any) -> bool:
    """Return whether a list is an array written out, rather than several tensors."""
    if isinstance(value, list):
        return bool(value) and all(map(_is_nested_list, value))
    return isinstance(value, bool | int | float | str | bytes | np.generic)


def as_array(value: Any, name: str) -> Array:
    """Return a copy of any framework's tensor. Text becomes an array of `str` objects."""
    try:
        tensor = value.detach().cpu() if hasattr(value, "detach") else value
        array = np.array(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{name} is no dense tensor: {error}", "Pad its lists to one length.") from error
    if array.dtype.kind in "biuf":
        return array
    if not all(isinstance(cell, str | bytes) for cell in array.flat):
        raise Error(
            f"{name} is a {type(value).__qualname__} that holds neither only numbers nor only text",
            "Give tensors in a tuple, a dict or a dataclass. Fill any nulls, and pad lists to one length.\n"
            "A TensorFlow model may also take lists as a `tf.RaggedTensor`.",
        )
    texts = [cell.decode() if isinstance(cell, bytes) else str(cell) for cell in array.flat]
    return np.array(texts, object).reshape(array.shape)


def call_with(function: Callable[..., Any], signature: inspect.Signature, inputs: Any) -> Any:
    """Pass a function the parts of `inputs` by name or in order, if it takes them so. Else pass the whole."""
    parts = {str(key): part for key, part in (named_parts(inputs) or {}).items()}
    asked_for = {key: part for key, part in parts.items() if key in signature.parameters}
    # A function that takes any keyword may still want the whole batch as its first argument.
    takes_any_number = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in signature.parameters.values())
    is_spread = takes_any_number and isinstance(inputs, tuple)
    wants_whole = bool(parts) and not asked_for and not is_spread and _accepts(signature, inputs)
    if wants_whole:
        return function(inputs)
    if parts and _accepts(signature, **parts):
        return function(**parts)
    # Other parts, such as a label, are left out only if no parameter remains that they could be meant for.
    # A lone parameter gets the whole batch, even if one of its parts has the same name.
    if len(asked_for) == len(signature.parameters) > 1:
        return function(**asked_for)
    if isinstance(inputs, tuple | list) and _accepts(signature, *inputs):
        return function(*inputs)
    return function(inputs)


def _accepts(signature: inspect.Signature, /, *arguments: object, **keywords: object) -> bool:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
