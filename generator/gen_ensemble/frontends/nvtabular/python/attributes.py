"""Models `owner.name` and `owner[key]` for every kind of owner, by dispatching on the owner's type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.python import accessors, formatting, methods, operators, scalars
from gen_ensemble.frontends.nvtabular.python.library import CONSTANTS
from gen_ensemble.frontends.nvtabular.python.objects import (
    Builtin,
    Class,
    Function,
    Instance,
    Name,
    Partial,
    StoredLookup,
    Super,
    Symbol,
    TranslationError,
    Wrapped,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import Series
from gen_ensemble.frontends.nvtabular.python.tracing import (
    MAX_ELEMENTS,
    Trace,
    is_numpy_scalar,
    loop_elements,
    to_python,
    too_large,
)

# These methods of constants are run by Python itself. The first table only reads, and the second mutates.
_READING_METHODS: dict[type, str] = {
    str: "lower upper title capitalize strip lstrip rstrip split rsplit partition rpartition startswith endswith "
    "replace isdigit removeprefix removesuffix count find",
    list: "index count copy",
    tuple: "index count",
    dict: "keys values items copy",
    np.ndarray: "tolist",
}
_MUTATING_METHODS: dict[type, str] = {
    list: "append extend insert pop remove",
    dict: "update setdefault pop",
    set: "add",
}


def attribute(trace: Trace, owner: Any, name: str) -> Any:
    if isinstance(owner, Series):
        return methods.attribute(owner, name)
    if isinstance(owner, Scalar):
        return accessors.scalar_attribute(owner, name)
    if isinstance(owner, StoredLookup):
        return _lookup_attribute(trace, owner, name)
    if isinstance(owner, Symbol):
        return owner.attribute(name)
    if isinstance(owner, Name):
        path = f"{owner.path}.{name}"
        return CONSTANTS.get(path, Name(path))
    if isinstance(owner, Instance | Class | Super):
        return _member(trace, owner, name)
    if is_numpy_scalar(owner) and name == "item":
        return Builtin(name, owner.item)
    if isinstance(owner, np.str_):
        owner = str(owner)
    if isinstance(owner, dict) and name == "get":
        return Builtin(name, functools.partial(_get, owner))
    if isinstance(owner, str) and name in ("join", "format"):
        run: Callable[..., Any] = formatting.join if name == "join" else formatting.format_braces
        return Builtin(name, functools.partial(run, trace, owner))
    if name in _MUTATING_METHODS.get(type(owner), "").split():
        return Builtin(name, functools.partial(_call_mutating, trace, owner, name), keeps_numpy_scalars=True)
    if name in _READING_METHODS.get(type(owner), "").split():
        return Builtin(name, functools.partial(_call_reading, trace, owner, name))
    raise TranslationError(f"uses `{name}` of a {type(owner).__name__}, which is not translated")


def _call_mutating(trace: Trace, owner: Any, name: str, /, *arguments: Any) -> Any:
    trace.check_mutable(owner)
    if name == "extend":
        arguments = (loop_elements(*arguments),)
    trace.check_size(arguments)
    result = getattr(owner, name)(*arguments)
    if len(owner) > MAX_ELEMENTS:
        raise too_large()
    return result


def _call_reading(trace: Trace, owner: Any, name: str, /, *arguments: Any) -> Any:
    trace.check_size(owner)
    if name == "replace" and (owner.count(arguments[0]) + 1) * len(arguments[1]) > MAX_ELEMENTS:
        raise too_large()
    result = getattr(owner, name)(*arguments)
    return operators.constant(trace, list(result) if name in ("keys", "values", "items") else result)


def _get(entries: dict[Any, Any], key: Any, default: Any = None) -> Any:
    return scalars.look_up(key, entries, default) if isinstance(key, Scalar) else entries.get(key, default)


def _lookup_attribute(trace: Trace, owner: StoredLookup, name: str) -> Any:
    if name in ("get", "keys") or (name == "items" and owner.factory is not None):
        return attribute(trace, owner.entries, name)
    if owner.factory is None and name in ("loc", "at"):
        return owner.entries
    if owner.factory is None and name in ("items", "to_dict"):  # these give Python's own numbers
        return attribute(trace, to_python(owner.entries), "copy" if name == "to_dict" else name)
    if owner.factory is None and name == "index":
        return list(owner.entries)
    return owner.attribute(name)


def _member(trace: Trace, owner: Instance | Class | Super, name: str) -> Any:
    """Look an attribute up on an instance or a class of the user's, in the order that Python does."""
    instance = owner.instance if isinstance(owner, Super) else owner
    owner_class = instance.of if isinstance(instance, Instance) else instance
    classes = owner_class.resolution_order()
    if isinstance(owner, Super):
        classes = classes[classes.index(owner.after) + 1 :]
    # KeyError marks a missing attribute, because None is a value that an attribute can have.
    member = next((base.attributes[name] for base in classes if name in base.attributes), KeyError)
    if isinstance(instance, Instance):
        if isinstance(member, Wrapped) and member.kind == "property":
            return trace.call(member.function, instance)
        if owner is instance and name in instance.attributes:
            return instance.attributes[name]
        if isinstance(member, Function):
            return Partial(member, (instance,))
    if member is KeyError:
        raise TranslationError(f"uses `{name}` of {owner_class.name}, which is not in the pickle")
    if isinstance(member, Wrapped):
        return Partial(member.function, (owner_class,) if member.kind == "classmethod" else ())
    return member


def item(trace: Trace, owner: Any, key: Any) -> Any:
    if isinstance(owner, StoredLookup):
        if owner.factory is not None:
            return _get(owner.entries, key, trace.call(owner.factory))
        owner = owner.entries
    if isinstance(owner, Symbol):
        return owner.item(to_python(key))
    if isinstance(key, Scalar):
        if not isinstance(owner, dict):
            values = loop_elements(owner)
            # The sequence becomes a dict that holds each element under both its negative and its positive index.
            owner = dict(enumerate(values * 2, -len(values)))
        return scalars.look_up(key, owner)
    if isinstance(key, Symbol):
        key.refuse()
    is_new = isinstance(key, slice) or isinstance(owner, np.ndarray)
    return operators.constant(trace, owner[key]) if is_new else owner[key]
