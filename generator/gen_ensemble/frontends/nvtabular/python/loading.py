"""Turns a pickle's records into the objects that the interpreter works with, each when it is first needed."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.frames import numpy_array, numpy_type, read_sequence
from gen_ensemble.frontends.nvtabular.inert import Record
from gen_ensemble.frontends.nvtabular.pickled import saved_type, to_builtin
from gen_ensemble.frontends.nvtabular.python.bytecode import decode
from gen_ensemble.frontends.nvtabular.python.objects import (
    Builtin,
    Categories,
    Cell,
    Class,
    DType,
    Function,
    Instance,
    Method,
    Name,
    Partial,
    Pattern,
    StoredLookup,
    TranslationError,
    Unknown,
    Wrapped,
)
from gen_ensemble.frontends.nvtabular.python.opcodes import VERSIONS
from gen_ensemble.frontends.nvtabular.user_code import source_file

# The modules on the left are treated as those on the right. cuDF and CuPy follow pandas and NumPy.
_EQUIVALENT_MODULES = {
    "cudf": "pandas",
    "cupy": "numpy",
    "__builtin__": "builtins",
    "_operator": "operator",
    "_functools": "functools",
    "_bisect": "bisect",
}
# This gives the length of a time unit by the number that pandas stores for that unit.
_NANOSECONDS = {7: 10**9, 8: 10**6, 9: 10**3, 10: 1}


def library_name(module: str, name: str = "") -> Name:
    """Return the name under which users find a library's function, whichever submodule defines it."""
    root = module.partition(".")[0]
    root = _EQUIVALENT_MODULES.get(root, root)
    if not name or "random" in module or root not in ("numpy", "pandas", "builtins", "operator"):
        root += module[len(module.partition(".")[0]) :]
    return Name(f"{root}.{name}" if name else root)


