"""Embeddings files, as pandas, Dask, Arrow and Faiss write them."""

import sys

import dask.dataframe as dd
import faiss
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gen_ensemble.errors import Error
from gen_ensemble.frontends.retrieval.embeddings import read_embeddings

RNG = np.random.default_rng(0)
VALUES = RNG.standard_normal((300, 12), np.float32)
IDS = RNG.permutation(1000)[:300] + 2**40


def wide():
    return pd.DataFrame(VALUES, columns=list(map(str, range(12))))


def check(location, ids=IDS, values=VALUES):
    found = read_embeddings(str(location), "item")
    assert found.ids.to_pylist() == list(ids)
    assert found.values.dtype == np.float32
    np.testing.assert_array_equal(found.values, values)
    return found


def refusal(location):
    with pytest.raises(Error) as caught:
        read_embeddings(str(location), "item")
    [problem] = caught.value.problems
    assert problem.where.startswith(str(location)) and problem.remedy
    return str(problem)


@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 12)])
def test_a_list_column(tmp_path, kind):
    pq.write_table(
        pa.table({"vector": pa.array(VALUES.tolist(), kind), "item": IDS}), tmp_path / "a", row_group_size=70
    )
    found = check(tmp_path / "a")
    assert found.metric is None and not found.numbered


def test_a_tensor_column(tmp_path):
    pq.write_table(pa.table({"item": IDS, "v": pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES)}), tmp_path / "a")
    check(tmp_path / "a")


FRAMES = {
    "column": (lambda: wide().assign(item=IDS), IDS),
    "sorted by name": (lambda: wide().add_prefix("v").assign(item=IDS).sort_index(axis=1), IDS),
    "stray index": (lambda: wide().assign(item=IDS).set_axis(IDS * 2), IDS),
    "named stray index": (lambda: wide().assign(item=IDS).set_axis(IDS * 2).rename_axis("row"), IDS),
    "reset index": (lambda: wide().assign(item=IDS).reset_index(), IDS),
    "index": (lambda: wide().assign(item=IDS).set_index("item"), IDS),
    "range index": (lambda: wide().set_axis(pd.RangeIndex(5, 605, 2, name="item")), range(5, 605, 2)),
    "lists of one": (lambda: wide().assign(item=list(IDS[:, None])), IDS),
    "categories": (lambda: wide().assign(item=pd.Categorical(IDS.astype(str))), IDS.astype(str)),
}


@pytest.mark.parametrize("name", FRAMES)
def test_numeric_columns_from_pandas(tmp_path, name):
    frame, ids = FRAMES[name]
    frame().to_parquet(tmp_path / "a.parquet")
    check(tmp_path / "a.parquet", ids)


def test_parts_from_dask(tmp_path):
    dd.from_pandas(wide().assign(item=IDS), npartitions=12).to_parquet(tmp_path, write_metadata_file=True)
    assert "__null_dask_index__" in pq.read_schema(tmp_path / "part.0.parquet").names
    pq.write_table(pa.table({"item": pa.nulls(0)}), tmp_path / "part.12.parquet")
    for location in (tmp_path, tmp_path / "*.parquet", tmp_path.as_uri()):
        check(location)


