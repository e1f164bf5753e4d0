"""Rewrites Python's regular expressions for RE2, which ONNX Runtime uses.

The two disagree on classes such as \\w and on ignoring case, so Python's own matcher lists what each class holds.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys
from typing import Any

import onnxruntime
from onnx import TensorProto, helper

from gen_ensemble.codegen.expressions.characters import alphabet, literal, quoted
from gen_ensemble.ir.expressions.errors import Invalid

_PARSER = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_SINGLE = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "SPACE": r"\s", "NOT_SPACE": r"\S", "WORD": r"\w", "NOT_WORD": r"\W"}
_MOST_REPEATS = 1000


def _parsed(pattern: str, flags: int = 0) -> tuple[list[Any], int]:
    try:
        tree = _PARSER.parse(quoted(pattern), flags)
    except re.error as error:
        raise Invalid(f"{pattern!r} is not a valid pattern: {error}") from error
    return list(tree), tree.state.flags


def _source(kind: Any, value: Any) -> str:
    """A part that matches one character, in Python's syntax again."""
    match kind.name:
        case "LITERAL":
            return f"\\U{value:08x}"
        case "NOT_LITERAL":
            return f"[^\\U{value:08x}]"
        case "RANGE":
            return f"\\U{value[0]:08x}-\\U{value[1]:08x}"
        case "CATEGORY":
            return _CATEGORIES[value.name.removeprefix("CATEGORY_")]
        case "IN":
            return f"[{''.join(_source(*member) for member in value)}]"
    return {"NEGATE": "^", "ANY": "."}[kind.name]


@functools.cache
def _runs(source: str, flags: int) -> list[str]:
    return [one[0] + one[-1] if len(one) > 1 else one for one in re.findall(f"{source}+", alphabet(), flags)]


def _class(source: str, flags: int) -> str:
    ranges = "".join("-".join(map(literal, run)) for run in _runs(source, flags))
    return f"[{ranges}]" if ranges else r"[^\x00-\x{10ffff}]"


@functools.cache
def _is_word(source: str, flags: int) -> bool:
    return not re.search(r"\W", "".join(re.findall(f"{source}+", alphabet(), flags)), flags & re.ASCII)


def _is_word_at(items: list[Any], end: int, flags: int, if_empty: bool = False) -> bool:
    """Whether every match surely has a word character at this end, which is 0 or -1."""
    sure = if_empty
    for kind, value in items if end else reversed(items):
        if kind.name in _SINGLE:
            sure = _is_word(_source(kind, value), flags)
        elif kind.name == "SUBPATTERN":
            sure = not (value[1] or value[2]) and _is_word_at(list(value[3]), end, flags, sure)
        elif kind.name == "BRANCH":
            sure = all(_is_word_at(list(one), end, flags, sure) for one in value[1])
        elif kind.name in _REPEATS:
            sure = (sure or value[0] > 0) and _is_word_at(list(value[2]), end, flags, sure)
        else:
            sure = False
    return sure


def _anchor(name: str, items: list[Any], flags: int, first: bool, last: bool) -> str:
    """At either end of a pattern, matching one more character changes nothing."""
    if name in ("AT_BEGINNING", "AT_END") and flags & re.MULTILINE:
        return "(?m:^)" if name == "AT_BEGINNING" else "(?m:$)"
    if name in ("AT_BEGINNING", "AT_BEGINNING_STRING", "AT_END_STRING"):
        return r"\z" if name == "AT_END_STRING" else r"\A"
    if name == "AT_END" and last:
        return r"\n?\z"
    if name == "AT_BOUNDARY":
        other = _class(r"\W", flags & re.ASCII)
        if first and _is_word_at(items[1:], 0, flags):
            return rf"(?:\A|{other})"
        if last and _is_word_at(items[:-1], -1, flags):
            return rf"(?:\z|{other})"
    raise Invalid(r"a pattern can have $ only at its end, \b only at an end and beside a letter or digit, and no \B")


def _rewritten(items: list[Any], flags: int, opens: bool, closes: bool) -> str:
    """`opens` and `closes` say whether these items are at the start and at the end of the whole pattern."""
    parts = []
    for place, (kind, value) in enumerate(items):
        first = opens and place == 0
        last = closes and place == len(items) - 1
        if kind.name == "LITERAL" and not flags & re.IGNORECASE:
            parts.append(literal(chr(value)))
        elif kind.name in _SINGLE:
            parts.append(_class(_source(kind, value), flags))
        elif kind.name == "AT":
            parts.append(_anchor(value.name, items, flags, first, last))
        elif kind.name == "BRANCH":
            parts.append(f"(?:{'|'.join(_rewritten(list(one), flags, first, last) for one in value[1])})")
        elif kind.name == "SUBPATTERN" and not (value[1] | value[2]) & (re.ASCII | re.UNICODE):
            parts.append(f"(?:{_rewritten(list(value[3]), (flags | value[1]) & ~value[2], first, last)})")
        elif kind.name in _REPEATS:
            least = value[0]
            most = "" if value[1] == _PARSER.MAXREPEAT else value[1]
            if max(least, int(most or 0)) > _MOST_REPEATS:
                raise Invalid(f"a pattern can repeat a part at most {_MOST_REPEATS} times")
            parts.append(f"(?:{_rewritten(list(value[2]), flags, False, False)}){{{least},{most}}}")
        else:
            raise Invalid("a pattern cannot look ahead or behind, refer to a group, or be atomic or possessive")
    return "".join(parts)


def _loadable(pattern: str) -> str:
    """RE2 limits a pattern's size, and a server would find out only as it loads."""
    node = helper.make_node("RegexFullMatch", ["text"], ["found"], pattern=pattern)
    text = helper.make_tensor_value_info("text", TensorProto.STRING, [1])
    graph = helper.make_graph(
        [node], "pattern", [text], [helper.make_tensor_value_info("found", TensorProto.BOOL, [1])]
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors share no other base
        raise Invalid("the pattern is too large; use smaller counts, or [a-z] in place of \\w") from error
    return pattern


def searching(pattern: str, case: bool) -> str:
    """Matches the whole of just those texts in which `re.search` finds the pattern."""
    items, flags = _parsed(pattern, 0 if case else re.IGNORECASE)
    return _loadable(f"(?s:.*){_rewritten(items, flags, True, True)}(?s:.*)")


def plain(pattern: str) -> str | None:
    """The only text that a pattern matches, if it is so simple."""
    items, flags = _parsed(pattern)
    simple = not flags & re.IGNORECASE and all(kind.name == "LITERAL" for kind, _ in items)
    return "".join(chr(value) for _, value in items) if simple else None


def one_class(pattern: str) -> tuple[str, bool]:
    """The class of a pattern such as `[a-z]` or `\\s+`, and whether it takes whole runs."""
    items, flags = _parsed(pattern)
    runs = len(items) == 1 and items[0][0].name == "MAX_REPEAT" and items[0][1][:2] == (1, _PARSER.MAXREPEAT)
    items = list(items[0][1][2]) if runs else items
    if len(items) != 1 or items[0][0].name not in _SINGLE:
        raise Invalid(r"a pattern to replace must be plain text or one class, as in '[^a-z]' or '\s+'")
    return _class(_source(*items[0]), flags), runs
