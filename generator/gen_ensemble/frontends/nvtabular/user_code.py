"""Names and describes the user's functions, from what the saved workflow shows without running them."""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

from gen_ensemble.errors import listing
from gen_ensemble.frontends.nvtabular.inert import Record
from gen_ensemble.frontends.nvtabular.saved import Node, Workflow

# These operators of NVTabular hold a function that the user wrote.
_FUNCTION_OPERATORS = ("UDF", "LambdaOp", "Filter")


def is_user_code(node: Node) -> bool:
    return node.operator in _FUNCTION_OPERATORS or "." in node.operator


def function_name(node: Node) -> tuple[str, str]:
    """Return the module and the name of a node's function. The module is empty unless it is stored by name."""
    function = node.options.get("f") if node.operator in _FUNCTION_OPERATORS else None
    if isinstance(function, dict):
        return function["module"], function["qualname"]
    if not isinstance(function, Record):
        return "", node.operator.rpartition(".")[2]
    if function.name == "_ufunc_reconstruct":
        return "numpy", str(function.args[1])
    if function.maker is None:
        return function.module, function.name
    return "", str(_slots(function).get("__name__", function.name))


def labels(workflow: Workflow) -> dict[Node, str]:
    """Return the label by which `workflow.functions` refers to each node that holds user code.

    The labels depend only on the workflow, never on what is served.
    """
    node_labels = {}
    counts = Counter[str]()
    for node in filter(is_user_code, reversed(workflow.nodes)):
        name = function_name(node)[1].strip("<>")
        # A LambdaOp's selector also lists its dependencies.
        columns = list(node.outputs) if node.operator in _FUNCTION_OPERATORS else node.selected
        if node.operator == "Filter":
            parts = ["filter"] if name == "lambda" else ["filter", name]
        else:
            parts = [name, *columns[:2]]
        label = re.sub(r"[^\w-]", "_", "_".join(parts))
        counts[label] += 1
        node_labels[node] = label if counts[label] == 1 else f"{label}_{counts[label]}"
    return node_labels


def _slots(function: Record) -> dict[str, Any]:
    """Return the slots, such as `__name__` and `__globals__`, that cloudpickle stores for a function."""
    state = function.state
    return state[1] if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict) else {}


def _plain_values(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, int | float | str)]


def _pickled_function(node: Node) -> Any:
    if node.operator in _FUNCTION_OPERATORS:
        return node.options.get("f")
    return node.definition.attributes.get("transform") if node.definition else None


def source_file(function: Record, in_code: str) -> str:
    """Return the file that defined a function, given the file name in its code object.

    Newer releases of cloudpickle take the name out of the code object, and a notebook has no file.
    """
    module = function.args[1] if function.args[1:] and isinstance(function.args[1], dict) else {}
    return str(module.get("__file__", "its notebook cell")) if in_code == "<dynamic-code>" else in_code


def _constants(values: Iterable[Any]) -> list[Any]:
    """Return a function's constants, including those inside tuples.

    The numbers in inner functions, such as one that is given to `apply`, are included too.
    """
    constants = []
    for value in values:
        if isinstance(value, tuple):
            constants += _constants(value)
        elif isinstance(value, Record):
            inner_constants = next((code_field for code_field in value.args if isinstance(code_field, tuple)), ())
            constants += [constant for constant in _constants(inner_constants) if not isinstance(constant, str)]
        else:
            constants += _plain_values([value])
    return constants


def _describe_function(function: Any, depth: int = 0) -> list[str]:
    """Return lines that describe a pickled function and the helpers that it calls.

    The fields of a code object differ between Python versions. In all of them, however, the tuples keep their order,
    and so do the strings.
    """
    if not isinstance(function, Record) or not function.args or not isinstance(function.args[0], Record):
        return []
    fields = function.args[0].args
    slots = _slots(function)
    tuples, texts = ([field for field in fields if isinstance(field, kind)] for kind in (tuple, str))
    if len(tuples) < 2 or len(texts) < 2:
        return []
    line = next((field for field in fields[fields.index(texts[0]) :] if isinstance(field, int)), "?")
    cells = (cell.args[0] if cell.args else None for cell in slots.get("__closure__") or ())
    free_names = tuples[3] if len(tuples) > 3 else ()
    outer_values = dict(slots.get("__globals__") or {}) | dict(zip(free_names, cells, strict=False))
    sections = {
        "constants": map(reprlib.repr, _constants(tuples[0])),
        "names": _plain_values(tuples[1]),
        "outer values": (
            f"{name} = {reprlib.repr(value)}" for name, value in outer_values.items() if _plain_values([value])
        ),
    }
    lines = [f"{texts[1]}, in {source_file(function, str(texts[0]))} at line {line}"]
    lines += [f"  {title}: {text}" for title, items in sections.items() if (text := listing(items, 20))]
    helpers = [value for value in outer_values.values() if value is not function and depth < 2]
    return lines + [f"  {line}" for helper in helpers for line in _describe_function(helper, depth + 1)]


def names_and_strings(node: Node) -> set[str]:
    """Return the names and strings in a node's function, and in the functions that it calls."""
    found: set[str] = set()
    pending = [_pickled_function(node)]
    seen = set()
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            found.add(item)
        elif isinstance(item, tuple | list):
            pending += item
        elif isinstance(item, Record) and item not in seen:
            seen.add(item)
            slots = _slots(item)
            pending += [item.args, slots.get("__closure__"), *(slots.get("__globals__") or {}).values()]
    return found


def describe(node: Node) -> list[str]:
    """Return lines that help the user to recognize a node's function."""
    module, name = function_name(node)
    settings = {
        key: value
        for key, value in node.options.items()
        if node.operator not in _FUNCTION_OPERATORS and _plain_values([value])
    }
    lines = _describe_function(_pickled_function(node)) or [
        f"stored only by name: {f'{module}.{name}' if module else node.operator}"
    ]
    return [*lines, f"  attributes: {settings}"] if settings else lines
