"""Files as people save them, under the keys of a spec and as input. Expected values are those that were written."""

import io
import json
from datetime import datetime
from decimal import Decimal

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gen_ensemble
from gen_ensemble.errors import Error
from gen_ensemble.runtime.server import Server
from tests.support import build, cli, predict, save_identity, try_build, try_predict
from tests.support.fitting import fit, nvt

NUMERIC = pa.decimal128(38, 9)
LARGE_IDS = [1234567890123456789, 1234567890123457789]
MOVIES = 'id,x,genres\n1,0.5,Comedy\n2,1.5,"Action|Comedy|Drama|War"\n3,2.5,Action|Comedy|Drama|War\n'
GENRES = [["Comedy"], ["Action", "Comedy", "Drama", "War"], ["Action", "Comedy", "Drama", "War"]]


def saved(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return name


def scoring(folder, **keys):
    return {"name": "m", "model": save_identity(folder), **keys}


def looking_up(folder, path, **keys):
    return scoring(folder, tables={"t": {"path": path, "key": "id"}}, **keys)


def answers(folder, spec, rows):
    return gen_ensemble.load(build(folder, spec)).predict(rows).to_pydict()


def retrieving(folder, ids, tables=None, **retrieve):
    """The earlier an id, the better its score."""
    pq.write_table(pa.table({"item": ids, "v": [[float(-row)] for row in range(len(ids))]}), folder / "v.parquet")
    source = {"model": save_identity(folder), "embeddings": "v.parquet", "k": len(ids)}
    return {
        "name": "m",
        "tables": tables or {},
        "retrieve": {"item": "item", "sources": {"near": source}, **retrieve},
        "top_k": {"k": len(ids), "over": "candidates"},
    }


def test_decimals_are_integers_or_the_nearest_floats(tmp_path):
    ids = [*range(1, 1001), *LARGE_IDS]
    prices = [f"{number}.{number % 100:02}" for number in range(len(ids))]
    table = {"id": map(Decimal, ids), "x": map(Decimal, prices), "price": map(Decimal, prices)}
    pq.write_table(pa.table({name: pa.array(cells, NUMERIC) for name, cells in table.items()}), tmp_path / "t.parquet")
    results = answers(
        tmp_path, looking_up(tmp_path, "t.parquet", keep=["id", "price"]), {"id": list(map(Decimal, ids))}
    )
    assert results == {"y": np.float32(prices).tolist(), "id": ids, "price": list(map(float, prices))}
    with pytest.raises(Error, match="id must hold int64"):
        gen_ensemble.load(tmp_path / "out").predict({"id": [Decimal("1.5")]})


@pytest.mark.parametrize("ids", [LARGE_IDS, [3, 4]], ids=["large", "small"])
@pytest.mark.ci_cases(1)
def test_integers_do_not_pass_through_the_floats_of_a_workflow(tmp_path, ids):
    training = pd.DataFrame({"item": [*ids, np.nan], "maker": [*ids, np.nan], "x": 1.0})
    fit(tmp_path, (["item", "maker"] >> nvt.ops.Categorify()) + ["x"], training)
    pd.DataFrame({"item": ids, "maker": LARGE_IDS}).to_csv(tmp_path / "items.csv", index=False)
    spec = retrieving(tmp_path, ids, {"items": {"path": "items.csv", "key": "item"}})
    spec["retrieve"]["sources"]["near"]["ids"] = "raw"
    ranker = save_identity(tmp_path) | {"inputs": {"x": "maker"}}
    results = answers(
        tmp_path, spec | {"workflow": {"path": "workflow"}, "model": ranker, "keep": ["maker"]}, {"x": [1]}
    )
    assert sorted(map(str, results["item_ids"][0])) == list(map(str, ids))
    assert sorted(results["maker"][0]) == LARGE_IDS


def test_text_that_only_looks_like_numbers_stays_text(tmp_path):
    columns = {"sizes": ["8,10", "12"], "version": ["1.10", "1.9"], "phone": ["+4930", "+331"], "code": ["12e3", "45"]}
    pd.DataFrame({"id": [1, 2], "x": 1, "price": ["9.90", "12.50"], **columns}).to_csv(tmp_path / "t.csv")
    said = try_build(tmp_path, looking_up(tmp_path, "t.csv", keep=[*columns, "price"])).passes()
    assert "price is read as float64, since its cells are like '9.90'" in said.out + said.err
    results = gen_ensemble.load(tmp_path / "out").predict({"id": [1, 2]}).to_pydict()
    assert results == {"y": [1, 1], "price": [9.9, 12.5], **columns}


def test_a_formula_reads_such_text_as_numbers(tmp_path):
    table = saved(tmp_path, "items.csv", 'item,price\nA,"8,10"\nB,"12,5"\nC,9\n')
    spec = retrieving(tmp_path, list("ABC"), {"items": {"path": table, "key": "item"}}, where="price < 10")
    assert answers(tmp_path, spec, {"x": [1]})["item_ids"] == [["A", "C"]]


@pytest.mark.parametrize("key", ["tables", "sample"])
def test_a_models_text_categories_may_be_digits(tmp_path, key):
    rows = pd.DataFrame({"size": pd.Categorical(["3", "10", "7"] * 20)})
    settings = {"verbose": -1, "min_data_in_leaf": 1, "min_data_per_group": 1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(rows, [1, 5, 9] * 20), 3)
    booster.save_model(tmp_path / "model.txt")
    rows[:3].rename_axis("id").to_csv(tmp_path / "t.csv")
    file = {"t": {"path": "t.csv", "key": "id"}} if key == "tables" else "t.csv"
    repository = build(tmp_path, {"name": "m", "model": {"framework": "lightgbm", "path": "model.txt"}, key: file})
    np.testing.assert_allclose(predict(repository, tmp_path / "t.csv")[0], booster.predict(rows[:3]), rtol=1e-6)


@pytest.mark.parametrize(
    ("ids", "text", "separator"),
    [
        (list("ABCD"), 'user,seen\n1,"A,B,C"\n2,A\n', ","),
        (list("ABCD"), "user,seen\n1,A B C\n2,A\n", " "),
        ([1, 2, 3, 4], "user,seen\n1,1|2|3\n2,1\n", "|"),
        ([101, 102, 103, 104], "user;seen\n1;101,102,103\n2;101\n", ","),
        (["1", "2", "3", "4"], "user,seen\n1,1; 2; 3;\n2,1\n", ";"),
    ],
)
@pytest.mark.parametrize("use", ["exclude", "column", "in"])
@pytest.mark.ci_cases(5)
def test_delimited_ids_are_split_or_refused(tmp_path, ids, text, separator, use):
    tables = {"users": {"path": saved(tmp_path, "users.csv", text), "key": "user"}}
    rules = {"exclude": {"exclude": ["seen"]}, "column": {"sources": {"again": {"column": "seen"}}}, "in": {"where": "item in seen"}}  # fmt: skip
    spec = retrieving(tmp_path, ids, tables, **rules[use])
    if use == "column":
        pq.write_table(pa.table({"item": ids, "x": [4, 3, 2, 1]}), tmp_path / "items.parquet")
        tables["items"] = {"path": "items.parquet", "key": "item"}
        spec["model"] = save_identity(tmp_path)
    try_build(tmp_path, spec).fails(2, "separator")
    # Nothing tells `in` that digits are text.
    rule = {"separator": separator} | ({"dtype": "string"} if use == "in" and ids[0] == "1" else {})
    results = answers(tmp_path, spec | {"inputs": {"seen": rule}}, {"user": [1, 2], "x": [1, 1]})
    assert results["item_ids"] == ([ids[3:], ids[1:]] if use == "exclude" else [ids[:3], ids[:1]])


def test_a_separator_splits_a_sample_and_all_input(tmp_path, monkeypatch):
    rules = {"genres": {"separator": "|"}}
    repository = build(
        tmp_path, scoring(tmp_path, sample=saved(tmp_path, "m.csv", MOVIES), keep=["genres"], inputs=rules)
    )
    frame = pd.read_csv(tmp_path / "m.csv")
    frame.to_parquet(tmp_path / "m.parquet")
    for name in ("m.csv", "m.parquet"):
        assert predict(repository, tmp_path / name)["genres"].to_pylist() == GENRES
    pipeline = gen_ensemble.load(repository)
    assert pipeline.predict(frame)["genres"].to_pylist() == GENRES
    mixed = {"x": [1] * 4, "genres": ["a | b", ["c|d"], None, ""]}
    assert pipeline.predict(mixed)["genres"].to_pylist() == [["a", "b"], ["c|d"], [], []]
    monkeypatch.setattr("sys.stdin", io.StringIO('{"x": 1, "genres": "a|b"}\n'))
    assert json.loads(cli("predict", repository, "-").passes().out)["genres"] == ["a", "b"]


@pytest.mark.server
def test_a_separator_reaches_a_client_that_has_only_the_server(tmp_path):
    rules = {"seen": {"separator": "|", "dtype": "int64"}}
    with Server(build(tmp_path, scoring(tmp_path, keep=["seen"], inputs=rules))) as server:
        results = gen_ensemble.connect(server.http).predict([{"x": 1, "seen": "7|8"}, {"x": 1, "seen": 9}])
    assert results["seen"].to_pylist() == [[7, 8], [9]]


def test_delimited_input_without_a_separator_is_refused(tmp_path):
    repository = build(tmp_path, retrieving(tmp_path, list("ABC"), exclude=["seen"]))
    try_predict(repository, tmp_path / saved(tmp_path, "in.csv", "x,seen\n1,A|B\n")).fails(1, "row 1", "separator")
    try_predict(repository, pa.table({"x": [1], "seen": ["A|B"]})).fails(1, "row 1", "separator")


def test_linked_folders_are_read_and_a_broken_link_is_refused(tmp_path):
    for key, folder in enumerate(("t/day=1", "elsewhere"), 1):
        (tmp_path / folder).mkdir(parents=True)
        pd.DataFrame({"id": [key], "x": [key]}).to_parquet(tmp_path / folder / "a.parquet")
    (tmp_path / "t/day=2").symlink_to("../elsewhere")
    (tmp_path / "t/day=1/up").symlink_to("..")
    for path in ("t", "t/day=*/*.parquet"):
        assert answers(tmp_path, looking_up(tmp_path, path, keep=["day"]), {"id": [1, 2]}) == {
            "y": [1, 2],
            "day": [1, 2],
        }
    (tmp_path / "t/day=3").symlink_to("../gone")
    try_build(tmp_path, looking_up(tmp_path, "t")).fails(1, "day=3", "link")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("id,x\nA,1\nB,0.5\nC,0.2\nTotal,1.7\n", 5),
        ("Stock\n\nid;x\nGrand total;1.201,5\nA;1.200,0\nB;1,5\n", 4),
        ("id,x\n1,1\n2,2\nTOTAL:,\n,\n", 4),
    ],
)
def test_a_row_of_totals_is_refused(tmp_path, text, line):
    try_build(tmp_path, looking_up(tmp_path, saved(tmp_path, "t.csv", text))).fails(1, f"line {line} ", "totals")
    try_predict(build(tmp_path, scoring(tmp_path)), tmp_path / "t.csv").fails(1, f"line {line} ", "totals")


