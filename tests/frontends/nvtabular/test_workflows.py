"""Saved workflows of several NVTabular releases, against what that release computed."""

import json
import shutil
import struct

import mmh3
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from tritonclient.utils import InferenceServerException

from gen_ensemble.runtime.server import Server, native_backends
from tests.support import CASES, build, copy_case, infer, predict, try_build, try_predict
from tests.support.fitting import nvt, transform
from tests.support.parity import assert_same, request_tensors, through_triton

pytestmark = pytest.mark.graph
WORKFLOWS = CASES / "workflows"
USER_CODE = ("23.08-custom-operator", "23.08-movielens", "23.08-t4r-end-to-end", "23.08-t4r-getting-started")
NAMES = sorted(path.name for path in WORKFLOWS.iterdir() if path.name not in USER_CODE)
ROW_WISE = [name for name in NAMES if name not in ("23.04-t4r-padded", "23.08-lag-dropna")]


def spec_for(name, folder=WORKFLOWS, serving=None, **workflow):
    workflow = {"path": str(folder / name / "workflow"), "hash": "murmur3", **workflow}
    return {"name": name, "workflow": workflow, "serving": serving or {}}


def rows_of(name, file="input"):
    return pq.read_table(WORKFLOWS / name / f"{file}.parquet")


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    return {name: build(tmp_path_factory.mktemp("case"), spec_for(name)) for name in NAMES}


