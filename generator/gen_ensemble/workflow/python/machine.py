"""Follows a function's instructions, on constants and symbols."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gen_ensemble.expressions.errors import Invalid
from gen_ensemble.expressions.tree import Tree
from gen_ensemble.workflow.python import builtins, library, operators, paths
from gen_ensemble.workflow.python.frames import Frame
from gen_ensemble.workflow.python.loading import library_name
from gen_ensemble.workflow.python.objects import (
    Builtin,
    Cell,
    Function,
    Instance,
    Method,
    Name,
    Partial,
    Refusal,
    Symbol,
    Unknown,
)
from gen_ensemble.workflow.python.paths import Looping, State
from gen_ensemble.workflow.python.series import Series
from gen_ensemble.workflow.python.tracing import Path, Trace, listed

MOST_STEPS, DEEPEST = 200_000, 50
# An empty place on the stack, or a variable that has no value.
_NULL = object()
_EFFECTS = ("print", "open", "input", "exec", "eval", "setattr", "logging", "warnings", "os", "sys")
_CLOCKS = ("time", "now", "today", "utcnow")


class Machine:
    def __init__(self, examine: Callable[[Tree], Any], anchor: Tree) -> None:
        """`anchor` is any column of the function's rows."""
        self.trace = Trace(examine, self.call)
        self.rows = Series(self.trace, anchor)
        self.steps = self._depth = 0

    def call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        match function:
            case Function():
                return self._enter(function, arguments, keywords)
            case Partial():
                return self.call(
                    function.function, *function.arguments, *arguments, **{**function.keywords, **keywords}
                )
            case Method(owner, name):
                return self.call(builtins.attribute(self.trace, owner, name), *arguments, **keywords)
            case Instance():
                return self.call(Method(function, "__call__"), *arguments, **keywords)
            case Name(path) if path.endswith(("Error", "Exception")):
                return function
            case Name():
                function = self._named(function)
        if not isinstance(function, Builtin):
            raise (
                function.refusal if isinstance(function, Unknown) else Refusal("calls something that is not translated")
            )
        for value in (*arguments, *keywords.values()):
            if isinstance(value, Unknown) and function.name not in ("append", "assign"):
                value.refuse()
        try:
            return function.run(*arguments, **keywords)
        except (TypeError, AttributeError) as error:
            given = f" ({', '.join(f'{name}=' for name in keywords)})" if keywords else ""
            raise Refusal(f"calls `{function.name}` with arguments{given} that are not translated") from error

    def _named(self, name: Name) -> Builtin:
        path, parts = name.path, str(name).split(".")
        if path in ("pandas.DataFrame", "merlin.core.dispatch.make_df"):
            return Builtin(path, lambda *arguments, **keywords: library.new_frame(self.rows, *arguments, **keywords))
        if path == "functools.partial":
            return Builtin(path, lambda function, *arguments, **keywords: Partial(function, arguments, keywords))
        if path.startswith("builtins.str."):
            return Builtin(path, lambda text, *arguments: self.call(Method(text, parts[1]), *arguments))
        if run := builtins.FUNCTIONS.get(str(name)) if path.startswith("builtins.") else library.FUNCTIONS.get(path):
            return Builtin(str(name), lambda *arguments, **keywords: run(self.trace, *arguments, **keywords))
        if "random" in path or "uuid" in parts:
            raise Refusal(f"calls `{name}`, which is random", True)
        if parts[-1] in _CLOCKS:
            raise Refusal(f"calls `{name}`, which reads the clock", True)
        if parts[0] in _EFFECTS:
            raise Refusal(f"calls `{name}`, which has an effect")
        if parts[0] in ("numpy", "pandas", "math") or path.startswith("builtins."):
            raise Refusal(f"calls `{name}`, which is not translated")
        raise Refusal(f"calls `{name}`, which the pickle holds only by name")

    def _enter(self, function: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._depth >= DEEPEST:
            raise Refusal(f"has calls more than {DEEPEST} deep, which is the limit")
        outer = self.trace.path, self.trace.place
        self._depth += 1
        try:
            return _Run(self, function).result(self._bound(function, arguments, keywords))
        finally:
            self._depth -= 1
            self.trace.path, self.trace.place = outer

    def _bound(self, function: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        code, count = function.code, len(function.code.positional)
        names = (*code.positional, *code.keyword_only)
        variables = {
            **dict(zip(code.positional[::-1], function.defaults[::-1], strict=False)),
            **function.keyword_defaults,
        }
        variables |= dict(zip(code.positional, arguments, strict=False))
        variables |= {name: value for name, value in keywords.items() if name in names}
        others = self.trace.born({name: value for name, value in keywords.items() if name not in names})
        if set(names) - set(variables) or (arguments[count:] and not code.rest) or (others and not code.rest_by_name):
            raise Refusal(f"calls {code.name} with arguments that it does not take")
        rest = {name: value for name, value in ((code.rest, arguments[count:]), (code.rest_by_name, others)) if name}
        return variables | rest | dict(zip(code.free, function.closure, strict=True))


class _Failed(Refusal):
    """Every path of a function raises, which ends its caller's too."""


class _Run:
    """One call. Each instruction is the method of its name, which changes the present state or ends it."""

    def __init__(self, machine: Machine, function: Function) -> None:
        self._machine, self._trace, self._running, self._base = machine, machine.trace, function, machine.trace.path
        self._waiting: list[State] = []
        self._returns: list[tuple[Path, Any]] = []
        self._yielded: list[Any] = []
        self._ended = False

    def result(self, variables: dict[str, Any]) -> Any:
        self._waiting.append(State(0, [], variables))
        while self._waiting:
            self._state = self._next_state()
            self._step()
        if not self._returns:
            raise _Failed("raises for every row")
        return self._yielded if self._running.code.is_generator else paths.result(self._trace, self._returns)

    def _next_state(self) -> State:
        self._waiting.sort(key=lambda state: (state.rounds, state.place))
        state = self._waiting.pop(0)
        # The latest branches are the innermost, and meet first.
        for other in sorted((one for one in self._waiting if one.place == state.place), key=lambda one: -len(one.path)):
            self._machine.steps += 1
            if both := paths.merged(self._trace, state, other):
                state, self._waiting = both, [one for one in self._waiting if one is not other]
        if not self._waiting and not self._returns:  # all that did not raise has come together
            state.path = ()
        return state

    def _step(self) -> None:
        code, state, trace = self._running.code, self._state, self._trace
        name, argument, line = code.instructions[state.place]
        trace.path, trace.place = (*self._base, *state.path), (code.file, code.name, line)
        self._machine.steps += 1
        state.place += 1
        self._ended = False
        try:
            if self._machine.steps > MOST_STEPS:
                raise Refusal(f"takes more than {MOST_STEPS:,} steps to follow, which is the limit")
            getattr(self, f"_{name}")(argument)
        except _Failed:
            return
        except Refusal as refusal:
            refusal.harmless, refusal.place = False, refusal.place or trace.place
            raise
        except Invalid as error:
            raise untranslatable(error, trace) from error
        except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
            failure = Refusal(f"has a step that is not translated, or that fails ({type(error).__name__})")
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
        self._trace.changing(cell := self._state.variables[name])
        cell.value = self._state.stack.pop()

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
        self._compute(builtins.attribute, *self._take_off(1), name)

    def _item(self, _: None) -> None:
        self._compute(builtins.item, *self._take_off(2))

    def _store_item(self, _: None) -> None:
        value, owner, key = self._take_off(3)
        if isinstance(owner, Symbol):
            owner.store_item(key, value)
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
        self._push(builtins.formatted(*self._take_off(2)))

    def _concatenate(self, count: int) -> None:
        self._push(builtins.concatenated(self._trace, self._take_off(count)))

    # Containers

    def _build(self, what: tuple[type, int]) -> None:
        kind, values = what[0], self._take_off(what[1])
        pairs = zip(values[::2], values[1::2], strict=False)
        self._push(slice(*values) if kind is slice else self._trace.born(kind(pairs if kind is dict else values)))

    def _build_keyed(self, count: int) -> None:
        *values, keys = self._take_off(count + 1)
        self._push(self._trace.born(dict(zip(keys, values, strict=True))))

    def _join(self, what: tuple[type, int]) -> None:
        kind, parts = what[0], self._take_off(what[1])
        self._push(
            self._trace.born(kind(one for part in parts for one in (part.items() if kind is dict else listed(part))))
        )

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
        more, container = self._state.stack.pop(), self._growing(place)
        if isinstance(container, list):
            container.extend(listed(more))
        else:
            container.update(more if isinstance(container, dict) else listed(more))

    def _unpack(self, count: int) -> None:
        if len(values := listed(self._state.stack.pop())) != count:
            raise ValueError
        self._state.stack += values[::-1]

    # Calls

    def _function(self, _: None) -> None:
        self._push(Function(self._state.stack.pop(), self._running.globals))

    def _function_part(self, part: str) -> None:
        value, function = self._take_off(2)
        self._push(replace(function, **{part: value}))

    def _invoke(self, places: int, arguments: list[Any], keywords: dict[str, Any]) -> None:
        function, *first = (one for one in self._take_off(places) if one is not _NULL)
        if "inplace" in keywords or "out" in keywords:  # a refusal is then not harmless
            self._push(self._machine.call(function, *first, *arguments, **keywords))
        else:
            self._compute(lambda _: self._machine.call(function, *first, *arguments, **keywords))

    def _call(self, what: tuple[int, int]) -> None:
        *values, names = self._take_off(what[0] + 1)
        count = len(values) - len(names)
        self._invoke(what[1], values[:count], dict(zip(names, values[count:], strict=True)))

    def _call_spread(self, places: int) -> None:
        arguments, keywords = self._take_off(2)
        self._invoke(places, listed(arguments), keywords)

    # Control

    def _jump(self, place: int) -> None:
        self._state.rounds += place < self._state.place
        self._state.place = place

    def _branch(self, place: int, wanted: bool) -> None:
        state, test = self._state, operators.truth(self._state.stack.pop())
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
            raise Refusal("loops over a column's rows; `apply` is translated")
        self._push(
            values
            if isinstance(values, Looping)
            else Looping(values if isinstance(values, range | list) else listed(values))
        )

    def _next(self, place: int) -> None:
        loop = self._state.stack.pop()
        if loop.done >= len(loop.items):
            self._jump(place)
        else:
            self._state.stack += [Looping(loop.items, loop.done + 1), loop.items[loop.done]]

    def _yield(self, _: None) -> None:
        if self._state.path:
            raise Refusal("yields only for some rows")
        self._yielded.append(self._state.stack.pop())
        self._push(None)

    def _return(self, _: None) -> None:
        self._returns.append((self._state.path, self._state.stack.pop()))
        self._ended = True

    def _raise(self, count: int) -> None:
        raised = self._take_off(count)[:1]
        self._trace.fails(None, f"raises {raised[0] if raised and isinstance(raised[0], Name) else 'an error'}")
        self._ended = True

    def _refuse(self, cause: str) -> None:
        raise Refusal(cause)


def untranslatable(error: Invalid, trace: Trace) -> Refusal:
    function = getattr(error.node, "function", None)
    refusal = Refusal(f"uses {f'`{function}`' if function else 'something'} in a way that is not translated: {error}")
    refusal.place = trace.places.get(id(error.node), trace.place)
    return refusal
