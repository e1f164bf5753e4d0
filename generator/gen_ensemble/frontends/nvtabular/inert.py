"""Reads a pickle into inert records. Nothing that the pickle names is imported, called or looked up."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass, field
from typing import Any, ClassVar

_STATE_SETTERS = {"_function_setstate", "_class_setstate"}


@dataclass(eq=False, repr=False)
class Record:
    """A global that a pickle names, or the result of calling one.

    `maker` is the record that was called with `args`. It is None for the global itself.
    """

    module: str = ""
    name: str = ""
    maker: Record | None = None
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.module}.{self.name}{'(...)' if self.maker else ''}>"

    @property
    def attributes(self) -> dict[str, Any]:
        state = self.state[0] if isinstance(self.state, tuple) and self.state else self.state
        return state if isinstance(state, dict) else {}

    # The three methods below are how the unpickler fills lists and dicts of other classes.
    def extend(self, items: list[Any]) -> None:
        self.items.extend(items)

    def append(self, item: Any) -> None:
        self.items.append(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value


def _call(maker: Any, args: Any) -> Record:
    if not isinstance(maker, Record):
        raise pickle.UnpicklingError("it calls something that is not callable")
    # cloudpickle fills in functions and classes by a call whose result it throws away.
    if maker.name in _STATE_SETTERS and isinstance(args[0], Record):
        args[0].state = args[1]
    return Record(maker.module, maker.name, maker, tuple(args))


class _Unpickler(pickle._Unpickler):
    """An unpickler that replaces every opcode that imports, calls or sets state.

    It extends the Python unpickler, because the opcodes of the C unpickler cannot be replaced.
    """

    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def find_class(self, module: str, name: str) -> Record:
        return Record(module, name)

    def _instantiate(self, maker: Any, args: Any) -> None:
        self.stack.append(_call(maker, args))

    def _reduce(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args)

    def _reduce_with_keywords(self) -> None:
        self.stack.pop()
        self._reduce()

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Record):
            raise pickle.UnpicklingError("it sets the state of a built-in value")
        self.stack[-1].state = state

    def _bytearray(self) -> None:
        # The standard handler allocates the length that the pickle claims before it reads any data.
        read = self.read  # type: ignore[attr-defined]
        self.stack.append(read(int.from_bytes(read(8), "little")))

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("it uses the extension registry")

    dispatch[pickle.REDUCE[0]] = dispatch[pickle.NEWOBJ[0]] = _reduce
    dispatch[pickle.NEWOBJ_EX[0]] = _reduce_with_keywords
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray


def read_records(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
