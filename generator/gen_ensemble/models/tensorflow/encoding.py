"""Lowers TensorFlow's table lookups, hashes, feature crosses and buckets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT32, INT64, STRING, Array
from gen_ensemble.models.tensorflow import fingerprints
from gen_ensemble.models.tensorflow import indexing as ix
from gen_ensemble.models.tensorflow.site import Declined, TensorFlowOp, lowers


def _position(value: Value, keys: Array) -> Value:
    """Return each value's index among the keys, or -1."""
    if not len(keys):
        return ix.filled(ix.shape_of(value), -1)
    is_text = value.dtype == STRING
    return (value if is_text else value.cast(INT64)).op(
        "LabelEncoder",
        dtype=INT64,
        domain="ai.onnx.ml",
        values_int64s=list(range(len(keys))),
        default_int64=-1,
        **{"keys_strings" if is_text else "keys_int64s": keys.tolist()},
    )


@lowers("LookupTableFindV2")
def look_up(op: TensorFlowOp) -> list[Value]:
    if op.table is None or op.table[1].ndim != 1:
        raise Declined
    (keys, values) = op.table
    (_, wanted, default) = op.inputs
    # A table lists its entries in another order in each process.
    order = np.argsort(keys)
    return [default.like(values[order]).append(default.reshape(1)).take(_position(wanted, keys[order]))]


@lowers("Equal", "NotEqual")
def compare_text(op: TensorFlowOp) -> list[Value]:
    """Compare strings with one constant, as Keras does with a mask token."""
    token = op.constant(1) if op.inputs[0].dtype == STRING else None
    if token is None or token.ndim:
        raise Declined
    same = _position(op.inputs[0], token.reshape(1)).equals(0)
    return [same if op.kind == "Equal" else ~same]


@lowers("StringToHashBucketFast", "StringToHashBucketStrong")
def hash_integers(op: TensorFlowOp) -> list[Value]:
    """Hash integers as TensorFlow hashes their text. `Splicer` has already bypassed the node that made that text."""
    (numbers,) = op.integers(0)
    text = fingerprints.Decimal(numbers)
    word = fingerprints.siphash(text, op.attributes["key"]) if "key" in op.attributes else fingerprints.farmhash(text)
    return [ix.reshaped(fingerprints.bucket(word, op.attributes["num_buckets"]), ix.shape_of(numbers))]


def _sparse_lists(indices: Value, values: Value, shape: Value) -> tuple[Value, Value]:
    return values, ix.splits_of(ix.tally(indices.take(0, axis=1), shape.take([0])))


def _dense_lists(matrix: Value) -> tuple[Value, Value]:
    return matrix.reshape(-1), (matrix.size() + 1).arange() * matrix.size(1)


def _cross(op: TensorFlowOp, lists: Sequence[tuple[Value, Value]]) -> tuple[Value, Value]:
    """Return the hash of every choice of one element from each list, and the row splits of those hashes."""
    if not op.attributes["hashed_output"] or any(values.dtype.kind != "i" for values, _ in lists):
        raise Declined
    lengths = [ix.lengths_of(splits) for _, splits in lists]
    splits = ix.splits_of(ix.product(lengths))
    rows = ix.owners(splits)
    choices = ix.unravel(
        rows.size().arange() - splits.take(rows), [list_lengths.take(rows) for list_lengths in lengths]
    )
    word = rows.like(op.attributes["hash_key"])
    for (values, list_splits), choice in zip(lists, choices, strict=True):
        word = fingerprints.concatenated(word, values.take(list_splits.take(rows) + choice).cast(INT64))
    return fingerprints.bucket(word, op.attributes["num_buckets"] or 2**63 - 1), splits


@lowers("SparseCross")
def sparse_cross(op: TensorFlowOp) -> list[Value]:
    count = op.attributes["N"]
    lists = [_sparse_lists(*op.inputs[number : 3 * count : count]) for number in range(count)]
    values, splits = _cross(op, [*lists, *map(_dense_lists, op.inputs[3 * count :])])
    rows = ix.owners(splits)
    lengths = ix.lengths_of(splits)
    indices = ix.stacked([rows, rows.size().arange() - splits.take(rows)])
    return [indices, values, lengths.size().append(ix.largest(lengths, 0))]


@lowers("RaggedCross")
def ragged_cross(op: TensorFlowOp) -> list[Value]:
    order = op.attributes["input_order"].decode()
    inputs = iter(op.inputs)
    values, splits, *sparse, dense = ([next(inputs) for _ in range(order.count(kind))] for kind in "RRSSSD")
    lists = {
        "R": zip(values, (row_splits.cast(INT64) for row_splits in splits), strict=True),
        "S": map(_sparse_lists, *sparse),
        "D": map(_dense_lists, dense),
    }
    return list(_cross(op, [next(lists[kind]) for kind in order]))


@lowers("Bucketize")
def bucketize(op: TensorFlowOp) -> list[Value]:
    """Find each value's bucket by binary search. TensorFlow compares integers as float32, and puts NaN last."""
    values = op.inputs[0] if op.inputs[0].dtype == np.float64 else op.inputs[0].cast(np.dtype(np.float32))
    boundaries = op.attributes.get("boundaries", [])
    halvings = len(boundaries).bit_length()
    padded = values.like(np.pad(np.array(boundaries, np.float32), (0, 2**halvings), constant_values=np.inf))
    passed = ix.filled(ix.shape_of(values), 0, INT32)
    for step in (2**power for power in reversed(range(halvings))):
        passed = (passed + step).replace(values < padded.take(passed + (step - 1)), passed)
    return [passed.at_most(len(boundaries))]
