"""The row models, result models and codecs of the releases that are being served. Making one takes milliseconds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gen_ensemble.runtime.client import Release
from gen_ensemble.tools.gateway.direct import DirectCodec
from gen_ensemble.tools.gateway.results import ResultModel
from gen_ensemble.tools.gateway.rows import OtherKeys, RowModel
from gen_ensemble.tools.gateway.split import Split

T = TypeVar("T")

_MOST_KEPT = 256


class Formats:
    def __init__(self) -> None:
        self._kept: dict[object, tuple[Any, Sequence[Release]]] = {}

    def rows(self, pipeline: str, releases: Mapping[str, Release], split: Split | None) -> RowModel:
        """`releases` are those of all the route's pipelines that are ready."""

        def make() -> RowModel:
            contract = releases[pipeline].contract
            if split is None:
                return RowModel(contract.inputs, contract.packaged)
            unread = tuple(field.name for release in releases.values() for field in release.contract.inputs)
            others = OtherKeys(split.column, unread, takes_any=len(releases) < len(split.weights))
            return RowModel(contract.inputs, contract.packaged, others)

        return self._remembered((pipeline, split and split.name), list(releases.values()), make)

    def results(self, release: Release) -> ResultModel:
        return self._remembered(ResultModel, [release], lambda: ResultModel(release.contract))

    def codec(self, release: Release) -> DirectCodec:
        return self._remembered(DirectCodec, [release], lambda: DirectCodec(release.contract))

    def _remembered(self, kind: object, releases: Sequence[Release], make: Callable[[], T]) -> T:
        """Earlier builds may have no id, or one id for two contracts. So the key is each release's own address."""
        key = (kind, *map(id, releases))
        if (found := self._kept.get(key)) is None:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            # While the releases are kept, no other can get their addresses.
            found = self._kept[key] = make(), releases
        made: T = found[0]
        return made
