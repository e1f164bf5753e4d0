"""Follows a function's instructions, on constants and symbols."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gen_ensemble.frontends.nvtabular.python import attributes, comprehensions, formatting, operators, paths
from gen_ensemble.frontends.nvtabular.python.frames import Frame
from gen_ensemble.frontends.nvtabular.python.loading import library_name
from gen_ensemble.frontends.nvtabular.python.objects import (
    Builtin,
    Cell,
    Function,
    Name,
    Quiet,
    Refusal,
    Symbol,
    Unknown,
)
from gen_ensemble.frontends.nvtabular.python.paths import Looping, State
from gen_ensemble.frontends.nvtabular.python.series import RowList, Series
from gen_ensemble.frontends.nvtabular.python.streams import Entry
from gen_ensemble.frontends.nvtabular.python.tracing import MOST_ELEMENTS, Path, Trace, iterated, native, too_large
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.tree import Tree

DEEPEST = 50
# An empty place on the stack, or a variable that has no value.
_NULL = object()
_SPELLED = {"item": "[]", "store_item": "[] =", "format": "str", "if_true": "if", "if_false": "if", "return": "return"}
_LEAVE = Builtin("with", lambda *_: None)


class _Failed(Refusal):
    """Every path of a function raises, which ends its caller's too."""


