"""Defines `framework: hugectr`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from gen_ensemble.errors import Problem
from gen_ensemble.models.framework import Download, Drafting, Framework, Signs
from gen_ensemble.models.hugectr.keys import HugeCTRKeys

if TYPE_CHECKING:
    from gen_ensemble.codegen.model_interface import Connected, Context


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
