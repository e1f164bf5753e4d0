"""Defines the objects that a function's variables hold while it is interpreted.

Numbers, strings and containers stand for themselves. A `Symbol` stands for a value that Python must not compute with,
such as a column. The remaining classes are inert copies of the user's functions, classes and instances.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from gen_ensemble.frontends.nvtabular.python.bytecode import Code
from gen_ensemble.ir.expressions.typenames import column_type


class TranslationError(Exception):
    """Raised when a function cannot be translated. The cause completes a sentence that begins with "it"."""

    def __init__(self, cause: str, harmless: bool = False) -> None:
        super().__init__(cause)
        # A refusal is harmless if the step changed nothing, so that it matters only if the step's result is used.
        self.harmless = harmless
        # The location is the file, the function and the line.
        self.location: tuple[str, str, int] | None = None


def across_rows(operation: str) -> TranslationError:
    """Return the refusal of an operation whose answer for one row depends on the other rows."""
    return TranslationError(
        f"uses {operation}, which reads other rows, so the original's answer depended on the batch", harmless=True
    )


class Symbol:
    """A stand-in for a value that the interpreter models itself.

    Python's own operations must not see through a symbol, as `[a] == [b]` or `str(a)` would, so they refuse.
    """

    # Refusals refer to the symbol in these words.
    description = "a value that varies"

    def refuse(self) -> NoReturn:
        raise TranslationError(f"uses {self.description} where only a constant is translated")

    def _as_constant(self, *_: object) -> Any:
        self.refuse()

    __eq__ = __hash__ = __bool__ = __lt__ = __gt__ = __repr__ = __format__ = _as_constant

    def attribute(self, name: str) -> Any:
        raise TranslationError(f"uses `{name}` of {self.description}, which is not translated")

    def item(self, key: Any) -> Any:
        raise TranslationError(f"indexes {self.description} in a way that is not translated")

    def store_item(self, key: Any, value: Any) -> None:
        raise TranslationError(f"assigns into {self.description} in a way that is not translated")

    def elements(self) -> list[Any]:
        raise TranslationError(f"loops over {self.description}, and only loops over constants are translated")


class Unknown(Symbol):
    """The result of a step whose refusal was harmless. Using it raises that refusal, but an output may not need it."""

    def __init__(self, refusal: TranslationError) -> None:
        self.refusal = refusal

    def refuse(self) -> NoReturn:
        raise self.refusal

    def attribute(self, name: str) -> Any:
        self.refuse()

    def item(self, key: Any) -> Any:
        self.refuse()

    def store_item(self, key: Any, value: Any) -> None:
        self.refuse()

    def elements(self) -> list[Any]:
        self.refuse()


@dataclass(frozen=True, eq=False)
class Property:
    """A member of `Members` that is computed when it is read."""

    compute: Callable[[], Any]


class Members(Symbol):
    """A symbol that has only attributes and items, such as `.str`."""

    def __init__(self, description: str, members: dict[str, Any], item: Callable[[Any], Any] | None = None) -> None:
        self.description = description
        self._members = members
        self._item = item

    def attribute(self, name: str) -> Any:
        member = self._members[name] if name in self._members else super().attribute(name)
        return member.compute() if isinstance(member, Property) else member

    def item(self, key: Any) -> Any:
        return self._item(key) if self._item else super().item(key)


class StoredLookup(Symbol):
    """A stored Series or `defaultdict`, which `Series.map` takes as well as a dict. Only the latter has a factory."""

    description = "a stored Series or defaultdict"

    def __init__(self, entries: dict[Any, Any], factory: Any = None) -> None:
        self.entries = entries
        self.factory = factory


class Categories(Symbol):
    """A `CategoricalDtype` with fixed categories."""

    description = "a CategoricalDtype"

    def __init__(self, values: list[Any]) -> None:
        self.values = values


class Pattern(Symbol):
    """A compiled regular expression."""

    description = "a compiled pattern"

    def __init__(self, text: str) -> None:
        self.text = text

    def attribute(self, name: str) -> Any:
        return Partial(Name(f"re.{name}"), (self.text,))


def pattern_text(pattern: Any) -> Any:
    return pattern.text if isinstance(pattern, Pattern) else pattern


class QuietContext(Symbol):
    """A context manager that changes no answer, such as `np.errstate`."""

    description = "a context"


@dataclass(frozen=True)
class Name:
    """A module, function or type of a library, such as `numpy.log`."""

    path: str

    def __str__(self) -> str:
        return self.path.removeprefix("builtins.")


def type_named(value: Any) -> str | None:
    """Return the name of the type that a class, a dtype or a string refers to."""
    if isinstance(value, Name):
        value = value.path.rpartition(".")[2]
    if isinstance(value, DType):
        return value.name
    return value if isinstance(value, str) else None


class DType(Symbol):
    """A NumPy dtype, or the `dtype` of a column."""

    description = "a type"

    def __init__(self, name: str) -> None:
        self.name = name

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return column_type(type_named(other) or "") == column_type(self.name)

    __hash__ = Symbol._as_constant

    def attribute(self, name: str) -> Any:
        kinds = {"bool": "b", "int": "i", "uint": "u", "float": "f", "string": "O", "timestamp": "M"}
        return kinds[self.name.rstrip("0123456789")] if name == "kind" else super().attribute(name)


@dataclass(eq=False)
class Cell:
    """A variable that a closure shares with the function that made it."""

    value: Any


@dataclass(eq=False)
class Function:
    """One of the user's functions."""

    code: Code
    globals: Mapping[str, Any]
    file: str
    closure: tuple[Cell, ...] = ()
    defaults: tuple[Any, ...] = ()
    keyword_defaults: Mapping[str, Any] = field(default_factory=dict)
    annotations: Any = None


@dataclass(frozen=True, eq=False)
class Partial:
    """A function with some of its arguments given, which is also how a bound method is held."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Method:
    """A bound method that is looked up on its owner when it is called."""

    owner: Any
    name: str


@dataclass(frozen=True, eq=False)
class Builtin:
    """One of our own functions, which stands in for a library's."""

    name: str
    run: Callable[..., Any]
    # If this is false, NumPy scalars among the arguments are converted to Python's before the call.
    keeps_numpy_scalars: bool = False


@dataclass(frozen=True, eq=False)
class Wrapped:
    """A `property`, `staticmethod` or `classmethod`."""

    kind: str
    function: Any


@dataclass(eq=False)
class Class:
    """One of the user's classes, which was pickled by value."""

    name: str
    bases: tuple[Any, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def resolution_order(self) -> list[Class]:
        """Return the class and those of its bases that are in the pickle, in Python's search order."""
        classes = [
            self,
            *(ancestor for base in self.bases if isinstance(base, Class) for ancestor in base.resolution_order()),
        ]
        return list(dict.fromkeys(reversed(classes)))[::-1]


@dataclass(eq=False)
class Instance:
    """An instance of one of the user's classes."""

    of: Class
    attributes: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Super:
    """The result of `super()`, which searches the classes that come after `after`."""

    after: Class
    instance: Instance | Class