def test_a_brand_may_be_called_total(tmp_path):
    spec = looking_up(tmp_path, saved(tmp_path, "t.csv", "id,x\nEsso,4\nShell,3\nTotal,5\n"))
    assert answers(tmp_path, spec, {"id": ["Total"]}) == {"y": [5]}


@pytest.mark.parametrize("above", ["", "Films,,\n\n", "Films, as of today, by id, unsorted\n"])
def test_a_text_sample_has_the_types_that_parquet_would(tmp_path, above):
    spec = scoring(tmp_path, sample=saved(tmp_path, "m.csv", above + MOVIES), keep=["id", "genres"])
    assert predict(build(tmp_path, spec), tmp_path / "m.csv")["id"].to_pylist() == [1, 2, 3]


@pytest.mark.parametrize("pattern", ["{}", "{}/*.parquet", "file://{}", "file://{}/*.parquet"])
@pytest.mark.ci_cases(1)
def test_every_key_takes_a_folder_a_glob_or_a_url(tmp_path, pattern):
    def parts(name, **columns):
        (tmp_path / name).mkdir()
        frame = pd.DataFrame(columns).set_axis(pd.Index([5, 3], name="__null_dask_index__"))
        for row in range(2):
            frame[row : row + 1].to_parquet(tmp_path / name / f"part.{row}.parquet")
        return pattern.format(tmp_path / name)

    build(tmp_path, scoring(tmp_path, sample=parts("sample", x=[1, 2]), expected=parts("expected", score=[1, 2])))
    spec = retrieving(tmp_path, ["A", "B"], {"items": {"path": parts("items", item=["A", "B"]), "key": "item"}})
    spec["retrieve"]["sources"]["near"]["embeddings"] = parts("vectors", item=["A", "B"], v=[1, 2])
    assert answers(tmp_path, spec, {"x": [1]})["item_ids"] == [["B", "A"]]


