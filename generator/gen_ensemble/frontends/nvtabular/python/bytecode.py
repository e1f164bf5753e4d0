"""Reads any release's bytecode as one small set of instructions. No other module knows of versions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gen_ensemble.frontends.nvtabular.python.opcodes import opcode_names

_SIGNS = ["+", "&", "//", "<<", "@", "*", "%", "|", "**", ">>", "-", "/", "^"]
_SIGN_NAMES = "ADD AND FLOOR_DIVIDE LSHIFT MATRIX_MULTIPLY MULTIPLY MODULO OR POWER RSHIFT SUBTRACT TRUE_DIVIDE XOR"
_SIGN_OF = dict(zip(_SIGN_NAMES.split(), _SIGNS, strict=True))
_COMPARISONS = ["<", "<=", "==", "!=", ">", ">=", "in", "not in", "is", "is not"]
_GENERATOR = 0x20
_VARARGS = 0x04
_VARKEYWORDS = 0x08
Step = tuple[str, Any]

_FIXED: dict[str, list[Step]] = {
    **{name: [] for name in ("NOP", "RESUME", "PRECALL", "GEN_START", "COPY_FREE_VARS", "TO_BOOL", "KW_NAMES")},
    **{name: [("null", None)] for name in ("PUSH_NULL", "RETURN_GENERATOR")},
    **{name: [] for name in ("POP_BLOCK", "BEGIN_FINALLY", "WITH_CLEANUP_FINISH", "END_FINALLY", "POP_FINALLY")},
    **{name: [("enter", None)] for name in ("SETUP_WITH", "BEFORE_WITH")},
    **{name: [("pop", None)] for name in ("POP_TOP", "WITH_CLEANUP_START")},
    "DUP_TOP": [("copy", 1)],
    "DUP_TOP_TWO": [("copy", 2), ("copy", 2)],
    "ROT_TWO": [("rotate", 2)],
    "ROT_THREE": [("rotate", 3)],
    "ROT_FOUR": [("rotate", 4)],
    "UNARY_POSITIVE": [("unary", "+")],
    "UNARY_NEGATIVE": [("unary", "-")],
    "UNARY_INVERT": [("unary", "~")],
    "UNARY_NOT": [("unary", "not")],
    "BINARY_SUBSCR": [("item", None)],
    "STORE_SUBSCR": [("store_item", None)],
    "DELETE_SUBSCR": [("delete_item", None)],
    "BINARY_SLICE": [("build", (slice, 2)), ("item", None)],
    "STORE_SLICE": [("build", (slice, 2)), ("store_item", None)],
    "LIST_TO_TUPLE": [("join", (tuple, 1))],
    "GET_ITER": [("iterate", None)],
    "RETURN_VALUE": [("return", None)],
    "YIELD_VALUE": [("yield", None)],
    "FORMAT_SIMPLE": [("const", ""), ("format", None)],
    "FORMAT_WITH_SPEC": [("format", None)],
    "LOAD_ASSERTION_ERROR": [("global", "AssertionError")],
    **{name: [("refuse", "changes a global, which is an effect")] for name in ("STORE_GLOBAL", "DELETE_GLOBAL")},
}
# These take the instruction's own number.
_NUMBERED = {
    "COPY": "copy",
    "SWAP": "swap",
    "ROT_N": "rotate",
    "UNPACK_SEQUENCE": "unpack",
    "LIST_APPEND": "add",
    "SET_ADD": "add",
    "MAP_ADD": "add_entry",
    "RAISE_VARARGS": "raise",
    "BUILD_STRING": "concatenate",
    "BUILD_CONST_KEY_MAP": "build_keyed",
    **dict.fromkeys(("LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE", "DICT_MERGE"), "extend"),
}
_OF_VARIABLES = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_CLOSURE"), "load"),
    "LOAD_FAST_AND_CLEAR": "take",
    "STORE_FAST": "store",
    "DELETE_FAST": "forget",
    "LOAD_DEREF": "load_cell",
    "STORE_DEREF": "store_cell",
    "MAKE_CELL": "make_cell",
}
_CONTAINERS = {"TUPLE": tuple, "LIST": list, "SET": set, "MAP": dict, "SLICE": slice}
_FUNCTION_PARTS = {8: "closure", 4: "annotations", 2: "keyword_defaults", 1: "defaults"}
_JUMPS = ("jump", "if_true", "if_false", "next")


class Instruction(NamedTuple):
    name: str
    # A jump's is the place of an instruction.
    argument: Any
    line: int


@dataclass(frozen=True, eq=False)
class Code:
    name: str
    file: str
    # Its parameters: the positional ones, the keyword-only ones, and those that take the rest of each.
    positional: tuple[str, ...]
    keyword_only: tuple[str, ...]
    rest: str | None
    rest_by_name: str | None
    free: tuple[str, ...]
    is_generator: bool
    instructions: list[Instruction]


def decode(fields: tuple[Any, ...], minor: int) -> Code:
    """`fields` are the arguments of a code object of Python 3.`minor`."""
    return _Decoder(fields, minor).code()


class _Decoder:
    def __init__(self, fields: tuple[Any, ...], minor: int) -> None:
        self._minor = minor
        if minor >= 11:  # without the qualified name and the exception table
            fields = (*fields[:12], *fields[13:15], *fields[16:])
        self._count, _, self._keyword_count, _, _, self._flags, self._bytes, self._constants = fields[:8]
        self._names, self._locals, self._file, self._name, self._first_line, self._table = fields[8:14]
        self._free, self._cells = fields[14:]
        self._variables = (*self._locals, *(name for name in self._cells if name not in self._locals), *self._free)
        self._keywords: tuple[str, ...] = ()

    def code(self) -> Code:
        instructions = self._instructions()
        names = iter(self._locals)
        positional, keyword_only = (tuple(itertools.islice(names, n)) for n in (self._count, self._keyword_count))
        rest, by_name = (next(names) if self._flags & flag else None for flag in (_VARARGS, _VARKEYWORDS))
        generator = bool(self._flags & _GENERATOR)
        return Code(
            self._name, self._file, positional, keyword_only, rest, by_name, self._free, generator, instructions
        )

    def _instructions(self) -> list[Instruction]:
        words = list(self._words())
        lines = self._lines()
        # Since 3.11 nothing runs into a handler, so a function with one is refused as a whole.
        for name, following in itertools.pairwise(word[3] for word in words):
            if name == "SETUP_FINALLY" or (name == "PUSH_EXC_INFO" and following != "WITH_EXCEPT_START"):
                return [Instruction("refuse", "has `try`, which an expression cannot follow", self._first_line)]
        found = [Instruction("make_cell", name, self._first_line) for name in self._cells if self._minor < 11]
        places = {}
        for start, offset, after, name, number in words:
            places[start] = len(found)
            line = lines[offset] if offset < len(lines) else self._first_line
            found += [Instruction(*step, line) for step in self._steps(name, number, after)]
        return [one._replace(argument=places[one.argument]) if one.name in _JUMPS else one for one in found]

    def _words(self) -> Iterator[tuple[int, int, int, str, int]]:
        """Where each instruction starts, where its own word is, where the next starts, its name and its number."""
        names = opcode_names(self._minor)
        data = self._bytes
        start = 0
        number = 0
        for offset in range(0, len(data), 2):
            name = names.get(data[offset], f"number {data[offset]}")
            number = number << 8 | data[offset + 1] if name != "CACHE" else 0
            if name not in ("EXTENDED_ARG", "CACHE"):
                after = offset + 2
                while data[after : after + 1] == b"\0":
                    after += 2
                yield start, offset, after, name, number
                start = after
                number = 0

    def _steps(self, name: str, number: int, after: int) -> list[Step]:
        minor = self._minor
        words = name.split("_")
        if name == "KW_NAMES":
            self._keywords = self._constants[number]
        if name in _FIXED:
            return _FIXED[name]
        if name in _NUMBERED:
            return [(_NUMBERED[name], number)]
        if name in _OF_VARIABLES:
            by_cell = minor < 11 and words[-1] in ("DEREF", "CLOSURE")
            return [(_OF_VARIABLES[name], ((*self._cells, *self._free) if by_cell else self._variables)[number])]
        if "JUMP" in words or name == "FOR_ITER":
            return self._jump(words, number, after)
        if words[0] == "CALL" and words[1:2] != ["INTRINSIC"]:
            return self._call(name, number)
        # Since 3.11 a callable takes two places on the stack, of which one may be empty.
        second: list[Step] = [("null", None)]
        match words:
            case ["LOAD" | "RETURN" as verb, "CONST"]:
                return [("const", self._constants[number]), *([("return", None)] if verb == "RETURN" else [])]
            case [("LOAD" | "STORE") as first, "FAST", ("LOAD" | "STORE") as then, "FAST"]:
                return [(first.lower(), self._variables[number >> 4]), (then.lower(), self._variables[number & 15])]
            case ["LOAD", "GLOBAL"] if minor >= 11:
                steps = [("global", self._names[number >> 1]), *(second if number & 1 else [])]
                return steps if minor >= 13 else steps[::-1]
            case ["LOAD", "GLOBAL"]:
                return [("global", self._names[number])]
            case ["LOAD", "ATTR"] if minor >= 12:
                return [("attribute", self._names[number >> 1]), *(second if number & 1 else [])]
            case ["LOAD", "ATTR" | "METHOD" as kind]:
                return [("attribute", self._names[number]), *(second if kind == "METHOD" and minor >= 11 else [])]
            case ["LOAD", "SUPER", "ATTR"]:
                found: list[Step] = [("const", ()), ("call", (2, 1)), ("attribute", self._names[number >> 2])]
                return [*found, *(second if number & 1 else [])]
            case ["UNPACK", "EX"]:
                return [("unpack_rest", (number & 255, number >> 8))]
            case ["STORE", "ATTR"]:
                return [("store_attribute", self._names[number])]
            case ["IMPORT", "NAME"]:
                return [("import", self._names[number])]
            case ["IMPORT", "FROM"]:
                return [("copy", 1), ("attribute", self._names[number])]
            case ["BINARY", "OP"]:
                return [("binary" if number < len(_SIGNS) else "in_place", _SIGNS[number % len(_SIGNS)])]
            case ["BINARY" | "INPLACE" as kind, *sign]:
                return [("binary" if kind == "BINARY" else "in_place", _SIGN_OF["_".join(sign)])]
            case ["COMPARE", "OP"]:
                return [("binary", _COMPARISONS[number >> {12: 4, 13: 5}.get(minor, 0)])]
            case ["CONTAINS" | "IS" as kind, "OP"]:
                return [("binary", _COMPARISONS[(6 if kind == "CONTAINS" else 8) + number])]
            case ["BUILD", kind]:
                return [("build", (_CONTAINERS[kind], 2 * number if kind == "MAP" else number))]
            case ["BUILD", kind, "UNPACK", *_]:
                return [("join", (_CONTAINERS[kind], number))]
            case ["CALL", "INTRINSIC", "1"] if number in (5, 6):
                return _FIXED["UNARY_POSITIVE" if number == 5 else "LIST_TO_TUPLE"]
            case ["END", "FOR"]:  # `next` has dropped the iterator, and in 3.13 a pop follows
                return second if minor >= 13 else []
            case ["MAKE", "FUNCTION"]:
                parts = [("function_part", part) for flag, part in _FUNCTION_PARTS.items() if number & flag]
                return [*([("pop", None)] if minor < 11 else []), ("function", None), *(parts if minor < 13 else [])]
            case ["SET", "FUNCTION", "ATTRIBUTE"]:
                return [("function_part", _FUNCTION_PARTS[number])]
            case ["CONVERT", "VALUE"] if number == 1:
                return [("const", ""), ("format", None)]
            case ["FORMAT", "VALUE"] if number in (0, 1, 4):
                return [*([] if number == 4 else [("const", "")]), ("format", None)]
            case ["CONVERT" | "FORMAT", "VALUE"]:
                spec: list[Step] = [("pop", None)] if number & 4 else []
                return [*spec, ("unknown", "formats with `!r`, which is not translated")]
        return [("refuse", f"uses a statement that is not translated (the instruction {name})")]

    def _jump(self, words: list[str], number: int, after: int) -> list[Step]:
        distance = number * (2 if self._minor >= 10 else 1)
        relative = self._minor >= 11 or words[-1] in ("FORWARD", "ITER")
        target = after - distance if "BACKWARD" in words else after + distance if relative else distance
        if "IF" not in words:
            return [("next" if words[0] == "FOR" else "jump", target)]
        if words[-1] == "NONE":
            return [("const", None), ("binary", "is"), ("if_false" if "NOT" in words else "if_true", target)]
        branch = ("if_true" if "TRUE" in words else "if_false", target)
        return [("copy", 1), branch, ("pop", None)] if words[-1] == "POP" else [branch]

    def _call(self, name: str, number: int) -> list[Step]:
        places = 2 if self._minor >= 11 else 1
        if name == "CALL_FUNCTION_EX":
            return [*([] if number & 1 else [("build", (dict, 0))]), ("call_spread", places)]
        keywords = self._keywords
        self._keywords = ()
        return [*([] if name.endswith("_KW") else [("const", keywords)]), ("call", (number, places))]

    def _lines(self) -> list[int]:
        """For each byte of the code."""
        lines = list[int]()
        line = self._first_line
        if self._minor >= 11:
            for words, change in _locations(self._table):
                line += change
                lines += [line] * (2 * words)
            return lines
        for length, change in zip(self._table[::2], memoryview(self._table).cast("b")[1::2], strict=True):
            if self._minor < 10:  # the change holds after these bytes
                lines += [line] * length
            line += change if change != -128 or self._minor < 10 else 0
            if self._minor == 10:
                lines += [line] * length
        return lines + [line] * (len(self._bytes) - len(lines))


def _locations(table: bytes) -> Iterator[tuple[int, int]]:
    """How many words each entry covers, and how it changes the line. Only an entry's first byte has its top bit set."""
    for place, first in enumerate(table):
        if first & 0x80:
            kind = first >> 3 & 15
            change = 0
            if 10 <= kind <= 12:
                change = kind - 10
            elif kind in (13, 14):
                for shift, byte in enumerate(table[place + 1 : place + 7]):
                    change |= (byte & 63) << 6 * shift
                    if not byte & 64:
                        break
                change = -(change >> 1) if change & 1 else change >> 1
            yield (first & 7) + 1, change
