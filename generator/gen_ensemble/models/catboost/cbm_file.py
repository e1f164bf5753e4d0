"""Reads CatBoost's binary format.

After its mark, the file has a FlatBuffer with the features and the trees, and then one for each table of CTRs. Each is
preceded by its size. The numbers of fields are those of the schemas in CatBoost's `libs/model/flatbuffers`.
"""

from __future__ import annotations

import enum
import io
import json
from collections.abc import Iterator, Mapping

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.models.catboost.flatbuffer import FlatTable
from gen_ensemble.models.catboost.model import (
    COUNTER_CTRS,
    MEAN_CTRS,
    NO_KEY,
    Branch,
    CatBoostFeature,
    CatBoostModel,
    Combination,
    Ctr,
    CtrTable,
    NumberSplit,
    OneHotSplit,
    SymmetricTree,
    Unsupported,
    numbered_splits,
    refuse_features,
)

MARK = b"CBM1"
# CatBoost spells it so.
_FORMAT = "FlabuffersModel_v1"
_CTR_KINDS = ("Borders", "Buckets", *MEAN_CTRS, *COUNTER_CTRS)
_NAN_AS_TRUE = 2
# This names a table of CTRs: its combination, its kind, and the way in which the target was cut into classes.
_TableName = tuple[Combination, str, int]


class _Trees(enum.IntEnum):
    """The fields of the table that has the features and the trees."""

    OUTPUTS = 0
    SPLITS = 1
    SIZES = 2
    STARTS = 3
    CATEGORICAL = 4
    NUMERIC = 5
    ONE_HOT = 6
    CTRS = 7
    LEAF_VALUES = 8
    STEPS = 10
    LEAF_OF_NODE = 11
    TEXTS = 12
    SCALE = 14
    BIAS = 15
    BIASES = 16
    EMBEDDINGS = 18


class _Parts:
    """Reads the file's FlatBuffers, one after another."""

    def __init__(self, content: bytes) -> None:
        self._content = memoryview(content)
        self._stream = io.BytesIO(content)
        self._stream.seek(len(MARK))

    def size(self) -> int:
        size = int.from_bytes(self._stream.read(4), "little")
        return int.from_bytes(self._stream.read(8), "little") if size == 2**32 - 1 else size

    def next_table(self) -> FlatTable:
        size = self.size()
        end = self._stream.seek(size, io.SEEK_CUR)
        if end > len(self._content):
            raise ValueError("the file is cut off")
        return FlatTable.root(self._content[end - size : end])


def read_cbm(content: bytes) -> CatBoostModel:
    parts = _Parts(content)
    core = parts.next_table()
    if core.text(0) != _FORMAT:
        raise ValueError("the format is unknown")
    trees = core.table(1)
    for kind, field in (("text", _Trees.TEXTS), ("embedding", _Trees.EMBEDDINGS)):
        refuse_features(kind, [entry.text(2) or f"feature {entry.number(1, 'i', -1)}" for entry in trees.tables(field)])
    ctr_features = trees.tables(_Trees.CTRS)
    tables = dict(_ctr_table(parts.next_table()) for _ in range(parts.size())) if ctr_features else {}
    ctrs = [_ctr(feature, tables) for feature in ctr_features]
    numeric = trees.tables(_Trees.NUMERIC)
    one_hot = [(entry.number(0, "i", -1), entry.array(1, "<i4").tolist()) for entry in trees.tables(_Trees.ONE_HOT)]
    outputs = trees.number(_Trees.OUTPUTS, "i")
    leaves = trees.array(_Trees.LEAF_VALUES, "<f8").reshape(-1, outputs)
    biases = trees.array(_Trees.BIASES, "<f8")
    is_symmetric = not len(trees.array(_Trees.STEPS, "<u4"))
    records = {record.text(0): record.text(1) for record in core.tables(2)}
    return CatBoostModel(
        numeric=[_numeric_feature(feature) for feature in numeric],
        categorical=[
            CatBoostFeature(entry.text(2), entry.number(1, "i", -1)) for entry in trees.tables(_Trees.CATEGORICAL)
        ],
        ctrs=ctrs,
        splits=numbered_splits((feature.array(3, "<f4").tolist() for feature in numeric), one_hot, ctrs),
        symmetric_trees=list(_symmetric_trees(trees, leaves)) if is_symmetric else [],
        other_trees=[] if is_symmetric else _other_trees(trees, leaves),
        scale=trees.number(_Trees.SCALE, "d", 1),
        bias=np.broadcast_to(biases if len(biases) else float(trees.number(_Trees.BIAS, "d")), outputs),
        info={key: json.loads(text) for key, text in records.items() if key.endswith("params") and text},
    )