class Run:
    """One call. Each instruction is the method of its name, which changes the present state or ends it."""

    def __init__(self, trace: Trace, function: Function, variables: dict[str, Any]) -> None:
        self._trace = trace
        self._running = function
        self._waiting = [State(0, [], variables)]
        self._returns: list[tuple[Path, Any]] = []
        self._yielded: list[Entry] = []
        self._ended = False

    def result(self) -> Any:
        self._finish()
        return paths.result(self._trace, self._returns)

    def yielded(self) -> list[Entry]:
        self._finish()
        return self._yielded

    def _finish(self) -> None:
        trace = self._trace
        if trace.depth >= DEEPEST:
            raise Refusal(f"has calls more than {DEEPEST} deep, which is the limit")
        self._base = trace.path
        place = trace.place
        operation = trace.operation
        trace.depth += 1
        try:
            while self._waiting:
                self._state = self._next_state()
                self._step()
        finally:
            trace.depth -= 1
            trace.path = self._base
            trace.place = place
            trace.operation = operation
        if not self._returns:
            raise _Failed("raises for every row")

    def _next_state(self) -> State:
        self._waiting.sort(key=lambda state: (state.rounds, state.place))
        state = self._waiting.pop(0)
        # The latest branches are the innermost, and meet first.
        for other in sorted((one for one in self._waiting if one.place == state.place), key=lambda one: -len(one.path)):
            if both := paths.merged(self._trace, state, other):
                state = both
                self._waiting = [one for one in self._waiting if one is not other]
        if not self._waiting and not self._returns:  # all that did not raise has come together
            state.path = ()
        return state

    def _step(self) -> None:
        code = self._running.code
        state = self._state
        trace = self._trace
        name, argument, line = code.instructions[state.place]
        trace.path = (*self._base, *state.path)
        trace.place = (self._running.file, code.name, line)
        trace.operation = argument if name in ("unary", "binary", "in_place", "attribute") else _SPELLED.get(name, "")
        state.place += 1
        self._ended = False
        try:
            # Every open branch makes a step slower.
            trace.spend(1 + (len(self._waiting) + len(trace.path) + len(self._returns)) / 50)
            getattr(self, f"_{name}")(argument)
        except _Failed:
            return
        except Refusal as refusal:
            refusal.harmless = False
            refusal.place = refusal.place or trace.place
            raise
        except Invalid as error:
            refused = trace.untranslatable(error)
            refused.harmless = False
            raise refused from error
        except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
            failure = Refusal(f"raises {type(error).__name__}, or has a step that is not translated")
            failure.place = trace.place
            raise failure from error
        if not self._ended:
            self._waiting.append(state)

    def _take_off(self, count: int) -> list[Any]:
        stack = self._state.stack
        taken = stack[len(stack) - count :]
        del stack[len(stack) - count :]
        return taken

    def _push(self, value: Any) -> None:
        self._state.stack.append(value)

    def _compute(self, operation: Callable[..., Any], *operands: Any) -> None:
        try:
            self._push(operation(self._trace, *operands))
        except Invalid as error:
            self._push(Unknown(self._trace.untranslatable(error)))
        except Refusal as refusal:
            if not refusal.harmless:
                raise
            refusal.place = refusal.place or self._trace.place
            self._push(Unknown(refusal))

    # The stack and variables

    def _const(self, value: Any) -> None:
        self._push(value)

    def _null(self, _: None) -> None:
        self._push(_NULL)

    def _pop(self, _: None) -> None:
        if isinstance(dropped := self._state.stack.pop(), Unknown):  # it was there for its effect
            dropped.refuse()

    def _copy(self, place: int) -> None:
        self._push(self._state.stack[-place])

    def _swap(self, place: int) -> None:
        stack = self._state.stack
        stack[-1], stack[-place] = stack[-place], stack[-1]

    def _rotate(self, count: int) -> None:
        *others, top = self._take_off(count)
        self._state.stack += [top, *others]

    def _load(self, name: str) -> None:
        self._push(self._state.variables[name])

    def _take(self, name: str) -> None:
        self._push(self._state.variables.pop(name, _NULL))

    def _store(self, name: str) -> None:
        self._state.variables[name] = self._state.stack.pop()

    def _forget(self, name: str) -> None:
        del self._state.variables[name]

    def _make_cell(self, name: str) -> None:
        self._state.variables[name] = self._trace.born(Cell(self._state.variables.get(name, _NULL)))

    def _load_cell(self, name: str) -> None:
        self._push(self._state.variables[name].value)

    def _store_cell(self, name: str) -> None:
        cell = self._state.variables[name]
        value = self._state.stack.pop()
        # The branches share a cell, so it holds a choice between their values.
        if (branches := self._trace.branches_since(cell)) and cell.value is not _NULL:
            value = paths.choice(self._trace, branches, value, cell.value)
        cell.value = value

    def _global(self, name: str) -> None:
        self._push(self._running.globals[name] if name in self._running.globals else Name(f"builtins.{name}"))

    def _import(self, module: str) -> None:
        _, members = self._take_off(2)
        self._push(library_name(module if members else module.partition(".")[0]))

    # Operations

    def _unary(self, sign: str) -> None:
        self._compute(operators.unary, sign, *self._take_off(1))

    def _binary(self, sign: str) -> None:
        self._compute(operators.binary, sign, *self._take_off(2))

    def _in_place(self, sign: str) -> None:
        self._push(operators.in_place(self._trace, sign, *self._take_off(2)))

    def _attribute(self, name: str) -> None:
        self._compute(attributes.attribute, *self._take_off(1), name)

    def _item(self, _: None) -> None:
        self._compute(attributes.item, *self._take_off(2))

    def _store_item(self, _: None) -> None:
        value, owner, key = self._take_off(3)
        if isinstance(owner, Symbol):
            owner.store_item(native(key), value)
        else:
            self._trace.changing(owner)
            owner[key] = value

    def _delete_item(self, _: None) -> None:
        owner, key = self._take_off(2)
        self._trace.changing(owner)
        del (owner.columns if isinstance(owner, Frame) else owner)[key]

    def _store_attribute(self, name: str) -> None:
        value, owner = self._take_off(2)
        if not isinstance(owner, Frame) or name not in owner.columns:
            raise Refusal(f"sets the attribute `{name}`, which is an effect")
        owner.store_item(name, value)

    def _format(self, _: None) -> None:
        self._compute(formatting.formatted, *self._take_off(2))

    def _concatenate(self, count: int) -> None:
        self._compute(formatting.concatenated, self._take_off(count))

    # Containers

    def _build(self, what: tuple[type, int]) -> None:
        kind = what[0]
        values = self._take_off(what[1])
        pairs = zip(values[::2], values[1::2], strict=False)
        self._trace.sized(values)
        self._push(slice(*values) if kind is slice else self._trace.born(kind(pairs if kind is dict else values)))

    def _build_keyed(self, count: int) -> None:
        *values, keys = self._take_off(count + 1)
        self._push(self._trace.born(dict(zip(keys, values, strict=True))))

    def _join(self, what: tuple[type, int]) -> None:
        kind = what[0]
        parts = self._take_off(what[1])
        values = [one for part in parts for one in (part.items() if kind is dict else iterated(part))]
        self._push(self._trace.born(kind(self._trace.sized(values))))

    def _growing(self, place: int) -> Any:
        self._trace.changing(container := self._state.stack[-place])
        return container

    def _add(self, place: int) -> None:
        self._push([self._state.stack.pop()])
        self._extend(place)

    def _add_entry(self, place: int) -> None:
        key, value = self._take_off(2)
        self._growing(place)[key] = value

    def _extend(self, place: int) -> None:
        more = self._state.stack.pop()
        container = self._growing(place)
        if isinstance(container, list):
            container.extend(self._trace.sized(iterated(more)))
        else:
            container.update(self._trace.sized(more if isinstance(container, dict) else iterated(more)))
        if len(container) > MOST_ELEMENTS:
            raise too_large()

    def _unpack(self, count: int) -> None:
        if len(values := iterated(self._state.stack.pop())) != count:
            raise ValueError
        self._state.stack += values[::-1]

    def _unpack_rest(self, counts: tuple[int, int]) -> None:
        values = self._trace.sized(iterated(self._state.stack.pop()))
        start = counts[0]
        end = len(values) - counts[1]
        if end < start:
            raise ValueError
        self._state.stack += [*values[:start], self._trace.born(values[start:end]), *values[end:]][::-1]

    # Calls

    def _function(self, _: None) -> None:
        self._push(Function(self._state.stack.pop(), self._running.globals, self._running.file))

    def _function_part(self, part: str) -> None:
        value, function = self._take_off(2)
        self._push(replace(function, **{part: value}))

    def _invoke(self, places: int, arguments: list[Any], keywords: dict[str, Any]) -> None:
        function, *first = (one for one in self._take_off(places) if one is not _NULL)
        if isinstance(function, Name) and function.path == "builtins.super" and not arguments:
            own = [self._state.variables[name] for name in ("__class__", self._running.code.positional[0])]
            arguments = [one.value if isinstance(one, Cell) else one for one in own]
        if "inplace" in keywords or "out" in keywords:  # a refusal is then not harmless
            self._push(self._trace.call(function, *first, *arguments, **keywords))
        else:
            self._compute(lambda _: self._trace.call(function, *first, *arguments, **keywords))

    def _call(self, what: tuple[int, int]) -> None:
        *values, names = self._take_off(what[0] + 1)
        count = len(values) - len(names)
        self._invoke(what[1], values[:count], dict(zip(names, values[count:], strict=True)))

    def _call_spread(self, places: int) -> None:
        arguments, keywords = self._take_off(2)
        self._invoke(places, iterated(arguments), keywords)

    # Control

    def _jump(self, place: int) -> None:
        self._state.rounds += place < self._state.place
        self._state.place = place

    def _branch(self, place: int, wanted: bool) -> None:
        state = self._state
        test = operators.truth(self._state.stack.pop())
        if isinstance(test, Tree):
            known = next((holds for tree, holds in self._trace.path if tree is test), None)
            if known is None:
                self._waiting.append(state.branch(state.place, test, not wanted))
                state.path = (*state.path, (test, wanted))
            test = wanted if known is None else known
        if test == wanted:
            self._jump(place)

    def _if_true(self, place: int) -> None:
        self._branch(place, True)

    def _if_false(self, place: int) -> None:
        self._branch(place, False)

    def _iterate(self, _: None) -> None:
        values = self._state.stack.pop()
        if isinstance(values, Series):
            values = values.rows()
        elif not isinstance(values, Looping | RowList):
            values = Looping(values if isinstance(values, range | list) else self._trace.sized(iterated(values)))
        self._push(values)

    def _next(self, place: int) -> None:
        loop = self._state.stack.pop()
        if isinstance(loop, RowList):
            comprehensions.begin(self._state, loop)
        elif isinstance(loop, comprehensions.InRow):
            comprehensions.end(self._state, loop)
            self._jump(place)
        elif not loop.items[loop.done : loop.done + 1]:
            self._jump(place)
        else:
            self._state.stack += [Looping(loop.items, loop.done + 1), loop.items[loop.done]]

    def _yield(self, _: None) -> None:
        path = self._state.path
        self._yielded.append((self._trace.all_of(path) if path else True, self._state.stack.pop()))
        self._push(None)

    def _return(self, _: None) -> None:
        self._returns.append((self._state.path, self._state.stack.pop()))
        self._ended = True

    def _raise(self, count: int) -> None:
        raised = self._take_off(count)[:1]
        self._trace.fails(True, f"raises {raised[0] if raised and isinstance(raised[0], Name) else 'an error'}")
        self._ended = True

    def _enter(self, _: None) -> None:
        if not isinstance(self._state.stack.pop(), Quiet):
            raise Refusal("has `with`, which is translated only for `np.errstate` and `annotate`")
        self._state.stack += [_LEAVE, None]

    def _unknown(self, cause: str) -> None:
        """In place of a value that may be needed only for an error's message."""
        refusal = Refusal(cause, True)
        refusal.place = self._trace.place
        self._state.stack[-1] = Unknown(refusal)

    def _refuse(self, cause: str) -> None:
        raise Refusal(cause)
