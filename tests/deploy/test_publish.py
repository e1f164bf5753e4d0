"""What publishing leaves in a folder or a bucket. test_publish_serving.py has the server's side."""

import json
import shutil
import threading
import time

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gen_ensemble
from gen_ensemble.deploy.releases import places
from gen_ensemble.deploy.releases.publish import Audience, publish
from gen_ensemble.errors import Error
from gen_ensemble.repository.manifest import read_manifest
from gen_ensemble.runtime.ensemble import Ensemble
from tests.support import CASES, CRITEO, build, cli, contents, criteo_spec, free_port, predict
from tests.support.fakes.storage import FakeStorage
from tests.support.nightly import ITEMS, train
from tests.support.releasing import BUCKET, damaged_archives


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    return [train(tmp_path_factory.mktemp("night"), night) for night in range(3)]


@pytest.fixture
def storage(monkeypatch):
    monkeypatch.setattr(places, "RENEWAL_SECONDS", 1.0)
    with FakeStorage() as fake:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", fake.url)
        yield fake


def scores(folder, entry="shop_ens"):
    return Ensemble(folder, entry, "/models")({"item": ITEMS[:, None]})["score"].ravel().tolist()


def fetched(storage, folder):
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in storage.objects.items():
        with fsspec.open(folder / name.removeprefix("bucket/models/"), "wb") as file:
            file.write(content)
    return folder


def kept(folder):
    (pipeline,) = json.loads(cli("releases", folder, "--json").passes().out)
    return {release["number"]: release["state"] for release in pipeline["releases"]}


def test_releases_past_keep_are_deleted_and_nothing_else(tmp_path, nights):
    (tmp_path / "theirs/1").mkdir(parents=True)
    (tmp_path / "theirs/1/model.onnx").write_bytes(b"theirs")
    (tmp_path / "notes.txt").write_text("mine")
    theirs = contents(tmp_path)
    for number, (repository, expected) in enumerate(nights, 1):
        assert f"release {number}," in cli("publish", repository, tmp_path, "--keep", 2).passes().out
        assert scores(tmp_path) == expected
    assert kept(tmp_path) == {3: "current", 2: "earlier"}
    assert theirs.items() <= contents(tmp_path).items()
    before = contents(tmp_path)
    cli("publish", nights[2][0], tmp_path, "--keep", 2).passes()
    assert contents(tmp_path) == before
    assert "release 2," in cli("rollback", tmp_path).passes().out
    assert scores(tmp_path) == nights[1][1]
    cli("rollback", tmp_path, "--to", 1).fails(1, "release 1 of shop_ens is not kept here", "are 2, 3")
    assert "release 4," in cli("publish", nights[0][0], tmp_path).passes().out


def test_a_rollback_is_safe_to_run_again_and_keeps_what_it_left(tmp_path, nights):
    cli("publish", nights[0][0], tmp_path).passes()
    cli("rollback", tmp_path).fails(1, "no release of shop_ens before release 1 is kept")
    for repository, _ in nights[1:]:
        cli("publish", repository, tmp_path).passes()
    cli("rollback", tmp_path).passes()
    before = contents(tmp_path)
    assert "already rolled back to release 2" in cli("rollback", tmp_path).passes().err
    assert contents(tmp_path) == before
    assert kept(tmp_path) == {3: "rolled back", 2: "current", 1: "earlier"}
    for number in (1, 1, 3):
        cli("rollback", tmp_path, "--to", number).passes()
        assert scores(tmp_path) == nights[number - 1][1]
    assert kept(tmp_path) == {3: "current", 2: "rolled back", 1: "earlier"}
    assert "release 1," in cli("rollback", tmp_path).passes().out
    listed = cli("releases", tmp_path, "--url", f"127.0.0.1:{free_port()}").passes().out
    assert "release 1    current" in listed
    assert "no answer" in listed


def test_a_damaged_release_is_not_rolled_back_to(tmp_path, nights):
    with damaged_archives():
        cli("publish", nights[0][0], tmp_path).passes()
    cli("publish", nights[1][0], tmp_path).passes()
    before = contents(tmp_path)
    cli("rollback", tmp_path).fails(1, "shop_ens.1.", "model.onnx is damaged")
    assert contents(tmp_path) == before


