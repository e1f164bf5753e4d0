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

_CARRIERS = ("UDF", "LambdaOp", "Filter")


def is_user_code(node: Node) -> bool:
    return node.operator in _CARRIERS or "." in node.operator


def function_name(node: Node) -> tuple[str, str]:
    """Its module, if it is stored by name, and its name."""
    function = node.options.get("f") if node.operator in _CARRIERS else None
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
    """They depend only on the workflow, never on what is served."""
    found = {}
    counts = Counter[str]()
    for node in filter(is_user_code, reversed(workflow.nodes)):
        name = function_name(node)[1].strip("<>")
        # A LambdaOp's selector also lists its dependencies.
        own = list(node.outputs) if node.operator in _CARRIERS else node.selected
        if node.operator == "Filter":
            parts = ["filter"] if name == "lambda" else ["filter", name]
        else:
            parts = [name, *own[:2]]
        label = re.sub(r"[^\w-]", "_", "_".join(parts))
        counts[label] += 1
        found[node] = label if counts[label] == 1 else f"{label}_{counts[label]}"
    return found


def _slots(function: Record) -> dict[str, Any]:
    state = function.state
    return state[1] if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict) else {}


def _simple(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, int | float | str)]


def _code(node: Node) -> Any:
    if node.operator in _CARRIERS:
        return node.options.get("f")
    return node.definition.attributes.get("transform") if node.definition else None


def source_file(function: Record, in_code: str) -> str:
    """Newer cloudpickles take the file's name out of the code, and a notebook has none."""
    module = function.args[1] if function.args[1:] and isinstance(function.args[1], dict) else {}
    return str(module.get("__file__", "its notebook cell")) if in_code == "<dynamic-code>" else in_code


def _constants(values: Iterable[Any]) -> list[Any]:
    """With those in tuples, and the numbers of inner functions, such as one that is given to `apply`."""
    found = []
    for value in values:
        if isinstance(value, tuple):
            found += _constants(value)
        elif isinstance(value, Record):
            inner = next((one for one in value.args if isinstance(one, tuple)), ())
            found += [one for one in _constants(inner) if not isinstance(one, str)]
        else:
            found += _simple([value])
    return found


def facts(function: Any, depth: int = 0) -> list[str]:
    """Code objects differ between Pythons, but in all of them the tuples, and the texts, keep their order."""
    if not isinstance(function, Record) or not function.args or not isinstance(function.args[0], Record):
        return []
    fields = function.args[0].args
    slots = _slots(function)
    tuples, texts = ([one for one in fields if isinstance(one, kind)] for kind in (tuple, str))
    if len(tuples) < 2 or len(texts) < 2:
        return []
    line = next((one for one in fields[fields.index(texts[0]) :] if isinstance(one, int)), "?")
    cells = (cell.args[0] if cell.args else None for cell in slots.get("__closure__") or ())
    outside = dict(slots.get("__globals__") or {}) | dict(
        zip(tuples[3] if len(tuples) > 3 else (), cells, strict=False)
    )
    shown = {
        "constants": map(reprlib.repr, _constants(tuples[0])),
        "names": _simple(tuples[1]),
        "outer values": (f"{name} = {reprlib.repr(value)}" for name, value in outside.items() if _simple([value])),
    }
    lines = [f"{texts[1]}, in {source_file(function, str(texts[0]))} at line {line}"]
    lines += [f"  {title}: {text}" for title, items in shown.items() if (text := listing(items, 20))]
    helpers = [one for one in outside.values() if one is not function and depth < 2]
    return lines + [f"  {line}" for helper in helpers for line in facts(helper, depth + 1)]


def words(node: Node) -> set[str]:
    """The names and texts in a function, and in those that it calls."""
    found: set[str] = set()
    pending = [_code(node)]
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
    module, name = function_name(node)
    settings = {
        key: value for key, value in node.options.items() if node.operator not in _CARRIERS and _simple([value])
    }
    known = facts(_code(node)) or [f"stored only by name: {f'{module}.{name}' if module else node.operator}"]
    return [*known, f"  attributes: {settings}"] if settings else known
