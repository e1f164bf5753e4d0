"""Calls whatever a function may call: the user's own code, or what stands for a library's."""

from __future__ import annotations

import functools
from typing import Any

from gen_ensemble.frontends.nvtabular.python import builtins, library
from gen_ensemble.frontends.nvtabular.python.attributes import attribute
from gen_ensemble.frontends.nvtabular.python.machine import Run
from gen_ensemble.frontends.nvtabular.python.objects import (
    Builtin,
    Function,
    Instance,
    Method,
    Name,
    Partial,
    Refusal,
    Unknown,
)
from gen_ensemble.frontends.nvtabular.python.streams import Stream
from gen_ensemble.frontends.nvtabular.python.tracing import Trace, native

_EFFECTS = ("print", "open", "input", "exec", "eval", "setattr", "logging", "warnings", "os", "sys")
_CLOCKS = ("time", "now", "today", "utcnow")
_LIBRARIES = ("numpy", "pandas", "math", "builtins", "re", "datetime", "operator", "functools")
# These only store what they are given, which may never be needed.
_STORING = ("append", "assign")
# These give their arguments to the user's own function, or back.
_HANDING_ON = ("apply", "get", "pipe")
# These compute with one of NumPy's scalars in its own type, or hand it on.
_TELLING_NUMPY = ("builtins", "functools", "numpy", "operator")


def call(trace: Trace, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    match function:
        case Function():
            run = Run(trace, function, _bound(trace, function, arguments, keywords))
            return Stream(run.yielded) if function.code.is_generator else run.result()
        case Partial():
            return call(trace, function.function, *function.arguments, *arguments, **{**function.keywords, **keywords})
        case Method(owner, name):
            return call(trace, attribute(trace, owner, name), *arguments, **keywords)
        case Instance():
            return call(trace, Method(function, "__call__"), *arguments, **keywords)
        case Name(path) if path.endswith(("Error", "Exception")):
            return function
        case Name():
            return _run(trace, _named(trace, function), arguments, keywords)
        case Builtin():
            return _run(trace, function, arguments, keywords)
        case Unknown():
            function.refuse()
    raise Refusal("calls something that is not translated")


def _run(trace: Trace, function: Builtin, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    for value in (*arguments, *keywords.values()):
        if isinstance(value, Unknown) and function.name not in _STORING:
            value.refuse()
    trace.operation = trace.operation or function.name
    if not function.tells_numpy and function.name not in _HANDING_ON:
        arguments = native(trace.sized(arguments))
        keywords = native(trace.sized(keywords))
    try:
        return function.run(*arguments, **keywords)
    except (TypeError, AttributeError) as error:
        given = f" ({', '.join(f'{name}=' for name in keywords)})" if keywords else ""
        raise Refusal(f"calls `{function.name}` with arguments{given} that are not translated") from error


def _named(trace: Trace, name: Name) -> Builtin:
    module, _, rest = name.path.partition(".")
    parts = str(name).split(".")
    if name.path.startswith("builtins.str."):
        return Builtin(str(name), lambda text, *arguments: call(trace, Method(text, parts[1]), *arguments))
    if run := builtins.FUNCTIONS.get(rest) if module == "builtins" else library.FUNCTIONS.get(name.path):
        return Builtin(str(name), functools.partial(run, trace), tells_numpy=module in _TELLING_NUMPY)
    if "random" in parts or "uuid" in parts:
        raise Refusal(f"calls `{name}`, which is random", True)
    if parts[-1] in _CLOCKS:
        raise Refusal(f"calls `{name}`, which reads the clock", True)
    if parts[0] in _EFFECTS:
        raise Refusal(f"calls `{name}`, which has an effect")
    if module in _LIBRARIES:
        raise Refusal(f"calls `{name}`, which is not translated")
    raise Refusal(f"calls `{name}`, which the pickle holds only by name")


def _bound(trace: Trace, function: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Its variables, as it starts."""
    code = function.code
    names = (*code.positional, *code.keyword_only)
    surplus = arguments[len(code.positional) :]
    others = {name: value for name, value in keywords.items() if name not in names}
    variables = dict(zip(reversed(code.positional), reversed(function.defaults), strict=False))
    variables.update(function.keyword_defaults)
    variables.update(zip(code.positional, arguments, strict=False))
    variables.update((name, value) for name, value in keywords.items() if name in names)
    if set(names) - set(variables) or (surplus and not code.rest) or (others and not code.rest_by_name):
        raise Refusal(f"calls {code.name} with arguments that it does not take")
    if code.rest:
        variables[code.rest] = surplus
    if code.rest_by_name:
        variables[code.rest_by_name] = trace.born(others)
    variables.update(zip(code.free, function.closure, strict=True))
    return variables
