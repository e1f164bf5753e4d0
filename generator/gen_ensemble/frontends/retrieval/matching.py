"""Which item each vector of a file belongs to. A mistake here gives plausible, wrong answers, so doubt is refused."""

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
class Keyed:
    """Distinct raw ids, and the place of each one's vector in the file."""

    ids: Array
    places: Array


def positions(values: Array, among: Array) -> Array:
    """-1 for a value that is not there."""
    if (values.dtype == STRING) != (among.dtype == STRING):
        return np.full(len(values), -1)
    common = pa.large_string() if values.dtype == STRING else pa.int64()
    if "f" in (values.dtype.kind, among.dtype.kind):
        common = pa.float64()
    found = pc.index_in(*(pa.array(one).cast(common, safe=False) for one in (values, among)))
    return np.asarray(found.fill_null(-1), INT64)


def _file_ids(embeddings: Embeddings, key: Key) -> Array:
    ids = embeddings.ids
    if (row := pc.index(pc.is_null(ids, nan_is_null=True), True).as_py()) >= 0:
        raise SpecError(f"the id in row {row + 1} is null", "Drop that row.", key=key)
    ids = ids.dictionary_decode() if pa.types.is_dictionary(ids.type) else ids
    values = np.asarray(ids.to_numpy(zero_copy_only=False))
    whole = values.dtype.kind == "f" and np.array_equal(values, values.astype(INT64))
    return values.astype(INT64) if whole or values.dtype.kind == "M" else values


def _real_codes(ids: Array, encoding: Encoding) -> Array:
    return (ids >= encoding.first) & (ids != encoding.filler)


def raw_ids(embeddings: Embeddings, encoding: Encoding | None, place: Key) -> Keyed:
    """`encoding` is given where the file is keyed by codes. Those that stand for no item are left out."""
    key = (*place, "embeddings")
    ids = _file_ids(embeddings, key)
    places = np.arange(len(ids))
    if encoding:
        if ids.dtype.kind not in "iu":
            raise SpecError(f"its ids, such as {ids[0]!r}, are no codes", "Remove this key.", key=(*place, "ids"))
        end = encoding.first + len(encoding.keys)
        if len(alien := ids[(ids < 0) | (ids >= end)]):
            raise SpecError(
                f"{len(alien):,} of its ids, such as {alien[0]}, are not among the workflow's codes, 0 to {end - 1}",
                "If they are the items' own ids, set `ids: raw`. Else they were made with another workflow.",
                key=(*place, "ids"),
            )
        places = places[_real_codes(ids, encoding)]
    first = positions(ids[places], ids[places])
    if len(again := np.flatnonzero(first != np.arange(len(first)))):
        rows = listing(places[[first[again[0]], again[0]]] + 1)
        cause = f"the id {ids[places].tolist()[again[0]]!r} is repeated, in rows {rows}"
        raise SpecError(cause, "Keep one vector for each item. If these are codes, set `ids: encoded`.", key=key)
    return Keyed(encoding.keys[ids[places] - encoding.first] if encoding else ids, places)


def _distance(ids: Array, others: Array) -> int:
    """How many are in just one of the two."""
    return len(ids) + len(others) - 2 * int((positions(ids, others) >= 0).sum())


def check_reading(
    embeddings: Embeddings, stated: str | None, encoding: Encoding, keys: Array | None, place: Key
) -> None:
    """Small whole numbers can be read either way, so the file's ids are held against what each reading predicts.

    `keys` are the catalogue's, where a table gives them.
    """
    ids = np.unique(_file_ids(embeddings, (*place, "embeddings")))
    if ids.dtype.kind not in "iu":
        return
    codes = np.arange(len(encoding.keys)) + encoding.first
    real = _real_codes(codes, encoding)
    listed = real & (positions(encoding.keys, keys) >= 0) if keys is not None else real
    misfit = {
        "raw": min(_distance(ids, one) for one in (encoding.keys[real], keys) if one is not None),
        "encoded": min(_distance(ids[_real_codes(ids, encoding)], codes[one]) for one in (real, listed)),
    }
    could_be_codes = ids[0] >= 0 and ids[-1] < encoding.first + len(codes)
    if stated == "encoded":
        wrong = misfit["raw"] == 0 < misfit["encoded"]
    elif stated == "raw":
        wrong = could_be_codes and misfit["encoded"] == 0 < misfit["raw"]
    else:
        wrong = could_be_codes and misfit["encoded"] <= misfit["raw"] and not np.array_equal(encoding.keys, codes)
    if wrong:
        other = "raw" if stated == "encoded" else "encoded"
        raise SpecError(
            f"its ids look {'like' if stated else 'at least as much like'} "
            f"{'the raw ids' if other == 'raw' else 'the codes'} of {encoding.source}: read as raw ids, "
            f"{misfit['raw']:,} are missing or unknown, and read as the workflow's codes, {misfit['encoded']:,}",
            f"Set `ids: {other}`." + ("" if stated else " Or set `ids: raw`, if they are the items' own."),
            key=(*place, "ids") if stated else (*place, "embeddings"),
        )


def _counts_from_zero(embeddings: Embeddings) -> bool:
    """Whether its ids are the vectors' positions, as those of a saved row number are."""
    ids = embeddings.ids
    return pa.types.is_integer(ids.type) and np.array_equal(ids.to_numpy(zero_copy_only=False), np.arange(len(ids)))


def may_hold_row_numbers(embeddings: Embeddings, keys: Array) -> bool:
    """Whether its ids fit the numbers of the catalogue's rows, and not the catalogue's ids."""
    count = len(embeddings.values)
    return len(keys) == count and _counts_from_zero(embeddings) and bool((positions(keys, np.arange(count)) < 0).any())


def by_catalogue_row(embeddings: Embeddings, keys: Array | None, place: Key) -> Keyed:
    """The reading `ids: rows`. `keys` are the catalogue's in its own order, where a table gives them."""
    key = (*place, "ids")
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
    return Keyed(keys, np.arange(len(keys)))


def check_positions_are_ids(count: int, known: Array, in_row_order: bool, place: Key) -> None:
    """For a file of `count` vectors without ids, where the spec does not say how to read it.

    `known` are the items' ids: the catalogue's rows if `in_row_order`, and else all that other artifacts name.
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
        key=(*place, "embeddings"),
    )


def catalogue_rows(keyed: Keyed, keys: Array, numbered: bool, place: Key) -> Array:
    """For each id, or -1. `numbered` is for a file that has only positions."""
    rows = positions(keyed.ids, keys)
    matched = int((rows >= 0).sum())
    if 2 * matched < min(len(rows), len(keys)) or not matched:
        ours, theirs = (listing(map(repr, one[:3].tolist())) for one in (keyed.ids, keys))
        raise SpecError(
            f"only {matched:,} of its {len(rows):,} ids are in the catalogue: it has {ours}, and that has {theirs}",
            ("It has no ids. If its vectors follow the catalogue's rows, set `ids: rows`. " if numbered else "")
            + "If it is keyed by the workflow's codes, `ids` must be `encoded`, and else `raw`.",
            key=(*place, "embeddings"),
        )
    return rows
