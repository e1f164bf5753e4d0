"""Arranges the steps that Triton starts together.

Before 26.05, Triton hangs or crashes if one of them fails while a later one is yet to be handed its request. It hands
them out in the ensemble's order. Steps that read a service fail whenever that is down, so they become one, the last.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gen_ensemble.repository.steps import Wired


def joined(beside: Sequence[Wired]) -> list[Wired]:
    live = [one for one in beside if one.step.role == "live"]
    return [*(one for one in beside if one.step.role != "live"), *([_as_one(live)] if len(live) > 1 else live)]


def _as_one(parts: Sequence[Wired]) -> Wired:
    """They have one runner, and no two name a tensor or their settings alike."""
    steps = [one.step for one in parts]
    step = replace(
        steps[0],
        name=f"{steps[0].name}_and_others",
        inputs=tuple(tensor for one in steps for tensor in one.inputs),
        outputs=tuple(tensor for one in steps for tensor in one.outputs),
        files={name: content for one in steps for name, content in one.files.items()},
        instances=max(one.instances for one in steps),
    )
    return Wired(
        step,
        {own: shared for one in parts for own, shared in one.inputs.items()},
        {own: shared for one in parts for own, shared in one.outputs.items()},
    )
