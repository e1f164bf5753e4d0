"""Emits the lookup of a raw column in a vocabulary."""

from __future__ import annotations

from dataclasses import replace

from gen_ensemble.codegen.column import Codes, Column, Encoding
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.lookup import find_keys, gather, rounded_like
from gen_ensemble.codegen.resolver import Resolver
from gen_ensemble.data.columns import FLOAT32, Array
from gen_ensemble.frontends.encoders.entries import Coded
from gen_ensemble.frontends.encoders.vocabulary import Vocabulary
from gen_ensemble.repository.lookups import VOCABULARY


def emit_codes(name: str, entry: Coded, column: Column, resolver: Resolver) -> Column:
    vocabulary = entry.vocabulary.for_column(entry.column, column.type)
    keys = _keys_for(vocabulary, column)
    resolver.check_keys(column.source, keys)
    (column,) = resolver.aligned([column], at_build=entry.unknown != "refuse")
    column = rounded_like(column, keys)
    missing = entry.unknown if isinstance(entry.unknown, int) else -1
    null_code = missing if vocabulary.null_code is None else vocabulary.null_code
    first = int(vocabulary.codes[0])
    known = range(first, first + len(keys))
    if vocabulary.is_consecutive and missing not in known and null_code not in known:
        codes = find_keys(column, keys, first, missing, null_code)
        column.note_lookup(name, VOCABULARY, codes, known)
    else:
        places = find_keys(column, keys, 0, -1, -1)
        column.note_lookup(name, VOCABULARY, places, range(len(keys)))
        codes = gather(vocabulary.codes, places, missing)
        if vocabulary.null_code is not None and column.nulls:
            codes = codes.replace(column.nulls, null_code)

    encoding = encoding_of(entry, vocabulary) if vocabulary.is_consecutive else None
    encoded = _handle_unknown(name, entry, column, codes)
    negative_unknown = entry.unknown if isinstance(entry.unknown, int) and entry.unknown < 0 else None
    origin = Codes(entry.size, encoding, negative_unknown=negative_unknown)
    # An `encoding` tells a model's checks that no code lies beyond its keys'.
    return replace(encoded, codes=origin, encoding=encoding if entry.size == known.stop else None)


def _handle_unknown(name: str, entry: Coded, column: Column, codes: Value) -> Column:
    if entry.unknown == "unanswered":
        return column.computed(codes.replace(codes < 0, 0), null=codes < 0)
    if entry.unknown == "refuse":
        what = f"an element of {entry.column}" if column.offsets else entry.column
        message = f"{what} is null or not in its vocabulary, and encoders.{name} has no `unknown` code"
        return column.computed(codes.unless(codes < 0, message))
    return column.computed(codes)


def encoding_of(entry: Coded, vocabulary: Vocabulary) -> Encoding:
    """`vocabulary` is the entry's, in its column's type, and has consecutive codes."""
    keys = vocabulary.keys
    first = int(vocabulary.codes[0])
    # A value that shares the code of unknown ones is a token such as `<unk>`, and no item.
    filler = entry.unknown if isinstance(entry.unknown, int) and 0 <= entry.unknown - first < len(keys) else None
    return Encoding(entry.column, keys, first, lambda column: find_keys(column, keys, first, -1, -1), filler)


def _keys_for(vocabulary: Vocabulary, column: Column) -> Array:
    """A fraction that is sent as float32 equals only the float32 nearest to its key."""
    keys = vocabulary.keys
    if column.dtype == FLOAT32 and keys.dtype.kind == "f" and len(set(keys.astype(FLOAT32))) == len(keys):
        return keys.astype(FLOAT32)
    return keys
