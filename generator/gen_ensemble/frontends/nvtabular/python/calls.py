"""Models a call: it interprets the user's own functions, and runs our stand-in for a library's function."""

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
    TranslationError,
    Unknown,
)
from gen_ensemble.frontends.nvtabular.python.streams import Stream
from gen_ensemble.frontends.nvtabular.python.tracing import Trace, to_python

_EFFECTS = ("print", "open", "input", "exec", "eval", "setattr", "logging", "warnings", "os", "sys")
_CLOCKS = ("time", "now", "today", "utcnow")
_LIBRARIES = ("numpy", "pandas", "math", "builtins", "re", "datetime", "operator", "functools")
# These methods only store their arguments, which may never be needed, so they accept an `Unknown`.
_STORING = ("append", "assign")
# These methods pass their arguments to the user's own function, or return them, so nothing is converted.
_PASSING_ON = ("apply", "get", "pipe")
# The functions of these modules compute with a NumPy scalar in its own type, or pass it on.
_KEEPING_NUMPY_SCALARS = ("builtins", "functools", "numpy", "operator")


def call(trace: Trace, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call any object that the user's function can hold, and return the result."""
    match function:
        case Function():
            run = Run(trace, function, _bind_arguments(trace, function, arguments, keywords))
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
            return _run_builtin(trace, _library_function(trace, function), arguments, keywords)
        case Builtin():
            return _run_builtin(trace, function, arguments, keywords)
        case Unknown():
            function.refuse()
    raise TranslationError("calls something that is not translated")


def _run_builtin(trace: Trace, function: Builtin, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Run our stand-in for a library's function. Arguments that it does not accept make the call untranslatable."""
    for value in (*arguments, *keywords.values()):
        if isinstance(value, Unknown) and function.name not in _STORING:
            value.refuse()
    trace.operation = trace.operation or function.name
    if not function.keeps_numpy_scalars and function.name not in _PASSING_ON:
        arguments = to_python(trace.check_size(arguments))
        keywords = to_python(trace.check_size(keywords))
    try:
        return function.run(*arguments, **keywords)
    except (TypeError, AttributeError) as error:
        given = f" ({', '.join(f'{name}=' for name in keywords)})" if keywords else ""
        raise TranslationError(f"calls `{function.name}` with arguments{given} that are not translated") from error


def _library_function(trace: Trace, name: Name) -> Builtin:
    """Return our stand-in for the named library function, or refuse with the reason why there is none."""
    module, _, rest = name.path.partition(".")
    parts = str(name).split(".")
    if name.path.startswith("builtins.str."):
        return Builtin(str(name), lambda text, *arguments: call(trace, Method(text, parts[1]), *arguments))
    run = builtins.FUNCTIONS.get(rest) if module == "builtins" else library.FUNCTIONS.get(name.path)
    if run:
        return Builtin(str(name), functools.partial(run, trace), keeps_numpy_scalars=module in _KEEPING_NUMPY_SCALARS)
    if "random" in parts or "uuid" in parts:
        raise TranslationError(f"calls `{name}`, which is random", harmless=True)
    if parts[-1] in _CLOCKS:
        raise TranslationError(f"calls `{name}`, which reads the clock", harmless=True)
    if parts[0] in _EFFECTS:
        raise TranslationError(f"calls `{name}`, which has an effect")
    if module in _LIBRARIES:
        raise TranslationError(f"calls `{name}`, which is not translated")
    raise TranslationError(f"calls `{name}`, which the pickle holds only by name")


def _bind_arguments(
    trace: Trace, function: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    """Bind a call's arguments to the function's parameters, and return the variables with which it starts."""
    code = function.code
    names = (*code.positional, *code.keyword_only)
    extra_arguments = arguments[len(code.positional) :]
    extra_keywords = {name: value for name, value in keywords.items() if name not in names}
    variables = dict(zip(reversed(code.positional), reversed(function.defaults), strict=False))
    variables.update(function.keyword_defaults)
    variables.update(zip(code.positional, arguments, strict=False))
    variables.update((name, value) for name, value in keywords.items() if name in names)
    if set(names) - set(variables) or (extra_arguments and not code.rest) or (extra_keywords and not code.rest_by_name):
        raise TranslationError(f"calls {code.name} with arguments that it does not take")
    if code.rest:
        variables[code.rest] = extra_arguments
    if code.rest_by_name:
        variables[code.rest_by_name] = trace.track_new(extra_keywords)
    variables.update(zip(code.free, function.closure, strict=True))
    return variables
