import subprocess
import sys

import pytest
import yaml

from tests.support import CRITEO, cli, contents, copy_case, criteo_spec, try_build

TEXT = yaml.safe_dump(criteo_spec(), sort_keys=False)


def build_text(folder, text, *flags):
    (folder / "spec.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return cli("build", folder / "spec.yaml", *flags)


def test_every_problem_is_reported_with_its_line(tmp_path):
    text = """\
name: two words
workflow:
  path: nowhere
modle: {}
top_k:
  k: ten
  over: row
  k: 0
max_rows: 5
inputs:
  I1: {dtpye: int32}
"""
    build_text(tmp_path, text).fails(
        2,
        "spec.yaml:1: name: 'two words' is not allowed",
        "spec.yaml:3: workflow.path:",
        "spec.yaml:4: modle: unknown key\n  Did you mean 'model'?",
        "spec.yaml:7: top_k.over: 'row' is not a valid choice\n  Did you mean 'rows'?",
        "spec.yaml:8: top_k.k: this key is repeated; it is also on line 6",
        "Did you mean 'serving.max_rows'?",
        "spec.yaml:11: inputs.I1.dtpye: unknown key\n  Did you mean 'dtype'?",
    )


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "a spec is a mapping"),
        ("name: a", "nothing to serve"),
        ("name: [a\nb: 1", "spec.yaml:2: not usable as YAML"),
        ("name: 2024-13-45", "quote it"),
        ("name: 7", "Put it in quotes"),
        ("name: !!python/object/apply:os.getcwd []", "not usable as YAML"),
        ("name: a\n---\nname: b", "single document"),
        ("inputs:\n  *: {dtype: int32}", "quote text that starts with `*`"),
        ("name: café".encode("latin-1"), "Save the file as UTF-8"),
        ("# " + "x" * 1_000_000, "larger than 1 MB"),
        ("a: " + "[" * 100_000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)), "alias"),
        (TEXT + "keep: ['x{1..999999999}']", "more than 10,000 columns"),
        (TEXT + "target: {root: models}", "absolute path"),
        (TEXT + "target: {root: /a/../b}", "absolute path"),
        (TEXT + "inputs: {C99: {dtype: int32}}", "matches no request column"),
        (TEXT + "inputs: {C1: {dtype: string}}", "cannot become"),
        (TEXT + "inputs: {C1: {dtype: int32, null_value: 0.5}}", "cannot be a value of C1"),
        (TEXT + "serving: {model: {config: {response_cach: {}}}}", "Did you mean 'response_cache'"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_spec_names_its_cause(tmp_path, text, phrase):
    build_text(tmp_path, text).fails(2, phrase)
    assert not (tmp_path / "build").exists()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_a_spec_as_editors_save_it_gives_the_same_bytes(tmp_path, encoding, newline):
    build_text(tmp_path, TEXT).passes()
    folder = tmp_path / "mes modèles 2"
    copy_case(CRITEO, folder)
    text = TEXT.replace(str(CRITEO), "criteo").replace("\n", newline)
    build_text(folder, text.encode(encoding)).passes()
    assert contents(folder / "build/deepfm/model_repository") == contents(tmp_path / "build/deepfm/model_repository")


def test_set_overrides_and_is_blamed_for_its_own_errors(tmp_path):
    build_text(tmp_path, TEXT, "--set", "serving.version=7", "--set", "name=other").passes()
    assert (tmp_path / "build/other/model_repository/other_ens/7").is_dir()
    build_text(tmp_path, TEXT, "--set", "serving.verson=7").fails(2, "--set serving.verson", "'version'")
    build_text(tmp_path, TEXT, "--set", "serving").fails(2, "KEY=VALUE")


def test_wrong_column_names_are_all_reported(tmp_path):
    spec = criteo_spec()
    spec["model"] |= {"dense": ["I{1..12}", "i13"], "sparse": ["C{1..25}"]}
    try_build(tmp_path, spec).fails(2, "no output i13", "Did you mean 'I13'", "takes 26 sparse columns, but 25")


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "gen_ensemble", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "pyarrow", "onnx", "onnxruntime"}


def test_thousands_of_problems_are_counted_not_listed(tmp_path):
    spec = {"name": "w", "workflow": {"path": str(CRITEO / "workflow"), "columns": ["Z{1..10000}"]}}
    error = try_build(tmp_path, spec).fails(2, "no output Z1\n", "and 9,980 more problems").err
    assert error.count("error:") == 21
