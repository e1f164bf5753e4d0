"""Decodes the bytecode of any supported Python release into one small set of instructions.

No other module needs to know about releases. `machine.Run` has a method for each of the decoded instructions.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gen_ensemble.frontends.nvtabular.python.opcodes import opcode_names

# The operators are in the order of BINARY_OP's argument.
_OPERATORS = ["+", "&", "//", "<<", "@", "*", "%", "|", "**", ">>", "-", "/", "^"]
_OPERATOR_NAMES = "ADD AND FLOOR_DIVIDE LSHIFT MATRIX_MULTIPLY MULTIPLY MODULO OR POWER RSHIFT SUBTRACT TRUE_DIVIDE XOR"
_OPERATOR_BY_NAME = dict(zip(_OPERATOR_NAMES.split(), _OPERATORS, strict=True))
_COMPARISONS = ["<", "<=", "==", "!=", ">", ">=", "in", "not in", "is", "is not"]
# These are flags of a code object.
_GENERATOR = 0x20
_VARARGS = 0x04
_VARKEYWORDS = 0x08
# A step is a decoded instruction's name and argument. One CPython instruction can become several steps, or none.
Step = tuple[str, Any]

# These instructions become the same steps whatever their argument is.
_FIXED_STEPS: dict[str, list[Step]] = {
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
# These instructions pass their argument on to the step.
_STEPS_WITH_ARGUMENT = {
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
# The argument of these instructions is the index of a variable.
_VARIABLE_STEPS = {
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
    # The argument of a jump is the index of the instruction that it goes to.
    argument: Any
    line: int


@dataclass(frozen=True, eq=False)
class Code:
    """A decoded code object."""

    name: str
    file: str
    # The next four fields name the parameters: positional, keyword-only, `*args` and `**kwargs`.
    positional: tuple[str, ...]
    keyword_only: tuple[str, ...]
    rest: str | None
    rest_by_name: str | None
    # These are the variables that the function takes from its closure.
    free: tuple[str, ...]
    is_generator: bool
    instructions: list[Instruction]


def decode(fields: tuple[Any, ...], minor: int) -> Code:
    """Decode a code object of Python 3.`minor`, given the arguments that would construct it."""
    return _Decoder(fields, minor).code()


class _Decoder:
    def __init__(self, fields: tuple[Any, ...], minor: int) -> None:
        self._minor = minor
        # Python 3.11 added the qualified name and the exception table, which are dropped here.
        if minor >= 11:
            fields = (*fields[:12], *fields[13:15], *fields[16:])
        self._positional_count, _, self._keyword_count, _, _, self._flags, self._bytes, self._constants = fields[:8]
        self._names, self._locals, self._file, self._name, self._first_line, self._line_table = fields[8:14]
        self._free, self._cells = fields[14:]
        self._variables = (*self._locals, *(name for name in self._cells if name not in self._locals), *self._free)
        self._keywords: tuple[str, ...] = ()

    def code(self) -> Code:
        instructions = self._instructions()
        names = iter(self._locals)
        positional, keyword_only = (
            tuple(itertools.islice(names, count)) for count in (self._positional_count, self._keyword_count)
        )
        rest, rest_by_name = (next(names) if self._flags & flag else None for flag in (_VARARGS, _VARKEYWORDS))
        is_generator = bool(self._flags & _GENERATOR)
        return Code(
            self._name, self._file, positional, keyword_only, rest, rest_by_name, self._free, is_generator, instructions
        )

    def _instructions(self) -> list[Instruction]:
        raw_instructions = list(self._raw_instructions())
        lines = self._lines()
        # Since 3.11 no instruction leads into a handler, so a function that has one is refused as a whole.
        for name, next_name in itertools.pairwise(raw[3] for raw in raw_instructions):
            if name == "SETUP_FINALLY" or (name == "PUSH_EXC_INFO" and next_name != "WITH_EXCEPT_START"):
                return [Instruction("refuse", "has `try`, which an expression cannot follow", self._first_line)]
        instructions = [Instruction("make_cell", name, self._first_line) for name in self._cells if self._minor < 11]
        index_at_offset = {}
        for start, offset, next_offset, name, oparg in raw_instructions:
            index_at_offset[start] = len(instructions)
            line = lines[offset] if offset < len(lines) else self._first_line
            instructions += [Instruction(*step, line) for step in self._steps(name, oparg, next_offset)]
        # Jumps were decoded with byte offsets, which now become indices of instructions.
        for index, instruction in enumerate(instructions):
            if instruction.name in _JUMPS:
                instructions[index] = instruction._replace(argument=index_at_offset[instruction.argument])
        return instructions

    def _raw_instructions(self) -> Iterator[tuple[int, int, int, str, int]]:
        """Yield three byte offsets for each CPython instruction, then its name and its argument.

        The offsets are those of its first EXTENDED_ARG prefix, of its own opcode, and of the next instruction.
        """
        names = opcode_names(self._minor)
        data = self._bytes
        start = 0
        oparg = 0
        for offset in range(0, len(data), 2):
            name = names.get(data[offset], f"number {data[offset]}")
            oparg = oparg << 8 | data[offset + 1] if name != "CACHE" else 0
            if name not in ("EXTENDED_ARG", "CACHE"):
                next_offset = offset + 2
                # The zeros that follow an instruction are its inline caches.
                while data[next_offset : next_offset + 1] == b"\0":
                    next_offset += 2
                yield start, offset, next_offset, name, oparg
                start = next_offset
                oparg = 0

    def _steps(self, name: str, oparg: int, next_offset: int) -> list[Step]:
        """Return the steps for one CPython instruction."""
        minor = self._minor
        words = name.split("_")
        if name == "KW_NAMES":
            self._keywords = self._constants[oparg]
        if name in _FIXED_STEPS:
            return _FIXED_STEPS[name]
        if name in _STEPS_WITH_ARGUMENT:
            return [(_STEPS_WITH_ARGUMENT[name], oparg)]
        if name in _VARIABLE_STEPS:
            indexes_cells = minor < 11 and words[-1] in ("DEREF", "CLOSURE")
            return [(_VARIABLE_STEPS[name], ((*self._cells, *self._free) if indexes_cells else self._variables)[oparg])]
        if "JUMP" in words or name == "FOR_ITER":
            return self._jump(words, oparg, next_offset)
        if words[0] == "CALL" and words[1:2] != ["INTRINSIC"]:
            return self._call(name, oparg)
        # Since 3.11 a callable takes two slots on the stack, and one of them may be empty.
        null_slot: list[Step] = [("null", None)]
        match words:
            case ["LOAD" | "RETURN" as verb, "CONST"]:
                return [("const", self._constants[oparg]), *([("return", None)] if verb == "RETURN" else [])]
            case [("LOAD" | "STORE") as first, "FAST", ("LOAD" | "STORE") as then, "FAST"]:
                return [(first.lower(), self._variables[oparg >> 4]), (then.lower(), self._variables[oparg & 15])]
            case ["LOAD", "GLOBAL"] if minor >= 11:
                steps = [("global", self._names[oparg >> 1]), *(null_slot if oparg & 1 else [])]
                return steps if minor >= 13 else steps[::-1]
            case ["LOAD", "GLOBAL"]:
                return [("global", self._names[oparg])]
            case ["LOAD", "ATTR"] if minor >= 12:
                return [("attribute", self._names[oparg >> 1]), *(null_slot if oparg & 1 else [])]
            case ["LOAD", "ATTR" | "METHOD" as kind]:
                return [("attribute", self._names[oparg]), *(null_slot if kind == "METHOD" and minor >= 11 else [])]
            case ["LOAD", "SUPER", "ATTR"]:
                super_steps: list[Step] = [("const", ()), ("call", (2, 1)), ("attribute", self._names[oparg >> 2])]
                return [*super_steps, *(null_slot if oparg & 1 else [])]
            case ["UNPACK", "EX"]:
                return [("unpack_rest", (oparg & 255, oparg >> 8))]
            case ["STORE", "ATTR"]:
                return [("store_attribute", self._names[oparg])]
            case ["IMPORT", "NAME"]:
                return [("import", self._names[oparg])]
            case ["IMPORT", "FROM"]:
                return [("copy", 1), ("attribute", self._names[oparg])]
            case ["BINARY", "OP"]:
                return [("binary" if oparg < len(_OPERATORS) else "in_place", _OPERATORS[oparg % len(_OPERATORS)])]
            case ["BINARY" | "INPLACE" as kind, *operator_words]:
                return [("binary" if kind == "BINARY" else "in_place", _OPERATOR_BY_NAME["_".join(operator_words)])]
            case ["COMPARE", "OP"]:
                return [("binary", _COMPARISONS[oparg >> {12: 4, 13: 5}.get(minor, 0)])]
            case ["CONTAINS" | "IS" as kind, "OP"]:
                return [("binary", _COMPARISONS[(6 if kind == "CONTAINS" else 8) + oparg])]
            case ["BUILD", kind]:
                return [("build", (_CONTAINERS[kind], 2 * oparg if kind == "MAP" else oparg))]
            case ["BUILD", kind, "UNPACK", *_]:
                return [("join", (_CONTAINERS[kind], oparg))]
            case ["CALL", "INTRINSIC", "1"] if oparg in (5, 6):
                return _FIXED_STEPS["UNARY_POSITIVE" if oparg == 5 else "LIST_TO_TUPLE"]
            # The `next` step has already dropped the iterator, but in 3.13 a pop follows, which needs a slot.
            case ["END", "FOR"]:
                return null_slot if minor >= 13 else []
            case ["MAKE", "FUNCTION"]:
                parts = [("function_part", part) for flag, part in _FUNCTION_PARTS.items() if oparg & flag]
                return [*([("pop", None)] if minor < 11 else []), ("function", None), *(parts if minor < 13 else [])]
            case ["SET", "FUNCTION", "ATTRIBUTE"]:
                return [("function_part", _FUNCTION_PARTS[oparg])]
            case ["CONVERT", "VALUE"] if oparg == 1:
                return [("const", ""), ("format", None)]
            case ["FORMAT", "VALUE"] if oparg in (0, 1, 4):
                return [*([] if oparg == 4 else [("const", "")]), ("format", None)]
            case ["CONVERT" | "FORMAT", "VALUE"]:
                spec: list[Step] = [("pop", None)] if oparg & 4 else []
                return [*spec, ("unknown", "formats with `!r`, which is not translated")]
        return [("refuse", f"uses a statement that is not translated (the instruction {name})")]

    def _jump(self, words: list[str], oparg: int, next_offset: int) -> list[Step]:
        distance = oparg * (2 if self._minor >= 10 else 1)
        is_relative = self._minor >= 11 or words[-1] in ("FORWARD", "ITER")
        forward_target = next_offset + distance if is_relative else distance
        target = next_offset - distance if "BACKWARD" in words else forward_target
        if "IF" not in words:
            return [("next" if words[0] == "FOR" else "jump", target)]
        if words[-1] == "NONE":
            return [("const", None), ("binary", "is"), ("if_false" if "NOT" in words else "if_true", target)]
        branch = ("if_true" if "TRUE" in words else "if_false", target)
        return [("copy", 1), branch, ("pop", None)] if words[-1] == "POP" else [branch]

    def _call(self, name: str, oparg: int) -> list[Step]:
        callable_slots = 2 if self._minor >= 11 else 1
        if name == "CALL_FUNCTION_EX":
            return [*([] if oparg & 1 else [("build", (dict, 0))]), ("call_spread", callable_slots)]
        keywords = self._keywords
        self._keywords = ()
        return [*([] if name.endswith("_KW") else [("const", keywords)]), ("call", (oparg, callable_slots))]

    def _lines(self) -> list[int]:
        """Return the source line of each byte of the code."""
        lines = list[int]()
        line = self._first_line
        if self._minor >= 11:
            for code_units, change in _locations(self._line_table):
                line += change
                lines += [line] * (2 * code_units)
            return lines
        for length, change in zip(self._line_table[::2], memoryview(self._line_table).cast("b")[1::2], strict=True):
            # Before 3.10, the change of line takes effect after these bytes.
            if self._minor < 10:
                lines += [line] * length
            line += change if change != -128 or self._minor < 10 else 0
            if self._minor == 10:
                lines += [line] * length
        return lines + [line] * (len(self._bytes) - len(lines))


def _locations(table: bytes) -> Iterator[tuple[int, int]]:
    """Yield how many code units each entry of a location table covers, and how it changes the line.

    This is the format since Python 3.11, in which only the first byte of an entry has its top bit set.
    """
    for offset, first_byte in enumerate(table):
        if first_byte & 0x80:
            kind = first_byte >> 3 & 15
            change = 0
            if 10 <= kind <= 12:
                change = kind - 10
            elif kind in (13, 14):
                # The change is a signed integer of variable length, with six bits in each byte.
                for shift, byte in enumerate(table[offset + 1 : offset + 7]):
                    change |= (byte & 63) << 6 * shift
                    if not byte & 64:
                        break
                change = -(change >> 1) if change & 1 else change >> 1
            yield (first_byte & 7) + 1, change
