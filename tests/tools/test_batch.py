"""Files as people save them, and inputs of many parts."""

import gzip
import io
import json
import lzma
import os
import resource
import signal
import subprocess
import time
import zipfile

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from distributed import Client, LocalCluster
from sklearn import metrics

import gen_ensemble
from gen_ensemble.data import formats
from gen_ensemble.errors import Refused
from gen_ensemble.runtime import remote
from gen_ensemble.runtime.ensemble import Ensemble
from gen_ensemble.runtime.server import Server
from gen_ensemble.tools.batch.targets import _without_last
from tests.support import CASES, COMMAND, CRITEO, ROOT, build, cli, criteo_spec, predict, try_predict
from tests.support.fakes.storage import failure
from tests.support.fakes.vertex import FakeEndpoint
from tests.support.fitting import fit, nvt
from tests.support.parity import assert_same

CLEAN = 'sku,id,price,when\n007,9007199254740993,1.5,2024-02-13 10:30:00\n"a,é",-4,,2024-03-01 00:00:00\n'
TYPED = pa.table(
    {
        "sku": ["007", "a,é"],
        "id": [2**53 + 1, -4],
        "price": [1.5, None],
        "when": pd.to_datetime(["2024-02-13 10:30", "2024-03-01 00:00"]),
    }
)
CRITEO_ROWS, SCORES = pq.read_table(CRITEO / "input.parquet"), np.load(CRITEO / "expected_scores.npy")
SESSIONS = ROOT / "examples/next-item"


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """A repository that returns its input."""
    folder = tmp_path_factory.mktemp("echo")
    fit(folder, TYPED.column_names >> nvt.ops.AddTags([]), TYPED.to_pandas())
    return build(folder, {"name": "echo", "workflow": {"path": "workflow"}})


@pytest.fixture(scope="module")
def criteo(tmp_path_factory):
    return build(tmp_path_factory.mktemp("criteo"), criteo_spec(inputs={"*": {"dtype": "int32"}}))


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    cli(
        "build",
        SESSIONS / "spec.yaml",
        "--out",
        folder / "out",
        "--set",
        "model.runtime=onnx",
        "--set",
        "serving.max_rows=64",
    ).passes()
    return folder / "out/model_repository"


def saved(folder, name, text):
    compress = {"gz": gzip.compress, "xz": lzma.compress}.get(name[-2:], bytes)
    (folder / name).write_bytes(compress(text.encode()))
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", CLEAN),
        ("excel.csv", "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,,\r\n\r\n"),
        ("title.csv", "Export, February\n\n" + CLEAN.replace("sku,id", " SKU , Id")),
        ("spaced.csv", "id, sku, price, when\n9007199254740993, 007, 1.5, 2024-02-13 10:30\n-4,\" a,é\", , 2024-03-01\n"),
        ("european.csv", "sku;id;price;when;note\n007;9007199254740993;1,5;13.02.2024 10:30;x\na,é;-4.0;NA;01.03.2024;y\n"),
        ("american.tsv.gz", "when\tsku\tid\tprice\n02/13/2024 10:30 AM\t007\t9007199254740993\t1.5\n03/01/2024\ta,é\t-4\t\n"),
        ("rows.jsonl", '{"sku": "007", "id": 9007199254740993, "price": 1.5, "when": "2024-02-13T10:30:00Z"}\n\n{"sku": "a,é", "id": -4, "when": "2024-03-01"}'),
        ("mixed.jsonl", '{"sku": "007", "id": 9007199254740993, "price": 1.5, "when": "2024-02-13 10:30"}\n{"SKU": "a,é", "id": "-4", "when": "2024-03-01"}'),
        ("notes.csv.xz", CLEAN.replace("when", "when,note").replace(":30:00", ':30:00,"a ""b"",\nc"').replace("00:00:00", '00:00:00,"Al" B')),
    ],
    ids=lambda value: value[:12],
)  # fmt: skip
def test_saved_forms_read_alike(echo, tmp_path, name, text):
    assert_same(predict(echo, saved(tmp_path, name, text)), TYPED)


