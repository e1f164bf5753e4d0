"""Works out which item each vector of a file belongs to.

The spec's `ids` says how to read the file's ids: as the items' own (`raw`), as the workflow's codes (`encoded`), or as
the numbers of the catalogue's rows (`rows`). A mistake gives plausible but wrong answers, so a doubtful file is
refused.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.codegen.column import Encoding
from gen_ensemble.data.columns import INT64, STRING, Array
from gen_ensemble.errors import Key, SpecError, listing
from gen_ensemble.frontends.retrieval.embeddings import Embeddings


@dataclass(frozen=True)
class VectorIds:
    """Distinct raw ids, and in `places` the row of each one's vector in the file."""

    ids: Array
    places: Array


def positions(values: Array, among: Array) -> Array:
    """Return the index of each value in `among`, or -1 for a value that is not there."""
    if (values.dtype == STRING) != (among.dtype == STRING):
        return np.full(len(values), -1)
    common = pa.large_string() if values.dtype == STRING else pa.int64()
    if "f" in (values.dtype.kind, among.dtype.kind):
        common = pa.float64()
    found = pc.index_in(*(pa.array(array).cast(common, safe=False) for array in (values, among)))
    return np.asarray(found.fill_null(-1), INT64)


def _file_ids(embeddings: Embeddings, key: Key) -> Array:
    """Return the file's ids as a NumPy array, with whole floats and dates as int64. A null id is refused."""
    ids = embeddings.ids
    if (row := pc.index(pc.is_null(ids, nan_is_null=True), True).as_py()) >= 0:
        raise SpecError(f"the id in row {row + 1} is null", "Drop that row.", key=key)
    ids = ids.dictionary_decode() if pa.types.is_dictionary(ids.type) else ids
    values = np.asarray(ids.to_numpy(zero_copy_only=False))
    whole = values.dtype.kind == "f" and np.array_equal(values, values.astype(INT64))
    return values.astype(INT64) if whole or values.dtype.kind == "M" else values


def _real_codes(ids: Array, encoding: Encoding) -> Array:
    """Return which of these codes stand for an item, rather than for nulls, unknown values or padding."""
    return (ids >= encoding.first) & (ids != encoding.filler)


def raw_ids(embeddings: Embeddings, encoding: Encoding | None, spec_path: Key) -> VectorIds:
    """Return the items' own ids, with the rows of their vectors.

    `encoding` is given if the file is keyed by codes. Codes that stand for no item are left out.
    """
    key = (*spec_path, "embeddings")
    ids = _file_ids(embeddings, key)
    vector_rows = np.arange(len(ids))
    if encoding:
        if ids.dtype.kind not in "iu":
            raise SpecError(f"its ids, such as {ids[0]!r}, are no codes", "Remove this key.", key=(*spec_path, "ids"))
        end = encoding.first + len(encoding.keys)
        if len(out_of_range := ids[(ids < 0) | (ids >= end)]):
            raise SpecError(
                f"{len(out_of_range):,} of its ids, such as {out_of_range[0]}, are not among the workflow's codes, "
                f"0 to {end - 1}",
                "If they are the items' own ids, set `ids: raw`. Else they were made with another workflow.",
                key=(*spec_path, "ids"),
            )
        vector_rows = vector_rows[_real_codes(ids, encoding)]
    first_occurrences = positions(ids[vector_rows], ids[vector_rows])
    if len(repeats := np.flatnonzero(first_occurrences != np.arange(len(first_occurrences)))):
        rows = listing(vector_rows[[first_occurrences[repeats[0]], repeats[0]]] + 1)
        cause = f"the id {ids[vector_rows].tolist()[repeats[0]]!r} is repeated, in rows {rows}"
        raise SpecError(cause, "Keep one vector for each item. If these are codes, set `ids: encoded`.", key=key)
    return VectorIds(encoding.keys[ids[vector_rows] - encoding.first] if encoding else ids, vector_rows)


def _count_unshared(ids: Array, others: Array) -> int:
    """Return how many ids are in only one of the two arrays."""
    return len(ids) + len(others) - 2 * int((positions(ids, others) >= 0).sum())