def test_nulls_become_nan(tmp_path):
    pq.write_table(pa.table({"item": [[1], None], "v": pa.nulls(2, pa.list_(pa.float64()))}), tmp_path / "1")
    pq.write_table(pa.table({"item": [[3], [3], [4]], "v": [[1.0, None], None, [1e300, 2]]}), tmp_path / "2")
    check(tmp_path, [1, None, 3, 3, 4], [[np.nan] * 2, [np.nan] * 2, [1, np.nan], [np.nan] * 2, [np.inf, 2]])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"item": [1, 2], "v": [[1.0, 2.0], [1.0]]}], "row 2 has 1 numbers, but earlier ones have 2"),
        ([{"item": [1], "v": [[1.0]]}, {"item": [2], "v": [[1.0, 2.0]]}], "the vector in row 2 has 2"),
        ([{"item": [1], "a": [1.0], "b": [2.0]}, {"item": [2], "a": [1.0]}], "1.parquet: the input lacks the column b"),
        ([{"item": [1], "a": [1.0]}, {"item": ["x"], "a": [1.0]}], "1.parquet, row 1: the column item must hold int64"),
        ([{"items": [1], "a": [1.0]}], "Did you mean 'items'"),
        ([{"item": [[1, 2]], "a": [1.0]}], "not of one id"),
        ([{"item": [1]}], "no vectors"),
        ([{"item": [], "v": []}], "no rows"),
        ([{"item": [1], "v": [[1.0]], "bias": [1.0]}], "beside the list v it has bias"),
        ([{"item": [1], "a": [1.0], "title": ["x"]}], "title holds string"),
        ([{"item": [1], "v": [[[1.0]]]}], "v must hold lists of float32"),
        ([], "no such file"),
    ],
)
def test_other_layouts_are_refused(tmp_path, parts, message):
    for number, part in enumerate(parts):
        pq.write_table(pa.table(part), tmp_path / f"{number}.parquet")
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "empty"), (b"\x80\x04pickle", "not UTF-8"), (b"PAR1 cut", "whole")]
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    assert message in refusal(tmp_path / "a")


def write_index(path, kind, metric=faiss.METRIC_L2, ids=None, values=VALUES):
    index = faiss.index_factory(12, kind, metric)
    index.train(VALUES)
    index.add(values) if ids is None else index.add_with_ids(values, ids)
    faiss.write_index(index, str(path))
    return path


@pytest.mark.parametrize(("metric", "code"), [("dot", faiss.METRIC_INNER_PRODUCT), ("l2", faiss.METRIC_L2)])
@pytest.mark.parametrize(
    "kind", ["Flat", "IVF4,Flat", "IDMap,Flat", "IDMap2,Flat", "IDMap,IVF4,Flat", "IVF4_HNSW8,Flat"]
)
def test_faiss_files(tmp_path, kind, metric, code):
    mapped = "IDMap" in kind
    found = check(write_index(tmp_path / "a", kind, code, IDS if mapped else None), IDS if mapped else range(300))
    assert (found.metric, found.numbered) == (metric, not mapped)


def test_ivf_with_its_own_ids(tmp_path):
    assert not check(write_index(tmp_path / "a", "IVF4,Flat", ids=IDS), np.sort(IDS), VALUES[np.argsort(IDS)]).numbered


@pytest.mark.parametrize(
    ("kind", "name"),
    [("HNSW8", "IndexHNSWFlat"), ("IVF4,SQ8", "IndexIVFScalarQuantizer"), ("PCA8,L2norm,Flat", "IndexPreTransform"), ("IVF4,FlatDedup", "IndexIVFFlatDedup")],
)  # fmt: skip
def test_other_indexes_are_refused_by_name(tmp_path, kind, name):
    assert name in refusal(write_index(tmp_path / "a", kind))


def test_other_metrics_are_refused(tmp_path):
    assert "METRIC_L1" in refusal(write_index(tmp_path / "a", "Flat", faiss.METRIC_L1))
    faiss.write_index_binary(faiss.IndexBinaryFlat(64), str(tmp_path / "a"))
    assert "IndexBinary" in refusal(tmp_path / "a")


@pytest.mark.parametrize("kind", ["Flat", "IVF4,Flat"])
def test_empty_and_cut_indexes_are_refused(tmp_path, kind):
    assert "no vectors" in refusal(write_index(tmp_path / "a", kind, values=VALUES[:0]))
    whole = write_index(tmp_path / "a", kind).read_bytes()
    for size in (20, len(whole) // 2, len(whole) - 3):
        (tmp_path / "a").write_bytes(whole[:size])
        assert "whole" in refusal(tmp_path / "a")


def test_faiss_is_an_extra(tmp_path, monkeypatch):
    write_index(tmp_path / "a", "Flat")
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(Error, match=r"\[faiss\]"):
        read_embeddings(str(tmp_path / "a"), "item")