def test_a_polling_triton_gets_a_cycle_to_load_and_one_to_drain(tmp_path, nights, monkeypatch):
    def steps_and_switch():
        steps = [path.name[-10:] for path in tmp_path.glob("shop_nvt_*")]
        return sorted(builds.index(step) for step in steps), [night[1] for night in nights].index(scores(tmp_path))

    builds = [read_manifest(repository).build[:10] for repository, _ in nights]
    waits = []
    monkeypatch.delenv("GEN_ENSEMBLE_POLL_SECONDS")
    monkeypatch.setattr(time, "sleep", lambda seconds: waits.append((seconds, *steps_and_switch())))
    for repository, _ in nights:
        cli("publish", repository, tmp_path).passes()
    assert steps_and_switch() == ([1, 2], 2)
    cli("rollback", tmp_path).passes()
    cli("rollback", tmp_path, "--to", 1).passes()
    # The first publish and the first rollback have nothing to wait for.
    assert waits == [(17, [0, 1], 0), (17, [0, 1, 2], 1), (17, [0, 1, 2], 1)]
    assert steps_and_switch() == ([0, 1], 0)


def test_a_poll_does_not_walk_the_kept_releases(tmp_path, nights):
    walked = []
    for repository, _ in nights:
        cli("publish", repository, tmp_path).passes()
        walked.append(len(list(tmp_path.glob("*/**/*"))))
    assert walked[2] == walked[1]
    assert not list(tmp_path.glob("*/**/manifest.json"))


def test_pipelines_share_a_repository(tmp_path, nights):
    other, expected = train(tmp_path / "other", 1, name="mail")
    for repository in (nights[0][0], other, nights[2][0]):
        cli("publish", repository, tmp_path / "models", "--keep", 2).passes()
    cli("rollback", tmp_path / "models").fails(2, "several pipelines", "--name")
    cli("rollback", tmp_path / "models", "--name", "shop").passes()
    assert (scores(tmp_path / "models"), scores(tmp_path / "models", "mail_ens")) == (nights[0][1], expected)


