"""`framework: hugectr`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gen_ensemble.errors import Problem
from gen_ensemble.models.framework import Download, Drafting, Framework, ModelKeys, Signs
from gen_ensemble.sections import Columns

if TYPE_CHECKING:
    from gen_ensemble.models.base import Connected, Context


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


def _rules(values: Mapping[Any, Any], has_workflow: bool) -> Iterator[Problem]:
    if values.get("slot_size_array") == "workflow" and not has_workflow:
        yield Problem(
            "there is no workflow to take the sizes from",
            "Give the list that was passed to DataReaderParams in training.",
            key=("model", "slot_size_array"),
        )


def _connect(context: Context, keys: HugeCTRKeys) -> Connected:
    from gen_ensemble.models.hugectr.connect import connect

    return connect(context, keys)


def _draft(drafting: Drafting) -> list[str]:
    from gen_ensemble.models.hugectr.draft import draft_keys

    return draft_keys(drafting)


def _download(download: Download, keys: HugeCTRKeys) -> None:
    from gen_ensemble.models.hugectr.download import download_dump

    download_dump(download, keys.snapshot)


HUGECTR = Framework(
    name="hugectr",
    keys=HugeCTRKeys,
    connect=_connect,
    rules=_rules,
    found_by=Signs(contents=("*_dense_*.model",)),
    named_by=Signs(suffixes=(".json",)),
    folder="a HugeCTR dump",
    draft=_draft,
    download=_download,
)