@pytest.fixture(scope="module")
def server(repositories, tmp_path_factory):
    merged = tmp_path_factory.mktemp("merged")
    for repository in repositories.values():
        shutil.copytree(repository, merged, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.json"))
    with Server(merged) as running:
        yield running


@pytest.mark.parametrize("name", NAMES)
def test_predict_gives_what_nvtabular_did(repositories, name):
    case, expected = json.loads((WORKFLOWS / name / "case.json").read_text()), rows_of(name, "expected")
    # The lag case is sent as one request, so it has an answer. The others here hash or fold by row position.
    no_answer = [] if "lag" in name else case["batch_dependent_columns"]
    served = predict(repositories[name], rows_of(name))
    assert set(served.column_names) - {"row_index"} == set(expected.column_names)
    assert_same(served, expected, set(expected.column_names) - {*no_answer, "first4_padded"})
    differences = json.loads((repositories[name] / "manifest.json").read_text())["differences"]
    assert set(no_answer) <= set(differences)


@pytest.mark.parametrize("name", NAMES)
def test_splitting_the_rows_changes_nothing(repositories, tmp_path, name):
    whole = predict(repositories[name], rows_of(name))
    assert_same(predict(build(tmp_path, spec_for(name, serving={"max_rows": 37})), rows_of(name)), whole, tolerance=0)


def hostile(rows):
    """Valid requests at the edges."""
    yield rows[:0]
    yield rows[:1]
    yield pa.table({one.name: pa.nulls(3, one.type) for one in rows.schema})
    texts = pa.array(["", "é" * 200_000, "𝕏\n\t'\""])
    yield pa.table({name: texts if rows[name].type == pa.string() else rows[name][:3] for name in rows.column_names})


def comparable(name):
    """The columns that depend on nothing but their row, in NVTabular too."""
    varying = json.loads((WORKFLOWS / name / "case.json").read_text())["batch_dependent_columns"]
    return set(rows_of(name, "expected").column_names) - {*varying, "first4_padded"}


@pytest.mark.parametrize("name", NAMES)
def test_no_rows_and_a_row_alone_give_what_nvtabular_did(repositories, name):
    rows, expected = rows_of(name), rows_of(name, "expected")
    assert_same(predict(repositories[name], rows[:0]), expected[:0])
    if name == "23.04-t4r-padded":  # a session is its unit
        session = pc.field("session_id") == expected["session_id"][0]
        assert_same(predict(repositories[name], rows.filter(session)), expected[:1])
    elif name in ROW_WISE:
        first_nulls = {pc.index(column.is_null(nan_is_null=True), True).as_py() for column in rows.columns} - {-1}
        for row in sorted({0, *first_nulls})[:4]:
            assert_same(predict(repositories[name], rows[row : row + 1]), expected[row : row + 1], comparable(name))


@pytest.mark.parametrize("name", [name for name in ROW_WISE if name.startswith("23.08")])
def test_nulls_and_odd_texts_give_what_nvtabular_does(repositories, name):
    rows, workflow = rows_of(name), nvt.Workflow.load(str(WORKFLOWS / name / "workflow"))
    *_, nulls, texts = hostile(rows)
    # NVTabular fails on a null among integers and on a null list, which is served as an empty one.
    sent = {one.name: rows[one.name][:3] for one in rows.schema if pa.types.is_integer(one.type)}
    sent |= {one.name: pa.array([[]] * 3, one.type) for one in rows.schema if pa.types.is_list(one.type)}
    for edge in (texts, pa.table({column: sent.get(column, nulls[column]) for column in rows.column_names})):
        # It also fails on a column with no value at all, so ordinary rows follow.
        expected = transform(workflow, pa.concat_tables([edge, rows[:20]]).to_pandas())[:3]
        assert_same(predict(repositories[name], edge), expected, comparable(name))


def test_a_null_integer_gets_nvtabulars_null_id(repositories):
    name = "23.08-criteo"
    served = predict(repositories[name], list(hostile(rows_of(name)))[2])
    assert {served[f"C{n}"][0].as_py() for n in range(1, 27)} == {nvt.ops.categorify.NULL_OFFSET}


@pytest.mark.server
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.ci_cases(10)
def test_triton_gives_what_predict_does(repositories, server, name):
    for rows in [*hostile(rows_of(name)), rows_of(name)]:
        if name == "23.08-select-reduce" and len(rows) and rows["clicks"].null_count:
            refusal = "would be null, which its type, int8, cannot express"
            try_predict(repositories[name], rows).fails(1, refusal)
            with pytest.raises(InferenceServerException, match=refusal):
                through_triton(server, repositories[name], rows)
        else:
            served = through_triton(server, repositories[name], rows)
            assert_same(served, predict(repositories[name], rows), tolerance=0)


@pytest.mark.server
@pytest.mark.parametrize(
    "offsets", [[], [1, 2, 4], [0, 3, 2], [0, 2, 3], [0, 2, 5], [0, -1, 4], [0, 2**31 - 1, 4], [0, 4], [0, 1, 2, 4]]
)
def test_bad_offsets_fail_by_name(repositories, server, offsets):
    name = "23.08-categorify-keys"
    tensors = request_tensors(repositories[name], rows_of(name)[:2])
    tensors["hist__values"] = np.arange(4)
    with pytest.raises(InferenceServerException, match="hist__offsets must"):
        infer(server.http, f"{name}_ens", tensors | {"hist__offsets": np.array(offsets, np.int32)})
    good = infer(server.http, f"{name}_ens", tensors | {"hist__offsets": np.array([0, 0, 4], np.int32)})
    assert good["hist__out__offsets"].tolist() == [0, 0, 4]


@pytest.mark.server
@pytest.mark.parametrize(("text", "phrase"), [(b"\xff", "UTF-8"), (b"a\0b", "NUL")])
def test_text_that_triton_would_misread_is_refused(repositories, server, text, phrase):
    name = "23.08-categorify-keys"
    tensors = request_tensors(repositories[name], rows_of(name)[:1]) | {"city": np.array([[text]], object)}
    if any(backend.name == "onnxruntime" for backend in native_backends()):
        # Triton's own backend cuts the text short before any graph sees it, as the manual says.
        cut_short = tensors | {"city": np.array([[text.partition(b"\0")[0]]], object)}
        np.testing.assert_equal(*(infer(server.http, f"{name}_ens", sent) for sent in (tensors, cut_short)))
        return
    with pytest.raises(InferenceServerException, match=f"city must .*{phrase}"):
        infer(server.http, f"{name}_ens", tensors)


def hashes(column, legacy=False):
    pack = {pa.int32(): "<i", pa.int64(): "<q", pa.float64(): "<d"}.get(column.type)
    plain = [
        2**32 - 1 if value is None else mmh3.hash(struct.pack(pack, value) if pack else value, signed=False)
        for value in column.to_pylist()
    ]
    return (np.array(plain) + 0x9E3779B9 * legacy) % 2**32


@pytest.mark.parametrize("variant", ["murmur3", "murmur3-legacy"])
def test_hashes_are_murmur3_of_the_bytes(tmp_path, variant):
    name, legacy = "23.08-bucketize-hash", variant.endswith("legacy")
    repository = build(tmp_path, spec_for(name, hash=variant))
    sent = {one["name"]: one["type"] for one in json.loads((repository / "manifest.json").read_text())["inputs"]}
    rows, served = rows_of(name), predict(repository, rows_of(name))
    hashed = {key: hashes(rows[key].cast(sent[key]), legacy) for key in ("city", "item", "store", "dest", "prev")}
    for key in ("city", "item", "store"):
        assert served[key].to_pylist() == list(hashed[key] % 97)
    assert served["dest_X_prev"].to_pylist() == list((hashed["dest"] ^ hashed["prev"]) % 1000)


@pytest.mark.parametrize("release", ["23.04", "23.08"])
def test_known_keys_keep_their_ids_and_the_rest_are_hashed(repositories, release):
    name = f"{release}-categorify-buckets"
    rows, expected, served = rows_of(name), rows_of(name, "expected"), predict(repositories[name], rows_of(name))
    vocabulary = pq.read_table(WORKFLOWS / name / "workflow/categories/unique.city.parquet")["city"]
    settled = pc.or_(pc.is_in(rows["city"], vocabulary), rows["city"].is_null()).to_numpy()
    first_bucket = 2 if release == "23.08" else len(vocabulary)
    assert 0 < settled.sum() < len(rows)
    wanted = np.where(settled, expected["city"], first_bucket + hashes(rows["city"]) % 5)
    assert served["city"].to_pylist() == list(wanted)


def test_hashing_is_refused_until_named_unless_no_output_needs_it(tmp_path):
    spec = spec_for("23.08-bucketize-hash", hash=None)
    try_build(tmp_path, spec).fails(2, "workflow.hash", "HashBucket(city, item, store)", "row's position")
    repository = build(tmp_path, spec_for("23.08-bucketize-hash", hash=None, columns=["price"]))
    assert [one["name"] for one in json.loads((repository / "request.json").read_text())["inputs"]] == ["price"]


def test_padding_always_pads_and_the_build_says_so(tmp_path):
    name = "23.08-list-slice"
    assert "intended difference: ListSlice(hist)" in try_build(tmp_path, spec_for(name)).passes().err
    served = predict(tmp_path / "out/model_repository", rows_of(name))["first4_padded"].to_pylist()
    assert served == [[*ids, 0, 0, 0, 0][:4] for ids in rows_of(name, "expected")["first4_padded"].to_pylist()]


@pytest.mark.parametrize("max_rows", [37, 1024])
def test_dropped_rows_are_counted_and_the_rest_keep_their_identity(tmp_path, max_rows):
    name = "23.08-lag-dropna"
    rows, kept = rows_of(name), len(rows_of(name, "expected"))
    repository = build(tmp_path, spec_for(name, serving={"max_rows": max_rows}))
    assert f"{len(rows) - kept} dropped" in try_predict(repository, rows).passes().err
    served = predict(repository, rows)
    assert_same(served, rows.take(served["row_index"]), ["visitor", "ts", "city"])
    assert_same(predict(build(tmp_path, spec_for(name, drop_rows=False)), rows), rows, ["visitor", "ts", "city"])


def test_a_kept_column_has_each_groups_last_value(tmp_path):
    name = "23.04-t4r-padded"
    rows = rows_of(name).to_pandas()
    served = predict(build(tmp_path, spec_for(name) | {"keep": ["age_days"]}), rows_of(name))
    last = rows.sort_values("timestamp", kind="stable").drop_duplicates("session_id", keep="last")
    assert_same(served, pa.Table.from_pandas(last.sort_values("session_id")), ["session_id", "age_days"])


@pytest.mark.newest
def test_a_session_longer_than_a_request_is_named(tmp_path):
    repository = build(tmp_path, spec_for("23.04-t4r-padded", serving={"max_rows": 2}))
    try_predict(repository, rows_of("23.04-t4r-padded")).fails(1, "session_id", "serving.max_rows")


@pytest.mark.newest
@pytest.mark.parametrize(("name", "phrase"), [("vocabs", "workflowcategories/"), ("single-table", "`single_table`")])
def test_files_that_nvtabular_fails_to_save_are_explained(tmp_path, name, phrase):
    case = copy_case(WORKFLOWS / f"23.08-categorify-{name}", tmp_path)
    (case / "workflow/categories/unique.city.parquet").unlink()
    try_build(tmp_path, spec_for(case.name, tmp_path)).fails(1, "unique.city.parquet", phrase, "out_path")