class _LazyMapping(Mapping[str, Any]):
    """A mapping that loads each value when it is read, so that an unused value costs nothing."""

    def __init__(self, loader: Loader, values: Mapping[str, Any]) -> None:
        self._loader = loader
        self._values = values

    def __getitem__(self, name: str) -> Any:
        return self._loader.load(self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Loader:
    """Loads the records of one pickle. A record that is loaded twice gives the same object."""

    def __init__(self, python: str) -> None:
        """`python` is the version of Python that wrote the pickle."""
        self._python = python
        # The original is kept beside each loaded value, so that its id is not reused.
        self._loaded: dict[int, tuple[Any, Any]] = {}

    def lazily(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return _LazyMapping(self, values)

    def load(self, value: Any) -> Any:
        if not isinstance(value, Record | dict | list | tuple | set | frozenset):
            return value
        if id(value) not in self._loaded:
            try:
                loaded = self._load_record(value) if isinstance(value, Record) else self._load_container(value)
            except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
                return Unknown(
                    TranslationError(
                        f"uses a stored {getattr(value, 'name', 'value')} that cannot be read", harmless=True
                    )
                )
            self._loaded[id(value)] = value, loaded
        return self._loaded[id(value)][1]

    def _load_container(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.load(key): self.load(item) for key, item in value.items()}
        return type(value)(map(self.load, value))

    def _load_record(self, record: Record) -> Any:
        maker = record.maker
        args = record.args
        load = self.load
        if maker is None:
            return library_name(record.module, record.name)
        if maker.name == "_make_skeleton_class" and maker.maker:
            # The fields of a named tuple are looked up by their position.
            fields = {str(position): field for position, field in enumerate(args)}
            return Instance(load(maker), self.lazily(fields | record.attributes))
        # Older cloudpickles ask for a built-in type by its name, and then call that.
        match maker.args[0] if maker.name == "_builtin_type" and maker.maker else record.name:
            case "CodeType" | "code":
                return self._load_code(args)
            case "_make_function" | "FunctionType" | "LambdaType" | "function":
                return self._load_function(record)
            case "_make_cell":
                return Cell(load(args[0]))
            case "_make_empty_cell":
                return Cell(Unknown(TranslationError("uses a variable that had no value when it was saved")))
            case "_compile" if record.module == "re" and args[1] == re.UNICODE:
                return Pattern(args[0])
            case "_tuplegetter":
                return Wrapped("property", Builtin("a field", lambda owner: owner.attributes[str(args[0])]))
            case "SimpleNamespace":
                return Instance(Class("SimpleNamespace"), self.lazily(record.attributes))
            case "CategoricalDtype":
                return Categories(read_sequence(record.attributes["categories"]).tolist())
            case "datetime" if len(args) == 1:
                return np.datetime64(datetime.datetime(args[0]), "ns")  # type: ignore[call-arg]
            case "_make_skeleton_class":
                return Class(args[1], load(args[2]), self.lazily(record.attributes))
            case "subimport":
                return library_name(args[0])
            case "_ufunc_reconstruct":
                return library_name("numpy", args[1])
            case "property" | "staticmethod" | "classmethod" as kind:
                return Wrapped(kind, load(args[0]))
            case "MethodType" | "method":
                return Partial(load(args[0]), (load(args[1]),))
            case "getattr":
                return Method(load(args[0]), args[1])
            case "partial":
                function, arguments, keywords, _ = record.state
                return Partial(load(function), load(arguments), load(keywords or {}))
            case "dtype":
                return DType(saved_type(record) or "")
            case "range" | "slice" | "set" | "frozenset" as kind:
                return {"range": range, "slice": slice, "set": set, "frozenset": frozenset}[kind](*load(args))
            case "OrderedDict":
                return load(record.entries)
            case "defaultdict":
                return StoredLookup(load(record.entries), load(args[0])) if args and args[0] else load(record.entries)
            case "Series":
                keys = read_sequence(record.attributes["_mgr"].state[0][0]).tolist()
                return StoredLookup(dict(zip(keys, read_sequence(record), strict=True)))
            case "_new_Index":
                return read_sequence(record)
            case "_reconstruct" | "_frombuffer" if record.module.startswith("numpy"):
                return numpy_array(record)
            case "_unpickle_timestamp" if args[2] is None:
                return np.datetime64(args[0] * (_NANOSECONDS[args[3]] if args[3:] else 1), "ns")
            case "_timedelta_unpickle":
                return np.timedelta64(args[0] * _NANOSECONDS[args[1]], "ns")
            case "scalar" if args[0].args[0][0] in "biufmM":
                return np.frombuffer(args[1], numpy_type(args[0]))[0]
            case "scalar" if isinstance(text := to_builtin(record), str):
                return np.str_(text)
            case "timedelta":
                return np.timedelta64((args[0] * 86400 + args[1]) * 10**6 + args[2], "us")
        if isinstance(value := to_builtin(record), Record):
            return Unknown(
                TranslationError(f"uses a stored {record.module}.{record.name}, which is not translated", harmless=True)
            )
        return value

    def _load_code(self, fields: tuple[Any, ...]) -> Any:
        major, _, minor = self._python.partition(".")
        minor = minor.partition(".")[0]
        if major != "3" or not minor.isdecimal() or int(minor) not in VERSIONS:
            saved_with = f"Python {major}.{minor}" if minor else "a Python that metadata.json does not name"
            raise TranslationError(
                f"is bytecode of {saved_with}, and 3.{VERSIONS[0]} to 3.{VERSIONS[-1]} are translated"
            )
        if len(fields) != (18 if int(minor) >= 11 else 16):
            raise TranslationError(f"is not bytecode of Python 3.{minor}, which metadata.json names")
        return decode((*fields[:7], self.load(fields[7]), *fields[8:]), int(minor))

    def _load_function(self, record: Record) -> Any:
        slots = record.state[1]
        code = self.load(record.args[0])
        module = record.args[1]
        # The decorator `annotate` only profiles the function that it wraps.
        if module.get("__name__") == "nvtx.nvtx" and "__wrapped__" in record.attributes:
            return self.load(record.attributes["__wrapped__"])
        function = Function(code, self.lazily(slots["__globals__"]), source_file(record, code.file))
        # The function is cached before its closure is loaded, because the closure may contain it.
        self._loaded[id(record)] = record, function
        function.closure = tuple(self.load(slots["__closure__"] or ()))
        function.defaults = self.load(slots["__defaults__"] or ())
        function.keyword_defaults = self.lazily(slots["__kwdefaults__"] or {})
        return function
