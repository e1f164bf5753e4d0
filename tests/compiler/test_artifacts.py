"""Damaged, incomplete and hostile artifacts."""

import json
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support import CRITEO, build, contents, copy_case, criteo_spec, predict, try_build

EXPECTED = np.load(CRITEO / "expected_scores.npy")
VOCABULARIES = [pq.read_table(CRITEO / f"workflow/categories/unique.C{n}.parquet") for n in range(1, 27)]
SIZES = [len(table) for table in VOCABULARIES]
NEEDED = [
    "workflow/workflow.pkl",
    "workflow/metadata.json",
    "workflow/categories/unique.C3.parquet",
    "model/deepfm.json",
    "model/deepfm_dense_0.model",
    "model/deepfm0_sparse_0.model/key",
    "model/deepfm0_sparse_0.model/emb_vector",
]


@pytest.fixture
def case(tmp_path):
    return copy_case(CRITEO, tmp_path)


def with_sizes(case, sizes):
    spec = criteo_spec(case)
    spec["model"]["slot_size_array"] = sizes
    return spec


@pytest.mark.slow
@pytest.mark.parametrize("name", NEEDED)
@pytest.mark.parametrize("runtime", ["onnx", "native"])
@pytest.mark.ci_cases(7)
def test_a_truncated_or_missing_file_is_named_and_the_output_stays(tmp_path, case, name, runtime):
    spec, path = criteo_spec(case, runtime), case / name
    before = contents(build(tmp_path, spec).parent)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 16 * 8])
    try_build(tmp_path, spec).fails(1, path.name)
    path.unlink()
    try_build(tmp_path, spec).fails(1, "_dense_" if "_dense_" in name else path.name)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("sizes", "phrase"),
    [
        ([2] * 26, "contradicts"),
        ([1000] * 26, "contradicts"),
        (SIZES[::-1], "contradicts"),
        ([size + 1 for size in SIZES], "contradicts"),
        ("none", "contradicts"),
        (SIZES[1:], "25 sizes are given for 26 slots"),
        (None, "this key is required"),
    ],
)
def test_slot_sizes_are_checked_against_the_stored_keys(tmp_path, case, sizes, phrase):
    try_build(tmp_path, with_sizes(case, sizes)).fails(2, "model.slot_size_array", phrase)


def test_the_training_list_is_accepted(tmp_path, case):
    results = predict(build(tmp_path, with_sizes(case, SIZES)), CRITEO / "input.parquet")
    np.testing.assert_allclose(results["OUTPUT0"], EXPECTED, atol=1e-5)


def test_the_newest_complete_snapshot_is_served(tmp_path, case):
    model = case / "model"
    dense = (model / "deepfm_dense_0.model").read_bytes()
    shutil.copytree(model / "deepfm0_sparse_0.model", model / "deepfm0_sparse_900.model")
    (model / "deepfm0_sparse_0.model").rename(model / "deepfm0_sparse_1000.model")
    for iteration in (0, 900, 1000, 1100):
        (model / f"deepfm_dense_{iteration}.model").write_bytes(dense if iteration == 1000 else bytes(len(dense)))
    assert "Snapshot 1100 lacks" in try_build(tmp_path, criteo_spec(case)).passes().err
    results = predict(tmp_path / "out/model_repository", CRITEO / "input.parquet")
    np.testing.assert_allclose(results["OUTPUT0"], EXPECTED, atol=1e-5)

    chosen = predict(build(tmp_path, criteo_spec(case), "--set", "model.snapshot=900"), CRITEO / "input.parquet")
    assert np.abs(chosen["OUTPUT0"].to_numpy() - EXPECTED).max() > 0.1
    try_build(tmp_path, criteo_spec(case), "--set", "model.snapshot=1100").fails(1, "deepfm0_sparse_1100")
    try_build(tmp_path, criteo_spec(case), "--set", "model.snapshot=5").fails(2, "1100, 1000, 900, 0")


def test_an_unknown_layer_is_named(tmp_path, case):
    path = case / "model/deepfm.json"
    graph = json.loads(path.read_text())
    graph["layers"][12]["type"] = "GRU"
    path.write_text(json.dumps(graph))
    try_build(tmp_path, criteo_spec(case)).fails(1, "GRU layers are not supported", "relu1")


def test_a_marker_that_is_a_known_key_is_refused(tmp_path):
    key = int(VOCABULARIES[0]["C1"][1].as_py())
    try_build(tmp_path, criteo_spec(inputs={"C1": {"null_value": key}})).fails(2, "also a known key")


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_nothing_in_the_pickle_is_executed(tmp_path, case, protocol):
    class WritesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    (case / "workflow/workflow.pkl").write_bytes(pickle.dumps(WritesFile(), protocol))
    try_build(tmp_path, criteo_spec(case)).fails(1, "not a saved NVTabular workflow")
    assert not (tmp_path / "written").exists()


def test_no_stored_path_leads_out_of_the_folder(tmp_path, case):
    path = case / "workflow/workflow.pkl"
    shutil.copy(case / "workflow/categories/unique.C1.parquet", case / "the.outside.C1_xx.parquet")
    inside, outside = b"categories/unique.C1.parquet", b"../the.outside.C1_xx.parquet"
    path.write_bytes(path.read_bytes().replace(inside, outside))
    try_build(tmp_path, criteo_spec(case)).fails(1, "workflow/categories/the.outside.C1_xx.parquet", "missing")
    (case / "workflow/categories/the.outside.C1_xx.parquet").symlink_to(case / "the.outside.C1_xx.parquet")
    try_build(tmp_path, criteo_spec(case)).fails(1, "outside its folder")
