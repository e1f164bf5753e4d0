"""Interprets a function's decoded instructions on a stack of constants and symbols.

When a branch depends on a row's value, both sides are followed, each in its own `State`. States that reach the same
instruction are merged again by `paths.py`.
"""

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
    QuietContext,
    Symbol,
    TranslationError,
    Unknown,
)
from gen_ensemble.frontends.nvtabular.python.paths import Looping, State
from gen_ensemble.frontends.nvtabular.python.series import RowList, Series
from gen_ensemble.frontends.nvtabular.python.streams import Entry
from gen_ensemble.frontends.nvtabular.python.tracing import (
    MAX_ELEMENTS,
    Path,
    Trace,
    loop_elements,
    to_python,
    too_large,
)
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.tree import Tree

MAX_CALL_DEPTH = 50
# This marks an empty slot on the stack, or a variable that has no value.
_NULL = object()
# A refusal names these instructions as the user would spell them.
_OPERATION_NAMES = {
    "item": "[]",
    "store_item": "[] =",
    "format": "str",
    "if_true": "if",
    "if_false": "if",
    "return": "return",
}
_EXIT_CONTEXT = Builtin("with", lambda *_: None)


class _AlwaysRaises(TranslationError):
    """Raised when every path through a function raises, which ends the caller's path too."""