@pytest.mark.parametrize(
    ("old", "new", "phrases"),
    [
        ("-4", "4x", ["row 2", "column id", "4x"]),
        ("9007199254740993", "9.00720E+15", ["row 1", "column id"]),
        ("1.5", '"1,500"', ["row 1", "--decimal"]),
        ("2024-02-13 10:30:00\n", "01/02/2024\n", ["row 1", "--date-format"]),
        ("2024-03-01", "9999-12-31", ["row 2", "column when", "2262"]),
        (",-4,", ",", ["row 2", "3 cells rather than 4"]),
        ("sku,id,price,when\n", "", ["--names"]),
        ("price", "cost", ["lacks the column price"]),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(echo, tmp_path, old, new, phrases):
    try_predict(echo, saved(tmp_path, "rows.csv", CLEAN.replace(old, new))).fails(1, "rows.csv", *phrases)


@pytest.mark.parametrize(("second", "rows"), [("b", 3), ("b", 90_000), ('12" disc', 3), ('12"', 3)])
def test_a_stray_quote_swallows_no_rows(echo, tmp_path, second, rows):
    titles = ["a", '"Weird', second, *["c" * 100] * rows]
    lines = [f"{number}\t1\t2024-03-01\t{title}\n" for number, title in enumerate(titles)]
    path = saved(tmp_path, "rows.tsv", "id\tprice\twhen\tsku\n" + "".join(lines))
    try_predict(echo, path, "--rejects", tmp_path / "bad.jsonl").fails(1, "rows.tsv", "opens on line 3", "--unquoted")
    assert predict(echo, path, "--unquoted")["sku"].to_pylist() == titles


def test_empty_rows_are_named_or_scored(echo, tmp_path):
    rows = TYPED.set_column(0, "sku", pa.array(["a\n,,,\nb", "c"])).take([0, None, 1, None])
    rows.to_pandas(integer_object_nulls=True).to_csv(path := tmp_path / "rows.csv", index=False)
    said = try_predict(echo, path).passes().err
    assert "rows.csv: lines 5, 7 have only empty cells" in said
    assert "--keep-empty-rows" in said
    assert_same(predict(echo, path, "--keep-empty-rows"), rows)


def test_an_empty_line_is_an_empty_row_of_one_column(tmp_path):
    fit(tmp_path, ["price"] >> nvt.ops.FillMissing(7), TYPED.to_pandas())
    repository = build(tmp_path, {"name": "w", "workflow": {"path": "workflow"}})
    path = saved(tmp_path, "rows.csv", "Title\n\nprice\r\n1\r\n\r\n2\r\n")
    assert "line 5 has only empty cells" in try_predict(repository, path).passes().err
    assert predict(repository, path, "--keep-empty-rows")["price"].to_pylist() == [1, 7, 2]


def test_a_json_key_may_first_appear_after_many_bytes(echo, tmp_path):
    row = {"sku": "x" * 50_000, "id": 1, "when": "2024-03-01"}
    path = saved(tmp_path, "rows.jsonl", "\n".join(map(json.dumps, [*[row] * 100, row | {"price": 2}])))
    np.testing.assert_array_equal(predict(echo, path)["price"], [*[np.nan] * 100, 2])


def test_a_folder_as_output_is_refused_before_any_row_is_read(echo, tmp_path):
    (tmp_path / "out.parquet").mkdir()
    rows = saved(tmp_path, "rows.csv", CLEAN.replace("-4", "bad"))
    cli("predict", echo, rows, "-o", tmp_path / "out.parquet").fails(2, "out.parquet: this is a folder")


@pytest.mark.parametrize("limit", [1000, 200_000], ids=["a part", "the output"])
@pytest.mark.ci_cases(1)
def test_a_failed_write_names_its_file(echo, tmp_path, limit):
    pq.write_table(TYPED.take(np.arange(4000) % 2), tmp_path / "rows.parquet")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    command = [*COMMAND, "predict", echo, tmp_path / "rows.parquet", "-o", tmp_path / "out.jsonl"]
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1])),
    )
    assert result.returncode == 1
    assert "out.jsonl" in result.stderr
    assert "cannot write it: File too large" in result.stderr


def test_damaged_parts_are_redone(echo, tmp_path, monkeypatch):
    rows = TYPED.take(np.arange(5000) % 2).set_column(1, "id", pa.array(range(5000)))
    pq.write_table(rows, tmp_path / "rows.parquet")
    arguments = ["predict", echo, tmp_path / "rows.parquet", "-o", tmp_path / "out.parquet"]
    monkeypatch.setattr(formats, "ROWS", 1000)
    with monkeypatch.context() as failing:
        failing.setattr(pq.ParquetWriter, "__exit__", lambda *_: os.stat(tmp_path / "gone"))
        cli(*arguments).fails(1)
    emptied, cut, zeroed, _, _ = sorted(tmp_path.glob(".*.parts/*.arrow"))
    emptied.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:5000])
    zeroed.write_bytes(zeroed.read_bytes()[:9000] + bytes(4096) + zeroed.read_bytes()[13_096:])
    assert "2 parts came from an earlier run" in cli(*arguments).passes().err
    assert_same(pq.read_table(tmp_path / "out.parquet"), rows)


