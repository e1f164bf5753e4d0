"""`where`, `exclude` and `score` over both a user and an item. Expected values are from plain Python and NumPy."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gen_ensemble
from gen_ensemble.codegen.emit import eligibility
from gen_ensemble.runtime.server import Server
from tests.support import build, predict, try_build
from tests.support.retrieval import WIDTH, onnx_model, tower

pytestmark = pytest.mark.graph
TEXT, INTEGER, FLOAT = pa.string(), pa.int64(), pa.float64()


def vectors(values):
    return pa.array(list(np.asarray(values, np.float32)))


def shop_spec(folder, items, embeddings, sent, where=None, **source):
    """One source over `items`, for requests with the columns of `sent`."""
    pq.write_table(items, folder / "items.parquet")
    pq.write_table(pa.table({"item": items["item"], "vector": vectors(embeddings)}), folder / "vectors.parquet")
    inputs = {}
    for field in sent.schema:
        is_list = pa.types.is_list(field.type)
        dtype = str(field.type.value_type if is_list else field.type).replace("double", "float64")
        if field.name != "taste":
            inputs[field.name] = {"dtype": dtype, "list": is_list}
    near = {"model": tower(folder), "embeddings": "vectors.parquet", **source}
    return {
        "name": "shop",
        "tables": {"items": {"path": "items.parquet", "key": "item"}},
        "inputs": inputs,
        "retrieve": {"item": "item", "sources": {"near": near}, "where": where},
        "top_k": {"k": source["k"], "over": "candidates"},
    }


def same(left, right):
    return left is not None and left == right


def among(value, values):
    return value is not None and value in (values or [])


def joined(left, right):
    return None if None in (left, right) else left + right


CONDITIONS = {
    "brand in liked": lambda item, user: among(item["brand"], user["liked"]),
    "brand not in liked": lambda item, user: not among(item["brand"], user["liked"]),
    "size in sizes": lambda item, user: among(item["size"], user["sizes"]),
    "price in sizes": lambda item, user: among(item["price"], user["sizes"]),
    "item in seen": lambda item, user: among(item["item"], user["seen"]),
    "wish in tags": lambda item, user: among(user["wish"], item["tags"]),
    "budget in prices": lambda item, user: among(user["budget"], item["prices"]),
    "brand == wish": lambda item, user: same(item["brand"], user["wish"]),
    "wish != brand": lambda item, user: not same(item["brand"], user["wish"]),
    "brand in [wish, other, 'c']": lambda item, user: among(item["brand"], [user["wish"], user["other"], "c"]),
    "brand == wish.fillna(brand)": lambda item, user: same(item["brand"], user["wish"] or item["brand"]),
    "where(size > budget, wish, brand) in liked": lambda item, user: among(
        user["wish"] if None not in (item["size"], user["budget"]) and item["size"] > user["budget"] else item["brand"],
        user["liked"],
    ),
    "brand + wish in liked": lambda item, user: among(joined(item["brand"], user["wish"]), user["liked"]),
    "brand + wish == other": lambda item, user: same(joined(item["brand"], user["wish"]), user["other"]),
    "size + budget in prices": lambda item, user: among(joined(item["size"], user["budget"]), item["prices"]),
    "size + budget in sizes": lambda item, user: among(joined(item["size"], user["budget"]), user["sizes"]),
}


def small_shop(users):
    """Every kind of column has nulls, and the users name values that no item has."""
    rng = np.random.default_rng(0)

    def cells(choices, count, kind):
        return pa.array([[*choices, None][at] for at in rng.integers(len(choices) + 1, size=count)], kind)

    def lists(choices, count, kind):
        return pa.array(
            [cells(choices, size, kind).to_pylist() for size in rng.integers(9, size=count)], pa.list_(kind)
        )

    texts, ids = ["a", "é", "c", "aa", "aé"], [2**60 + number for number in range(300)]
    items = {
        "item": ids,
        "brand": cells(texts, 300, TEXT),
        "size": cells([0, 1, 2], 300, INTEGER),
        "price": cells([-0.0, 0.0, 1.0, 1.5], 300, FLOAT),
        "tags": lists(texts, 300, TEXT),
        "prices": lists([0.0, 1.0, 1.5, 2.5], 300, FLOAT),
    }
    sent = {
        "taste": vectors(np.ones((users, WIDTH))),
        "liked": lists([*texts, "z"], users, TEXT),
        "sizes": lists([0, 1, 2, 7], users, INTEGER),
        "seen": lists([*ids, 5], users, INTEGER),
        "wish": cells(["a", "é", "z"], users, TEXT),
        "other": cells(["aa", "aé", "z"], users, TEXT),
        "budget": cells([0.0, 1.0, 1.5], users, FLOAT),
    }
    return pa.table(items), pa.table(sent)


@pytest.mark.parametrize("source", ["search", "search by kinds", "column"])
@pytest.mark.ci_cases(3, older=1)
@pytest.mark.slow
def test_where_matches_text_and_lists_on_either_side(tmp_path, monkeypatch, source):
    """Each user picks one condition, so that one build serves them all."""
    conditions = list(CONDITIONS)
    if source == "search by kinds":  # items with lists are not put into kinds
        conditions = [text for text in conditions if not re.search("in (tags|prices)", text)]
    monkeypatch.setattr(eligibility, "_TEXTS_AT_A_TIME", 1100, raising=False)
    items, sent = small_shop(6 * len(conditions))
    sent = sent.append_column("pick", pa.array(np.arange(len(sent)) % len(conditions)))
    sent = sent.append_column("offers", pa.array([items["item"].to_pylist()] * len(sent)))
    where = " or ".join(f"(pick == {number} and {text})" for number, text in enumerate(conditions))
    spec = shop_spec(tmp_path, items, np.ones((300, WIDTH)), sent, where, k=300)
    if source == "column":
        spec["retrieve"]["sources"] = {"offered": {"column": "offers"}}
        spec["top_k"]["score"] = "full(size, 1)"
    else:
        del spec["inputs"]["offers"]
    results = predict(build(tmp_path, spec), sent)["item_ids"].to_pylist()
    for user, found in zip(sent.to_pylist(), results, strict=True):
        text = conditions[user["pick"]]
        assert found == [item["item"] for item in items.to_pylist() if CONDITIONS[text](item, user)], text


def test_score_matches_text_and_lists_on_either_side(tmp_path):
    items, sent = small_shop(20)
    spec = shop_spec(tmp_path, items, np.ones((300, WIDTH)), sent, k=300)
    spec["top_k"]["score"] = " + ".join(f"({text}) * {2**bit}" for bit, text in enumerate(CONDITIONS))
    results = predict(build(tmp_path, spec), sent).to_pylist()
    for user, result in zip(sent.to_pylist(), results, strict=True):
        assert dict(zip(result["item_ids"], result["scores"], strict=True)) == {
            item["item"]: sum(holds(item, user) * 2**bit for bit, holds in enumerate(CONDITIONS.values()))
            for item in items.to_pylist()
        }


@pytest.mark.newest
@pytest.mark.parametrize(
    ("where", "phrase"),
    [
        ("size in liked", "text does not combine with numbers"),
        ("brand == liked", "write VALUE in liked"),
        ("tags == 'a'", "write VALUE in tags"),
    ],
)
def test_a_list_in_the_wrong_place_is_refused(tmp_path, where, phrase):
    items, sent = small_shop(1)
    spec = shop_spec(tmp_path, items, np.ones((300, WIDTH)), sent, where, k=3)
    try_build(tmp_path, spec).fails(2, "retrieve.where", phrase)


def peak_megabytes(server):
    """Of Triton and the processes that it started."""
    kilobytes = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            group = int((process / "stat").read_text().rpartition(")")[2].split()[2])
            if group == server.process.pid:
                kilobytes += int((process / "status").read_text().split("VmHWM:")[1].split()[0])
    assert kilobytes
    return kilobytes / 1024


@pytest.mark.server
def test_a_server_s_memory_follows_the_size_of_the_request(tmp_path):
    def request(users, brands, wish="nothing"):
        liked = [f"brand-{number}" for number in range(brands)]
        return pa.Table.from_pylist(
            [{"taste": np.float32([1, 0, 0]), "budget": 100.0, "liked": liked, "wish": wish}] * users
        )

    rng, count = np.random.default_rng(0), 100_000
    items = pd.DataFrame(
        {
            "item": range(count),
            "price": rng.integers(1, 50_000, count) / 100,
            "brand": [f"brand-{number}" for number in rng.integers(2000, size=count)],
            "tags": [[f"tag-{number}" for number in row] for row in rng.integers(500, size=(count, 8)).tolist()],
        }
    )
    embeddings = rng.normal(size=(count, WIDTH)).astype(np.float32)
    where = "(brand in liked or brand == wish or wish in tags) and price <= budget"
    repository = build(tmp_path, shop_spec(tmp_path, pa.table(items), embeddings, request(1, 1), where, k=100))
    added = {}
    with Server(repository) as server:
        client = gen_ensemble.connect(server.http)
        before = peak_megabytes(server)
        for name, users, brands, wish in [
            ("usual", 1, 150, "nothing"),
            ("ten times the list", 1, 1500, "nothing"),
            ("a long text", 1, 150, "x" * 2000),
            ("ten times the users", 10, 150, "nothing"),
        ]:
            found = client.predict(request(users, brands, wish))["item_ids"].to_pylist()
            added[name] = peak_megabytes(server) - before
            # The peak moves by a few megabytes whatever is asked.
            assert added[name] < min(100, 10 * max(added["usual"], 5)), added
            passing = items["brand"].isin(request(1, brands)["liked"][0].as_py()) & (items["price"] <= 100)
            assert found == [pd.Series(embeddings[:, 0])[passing].nlargest(100).index.tolist()] * users
    print(f"Megabytes added to a peak of {before:.0f}: {added}")


def test_ivf_fills_k_under_filters_and_prints_that_recall(tmp_path):
    """A user wants a twentieth of the clusters, seldom its own, or has seen its 500 nearest items."""
    rng, count, users, k = np.random.default_rng(0), 8000, 60, 20
    centres, clusters = rng.normal(size=(100, WIDTH)) * 5, rng.integers(100, size=count)
    embeddings = (centres[clusters] + rng.normal(size=(count, WIDTH))).astype(np.float32)
    tastes = (centres[rng.integers(100, size=users)] + rng.normal(size=(users, WIDTH))).astype(np.float32)
    orders = [np.argsort(((embeddings - taste) ** 2).sum(1)) for taste in tastes]
    wanted = np.where(np.arange(users) % 2, rng.integers(20, size=users), -1)
    seen = [order[: 500 if shelf < 0 else 0] for order, shelf in zip(orders, wanted, strict=True)]
    items = pa.table({"item": np.arange(count), "shelf": clusters % 20})
    sent = pa.table({"taste": vectors(tastes), "wanted": wanted, "seen": seen})
    pq.write_table(sent, tmp_path / "sample.parquet")
    spec = shop_spec(tmp_path, items, embeddings, sent, "wanted < 0 or shelf == wanted", k=k, metric="l2", index="ivf")
    spec["retrieve"]["exclude"] = ["seen"]
    printed = try_build(tmp_path, spec | {"sample": "sample.parquet"}).passes().err

    pipeline = gen_ensemble.load(tmp_path / "out" / "model_repository")
    results = pipeline.predict(sent)["item_ids"].to_pylist()
    assert [len(found) for found in results] == [k] * users
    recalls = []
    for found, order, shelf in zip(results, orders, wanted, strict=True):
        eligible = order[500:] if shelf < 0 else order[clusters[order] % 20 == shelf]
        assert set(found) <= set(eligible)
        recalls.append(np.isin(eligible[:k], found).mean())
    assert np.mean(recalls) >= 0.95
    assert f"is {np.mean(recalls):.3f} on the sample, under `exclude` and `where`" in " ".join(printed.split())
    assert [pipeline.predict(sent[user : user + 1])["item_ids"][0].as_py() for user in range(6)] == results[:6]


def test_a_table_s_list_feeds_both_the_tower_and_the_ranker(tmp_path):
    rng = np.random.default_rng(0)
    tastes, looks = rng.integers(-9, 10, (4, WIDTH)), rng.integers(-9, 10, (30, WIDTH))
    pq.write_table(pa.table({"user": range(4), "taste": vectors(tastes)}), tmp_path / "users.parquet")
    sent = pa.table({"user": [2, 0, 3]})
    spec = shop_spec(tmp_path, pa.table({"item": range(30), "look": vectors(looks)}), looks, sent, k=5)
    spec["tables"]["users"] = {"path": "users.parquet", "key": "user"}
    spec["model"] = onnx_model(
        tmp_path,
        "ranker",
        f"(float[rows, {WIDTH}] taste, float[rows, {WIDTH}] look) => (float[rows] appeal)",
        'appeal = Einsum <equation = "ij,ij->i"> (taste, look)',
    )
    scores = predict(build(tmp_path, spec), sent)["scores"].to_pylist()
    assert scores == [sorted(looks @ tastes[user], reverse=True)[:5] for user in (2, 0, 3)]
