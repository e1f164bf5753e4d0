"""Failures that users can act on. Each says where, why and what to do.

This module also runs in the serving image, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Tuple, Union

Key = Tuple[Union[str, int], ...]
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Problem:
    cause: str
    remedy: str = ""
    where: str = ""
    # The place in the spec. Only the build knows the file, and turns this into `where`.
    key: Key = ()

    def __str__(self) -> str:
        head = ": ".join(part for part in (self.where, dotted(self.key), self.cause) if part)
        return "\n  ".join([head, *self.remedy.splitlines()])


class Error(Exception):
    """The work failed, for one reason or several."""

    exit_status = 1

    def __init__(self, cause: str, remedy: str = "", *, where: object = "", key: Key = ()) -> None:
        super().__init__(cause)
        self.problems = [Problem(cause, remedy, str(where), key)]

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> Error:
        error = cls("")
        error.problems = list(dict.fromkeys(problems))
        return error

    def with_remedy(self, remedy: str) -> Error:
        """Returns the same problems, each with one more line of advice."""
        return Error.of(replace(problem, remedy=f"{problem.remedy}\n{remedy}".strip()) for problem in self.problems)

    @property
    def shown(self) -> list[Problem]:
        """As many problems as a person would read, then how many are left."""
        hidden = len(self.problems) - _MOST_SHOWN
        if hidden < 2:
            return self.problems
        return [*self.problems[:_MOST_SHOWN], Problem(f"and {hidden:,} more problems")]

    def __str__(self) -> str:
        return "\n".join(map(str, self.shown))


class SpecError(Error):
    """The spec or the command line is wrong."""

    exit_status = 2


class Refused(Error):
    """The rows of a request are at fault, so other rows may still succeed."""


class TooLarge(Refused):
    """The request is too large, so one with fewer rows may succeed."""


class TooManyRows(TooLarge):
    """The request comes to more rows or candidates than the pipeline takes."""


class TooManyBytes(TooLarge):
    """The request or its answer has more bytes than the server lets through."""


class Crashed(Refused):
    """A model failed on a request that had passed validation. Other rows may still succeed."""

    # The name of its step, where that is known.
    step = ""


class Problems:
    """Gathers independent failures, so that users can mend them all in one go."""

    def __init__(self) -> None:
        self._errors: list[Error] = []

    def add(self, error: Error) -> None:
        self._errors.append(error)

    @contextmanager
    def gather(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.add(error)

    def raise_any(self) -> None:
        if self._errors:
            kind = SpecError if any(isinstance(error, SpecError) for error in self._errors) else Error
            raise kind.of(problem for error in self._errors for problem in error.problems)


@contextmanager
def located_at(key: Key) -> Iterator[None]:
    """Gives this key to the faults of the spec that have none."""
    try:
        yield
    except SpecError as error:
        raise SpecError.of(replace(problem, key=problem.key or key) for problem in error.problems) from error


def dotted(key: Key) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)
    return path[1:] if path.startswith(".") else path


def listing(names: Iterable[object], most: int = 12) -> str:
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def suggest(name: object, valid: Iterable[str]) -> str:
    """The nearest valid name, or else the choices."""
    by_fold = {choice.casefold(): choice for choice in valid}
    near = difflib.get_close_matches(str(name)[:200].casefold(), by_fold, n=1)
    if near:
        return f"Did you mean {by_fold[near[0]]!r}?"
    return f"Choose from: {listing(by_fold.values())}." if by_fold else ""
