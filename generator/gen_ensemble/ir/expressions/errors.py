"""Faults of an expression. The caller knows where it came from, and says so."""


class Invalid(Exception):
    """The expression is at fault."""

    def __init__(self, cause: str, node: object = None) -> None:
        super().__init__(cause)
        # The part of its tree that failed.
        self.node = node


class UnknownColumn(Invalid):
    def __init__(self, name: str) -> None:
        super().__init__(f"there is no column {name} here")
        self.name = name


class Misused(Invalid):
    """A function or an operator does not exist, or not for these operands. The message uses the language's names."""
