"""Faults of an expression. The caller knows where it came from, and says so."""


class Invalid(Exception):
    """The expression is at fault."""


class UnknownColumn(Invalid):
    def __init__(self, name: str) -> None:
        super().__init__(f"there is no column {name} here")
        self.name = name
