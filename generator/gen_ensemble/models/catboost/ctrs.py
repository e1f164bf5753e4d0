"""Emits the lookups of a model's CTRs.

Each CTR is computed at build time for each group that training saw, and stored as the number of borders below it. All
combinations are looked up together, so the number of nodes does not grow with the model. Matrices here have a column
for each row of the request.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.words import signed
from gen_ensemble.data.columns import FLOAT32, INT64, Array
from gen_ensemble.models.catboost.groups import GroupTables, read_table
from gen_ensemble.models.catboost.model import CatBoostModel, Combination, Ctr, NumberSplit, OneHotSplit

# CatBoost adds each part of a combination to its key as `key = M * (key + M * part)`.
_MULTIPLIER = 0x4906BA494954CB65
# This gives the outcome of each of some splits, `[splits, rows]`.
Outcomes = Callable[[Sequence[NumberSplit | OneHotSplit]], Value]


def _factors(count: int) -> list[int]:
    """Return what each of a combination's parts is multiplied by. The key is the sum of those products."""
    return [signed(pow(_MULTIPLIER, count + 1 - place, 2**64)) for place in range(count)]


def known_hashes(model: CatBoostModel, feature: int) -> Array:
    """Return those of a feature's hashes that the model shows to have seen. Its combinations with others show none."""
    one_hot = [split.hash for split in model.splits if isinstance(split, OneHotSplit) and split.feature == feature]
    tables = {ctr.table for ctr in model.ctrs if ctr.combination == Combination((feature,))}
    # The key of a feature on its own is a product, which this undoes.
    inverse = signed(pow(_MULTIPLIER, -2, 2**64))
    return np.unique(np.concatenate([np.array(one_hot, INT64), *(table.keys * inverse for table in tables)]))


def ctr_bins(model: CatBoostModel, hashes: Value, outcomes: Outcomes) -> Value:
    """Return how many borders lie below each CTR, as float32 `[CTRs, rows]`. `hashes` is int64 `[features, rows]`."""
    numbers_by_combination = defaultdict(list)
    for number, ctr in sorted(enumerate(model.ctrs), key=lambda numbered: _length(numbered[1].combination)):
        numbers_by_combination[ctr.combination].append(number)
    ctr_lists = [[model.ctrs[number] for number in numbers] for numbers in numbers_by_combination.values()]
    known_keys = [np.unique(np.concatenate([table.keys for table in {ctr.table for ctr in own}])) for own in ctr_lists]
    groups = GroupTables.of(known_keys)
    # The bins are stored table by table, and row by row, so that a group's CTRs are read together.
    bin_tables = []
    combination_of_ctr = np.zeros(len(model.ctrs), INT64)
    first_place_of_ctr = np.zeros((len(model.ctrs), 1), INT64)
    start = 0
    for index, numbers in enumerate(numbers_by_combination.values()):
        row_count = 2 ** groups.cell_bits[index] + 1
        bins = _bin_table(ctr_lists[index], known_keys[index], groups.cells[index] + 1, row_count)
        bin_tables.append(bins.ravel())
        combination_of_ctr[numbers] = index
        first_place_of_ctr[numbers, 0] = start + np.arange(len(numbers))
        start += bins.size
    rows = groups.find(_keys(model, list(numbers_by_combination), hashes, outcomes))
    places = (rows * [[len(own)] for own in ctr_lists]).take(combination_of_ctr) + first_place_of_ctr
    return read_table(np.concatenate(bin_tables), places).cast(FLOAT32)


def _bin_table(ctrs: Sequence[Ctr], keys: Array, row_by_key: Array, row_count: int) -> Array:
    """Return the bins of one combination's CTRs, `[row_count, CTRs]`. `keys` are those of all their tables, sorted.

    A row that no key has is for a group that training never saw, all of whose counts are 0.
    """
    rows_by_table = {table: row_by_key[np.searchsorted(keys, table.keys)] for table in {ctr.table for ctr in ctrs}}
    bins = np.empty((row_count, len(ctrs)), np.min_scalar_type(max(len(ctr.borders) for ctr in ctrs)))
    for column, ctr in enumerate(ctrs):
        counts = ctr.table.counts
        bins[:, column] = ctr.bins(np.zeros((1, counts.shape[1]), counts.dtype))
        bins[rows_by_table[ctr.table], column] = ctr.bins(counts)
    return bins


def _length(combination: Combination) -> int:
    return len(combination.features) + len(combination.splits)


def _keys(model: CatBoostModel, combinations: Sequence[Combination], hashes: Value, outcomes: Outcomes) -> Value:
    """Return the key of each combination, `[combinations, rows]`. Neighbours of one length are computed together."""
    splits = list(dict.fromkeys(split for combination in combinations for split in combination.splits))
    parts = hashes.append(outcomes(splits)) if splits else hashes
    row_of_split = {split: len(model.categorical) + number for number, split in enumerate(splits)}
    keys = []
    for length, alike in itertools.groupby(combinations, _length):
        part_rows = np.array([[*ctr.features, *(row_of_split[split] for split in ctr.splits)] for ctr in alike])
        first, *others = (parts.take(rows) * factor for rows, factor in zip(part_rows.T, _factors(length), strict=True))
        keys.append(sum(others, first))
    return Value.append(*keys)
