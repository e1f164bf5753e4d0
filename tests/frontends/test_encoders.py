"""The spec's `encoders`, against the dicts and the NumPy that training would use."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import CASES, build, cli, predict, try_build, try_predict
from tests.support.retrieval import onnx_model

FILMS = ["clue", "alien", "007", "Amélie, 2001"]
NUMBERS = [30, 10, 2**53 + 1, -4]
WEIGHTS = np.array([0.5, 1.0, 4.0, 2.0, 3.0], np.float32)
TABLE = "table = Constant <value = float[5, 1] {0.5, 1.0, 4.0, 2.0, 3.0}> ()"

SAVERS = {
    "list.json": lambda path, values: path.write_text(json.dumps(values)),
    "object.json": lambda path, values: path.write_text(json.dumps({v: values.index(v) for v in sorted(values)})),
    "marked.json": lambda path, values: path.write_text(json.dumps(values, ensure_ascii=False), "utf-8-sig"),
    "lines.txt": lambda path, values: path.write_text("\n".join(map(str, values)), "utf-8"),
    "windows.txt": lambda path, values: path.write_text("".join(f"{v}\r\n" for v in values) + "\r\n", "utf-8-sig"),
    "packed.txt.gz": lambda path, values: path.write_bytes(gzip.compress("\n".join(map(str, values)).encode())),
    "column.csv": lambda path, values: pd.DataFrame({"Film ": values}).to_csv(path, index=False),
    "indexed.parquet": lambda path, values: pd.DataFrame({"id": values}, index=[7, 2, 9, 4]).to_parquet(path),
    "category.parquet": lambda path, values: pd.DataFrame({"id": pd.Categorical(values)}).to_parquet(path),
}


def vocabulary(folder, values, name="films.json", **keys):
    (folder / name).write_text(json.dumps(values))
    return {"vocabulary": name, **keys}


def embedding(folder, column, name="ranker", output="score"):
    body = f"{TABLE} {output} = Gather(table, {column})"
    return onnx_model(folder, name, f"(int64[rows] {column}) => (float[rows, 1] {output})", body)


@pytest.mark.parametrize("values", [FILMS, NUMBERS], ids=["text", "numbers"])
@pytest.mark.parametrize("name", SAVERS)
def test_every_form_of_a_vocabulary_gives_its_codes(tmp_path, name, values):
    SAVERS[name](tmp_path / name, values)
    repository = build(tmp_path, {"name": "e", "encoders": {"film": {"vocabulary": name, "unknown": 9}}})
    asked = [*values[::-1], None, type(values[0])(7)]
    assert predict(repository, pa.table({"film": asked}))["film"].to_pylist() == [3, 2, 1, 0, 9, 9]


@pytest.mark.parametrize(
    ("saved", "sent", "expected"),
    [
        ({"a": 7, "b": 2, "c": 7}, ["c", "b", "a", "z"], [7, 2, 7, 99]),
        (["a", None, "b"], ["b", None, "z"], [2, 1, 99]),
        ([0.1, 2.5, float("nan")], [2.5, 0.1, None, 3.0], [1, 0, 2, 99]),
        ([0.1, 2.5], pa.array([2.5, 0.1], pa.float32()), [1, 0]),
        ([True, False], [False, True], [1, 0]),
        ({True: 4, False: 5}, [False, True], [5, 4]),
        ({1.5: 0, 2.0: 1}, [2.0, 1.5, 7.0], [1, 0, 99]),
        (["[PAD]", "5", "3"], [3, 5, 0], [2, 1, 99]),
        ([5, 3], ["3", "03", "x"], [1, 99, 99]),
        ({"5": 0, "3": 1}, [3.0, None], [1, 99]),
    ],
)
def test_a_vocabulary_meets_the_type_of_the_sample(tmp_path, saved, sent, expected):
    rows = pa.table({"film": sent})
    pq.write_table(rows, tmp_path / "sample.parquet")
    spec = {"name": "e", "sample": "sample.parquet", "encoders": {"film": vocabulary(tmp_path, saved, unknown=99)}}
    if rows["film"].type == pa.float32():
        spec["inputs"] = {"film": {"dtype": "float32"}}
    assert predict(build(tmp_path, spec), rows)["film"].to_pylist() == expected


@pytest.mark.slow
def test_a_model_gets_encoded_lists_expressions_and_raw_columns_and_rules_see_raw_ones(tmp_path):
    signature = "(int64[rows, 1] film, int64[rows, 3] history, float[rows, 1] price, float[rows, 1] hour)"
    body = f"""{TABLE} one = Constant <value_ints = [1]> ()
        own = Gather(table, film) seen = Gather(table, history) both = Concat <axis = 1> (own, seen)
        total = ReduceSum <keepdims = 0> (both, one) plain = Mul(price, hour) score = Add(total, plain)"""
    model = onnx_model(tmp_path, "m", f"{signature} => (float[rows, 1] score)", body)
    pd.DataFrame({"user": [1, 2], "history": [["alien", "new"], []]}).to_parquet(tmp_path / "users.parquet")
    pd.DataFrame({"sku": [5, 6], "film": ["007", "new"], "price": [8.0, 2.0]}).to_csv(tmp_path / "s.csv", index=False)
    spec = {
        "name": "e",
        "tables": {"users": {"path": "users.parquet", "key": "user"}, "skus": {"path": "s.csv", "key": "sku"}},
        "features": {"is_known": "known(film)"},
        "encoders": {
            "film": vocabulary(tmp_path, FILMS, first=1, unknown=0),
            "history": {"same_as": "film"},
            "price": "(x.fillna(4) - 4) / 2",
        },
        "model": model | {"inputs": {"history": {"column": "history", "pad": 3}}},
        "keep": ["film", "price", "is_known"],
    }
    repository = build(tmp_path, spec)
    answer = predict(repository, pa.table({"user": [1, 2, 3], "sku": [5, 6, 7], "hour": [3.0, 2.0, 1.0]})).to_pydict()
    codes = [[3, 2, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert np.ravel(answer["score"]).tolist() == (WEIGHTS[codes].sum(1) + np.array([2 * 3, -1 * 2, 0])).tolist()
    assert (answer["film"], answer["price"][:2]) == (["007", "new", None], [8.0, 2.0])
    assert answer["is_known"] == [True, False, False]
    assert "the encoders of" in cli("verify", repository).passes().out
    cli("inspect", repository).passes()
    cli("compare", repository, repository, tmp_path / "rows.parquet").passes()


@pytest.mark.parametrize("value", ["new", None])
def test_an_unknown_value_is_refused_by_default(tmp_path, value):
    spec = {"name": "e", "encoders": {"film": vocabulary(tmp_path, FILMS)}, "model": embedding(tmp_path, "film")}
    repository = build(tmp_path, spec)
    assert np.ravel(predict(repository, pa.table({"film": FILMS}))["score"].to_pylist()).tolist() == [*WEIGHTS[:4]]
    try_predict(repository, pa.table({"film": ["clue", value]})).fails(1, "film is null or not in its vocabulary")


def test_the_vocabulary_turns_positions_into_ids(tmp_path):
    body = f"{TABLE} own = Gather(table, last) all = Transpose(table) score = Mul(own, all)"
    model = onnx_model(tmp_path, "m", "(int64[rows] last) => (float[rows, 5] score)", body)
    tokens = ["clue", "alien", "<unk>", "dune", "elio"]
    encoders = {"last": vocabulary(tmp_path, tokens, unknown=2), "film": {"same_as": "last"}}
    spec = {"name": "e", "encoders": encoders, "model": model, "top_k": {"k": 9, "over": "catalog", "item": "film"}}
    rows = pa.table({"last": ["elio"]})
    assert predict(build(tmp_path, spec), rows)["item_ids"].to_pylist() == [["elio", "dune", "alien", "clue"]]
    cli("verify", tmp_path / "out/model_repository").passes()
    unseen = spec | {"top_k": spec["top_k"] | {"item": "last", "exclude_seen": True}}
    assert predict(build(tmp_path, unseen), rows)["item_ids"].to_pylist() == [["dune", "alien", "clue"]]
    try_build(tmp_path, spec | {"encoders": {"last": encoders["last"]}}).fails(2, "film: {same_as: last}")


@pytest.mark.parametrize("items", ["item_model", "embeddings"])
@pytest.mark.ci_cases(1)
@pytest.mark.slow
def test_towers_take_codes_and_a_stranger_gets_the_fallback(tmp_path, items):
    pd.DataFrame({"film": [*FILMS, "new"], "views": [1, 2, 3, 4, 5]}).to_parquet(tmp_path / "films.parquet")
    np.save(tmp_path / "vectors.npy", WEIGHTS[:4, None])
    vectors = {
        "item_model": {"item_model": embedding(tmp_path, "film", "items", "vector")},
        "embeddings": {"embeddings": "vectors.npy", "ids": "encoded"},
    }
    towers = {"model": embedding(tmp_path, "user", "users", "vector"), "k": 5, **vectors[items]}
    spec = {
        "name": "e",
        "tables": {"films": {"path": "films.parquet", "key": "film"}},
        "encoders": {"film": vocabulary(tmp_path, FILMS), "user": vocabulary(tmp_path, [70, 50], "users.json")},
        "retrieve": {"item": "film", "sources": {"near": towers, "popular": {"sort": "views", "k": 5}}},
        "top_k": {"k": 4, "over": "candidates", "score": "near_similarity", "fallback": ["popular"]},
    }
    rows = pa.table({"user": [50, 99]})
    repository = build(tmp_path, spec)
    best = [FILMS[code] for code in np.argsort(-WEIGHTS[:4])]
    assert predict(repository, rows)["item_ids"].to_pylist() == [best, ["new", *FILMS[:0:-1]]]
    cli("verify", repository).passes()
    spec["encoders"]["user"]["unknown"] = "refuse"
    try_predict(build(tmp_path, spec), rows).fails(1, "user is null or not in its vocabulary")


def test_a_ranker_gives_no_score_to_an_item_that_is_newer_than_its_vocabulary(tmp_path):
    pd.DataFrame({"film": [*FILMS, "new"], "views": [1, 2, 3, 4, 5]}).to_parquet(tmp_path / "films.parquet")
    spec = {
        "name": "e",
        "tables": {"films": {"path": "films.parquet", "key": "film"}},
        "encoders": {"film": vocabulary(tmp_path, FILMS)},
        "retrieve": {"item": "film", "sources": {"popular": {"sort": "views", "k": 5}}},
        "model": embedding(tmp_path, "film"),
        "top_k": {"k": 5, "over": "candidates", "score": "score * boost", "fallback": []},
        "inputs": {"boost": {"dtype": "float32"}},
    }
    answer = predict(build(tmp_path, spec), pa.table({"boost": [1.0]}))
    assert answer["item_ids"].to_pylist() == [[FILMS[code] for code in np.argsort(-WEIGHTS[:4])]]


def test_encoders_add_columns_to_a_workflow(tmp_path):
    case = CASES / "workflows/main-mixed"
    rows, expected = (pq.read_table(case / f"{name}.parquet") for name in ("input", "expected"))
    encoders = {"film": vocabulary(tmp_path, FILMS), "doubled": {"column": "price", "expression": "x * 2"}}
    spec = {"name": "e", "workflow": {"path": str(case / "workflow"), "columns": ["item", *encoders]}}
    rows = rows.append_column("film", pa.array(["alien"] * len(rows)))
    answer = predict(build(tmp_path, spec | {"encoders": encoders}), rows)
    assert answer["item"].to_pylist() == expected["item"].to_pylist()
    assert set(answer["film"].to_pylist()) == {1}
    np.testing.assert_array_equal(answer["doubled"].to_numpy(), rows["price"].to_numpy() * 2)
    try_build(tmp_path, spec | {"encoders": {"item": "x"}}).fails(2, "encoders.item", "the workflow gives item too")


def test_the_build_checks_a_vocabulary_against_the_model(tmp_path):
    spec = {"name": "e", "model": embedding(tmp_path, "film")}
    too_long = {"film": vocabulary(tmp_path, FILMS, first=2)}
    try_build(tmp_path, spec | {"encoders": too_long}).fails(2, "where its embedding table ends")
    clashing = {"film": vocabulary(tmp_path, FILMS, unknown=0)}
    assert "is taken for 'clue'" in " ".join(try_build(tmp_path, spec | {"encoders": clashing}).passes().err.split())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.json", '["a", "b", "a"]', "'a' more than once"),
        ("v.json", '{"a": 0, "a": 1}', "'a' more than once"),
        ("v.json", '{"0": "a"}', "invert it"),
        ("v.json", '["a", 1]', "mixes text and numbers"),
        ("v.json", '[["a"]]', "values of type list"),
        ("v.json", "[]", "has no values"),
        ("v.json", "[1, ", "cannot be read"),
        ("v.json", f"[{2**70}]", "cannot be read"),
        ("v.txt", "", "has no values"),
        ("v.txt", "a\n\nb\n", "line 2"),
        ("v.txt", "a\n  \nb\n", "line 2"),
        ("v.csv", "title\na\nb\n", "is a header or a value"),
        ("v.csv", "0\n5\n7\n", "is a header or a value"),
        ("v.csv", ",film\n0,a\n", "index=False"),
        ("v.pkl", "", "gen_ensemble.export"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    try_build(tmp_path, {"name": "e", "encoders": {"film": {"vocabulary": name}}}).fails(2, "encoders.film", message)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"same_as": "flim"}, "Did you mean"),
        ({"same_as": "other"}, "no encoder named other has a vocabulary"),
        ({"first": 1}, "give just one of"),
        ({"vocabulary": "films.json", "unknown": "zero"}, "a whole number, or `refuse`"),
        ({"vocabulary": "flims.json"}, "does not exist"),
        ("x - prize", "prize"),
        ("x -", "encoders.other"),
    ],
)
def test_a_wrong_entry_is_refused(tmp_path, entry, message):
    try_build(tmp_path, {"name": "e", "encoders": {"film": vocabulary(tmp_path, FILMS), "other": entry}}).fails(
        2, message
    )
