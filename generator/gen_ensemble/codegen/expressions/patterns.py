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

from gen_ensemble.codegen.expressions.characters import alphabet, constant_text, literal
from gen_ensemble.ir.expressions.errors import Invalid

_PARSER = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_SINGLE_CHARACTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "SPACE": r"\s", "NOT_SPACE": r"\S", "WORD": r"\w", "NOT_WORD": r"\W"}
_MAX_REPEATS = 1000


def _parse(pattern: str, flags: int = 0) -> tuple[list[Any], int]:
    """Parse a pattern with Python's own parser, into its items and its flags. Each item is a kind and a value."""
    try:
        tree = _PARSER.parse(constant_text(pattern), flags)
    except re.error as error:
        raise Invalid(f"{pattern!r} is not a valid pattern: {error}") from error
    return list(tree), tree.state.flags


def _source(kind: Any, value: Any) -> str:
    """Write a parsed item that matches one character in Python's syntax again."""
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
def _ranges(source: str, flags: int) -> list[str]:
    """Return each range of code points that a class matches, as its first and last character, or its only one."""
    return [run[0] + run[-1] if len(run) > 1 else run for run in re.findall(f"{source}+", alphabet(), flags)]


def _re2_class(source: str, flags: int) -> str:
    """Return an RE2 class that lists the characters which a Python class matches."""
    ranges = "".join("-".join(map(literal, run)) for run in _ranges(source, flags))
    return f"[{ranges}]" if ranges else r"[^\x00-\x{10ffff}]"


@functools.cache
def _is_word(source: str, flags: int) -> bool:
    """Return whether a class matches only word characters."""
    return not re.search(r"\W", "".join(re.findall(f"{source}+", alphabet(), flags)), flags & re.ASCII)


def _is_word_at(items: list[Any], end: int, flags: int, if_empty: bool = False) -> bool:
    """Return whether every match is sure to have a word character at one end, which is 0 or -1."""
    is_word = if_empty
    for kind, value in items if end else reversed(items):
        if kind.name in _SINGLE_CHARACTER:
            is_word = _is_word(_source(kind, value), flags)
        elif kind.name == "SUBPATTERN":
            is_word = not (value[1] or value[2]) and _is_word_at(list(value[3]), end, flags, is_word)
        elif kind.name == "BRANCH":
            is_word = all(_is_word_at(list(branch), end, flags, is_word) for branch in value[1])
        elif kind.name in _REPEATS:
            is_word = (is_word or value[0] > 0) and _is_word_at(list(value[2]), end, flags, is_word)
        else:
            is_word = False
    return is_word


def _anchor(name: str, items: list[Any], flags: int, is_first: bool, is_last: bool) -> str:
    """Rewrite an anchor such as `^` or `\\b`.

    At either end of a pattern, matching one more character changes nothing, so that can replace looking around.
    """
    if name in ("AT_BEGINNING", "AT_END") and flags & re.MULTILINE:
        return "(?m:^)" if name == "AT_BEGINNING" else "(?m:$)"
    if name in ("AT_BEGINNING", "AT_BEGINNING_STRING", "AT_END_STRING"):
        return r"\z" if name == "AT_END_STRING" else r"\A"
    if name == "AT_END" and is_last:
        return r"\n?\z"
    if name == "AT_BOUNDARY":
        non_word = _re2_class(r"\W", flags & re.ASCII)
        if is_first and _is_word_at(items[1:], 0, flags):
            return rf"(?:\A|{non_word})"
        if is_last and _is_word_at(items[:-1], -1, flags):
            return rf"(?:\z|{non_word})"
    raise Invalid(r"a pattern can have $ only at its end, \b only at an end and beside a letter or digit, and no \B")


def _rewrite(items: list[Any], flags: int, at_start: bool, at_end: bool) -> str:
    """Rewrite parsed items for RE2. `at_start` and `at_end` say whether they begin and end the whole pattern."""
    parts = []
    for index, (kind, value) in enumerate(items):
        is_first = at_start and index == 0
        is_last = at_end and index == len(items) - 1
        if kind.name == "LITERAL" and not flags & re.IGNORECASE:
            parts.append(literal(chr(value)))
        elif kind.name in _SINGLE_CHARACTER:
            parts.append(_re2_class(_source(kind, value), flags))
        elif kind.name == "AT":
            parts.append(_anchor(value.name, items, flags, is_first, is_last))
        elif kind.name == "BRANCH":
            parts.append(f"(?:{'|'.join(_rewrite(list(branch), flags, is_first, is_last) for branch in value[1])})")
        elif kind.name == "SUBPATTERN" and not (value[1] | value[2]) & (re.ASCII | re.UNICODE):
            parts.append(f"(?:{_rewrite(list(value[3]), (flags | value[1]) & ~value[2], is_first, is_last)})")
        elif kind.name in _REPEATS:
            least = value[0]
            most = "" if value[1] == _PARSER.MAXREPEAT else value[1]
            if max(least, int(most or 0)) > _MAX_REPEATS:
                raise Invalid(f"a pattern can repeat a part at most {_MAX_REPEATS} times")
            parts.append(f"(?:{_rewrite(list(value[2]), flags, False, False)}){{{least},{most}}}")
        else:
            raise Invalid("a pattern cannot look ahead or behind, refer to a group, or be atomic or possessive")
    return "".join(parts)


def _require_loadable(pattern: str) -> str:
    """Return the pattern if ONNX Runtime can load it.

    RE2 limits the size of a pattern, and a server would find that out only as it loads the model.
    """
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
    except Exception as error:
        # ONNX Runtime's errors share no other base class.
        raise Invalid("the pattern is too large; use smaller counts, or [a-z] in place of \\w") from error
    return pattern


def search_pattern(pattern: str, case: bool) -> str:
    """Return an RE2 pattern that fully matches exactly those texts in which `re.search` finds the pattern."""
    items, flags = _parse(pattern, 0 if case else re.IGNORECASE)
    return _require_loadable(f"(?s:.*){_rewrite(items, flags, True, True)}(?s:.*)")


def plain_text(pattern: str) -> str | None:
    """Return the only text that a pattern matches, or None if it is more than plain text."""
    items, flags = _parse(pattern)
    simple = not flags & re.IGNORECASE and all(kind.name == "LITERAL" for kind, _ in items)
    return "".join(chr(value) for _, value in items) if simple else None


def single_class(pattern: str) -> tuple[str, bool]:
    """Return the RE2 class of a pattern such as `[a-z]` or `\\s+`, and whether the pattern matches whole runs."""
    items, flags = _parse(pattern)
    matches_runs = len(items) == 1 and items[0][0].name == "MAX_REPEAT" and items[0][1][:2] == (1, _PARSER.MAXREPEAT)
    items = list(items[0][1][2]) if matches_runs else items
    if len(items) != 1 or items[0][0].name not in _SINGLE_CHARACTER:
        raise Invalid(r"a pattern to replace must be plain text or one class, as in '[^a-z]' or '\s+'")
    return _re2_class(_source(*items[0]), flags), matches_runs
