"""Emits the lookups of a model's CTRs.

Each CTR is computed at build time for each group that training saw, and stored as the number of borders below it. All
combinations share one hash table, so the number of nodes does not grow with the model. Matrices here have a column for
each row of the request.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import cuckoo
from gen_ensemble.codegen.kernels.words import signed
from gen_ensemble.data.columns import FLOAT32, INT64, Array
from gen_ensemble.models.catboost.model import Combination, Ctr, Model, NumberSplit, OneHotSplit

# CatBoost adds each part of a combination to its key as `key = M * (key + M * part)`.
_MULTIPLIER = 0x4906BA494954CB65
# This gives the outcome of each of some splits, `[splits, rows]`.
Outcomes = Callable[[Sequence[NumberSplit | OneHotSplit]], Value]


def _factors(count: int) -> list[int]:
    """Return what each of a combination's parts is multiplied by. The key is the sum of those products."""
    return [signed(pow(_MULTIPLIER, count + 1 - place, 2**64)) for place in range(count)]


def known_hashes(model: Model, feature: int) -> Array:
    """Return those of a feature's hashes that the model shows to have seen. Its combinations with others show none."""
    one_hot = [split.hash for split in model.splits if isinstance(split, OneHotSplit) and split.feature == feature]
    tables = {ctr.table for ctr in model.ctrs if ctr.combination == Combination((feature,))}
    # The key of a feature on its own is a product, which this undoes.
    inverse = signed(pow(_MULTIPLIER, -2, 2**64))
    return np.unique(np.concatenate([np.array(one_hot, INT64), *(table.keys * inverse for table in tables)]))


def ctr_bins(model: Model, hashes: Value, outcomes: Outcomes) -> Value:
    """Return how many borders lie below each CTR, as float32 `[CTRs, rows]`. `hashes` is int64 `[features, rows]`."""
    numbers_by_combination = defaultdict(list)
    for number, ctr in enumerate(model.ctrs):
        numbers_by_combination[ctr.combination].append(number)
    combinations = list(numbers_by_combination)
    tables = [_bin_table([model.ctrs[number] for number in numbers]) for numbers in numbers_by_combination.values()]
    groups = _find_groups(_keys(model, combinations, hashes, outcomes), [keys for keys, _ in tables])
    # The tables are stored one after another, and row by row, so that a group's CTRs are read together.
    combination_of_ctr = np.zeros(len(model.ctrs), INT64)
    first_cell_of_ctr = np.zeros((len(model.ctrs), 1), INT64)
    start = 0
    for place, (numbers, (_, bins)) in enumerate(zip(numbers_by_combination.values(), tables, strict=True)):
        combination_of_ctr[numbers] = place
        first_cell_of_ctr[numbers, 0] = start + np.arange(len(numbers))
        start += bins.size
    widths = np.array([[bins.shape[1]] for _, bins in tables])
    cells = (groups * widths).take(combination_of_ctr) + first_cell_of_ctr
    stored = hashes.graph.constant(np.concatenate([bins.ravel() for _, bins in tables]))
    return stored.op("GatherElements", cells.reshape(-1)).cast(FLOAT32).op("Reshape", cells.op("Shape"))


def _bin_table(ctrs: Sequence[Ctr]) -> tuple[Array, Array]:
    """Return the keys of one combination's groups, and the bins of its CTRs, `[1 + keys, CTRs]`.

    The first row is for a group that training never saw, all of whose counts are 0.
    """
    tables = list(dict.fromkeys(ctr.table for ctr in ctrs))
    keys, places = np.unique(np.concatenate([table.keys for table in tables]), return_inverse=True)
    ends = np.cumsum([len(table.keys) for table in tables])
    rows_by_table = dict(zip(tables, np.split(places + 1, ends[:-1]), strict=True))
    bins = np.empty((1 + len(keys), len(ctrs)), np.min_scalar_type(max(len(ctr.borders) for ctr in ctrs)))
    for column, ctr in enumerate(ctrs):
        counts = ctr.table.counts
        bins[:, column] = ctr.bins(np.zeros((1, counts.shape[1]), counts.dtype))
        bins[rows_by_table[ctr.table], column] = ctr.bins(counts)
    return keys, bins


def _keys(model: Model, combinations: Sequence[Combination], hashes: Value, outcomes: Outcomes) -> Value:
    """Return the key of each combination, `[combinations, rows]`."""
    splits = list(dict.fromkeys(split for combination in combinations for split in combination.splits))
    parts = hashes.append(outcomes(splits)) if splits else hashes
    row_of_split = {split: len(model.categorical) + number for number, split in enumerate(splits)}
    longest = max(len(combination.features) + len(combination.splits) for combination in combinations)
    part_rows = np.zeros((longest, len(combinations)), INT64)
    # A shorter combination keeps factors of 0.
    factors = np.zeros((longest, len(combinations), 1), INT64)
    for column, combination in enumerate(combinations):
        rows = [*combination.features, *(row_of_split[split] for split in combination.splits)]
        part_rows[: len(rows), column] = rows
        factors[: len(rows), column, 0] = _factors(len(rows))
    first, *others = (parts.take(rows) * factor for rows, factor in zip(part_rows, factors, strict=True))
    return sum(others, first)


def _find_groups(keys: Value, known: Sequence[Array]) -> Value:
    """Return the place of each key among the known keys of its own combination, from 1, or 0 if it is not there."""
    # Combinations have keys in common, so each one's are moved by a number of its own.
    salts = np.frombuffer(hashlib.shake_128(b"salts").digest(8 * len(known)), "<i8").reshape(-1, 1)
    stored = np.concatenate([own + salt for own, salt in zip(known, salts, strict=True)])
    counts = np.array([[len(own)] for own in known])
    places = cuckoo.find(keys + salts, stored).cast(INT64) - (np.cumsum(counts, axis=0) - counts - 1)
    return places * ((places > 0) & (places <= counts)).cast(INT64)
