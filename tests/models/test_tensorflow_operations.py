"""Ragged, sparse, counting and hashing operations after conversion, against TensorFlow's own kernels."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from tests.support import build, predict, try_predict

pytestmark = pytest.mark.graph

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(11, 3)).astype(np.float32)
# Every length of text, of both signs, and the range in which some runtimes compare wrongly.
NUMBERS = [0, 2**63 - 1, 1 - 2**63, 3 * 10**9, 2**32 + 5, 2**53 + 1, 2**24 + 1]
NUMBERS += [sign * (10**power + step) for power in range(19) for sign in (1, -1) for step in (-1, 0, 7**power)]
LISTS = [
    [NUMBERS[index] for index in RANDOM.integers(len(NUMBERS), size=size)]
    for size in RANDOM.integers(5, size=len(NUMBERS))
]


def embeddings(tags, small):
    ids = small.to_sparse()
    weights = ids.with_values(tf.cast(ids.values, tf.float32) - 2.5)
    for how in ("sum", "mean", "sqrtn"):
        yield f"bag_{how}", tf.nn.safe_embedding_lookup_sparse(TABLE, ids.with_values(ids.values - 1), combiner=how)
        yield f"weighted_{how}", tf.nn.safe_embedding_lookup_sparse(TABLE, ids, weights, combiner=how, default_id=2)
    vectors = tf.gather(TABLE, small)
    for reduce in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod):
        yield f"ragged_{reduce.__name__}", reduce(vectors, axis=1)
    yield "padded", tags.to_tensor(-1, shape=[None, 3])
    yield "last", tags[:, -2:].to_tensor(shape=[None, 2])
    yield "longest", tf.reduce_sum(tf.gather(TABLE - TABLE[0], small.to_tensor()), 1)
    yield "nested", tf.reduce_sum(tf.sparse.to_dense(vectors.to_sparse()), 1)


def counts(small, pair):
    for kind, values in {"ragged": small, "sparse": small.to_sparse(), "dense": pair % 11}.items():
        for binary in (False, True):
            options = {"axis": -1, "minlength": 9, "maxlength": 9, "binary_output": binary}
            yield f"bins_{kind}_{binary}", tf.math.bincount(tf.cast(values, tf.int32), **options)
            yield f"counts_{kind}_{binary}", tf.sparse.to_dense(tf.sparse.bincount(values, **options))
    weights = tf.cast(small, tf.float32) / 4
    counted = tf.sparse.bincount(small, weights, axis=-1, minlength=11, maxlength=11)
    joined = tf.sparse.concat(1, [counted, counted * 2.0])
    yield "joined", tf.sparse.sparse_dense_matmul(joined, np.vstack([TABLE, -(TABLE**2)]))
    yield "one_hot", tf.one_hot(pair, 10)
    yield "one_hot_across", tf.one_hot(pair, 3, 5, -1, axis=1)


def hashes(tags, small, pair, number):
    yield "fast", tf.strings.to_hash_bucket_fast(tf.as_string(pair), 2**62 + 1)
    yield "strong", tf.strings.to_hash_bucket_strong(tf.as_string(number), 1000003, [133, 2**62])
    crossed = tf.sparse.cross_hashed([pair, tags.to_sparse(), small.to_sparse()], 0)
    yield (
        "crossed",
        tf.RaggedTensor.from_value_rowids(
            crossed.values, crossed.indices[:, 0], tags.nrows(), validate=False
        ).to_tensor(shape=[None, 32]),
    )
    yield "ragged_crossed", tf.ragged.cross_hashed([pair, tags, small.to_sparse()], 1000, 7).to_tensor(shape=[None, 32])
    yield "buckets", tf.raw_ops.Bucketize(input=number, boundaries=[-1e10, -9, 0, 0, 10, 2**24, 2**24 + 2, 3e9])


def integers(pair, number):
    yield "most", tf.maximum(number, 5)
    yield "least", tf.minimum(number, 5)
    yield "top", tf.reduce_max(pair, 1)
    yield "bottom", tf.reduce_min(pair, -1, keepdims=True)
    yield "sign", tf.sign(number)
    for divisor in (7, -7):
        yield f"quotient_{divisor + 7}", number // divisor
        yield f"remainder_{divisor + 7}", number % divisor


@tf.function(input_signature=[tf.TensorSpec([None], tf.int64)] * 4)
def everything(number, item, tags__values, tags__offsets):
    tags = tf.RaggedTensor.from_row_splits(tags__values, tags__offsets)
    small, pair = tags % 11, tf.stack([number, number // 3], 1)
    parts = embeddings(tags, small), counts(small, pair), hashes(tags, small, pair, number), integers(pair, number)
    # TensorFlow fails on an item of -1 in the first lookup, on 11 in the second, and on 12 in the third.
    lookups = {
        "embedded": tf.gather(TABLE, tf.minimum(item, 10)),
        "cells": tf.gather_nd(TABLE, tf.where(item == 11, 10 - item, item % 11)[:, None]),
        "batched": tf.gather(pair, tf.where(item == 12, 11 - item, item % 2), batch_dims=1),
    }
    return {**lookups, **{name: value for part in parts for name, value in part}}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operations")
    tf.saved_model.save(tf.Module(), str(folder / "saved"), everything)
    return build(folder, {"name": "m", "model": {"framework": "tensorflow", "path": "saved", "runtime": "onnx"}})


@pytest.mark.parametrize(
    "lists", [LISTS, [[], [], []], [[]], [[], [4, 4, 15, -7], []]], ids=["many", "all empty", "one empty", "repeats"]
)
@pytest.mark.newest
def test_operations(repository, lists):
    numbers, tags = np.array(NUMBERS[: len(lists)]), pa.array(lists, pa.list_(pa.int64()))
    served = predict(repository, pa.table({"number": numbers, "item": numbers % 11, "tags": tags}))
    expected = everything(numbers, numbers % 11, tags.values.to_numpy(), tags.offsets.to_numpy().astype(np.int64))
    for name, tensor in expected.items():
        ours = np.array(served[name].to_pylist(), tensor.numpy().dtype).reshape(tensor.shape)
        if tensor.dtype.is_integer:
            np.testing.assert_array_equal(ours, tensor, name)
        else:
            np.testing.assert_allclose(ours, tensor, atol=1e-5, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("item", [-1, 11, 12])
def test_a_negative_id_fails_as_in_tensorflow(repository, item):
    with pytest.raises(tf.errors.InvalidArgumentError):
        everything([1], [item], [1], [0, 1])
    rows = pa.table({"number": [1], "item": [item], "tags": [[1]]})
    try_predict(repository, rows).fails(1, "an id in item is outside the model's table")
