"""The functions of lists against plain Python, for pairs of a user and an item and for lists on the same rows."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gen_ensemble.codegen.kernels import membership, ragged
from tests.support import build, cli, predict, save_identity, try_build, try_predict
from tests.support.retrieval import tower

pytestmark = pytest.mark.graph
ITEMS, USERS = 40, 12


def known(values):
    return [value for value in values if value is not None]


def overlap(a, b):
    return len(set(known(a)) & set(b))


def dot(a, b):
    return math.fsum(x * y for x, y in zip(a, b, strict=True)) if a and b and None not in a + b else None


def cosine(a, b):
    return dot(a, b) and dot(a, b) / math.sqrt(dot(a, a) * dot(b, b))


PYTHON = {
    "dot": dot,
    "cosine": cosine,
    "overlap": overlap,
    "jaccard": lambda a, b: overlap(a, b) / max(len(set(known(a + b))), 1),
    "list_count": lambda a, x: known(a).count(x),
    "list_index": lambda a, x: a.index(x) if x in known(a) else None,
    "matches": lambda a, b: [x in known(b) for x in a],
}
# The item has genres, brand, item, sizes and look. The user has the rest.
GROUPS = {
    "sets": [
        *("overlap(genres, liked)", "overlap(liked, genres)", "jaccard(genres, liked)", "jaccard(history, sizes)"),
        *("len(genres) * len(liked)", "overlap(sizes * 2, history)"),
    ],
    "values": [
        *("list_count(liked, brand)", "list_index(liked, brand)", "list_count(genres, wish)"),
        *("list_index(genres, wish)", "list_index(history, item)", "list_count(history, item + age)"),
        *("list_index(sizes, age - item)", "list_count(history, item / 2)"),
    ],
    "vectors": ["dot(taste, look)", "cosine(look, taste)", "dot(look, look)", "cosine(taste, taste)"],
    "one side": [
        *("overlap(liked, hated)", "jaccard(liked, hated)", "list_count(liked, wish)", "list_index(liked, 'b')"),
        *("list_index(genres, brand)", "list_count(sizes, 2)", "list_index(history, age)", "jaccard(sizes, look)"),
    ],
    "elements": {
        "list_sum(genres.isin(liked))": "sum(matches(genres, liked))",
        "list_sum(liked.isin(genres))": "sum(matches(liked, genres))",
        "list_sum(liked.isin(hated))": "sum(matches(liked, hated))",
        "list_mean(liked.isin(genres))": "sum(matches(liked, genres)) / len(liked) if liked else None",
        "list_min(genres.isin(liked))": "all(matches(genres, liked)) if genres else None",
        "list_max(genres.isin(liked))": "any(matches(genres, liked)) if genres else None",
        "item in history": "item in history",
    },
}
USER_INPUTS = {
    "liked": {"dtype": "string", "list": True},
    "hated": {"dtype": "string", "list": True},
    "history": {"dtype": "int64", "list": True},
    "taste": {"dtype": "float64", "list": True},
    "wish": {"dtype": "string"},
    "age": {"dtype": "int64"},
}
# Python has no arithmetic on lists.
SPELLED = {"overlap(sizes * 2, history)": "overlap([2 * size for size in known(sizes)], history)"}


class Films:
    def __init__(self, folder, seed=0, width=5):
        rng = np.random.default_rng(seed)

        def values(choices, count):
            return [None if rng.random() < 0.1 else choices[at] for at in rng.integers(0, len(choices), count)]

        def lists(choices, rows, longest):
            return [values(choices, size) for size in rng.integers(0, longest, rows)]

        def vectors(rows):
            odd = [[], [0.0] * width, [None] + [1.0] * (width - 1)]
            return rng.normal(size=(rows - 3, width)).astype(np.float32).tolist() + odd

        self.folder = folder
        self.items = pa.table(
            {
                "item": range(ITEMS),
                "genres": lists("abcdeé", ITEMS, 5),
                "brand": values("abcx", ITEMS),
                "sizes": lists(range(-9, 9), ITEMS, 7),
                "look": pa.array(vectors(ITEMS), pa.list_(pa.float32())),
            }
        )
        self.users = pa.table(
            {
                "user": range(USERS),
                "liked": [*lists("abcdyz", USERS - 1, 12), []],
                "hated": [*lists("abq", USERS - 1, 4), []],
                "history": lists(range(-9, ITEMS + 5), USERS, 60),
                "wish": values("abcz", USERS),
                "age": rng.integers(0, 9, USERS),
                "taste": vectors(USERS)[::-1],
            }
        )
        self.sent = pa.table({"user": range(USERS), "query": [[1.0, 0, 0]] * USERS})

    def spec(self, score="item", **retrieve):
        for name in ("items", "users"):
            pq.write_table(getattr(self, name), self.folder / f"{name}.parquet")
        ids = self.items["item"]
        pq.write_table(pa.table({"item": ids, "vector": [[1.0, 0, 0]] * len(ids)}), self.folder / "vectors.parquet")
        source = {"model": tower(self.folder, column="query"), "embeddings": "vectors.parquet", "k": ITEMS}
        return {
            "name": "films",
            "tables": {name: {"path": f"{name}.parquet", "key": name[:-1]} for name in ("users", "items")},
            "retrieve": {"item": "item", "sources": {"all": source}, **retrieve},
            "top_k": {"k": ITEMS, "over": "candidates", "score": score},
        }

    def expected(self, python):
        """`[users, items]`, with -3 for null."""
        code = compile(python, "formula", "eval")
        items = self.items.to_pylist()
        rows = [[eval(code, {**PYTHON, "known": known}, u | i) for i in items] for u in self.users.to_pylist()]
        return np.nan_to_num(np.array(rows, float), nan=-3)


def by_item(results):
    scores = np.full((len(results), ITEMS), np.nan)
    for row, result in zip(scores, results.to_pylist(), strict=True):
        row[result["item_ids"]] = result["scores"]
    return scores


@pytest.mark.slow
@pytest.mark.parametrize("tight", [False, True], ids=["at once", "sliced and sorted"])
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.ci_cases(5, older=1)
def test_scores_and_filters_agree_with_python(tmp_path, monkeypatch, group, tight):
    if tight:
        monkeypatch.setattr(ragged, "_ELEMENTS_AT_A_TIME", 50)
        for name in ("_FLAGS_PER_KEY", "_CELLS_PER_KEY", "_SMALL_TABLE"):
            monkeypatch.setattr(membership, name, 0)
    films = Films(tmp_path, seed=int(tight))
    formulas = GROUPS[group]
    if isinstance(formulas, list):
        formulas = {formula: SPELLED.get(formula, formula) for formula in formulas}
    # No whole multiples of these weights cancel out.
    weights = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19])[: len(formulas)].tolist()
    score = " + ".join(f"float64({ours}).fillna(-3) * {w}" for ours, w in zip(formulas, weights, strict=True))
    expected = sum(films.expected(python) * w for python, w in zip(formulas.values(), weights, strict=True))
    threshold = np.quantile(expected, 0.2) + 1e-6
    spec = films.spec(score, where=f"{score} > {threshold}")
    sent = films.sent
    if tight:
        # The request brings the users' columns here, so the build cannot code their lists.
        sent = films.users.append_column("query", sent["query"])
        spec |= {
            "tables": {"items": spec["tables"]["items"]},
            "inputs": {n: USER_INPUTS[n] for n in USER_INPUTS if n in score},
        }
    repository = build(tmp_path, spec)
    served = by_item(predict(repository, sent))
    np.testing.assert_allclose(served, np.where(expected > threshold, expected, np.nan), rtol=1e-12, atol=1e-12)
    if not tight:
        report = cli("verify", repository, tmp_path / "rows.parquet").passes()
        assert "`top_k.score` against NumPy" in report.out + report.err


@pytest.mark.slow
def test_rows_are_scored_by_their_own_lists(tmp_path):
    films = Films(tmp_path)
    formulas = ["jaccard(genres, liked)", "cosine(taste, look)", "list_index(history, item)", "len(genres)"]
    score = " + ".join(f"float64({formula}).fillna(-3) * {7**power}" for power, formula in enumerate(formulas))
    spec = {"name": "films", "tables": films.spec()["tables"], "model": save_identity(tmp_path)}
    spec["top_k"] = {"k": ITEMS, "over": "rows", "item": "item", "group": "user", "score": f"y + {score}"}
    users, items = np.divmod(np.arange(USERS * ITEMS), ITEMS)
    rows = pa.table({"user": users, "item": items, "x": np.zeros(len(users), np.float32)})
    expected = sum(films.expected(formula) * 7**power for power, formula in enumerate(formulas))
    repository = build(tmp_path, spec)
    np.testing.assert_allclose(by_item(predict(repository, rows)), expected, atol=1e-12)
    cli("verify", repository, tmp_path / "rows.parquet").passes()


@pytest.mark.parametrize("width", [3, 37])
@pytest.mark.slow
def test_a_dot_product_does_not_depend_on_the_other_pairs(tmp_path, width):
    films = Films(tmp_path, width=width)
    spec = films.spec("dot(taste, look)", exclude=["skipped"])
    sent = films.sent.append_column("skipped", pa.array([[]] * USERS, pa.list_(pa.int64())))
    repository = build(tmp_path, spec)
    together = by_item(predict(repository, sent))
    for kept in ([7], [2, 7], [0, 1, 2, 3, 7]):
        skipped = [item for item in range(ITEMS) if item not in kept]
        alone = by_item(predict(repository, sent.slice(5, 1).set_column(2, "skipped", pa.array([skipped]))))
        assert alone[0, kept].tolist() == together[5, kept].tolist()


@pytest.mark.parametrize("odd", ["users", "items"])
@pytest.mark.slow
def test_vectors_of_unequal_lengths_refuse_the_request(tmp_path, odd):
    films = Films(tmp_path)
    table = getattr(films, odd)
    vectors = [*table.columns[-1].to_pylist()[:-1], [1.0, 2.0]]
    setattr(films, odd, table.set_column(table.num_columns - 1, table.column_names[-1], pa.array(vectors)))
    spec = films.spec("dot(taste, look).fillna(-3)", where=f"item < {ITEMS - 1} or user == {USERS - 1}")
    repository = build(tmp_path, spec)
    try_predict(repository, films.sent).fails(1, "two lists of the same length")
    expected = Films(tmp_path).expected("dot(taste, look)")
    np.testing.assert_allclose(by_item(predict(repository, films.sent[:-1]))[:, :-1], expected[:-1, :-1])


@pytest.mark.newest
def test_a_sent_vector_needs_no_sample(tmp_path):
    films = Films(tmp_path)
    tables = {"items": films.spec()["tables"]["items"]}
    spec = {
        "name": "films",
        "tables": tables,
        "inputs": {"taste": USER_INPUTS["taste"]},
        "model": save_identity(tmp_path),
    }
    spec["top_k"] = {"k": 3, "over": "rows", "score": "y + dot(taste, look)"}
    repository = build(tmp_path, spec)
    sent = {
        tensor["name"]: tensor["data"] for tensor in json.loads((repository / "request.json").read_text())["inputs"]
    }
    assert set(np.diff(sent["taste__offsets"])) == {5}
    cli("verify", repository).passes()


def test_a_model_s_input_is_a_vector(tmp_path):
    films = Films(tmp_path, width=3)
    served = by_item(predict(build(tmp_path, films.spec("dot(query, look).fillna(-3)")), films.sent))
    np.testing.assert_allclose(served, films.expected("dot([1, 0, 0], look)"))


@pytest.mark.newest
@pytest.mark.parametrize(
    ("score", "phrase"),
    [
        ("dot(taste, genres)", "numbers are expected"),
        ("overlap(genres, history)", "text does not combine with numbers"),
        ("overlap(genres, wish)", "a list column is expected"),
        ("list_count(liked, genres)", "write overlap(a, b)"),
        ("list_sum(liked.isin(genres) * 2)", "would make a list for each user and item"),
    ],
)
def test_a_misused_list_is_refused(tmp_path, score, phrase):
    try_build(tmp_path, Films(tmp_path).spec(score)).fails(2, phrase)
