import pytest

from tests.support import build, cli, contents, criteo_spec

# As NVTabular's old exporter and its users wrote them.
CONFIG = """\
name: "dcn"  # was /old/place/dcn/1/dcn.json\r
parameters [
  { key: "config" value: { string_value: '/old/pl\\141ce/dcn/1/dcn.json' } },
  { key: "sparse_files" value { string_value: "/old/place/dcn/1/0.model,/old/place/dcn/1/1.model" } },
  { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/env.tar.gz" } },
  { key: "trt_engine_cache_path" value { string_value: "/var/cache/trt" } }
]
"""
SERVER = """{"supportlonglong":"true",   "persistent_db": {"path": "/data/rocksdb"}, "models":[{"model":"dcn",
"sparse_files":["\\/old/place/dcn/1/0.model"], "dense_file": "/training/run7/dense.model", "gpucacheper": 0.50}]}"""


@pytest.fixture
def foreign(tmp_path):
    (tmp_path / "dcn/1").mkdir(parents=True)
    for name in ("dcn.json", "0.model", "1.model", "dense.model"):
        (tmp_path / "dcn/1" / name).write_text("/old/place/dcn/1/dcn.json")
    (tmp_path / "dcn/config.pbtxt").write_bytes(CONFIG.encode())
    (tmp_path / "ps.json").write_text(SERVER)
    return tmp_path


def test_only_the_paths_of_a_foreign_repository_change(foreign):
    expected = contents(foreign)
    config = CONFIG.replace("'/old/pl\\141ce/dcn/1/dcn.json'", '"@/dcn/1/dcn.json"').replace(
        "/old/place/dcn/1/0", "@/dcn/1/0"
    )
    config = config.replace("/old/place/dcn/1/1", "@/dcn/1/1")
    server = SERVER.replace("\\/old/place", "@").replace("/training/run7", "@/dcn/1")
    for name, text in (("dcn/config.pbtxt", config), ("ps.json", server)):
        expected[(foreign / name).relative_to(foreign)] = text.replace("@", '/né \\"w\\"').encode()
    assert len(cli("relocate", foreign, "--root", '/né "w"/').passes().out.splitlines()) == 5
    assert contents(foreign) == expected
    assert cli("relocate", foreign, "--root", '/né "w"').passes().out == ""
    assert contents(foreign) == expected


def test_a_dry_run_and_a_failure_change_nothing(foreign):
    before = contents(foreign)
    assert "-> /new/dcn/1/dcn.json" in cli("relocate", foreign, "--root", "/new", "--dry-run").passes().out
    cli("relocate", foreign, "--root", "new").fails(2, "absolute")
    assert contents(foreign) == before
    (foreign / "dcn/1/dense.model").unlink()
    before = contents(foreign)
    cli("relocate", foreign, "--root", "/new").fails(1, "/training/run7/dense.model", "Nothing was changed")
    assert contents(foreign) == before


@pytest.mark.parametrize("root", ["/models/deepfm", "/srv/été 1"])
def test_relocating_our_repository_equals_building_it_there(tmp_path, root):
    repository = build(tmp_path / "moved", criteo_spec(runtime="native"))
    cli("relocate", repository, "--root", root).passes()
    assert contents(repository) == contents(build(tmp_path / "direct", criteo_spec(runtime="native"), "--root", root))
    cli("check", repository).passes()
    build(tmp_path / "moved", criteo_spec(runtime="native"))