def test_an_archive_must_hold_one_file(echo, tmp_path):
    path = tmp_path / "rows.csv.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__MACOSX/._a.csv", "")
        archive.writestr("a.csv", CLEAN)
    assert_same(predict(echo, path), TYPED)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", CLEAN)
    try_predict(echo, path).fails(1, "holds 2 files")
    try_predict(echo, saved(tmp_path, "rows.csv.zip", CLEAN)).fails(1, "cannot read it")


def test_a_glob_skips_bookkeeping_and_files_without_rows(echo, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, text in {"_SUCCESS": "", "a.csv": "sku,id,price,when", "b.csv": CLEAN}.items():
        saved(folder, name, text)
    assert_same(predict(echo, folder / "*"), TYPED)


def test_a_time_beyond_nanoseconds_is_refused_in_python_too(echo):
    with pytest.raises(gen_ensemble.errors.Error, match="2262"):
        gen_ensemble.load(echo).predict([{"sku": "a", "id": 1, "price": 1, "when": "0001-01-01"}])


def test_a_number_among_json_times_does_not_hide_a_doubtful_one(echo, tmp_path):
    lines = [json.dumps({"sku": "a", "id": 1, "price": 1, "when": when}) for when in ("01/02/2024", 5)]
    rows = saved(tmp_path, "rows.jsonl", "\n".join(lines))
    try_predict(echo, rows, "--rejects", tmp_path / "bad.jsonl").fails(1, "--date-format")


@pytest.mark.parametrize("delimiter", ";\t")
def test_a_point_near_decimal_commas_may_mark_thousands(echo, tmp_path, delimiter):
    rows = saved(tmp_path, "rows.csv", "sku;id;price;when\na;1.000;12,50;2024-03-01\n".replace(";", delimiter))
    try_predict(echo, rows).fails(1, "column id", "--decimal")
    assert predict(echo, rows, "--decimal", ",")["id"].to_pylist() == [1000]


def far_apart(folder, first, last):
    """Two rows with several blocks between them. Each is a price and a time."""
    filler = f"{'x' * 100}\t0\t1\t2024-03-01\n" * 45_000
    return saved(folder, "rows.tsv", f"sku\tid\tprice\twhen\na\t1\t{first}\n{filler}b\t2\t{last}\n")


@pytest.mark.parametrize(
    ("first", "last", "prices", "days"),
    [
        ("1.250\t01/02/2024", "2,5\t13/02/2024", [1250, 2.5], ["2024-02-01", "2024-02-13"]),
        ("2.5\t02/13/2024", "1,250\t01/02/2024", [2.5, 1250], ["2024-02-13", "2024-01-02"]),
        ("1.250\t01/01/2024", "2.125\t2024-02-13T01:00+01:00", [1.25, 2.125], ["2024-01-01", "2024-02-13"]),
    ],
)
def test_the_whole_column_settles_a_doubtful_cell(echo, tmp_path, first, last, prices, days):
    served = predict(echo, far_apart(tmp_path, first, last)).to_pandas().iloc[[0, -1]]
    assert (list(served["price"]), list(served["when"])) == (prices, list(pd.to_datetime(days)))


@pytest.mark.parametrize(
    ("first", "last", "phrases"),
    [
        ("2.5\t", "2,5\t", ["row 45002", "both '2.5' and '2,5'", "--decimal"]),
        ("1.250\t", "1,250\t", ["row 1", "'1.250'", "--decimal"]),
        ("1\t13/01/2024\nc\t1\t1\t01/02/2024", "1\t01/13/2024", ["row 2", "both '13/01/2024' and '01/13/2024'"]),
    ],
)
def test_a_column_that_is_written_both_ways_stops_the_run(echo, tmp_path, first, last, phrases):
    try_predict(echo, far_apart(tmp_path, first, last), "--rejects", tmp_path / "bad.jsonl").fails(1, *phrases)


def test_a_bad_cell_does_not_put_its_neighbours_in_doubt(echo, tmp_path):
    rows = "sku;id;price;when\na;1;1,250;01/02/2024\nb;2;x;soon\nc;3;2,5;13/02/2024\n"
    served = predict(echo, saved(tmp_path, "rows.csv", rows), "--rejects", tmp_path / "bad.jsonl").to_pandas()
    assert (list(served["price"]), list(served["when"].dt.day)) == ([1.25, 2.5], [1, 13])


def test_ragged_rows_keep_their_numbers(echo, tmp_path):
    # Long enough for several blocks.
    lines = [f"{'x' * 100},{number},1,2024-03-01" for number in range(80_000)]
    ragged = [0, 3, 4, *range(35_000, 36_000, 3), 79_999]
    for number in ragged:
        lines[number] += ",extra"
    lines[2:2] = ["", ",,,", ",", ""]
    rows = saved(tmp_path, "rows.csv", "Title\n\nsku,id,price,when\n" + "\n".join(lines))
    served = predict(echo, rows, "--rejects", tmp_path / "bad.jsonl")
    assert served["row_index"].to_pylist() == served["id"].to_pylist() == sorted(set(range(80_000)) - set(ragged))
    assert [json.loads(line)["row"] - 1 for line in (tmp_path / "bad.jsonl").read_text().splitlines()] == ragged


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.jsonl"])
def test_written_text_reads_back(echo, tmp_path, name):
    cli("predict", echo, saved(tmp_path, "in.csv", CLEAN), "-o", tmp_path / name).passes()
    assert_same(predict(echo, tmp_path / name), TYPED)


def test_raw_criteo_at_a_url_to_npy(criteo, tmp_path):
    def cell(name, value):
        return "" if value is None else f"{value % 2**32:08x}" if name[0] == "C" else str(value)

    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    rows = CRITEO_ROWS.cast(pa.schema(dict.fromkeys(CRITEO_ROWS.column_names, pa.int32()))).to_pylist()
    for day, part in enumerate((rows[:60], rows[60:])):
        fsspec.filesystem("memory").pipe(
            f"/raw/day_{day}",
            "".join("\t".join(cell(name, row[name]) for name in names) + "\n" for row in part).encode(),
        )
    cli("predict", criteo, "memory://raw/day_*", "--criteo", "-o", tmp_path / "scores.npy").passes()
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), SCORES, atol=1e-5)


