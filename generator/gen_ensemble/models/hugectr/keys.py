"""The spec's keys for a HugeCTR model."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gen_ensemble.models.framework import ModelKeys
from gen_ensemble.sections import Columns


def _slot_sizes(value: object) -> object:
    sizes = isinstance(value, list) and all(type(size) is int and 0 < size < 2**48 for size in value)
    if not sizes and value not in ("workflow", "none"):
        raise ValueError("expected a list of positive integers, `workflow` or `none`")
    return value


class HugeCTRKeys(ModelKeys):
    dense: Columns = []
    """HugeCTR: the dense columns, in training order."""
    sparse: Columns = []
    """HugeCTR: one column per slot, tables in graph order, ids without offsets."""
    slot_size_array: Annotated[list[int] | Literal["workflow", "none"], BeforeValidator(_slot_sizes)] | None = None
    """HugeCTR: the list used in training, `workflow` for its cardinalities, or `none` for no offsets."""
    snapshot: Annotated[int, Field(ge=0)] | None = None
    """HugeCTR: the iteration to serve. Default: the newest complete one."""
    parameter_server: dict[str, Any] = {}
    """HugeCTR: extra `ps.json` settings."""
