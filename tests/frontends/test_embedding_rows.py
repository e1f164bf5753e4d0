"""Vectors that were saved without ids. The answers to match are Faiss's own."""

import faiss
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import build, cli, predict, try_build
from tests.support.retrieval import WIDTH, tower

ITEMS, K = 50, 5
RNG = np.random.default_rng(0)
VECTORS = RNG.standard_normal((ITEMS, WIDTH), np.float32)
QUERIES = RNG.standard_normal((8, WIDTH), np.float32)
USERS = pa.table({"taste": list(QUERIES)})
NEAREST = faiss.knn(QUERIES, VECTORS, K, faiss.METRIC_INNER_PRODUCT)[1]
IDS = {
    "from one": np.arange(1, ITEMS + 1),
    "shuffled": RNG.permutation(ITEMS),
    "text": np.array([f"sku-{number}" for number in RNG.permutation(ITEMS)]),
}


def save_index(path, kind="Flat", metric=faiss.METRIC_INNER_PRODUCT, ids=None):
    index = faiss.index_factory(WIDTH, kind, metric)
    index.train(VECTORS)
    index.add(VECTORS) if ids is None else index.add_with_ids(VECTORS, ids)
    faiss.write_index(index, str(path))
    return index


def save_array(path):
    with path.open("wb") as file:
        np.save(file, VECTORS.astype(np.float64))


def save_parts(path):
    path.mkdir()
    for number, part in enumerate(np.array_split(VECTORS, 12)):
        pd.DataFrame(part, columns=list("xyz")).to_parquet(path / f"part.{number}.parquet")


SAVERS = {
    "faiss": save_index,
    "npy": save_array,
    "lists": lambda path: pq.write_table(pa.table({"vector": list(VECTORS)}), path),
    "parts": save_parts,
}


def shop(folder, item_ids, **source):
    """Its vectors are in the file `vectors`. Without `item_ids` it has no table."""
    near = {"model": tower(folder), "embeddings": "vectors", "k": K, **source}
    spec = {"name": "shop", "retrieve": {"item": "item", "sources": {"near": near}}}
    if item_ids is not None:
        pq.write_table(pa.table({"item": item_ids}), folder / "items.parquet")
        spec["tables"] = {"items": {"path": "items.parquet", "key": "item"}}
    return spec | {"top_k": {"k": K, "over": "candidates"}}


@pytest.mark.parametrize(
    ("saved", "ids"), [("faiss", "from one"), ("faiss", "text"), ("npy", "shuffled"), ("lists", "text"), ("parts", "from one")]
)  # fmt: skip
@pytest.mark.ci_cases(2)
def test_the_nth_vector_is_the_catalogues_nth_row(tmp_path, saved, ids):
    SAVERS[saved](tmp_path / "vectors")
    repository = build(tmp_path, shop(tmp_path, IDS[ids], ids="rows"))
    assert predict(repository, USERS)["item_ids"].to_pylist() == IDS[ids][NEAREST].tolist()
    pq.write_table(USERS, tmp_path / "users.parquet")
    cli("verify", repository, tmp_path / "users.parquet").passes()


@pytest.mark.parametrize("ids", [*IDS.values(), np.arange(1, ITEMS + 9), np.arange(1, ITEMS - 9)])
def test_a_reading_that_is_in_doubt_is_refused(tmp_path, ids):
    save_index(tmp_path / "vectors")
    try_build(tmp_path, shop(tmp_path, ids)).fails(2, "has no ids", "ids: rows", "ids: raw")


def test_saved_row_numbers_are_not_taken_for_ids(tmp_path):
    pq.write_table(pa.table({"item": range(ITEMS), "vector": list(VECTORS)}), tmp_path / "vectors")
    try_build(tmp_path, shop(tmp_path, IDS["from one"])).fails(2, "ids: rows")
    repository = build(tmp_path, shop(tmp_path, IDS["from one"], ids="rows"))
    assert predict(repository, USERS)["item_ids"].to_pylist() == (NEAREST + 1).tolist()


def test_positions_are_not_mixed_with_another_files_ids(tmp_path):
    save_index(tmp_path / "vectors")
    save_index(tmp_path / "mapped", "IDMap,Flat", ids=IDS["from one"])
    spec = shop(tmp_path, None)
    sources = spec["retrieve"]["sources"]
    sources["other"] = sources["near"] | {"embeddings": "mapped"}
    spec["top_k"]["score"] = "near_similarity"
    try_build(tmp_path, spec).fails(2, "has no ids", "ids: rows")


@pytest.mark.parametrize(
    ("ids", "source"),
    [(None, {}), (np.arange(ITEMS), {}), (np.arange(ITEMS)[:0:-1], {}), (IDS["shuffled"], {"ids": "raw"})],
)
@pytest.mark.ci_cases(1)
def test_positions_are_ids_where_that_is_plain_or_stated(tmp_path, ids, source):
    save_index(tmp_path / "vectors")
    found = predict(build(tmp_path, shop(tmp_path, ids, **source)), USERS)["item_ids"].to_pylist()
    ranked = faiss.knn(QUERIES, VECTORS, ITEMS, faiss.METRIC_INNER_PRODUCT)[1]
    assert found == [[item for item in row if ids is None or item in ids][:K] for row in ranked]


def test_rows_need_a_table_of_that_length_and_a_file_without_ids(tmp_path):
    save_index(tmp_path / "vectors")
    try_build(tmp_path, shop(tmp_path, None, ids="rows")).fails(2, "no table lists the items")
    try_build(tmp_path, shop(tmp_path, IDS["text"][1:], ids="rows")).fails(2, "50 vectors", "49 rows")
    pq.write_table(pa.table({"item": IDS["text"], "vector": list(VECTORS)}), tmp_path / "vectors")
    try_build(tmp_path, shop(tmp_path, IDS["text"], ids="rows")).fails(2, "ids of its own")


@pytest.mark.parametrize("metric", [faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2])
@pytest.mark.parametrize("kind", ["L2norm,Flat", "IDMap,L2norm,Flat", "L2norm,IVF1,Flat"])
@pytest.mark.ci_cases(2)
def test_a_normalizing_index_is_searched_by_cosine(tmp_path, kind, metric):
    index = save_index(tmp_path / "vectors", kind, metric, IDS["from one"] if "IDMap" in kind else None)
    distances, nearest = index.search(QUERIES, K)
    results = predict(build(tmp_path, shop(tmp_path, None)), USERS)
    assert results["item_ids"].to_pylist() == nearest.tolist() != NEAREST.tolist()
    cosines = 1 - distances / 2 if metric == faiss.METRIC_L2 else distances
    np.testing.assert_allclose(results["scores"].to_pylist(), cosines, atol=1e-5)


@pytest.mark.parametrize("saved", ["faiss", "lists"])
def test_init_leaves_the_reading_to_the_user(tmp_path, saved):
    SAVERS[saved](tmp_path / "vectors")
    shop(tmp_path, IDS["from one"])
    spec = tmp_path / "spec.yaml"
    artifacts = ["--query-tower", tmp_path / "tower.onnx", "--embeddings", tmp_path / "vectors"]
    drafted = cli("init", *artifacts, "--table", f"{tmp_path}/items.parquet:item", "--item", "item", "-o", spec)
    assert "yours to decide" in drafted.passes().err and "ids: rows" in drafted.err
    spec.write_text(spec.read_text().replace("# ids: rows", "ids: rows"))
    cli("build", spec, "--out", tmp_path / "built").passes()
    found = predict(tmp_path / "built", USERS)["item_ids"].to_pylist()
    assert [row[:K] for row in found] == (NEAREST + 1).tolist()
