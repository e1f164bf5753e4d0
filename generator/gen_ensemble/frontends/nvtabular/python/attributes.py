"""`owner.name` and `owner[key]`, for every kind of owner."""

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
    Keyed,
    Name,
    Partial,
    Refusal,
    Super,
    Symbol,
    Wrapped,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import Series
from gen_ensemble.frontends.nvtabular.python.tracing import (
    MOST_ELEMENTS,
    Trace,
    is_numpy_scalar,
    iterated,
    native,
    too_large,
)

_READING: dict[type, str] = {
    str: "lower upper title capitalize strip lstrip rstrip split rsplit partition rpartition startswith endswith "
    "replace isdigit removeprefix removesuffix count find",
    list: "index count copy",
    tuple: "index count",
    dict: "keys values items copy",
    np.ndarray: "tolist",
}
_CHANGING: dict[type, str] = {list: "append extend insert pop remove", dict: "update setdefault pop", set: "add"}


def attribute(trace: Trace, owner: Any, name: str) -> Any:
    if isinstance(owner, Series):
        return methods.attribute(owner, name)
    if isinstance(owner, Scalar):
        return accessors.of_scalar(owner, name)
    if isinstance(owner, Keyed):
        return _of_lookup(trace, owner, name)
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
        run: Callable[..., Any] = formatting.joined if name == "join" else formatting.with_braces
        return Builtin(name, functools.partial(run, trace, owner))
    if name in _CHANGING.get(type(owner), "").split():
        return Builtin(name, functools.partial(_change, trace, owner, name), tells_numpy=True)
    if name in _READING.get(type(owner), "").split():
        return Builtin(name, functools.partial(_read, trace, owner, name))
    raise Refusal(f"uses `{name}` of a {type(owner).__name__}, which is not translated")


def _change(trace: Trace, owner: Any, name: str, /, *arguments: Any) -> Any:
    trace.changing(owner)
    if name == "extend":
        arguments = (iterated(*arguments),)
    trace.sized(arguments)
    result = getattr(owner, name)(*arguments)
    if len(owner) > MOST_ELEMENTS:
        raise too_large()
    return result


def _read(trace: Trace, owner: Any, name: str, /, *arguments: Any) -> Any:
    trace.sized(owner)
    if name == "replace" and (owner.count(arguments[0]) + 1) * len(arguments[1]) > MOST_ELEMENTS:
        raise too_large()
    result = getattr(owner, name)(*arguments)
    return operators.constant(trace, list(result) if name in ("keys", "values", "items") else result)


def _get(entries: dict[Any, Any], key: Any, default: Any = None) -> Any:
    return scalars.looked_up(key, entries, default) if isinstance(key, Scalar) else entries.get(key, default)


def _of_lookup(trace: Trace, owner: Keyed, name: str) -> Any:
    if name in ("get", "keys") or (name == "items" and owner.factory is not None):
        return attribute(trace, owner.entries, name)
    if owner.factory is None and name in ("loc", "at"):
        return owner.entries
    if owner.factory is None and name in ("items", "to_dict"):  # these give Python's own numbers
        return attribute(trace, native(owner.entries), "copy" if name == "to_dict" else name)
    if owner.factory is None and name == "index":
        return list(owner.entries)
    return owner.attribute(name)


def _member(trace: Trace, owner: Instance | Class | Super, name: str) -> Any:
    instance = owner.instance if isinstance(owner, Super) else owner
    of = instance.of if isinstance(instance, Instance) else instance
    classes = of.lineage()
    if isinstance(owner, Super):
        classes = classes[classes.index(owner.after) + 1 :]
    found = next((one.attributes[name] for one in classes if name in one.attributes), KeyError)
    if isinstance(instance, Instance):
        if isinstance(found, Wrapped) and found.kind == "property":
            return trace.call(found.function, instance)
        if owner is instance and name in instance.attributes:
            return instance.attributes[name]
        if isinstance(found, Function):
            return Partial(found, (instance,))
    if found is KeyError:
        raise Refusal(f"uses `{name}` of {of.name}, which is not in the pickle")
    if isinstance(found, Wrapped):
        return Partial(found.function, (of,) if found.kind == "classmethod" else ())
    return found


def item(trace: Trace, owner: Any, key: Any) -> Any:
    if isinstance(owner, Keyed):
        if owner.factory is not None:
            return _get(owner.entries, key, trace.call(owner.factory))
        owner = owner.entries
    if isinstance(owner, Symbol):
        return owner.item(native(key))
    if isinstance(key, Scalar):
        if not isinstance(owner, dict):
            values = iterated(owner)
            owner = dict(enumerate(values * 2, -len(values)))
        return scalars.looked_up(key, owner)
    if isinstance(key, Symbol):
        key.refuse()
    is_new = isinstance(key, slice) or isinstance(owner, np.ndarray)
    return operators.constant(trace, owner[key]) if is_new else owner[key]