def _numeric_feature(feature: FlatTable) -> CatBoostFeature:
    has_nans = feature.number(0, "?")
    nan_is_largest = bool(has_nans) and feature.number(5, "b") == _NAN_AS_TRUE
    return CatBoostFeature(feature.text(4), feature.number(2, "i", -1), nan_is_largest)


def _table_name(base: FlatTable) -> _TableName:
    parts = base.table(0)
    splits: tuple[NumberSplit | OneHotSplit, ...] = (
        *(NumberSplit(*split) for split in parts.array(1, "<i4,<f4").tolist()),
        *(OneHotSplit(*split) for split in parts.array(2, "<i4,<i4").tolist()),
    )
    combination = Combination(tuple(parts.array(0, "<i4").tolist()), splits)
    kind = base.number(1, "B")
    if kind >= len(_CTR_KINDS):
        raise Unsupported(f"the model has a CTR of the unknown type {kind}", "Train it with other CTRs.")
    return combination, _CTR_KINDS[kind], base.number(2, "i")


def _ctr_table(table: FlatTable) -> tuple[_TableName, CtrTable]:
    name = _table_name(table.table(0))
    _, kind, _ = name
    cells = table.array(1, np.uint8).view([("key", "<i8"), ("row", "<u4")])
    cells = cells[cells["key"] != NO_KEY]
    stored = table.array(2, np.uint8)
    if kind in MEAN_CTRS:
        pairs = stored.view([("sum", "<f4"), ("count", "<i4")])
        counts = np.column_stack([pairs["sum"], pairs["count"]])
    else:
        counts = stored.view("<i4").reshape(-1, 1 if kind in COUNTER_CTRS else table.number(4, "i"))
    return name, CtrTable(cells["key"], counts[cells["row"]], table.number(3, "i"))


def _ctr(feature: FlatTable, tables: Mapping[_TableName, CtrTable]) -> Ctr:
    settings = feature.table(0)
    name = _table_name(settings.table(0))
    combination, kind, _ = name
    return Ctr(
        combination,
        kind,
        tables[name],
        target_border=settings.number(1, "i"),
        prior_numerator=settings.number(2, "f"),
        prior_denominator=settings.number(3, "f", 1),
        shift=settings.number(4, "f"),
        scale=settings.number(5, "f", 1),
        borders=feature.array(1, "<f4"),
    )


def _symmetric_trees(trees: FlatTable, leaves: Array) -> Iterator[SymmetricTree]:
    splits = trees.array(_Trees.SPLITS, "<u4").tolist()
    starts = trees.array(_Trees.STARTS, "<u4").tolist()
    first_leaf = 0
    for start, depth in zip(starts, trees.array(_Trees.SIZES, "<u4").tolist(), strict=True):
        own_splits = splits[start : start + depth]
        end = first_leaf + 2 ** len(own_splits)
        yield SymmetricTree(own_splits, leaves[first_leaf:end])
        first_leaf = end
    if first_leaf != len(leaves):
        raise ValueError("the trees do not fit their leaves")


def _other_trees(trees: FlatTable, leaves: Array) -> list[Branch | Array]:
    splits = trees.array(_Trees.SPLITS, "<u4").tolist()
    first_values = trees.array(_Trees.LEAF_OF_NODE, "<u4").tolist()
    # A node has the distance to each child. With a distance of 0, that child is a leaf whose values the node holds.
    unvisited = dict(enumerate(trees.array(_Trees.STEPS, "<u2,<u2").tolist()))

    def leaf(node: int) -> Array:
        return leaves[first_values[node] // leaves.shape[1]]

    def subtree(node: int) -> Branch | Array:
        steps = unvisited.pop(node)
        if not any(steps):
            return leaf(node)
        if_false, if_true = (subtree(node + step) if step else leaf(node) for step in steps)
        return Branch(splits[node], if_false, if_true)

    return [subtree(start) for start in trees.array(_Trees.STARTS, "<u4").tolist()]
