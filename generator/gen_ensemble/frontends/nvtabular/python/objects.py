"""What a function's variables hold while it is followed. Numbers, texts and containers stand for themselves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from gen_ensemble.frontends.nvtabular.python.bytecode import Code
from gen_ensemble.ir.expressions.typenames import column_type


class Refusal(Exception):
    """Why a function has no expression. The cause continues "it ..."."""

    def __init__(self, cause: str, harmless: bool = False) -> None:
        super().__init__(cause)
        # Whether the step changed nothing, so that it matters only if its result is used.
        self.harmless = harmless
        # The file, the function and the line.
        self.place: tuple[str, str, int] | None = None


def across_rows(operation: str) -> Refusal:
    return Refusal(f"uses {operation}, which reads other rows, so the original's answer depended on the batch", True)


class Symbol:
    """Python's own operations must not see through one, as `[a] == [b]` or `str(a)` would."""

    described = "a value that varies"

    def refuse(self) -> NoReturn:
        raise Refusal(f"uses {self.described} where only a constant is translated")

    def _as_constant(self, *_: object) -> Any:
        self.refuse()

    __eq__ = __hash__ = __bool__ = __lt__ = __gt__ = __repr__ = __format__ = _as_constant

    def attribute(self, name: str) -> Any:
        raise Refusal(f"uses `{name}` of {self.described}, which is not translated")

    def item(self, key: Any) -> Any:
        raise Refusal(f"indexes {self.described} in a way that is not translated")

    def store_item(self, key: Any, value: Any) -> None:
        raise Refusal(f"assigns into {self.described} in a way that is not translated")

    def elements(self) -> list[Any]:
        raise Refusal(f"loops over {self.described}, and only loops over constants are translated")


class Unknown(Symbol):
    """The result of a harmless refusal. Another output of the function may not need it."""

    def __init__(self, refusal: Refusal) -> None:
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
    compute: Callable[[], Any]


class Members(Symbol):
    """Something that has only attributes and items, such as `.str`."""

    def __init__(self, described: str, members: dict[str, Any], item: Callable[[Any], Any] | None = None) -> None:
        self.described = described
        self._members = members
        self._item = item

    def attribute(self, name: str) -> Any:
        found = self._members[name] if name in self._members else super().attribute(name)
        return found.compute() if isinstance(found, Property) else found

    def item(self, key: Any) -> Any:
        return self._item(key) if self._item else super().item(key)


class Keyed(Symbol):
    """What `Series.map` takes beside a dict: a stored Series, or a `defaultdict`."""

    described = "a stored Series or defaultdict"

    def __init__(self, entries: dict[Any, Any], factory: Any = None) -> None:
        self.entries = entries
        self.factory = factory


class Categories(Symbol):
    described = "a CategoricalDtype"

    def __init__(self, values: list[Any]) -> None:
        self.values = values


class Pattern(Symbol):
    described = "a compiled pattern"

    def __init__(self, text: str) -> None:
        self.text = text

    def attribute(self, name: str) -> Any:
        return Partial(Name(f"re.{name}"), (self.text,))


def pattern_text(pattern: Any) -> Any:
    return pattern.text if isinstance(pattern, Pattern) else pattern


class Quiet(Symbol):
    """A context that changes no answer, such as `np.errstate`."""

    described = "a context"


@dataclass(frozen=True)
class Name:
    """A module, function or type of a library, such as `numpy.log`."""

    path: str

    def __str__(self) -> str:
        return self.path.removeprefix("builtins.")


def type_named(value: Any) -> str | None:
    if isinstance(value, Name):
        value = value.path.rpartition(".")[2]
    return value.name if isinstance(value, DType) else value if isinstance(value, str) else None


class DType(Symbol):
    described = "a type"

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
    value: Any


@dataclass(eq=False)
class Function:
    code: Code
    globals: Mapping[str, Any]
    file: str
    closure: tuple[Cell, ...] = ()
    defaults: tuple[Any, ...] = ()
    keyword_defaults: Mapping[str, Any] = field(default_factory=dict)
    annotations: Any = None


@dataclass(frozen=True, eq=False)
class Partial:
    """A bound method too."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Method:
    """One that was stored bound, and is looked up when it is called."""

    owner: Any
    name: str


@dataclass(frozen=True, eq=False)
class Builtin:
    """One of our own functions, which stands for a library's."""

    name: str
    run: Callable[..., Any]
    # Whether it tells NumPy's scalars from Python's. Any other gets Python's.
    tells_numpy: bool = False


@dataclass(frozen=True, eq=False)
class Wrapped:
    """A `property`, `staticmethod` or `classmethod`."""

    kind: str
    function: Any


@dataclass(eq=False)
class Class:
    name: str
    bases: tuple[Any, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def lineage(self) -> list[Class]:
        """Those that are in the pickle, in the order in which Python searches them."""
        found = [self, *(one for base in self.bases if isinstance(base, Class) for one in base.lineage())]
        return list(dict.fromkeys(reversed(found)))[::-1]


@dataclass(eq=False)
class Instance:
    of: Class
    attributes: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Super:
    after: Class
    instance: Instance | Class
