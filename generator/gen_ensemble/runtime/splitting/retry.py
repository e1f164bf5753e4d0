"""Tries again with smaller requests when one that keeps the contract's limits is too large all the same.

Only the pipeline knows how many candidates a request comes to, and only the server how many bytes its answer may have.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from gen_ensemble.data.contract import Contract
from gen_ensemble.errors import TooLarge, TooManyBytes
from gen_ensemble.runtime.splitting.constraints import with_max_results

T = TypeVar("T")


def retry_smaller(attempt: Callable[[Contract], T], contract: Contract, row_count: int, on: type[TooLarge]) -> T:
    """Calls `attempt` with the contract, and again with halved limits whenever it raises `on`.

    `row_count` is the number of rows that `attempt` splits. The error is raised once no smaller request is possible.
    """
    while True:
        try:
            return attempt(contract)
        except on:
            smaller = halve_limit(contract, row_count, on)
            if smaller is None:
                raise
            contract = smaller


def halve_limit(contract: Contract, row_count: int, refusal: type[TooLarge]) -> Contract | None:
    """Returns the contract with half the limit that bears on this kind of refusal, or None if that is at its least."""
    if refusal is TooManyBytes:
        max_rows = min(contract.max_rows, row_count) // 2 or 1
        return replace(contract, max_rows=max_rows) if contract.max_rows > 1 else None
    max_results = min(contract.cohesion.max_results, row_count) // 2
    return with_max_results(contract, max_results) if max_results else None
