"""Arranges the steps that Triton starts together.

Before 26.05, Triton hangs or crashes if one of them fails while a later one is yet to be handed its request. It hands
them out in the ensemble's order. Steps that read a service fail whenever that is down, so they become one, the last.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gen_ensemble.repository.steps import Wired


def joined(beside: Sequence[Wired]) -> list[Wired]:
    live = [wired for wired in beside if wired.step.role == "live"]
    return [*(wired for wired in beside if wired.step.role != "live"), *([_as_one(live)] if len(live) > 1 else live)]


def _as_one(parts: Sequence[Wired]) -> Wired:
    """They have one runner, and no two name a tensor or their settings alike."""
    steps = [part.step for part in parts]
    step = replace(
        steps[0],
        name=f"{steps[0].name}_and_others",
        inputs=tuple(tensor for step in steps for tensor in step.inputs),
        outputs=tuple(tensor for step in steps for tensor in step.outputs),
        files={name: content for step in steps for name, content in step.files.items()},
        instances=max(step.instances for step in steps),
    )
    return Wired(
        step,
        {own: shared for part in parts for own, shared in part.inputs.items()},
        {own: shared for part in parts for own, shared in part.outputs.items()},
    )
