"""Names and describes the user's functions, from what the saved workflow shows without running them."""

from __future__ import annotations

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.workflow.inert import Record
from gen_ensemble.workflow.saved import Node, Workflow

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
    return (
        ("", str(_slots(function).get("__name__", function.name)))
        if function.maker
        else (function.module, function.name)
    )


def labels(workflow: Workflow) -> dict[Node, str]:
    """They depend only on the workflow, never on what is served."""
    found, counts = {}, Counter[str]()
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


def facts(function: Any, depth: int = 0) -> list[str]:
    """Code objects differ between Pythons, but in all of them the tuples, and the texts, keep their order."""
    if not isinstance(function, Record) or not function.args or not isinstance(function.args[0], Record):
        return []
    fields, slots = function.args[0].args, _slots(function)
    tuples, texts = ([one for one in fields if isinstance(one, kind)] for kind in (tuple, str))
    if len(tuples) < 2 or len(texts) < 2:
        return []
    line = next((one for one in fields[fields.index(texts[0]) :] if isinstance(one, int)), "?")
    cells = (cell.args[0] if cell.args else None for cell in slots.get("__closure__") or ())
    outside = dict(slots.get("__globals__") or {}) | dict(
        zip(tuples[3] if len(tuples) > 3 else (), cells, strict=False)
    )
    shown = {
        "constants": map(reprlib.repr, _simple(tuples[0])),
        "names": _simple(tuples[1]),
        "outer values": (f"{name} = {reprlib.repr(value)}" for name, value in outside.items() if _simple([value])),
    }
    lines = [f"{texts[1]}, in {texts[0]} at line {line}"]
    lines += [f"  {title}: {text}" for title, items in shown.items() if (text := listing(items, 20))]
    return lines + [f"  {line}" for inner in outside.values() if depth < 2 for line in facts(inner, depth + 1)]


def words(node: Node) -> set[str]:
    """The names and texts in a function, and in those that it calls."""
    found: set[str] = set()
    pending, seen = [_code(node)], set()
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


@dataclass(frozen=True)
class Untranslated:
    label: str
    # Continues "it ...".
    cause: str
    # The file, the function and the line.
    place: tuple[str, str, int] | None

    def __str__(self) -> str:
        return "{1}, in {0} at line {2}, {3}".format(*self.place, self.cause) if self.place else f"it {self.cause}"


def missing_functions(missing: Mapping[tuple[Node, str], Untranslated]) -> Error:
    lines, labelled = [], {node: one.label for (node, _), one in missing.items()}
    for (node, column), one in missing.items():
        lines.append(f"{one.label}: {node.operator.replace('UDF', 'LambdaOp')} on {listing(node.selected)}")
        lines.append(f"  for {column}: {one}" if column else f"  {one}")
        lines += [f"  {line}" for line in describe(node)[1:]]
    lines += [
        "",
        "Leave those columns out, or replace each ... with an expression, in which x is the column:",
        "",
        "workflow:",
        "  functions:",
    ]
    lines += [
        f'    {json.dumps(label, ensure_ascii=False) if not label[0].isalpha() else label}: "..."'
        for label in labelled.values()
    ]
    lines += [
        "",
        "or run the real NVTabular, which is far slower and executes the pickle:",
        "",
        "workflow:",
        "  engine: nvtabular",
    ]
    count = f"{len(labelled)} user function{'s' if len(labelled) > 1 else ''}"
    return SpecError(
        f"the outputs need {count} that cannot be translated", "\n".join(lines), key=("workflow", "functions")
    )