def check_reading(
    embeddings: Embeddings, stated: str | None, encoding: Encoding, keys: Array | None, spec_path: Key
) -> None:
    """Refuse a file whose ids look more like raw ids than the codes that the spec states, or the other way round.

    Small whole numbers can be read either way, so the file's ids are compared with those that each reading predicts.
    `keys` are the catalogue's ids, if a table gives them.
    """
    ids = np.unique(_file_ids(embeddings, (*spec_path, "embeddings")))
    if ids.dtype.kind not in "iu":
        return
    codes = np.arange(len(encoding.keys)) + encoding.first
    is_real = _real_codes(codes, encoding)
    in_catalogue = is_real & (positions(encoding.keys, keys) >= 0) if keys is not None else is_real
    mismatches = {
        "raw": min(
            _count_unshared(ids, predicted) for predicted in (encoding.keys[is_real], keys) if predicted is not None
        ),
        "encoded": min(
            _count_unshared(ids[_real_codes(ids, encoding)], codes[mask]) for mask in (is_real, in_catalogue)
        ),
    }
    could_be_codes = ids[0] >= 0 and ids[-1] < encoding.first + len(codes)
    if stated == "encoded":
        wrong = mismatches["raw"] == 0 < mismatches["encoded"]
    elif stated == "raw":
        wrong = could_be_codes and mismatches["encoded"] == 0 < mismatches["raw"]
    else:
        wrong = (
            could_be_codes and mismatches["encoded"] <= mismatches["raw"] and not np.array_equal(encoding.keys, codes)
        )
    if wrong:
        other = "raw" if stated == "encoded" else "encoded"
        raise SpecError(
            f"its ids look {'like' if stated else 'at least as much like'} "
            f"{'the raw ids' if other == 'raw' else 'the codes'} of {encoding.source}: read as raw ids, "
            f"{mismatches['raw']:,} are missing or unknown, "
            f"and read as the workflow's codes, {mismatches['encoded']:,}",
            f"Set `ids: {other}`." + ("" if stated else " Or set `ids: raw`, if they are the items' own."),
            key=(*spec_path, "ids") if stated else (*spec_path, "embeddings"),
        )


def _counts_from_zero(embeddings: Embeddings) -> bool:
    """Return whether the file's ids are the vectors' positions, as saved row numbers are."""
    ids = embeddings.ids
    return pa.types.is_integer(ids.type) and np.array_equal(ids.to_numpy(zero_copy_only=False), np.arange(len(ids)))


def may_hold_row_numbers(embeddings: Embeddings, keys: Array) -> bool:
    """Return whether the file's ids fit the numbers of the catalogue's rows, and not the catalogue's ids."""
    count = len(embeddings.values)
    return len(keys) == count and _counts_from_zero(embeddings) and bool((positions(keys, np.arange(count)) < 0).any())


def by_catalogue_row(embeddings: Embeddings, keys: Array | None, spec_path: Key) -> VectorIds:
    """Give the nth vector the id of the catalogue's nth row, as `ids: rows` asks.

    `keys` are the catalogue's ids in its own order, if a table gives them.
    """
    key = (*spec_path, "ids")
    if not _counts_from_zero(embeddings):
        raise SpecError("this file has ids of its own", "Remove this key, or set `raw` or `encoded`.", key=key)
    if keys is None:
        remedy = "Add the table that the vectors were made from, with `retrieve.item` as its key."
        raise SpecError("no table lists the items, so there are no rows for the vectors to follow", remedy, key=key)
    if len(keys) != len(embeddings.values):
        raise SpecError(
            f"the file has {len(embeddings.values):,} vectors, and the catalogue {len(keys):,} rows",
            "Give the very table that the vectors were made from, or save them with their ids.",
            key=key,
        )
    return VectorIds(keys, np.arange(len(keys)))


def check_positions_are_ids(count: int, known: Array, in_row_order: bool, spec_path: Key) -> None:
    """Refuse a file of `count` vectors without ids, unless it is safe to take their positions for ids.

    This is for a spec that does not say how to read the file. `known` are the items' ids: those of the catalogue's rows
    if `in_row_order`, and else all that other artifacts name.
    """
    numbers = np.arange(count)
    found = positions(known, numbers)
    all_found = bool((found >= 0).all())
    if in_row_order:
        readings_agree = np.array_equal(found[:count], numbers[: len(found)])
        # An embedding table has a vector for every number up to the largest id, including those that no item has.
        is_indexed_by_id = all_found and len(known) < count and found.max() == count - 1
        if readings_agree or is_indexed_by_id:
            return
    elif all_found:
        return
    raise SpecError(
        f"this file has no ids but the positions of its {count:,} vectors, and nothing tells whose each one is: "
        f"the {len(known):,} items have ids such as {listing(map(repr, known[:3].tolist()))}",
        "Set `ids: rows` if the nth vector is that of the catalogue's nth row. If a vector's position, from 0, is "
        "its item's id, set `ids: raw`; if it is the workflow's code, set `ids: encoded`.",
        key=(*spec_path, "embeddings"),
    )


def catalogue_rows(keyed: VectorIds, keys: Array, numbered: bool, spec_path: Key) -> Array:
    """Return the catalogue's row for each id, or -1. Refuse a file in which too few ids match.

    `numbered` says that the file has no ids but the vectors' positions.
    """
    rows = positions(keyed.ids, keys)
    matched = int((rows >= 0).sum())
    if 2 * matched < min(len(rows), len(keys)) or not matched:
        file_examples = listing(map(repr, keyed.ids[:3].tolist()))
        catalogue_examples = listing(map(repr, keys[:3].tolist()))
        raise SpecError(
            f"only {matched:,} of its {len(rows):,} ids are in the catalogue: it has {file_examples}, "
            f"and that has {catalogue_examples}",
            ("It has no ids. If its vectors follow the catalogue's rows, set `ids: rows`. " if numbered else "")
            + "If it is keyed by the workflow's codes, `ids` must be `encoded`, and else `raw`.",
            key=(*spec_path, "embeddings"),
        )
    return rows