def test_standard_input_is_answered_line_by_line(criteo):
    with subprocess.Popen(
        [*COMMAND, "predict", criteo, "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        for row, expected in zip(CRITEO_ROWS[:2].to_pylist(), SCORES, strict=False):
            print(json.dumps(row), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["OUTPUT0"] == pytest.approx(expected, abs=1e-5)


def test_standard_input_is_read_as_a_file_is(echo, tmp_path, monkeypatch):
    text = '{"SKU": "007", "id": 1, "price": 1.5, "when": "01/02/2024"}\n'
    text += '{"SKU": "a", "id": 2, "price": null, "when": "03/04/2024"}\n'
    flags = "--date-format", "%d/%m/%Y"
    monkeypatch.setattr("sys.stdin", io.StringIO(text))
    answers = cli("predict", echo, "-", *flags).passes().out
    assert answers == cli("predict", echo, saved(tmp_path, "rows.jsonl", text), *flags).passes().out
    assert json.loads(answers.splitlines()[1]) | {"when": None} == {"sku": "a", "id": 2, "price": None, "when": None}


def test_no_row_is_set_aside_where_its_neighbours_read_it(tmp_path):
    case = CASES / "workflows/23.08-lag-dropna"
    repository = build(tmp_path, {"name": "w", "workflow": {"path": str(case / "workflow")}})
    try_predict(repository, case / "input.parquet", "--rejects", tmp_path / "bad.jsonl").fails(2, "affect each other")


def test_no_output_appears_if_the_rejects_cannot_be_listed(echo, tmp_path):
    rows = saved(tmp_path, "rows.csv", CLEAN)
    cli("predict", echo, rows, "-o", tmp_path / "out.csv", "--rejects", rows / "bad.jsonl").fails(1, "rows.csv")
    assert list(tmp_path.iterdir()) == [rows]


def test_rejected_rows_are_listed_and_the_rest_keep_their_place(tmp_path):
    spec = {
        "name": "m",
        "model": {
            "framework": "hugectr",
            "path": str(CASES / "hugectr/ncf/model"),
            "dense": ["d"],
            "sparse": ["u", "i"],
            "slot_size_array": [300, 180],
        },
    }
    repository, rows = (
        build(tmp_path, spec),
        saved(tmp_path, "rows.csv", "d,u,i\n0,1,2\n0,x,2\n0,3,4\n0,5,999\n0,6,7\n"),
    )
    served = predict(repository, rows, "--rejects", tmp_path / "bad.jsonl")
    assert served["row_index"].to_pylist() == [0, 2, 4]
    assert_same(served, predict(repository, pa.table({"d": [0] * 3, "u": [1, 3, 6], "i": [2, 4, 7]})))
    bad = [json.loads(line) for line in (tmp_path / "bad.jsonl").read_text().splitlines()]
    assert [(one["row"], one["column"]) for one in bad] == [(2, "u"), (4, None)]
    try_predict(repository, saved(tmp_path, "rows.csv", "d,u,i\n0,1,2\n0,5,999\n")).fails(
        1, "rows.csv, row 2", "i must be from 0 to 179"
    )


@pytest.mark.parametrize("kind", ["ranking", "groups", "lag", "sessions"])
@pytest.mark.ci_cases(2)
def test_parts_and_files_change_nothing(tmp_path, monkeypatch, sessions, kind):
    rows, top_k = (
        CRITEO_ROWS,
        {"k": 7, "over": "rows", **({"group": "C2"} if kind == "groups" else {})},
    )
    spec = criteo_spec(top_k=top_k)
    if kind == "lag":
        case = CASES / "workflows/23.08-lag-dropna"
        rows, spec = pq.read_table(case / "input.parquet"), {"name": "w", "workflow": {"path": str(case / "workflow")}}
    if kind == "sessions":
        rows = pq.read_table(SESSIONS / "rows.parquet")
        rows = rows.take(np.random.default_rng(0).permutation(len(rows)))
    expected = gen_ensemble.load(sessions if kind == "sessions" else build(tmp_path, spec)).predict(rows)
    repository = sessions if kind == "sessions" else build(tmp_path, spec | {"serving": {"max_rows": 16}})
    (tmp_path / "in").mkdir()
    for number, start in enumerate(range(0, len(rows), 45), 9):
        pq.write_table(rows[start : start + 45], tmp_path / f"in/part.{number}.parquet")
    monkeypatch.setattr(formats, "ROWS", 20)
    assert_same(predict(repository, tmp_path / "in"), expected, tolerance=1e-5)


@pytest.fixture(scope="module")
def large(tmp_path_factory, criteo):
    path = tmp_path_factory.mktemp("large") / "rows.parquet"
    order = np.random.default_rng(0).integers(0, 100, 300_000)
    pq.write_table(CRITEO_ROWS.take(order), path)
    return path, SCORES[order]


def scores_of(repository, path, *flags):
    return predict(repository, path, *flags)["OUTPUT0"].to_numpy()


def wait_for_a_part(folder):
    deadline = time.monotonic() + 60
    while not list(folder.glob(".*.parts/0.arrow")):
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("workers", [1, 2])
def test_workers(criteo, large, workers):
    np.testing.assert_allclose(scores_of(criteo, large[0], "--workers", workers), large[1], atol=1e-5)


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """A repository that only preprocesses, rows for it, and the file that NVTabular makes of them."""
    folder, rng = tmp_path_factory.mktemp("encoded"), np.random.default_rng(0)
    rows = pd.DataFrame({"user": rng.integers(0, 40_000, 100_000), "site": rng.integers(0, 20, 100_000)})
    workflow = nvt.Workflow(["user", "site"] >> nvt.ops.Categorify(out_path=str(folder / "fitting")))
    workflow.fit_transform(nvt.Dataset(rows, cpu=True)).to_ddf().compute().to_parquet(folder / "theirs.parquet")
    workflow.save(str(folder / "workflow"))
    rows.to_parquet(folder / "rows.parquet")
    repository = build(folder, {"name": "encoded", "workflow": {"path": "workflow"}})
    return repository, folder / "rows.parquet", folder / "theirs.parquet"


@pytest.mark.graph
def test_preprocessing_in_bulk_leaves_the_limit_for_clients(encoded, monkeypatch):
    repository, rows, theirs = encoded
    sizes, call = [], Ensemble.__call__
    monkeypatch.setattr(Ensemble, "__call__", lambda self, sent: sizes.append(len(sent["user"])) or call(self, sent))
    assert_same(predict(repository, pq.read_table(rows)), pq.read_table(theirs))
    assert max(sizes) == 32_768
    served, ids = gen_ensemble.load(repository).ensemble, np.zeros((1025, 1), np.int64)
    assert len(served({"user": ids[1:], "site": ids[1:]})["user__out"]) == 1024
    with pytest.raises(Refused, match="at most 1024 rows"):
        served({"user": ids, "site": ids})


def test_parquet_is_no_larger_than_nvtabulars(encoded, tmp_path):
    repository, rows, theirs = encoded
    cli("predict", repository, rows, "-o", tmp_path / "out.parquet").passes()
    assert (tmp_path / "out.parquet").stat().st_size <= theirs.stat().st_size


def test_text_is_scored_by_processes_in_order(echo, tmp_path, monkeypatch):
    rows = TYPED.take(np.arange(30_000) % 2).set_column(1, "id", pa.array(range(30_000)))
    monkeypatch.setattr(formats, "ROWS", 3000)
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    assert_same(predict(echo, rows[:10], "--workers", 2), rows[:10])
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime == before
    assert_same(predict(echo, rows, "--workers", 2), rows)
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime > before


def test_a_killed_run_leaves_no_output_and_resumes(criteo, large, tmp_path):
    arguments = ["predict", criteo, large[0], "-o", tmp_path / "out.parquet"]
    with subprocess.Popen([*COMMAND, *arguments]) as process:
        wait_for_a_part(tmp_path)
        process.send_signal(signal.SIGSTOP)
        second = cli(*arguments)
        process.kill()
    second.fails(1, "another run is writing here")
    assert [path.name for path in tmp_path.iterdir()] == [".out.parquet.parts"]
    assert "came from an earlier run" in cli(*arguments).passes().err
    assert [path.name for path in tmp_path.iterdir()] == ["out.parquet"]
    np.testing.assert_allclose(pq.read_table(tmp_path / "out.parquet")["OUTPUT0"], large[1], atol=1e-5)


@pytest.mark.thorough
def test_a_dask_cluster_that_loses_a_worker(criteo, large, tmp_path):
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        victim = next(iter(client.run(os.getpid).values()))
        command = [
            *COMMAND,
            "predict",
            criteo,
            large[0],
            "-o",
            tmp_path / "out.parquet",
            "--scheduler",
            cluster.scheduler_address,
        ]
        with subprocess.Popen(command) as process:
            wait_for_a_part(tmp_path)
            assert process.poll() is None
            os.kill(victim, signal.SIGKILL)
    assert process.returncode == 0
    np.testing.assert_allclose(pq.read_table(tmp_path / "out.parquet")["OUTPUT0"], large[1], atol=1e-5)


def test_a_real_triton_over_each_protocol(criteo, large, monkeypatch):
    with Server(criteo) as server:
        for url in (server.http, f"grpc://{server.grpc}"):
            np.testing.assert_allclose(scores_of(criteo, large[0], "--url", url), large[1], atol=1e-5)
        command = [*COMMAND, "-q", "predict", criteo, CRITEO / "input.parquet", "--url", url]
        assert subprocess.run(command, capture_output=True, check=True).stderr == b""
        monkeypatch.setitem(remote._LIMITS, "triton", 8000)
        np.testing.assert_allclose(
            scores_of(criteo, CRITEO / "input.parquet", "--url", f"http://{server.http}/"), SCORES, atol=1e-5
        )
    try_predict(criteo, CRITEO_ROWS, "--url", server.http).fails(1, "after 5 tries")


def test_a_vertex_endpoint_gets_requests_within_its_limits(tmp_path):
    case = CRITEO / "workflow"
    spec = {"name": "w", "workflow": {"path": str(case)}, "inputs": {"*": {"dtype": "int32"}}}
    repository = build(tmp_path, spec | {"serving": {"max_rows": 16_384}})
    # A request of 8,192 rows fits, but not its answer, whose ids are twice as wide.
    rows = CRITEO_ROWS.take(np.arange(17_000) % 100)
    with Server(repository) as server, FakeEndpoint(f"http://{server.http}/v2/models/w_ens/infer") as endpoint:
        url = f"{endpoint.url}/v1/{endpoint.NAME}"
        endpoint.faults = [failure(429, "Quota exceeded."), None]
        assert_same(predict(repository, rows, "--url", url), predict(repository, rows))
        assert endpoint.statuses == [429, None, 500, 400, 200, 200, 200, 200, 200]
        endpoint.faults = [failure(403, "Permission denied.")]
        try_predict(repository, rows, "--url", url).fails(1, "HTTP 403 Permission denied.", "roles/aiplatform.user")
    assert endpoint.authorizations == {None}


def evaluate(*arguments):
    result = cli("evaluate", *arguments, "--json")
    assert result.out, result.err
    return result.status, json.loads(result.out)


@pytest.mark.parametrize("top_k", [None, {"k": 10, "over": "rows"}])
def test_click_metrics_equal_scikit_learns(tmp_path, top_k):
    example = ROOT / "examples/criteo"
    repository, rows = build(tmp_path, criteo_spec(example, top_k=top_k)), example / "rows.parquet"
    labels, scores = pq.read_table(rows)["label"].to_numpy(), np.load(example / "expected_scores.npy")
    expected = {"auc": metrics.roc_auc_score(labels, scores), "log_loss": metrics.log_loss(labels, scores)}
    status, report = evaluate(repository, rows, "--threshold", "auc=0.6", "--threshold", "log_loss=0.01")
    assert report["metrics"] == pytest.approx(expected, abs=1e-5)
    assert (status, report["failed"], report["counts"]["scored"]) == (1, ["log_loss"], 200)


def test_click_metrics_of_many_parts_with_tied_scores(criteo, tmp_path):
    rng = np.random.default_rng(0)
    order = rng.integers(0, 100, 70_000)
    labels, known = rng.random(len(order)) < SCORES[order], rng.random(len(order)) < 0.99
    rows = CRITEO_ROWS.take(order).append_column("click", pa.array(labels, mask=~known))
    pq.write_table(rows, tmp_path / "rows.parquet")
    _, report = evaluate(criteo, tmp_path / "rows.parquet", "--label", "click")
    # The served scores, since a row's last bit depends on its place in a request, and so do the ties.
    pairs = labels[known], scores_of(criteo, tmp_path / "rows.parquet")[known].astype(float)
    clipped = pairs[1].clip(2.0**-23, 1 - 2.0**-23)  # as scikit-learn clips float32
    expected = {"auc": metrics.roc_auc_score(*pairs), "log_loss": metrics.log_loss(pairs[0], clipped)}
    assert report["metrics"] == pytest.approx(expected, abs=1e-12)
    assert (report["counts"]["unlabelled"], report["counts"]["dropped_rows"]) == ((~known).sum(), 0)
    pq.write_table(rows[:0], tmp_path / "rows.parquet")
    cli("evaluate", criteo, tmp_path / "rows.parquet", "--label", "click").fails(1, "both 0 and 1")


def test_next_item_metrics_of_sessions_that_are_lists(tmp_path):
    rng, items = np.random.default_rng(0), np.array([f"sku{number}" for number in range(12)])
    visits = [rng.integers(0, 12, size) for size in rng.integers(1, 6, 200)]
    frame = pd.DataFrame({"item": [list(items[visit]) for visit in visits]})
    workflow = fit(tmp_path, ["item"] >> nvt.ops.Categorify(), frame)
    ids = workflow.transform(nvt.Dataset(frame, cpu=True)).to_ddf().compute()["item"]
    # A session's scores are the sum of a row of weights for each of its items.
    weights = rng.random((15, 15), np.float32) * (np.arange(15) > 2)[:, None]
    model = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(weights), mode="sum")
    torch.jit.trace(model, torch.ones(2, 5, dtype=torch.int64)).save(tmp_path / "model.pt")
    spec = {
        "name": "m",
        "workflow": {"path": "workflow"},
        "model": {"framework": "pytorch", "path": "model.pt", "inputs": {"input": {"column": "item", "pad": 5}}},
        "top_k": {"k": 4, "over": "catalog", "item": "item"},
    }
    frame.to_parquet(tmp_path / "sessions.parquet")
    _, report = evaluate(build(tmp_path, spec), tmp_path / "sessions.parquet")
    scores = np.array([weights[one[:-1]].sum(0)[3:] for one in ids if len(one) > 1])
    targets = np.array([one[-1] - 3 for one in ids if len(one) > 1])
    assert report["metrics"]["recall@4"] == pytest.approx(metrics.top_k_accuracy_score(targets, scores, k=4))
    assert report["metrics"]["ndcg@4"] == pytest.approx(metrics.ndcg_score(np.eye(12)[targets], scores, k=4))
    assert report["counts"]["too_short"] == len(ids) - len(targets)


def test_next_item_metrics_hold_out_each_last_event(sessions, tmp_path):
    events = pd.read_parquet(SESSIONS / "rows.parquet").sort_values("timestamp", kind="stable")
    last = events.drop_duplicates("session_id", keep="last").index
    events.loc[last[:2], "item_id"] = "never seen"
    served = gen_ensemble.load(sessions).predict(events.drop(last)).to_pandas().set_index("session_id")["item_ids"]
    hits = np.array([served[row.session_id][:3] == row.item_id for row in events.loc[last].itertuples()])
    lone = pd.DataFrame({"session_id": pd.array([-1, None, None]), "timestamp": 0, "item_id": "x"})
    pd.concat([events, lone]).sample(frac=1, random_state=0).to_parquet(tmp_path / "events.parquet")
    status, report = evaluate(sessions, tmp_path / "events.parquet", "--k", 3, "--threshold", "recall=0.1")
    ranked = np.tile([3, 2, 1], (len(hits), 1))
    expected = {
        "recall@3": hits.any(1).mean(),
        "ndcg@3": metrics.ndcg_score(hits, ranked),
        "mrr@3": (hits / [1, 2, 3]).sum(1).mean(),
    }
    assert (status, report["metrics"]) == (0, pytest.approx(expected))
    assert [report["counts"][name] for name in ("too_short", "unknown_targets", "dropped_rows")] == [1, 2, 2]


def test_a_rejected_session_is_a_miss(sessions, tmp_path):
    events = pd.read_parquet(SESSIONS / "rows.parquet")
    endless = pd.DataFrame({"session_id": -1, "timestamp": range(100), "item_id": events["item_id"][0]})
    pd.concat([events, endless]).to_parquet(tmp_path / "events.parquet")
    cli("evaluate", sessions, tmp_path / "events.parquet").fails(1, "--rejects")
    _, whole = evaluate(sessions, SESSIONS / "rows.parquet")
    _, report = evaluate(sessions, tmp_path / "events.parquet", "--rejects", tmp_path / "bad.jsonl")
    count = whole["counts"]["sessions"]
    assert report["metrics"] == pytest.approx(
        {name: one * count / (count + 1) for name, one in whole["metrics"].items()}
    )
    assert report["counts"]["rejected_rows"] == len((tmp_path / "bad.jsonl").read_text().splitlines()) == 99


def test_next_item_metrics_against_a_column_of_targets(sessions, tmp_path):
    events = pd.read_parquet(SESSIONS / "rows.parquet")
    served = gen_ensemble.load(sessions).predict(events).to_pandas().set_index("session_id")["item_ids"]
    # Every session's target is its second recommendation, but one's is unknown and one has none.
    targets = served.map(lambda items: items[1])
    targets.iloc[:2] = ["never seen", None]
    events.assign(target=events["session_id"].map(targets)).to_csv(tmp_path / "events.csv")
    _, report = evaluate(sessions, tmp_path / "events.csv", "--label", "target")
    share = (len(served) - 2) / (len(served) - 1)
    assert report["metrics"] == pytest.approx({"recall@5": share, "ndcg@5": share / np.log2(3), "mrr@5": share / 2})
    assert [report["counts"][name] for name in ("unlabelled", "unknown_targets")] == [1, 1]
    cli("evaluate", sessions, tmp_path / "events.csv", "--label", "other").fails(1, "lacks the column other")


def test_a_session_that_spans_parts_is_rejected_whole_and_missed_once(sessions, tmp_path, monkeypatch):
    events = pd.read_parquet(SESSIONS / "rows.parquet")
    endless = pd.DataFrame({"session_id": -1, "timestamp": range(1003), "item_id": events["item_id"][0]})
    pd.concat([events, endless]).sample(frac=1, random_state=0).to_parquet(path := tmp_path / "events.parquet")
    monkeypatch.setattr(formats, "ROWS", 50)
    flags = "--rejects", tmp_path / "bad.jsonl"
    assert_same(predict(sessions, path, *flags), gen_ensemble.load(sessions).predict(events), tolerance=1e-5)
    assert len((tmp_path / "bad.jsonl").read_text().splitlines()) == 1003
    counts = evaluate(sessions, path, *flags)[1]["counts"]
    assert (counts["sessions"], counts["rejected_rows"]) == (events["session_id"].nunique() + 1, 1002)


def test_an_overlong_session_is_refused_before_the_rest_is_read(sessions, tmp_path):
    (folder := tmp_path / "in").mkdir()
    pd.DataFrame({"session_id": 7, "timestamp": range(100_000), "item_id": "a"}).to_parquet(folder / "1.parquet")
    saved(folder, "2.parquet", "unreadable")
    try_predict(sessions, folder).fails(1, "1.parquet, row 1", "session_id 7 has more rows than the 64")


def test_a_models_crash_is_not_blamed_on_the_data(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(500, 1), torch.nn.Sigmoid())
    torch.jit.script(model).save(tmp_path / "model.pt")
    inputs = {"input": {"dtype": "int64", "shape": [-1]}}
    repository = build(tmp_path, {"name": "m", "model": {"framework": "pytorch", "path": "model.pt", "inputs": inputs}})
    rows = saved(tmp_path, "rows.csv", "input,label\n900,0\n901,1\n")
    for flags in ([], ["--rejects", tmp_path / "bad.jsonl"]):
        said = cli("evaluate", repository, rows, *flags).fails(1, "error: the model m failed", "out of range").err
        assert "Mend it" not in said
        assert "both 0 and 1" not in said


def test_labels_may_be_true_and_false(criteo, tmp_path):
    labels = np.arange(len(SCORES)) % 3 == 0
    CRITEO_ROWS.to_pandas().assign(label=labels).to_csv(tmp_path / "rows.csv")
    _, report = evaluate(criteo, tmp_path / "rows.csv")
    assert report["metrics"]["log_loss"] == pytest.approx(metrics.log_loss(labels, SCORES), abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--threshold", "recall<=0.1"], "only a worse model"),
        (["--threshold", "recall=0.99", "--threshold", "recall=0.01"], "two thresholds"),
        (["--score", "any"], "does not apply"),
    ],
)
def test_a_gate_ignores_no_option(sessions, flags, phrase):
    cli("evaluate", sessions, SESSIONS / "rows.parquet", *flags).fails(2, phrase)


def test_one_empty_list_does_not_leak_the_other_sessions_last_events():
    events = np.array([2, 3, 2])
    trimmed = _without_last(pa.chunked_array([[[1, 2], [3, 4, 5], []]]), events, "category")
    assert trimmed.to_pylist() == [[1], [3, 4], []]
    with pytest.raises(gen_ensemble.errors.Error, match="category"):
        _without_last(pa.chunked_array([[[1, 2], [3, 4, 5], [6]]]), events, "category")