class Run:
    """One call of a function.

    The instruction NAME is carried out by the method `_NAME`, which changes the current state or ends it.
    """

    def __init__(self, trace: Trace, function: Function, variables: dict[str, Any]) -> None:
        self._trace = trace
        self._callee = function
        self._waiting = [State(0, [], variables)]
        self._returns: list[tuple[Path, Any]] = []
        self._yielded: list[Entry] = []
        self._ended = False

    def result(self) -> Any:
        self._finish()
        return paths.merge_returns(self._trace, self._returns)

    def yielded(self) -> list[Entry]:
        self._finish()
        return self._yielded

    def _finish(self) -> None:
        """Interpret the function until every path through it has returned or raised."""
        trace = self._trace
        if trace.depth >= MAX_CALL_DEPTH:
            raise TranslationError(f"has calls more than {MAX_CALL_DEPTH} deep, which is the limit")
        self._caller_path = trace.path
        caller_location = trace.location
        caller_operation = trace.operation
        trace.depth += 1
        try:
            while self._waiting:
                self._state = self._next_state()
                self._step()
        finally:
            trace.depth -= 1
            trace.path = self._caller_path
            trace.location = caller_location
            trace.operation = caller_operation
        if not self._returns:
            raise _AlwaysRaises("raises for every row")

    def _next_state(self) -> State:
        """Take the waiting state that is furthest behind, merged with any others at the same instruction."""
        self._waiting.sort(key=lambda state: (state.rounds, state.position))
        state = self._waiting.pop(0)
        arrived = [other for other in self._waiting if other.position == state.position]
        # The latest branches are the innermost, so they are merged first.
        for other in sorted(arrived, key=lambda candidate: -len(candidate.path)):
            if merged := paths.merge_states(self._trace, state, other):
                state = merged
                self._waiting = [waiting for waiting in self._waiting if waiting is not other]
        if not self._waiting and not self._returns:
            # All the paths that did not raise have come together again.
            state.path = ()
        return state

    def _step(self) -> None:
        """Carry out one instruction on the current state."""
        code = self._callee.code
        state = self._state
        trace = self._trace
        name, argument, line = code.instructions[state.position]
        trace.path = (*self._caller_path, *state.path)
        trace.location = (self._callee.file, code.name, line)
        trace.operation = (
            argument if name in ("unary", "binary", "in_place", "attribute") else _OPERATION_NAMES.get(name, "")
        )
        state.position += 1
        self._ended = False
        try:
            # Every open branch makes a step slower.
            trace.spend(1 + (len(self._waiting) + len(trace.path) + len(self._returns)) / 50)
            getattr(self, f"_{name}")(argument)
        except _AlwaysRaises:
            return
        except TranslationError as refusal:
            refusal.harmless = False
            refusal.location = refusal.location or trace.location
            raise
        except Invalid as error:
            refused = trace.untranslatable(error)
            refused.harmless = False
            raise refused from error
        except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
            failure = TranslationError(f"raises {type(error).__name__}, or has a step that is not translated")
            failure.location = trace.location
            raise failure from error
        if not self._ended:
            self._waiting.append(state)

    def _pop_many(self, count: int) -> list[Any]:
        """Pop the top `count` values, and return them in the order in which they were pushed."""
        stack = self._state.stack
        taken = stack[len(stack) - count :]
        del stack[len(stack) - count :]
        return taken

    def _push(self, value: Any) -> None:
        self._state.stack.append(value)

    def _compute(self, operation: Callable[..., Any], *operands: Any) -> None:
        """Push an operation's result. If it is refused and has no effect, push `Unknown`, since it may go unused."""
        try:
            self._push(operation(self._trace, *operands))
        except Invalid as error:
            self._push(Unknown(self._trace.untranslatable(error)))
        except TranslationError as refusal:
            if not refusal.harmless:
                raise
            refusal.location = refusal.location or self._trace.location
            self._push(Unknown(refusal))

    # The stack and variables

    def _const(self, value: Any) -> None:
        self._push(value)

    def _null(self, _: None) -> None:
        self._push(_NULL)

    def _pop(self, _: None) -> None:
        # A result that is dropped was computed for its effect, so an unknown one cannot be ignored.
        if isinstance(dropped := self._state.stack.pop(), Unknown):
            dropped.refuse()

    def _copy(self, depth: int) -> None:
        self._push(self._state.stack[-depth])

    def _swap(self, depth: int) -> None:
        stack = self._state.stack
        stack[-1], stack[-depth] = stack[-depth], stack[-1]

    def _rotate(self, count: int) -> None:
        *others, top = self._pop_many(count)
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
        self._state.variables[name] = self._trace.track_new(Cell(self._state.variables.get(name, _NULL)))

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
        self._push(self._callee.globals[name] if name in self._callee.globals else Name(f"builtins.{name}"))

    def _import(self, module: str) -> None:
        _, members = self._pop_many(2)
        self._push(library_name(module if members else module.partition(".")[0]))

    # Operations

    def _unary(self, operator: str) -> None:
        self._compute(operators.unary, operator, *self._pop_many(1))

    def _binary(self, operator: str) -> None:
        self._compute(operators.binary, operator, *self._pop_many(2))

    def _in_place(self, operator: str) -> None:
        self._push(operators.in_place(self._trace, operator, *self._pop_many(2)))

    def _attribute(self, name: str) -> None:
        self._compute(attributes.attribute, *self._pop_many(1), name)

    def _item(self, _: None) -> None:
        self._compute(attributes.item, *self._pop_many(2))

    def _store_item(self, _: None) -> None:
        value, owner, key = self._pop_many(3)
        if isinstance(owner, Symbol):
            owner.store_item(to_python(key), value)
        else:
            self._trace.check_mutable(owner)
            owner[key] = value

    def _delete_item(self, _: None) -> None:
        owner, key = self._pop_many(2)
        self._trace.check_mutable(owner)
        del (owner.columns if isinstance(owner, Frame) else owner)[key]

    def _store_attribute(self, name: str) -> None:
        value, owner = self._pop_many(2)
        if not isinstance(owner, Frame) or name not in owner.columns:
            raise TranslationError(f"sets the attribute `{name}`, which is an effect")
        owner.store_item(name, value)

    def _format(self, _: None) -> None:
        self._compute(formatting.format_value, *self._pop_many(2))

    def _concatenate(self, count: int) -> None:
        self._compute(formatting.concatenate, self._pop_many(count))

    # Containers

    def _build(self, argument: tuple[type, int]) -> None:
        kind, count = argument
        values = self._pop_many(count)
        pairs = zip(values[::2], values[1::2], strict=False)
        self._trace.check_size(values)
        self._push(slice(*values) if kind is slice else self._trace.track_new(kind(pairs if kind is dict else values)))

    def _build_keyed(self, count: int) -> None:
        *values, keys = self._pop_many(count + 1)
        self._push(self._trace.track_new(dict(zip(keys, values, strict=True))))

    def _join(self, argument: tuple[type, int]) -> None:
        kind, count = argument
        parts = self._pop_many(count)
        values = [item for part in parts for item in (part.items() if kind is dict else loop_elements(part))]
        self._push(self._trace.track_new(kind(self._trace.check_size(values))))

    def _mutable_container(self, depth: int) -> Any:
        self._trace.check_mutable(container := self._state.stack[-depth])
        return container

    def _add(self, depth: int) -> None:
        self._push([self._state.stack.pop()])
        self._extend(depth)

    def _add_entry(self, depth: int) -> None:
        key, value = self._pop_many(2)
        self._mutable_container(depth)[key] = value

    def _extend(self, depth: int) -> None:
        additions = self._state.stack.pop()
        container = self._mutable_container(depth)
        if isinstance(container, list):
            container.extend(self._trace.check_size(loop_elements(additions)))
        else:
            container.update(
                self._trace.check_size(additions if isinstance(container, dict) else loop_elements(additions))
            )
        if len(container) > MAX_ELEMENTS:
            raise too_large()

    def _unpack(self, count: int) -> None:
        if len(values := loop_elements(self._state.stack.pop())) != count:
            raise ValueError
        self._state.stack += values[::-1]

    def _unpack_rest(self, counts: tuple[int, int]) -> None:
        values = self._trace.check_size(loop_elements(self._state.stack.pop()))
        start = counts[0]
        end = len(values) - counts[1]
        if end < start:
            raise ValueError
        self._state.stack += [*values[:start], self._trace.track_new(values[start:end]), *values[end:]][::-1]

    # Calls

    def _function(self, _: None) -> None:
        self._push(Function(self._state.stack.pop(), self._callee.globals, self._callee.file))

    def _function_part(self, part: str) -> None:
        value, function = self._pop_many(2)
        self._push(replace(function, **{part: value}))

    def _invoke(self, callable_slots: int, arguments: list[Any], keywords: dict[str, Any]) -> None:
        function, *receiver = (slot for slot in self._pop_many(callable_slots) if slot is not _NULL)
        if isinstance(function, Name) and function.path == "builtins.super" and not arguments:
            class_and_self = [self._state.variables[name] for name in ("__class__", self._callee.code.positional[0])]
            arguments = [value.value if isinstance(value, Cell) else value for value in class_and_self]
        # Such a call has an effect, so its refusal cannot be put off until the result is used.
        if "inplace" in keywords or "out" in keywords:
            self._push(self._trace.call(function, *receiver, *arguments, **keywords))
        else:
            self._compute(lambda _: self._trace.call(function, *receiver, *arguments, **keywords))

    def _call(self, argument: tuple[int, int]) -> None:
        argument_count, callable_slots = argument
        *values, names = self._pop_many(argument_count + 1)
        positional_count = len(values) - len(names)
        keywords = dict(zip(names, values[positional_count:], strict=True))
        self._invoke(callable_slots, values[:positional_count], keywords)

    def _call_spread(self, callable_slots: int) -> None:
        arguments, keywords = self._pop_many(2)
        self._invoke(callable_slots, loop_elements(arguments), keywords)

    # Control

    def _jump(self, target: int) -> None:
        self._state.rounds += target < self._state.position
        self._state.position = target

    def _branch(self, target: int, jump_if: bool) -> None:
        """Jump if the top value's truth is `jump_if`. If that depends on the row, follow both sides."""
        state = self._state
        test = operators.truth(self._state.stack.pop())
        if isinstance(test, Tree):
            known = next((holds for tree, holds in self._trace.path if tree is test), None)
            if known is None:
                self._waiting.append(state.branch(state.position, test, not jump_if))
                state.path = (*state.path, (test, jump_if))
            test = jump_if if known is None else known
        if test == jump_if:
            self._jump(target)

    def _if_true(self, target: int) -> None:
        self._branch(target, True)

    def _if_false(self, target: int) -> None:
        self._branch(target, False)

    def _iterate(self, _: None) -> None:
        values = self._state.stack.pop()
        if isinstance(values, Series):
            values = values.rows()
        elif not isinstance(values, Looping | RowList):
            values = Looping(
                values if isinstance(values, range | list) else self._trace.check_size(loop_elements(values))
            )
        self._push(values)

    def _next(self, target: int) -> None:
        loop = self._state.stack.pop()
        if isinstance(loop, RowList):
            comprehensions.begin(self._state, loop)
        elif isinstance(loop, comprehensions.InRow):
            comprehensions.end(self._state, loop)
            self._jump(target)
        elif not loop.items[loop.done : loop.done + 1]:
            self._jump(target)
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
        raised = self._pop_many(count)[:1]
        self._trace.fail_where(True, f"raises {raised[0] if raised and isinstance(raised[0], Name) else 'an error'}")
        self._ended = True

    def _enter(self, _: None) -> None:
        if not isinstance(self._state.stack.pop(), QuietContext):
            raise TranslationError("has `with`, which is translated only for `np.errstate` and `annotate`")
        self._state.stack += [_EXIT_CONTEXT, None]

    def _unknown(self, cause: str) -> None:
        """Replace the top value with `Unknown`, because it may be needed only for the message of an error."""
        refusal = TranslationError(cause, harmless=True)
        refusal.location = self._trace.location
        self._state.stack[-1] = Unknown(refusal)

    def _refuse(self, cause: str) -> None:
        raise TranslationError(cause)