def test_a_destination_stands_for_its_present_release(tmp_path, nights, storage, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, folder = pa.table({"item": ITEMS}), tmp_path / "staging"
    pq.write_table(rows, "rows.parquet")

    def predicted(location):
        cli("predict", location, "rows.parquet", "-o", "scores.parquet").passes()
        return pq.read_table("scores.parquet")["score"].to_pylist()

    for repository, _ in nights:
        cli("publish", repository, folder).passes()
    cli("rollback", folder).passes()
    cli("publish", folder, BUCKET).passes()
    before = contents(folder)
    assert predicted(folder) == predicted(BUCKET) == predicted(f"{BUCKET}/shop_ens") == nights[1][1]
    assert gen_ensemble.load(folder).predict(rows)["score"].to_pylist() == nights[1][1]
    assert f"@{folder}/shop_ens/2/request.json" in cli("inspect", folder).passes().out
    assert predicted(f"{folder}/shop_ens/1/repository") == predicted("staging/shop_ens/1") == nights[0][1]
    cli("check", folder).passes()
    cli("check", folder / "shop_ens/3").passes()
    cli("verify", folder).passes()
    cli("compare", BUCKET, folder, "rows.parquet", "--max-drift", 0).passes()
    cli("compare", BUCKET, nights[2][0], "rows.parquet", "--max-drift", 0).fails(1, "--max-drift")
    assert contents(folder) == before

    other, expected = train(tmp_path / "other", 0, name="mail")
    cli("publish", other, folder).passes()
    cli("predict", folder, "rows.parquet").fails(2, "several pipelines", "staging/mail_ens")
    assert (predicted("staging/mail_ens/"), predicted("staging/shop_ens")) == (expected, nights[1][1])


def test_a_build_that_differs_only_in_a_default_is_a_new_release(tmp_path):
    for default in (1, 2):
        inputs = {"a": {"dtype": "int64", "default": default}, "z": {"dtype": "int64"}}
        spec = {"name": "added", "inputs": inputs, "encoders": {"y": "a + z"}}
        cli("publish", build(tmp_path / f"build{default}", spec), tmp_path / "models").passes()
    assert gen_ensemble.load(tmp_path / "models").predict([{"z": 10}])["y"].to_pylist() == [12]


def test_a_breaking_change_needs_force(tmp_path, nights):
    renamed, _ = train(tmp_path / "renamed", 1, column="article")
    cli("publish", nights[0][0], tmp_path / "models").passes()
    before = contents(tmp_path / "models")
    cli("publish", renamed, tmp_path / "models").fails(1, "would break the clients", "article", "--force")
    assert contents(tmp_path / "models") == before
    cli("publish", renamed, tmp_path / "models", "--force").passes()


def test_what_cannot_be_served_is_not_published(tmp_path, nights):
    native = build(tmp_path / "native", criteo_spec(runtime="native"))
    cli("publish", native, tmp_path / "models").fails(1, "ps.json", "runtime: onnx")
    damaged = shutil.copytree(nights[0][0], tmp_path / "damaged")
    max(damaged.glob("*/*/*.onnx")).write_bytes(b"cut")
    cli("publish", damaged, tmp_path / "models").fails(1, "model.onnx")
    assert not (tmp_path / "models").exists()


def test_a_repository_of_the_first_format_is_published(tmp_path):
    shutil.unpack_archive(CASES / "format-1/repositories.tar.xz", tmp_path / "old")
    old = next(one for one in sorted((tmp_path / "old").iterdir()) if not (one / "ps.json").exists())
    cli("publish", old, tmp_path / "models").passes()
    (archive,) = (tmp_path / "models").glob("*_ens.1.*.tar")
    shutil.unpack_archive(archive, copy := tmp_path / "unpacked")
    assert contents(copy) == contents(old)
    served = predict(shutil.copytree(copy, tmp_path / "out/model_repository"), pq.read_table(CRITEO / "input.parquet"))
    np.testing.assert_allclose(served["OUTPUT0"], np.load(CRITEO / "expected_scores.npy"), atol=1e-5)


def test_a_second_publisher_is_turned_away(tmp_path, nights, storage):
    for location in (str(tmp_path), BUCKET):
        with places.open_place(location).locked(".shop_ens.lock"):
            cli("publish", nights[0][0], location).fails(1, "another publish or rollback")
    assert not (tmp_path / "shop_ens").exists()
    assert storage.objects == {}


def test_publishers_that_race_leave_one_whole_release(tmp_path, nights):
    won, lost, start = [], [], threading.Barrier(len(nights))

    def race(repository, expected):
        start.wait()
        try:
            won.append((publish(repository, str(tmp_path), Audience((), 1, 0), 3, False).number, expected))
        except Error as error:
            lost.append(str(error))

    racers = [threading.Thread(target=race, args=night) for night in nights]
    for one in racers:
        one.start()
    for one in racers:
        one.join()
    assert scores(tmp_path) == max(won)[1]
    assert len(won) + sum("another publish" in one for one in lost) == len(nights)


def test_a_bucket_holds_a_whole_release_after_each_write(tmp_path, nights, storage, monkeypatch):
    cli("publish", nights[0][0], BUCKET).passes()
    write, states = storage._write, []

    def recorded(key, content):
        answer = write(key, content)
        states.append({name: one for name, one in storage.objects.items() if not name.endswith(".lock")})
        return answer

    monkeypatch.setattr(storage, "_write", recorded)
    cli("publish", nights[1][0], BUCKET).passes()
    cli("publish", nights[2][0], BUCKET, "--keep", 1).passes()
    cli("publish", nights[0][0], BUCKET).passes()
    cli("rollback", BUCKET).passes()
    monkeypatch.undo()
    served = []
    for storage.objects in states:
        folder = fetched(storage, tmp_path / "models")
        served.append([expected for _, expected in nights].index(scores(folder)))
        # Triton would make up a config for a step that has none, and load what there is of it.
        for step in folder.glob("shop*_??????????"):
            assert (step / "config.pbtxt").read_bytes() == places.INCOMPLETE or list(step.glob("1/model.onnx"))
    assert [night for place, night in enumerate(served) if served[place - 1 : place] != [night]] == [0, 1, 2, 0, 2]


def test_a_publish_to_a_bucket_that_died_is_finished_by_the_next(tmp_path, nights, storage):
    cli("publish", nights[0][0], BUCKET).passes()
    storage.writes_left = 6
    cli("publish", nights[1][0], BUCKET).fails(1, BUCKET)
    assert "bucket/models/.shop_ens.lock" in storage.objects
    assert scores(fetched(storage, tmp_path / "models")) == nights[0][1]
    storage.writes_left = None
    cli("publish", nights[1][0], BUCKET).passes()
    assert scores(fetched(storage, tmp_path / "models")) == nights[1][1]