def test_a_misspelt_key_is_an_error_on_any_line(tmp_path, monkeypatch):
    repository = build(tmp_path, scoring(tmp_path, keep=["price"], inputs={"price": {"dtype": "float64"}}))
    rows = [{"x": 1, "price": 2}, {"x": 1, "prize": 3}]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    cli("predict", repository, "-").fails(1, "line 2", "lacks the column price")
    try_predict(repository, tmp_path / saved(tmp_path, "in.jsonl", lines)).fails(
        1, "lacks the key price, and has prize"
    )
    with pytest.raises(Error, match="prize"):
        gen_ensemble.load(repository).predict(rows)


@pytest.mark.parametrize("day", ["15/03/2024", "15 Mar 2024", "15.03.2024", '"March 15, 2024"'])
def test_a_table_is_read_by_the_rules_of_input(tmp_path, day):
    table = saved(tmp_path, "t.csv", f'ID, X ,Price,SOLD\n7,2,"1,219.5",{day}\n8,3,4,\n')
    results = answers(tmp_path, looking_up(tmp_path, table, keep=["price", "sold"]), {"id": [7, 8]})
    assert results == {"y": [2, 3], "price": [1219.5, 4], "sold": [datetime(2024, 3, 15), None]}


def test_a_doubtful_date_in_a_table_is_refused(tmp_path):
    spec = looking_up(tmp_path, saved(tmp_path, "t.csv", "id,x,sold\n1,1,01/02/2024\n"), keep=["sold"])
    assert "--" not in try_build(tmp_path, spec).fails(1, "either way round", "2024-03-15").err
